"""The builder of per-device StableHLO programs: how it reshards, fetches halos, orders ops and merges collectives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.collectives import Transfer
from shardwright.core.rules import Padding
from shardwright.core.rules.builder import WindowRead
from shardwright.core.sharding import Axes, Sharding, count
from shardwright.core.target import Ordering
from shardwright.stablehlo.device import DeviceBuilder
from shardwright.stablehlo.marks import marks_of, with_marks
from shardwright.stablehlo.reshard.detours import emit_reshard
from shardwright.stablehlo.reshard.halos import fetch_window
from shardwright.stablehlo.targets import Workaround

_HOST_CAN_RUN = {"stablehlo.reshape", "stablehlo.slice"}


class StableHloTileBuilder(DeviceBuilder):
    def reshard(self, tile: Value, type: Type, source: Sharding, destination: Sharding, owned: bool = False) -> Value:
        return emit_reshard(self, tile, type, source, destination, owned)

    def fetch_window(self, read: WindowRead) -> tuple[Value, Padding]:
        return fetch_window(self, read)

    def inherit_attributes(self, op: Op, first: int) -> None:
        if marks := marks_of(op):
            self.ops[first:] = with_marks(self.ops[first:], marks)

    def axes_waited_on(self, transfer: Transfer) -> Axes:
        waits_for_all = transfer.kind == "permute" and self.target.needs(Workaround.NO_PERMUTE_WHERE_DEVICES_DIVERGE)
        return self.mesh.axes if waits_for_all else transfer.axes

    def runs_on_host(self, op: Op, local_ops: Sequence[Op]) -> bool:
        on_tensors = {local.name for local in local_ops if local.results[0].rank}
        return on_tensors <= {op.name, *_HOST_CAN_RUN}

    def wait_for(self, tile: Value, others: Sequence[Value]) -> Value:
        if self.target.ordering is Ordering.BARRIER:
            return self.barrier([tile, *others])[0]
        # A select on a condition that is never true. Its other side must differ from the tile, or it would be folded.
        different = 1 if tile.known == 0 else 0
        for other in others:
            never = self.once(("never", other), partial(self._never_true, other))
            tile = self.select(never, self.full(different, tile.type), tile)
        return tile

    def advance(self, counter: Value, step: Value) -> Value:
        return self.add(counter, step)

    def _never_true(self, x: Value) -> Value:
        """A boolean that depends on the float tensor `x`, and that XLA cannot prove false."""
        for dim in range(x.rank):
            x = self.slice(x, dim, 0, 1)
        element = self.reshape(x, ())
        return self.binary("and", self.compare(element, "NE", element), self.compare(element, "EQ", element))

    def emit_as_one(self, collectives: Sequence[Op]) -> None:
        """The operands become matrices, which are joined side by side."""
        first = collectives[0]
        members = count(first.attr("axes"))
        matrices = [self._as_matrix(op, members) for op in collectives]
        joined = self.concatenate(matrices, 1)
        type = joined.type.with_dim(0, members if first.name == "sw.all_gather" else 1)
        attrs = first.attrs if first.name == "sw.all_reduce" else first.attrs_with(dim=0)
        (moved,) = self.emit(first.name, (joined,), (type,), attrs)
        start = 0
        for op, matrix in zip(collectives, matrices, strict=True):
            part = self.slice(moved, 1, start, start + matrix.shape[1])
            start += matrix.shape[1]
            if op.name == "sw.all_gather":
                part = self.move_dim(self.reshape(part, (members, *op.operands[0].shape)), 0, op.attr("dim"))
            self.ops.append(Op("stablehlo.reshape", (part,), op.results, (), (), op.location))

    def _as_matrix(self, collective: Op, members: int) -> Value:
        """Its operand, with a row for each member if it is scattered, and else as one row."""
        (x,) = collective.operands
        if collective.name != "sw.reduce_scatter":
            return self.reshape(x, (1, x.type.size))
        pieces = self.pieces_first(x, collective.attr("dim"), members)
        return self.reshape(pieces, (members, x.type.size // members))
