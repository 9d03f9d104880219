"""The blocks that a subgroup has of a vector, and how it gets others: from what it holds, or through shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.places import need
from shardwright.mlir.dialects.vector import vector
from shardwright.xegpu.descriptors import MEM_DESC, width
from shardwright.xegpu.kernel import id_range
from shardwright.xegpu.levels import Cut, Level, Shape
from shardwright.xegpu.passes.distributor import Distributor
from shardwright.xegpu.passes.rewriter import KernelBuilder


class Parts(Distributor):
    ranged = False  # whether only some subgroups are here
    outside: frozenset[Value] = frozenset()  # then, the vectors that others have parts of

    def branch(self, op: Op, region: Region, b: KernelBuilder) -> list[Value]:
        if self.level != "subgroup" or region is not op.regions[0] or not (ids := id_range(op)):
            return super().branch(op, region, b)
        outer = self.first, self.owners, self.ranged, self.outside
        split = frozenset(v for v in region.captures() if not all(cut.is_whole for cut in self.actual(v).cuts))
        self.first, self.owners, self.ranged, self.outside = ids.start, len(ids), True, split
        parts = super().branch(op, region, b)
        self.first, self.owners, self.ranged, self.outside = outer
        return parts

    def planned(self, value: Value) -> Level:
        if (layout := self.layouts.get(value)) and layout.subgroups < self.owners and self.told_apart:
            return Level.whole(value.shape, self.owners)  # Its layout is that of a range, which takes its blocks.
        return super().planned(value)

    def joined(self, b: KernelBuilder, level: Level, parts: Sequence[Value]) -> Value:
        """An owner's blocks, side by side."""
        if len(parts) == 1:
            return parts[0]
        whole, ones = b.number(0, vector(level.local, parts[0].dtype)), (1,) * len(level.cuts)
        for block, part in zip(level.blocks(), parts, strict=True):
            offsets = tuple(np.multiply(block, level.block).tolist())
            whole = b.put("vector.insert_strided_slice", whole.type, x=part, into=whole, offsets=offsets, strides=ones)
        return whole

    def split(self, b: KernelBuilder, level: Level, x: Value) -> list[Value]:
        return [_cut(b, x, np.multiply(k, level.block).tolist(), level.block) for k in level.blocks()]

    def get(self, b: KernelBuilder, value: Value, level: Level) -> list[Value]:
        own, parts = self.actual(value), self.parts[value]
        need(value not in self.outside, "other subgroups hold part of its operand. Make that inside sg_id_range.")
        if own.holds_as(level) and own.block == level.block:
            return parts

        def converted() -> Any:
            differing = [d for d, cut in enumerate(own.cuts) if not cut.holds_as(level.cuts[d], self.owners)]
            if not all(own.cuts[d].is_whole for d in differing):
                return self.exchanged(b, own, parts, level)
            x = self.joined(b, own, parts)
            for d in differing:
                x = self.picked(b, x, d, level.cuts[d])
            return self.split(b, level, x)

        return b.once((value, level, self.first), converted)  # type: ignore[return-value]

    def picked(self, b: KernelBuilder, x: Value, dim: int, cut: Cut) -> Value:
        """This owner's blocks along a dimension that it has whole. No vector op takes a slice at a dynamic offset."""
        block, choices = x.type.with_dim(dim, cut.data).shape, cut.unit // cut.data
        place, found = b.arithmetic("remui", self.place(b, cut.axis), choices), []
        for start in range(0, cut.size, cut.unit):
            corners = ([(start + i * cut.data) * (d == dim) for d in range(x.rank)] for i in range(choices))
            own, *others = (_cut(b, x, corner, block) for corner in corners)
            for i, other in enumerate(others, 1):
                own = b.put("arith.select", own.type, condition=b.test("eq", place, i), x=other, y=own)
            found.append(own)
        return self.joined(b, Level.of(x.type.with_dim(dim, cut.rounds * cut.data).shape, (1,) * x.rank, block), found)

    def exchanged(self, b: KernelBuilder, old: Level, parts: Sequence[Value], new: Level) -> list[Value]:
        """Through a matrix that has the vector's rows one below the other."""
        need(not self.ranged, "it needs a barrier, which would wait for subgroups outside sg_id_range. Use one layout.")
        own, stored = parts[0].dtype, {"index": "i64", "i1": "i8"}.get(parts[0].dtype, parts[0].dtype)
        casts, shape = {"index": ("index_cast", "index_cast"), "i1": ("extui", "trunci")}.get(own), (1, *old.shape)
        buffer = b.put("memref.alloca", Type((math.prod(shape) * width(stored) // 8,), "i8", "memref<{}, 3>"))
        type = Type((math.prod(shape[:-1]), shape[-1]), stored, f"{MEM_DESC}<{{}}>")
        matrix = b.put("xegpu.create_mem_desc", type, source=buffer)

        def planes(b: KernelBuilder, level: Level, block: Shape) -> dict[Shape, list[Extent]]:
            """Where each plane of a block, which is its last two dimensions, lies in the matrix."""
            *starts, column = self.origin(b, level, block)
            row: Extent = 0
            for start, size in zip(starts, level.shape, strict=False):
                row = b.folded("addi", b.folded("muli", row, size), start)
            rows = np.arange(type.shape[0]).reshape(shape[:-1])[0]
            return {k: [b.folded("addi", row, int(rows[k].flat[0])), column] for k in np.ndindex(*level.block[:-2])}

        def store(b: KernelBuilder) -> None:
            for block, x in zip(old.blocks(), parts, strict=True):
                x = b.put(f"arith.{casts[0]}", x.type.with_dtype(stored), x=x) if casts else x
                for k, at in planes(b, old, block).items():
                    plane = b.put("vector.extract", vector(x.shape[-2:], stored), x=x, static_position=k) if k else x
                    b.do(
                        "xegpu.store_matrix",
                        x=self.shaped(b, plane, (1, *x.shape)[-2:]),
                        source=matrix,
                        const_offsets=at,
                    )

        def load(block: Shape) -> Value:
            x, read = b.number(0, vector(new.block, stored)), partial(b.put, "xegpu.load_matrix", source=matrix)
            for k, at in planes(b, new, block).items():
                plane = self.shaped(b, read(vector((1, *x.shape)[-2:], stored), const_offsets=at), x.shape[-2:])
                x = b.put("vector.insert", x.type, x=plane, into=x, static_position=k) if k else plane
            return b.put(f"arith.{casts[1]}", x.type.with_dtype(own), x=x) if casts else x

        self.as_first(b, old, store)
        b.do("gpu.barrier")
        loaded = list(map(load, new.blocks()))
        b.do("gpu.barrier")  # A loop may come round to the stores.
        return loaded


def _cut(b: KernelBuilder, x: Value, corner: Sequence[int], shape: Shape) -> Value:
    fields = {"offsets": tuple(corner), "sizes": shape, "strides": (1,) * x.rank}
    return x if x.shape == shape else b.put("vector.extract_strided_slice", vector(shape, x.dtype), x=x, **fields)
