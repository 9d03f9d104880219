"""Pictures of who owns each element of a tile, for a terminal and as SVG."""

from __future__ import annotations

import colorsys
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from rich.text import Text

from shardwright.core.errors import ShardingError
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.levels import Shape

MAX_CELLS = 1 << 16
LEGEND = {"subgroup": "the subgroup", "lane": "the lane", "slot": "lane:slot"}


class Cell(NamedTuple):
    label: str
    colour: str
    title: str


def cells(layout: Layout, shape: Shape, show: str) -> list[list[Cell]]:
    """A cell shows its first owner, with a + if there are more."""
    layout.check(shape)
    if len(shape) > 2 or math.prod(shape) * layout.subgroups > MAX_CELLS * 64 or math.prod(shape) > MAX_CELLS:
        raise ShardingError(f"A picture has two dimensions, and {MAX_CELLS:,} cells for up to 64 subgroups. Draw less.")
    first, counts = np.zeros((math.prod(shape), 3), int), np.zeros((math.prod(shape), 2), int)
    for subgroup in reversed(range(layout.subgroups)):
        table = layout._table(shape, subgroup)
        numbers, places, lanes = np.unique(table, return_index=True, return_counts=True)
        first[numbers] = np.transpose([np.full_like(places, subgroup), *np.divmod(places, table.shape[1])])
        counts[numbers, 0], counts[numbers, 1] = counts[numbers, 0] + 1, lanes

    def each() -> Iterator[Cell]:
        for at, (subgroup, lane, slot), shared in zip(np.ndindex(*shape), first.tolist(), counts.tolist(), strict=True):
            label = {"subgroup": f"{subgroup}", "lane": f"{lane}", "slot": f"{lane}:{slot}"}[show]
            hue = (subgroup if show == "subgroup" else lane) * 0.382 % 1
            parts = colorsys.hls_to_rgb(hue, 0.84 - 0.14 * (subgroup % 2) * (show != "subgroup"), 0.6)
            title = f"{list(at)}: subgroup {subgroup}, lane {lane}, slot {slot}"
            colour = "#" + "".join(f"{round(255 * part):02x}" for part in parts)
            yield Cell(label + "+" * (shared[show != "subgroup"] > 1), colour, title)

    flat = list(each())
    return [flat[start : start + shape[-1]] for start in range(0, len(flat), shape[-1])]


def for_terminal(rows: list[list[Cell]]) -> Text:
    width = max(len(cell.label) for row in rows for cell in row) + 1
    lines = (Text.assemble(*((cell.label.rjust(width), f"black on {cell.colour}") for cell in row)) for row in rows)
    return Text("\n").join(lines)


def as_svg(rows: list[list[Cell]]) -> str:
    width, height = 8 + 7 * max(len(cell.label) for row in rows for cell in row), 20
    size = f'width="{width * len(rows[0])}" height="{height * len(rows)}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="11" text-anchor="middle">'
    ]
    for i, row in enumerate(rows):
        for j, (label, colour, title) in enumerate(row):
            box = f'<rect width="{width}" height="{height}" fill="{colour}" stroke="white"/>'
            text = f'<text x="{width / 2}" y="14">{label}</text>'
            lines.append(f'<g transform="translate({j * width},{i * height})"><title>{title}</title>{box}{text}</g>')
    return "\n".join([*lines, "</svg>", ""])
