"""Ops across the lanes of a subgroup.

dpas is shuffles and multiply-adds. Where A was loaded from a buffer that never changes, each lane reads it from there.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.types import is_float
from shardwright.mlir.asm.places import need
from shardwright.xegpu.levels import native
from shardwright.xegpu.opencl.addresses import scalar, term_array
from shardwright.xegpu.opencl.scalars import Term, ctype, rounded
from shardwright.xegpu.opencl.vectors import reduced
from shardwright.xegpu.opencl.writer import Source


class Across:
    def __init__(self, c: Source) -> None:
        self.c, self.turns = c, dict[Term, int]()
        self.elsewhere: dict[Term, Callable[[int], str]] = {}  # how to read what another lane loaded

    def from_lane(self, x: np.ndarray, dtype: str, lane: Term | str) -> np.ndarray:
        return term_array((self.c.let(dtype, f"sub_group_shuffle({own}, (uint)({lane}))") for own in x.flat), x.shape)

    def dpas(self, op: Op, a: np.ndarray, b: np.ndarray, acc: np.ndarray | None = None) -> np.ndarray:
        dtype, (m, k), c = op.result.dtype, (op.result.type.size, b.size), self.c
        level = native((m, k), c.lanes)
        need(
            level and a.size * c.lanes == m * k,
            f"{c.lanes} lanes with {a.size} elements each do not hold an A of {m}x{k}.",
        )
        assert level
        lanes, slots = np.divmod(np.argsort(level.table().ravel()).reshape(m, k), a.size)
        sums, type = list(acc.flat) if acc is not None else [Term("0")] * m, ctype(dtype)
        for j, i in np.ndindex(k, m):
            x, lane = a.item(slots[i, j]), int(lanes[i, j])
            left = self.elsewhere[x](lane) if x in self.elsewhere else f"sub_group_broadcast({x}, {lane})"
            terms, turn = (
                f"({type}){left}, ({type}){b.flat[j]}, ({type}){sums[i]}",
                1 + max(self.turns.get(t, 0) for t in (sums[i], x, b.flat[j])),
            )
            sums[i] = c.step(
                turn, dtype, f"fma({terms})" if is_float(dtype) else f"{sums[i]} + ({type}){left} * {b.flat[j]}"
            )
            self.turns[sums[i]] = turn
        return term_array(
            (x if (text := rounded(str(x), dtype)) == str(x) else c.let(dtype, text) for x in sums), op.result.shape
        )

    def shuffle(self, op: Op, x: np.ndarray, offset: np.ndarray, width: np.ndarray) -> list[np.ndarray]:
        sign = {"xor": "lane ^", "up": "lane -", "down": "lane +"}.get(op.attr("mode"), "")
        other = self.c.let("index", f"{sign} {scalar(offset)}")
        valid = self.c.let("i1", f"{other} >= 0 && {other} < {scalar(width)} && {other} < {self.c.lanes}")
        return [self.from_lane(x, op.results[0].dtype, f"{valid} ? {other} : lane"), term_array([valid], ())]

    def subgroup_reduce(self, op: Op, x: np.ndarray) -> np.ndarray:
        c, dtype = self.c, op.result.dtype
        size, stride = op.attr("cluster_size", c.lanes), op.attr("cluster_stride", 1)
        need(size > 0 < stride and c.lanes % (size * stride) == 0, f"its clusters do not divide {c.lanes} lanes.")
        first = c.lane - c.lane // stride % size * stride
        return reduced(c, op.attr("op"), dtype, (self.from_lane(x, dtype, first + i * stride) for i in range(size)))
