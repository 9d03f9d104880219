"""Run the ops that a cut has reached in loops over blocks.

One mechanism gives gradient accumulation, attention that never holds all its scores, and a loss that never holds all
its logits. Where an op needs another's result whole, as after the mean of a batch normalisation, the two go into
different loops: each cut op has a *level*, which is how many loops must follow its own. A large value that an earlier
loop made is computed again in the later one, and not stacked.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from shardwright.core.fit.builder import Blocks, Cut, FitBuilder
from shardwright.core.fit.cuts import OpCut, RegionGraph
from shardwright.core.fit.ops import OpFacts, as_recomputed, copy_of, in_order
from shardwright.core.ir import Op, Region, Scalar, Type, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import BOUNDS, TRIPS, body_of, carries_of
from shardwright.core.ir.types import bits, identity, is_float

BLOCKS = "sw.blocks"  # on a scan that runs over blocks: how many rows it has in all

_COUNTER = Type((), "i32")


class Blocking(NamedTuple):
    """The ops of one region that are to run on blocks, by level. Values of more than `above_bytes` are large."""

    cuts: dict[Op, OpCut]
    levels: dict[Op, int]
    rows: int
    above_bytes: float

    @property
    def loops(self) -> int:
        return len(set(self.levels.values()))


def find_blocking(graph: RegionGraph, cuts: dict[Op, OpCut], rows: int, above_bytes: float, facts: OpFacts) -> Blocking:
    """Of the ops that `cuts` has, those that touch a large value, and those between them."""
    ops = _span(graph.region.ops, cuts)
    core = {op for op in cuts if any(value.type.bytes > above_bytes for value in cuts[op].cuts)}
    kept = _reached(ops, core, cuts, lambda op: [graph.producers.get(value) for value in op.inputs])
    kept &= _reached(ops[::-1], core, cuts, lambda op: [user for value in op.results for user in graph.users[value]])
    cuts = {op: cuts[op] for op in ops if op in kept}
    return Blocking(cuts, _find_levels(ops, graph, cuts, facts), rows, above_bytes)


def _span(ops: Sequence[Op], chosen: Collection[Op]) -> Sequence[Op]:
    positions = [position for position, op in enumerate(ops) if op in chosen]
    return ops[positions[0] : positions[-1] + 1] if positions else ()


def _reached(
    ops: Iterable[Op], core: set[Op], cuts: Collection[Op], before: Callable[[Op], list[Op | None]]
) -> set[Op]:
    reached: set[Op] = set()
    for op in ops:
        if op in core or (op in cuts and not reached.isdisjoint(before(op))):
            reached.add(op)
    return reached


def _find_levels(ops: Sequence[Op], graph: RegionGraph, cuts: dict[Op, OpCut], facts: OpFacts) -> dict[Op, int]:
    """Each op goes into the last loop that it can."""
    levels: dict[Op, int] = {}  # also of the other ops that lead to a cut one
    for op in reversed(ops):
        own = cuts.get(op)
        needs = []
        for value in op.results:
            for user in graph.users[value]:
                if user not in levels:
                    continue
                if own and (value in own.cuts or value in own.partial):
                    takes_the_block = (
                        user in cuts and value in own.cuts and cuts[user].cuts.get(value) == own.cuts[value]
                    )
                    needs.append(levels[user] + (not takes_the_block))
                else:
                    needs.append(levels[user] + (user not in cuts and not facts.can_repeat(user)))
        if own or needs:
            levels[op] = max(needs, default=0)
    return {op: level for op, level in levels.items() if op in cuts}


def run_in_blocks(region: Region, blocking: Blocking, count: int, facts: OpFacts, b: FitBuilder) -> Region:
    blocks = Blocks(blocking.rows, count)
    for level in sorted(set(blocking.levels.values())):
        region = _Loop(region, blocking, level, blocks, facts).rewrite(b)
    return region


class _Loop:
    """The loop of one level. Those that follow it are made already."""

    def __init__(self, region: Region, blocking: Blocking, level: int, blocks: Blocks, facts: OpFacts) -> None:
        self.region = region
        self.blocking = blocking
        self.blocks = blocks
        self.facts = facts
        self.members = {op: None for op in region.ops if blocking.levels.get(op) == level}
        self.span = _span(region.ops, self.members)
        self.producers = {value: op for op in (*blocking.cuts, *self.span) for value in op.results}
        self.dependents: dict[Op, None] = {}  # the other ops of the span that need a member
        for op in self.span:
            needed = [self.producers.get(value) for value in op.inputs]
            if op not in self.members and any(other in self.members or other in self.dependents for other in needed):
                self.dependents[op] = None

    def rewrite(self, builder: FitBuilder) -> Region:
        """The loop stands where its last member stood. What needed an earlier one waits until after it."""
        region = self.region
        if not self.members:
            return region
        end = region.ops.index(self.span[-1]) + 1
        before = [op for op in region.ops[:end] if op not in self.members and op not in self.dependents]
        after = without_dead_ops(region.with_ops((*self.dependents, *region.ops[end:])))
        used = set(after.returns).union(*(op.inputs for op in after.ops))
        outputs = [value for op in self.members for value in op.results if value in used]
        b = builder.nested()
        b.location = max(self.members, key=self.facts.seconds).location
        originals = dict(zip(self._emit(b, outputs), outputs, strict=True)) if outputs else {}
        loop = [op.with_results(originals.get(value, value) for value in op.results) for op in b.ops]
        return without_dead_ops(after.with_ops((*before, *loop, *after.ops)))

    def _needs(self, op: Op) -> list[Op]:
        """The producers of an op's inputs that run inside the loop too."""
        cuts = self.blocking.cuts
        needed = []
        for value in op.inputs:
            producer = self.producers.get(value)
            if producer is None or value.known is not None:
                continue
            wanted = cuts[op].cuts.get(value) if op in cuts else None
            is_same_block = wanted and producer in cuts and cuts[producer].cuts.get(value) == wanted
            is_made_again = is_same_block and value.type.bytes > self.blocking.above_bytes > 0
            is_inside = producer in self.members or producer in self.dependents
            if is_inside or (is_made_again and self.facts.can_repeat(producer)):
                needed.append(producer)
        return needed

    def _emit(self, b: FitBuilder, outputs: list[Value]) -> list[Value]:
        """The loop and the rest. Gives what stands for `outputs` after them."""
        blocks = self.blocks
        needed = set(in_order([self.producers[value] for value in outputs], self._needs))
        ops = [op for op in self.region.ops if op in needed]
        totals = [_Total.of(value, self.blocking.cuts[self.producers[value]], blocks, b) for value in outputs]

        counter = Value(_COUNTER)
        carries = [Value(total.type) for total in totals]
        inner = BlockWriter(b.nested(), _InLoop(b, blocks, counter), blocks.each)
        following: dict[Value, Value] = {}
        places = {total.value: (total, carry) for total, carry in zip(totals, carries, strict=True)}
        for op in ops:
            inner.add(op, self.blocking.cuts.get(op), is_again=op not in self.members)
            for total, carry in [places[value] for value in op.results if value in places]:
                following[carry] = total.add(inner.b, carry, inner.names[total.value], counter)
        body = Region((counter, *carries), tuple(inner.b.ops), tuple(following[carry] for carry in carries))
        bounds = [b.full(bound, _COUNTER) for bound in (0, blocks.count, 1)]
        inits = [b.full(total.start, total.type) for total in totals]
        attrs = ((TRIPS, blocks.count), (BLOCKS, blocks.rows))
        results = b.emit("sw.scan", (*bounds, *inits), [total.type for total in totals], attrs, [body])

        rest = BlockWriter(b, _AfterLoop(b, blocks), blocks.rest)
        for op in ops if blocks.rest else ():
            rest.add(op, self.blocking.cuts.get(op), is_again=op not in self.members)
        return [total.finish(b, x, rest.names.get(total.value)) for total, x in zip(totals, results, strict=True)]


class _Total(NamedTuple):
    """How a value leaves the loop: stacked if it is cut, reduced if it is partial, and else as the last trip has it."""

    value: Value
    type: Type  # of its carry
    blocks: Blocks
    cut: Cut | None
    reduction: str | None

    @staticmethod
    def of(value: Value, op_cut: OpCut, blocks: Blocks, b: FitBuilder) -> _Total:
        """Narrow floats are added up in f32, as they are inside a matmul."""
        cut = op_cut.cuts.get(value)
        reduction = op_cut.partial.get(value)
        type = b.dealt_type(value.type, cut, blocks) if cut else value.type
        if reduction in ("sum", "product") and is_float(value.dtype) and bits(value.dtype) < 32:
            type = type.with_dtype("f32")
        return _Total(value, type, blocks, cut, reduction)

    @property
    def start(self) -> Scalar:
        return identity(self.reduction or "sum", self.type.dtype) or 0

    def add(self, b: FitBuilder, carry: Value, block: Value, number: Value) -> Value:
        if self.cut:
            return b.put_block(carry, block, self.cut, self.blocks, number)
        return b.combine(carry, b.convert(block, carry.dtype), self.reduction) if self.reduction else block

    def finish(self, b: FitBuilder, result: Value, rest: Value | None) -> Value:
        if self.cut:
            return b.undeal(result, rest, self.value.type, self.cut, self.blocks)
        if self.reduction and rest:
            result = b.combine(result, b.convert(rest, result.dtype), self.reduction)
        return b.convert(result, self.value.dtype)


class Access(Protocol):
    """How the ops of a block get at values from around them."""

    def enter(self, value: Value, cut: Cut | None) -> Value: ...

    def block(self, b: FitBuilder, x: Value, type: Type, cut: Cut, has_entered: bool) -> Value: ...


class _InLoop(NamedTuple):
    """Values from around the loop enter by a copy, so each is resharded once."""

    around: FitBuilder
    blocks: Blocks
    counter: Value

    def enter(self, value: Value, cut: Cut | None) -> Value:
        x = self.around.deal(value, cut, self.blocks) if cut else value
        return self.around.op("sw.copy", (x,), x.type)

    def block(self, b: FitBuilder, x: Value, type: Type, cut: Cut, has_entered: bool) -> Value:
        dealt = x if has_entered else b.deal(x, cut, self.blocks)
        return b.take_block(dealt, type, cut, self.blocks, self.counter)


class _AfterLoop(NamedTuple):
    around: FitBuilder
    blocks: Blocks

    def enter(self, value: Value, cut: Cut | None) -> Value:
        return value

    def block(self, b: FitBuilder, x: Value, type: Type, cut: Cut, has_entered: bool) -> Value:
        return b.take_rest(x, cut, self.blocks)


class BlockWriter:
    """Writes ops for a block of so many `rows`. In a scan among them, `outer` is the writer around it."""

    def __init__(self, b: FitBuilder, access: Access, rows: int, outer: BlockWriter | None = None) -> None:
        self.b = b
        self.names: dict[Value, Value] = {}
        self._access = access
        self._rows = rows
        self._outer = outer
        self._cuts: dict[Value, Cut | None] = {}  # how each of `names` was made; a partial one is not for use here
        self._taken: dict[tuple[Value, Cut | None], Value] = {}

    def add(self, op: Op, op_cut: OpCut | None, is_again: bool) -> None:
        cuts = op_cut.cuts if op_cut else {}
        location = as_recomputed(op.location) if is_again else op.location
        self.b.location = location
        if op_cut is None:
            names = {value: self.value(value, None) for value in op.inputs}
            copy = copy_of(op, names)
            self.b.ops.append(copy)
            results: Sequence[Value] = copy.results
        else:
            results = [Value(self._type(value, cuts.get(value))) for value in op.results]
            if op.name == "sw.scan":
                self._add_scan(op, op_cut, results)
            else:
                self.b.emit_resized(op, [self.value(value, cuts.get(value)) for value in op.operands], results)
        self.define(op.results, results, cuts)

    def value(self, value: Value, cut: Cut | None) -> Value:
        """What stands for `value` here, for an op that wants it so."""
        if value in self.names and self._cuts[value] == cut:
            return self.names[value]
        if (value, cut) not in self._taken:
            self._taken[value, cut] = self._take(value, cut)
        return self._taken[value, cut]

    def _take(self, value: Value, cut: Cut | None) -> Value:
        type = self._type(value, cut)
        if value.known is not None:
            return self.b.full(value.known, type)
        if cut and value in self.names and self._cuts[value] is None:
            return self._access.block(self.b, self.names[value], type, cut, has_entered=False)
        if self._outer:
            return self._outer.value(value, cut)
        entered = self._access.enter(value, cut)
        return self._access.block(self.b, entered, type, cut, has_entered=True) if cut else entered

    def _add_scan(self, scan: Op, op_cut: OpCut, results: Sequence[Value]) -> None:
        body = body_of(scan)
        carries = carries_of(scan)
        cuts = [op_cut.cuts.get(carry.result) for carry in carries]
        inner = BlockWriter(self.b.nested(), self._access, self._rows, self)
        args = [Value(body.args[0].type), *(Value(result.type) for result in results)]
        inner.define(body.args, args, {carry.argument: cut for carry, cut in zip(carries, cuts, strict=True) if cut})
        for op in body.ops:
            inner.add(op, op_cut.body.get(op), is_again=False)
        returns = tuple(inner.value(carry.next, cut) for carry, cut in zip(carries, cuts, strict=True))
        operands = [self.value(bound, None) for bound in scan.operands[:BOUNDS]]
        operands += [self.value(carry.init, cut) for carry, cut in zip(carries, cuts, strict=True)]
        new_body = Region(tuple(args), tuple(inner.b.ops), returns)
        self.b.ops.append(Op(scan.name, tuple(operands), tuple(results), scan.attrs, (new_body,), scan.location))

    def define(self, values: Sequence[Value], new: Sequence[Value], cuts: dict[Value, Cut]) -> None:
        self.names.update(zip(values, new, strict=True))
        self._cuts.update({value: cuts.get(value) for value in values})

    def _type(self, value: Value, cut: Cut | None) -> Type:
        return cut.with_rows(value.type, self._rows) if cut else value.type
