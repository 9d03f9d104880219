"""Pictures of who owns each element of a tile, for a terminal and as SVG.

>>> print(as_text(picture(Layout(lane_layout=(2, 2)), (2, 4), "lane")))
 0 1 0 1
 2 3 2 3
"""

from __future__ import annotations

import colorsys
import math
from typing import NamedTuple

import numpy as np
from rich.text import Text

from shardwright.core.errors import ShardingError
from shardwright.xegpu.layout import Layout, lane_table
from shardwright.xegpu.levels import Shape

LEGEND = {"subgroup": "the subgroup", "lane": "the lane", "slot": "lane:slot"}
MAX_CELLS = 1 << 16
_MAX_SUBGROUPS = 64  # for a picture of MAX_CELLS, because each subgroup takes a pass over the tile
_HUE_STEP = 0.382  # the golden angle, which keeps the colours of neighbours far apart


class Cell(NamedTuple):
    label: str
    colour: str
    title: str  # the tooltip


class _Ownership(NamedTuple):
    """The first owner of an element, and how many hold it."""

    subgroup: int
    lane: int
    slot: int
    subgroup_count: int
    lane_count: int  # within the first subgroup


def picture(layout: Layout, shape: Shape, show: str) -> list[list[Cell]]:
    """The rows of cells. Each shows its first owner as `LEGEND[show]` says, with a + if there are more."""
    layout.check(shape)
    size = math.prod(shape)
    if len(shape) > 2 or size > MAX_CELLS or size * layout.subgroups > MAX_CELLS * _MAX_SUBGROUPS:
        raise ShardingError(
            f"A picture has two dimensions, and {MAX_CELLS:,} cells for up to {_MAX_SUBGROUPS} subgroups. Draw less."
        )
    elements = zip(np.ndindex(*shape), _ownerships(layout, shape), strict=True)
    cells = [_cell(element, owner, show) for element, owner in elements]
    width = shape[-1]
    return [cells[start : start + width] for start in range(0, size, width)]


def _ownerships(layout: Layout, shape: Shape) -> list[_Ownership]:
    """That of each element, in row-major order."""
    columns = np.zeros((len(_Ownership._fields), math.prod(shape)), int)
    subgroups, lanes, slots, subgroup_counts, lane_counts = columns
    # Backwards, so that the first subgroup overwrites the others.
    for subgroup in reversed(range(layout.subgroups)):
        table = lane_table(layout, shape, subgroup)
        elements, first_places, counts = np.unique(table, return_index=True, return_counts=True)
        subgroups[elements] = subgroup
        lanes[elements], slots[elements] = np.divmod(first_places, table.shape[1])
        subgroup_counts[elements] += 1
        lane_counts[elements] = counts
    return [_Ownership(*row) for row in columns.T.tolist()]


def _cell(element: Shape, owner: _Ownership, show: str) -> Cell:
    if show == "subgroup":
        label = f"{owner.subgroup}"
        holders = owner.subgroup_count
        colour = _colour(owner.subgroup, darker=False)
    else:
        label = f"{owner.lane}" if show == "lane" else f"{owner.lane}:{owner.slot}"
        holders = owner.lane_count
        colour = _colour(owner.lane, darker=owner.subgroup % 2 == 1)
    if holders > 1:
        label += "+"
    return Cell(label, colour, f"{list(element)}: subgroup {owner.subgroup}, lane {owner.lane}, slot {owner.slot}")


def _colour(number: int, darker: bool) -> str:
    channels = colorsys.hls_to_rgb(number * _HUE_STEP % 1, 0.7 if darker else 0.84, 0.6)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def _longest_label(rows: list[list[Cell]]) -> int:
    return max(len(cell.label) for row in rows for cell in row)


def as_text(rows: list[list[Cell]]) -> Text:
    """For a terminal, in colour."""
    width = _longest_label(rows) + 1
    lines = []
    for row in rows:
        spans = [(cell.label.rjust(width), f"black on {cell.colour}") for cell in row]
        lines.append(Text.assemble(*spans))
    return Text("\n").join(lines)


def as_svg(rows: list[list[Cell]]) -> str:
    width = 8 + 7 * _longest_label(rows)
    height = 20
    size = f'width="{width * len(rows[0])}" height="{height * len(rows)}"'
    font = 'font-family="monospace" font-size="11" text-anchor="middle"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>']
    for i, row in enumerate(rows):
        for j, cell in enumerate(row):
            title = f"<title>{cell.title}</title>"
            box = f'<rect width="{width}" height="{height}" fill="{cell.colour}" stroke="white"/>'
            text = f'<text x="{width / 2}" y="14">{cell.label}</text>'
            lines.append(f'<g transform="translate({j * width},{i * height})">{title}{box}{text}</g>')
    return "\n".join([*lines, "</svg>", ""])
