"""Derive the layout of one vector from that of another.

A layout's fields have an entry for each dimension of its vector, and one for each dimension that is sliced away.
"Entry" here always means a position in the fields.

>>> print(transpose_layout(Layout(lane_layout=(2, 8), lane_data=(1, 2)), (1, 0)))
#xegpu.layout<lane_layout = [8, 2], lane_data = [2, 1], order = [0, 1]>
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from shardwright.xegpu.layout import LEVELS, Layout
from shardwright.xegpu.levels import Shape


def _entry_count(layout: Layout) -> int:
    return layout.rank + len(layout.sliced)


def _rearrange(layout: Layout, entries: Sequence[int | None], shape: Shape = ()) -> Layout:
    """Dimension i gets the entry `entries[i]`, or if that is None a new one that leaves `shape[i]` whole.

    The entries that are left over are sliced away.
    """
    kept = [entry for entry in entries if entry is not None]
    left_over = [entry for entry in range(_entry_count(layout)) if entry not in kept]
    if len(kept) == len(entries) and kept == sorted(kept):
        return replace(layout, sliced=tuple(left_over))

    sources = [*entries, *left_over]
    ones = (1,) * len(sources)
    new_entries = {"sg_layout": ones, "sg_data": shape, "inst_data": shape, "lane_layout": ones, "lane_data": ones}
    fields: dict[str, Shape] = {}
    for name, new in new_entries.items():
        if old := getattr(layout, name):
            fields[name] = tuple(new[i] if source is None else old[source] for i, source in enumerate(sources))

    rearranged = Layout(**fields, sliced=tuple(range(len(entries), len(sources))))

    old_order = layout.order or reversed(range(_entry_count(layout)))
    order = [sources.index(entry) for entry in old_order]
    order += [i for i, source in enumerate(sources) if source is None]
    return _with_order(rearranged, order)


def _with_order(layout: Layout, order: Sequence[int]) -> Layout:
    """An order matters only among the entries that have several owners, and is left out if those are row-major."""
    grids = [grid for grid in (layout.sg_layout, layout.lane_layout) if grid]
    significant = [entry for entry in order if any(grid[entry] > 1 for grid in grids)]
    return layout if significant == sorted(significant, reverse=True) else replace(layout, order=tuple(order))


def transpose_layout(layout: Layout, permutation: Sequence[int]) -> Layout:
    return _rearrange(layout, [layout.dims[d] for d in permutation])


def transfer_layout(layout: Layout, source: Sequence[object], target: Sequence[object], shape: Shape) -> Layout:
    """From a vector whose dimensions the loops `source` index, to one of `shape` that the loops `target` index.

    A dimension that only the target has takes over an entry that it would otherwise slice away.
    """
    entries = [layout.dims[source.index(loop)] if loop and loop in source else None for loop in target]
    free = [entry for entry in range(_entry_count(layout)) if entry not in entries]
    unmatched = [d for d, entry in enumerate(entries) if entry is None]
    last_free = free[max(len(free) - len(unmatched), 0) :]
    for d, entry in zip(unmatched, last_free, strict=False):
        entries[d] = entry
    return _rearrange(layout, entries, shape)


def rescale_last_dim(layout: Layout, old_size: int, new_size: int) -> Layout:
    """For a bitcast: the blocks along the last dimension cover the same bits as before."""
    last = layout.dims[-1]
    scaled: dict[str, Shape] = {}
    for names in LEVELS.values():
        if data := list(getattr(layout, names.data)):
            data[last] = max(data[last] * new_size // old_size, 1)
            scaled[names.data] = tuple(data)
    return replace(layout, **scaled)


def with_explicit_sg_data(layout: Layout, shape: Shape) -> Layout:
    """The default for sg_data depends on the shape, so it must be written out before it goes to another vector."""
    if layout.sg_data or not layout.sg_layout:
        return layout
    block = dict(zip(layout.dims, layout.level("subgroup", shape).block, strict=True))
    return replace(layout, sg_data=tuple(block.get(entry, 1) for entry in range(_entry_count(layout))))


def merge_level(old: Layout | None, new: Layout | None, level: str) -> Layout | None:
    """`old`, with the fields of one level from `new` if it lacks them."""
    if not old or not new:
        return old or new
    if old.has(level) or not new.has(level) or old.sliced != new.sliced or old.rank != new.rank:
        return old
    fields = {name: getattr(new, name) for name in LEVELS[level] if name}
    if not (old.has("subgroup") or old.has("lane")):
        fields["order"] = new.order
    return replace(old, **fields)
