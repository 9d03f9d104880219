"""Draw a sharding: which devices hold which tile. Notebooks show it as a table, and the report shows the same.

A drawing has a few tiles of each dimension, and names a few holders of each, so its size does not depend on the mesh's.

>>> mesh = Mesh.parse("x=64, y=16")
>>> shown_tiles(64), describe_holders(mesh, [(mesh.axis("x"),)], [2], width=8)
([0, 1, 2, None, 63], '32-47')
"""

from __future__ import annotations

import html
from collections.abc import Container, Iterable, Sequence
from itertools import pairwise, product
from typing import NamedTuple

from shardwright.core.sharding.mesh import Axes, Axis, Mesh, count

_MAX_SIDE = 8  # rows, and columns, before some are left out
_MAX_GRIDS = 4
_ROW_WIDTH = 32  # characters, which the cells of a row share


class Cell(NamedTuple):
    """One tile. Its `hue` is that of the first device that holds it, and so is the same in every drawing."""

    holders: str
    hue: int


class Grid(NamedTuple):
    """The tiles along two dimensions. None stands for those that are left out."""

    fixed: dict[int, int]  # which tile it shows of each further dimension that is split
    cells: list[list[Cell | None]]


class Drawing(NamedTuple):
    """A tensor of rank 0 or 1 has None for the dimensions that it lacks."""

    down: int | None
    across: int | None
    rows: list[int | None]  # the numbers of the tiles that are shown
    columns: list[int | None]
    grids: list[Grid]
    grids_left_out: int


def shown_tiles(tiles: int, wanted: Iterable[int] = ()) -> list[int | None]:
    """All of a few. Of many, the first ones, the last and those `wanted`, with None for each gap."""
    if tiles <= _MAX_SIDE:
        return list(range(tiles))
    shown: list[int | None] = [0]
    for previous, tile in pairwise(sorted({0, 1, 2, tiles - 1, *wanted})):
        shown += [tile] if tile == previous + 1 else [None, tile]
    return shown


def draw(
    mesh: Mesh, dims: Sequence[Axes], wanted: Sequence[Iterable[int]] = (), preferred: Container[int] = ()
) -> Drawing:
    """Split dimensions are drawn first, then the `preferred`. `wanted` has for each the tiles that must be shown."""
    by_interest = sorted(range(len(dims)), key=lambda d: (not dims[d], d not in preferred))
    sides: list[int | None] = [None, None, *sorted(by_interest[:2])]
    down, across = sides[-2:]

    def tiles_along(d: int | None) -> list[int | None]:
        return [0] if d is None else shown_tiles(count(dims[d]), wanted[d] if wanted else ())

    rows = tiles_along(down)
    columns = tiles_along(across)
    further = [d for d in by_interest[2:] if dims[d]]
    counts = [count(dims[d]) for d in further]
    total = count(axis for d in further for axis in dims[d])
    corners = [tuple(0 for _ in counts), tuple(n - 1 for n in counts)]

    def cell(tiles: dict[int | None, int | None]) -> Cell | None:
        if None in tiles.values():
            return None
        numbers = [tiles.get(d) or 0 for d in range(len(dims))]
        holders = describe_holders(mesh, dims, numbers, _ROW_WIDTH // len(columns))
        return Cell(holders, _first_holder(dims, numbers) * 320 // mesh.size)

    grids = []
    for numbers in product(*map(range, counts)) if total <= _MAX_GRIDS else corners:
        fixed = dict(zip(further, numbers, strict=True))
        cells = [[cell(dict([*fixed.items(), (down, row), (across, column)])) for column in columns] for row in rows]
        grids.append(Grid(fixed, cells))
    return Drawing(down, across, rows, columns, grids, total - len(grids))


def other_axes(mesh: Mesh, used: Iterable[Axis]) -> Axes:
    """What is left of the mesh's axes beside those that are `used`, major first."""
    used = sorted(used)
    left = []
    for axis in mesh.axes:
        start = 1
        for part in used:
            if part.name == axis.name:
                left.append(axis.part(start, part.pre // start))
                start = part.pre * part.size
        left.append(axis.part(start, axis.size // start))
    return tuple(axis for axis in left if axis.size > 1)


def offset_along(axes: Axes, number: int) -> int:
    """How far in the mesh the member `number` of a group along `axes` lies from the first."""
    offset = 0
    for axis in reversed(axes):
        number, digit = divmod(number, axis.size)
        offset += digit * axis.stride
    return offset


def describe_group(mesh: Mesh, first: int, axes: Axes, width: int) -> str:
    """The devices that differ only along `axes` from the one at the position `first`, in about `width` characters."""
    axes = tuple(sorted(axes, key=lambda axis: -axis.stride))
    members = count(axes)

    def device(member: int) -> str:
        position = first + offset_along(axes, member)
        return str(mesh.device_ids[position] if mesh.device_ids else position)

    listed = " ".join(map(device, range(min(members, width))))
    if members == 1 or len(listed) <= width:
        return listed
    if not mesh.device_ids and offset_along(axes, members - 1) == members - 1:
        return f"{device(0)}-{device(members - 1)}"
    abridged = f"{device(0)} {device(1)} \u2026 {device(members - 1)}"
    return abridged if len(abridged) <= width else f"{device(0)} +{members - 1}"


def describe_holders(mesh: Mesh, dims: Sequence[Axes], numbers: Sequence[int], width: int) -> str:
    """The devices that have the tile with these `numbers` along the dimensions."""
    if not any(dims) and mesh.size > 1:
        return f"all {mesh.size:,} devices"
    return describe_group(mesh, _first_holder(dims, numbers), other_axes(mesh, sum(dims, ())), width)


def _first_holder(dims: Sequence[Axes], numbers: Sequence[int]) -> int:
    return sum(map(offset_along, dims, numbers))


def tiles_html(mesh: Mesh, dims: Sequence[Axes], title: str) -> str:
    """A table for each grid of the drawing."""
    drawing = draw(mesh, dims)
    sides = {"down": drawing.down, "across": drawing.across}
    directions = [f"dimension {d} runs {side}" for side, d in sides.items() if d is not None]
    parts = [_paragraph("; ".join([title, *directions]))]
    for grid in drawing.grids:
        caption = ", ".join(f"tile {number} of dimension {d}" for d, number in grid.fixed.items())
        rows = "".join(f"<tr>{''.join(map(_cell_html, row))}</tr>" for row in grid.cells)
        parts.append(f"<table><caption style='white-space:nowrap'>{caption}</caption>{rows}</table>")
    if drawing.grids_left_out:
        parts.append(_paragraph(f"{drawing.grids_left_out:,} grids between these two are left out."))
    if sharing := other_axes(mesh, sum(dims, ())):
        parts.append(_paragraph(f"{count(sharing):,} devices along {'*'.join(map(str, sharing))} have each tile."))
    return f"<div>{''.join(parts)}</div>"


def _paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"


def _cell_html(cell: Cell | None) -> str:
    if cell is None:
        return '<td style="text-align:center">\u2026</td>'
    style = f"background:hsl({cell.hue} 62% 76%);color:#10141c;border:2px solid #fff;padding:8px;text-align:center"
    return f'<td style="{style}">{cell.holders}</td>'
