"""What a lane holds of a vector, and how it gets other elements.

`fetch` costs nothing where each lane has what it needs at the same slots, and else takes shuffles.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from shardwright.core.ir import Type, Value
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.literals import INDEX, literal
from shardwright.mlir.dialects.vector import vector
from shardwright.xegpu.levels import Level
from shardwright.xegpu.passes.distributor import Distributor
from shardwright.xegpu.passes.rewriter import KernelBuilder

# A fragment, and for each lane the numbers of the elements in it.
Held = tuple[Value, np.ndarray]
_I32 = Type.scalar("i32")


def _rounds(lanes: np.ndarray, slots: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Shuffles that bring each lane the others' slots in its row: the slot that each offers, and whom it asks."""
    n, rounds = len(lanes), []
    # Each lane starts with its neighbour, so that they do not all ask the same one.
    pending = [
        sorted({((other - lane) % n, other, slot) for other, slot in zip(*rows, strict=True) if other != lane})
        for lane, rows in enumerate(zip(lanes.tolist(), slots.tolist(), strict=True))
    ]
    while any(pending):
        offered, asked = dict[int, int](), np.arange(n)
        for lane, own in enumerate(pending):
            for i, (_, other, slot) in enumerate(own):
                if offered.setdefault(other, slot) == slot:
                    asked[lane] = own.pop(i)[1]
                    break
        rounds.append((np.array([offered.get(lane, 0) for lane in range(n)]), asked))
    return rounds


class Fragments(Distributor):
    def held(self, value: Value) -> Held:
        return self.one(value), self.actual(value).table()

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
        # A lane offers one slot at a time: the same in all lanes, unless that takes far more shuffles.
        if sum(len(set(own)) for own in slots.T[(lanes != everyone[:, None]).any(0)].tolist()) > 4 * wanted.shape[1]:
            rounds = _rounds(lanes, slots)
            got = [self.shuffled(b, self.element(b, x, self.by_lane(b, offered)), asked) for offered, asked in rounds]
            numbers = np.stack([table[asked, offered[asked]] for offered, asked in rounds], 1)
            received = b.put("vector.from_elements", x.type.with_shape((len(got),)), elements=got)
            return self.fetch(b, [(x, table), (received, numbers)], wanted)

        def column(lanes: np.ndarray, slots: np.ndarray) -> Value:
            if (lanes == everyone).all():
                return self.element(b, x, self.by_lane(b, slots))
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
