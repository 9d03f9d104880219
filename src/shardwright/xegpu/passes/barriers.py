"""Keep a workgroup's accesses in their order when its subgroups go their own ways.

Two accesses to a buffer, one of them a write, need a barrier between them unless every element that both touch has
the same one owner in both. Owners repeat along a dimension, so offsets need only agree up to that period.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import walk_all
from shardwright.mlir.asm.syntax import mixed_list, operand_group
from shardwright.xegpu.accesses import (
    ACCESSES,
    SCATTERED_OPS,
    is_allocated,
    moved_value,
    source_of,
    transpose_order,
    underlying_buffer,
)
from shardwright.xegpu.descriptors import TENSOR_DESC
from shardwright.xegpu.kernel import defined_values, defining_ops
from shardwright.xegpu.levels import Cut, Level
from shardwright.xegpu.passes.indices import IndexSums, Unknown

AccessLevel = Callable[[Op, Value], Level]  # how an access cuts its vector among the subgroups


class _Ownership(NamedTuple):
    """Accesses with equal keys give each element to the same subgroup, while the `unknowns` stay as they are."""

    key: Hashable
    unknowns: frozenset[Unknown] = frozenset()


class _Footprint(NamedTuple):
    """What matters of an access for its order."""

    buffer: Value | None  # None if it may be any
    writes: bool
    ownership: _Ownership | None = None  # None if any subgroup may touch any element

    def conflicts(self, other: _Footprint) -> bool:
        may_overlap = self.buffer is other.buffer or self.buffer is None or other.buffer is None
        same_owners = self.ownership and other.ownership and self.ownership.key == other.ownership.key
        return may_overlap and (self.writes or other.writes) and not same_owners


def insert_barriers(kernel: Op, access_level: AccessLevel) -> Op:
    """The normalized `kernel`, with a barrier before each access that needs one."""
    analysis = _FootprintAnalysis(kernel, access_level)
    placement = _Placement({op: analysis.footprint(op) for op in walk_all(kernel) if op.name in ACCESSES})
    placement.scan(kernel.regions[0], set())
    return _with_barriers(kernel, placement.after_barrier)


class _FootprintAnalysis:
    def __init__(self, kernel: Op, access_level: AccessLevel) -> None:
        self._args = kernel.regions[0].args
        self._definitions = defining_ops(kernel)
        self._sums = IndexSums(kernel)
        self._access_level = access_level

    def footprint(self, op: Op) -> _Footprint:
        buffer = underlying_buffer(source_of(op), self._definitions)
        is_known = buffer in self._args or is_allocated(buffer, self._definitions)
        writes = "load" not in op.name
        return _Footprint(buffer if is_known else None, writes, self._ownership(op, writes))

    def _ownership(self, op: Op, writes: bool) -> _Ownership | None:
        if op.name == "xegpu.atomic_rmw":  # Updates of one kind commute.
            return None if op.attr("kind") == "assign" else _Ownership(op.attr("kind"))
        moved = moved_value(op)
        assert moved
        level = self._access_level(op, moved)
        dims = zip(transpose_order(op, moved.rank), level.cuts, strict=True)
        cuts = {d: cut for d, cut in dims if not cut.is_whole}
        if not op.name.startswith("xegpu.") or not cuts:  # The first subgroup writes it, and all read it.
            return _Ownership("first") if writes else None
        if level.shared_axes() and not writes:
            return None
        if op.name in SCATTERED_OPS:
            return _scattered_ownership(op, moved, cuts)
        return self._block_ownership(op, moved.rank, cuts)

    def _block_ownership(self, op: Op, rank: int, cuts: Mapping[int, Cut]) -> _Ownership:
        source = source_of(op)
        creation = self._definitions.get(source) if source.type.kind == TENSOR_DESC else None
        view = creation.operands if creation else (source,)
        view_attrs = creation.attrs if creation else None
        offsets = mixed_list(op, "const_offsets")[-rank:]
        unknowns: set[Unknown] = set(view)
        dims = set()
        for d, cut in cuts.items():
            period = cut.round_size
            start = {unknown: n % period for unknown, n in self._sums.of(offsets[d]).items() if n % period}
            dims.add((d - rank, cut.axis, cut.data, period, frozenset(start.items())))
            unknowns.update(start)
        return _Ownership((view, view_attrs, frozenset(dims)), frozenset(unknowns))


def _scattered_ownership(op: Op, moved: Value, cuts: Mapping[int, Cut]) -> _Ownership | None:
    (offsets,) = operand_group(op, "offsets")
    if moved.shape != offsets.shape:  # Chunks may overlap.
        return None
    addressing = (source_of(op), offsets, *operand_group(op, "mask"))
    return _Ownership((addressing, moved.shape, tuple(cuts.items())), frozenset(addressing))


def _join(*groups: Iterable[_Footprint]) -> set[_Footprint]:
    """Their union, with at most one read and one write for each buffer: nothing agrees with two that differ."""
    joined: dict[_Footprint, _Footprint] = {}
    for footprint in chain(*groups):
        general = footprint._replace(ownership=None)
        if joined.setdefault(general, footprint) != footprint:
            joined[general] = general
    return set(joined.values())


class _Placement:
    """Walk the kernel with the footprints since the last barrier, which are pending."""

    def __init__(self, footprints: Mapping[Op, _Footprint]) -> None:
        self._footprints = footprints
        self.after_barrier: set[Op] = set()  # the accesses that need one before them

    def scan(self, region: Region, pending: set[_Footprint]) -> set[_Footprint]:
        """From what is pending before the region, to what is after it."""
        for op in region.ops:
            if footprint := self._footprints.get(op):
                if op in self.after_barrier or any(map(footprint.conflicts, pending)):
                    self.after_barrier.add(op)
                    pending = set()
                pending = _join(pending, [footprint])
            elif op.name == "gpu.barrier":
                pending = set()
            elif op.name == "scf.if":
                pending = self._scan_branches(op, pending)
            elif op.regions:
                pending = self._scan_loop(op, pending)
        return pending

    def _scan_branches(self, op: Op, pending: set[_Footprint]) -> set[_Footprint]:
        outcomes = [self.scan(region, pending) for region in op.regions]
        if len(outcomes) == 1:
            outcomes.append(pending)
        return _join(*outcomes)

    def _scan_loop(self, loop: Op, before: set[_Footprint]) -> set[_Footprint]:
        pending = _join(before, self._from_last_trip(loop))
        after = pending
        for region in loop.regions:
            pending = self.scan(region, pending)
            after = _join(after, pending)
        return after

    def _from_last_trip(self, loop: Op) -> Iterator[_Footprint]:
        """The footprints that no barrier parts from the next trip, as that trip must see them."""
        changing: set[Unknown] = set()
        for op in walk_all(loop):
            changing.update([op, *defined_values(op)])
        ops = [op for region in loop.regions for op in region.ops]
        last_barrier = max((i for i, op in enumerate(ops) if op.name == "gpu.barrier"), default=0)
        for op in chain.from_iterable(map(walk_all, ops[last_barrier:])):
            if footprint := self._footprints.get(op):
                stays = footprint.ownership and footprint.ownership.unknowns.isdisjoint(changing)
                yield footprint if stays else footprint._replace(ownership=None)


def _with_barriers(op: Op, after_barrier: set[Op]) -> Op:
    if not op.regions:
        return op
    regions = []
    for region in op.regions:
        ops = []
        for inner in region.ops:
            if inner in after_barrier:
                ops.append(Op("gpu.barrier", (), (), location=inner.location))
            ops.append(_with_barriers(inner, after_barrier))
        regions.append(Region(region.args, tuple(ops), region.returns))
    return op.with_regions(regions)
