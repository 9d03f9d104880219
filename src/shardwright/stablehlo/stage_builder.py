"""The StableHLO ops of pipelines. See `core.stages.builder`."""

from __future__ import annotations

import numpy as np

from shardwright.core.fit.builder import Blocks, Cut
from shardwright.core.ir import Dense, Op, Region, Value
from shardwright.core.ir.collectives import TRANSFERS, Transfer
from shardwright.core.ir.loops import READS_SLICE, SCANNED
from shardwright.core.ir.types import index_dtype
from shardwright.core.sharding import Axis
from shardwright.core.sharding.view import Line, View
from shardwright.core.stages.builder import StageBuilder, Starts
from shardwright.stablehlo.device import INDEX
from shardwright.stablehlo.fit_builder import StableHloFitBuilder, number_dim
from shardwright.stablehlo.rewrites.prune import prune
from shardwright.stablehlo.rules.elementwise import LINEAR_IN
from shardwright.stablehlo.rules.views import VIEWS, emit_view


class StableHloStageBuilder(StableHloFitBuilder, StageBuilder):
    def stage(self, axis: Axis) -> Value:
        return self.op("sw.stage", (), INDEX, axis=axis)

    def pass_on(self, x: Value, axis: Axis, step: int, wraps: bool) -> Value:
        sent = {TRANSFERS: (Transfer("permute", (axis,), axis.size, x.type.bytes),)}
        return self.op("sw.pass_on", (x,), x.type, axis=axis, step=step, wraps=wraps, **sent)

    def entry(self, table: np.ndarray, index: Value) -> Value:
        dtype = index_dtype(int(np.abs(table).max()))
        if (table == table[0]).all():
            return self.full(int(table[0]), INDEX.with_dtype(dtype))
        return self.reshape(self.window(self.literal(Dense.ints(table, dtype)), 0, index, 1), ())

    def is_below(self, index: Value, bound: int) -> Value:
        return self.compare(index, "LT", bound)

    def read_part(self, x: Value, starts: Starts, is_layer: bool = False) -> Value:
        part = self.dynamic_slice(x, starts, [1 if dim in starts else size for dim, size in enumerate(x.shape)])
        return self._with_attrs(part, {SCANNED: READS_SLICE}) if is_layer and part is not x else part

    def write_part(self, x: Value, part: Value, starts: Starts, has_terms: bool) -> Value:
        written = self.dynamic_update(x, part, starts)
        return self._with_attrs(written, {LINEAR_IN: (0, 1)}) if has_terms and written is not part else written

    def widen_terms(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self._with_attrs(self.convert(x, dtype), {LINEAR_IN: (0,)})

    def number_dim(self, cut: Cut, blocks: Blocks) -> int:
        return number_dim(cut, blocks)

    def slices(self, x: Value, dim: int, indices: range) -> Value:
        size = x.shape[dim]
        if indices == range(size):
            return x
        line = Line.padded(size, -indices.start, indices.stop - size)
        return emit_view(self, x, View(View.whole(x.shape).with_line(dim, line).lines, 0 if line.has_gaps else None))

    def is_sum(self, op: Op) -> bool:
        return op.name == "stablehlo.add"

    def is_plain_slice(self, op: Op) -> bool:
        return not op.attr(VIEWS)

    def after_staging(self, region: Region) -> Region:
        return prune(region)
