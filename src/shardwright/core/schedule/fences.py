"""Make the back end keep the order in which collectives and long kernels overlap.

Left alone, XLA:GPU combines the reductions of a whole layer into one that nothing is left to hide, and may put a kernel
that was to hide a gather after the gather's user. So while a collective is in flight, a *fence* stands before each
anchor: a barrier that the anchor and the collectives issued with it must wait for, and that itself waits for the anchor
before and for the collectives that are over.
"""

from __future__ import annotations

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.schedule.tasks import is_anchor


def fence(region: Region, builder: TileBuilder) -> Region:
    fencer = _Fencer(builder.nested(), region)
    slot: list[Op] = []
    for op in region.ops:
        if is_anchor(op):
            fencer.add(slot, op.map_control_flow(lambda inner: fence(inner, builder)))
            slot = []
        else:
            slot.append(op)
    return region.with_ops([*fencer.b.ops, *slot])


class _Fencer:
    def __init__(self, b: TileBuilder, region: Region) -> None:
        self.b = b
        self._producers = {value: op for op in region.ops for value in op.results}
        self._in_flight: dict[Value, None] = {}  # the results of the collectives that nothing has used yet
        self._last_anchor: Op | None = None

    def add(self, slot: list[Op], anchor: Op) -> None:
        """An anchor, after the ops that lie between it and the one before."""
        b = self.b
        issued = _left_in_flight(slot, anchor)
        before = [op for op in slot if op not in issued]
        used = {value for op in (*before, anchor) for value in op.inputs}
        arrived = [value for value in self._in_flight if value in used]
        self._in_flight = {value: None for value in self._in_flight if value not in used}
        self._in_flight.update({value: None for op in issued for value in op.results})
        b.ops += before
        entry = self._entry_of(anchor)
        if entry and (self._in_flight or arrived):
            sent = [value for op in issued for value in op.operands if self._producers.get(value) not in issued]
            passing = list(dict.fromkeys([entry, *sent]))
            last = self._last_anchor.results[:1] if self._last_anchor else ()
            awaited = _not_implied([*last, *arrived], passing, before)
            b.location = anchor.location
            passed = dict(zip(passing, b.barrier([*passing, *awaited]), strict=False))
            issued = {op.with_operands(passed.get(value, value) for value in op.operands): None for op in issued}
            anchor = anchor.with_operands(passed.get(value, value) for value in anchor.operands)
        b.ops += [*issued, anchor]
        self._last_anchor = anchor

    def _entry_of(self, anchor: Op) -> Value | None:
        """The operand by which the anchor waits: one that is stored anyway, so that no fusion is lost."""

        def is_fused(value: Value) -> bool:
            producer = self._producers.get(value)
            return producer is not None and not is_anchor(producer) and not transfers_of(producer)

        def is_conversion(value: Value) -> bool:
            producer = self._producers.get(value)
            return producer is not None and producer.name in traits.ELEMENTWISE and len(producer.operands) == 1

        tensors = [value for value in anchor.operands if value.known is None and value.type.is_tensor and value.rank]
        return min(tensors, key=lambda value: (is_fused(value), is_conversion(value)), default=None)


def _left_in_flight(slot: list[Op], anchor: Op) -> dict[Op, None]:
    """The collectives of a slot that neither the anchor waits for, nor a kernel of the slot."""
    needed = set(anchor.inputs)
    backwards = []
    for op in reversed(slot):
        if transfers_of(op) and needed.isdisjoint(op.results):
            backwards.append(op)
        else:
            needed.update(op.operands)
    return dict.fromkeys(reversed(backwards))


def _not_implied(awaited: list[Value], passing: list[Value], slot: list[Op]) -> list[Value]:
    """Those of `awaited` that the values `passing` are not made of, by way of the ops of `slot`."""
    ancestors = set(passing)
    for op in reversed(slot):
        if not ancestors.isdisjoint(op.results):
            ancestors.update(op.operands)
    return [value for value in dict.fromkeys(awaited) if value not in ancestors and value.type.is_tensor]
