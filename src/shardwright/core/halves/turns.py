"""Write a region whose ops are cut in two, in an order in which the halves take turns.

A *turn* is a run of ops that ends where a long kernel would have to wait for a collective of the same run. It is
written for the first half and then for the second. So the collectives that end the turn of one half run beside the
kernels of the other. An op that is not cut runs once, on its operands' halves joined, or added up if they are partial.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardwright.core.fit.builder import Cut, FitBuilder
from shardwright.core.fit.cuts import OpCut
from shardwright.core.halves.cuts import HALVES
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.collectives import COLLECTIVES
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import BOUNDS, body_of, carries_of
from shardwright.core.partitioner.cause import Cause, cause_of
from shardwright.core.schedule.tasks import is_anchor


def in_turns(region: Region, cuts: Mapping[Op, OpCut], builder: FitBuilder) -> Region:
    writer = _Writer(cuts, builder.nested())
    writer.write(region.ops)
    returns = tuple(writer.whole(value) for value in region.returns)
    return without_dead_ops(Region(region.args, tuple(writer.b.ops), returns))


def scan_in_turns(scan: Op, cuts: Mapping[Op, OpCut], builder: FitBuilder) -> list[Op]:
    """The scan with its body in turns, and two carries for each that is cut. Ops around it cut and join those."""
    b = builder.nested()
    b.location = scan.location
    body = body_of(scan)
    made = {value: cuts[op].cuts.get(value) for op in body.ops if op in cuts for value in op.results}
    carries = [(carry, made.get(carry.next)) for carry in carries_of(scan)]
    writer = _Writer(cuts, builder.nested())
    inits = []
    args = []
    for carry, cut in carries:
        inits += [b.take_half(carry.init, cut, half) for half in range(HALVES)] if cut else [carry.init]
        args += writer.receive(carry.argument, cut, cause_of(scan)) if cut else [carry.argument]
    writer.write(body.ops)
    writer.b.location = scan.location
    returns = []
    results = {}
    for carry, cut in carries:
        ends = [writer.half_of(carry.next, cut, half) for half in range(HALVES)] if cut else [writer.whole(carry.next)]
        returns += ends
        results[carry.result] = [Value(end.type) for end in ends] if cut else [carry.result]
    new_body = without_dead_ops(Region((body.args[0], *args), tuple(writer.b.ops), tuple(returns)))
    scan = scan.with_operands((*scan.operands[:BOUNDS], *inits)).with_regions([new_body])
    b.ops.append(scan.with_results(value for values in results.values() for value in values))
    for carry, cut in carries:
        if cut:
            _join(b, results[carry.result], cut, carry.result)
    return b.ops


def _join(b: FitBuilder, halves: Sequence[Value], how: Cut | str, whole: Value) -> None:
    """Append the ops that give `whole`: from halves with a cut, or from terms with a reduction."""
    first, second = halves
    if isinstance(how, Cut):
        b.join_halves(first, second, how)
    else:
        b.combine(first, second, how)
    b.ops[-1] = b.ops[-1].with_results([whole])


class _Unjoined(NamedTuple):
    """A value that so far exists only in `halves`. `how` is their cut, or the reduction of partial ones."""

    halves: list[Value]
    how: Cut | str
    cause: Cause


class _Turn:
    """`late` has the ops that are not cut and need both halves of this turn. They go with the second."""

    def __init__(self, cuts: Mapping[Op, OpCut]) -> None:
        self.ops: list[Op] = []
        self.late: set[Op] = set()
        self._cuts = cuts
        self._made: dict[Value, Cut | None] = {}  # the values in halves; without a cut they are partial
        self._from_late: set[Value] = set()
        self._awaited: set[Value] = set()  # what depends on a collective

    def can_take(self, op: Op) -> bool:
        if op not in self._cuts:
            return not is_anchor(op)
        return not self._needs_both_halves(op) and not (is_anchor(op) and not self._awaited.isdisjoint(op.inputs))

    def add(self, op: Op) -> None:
        self.ops.append(op)
        op_cut = self._cuts.get(op)
        if op_cut:
            halved = [value for value in op.results if value in op_cut.cuts or value in op_cut.partial]
            self._made.update({value: op_cut.cuts.get(value) for value in halved})
        elif self._needs_both_halves(op):
            self.late.add(op)
            self._from_late.update(op.results)
        if (op_cut and op.name in COLLECTIVES) or not self._awaited.isdisjoint(op.inputs):
            self._awaited.update(op.results)

    def _needs_both_halves(self, op: Op) -> bool:
        wanted = self._cuts[op].cuts if op in self._cuts else {}
        for value in op.inputs:
            is_joined = value in self._made and (value not in wanted or wanted[value] != self._made[value])
            if is_joined or value in self._from_late:
                return True
        return False


class _Writer:
    """A value that is needed whole keeps its identity, so that the ops which are not cut can stay as they are."""

    def __init__(self, cuts: Mapping[Op, OpCut], b: FitBuilder) -> None:
        self.b = b
        self._cuts = cuts
        self._halves: dict[tuple[Value, Cut, int], Value] = {}
        self._unjoined: dict[Value, _Unjoined] = {}
        self._causes: dict[tuple[Cause, int], Cause] = {}

    def receive(self, argument: Value, cut: Cut, cause: Cause) -> list[Value]:
        """The halves that come in for an argument of the region."""
        return [self._add_half(argument, cut, half, cause) for half in range(HALVES)]

    def write(self, ops: Sequence[Op]) -> None:
        turn = _Turn(self._cuts)
        for op in ops:
            if not turn.can_take(op):
                self._write_turn(turn)
                turn = _Turn(self._cuts)
            turn.add(op)
        self._write_turn(turn)

    def whole(self, value: Value) -> Value:
        if unjoined := self._unjoined.pop(value, None):
            around = self.b.location
            self.b.location = Cause(unjoined.cause.op)
            _join(self.b, unjoined.halves, unjoined.how, value)
            self.b.location = around
        return value

    def half_of(self, value: Value, cut: Cut | None, half: int) -> Value:
        if cut is None:
            return self.whole(value)
        if value.known is not None:
            return self.b.full(value.known, cut.with_rows(value.type, 1))
        if (value, cut, half) not in self._halves:
            self._halves[value, cut, half] = self.b.take_half(self.whole(value), cut, half)
        return self._halves[value, cut, half]

    def _write_turn(self, turn: _Turn) -> None:
        for half in range(HALVES):
            for op in turn.ops:
                if op in self._cuts:
                    self._write_half(op, half)
                elif half == (op in turn.late):
                    self._write_whole(op)

    def _write_whole(self, op: Op) -> None:
        for value in op.inputs:
            self.whole(value)
        self.b.ops.append(op)

    def _write_half(self, op: Op, half: int) -> None:
        """What a barrier passes whole goes through that of the first half."""
        op_cut = self._cuts[op]
        operands = op.operands
        results = op.results
        if op.name == "sw.barrier" and half:
            operands = tuple(value for value, result in zip(operands, results, strict=True) if result in op_cut.cuts)
            results = tuple(result for result in results if result in op_cut.cuts)
        self.b.location = Cause(cause_of(op).op)
        inputs = {value: self.half_of(value, op_cut.cuts.get(value), half) for value in operands}
        self.b.location = self._cause_for(op, half, inputs)
        outputs = [self._define(op, value, half) for value in results]
        self.b.emit_resized(op, [inputs[value] for value in operands], outputs)

    def _define(self, op: Op, value: Value, half: int) -> Value:
        how = self._cuts[op].cuts.get(value) or self._cuts[op].partial.get(value)
        return self._add_half(value, how, half, cause_of(op)) if how else value

    def _add_half(self, value: Value, how: Cut | str, half: int, cause: Cause) -> Value:
        if isinstance(how, Cut):
            made = self._halves[value, how, half] = Value(how.with_rows(value.type, 1), value.known)
        else:
            made = Value(value.type)
        self._unjoined.setdefault(value, _Unjoined([], how, cause)).halves.append(made)
        return made

    def _cause_for(self, op: Op, half: int, inputs: Mapping[Value, Value]) -> Cause:
        """All ops of one reshard share one, which names the half of the tile that they start from."""
        cause = cause_of(op)
        if (cause, half) not in self._causes:
            reshard = cause.reshard
            if reshard:
                reshard = reshard._replace(tile=inputs.get(reshard.tile, reshard.tile))
            self._causes[cause, half] = replace(cause, reshard=reshard, half=half)
        return self._causes[cause, half]
