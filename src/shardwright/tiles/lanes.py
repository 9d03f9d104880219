"""From a subgroup's program to a lane's. Each vector becomes the flat fragment that one lane holds.

Memory and dpas work in the hardware's own layouts. One mechanism, `fetch`, gives the lanes any other elements that they
need: for nothing if each has its own at the same slots, and else by shuffles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from shardwright.asm.builder import Extent
from shardwright.asm.literals import INDEX, is_splat, literal
from shardwright.asm.places import need
from shardwright.asm.syntax import SYNTAX, group
from shardwright.dialects.vector import MOVING, combiner, moved, vector
from shardwright.ir import Op, Type, Value
from shardwright.tiles import chips
from shardwright.tiles.descriptors import chunk_of, order_of, width
from shardwright.tiles.distributor import Distributor
from shardwright.tiles.infer import moved_value
from shardwright.tiles.kernel import RESULT
from shardwright.tiles.levels import Level, Shape, native
from shardwright.tiles.rewriter import KernelBuilder
from shardwright.tiles.rules import is_pointwise

# A fragment, and for each lane the numbers of the elements in it.
Held = tuple[Value, np.ndarray]
_I32 = Type.scalar("i32")


def _numbered(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _blocks(shape: Shape, block: Shape) -> list[tuple[Shape, np.ndarray]]:
    """The corner and the elements' numbers of each."""
    numbers, corners = (
        _numbered(shape),
        (tuple(np.multiply(k, block).tolist()) for k in np.ndindex(*np.floor_divide(shape, block))),
    )
    return [(at, numbers[tuple(slice(i, i + n) for i, n in zip(at, block, strict=True))]) for at in corners]


class Lanes(Distributor):
    def held(self, value: Value) -> Held:
        return self.one(value), self.actual(value).table()

    def shaped(self, b: KernelBuilder, x: Value, shape: Shape) -> Value:
        if x.type.kind != "vector":
            return b.put("vector.broadcast", vector(shape, x.dtype), x=x)
        return x if x.shape == shape else b.put("vector.shape_cast", x.type.with_shape(shape), x=x)

    def part(self, b: KernelBuilder, whole: Value) -> Value:
        return self.shaped(b, whole, (whole.type.size,)) if whole.type.kind == "vector" else whole

    def enter(self, b: KernelBuilder, args: Sequence[Value]) -> tuple[Value, ...]:
        made = super().enter(b, args)
        self.parts.update((arg, [self.part(b, x)]) for arg, x in zip(args, made, strict=True))
        return made

    def whole(self, b: KernelBuilder, value: Value) -> Value:
        found = super().whole(b, value)
        return self.shaped(b, found, value.shape) if value.type.kind == "vector" else found

    def get(self, b: KernelBuilder, value: Value, level: Level) -> list[Value]:
        return [b.once((value, level), lambda: self.fetch(b, [self.held(value)], level.table()))]

    def by_lane(self, b: KernelBuilder, column: np.ndarray) -> Extent:
        steps = set(np.diff(column).tolist()) or {0}
        if len(steps) == 1:
            step = steps.pop()
            return b.folded("addi", b.folded("muli", self.me(b), step) if step else 0, int(column[0]))

        def looked_up() -> Value:
            type = vector(column.shape, "index")
            entries = b.put("arith.constant", type, value=literal(column.tolist(), type))
            return b.put("vector.extract", INDEX, x=entries, static_position=[self.me(b)])

        return b.once(tuple(column.tolist()), looked_up)

    def element(self, b: KernelBuilder, x: Value, slot: Extent) -> Value:
        return b.once((x, slot), lambda: b.put("vector.extract", Type.scalar(x.dtype), x=x, static_position=[slot]))

    def shuffled(self, b: KernelBuilder, x: Value, lanes: np.ndarray) -> Value:
        """The scalar `x` of those lanes."""
        if x.dtype in ("index", "i1"):
            there, back, wide = (
                ("index_cast", "index_cast", "i64") if x.dtype == "index" else ("extui", "trunci", "i32")
            )
            return b.put(
                f"arith.{back}", x.type, x=self.shuffled(b, b.put(f"arith.{there}", Type.scalar(wide), x=x), lanes)
            )
        masks = set((lanes ^ np.arange(len(lanes))).tolist())
        mode, other = ("xor", masks.pop()) if len(masks) == 1 else ("idx", self.by_lane(b, lanes))
        offset = (
            b.number(other, _I32)
            if isinstance(other, int)
            else b.once((other, _I32), lambda: b.put("arith.index_cast", _I32, x=other))
        )
        return b.emit(
            "gpu.shuffle", (x, offset, b.number(self.owners, _I32)), (x.type, Type.scalar("i1")), (("mode", mode),)
        )[0]

    def fetch(self, b: KernelBuilder, sources: Sequence[Held], wanted: np.ndarray) -> Value:
        """The fragment in which each lane has the elements that its row of `wanted` numbers."""
        sources = [(x, table) for x, table in sources if np.isin(table, wanted).any()]
        table, everyone = np.concatenate([table for _, table in sources], 1), np.arange(self.owners)
        x = sources[0][0] if sources[0][0].rank else self.shaped(b, sources[0][0], (1,))
        for more, _ in sources[1:]:
            size = x.type.size + more.type.size
            x = b.put(
                "vector.shuffle",
                x.type.with_shape((size,)),
                x=x,
                y=self.shaped(b, more, (more.type.size,)),
                mask=tuple(range(size)),
            )
        where = np.full((self.owners, table.max() + 1), -1)
        where[everyone[:, None], table] = np.arange(table.shape[1])
        own = where[everyone[:, None], wanted]
        lanes = np.where(own >= 0, everyone[:, None], (where >= 0).argmax(0)[wanted])
        slots, type = where[lanes, wanted], x.type.with_shape(wanted.shape[1:])
        if (own >= 0).all() and (slots == slots[0]).all():
            same = slots[0].tolist() == list(range(x.type.size))
            return x if same else b.put("vector.shuffle", type, x=x, y=x, mask=tuple(slots[0].tolist()))

        def column(lanes: np.ndarray, slots: np.ndarray) -> Value:
            if (lanes == everyone).all():
                return self.element(b, x, self.by_lane(b, slots))
            # A lane can offer only one of its slots at a time.
            found = None
            for slot in np.unique(slots).tolist():
                got = self.shuffled(b, self.element(b, x, slot), lanes)
                mine = found and b.test("eq", b.number(self.by_lane(b, slots)), slot)
                found = b.put("arith.select", got.type, condition=mine, x=got, y=found) if found else got
            assert found
            return found

        columns = (
            b.once((x, ls.tobytes(), ss.tobytes()), partial(column, ls, ss))
            for ls, ss in zip(lanes.T, slots.T, strict=True)
        )
        return b.put("vector.from_elements", type, elements=list(columns))

    def made(self, b: KernelBuilder, value: Value, sources: Sequence[Held], numbers: np.ndarray | None = None) -> None:
        """`numbers` says which element of the sources each of the value's is."""
        level = self.planned(value)
        x = self.fetch(b, sources, level.table() if numbers is None else numbers.ravel()[level.table()])
        self.give(value, level, [x if value.type.kind else self.element(b, x, 0)])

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
        (x, y, *acc), (m, n), k = op.operands, op.result.shape, op.operands[0].shape[1]
        m, k = (
            m if m <= chips.ROWS else math.gcd(m, chips.ROWS),
            chips.depth(x.dtype) if k % chips.depth(x.dtype) == 0 else k,
        )
        left, right, own = (native(shape, self.owners) for shape in ((m, k), (k, self.owners), (m, self.owners)))
        need(
            left and n % self.owners == 0,
            f"{self.owners} lanes cannot multiply {list(x.shape)} by {list(y.shape)}. Pad them.",
        )
        assert left and right and own
        xs, ys = (
            {
                at: self.fetch(b, [self.held(v)], numbers.ravel()[level.table()])
                for at, numbers in _blocks(v.shape, level.shape)
            }
            for v, level in ((x, left), (y, right))
        )
        sums = []
        for (i, j), numbers in _blocks(op.result.shape, own.shape):
            table = numbers.ravel()[own.table()]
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
        self.as_first(
            b,
            level,
            lambda b: [_do(op, fields(b, k) | {"x": x}, b) for k, x in zip(level.blocks(), parts, strict=True)],
        )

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
