"""A sharding as a small table for notebooks: who holds each tile."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Sequence

from shardwright.core.sharding.mesh import Axes, Mesh, count

_MAX_SIDE = 16  # rows, and columns
_MAX_LISTED = 8  # devices in one cell


def tiles_html(mesh: Mesh, dims: Sequence[Axes], caption: str) -> str:
    """The first dimension runs down, and the others across."""
    down = sum(dims[:1], ())
    across = sum(dims[1:], ())
    owners = defaultdict(list)
    for device, tile in enumerate(mesh.tile_numbers(down + across).tolist()):
        owners[tile].append(device)
    height = min(count(down), _MAX_SIDE)
    width = min(count(across), _MAX_SIDE)
    rows = ["".join(_cell(owners[i * count(across) + j], mesh) for j in range(width)) for i in range(height)]
    if height * width < len(owners):
        caption += f", the first {height} by {width} tiles"
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f"<table><caption>{html.escape(caption)}</caption>{body}</table>"


def _cell(devices: list[int], mesh: Mesh) -> str:
    label = " ".join(map(str, devices)) if len(devices) <= _MAX_LISTED else f"{len(devices)} devices"
    hue = devices[0] * 320 // mesh.size
    return f'<td style="background:hsl({hue} 62% 70%);color:#10141c;padding:8px;text-align:center">{label}</td>'
