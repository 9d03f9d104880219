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
    sizes = tuple(map(int, re.findall(r"\d+", shape)))
    parsed = Layout.parse(text)
    if not show:
        show = "subgroup" if parsed.has("subgroup") else "lane"
    rows = draw.picture(parsed, sizes, show)
    if svg:
        files.write(svg, draw.as_svg(rows).encode())
    else:
        console().print(draw.as_text(rows))
        console().print(f"Each cell shows {draw.LEGEND[show]}. With +, others hold the element too.")
