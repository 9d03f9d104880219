"""Bring a lane the elements of a vector that an op needs.

The one part of a vector is a flat vector with the lane's elements: its fragment. A position in it is a slot. All lanes
run the same ops, so `fetch` costs nothing where each has what it needs at the same slots, and else takes shuffles.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Type, Value
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.literals import INDEX, make_constant
from shardwright.mlir.dialects.vector import vector_type
from shardwright.xegpu.levels import Level, common_step
from shardwright.xegpu.passes.builder import KernelBuilder
from shardwright.xegpu.passes.distributor import Distributor

_I32 = Type.scalar("i32")
_SHUFFLED_AS = {"index": "i64", "i1": "i32"}  # gpu.shuffle cannot take these types.
# A lane offers one slot in a shuffle. It is cheapest if that is the same in all lanes, unless this takes more than so
# many shuffles for each slot of the result.
_MAX_SHUFFLES_PER_SLOT = 4


class Fragment(NamedTuple):
    """A new value, and what is in it."""

    value: Value
    table: np.ndarray  # for each lane and slot, the number of the element there


class _Locations(NamedTuple):
    """For each lane and each slot of a result, the lane and the slot where its element is."""

    lanes: np.ndarray
    slots: np.ndarray

    def is_remote(self) -> np.ndarray:
        return self.lanes != np.arange(len(self.lanes))[:, None]

    def uniform_shuffle_count(self) -> int:
        """How many shuffles it takes if all lanes offer the same slot in each."""
        remote_columns = self.slots.T[self.is_remote().any(0)]
        return sum(len(set(column)) for column in remote_columns.tolist())


class _Shuffle(NamedTuple):
    """For each lane, the slot that it offers, and the lane that it asks."""

    offered: np.ndarray
    asked: np.ndarray


class _Want(NamedTuple):
    """An element that another lane has."""

    distance: int  # Each lane starts with its neighbour, so that they do not all ask the same one.
    lane: int
    slot: int


def _locate(table: np.ndarray, wanted: np.ndarray) -> _Locations:
    """A lane takes its own copy of an element if it has one, and else that of the first lane that does."""
    everyone = np.arange(len(table))[:, None]
    slot_of = np.full((len(table), table.max() + 1), -1)  # by lane and element
    slot_of[everyone, table] = np.arange(table.shape[1])
    is_own = slot_of[everyone, wanted] >= 0
    first_holder = (slot_of >= 0).argmax(0)
    lanes = np.where(is_own, everyone, first_holder[wanted])
    return _Locations(lanes, slot_of[lanes, wanted])


def _schedule_shuffles(locations: _Locations) -> list[_Shuffle]:
    """Shuffles that bring each lane all its remote elements, chosen greedily."""
    count = len(locations.lanes)
    wants = []
    for lane in range(count):
        places = zip(locations.lanes[lane].tolist(), locations.slots[lane].tolist(), strict=True)
        wants.append(sorted({_Want((other - lane) % count, other, slot) for other, slot in places if other != lane}))

    shuffles = []
    while any(wants):
        offers: dict[int, int] = {}
        asked = np.arange(count)
        for lane, pending in enumerate(wants):
            for want in pending:
                if offers.setdefault(want.lane, want.slot) == want.slot:
                    asked[lane] = want.lane
                    pending.remove(want)
                    break
        offered = np.array([offers.get(lane, 0) for lane in range(count)])
        shuffles.append(_Shuffle(offered, asked))
    return shuffles


def _concatenate(b: KernelBuilder, fragments: Sequence[Fragment]) -> Fragment:
    first, *others = (fragment.value for fragment in fragments)
    joined = first if first.rank else b.as_vector(first, (1,))
    for other in others:
        size = joined.type.size + other.type.size
        flat = b.as_vector(other, (other.type.size,))
        joined = b.emit_value(
            "vector.shuffle", joined.type.with_shape((size,)), x=joined, y=flat, mask=tuple(range(size))
        )
    return Fragment(joined, np.concatenate([fragment.table for fragment in fragments], 1))


def select_slots(b: KernelBuilder, x: Value, slots: Sequence[int]) -> Value:
    """A fragment with those slots of `x`, which are the same in all lanes."""
    if list(slots) == list(range(x.type.size)):
        return x
    return b.emit_value("vector.shuffle", x.type.with_shape((len(slots),)), x=x, y=x, mask=tuple(slots))


def extract_slot(b: KernelBuilder, x: Value, slot: Extent) -> Value:
    return b.once((x, slot), lambda: b.emit_value("vector.extract", Type.scalar(x.dtype), x=x, static_position=[slot]))


class FragmentMover(Distributor):
    def fragment(self, value: Value) -> Fragment:
        return Fragment(self.single(value), self.actual_level(value).table())

    def as_part(self, b: KernelBuilder, whole: Value) -> Value:
        return b.as_vector(whole, (whole.type.size,)) if whole.type.kind == "vector" else whole

    def whole(self, b: KernelBuilder, value: Value) -> Value:
        flat = super().whole(b, value)
        return b.as_vector(flat, value.shape) if value.type.kind == "vector" else flat

    def rewrite_arguments(self, b: KernelBuilder, args: Sequence[Value]) -> tuple[Value, ...]:
        new_args = super().rewrite_arguments(b, args)
        self.replace(args, [self.as_part(b, arg) for arg in new_args])
        return new_args

    def parts_at(self, b: KernelBuilder, value: Value, level: Level) -> list[Value]:
        return [b.once((value, level), lambda: self.fetch(b, [self.fragment(value)], level.table()))]

    def define_from(
        self, b: KernelBuilder, value: Value, sources: Sequence[Fragment], numbers: np.ndarray | None = None
    ) -> None:
        """Define `value` at its planned level. `numbers` gives the sources' number for each of its elements."""
        level = self.planned_level(value)
        wanted = level.table() if numbers is None else numbers.ravel()[level.table()]
        fetched = self.fetch(b, sources, wanted)
        self.define(value, level, [fetched if value.type.kind else extract_slot(b, fetched, 0)])

    def fetch(self, b: KernelBuilder, sources: Sequence[Fragment], wanted: np.ndarray) -> Value:
        """The fragment in which each lane has the elements that its row of `wanted` numbers."""
        source = _concatenate(b, [fragment for fragment in sources if np.isin(fragment.table, wanted).any()])
        locations = _locate(source.table, wanted)
        if not locations.is_remote().any() and (locations.slots == locations.slots[0]).all():
            return select_slots(b, source.value, locations.slots[0].tolist())
        size = wanted.shape[1]
        if locations.uniform_shuffle_count() > _MAX_SHUFFLES_PER_SLOT * size:
            received = self._receive_remote(b, source, locations)
            return self.fetch(b, [source, received], wanted)
        elements = []
        for lanes, slots in zip(locations.lanes.T, locations.slots.T, strict=True):
            key = (source.value, lanes.tobytes(), slots.tobytes())
            elements.append(b.once(key, partial(self._fetch_element, b, source.value, lanes, slots)))
        return b.emit_value("vector.from_elements", source.value.type.with_shape((size,)), elements=elements)

    def _receive_remote(self, b: KernelBuilder, source: Fragment, locations: _Locations) -> Fragment:
        """A fragment in which each lane has all that it needs from others, in any order."""
        elements = []
        numbers = []
        for offered, asked in _schedule_shuffles(locations):
            offer = extract_slot(b, source.value, self._by_lane(b, offered))
            elements.append(self._shuffle(b, offer, asked))
            numbers.append(source.table[asked, offered[asked]])
        type = source.value.type.with_shape((len(elements),))
        return Fragment(b.emit_value("vector.from_elements", type, elements=elements), np.stack(numbers, 1))

    def _fetch_element(self, b: KernelBuilder, x: Value, lanes: np.ndarray, slots: np.ndarray) -> Value:
        """A scalar in which lane i has what is at `slots[i]` in the fragment of `lanes[i]`."""
        if (lanes == np.arange(self.owners)).all():
            return extract_slot(b, x, self._by_lane(b, slots))
        first, *others = np.unique(slots).tolist()
        element = self._shuffle(b, extract_slot(b, x, first), lanes)
        for slot in others:
            candidate = self._shuffle(b, extract_slot(b, x, slot), lanes)
            is_wanted = b.compare_integers("eq", b.constant(self._by_lane(b, slots)), slot)
            element = b.emit_value("arith.select", element.type, condition=is_wanted, x=candidate, y=element)
        return element

    def _shuffle(self, b: KernelBuilder, x: Value, lanes: np.ndarray) -> Value:
        """A scalar in which lane i has the scalar `x` of `lanes[i]`."""
        if x.dtype in _SHUFFLED_AS:
            wide = b.widen(x, _SHUFFLED_AS[x.dtype])
            return b.narrow(self._shuffle(b, wide, lanes), x.dtype)
        masks = set((lanes ^ np.arange(len(lanes))).tolist())
        mode = "xor" if len(masks) == 1 else "idx"
        offset = _as_i32(b, masks.pop() if mode == "xor" else self._by_lane(b, lanes))
        width = b.constant(self.owners, _I32)
        shuffled, _ = b.emit("gpu.shuffle", (x, offset, width), (x.type, Type.scalar("i1")), (("mode", mode),))
        return shuffled

    def _by_lane(self, b: KernelBuilder, numbers: np.ndarray) -> Extent:
        """An index that is `numbers[i]` in lane i: computed if they are evenly spaced, and else looked up."""
        step = common_step(numbers)
        if step is not None:
            scaled = b.index_op("muli", self.owner_id(b), step) if step else 0
            return b.index_op("addi", scaled, int(numbers[0]))

        def look_up() -> Value:
            type = vector_type(numbers.shape, "index")
            entries = b.emit_value("arith.constant", type, value=make_constant(numbers.tolist(), type))
            return b.emit_value("vector.extract", INDEX, x=entries, static_position=[self.owner_id(b)])

        return b.once(tuple(numbers.tolist()), look_up)


def _as_i32(b: KernelBuilder, index: Extent) -> Value:
    if isinstance(index, int):
        return b.constant(index, _I32)
    return b.once((index, _I32), lambda: b.emit_value("arith.index_cast", _I32, x=index))
