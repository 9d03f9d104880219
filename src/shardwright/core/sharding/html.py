"""A sharding as a small table for notebooks: who holds each tile."""

from __future__ import annotations

import html
from collections import defaultdict

from shardwright.core.sharding import Sharding, count

_MOST = 16  # rows, and columns


def tiles_html(sharding: Sharding) -> str:
    """The first dimension runs down, and the others across."""
    mesh, down, across = sharding.mesh, sum(sharding.dims[:1], ()), sum(sharding.dims[1:], ())
    owners = defaultdict(list)
    for device, tile in enumerate(mesh.tile_numbers(down + across).tolist()):
        owners[tile].append(device)

    def cell(devices: list[int]) -> str:
        label = " ".join(map(str, devices)) if len(devices) <= 8 else f"{len(devices)} devices"
        style = f"background:hsl({devices[0] * 320 // mesh.size} 62% 70%);color:#10141c;padding:8px;text-align:center"
        return f'<td style="{style}">{label}</td>'

    rows, columns = (range(min(count(axes), _MOST)) for axes in (down, across))
    body = "".join(f"<tr>{''.join(cell(owners[i * count(across) + j]) for j in columns)}</tr>" for i in rows)
    cut = f", the first {len(rows)} by {len(columns)} tiles" if len(rows) * len(columns) < len(owners) else ""
    return f"<table><caption>{html.escape(f'{sharding} on {mesh}{cut}')}</caption>{body}</table>"
