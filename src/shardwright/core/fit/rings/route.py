"""What one loop over all pairs computes, and what goes round in it.

One side *travels*: its inputs are passed on after each trip, and so are its totals. Each does so in its smallest
form. So the keys of grouped heads are repeated inside the loop, and their gradients are added up there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.core.fit.cuts import RegionGraph
from shardwright.core.fit.ops import OpFacts, in_order
from shardwright.core.fit.rings.all_pairs import SIDES, AllPairs, OpSides, Sides, is_pairwise, sides_in
from shardwright.core.fit.rings.builder import OnlineSum, RingBuilder
from shardwright.core.ir import Op, Type, Value, traits
from shardwright.core.ir.types import bits, is_float

# At most so many light ops lie between an input that travels and the pairwise op that reads it.
_MAX_STEPS = 8


class Input(NamedTuple):
    """A value from before the loop. It may be there twice, once for each side."""

    value: Value
    sides: Sides


class Output(NamedTuple):
    """A value for after the loop, of which each trip has a term."""

    value: Value
    sides: Sides
    reduction: str

    @property
    def carried(self) -> Type:
        """Narrow floats are added up in f32, as they are inside a matmul."""
        type = self.value.type
        is_narrow = self.reduction in ("sum", "product") and is_float(type.dtype) and bits(type.dtype) < 32
        return type.with_dtype("f32") if is_narrow else type


class Step(NamedTuple):
    op: Op
    sides: OpSides


class Route(NamedTuple):
    """
    Attributes:
        side: the one that travels.
        steps: the ops of a trip, in order. Those in `reads_terms` take this trip's term of a total.
        made_inside: for inputs of that side which need not travel, the op that makes each from others.
        travellers: the inputs that do.
    """

    side: int
    steps: list[Step]
    reads_terms: set[Op]
    made_inside: dict[Input, Step]
    travellers: list[Input]
    outputs: list[Output]
    online: list[OnlineSum]

    @property
    def bytes(self) -> float:
        """What goes round."""
        inputs = sum(traveller.value.type.bytes for traveller in self.travellers)
        return inputs + sum(output.carried.bytes for output in self.outputs if output.sides[self.side] is not None)


class Router:
    def __init__(
        self, graph: RegionGraph, pairs: AllPairs, online: Sequence[OnlineSum], facts: OpFacts, b: RingBuilder
    ) -> None:
        self._graph = graph
        self._pairs = pairs
        self._online = online
        self._facts = facts
        self._b = b
        self._sides = dict(pairs.ops)
        self._reads_terms: set[Op] = set()  # the ops that lead from a peak to its shift
        for each in online:
            self._add_shift(each)

    def route(self, totals: Sequence[Op]) -> Route:
        """That of the loop for `totals` on which less goes round."""
        needed = set(in_order(totals, self._needs))
        steps = [Step(op, self._sides[op]) for op in self._graph.region.ops if op in needed]
        return min((self._route(side, steps, totals) for side in reversed(SIDES)), key=lambda route: route.bytes)

    def _add_shift(self, online: OnlineSum) -> None:
        op = self._graph.producers[online.shift]
        while op.result is not online.peak:
            self._reads_terms.add(op)
            operand = op.operands[0]
            producer = self._graph.producers[operand]
            if producer not in self._sides:
                sides = sides_in(producer, self._facts.rule(producer), operand, self._sides[op].operands[0])
                assert sides
                self._sides[producer] = sides
            op = producer

    def _needs(self, op: Op) -> list[Op]:
        return [self._graph.producers[value] for value, _ in self._operands(op, inside=True)]

    def _operands(self, op: Op, inside: bool) -> list[Input]:
        """Those that a trip computes, or the others. Numbers are neither."""
        operands = [Input(*operand) for operand in zip(op.operands, self._sides[op].operands, strict=True)]
        unknown = [operand for operand in operands if operand.value.known is None]
        return [operand for operand in unknown if (is_pairwise(operand.sides) or op in self._reads_terms) == inside]

    def _route(self, side: int, steps: list[Step], totals: Sequence[Op]) -> Route:
        made_inside: dict[Input, Step] = {}
        travellers: dict[Input, None] = {}
        for step in steps:
            for operand in self._operands(step.op, inside=False):
                sources, made = self._smallest_sources(operand, side, _MAX_STEPS)
                travellers.update(dict.fromkeys(sources))
                made_inside.update(made)
        online = [each for each in self._online if self._graph.producers[each.total] in totals]
        later: list[Step] = []
        outputs = []
        for op in totals:
            last = Step(op, self._sides[op])
            reduction = last.sides.reduction
            assert reduction
            is_online = any(each.total is op.result for each in online)
            if last.sides.result[side] is not None and reduction == "sum" and not is_online:
                shrinking = self._shrinking_steps(last)
                later += shrinking
                last = shrinking[-1] if shrinking else last
            outputs.append(Output(last.op.result, last.sides.result, reduction))
        reads_terms = self._reads_terms | {step.op for step in later}
        return Route(side, steps + later, reads_terms, made_inside, list(travellers), outputs, online)

    def _smallest_sources(self, wanted: Input, side: int, steps: int) -> tuple[list[Input], dict[Input, Step]]:
        """What must travel for the sake of `wanted`, and the ops that make it from that."""
        value = wanted.value
        if wanted.sides[side] is None or value.known is not None:
            return [], {}
        op = self._graph.producers.get(value)
        if op and self._b.is_positions(op):
            return [], {wanted: Step(op, OpSides((), wanted.sides, None))}
        is_light = op and op.name not in traits.OWN_KERNEL and op.name not in traits.REDUCES and self._b.can_batch(op)
        sides = sides_in(op, self._facts.rule(op), value, wanted.sides) if op and is_light and steps else None
        if not op or not sides:
            return [wanted], {}
        sources: list[Input] = []
        made = {wanted: Step(op, sides)}
        for operand in zip(op.operands, sides.operands, strict=True):
            more_sources, more_made = self._smallest_sources(Input(*operand), side, steps - 1)
            sources += [source for source in more_sources if source not in sources]
            made |= more_made
        size = sum(source.value.type.bytes for source in sources)
        # A transposed copy is as large, but others may share its source.
        is_relabelled = len(op.operands) == 1 and op.name in traits.COPIES_ELEMENTS
        is_better = size < value.type.bytes or (size == value.type.bytes and is_relabelled)
        return (sources, made) if is_better else ([wanted], {})

    def _shrinking_steps(self, total: Step) -> list[Step]:
        """The linear ops after a sum that each of its terms may as well pass, as far as they make it smaller."""
        steps = [total]
        while step := self._linear_user(steps[-1]):
            steps.append(step)
        sizes = [step.op.result.type.size for step in steps]
        return steps[1 : sizes.index(min(sizes)) + 1]

    def _linear_user(self, step: Step) -> Step | None:
        value = step.op.result
        users = self._graph.users[value]
        if len(users) != 1 or value in self._graph.region.returns:
            return None
        (user,) = users
        if user in self._sides or not self._b.can_batch(user):
            return None
        linear = self._b.passes_terms(user)
        for position, operand in enumerate(user.operands):
            is_harmless = operand.known == 0 if position in linear else operand.known is not None
            if not (position in linear if operand is value else is_harmless):
                return None
        sides = sides_in(user, self._facts.rule(user), value, step.sides.result)
        keeps_its_type = user.result.dtype == value.dtype
        return Step(user, sides) if sides and not sides.reduction and keeps_its_type else None
