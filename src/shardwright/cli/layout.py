"""`shardwright layout`: draw who owns each element of a tile."""

from __future__ import annotations

import re
from typing import Annotated, Literal

import typer

from shardwright.cli.options import console
from shardwright.core.errors import ShardingError
from shardwright.core.system import files
from shardwright.tiles import Layout
from shardwright.xegpu import draw


def layout(
    text: Annotated[
        str, typer.Argument(metavar="LAYOUT", help="An #xegpu.layout, slice or sg_map, or a layout's fields.")
    ],
    shape: Annotated[str, typer.Option(help="The tile's, such as 8x16.")],
    show: Annotated[
        Literal["subgroup", "lane", "slot"] | None, typer.Option(help="By default the outermost level that it has.")
    ] = None,
    svg: Annotated[str | None, typer.Option(help="Write SVG to this file instead; - for standard output.")] = None,
) -> None:
    """Draw which subgroup or lane of an XeGPU layout holds each element."""
    if not re.fullmatch(r"[1-9]\d{0,8}([x,][1-9]\d{0,8})*", shape):
        raise ShardingError(f'--shape is "{shape}". Give positive sizes, such as 8x16.')
    found = Layout.parse(text)
    shown = show or ("subgroup" if found.sg_layout else "lane")
    rows = draw.cells(found, tuple(map(int, re.findall(r"\d+", shape))), shown)
    if svg:
        files.write(svg, draw.as_svg(rows).encode())
    else:
        console().print(draw.for_terminal(rows))
        console().print(f"Each cell shows {draw.LEGEND[shown]}. With +, others hold the element too.")
