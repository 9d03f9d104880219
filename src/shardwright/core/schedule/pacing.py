"""Keep the back end from running a gather early, or merging it with an equal one, where memory is short.

Whatever makes a large buffer out of a small one is made to wait for the latest large results. The target says how.
"""

from __future__ import annotations

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.collectives import COLLECTIVES
from shardwright.core.ir.program import CONTROL_FLOW, LOOPS
from shardwright.core.ir.types import is_float
from shardwright.core.partitioner.cause import Cause, Reshard, cause_of
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.target import Ordering

# Their results are no larger than their operands, so holding one a little longer costs little.
_SHRINKING = set(COLLECTIVES) - {"sw.all_gather"}


def pace(region: Region, builder: TileBuilder) -> Region:
    if builder.target.ordering is Ordering.PROGRAM_ORDER:
        return region
    pacer = _Pacer(builder.nested())
    for op in region.ops:
        pacer.add(op)
    paced = region.with_ops(pacer.b.ops)
    return paced.renamed(pacer.replaced) if pacer.replaced else paced


class _Pacer:
    def __init__(self, b: TileBuilder) -> None:
        self.b = b
        self.replaced: dict[Value, Value] = {}  # the results of the barriers that were taken out
        # The latest results to wait for. They exist in memory anyway, so reading one element of them costs nothing.
        self._computed: Value | None = None
        self._received: Value | None = None
        self._already_late: set[Value] = set()  # what depends on the latest heavy op as it is
        self._gathering: Cause | None = None  # the reshard that is being written
        self._gathered: Value | None = None  # its operand, once that waits

    def add(self, op: Op) -> None:
        b = self.b
        cause = b.location = cause_of(op)
        is_the_ops_own = cause.op is not None and cause.op.name == op.name and not cause.inner
        if cause.reshard:
            op = self._delay_reshard(op, cause, cause.reshard)
        elif is_the_ops_own and op.name == "sw.barrier" and b.target.ordering is Ordering.DATA_DEPENDENCE:
            # The program's own barrier, as `jax.checkpoint` puts before what it computes again, would be dropped.
            for operand, result in zip(op.operands, op.results, strict=True):
                self.replaced[result] = self._delay(self.replaced.get(operand, operand))
                self._note_dependence([self.replaced[result]], [result])
            return
        elif is_the_ops_own and op.name in CONTROL_FLOW:
            op = op.with_operands(map(self._delay_fill, op.operands)).map_control_flow(lambda inner: pace(inner, b))
        elif is_the_ops_own and op.name in traits.UPDATES_IN_PLACE:
            op = op.with_operands([self._delay_fill(op.operands[0]), *op.operands[1:]])
        b.ops.append(op)
        self._note(op)

    def _delay_reshard(self, op: Op, cause: Cause, reshard: Reshard) -> Op:
        """One op of a reshard. If that makes the tile larger, all of its ops read a tile that waits."""
        if reshard.tile not in op.operands:
            return op
        before, after = [self.b.tile_type(reshard.value.type, end) for end in (reshard.source, reshard.destination)]
        if after.size <= before.size:
            return op
        if cause is not self._gathering:
            self._gathering = cause
            self._gathered = self._delay(reshard.tile)
        assert self._gathered
        return op.with_operands(self._gathered if value is reshard.tile else value for value in op.operands)

    def _delay_fill(self, tile: Value) -> Value:
        """A constant that is about to be written into becomes a buffer, which must not be allocated early either."""
        if tile.known is None or not tile.rank or not self._computed:
            return tile
        element = self.b.full(tile.known, tile.type.with_shape(()))
        return self.b.full(self._wait(element), tile.type)

    def _delay(self, tile: Value) -> Value:
        if not self._computed or tile in self._already_late or tile.known is not None or not tile.type.is_tensor:
            return tile
        return self._wait(tile)

    def _wait(self, tile: Value) -> Value:
        latest = [value for value in (self._computed, self._received) if value]
        late = self.b.wait_for(tile, latest)
        self._note_dependence(latest, [late])
        return late

    def _note(self, op: Op) -> None:
        # To wait by data dependence takes an element of a float.
        usable = next((value for value in op.results if is_float(value.dtype) and value.type.size), None)
        if usable and (op.name in traits.OWN_KERNEL or op.name in LOOPS):
            self._computed = usable
            self._already_late = set(op.results)
        elif not self._already_late.isdisjoint(op.operands):
            self._already_late.update(op.results)
            if usable and op.name in traits.REDUCES:  # It is later still, and small to keep alive.
                self._computed = usable
        if usable and op.name in _SHRINKING and self.b.machine.hardware.streams == 1:  # Else it is still in flight.
            self._received = usable

    def _note_dependence(self, operands: list[Value], results: list[Value]) -> None:
        if not self._already_late.isdisjoint(operands):
            self._already_late.update(results)
