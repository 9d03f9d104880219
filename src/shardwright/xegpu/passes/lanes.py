"""From a subgroup's program to a lane's. Each vector becomes the flat fragment that one lane holds.

Memory and dpas work in the hardware's own layouts. An op that only moves elements is run on their numbers, to
find which each lane must fetch.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from shardwright.core.ir import Op, Value
from shardwright.mlir.asm.literals import is_splat
from shardwright.mlir.asm.places import need
from shardwright.mlir.asm.syntax import SYNTAX, group
from shardwright.mlir.dialects.vector import MOVING, combiner, moved, vector
from shardwright.xegpu import chips
from shardwright.xegpu.descriptors import chunk_of, order_of, width
from shardwright.xegpu.kernel import RESULT, moved_value
from shardwright.xegpu.levels import Level, Shape, native
from shardwright.xegpu.passes.fragment_moves import Fragments
from shardwright.xegpu.passes.rewriter import KernelBuilder
from shardwright.xegpu.passes.rules import is_pointwise


def _numbered(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _blocks(shape: Shape, block: Shape) -> list[tuple[Shape, np.ndarray]]:
    """The corner and the elements' numbers of each."""
    numbers, corners = (
        _numbered(shape),
        (tuple(np.multiply(k, block).tolist()) for k in np.ndindex(*np.floor_divide(shape, block))),
    )
    return [(at, numbers[tuple(slice(i, i + n) for i, n in zip(at, block, strict=True))]) for at in corners]


class Lanes(Fragments):
    def other(self, b: KernelBuilder, op: Op) -> None:
        if op.name in MOVING and None not in op.attr("static_position", ()) and any(v.rank for v in op.operands):
            starts = np.cumsum([0, *(v.type.size for v in op.operands)])
            sources = [
                (x, table + start) for (x, table), start in zip(map(self.held, op.operands), starts, strict=False)
            ]
            self.made(
                b,
                op.result,
                sources,
                moved(op, [_numbered(v.shape) + n for v, n in zip(op.operands, starts, strict=False)]),
            )
        elif op.results and op.results[0].type.kind == "vector" and (is_pointwise(op) or _repeats(op)):
            level = self.planned(op.result)
            type = op.result.type.with_shape((math.prod(level.local),))
            operands = [self.get(b, v, level)[0] if v.type.kind == "vector" else self.one(v) for v in op.operands]
            value = op.attr("value") and op.attr("value")._replace(type=type)
            self.give(op.result, level, b.again(op, operands, [type], value=value, **{RESULT: None}))
        else:
            super().other(b, op)

    def xegpu_convert_layout(self, b: KernelBuilder, op: Op) -> None:
        self.made(b, op.result, [self.held(op.operands[0])])

    def vector_bitcast(self, b: KernelBuilder, op: Op) -> None:
        """The narrow elements that make up a wide one must be in one lane."""
        (source,), level = op.operands, self.planned(op.result)
        ratio = max(v.type.size for v in (source, op.result)) // min(v.type.size for v in (source, op.result))

        def narrow(table: np.ndarray) -> np.ndarray:
            return np.add.outer(table * ratio, np.arange(ratio)).reshape(len(table), -1)

        if source.type.size > op.result.type.size:
            x, table = self.fetch(b, [self.held(source)], narrow(level.table())), level.table()
        else:
            x, table = self.one(source), narrow(self.actual(source).table())
        self.made(b, op.result, [(b.put(op.name, vector(table.shape[1:], op.result.dtype), x=x), table)])

    def vector_multi_reduction(self, b: KernelBuilder, op: Op) -> None:
        (x, *acc), dims = op.operands, op.attr("reduction_dims", (0,))
        level, name = self.actual(x), combiner(op.attr("kind"), x.dtype)
        kept = Level(tuple(cut for d, cut in enumerate(level.cuts) if d not in dims), (), self.owners)

        def combine(x: Value, y: Value) -> Value:
            return b.put(name, x.type, x=x, y=y)

        rows = np.moveaxis(_numbered(level.local), dims, range(len(dims))).reshape(-1, math.prod(kept.local))
        slots, everyone = np.tile(rows.ravel(), (self.owners, 1)), np.arange(self.owners)
        total = reduce(
            combine, (self.fetch(b, [(self.one(x), np.sort(slots))], np.tile(row, (self.owners, 1))) for row in rows)
        )
        for cut in (level.cuts[d] for d in dims):
            n, stride = cut.unit // cut.data, cut.axis.stride
            own = everyone // stride % cut.axis.size
            # A butterfly where it can be one; otherwise each lane asks all the others, in one order.
            doubling = n & (n - 1) == 0 == cut.axis.size % n
            steps = (
                [[own, own ^ 1 << i] for i in range(n.bit_length() - 1)]
                if doubling
                else [[own * 0 + i for i in range(n)]]
            )
            for others in steps:
                lanes = [everyone + (other - own) * stride for other in others]
                held = (total, _numbered((self.owners, total.type.size)))
                total = reduce(combine, (self.fetch(b, [held], held[1][row]) for row in lanes))
        total = total if op.result.rank else self.element(b, total, 0)
        for value in acc:
            total = combine(self.get(b, value, kept)[0] if value.rank else self.one(value), total)
        self.give(op.result, kept, [total])

    vector_reduction = vector_multi_reduction

    def xegpu_dpas(self, b: KernelBuilder, op: Op) -> None:
        """In the hardware's steps. Where one overhangs, rows and columns are repeated, and the depth has zeros."""
        (x, y, *acc), n, k = op.operands, self.owners, chips.depth(op.operands[0].dtype)
        m = next((m for m in range(min(x.shape[0], chips.ROWS), chips.ROWS + 1) if native((m, k), n)), 0)
        need(m, f"{n} lanes cannot multiply in steps of {k}. Use 8 or 16 lanes.")

        def steps(value: Value, block: Shape, depth: int | None = None) -> dict[Shape, np.ndarray]:
            numbers, level = _numbered(value.shape), native(block, n)
            assert level
            for dim, (size, step) in enumerate(zip(value.shape, block, strict=True)):
                how: dict[str, Any] = {"constant_values": value.type.size} if dim == depth else {"mode": "edge"}
                numbers = np.pad(numbers, [(0, -size % step * (d == dim)) for d in range(2)], **how)
            return {at: numbers.ravel()[own.ravel()[level.table()]] for at, own in _blocks(numbers.shape, block)}

        def operand(value: Value, block: Shape, depth: int) -> dict[Shape, Value]:
            zero = b.number(0, vector((1,), value.dtype)), np.full((n, 1), value.type.size)
            return {at: self.fetch(b, [self.held(value), zero], own) for at, own in steps(value, block, depth).items()}

        xs, ys, sums = operand(x, (m, k), 1), operand(y, (k, n), 0), []
        for (i, j), table in steps(op.result, (m, n)).items():
            total = self.fetch(b, [self.held(acc[0])], table) if acc else None
            for step in range(0, x.shape[1], k):
                total = b.put(op.name, vector((m,), op.result.dtype), a=xs[i, step], b=ys[step, j], acc=total)
            assert total
            sums.append((total, table))
        self.made(b, op.result, sums)

    def xegpu_load_nd(self, b: KernelBuilder, op: Op) -> None:
        """In the hardware's blocks: those in which the lanes have the vector already, if there are any."""
        (source,), value = group(op, "source"), moved_value(op)
        if not value:
            b.do(op.name, **self.fields(op, source=self.window(source, source.shape)))
            return
        level, order = self.planned(value) if op.results else self.actual(value), order_of(op, value.rank)
        turned = (
            value.rank == 2
            and bool(op.results)
            and width(value.dtype) >= 32
            and level.cuts[0].axis.size == self.owners > 1
        )
        cut, step = level.cuts[0 if turned else -1], -1 if turned else 1
        shape = value.shape[::step]
        block = (*shape[:-1], cut.unit) if native((*shape[:-1], cut.unit), self.owners) and value.rank == 2 else shape
        own, whole = native(block, self.owners), Level.whole(value.shape, self.owners)
        if not own:  # Every lane moves all of it.
            given = self.fields(op, source=self.window(source, source.shape))
            if op.results:
                self.give(value, whole, [self.part(b, b.put(op.name, value.type, **given))])
            else:
                self.as_first(b, whole, partial(_do, op, given | {"x": self.whole(b, value)}))
            return
        order, back = order[::step], np.argsort(order[::step]).tolist()
        given = self.fields(op, source=self.window(source, tuple(block[d] for d in back)))
        given["transpose"] = order if order == (1, 0) else None
        given["packed"] = (
            value.rank == 2
            and order == (0, 1)
            and level.block[0] * width(value.dtype) == 32 > width(value.dtype)
            and bool(op.results)
        ) or None
        pieces, numbers = [], _numbered(value.shape).T if turned else _numbered(value.shape)
        for at, inside in _blocks(shape, block):
            table = numbers.ravel()[inside.ravel()[own.table()]]
            fields = given | {
                "const_offsets": [b.folded("addi", x, at[d]) for x, d in zip(given["const_offsets"], back, strict=True)]
            }
            if op.results:
                pieces.append((b.put(op.name, vector(table.shape[1:], value.dtype), **fields), table))
            else:
                b.do(op.name, x=self.fetch(b, [self.held(value)], table), **fields)
        if pieces:
            self.made(b, value, pieces)

    xegpu_store_nd = xegpu_prefetch_nd = xegpu_load_nd

    def xegpu_load_matrix(self, b: KernelBuilder, op: Op) -> None:
        """Each lane moves its own blocks."""
        value, given = moved_value(op), self.fields(op, source=self.one(group(op, "source")[0]), subgroup_block_io=None)
        assert value
        level = self.planned(value) if op.results else self.actual(value)
        level = level.keeping([d for d, cut in enumerate(level.cuts) if cut.is_whole])
        shape, table = (1, 1, *level.block)[-2:], level.table()
        slots = (
            [inside.ravel() for _, inside in _blocks(level.local, level.block)] if value.rank else [np.zeros(1, int)]
        )

        def fields(b: KernelBuilder, block: Shape) -> dict[str, Any]:
            own = [0, 0, *self.origin(b, level, block)][-2:]
            return given | {
                "const_offsets": [b.folded("addi", x, y) for x, y in zip(given["const_offsets"], own, strict=True)]
            }

        if op.results:
            loads = (b.put(op.name, vector(shape, value.dtype), **fields(b, block)) for block in level.blocks())
            self.made(b, value, [(self.part(b, x), table[:, own]) for x, own in zip(loads, slots, strict=True)])
            return
        parts = [self.shaped(b, self.fetch(b, [self.held(value)], table[:, own]), shape) for own in slots]

        def store(b: KernelBuilder) -> None:
            for block, x in zip(level.blocks(), parts, strict=True):
                b.do(op.name, x=x, **fields(b, block))

        self.as_first(b, level, store)

    xegpu_store_matrix = xegpu_load_matrix

    def xegpu_load(self, b: KernelBuilder, op: Op) -> None:
        """The offsets go round the lanes, and each access moves one chunk a lane."""
        (source, offsets), value, chunk = self.addresses(op), moved_value(op), chunk_of(op)
        groups = {key: group(op, key)[0] for key in ("mask", "x") if key in SYNTAX[op.name].groups} | {
            "offsets": offsets
        }
        type, pieces = (
            vector((1, chunk) if chunk > 1 and "atomic" in op.name else (chunk,), value.dtype if value else ""),
            [],
        )
        for start in range(0, offsets.type.size, self.owners):
            real = min(offsets.type.size - start, self.owners)
            rows = (start + np.arange(self.owners) % real)[:, None]
            table = rows * chunk + np.arange(chunk)
            given = {key: self.fetch(b, [self.held(v)], table if key == "x" else rows) for key, v in groups.items()}
            if real < self.owners and "mask" in given:
                inside = self.shaped(b, b.test("ult", self.me(b), real), (1,))
                given["mask"], table = b.put("arith.andi", inside.type, x=given["mask"], y=inside), table.copy()
                table[real:] = value.type.size if value else 0
            given |= {"x": self.shaped(b, given["x"], type.shape)} if "x" in given else {}
            if got := self.gather(b, op, type if op.results else None, source, **given):
                pieces.append((self.part(b, got), table))
        if pieces:
            self.made(b, op.result, pieces)

    xegpu_store = xegpu_prefetch = xegpu_atomic_rmw = xegpu_load


def _do(op: Op, given: dict[str, Any], b: KernelBuilder) -> None:
    b.do(op.name, **given)


def _repeats(op: Op) -> bool:
    """Whether it makes a vector of one scalar."""
    return (
        is_splat(op.attr("value"))
        if op.name == "arith.constant"
        else op.name in ("vector.broadcast", "vector.splat") and not op.operands[0].type.kind
    )
