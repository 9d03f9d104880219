"""A plan as one HTML page. The page's script draws it from JSON, and puts users' text only into text nodes."""

from __future__ import annotations

import html
import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from shardwright.core.sharding import Axes, Mesh, Sharding, count
from shardwright.report.facts import Collective, Details, Fallback, folded, pattern
from shardwright.report.reasons import place


def _axes(axes: Axes) -> list[list[int]]:
    return [[axis.size, axis.stride] for axis in axes]


def _layout(text: str, mesh: Mesh) -> dict[str, Any]:
    sharding = Sharding.parse(text, mesh)
    return {"text": text, "dims": list(map(_axes, sharding.dims)), "terms": count(sharding.partial)}


def _named(names: Sequence[str], mesh: Mesh) -> Axes:
    return sum(((mesh.axis(n),) if n in mesh.names else Sharding.parse(n, mesh).dims[0] for n in names), ())


def page(
    heading: Sequence[str], mesh: Mesh, collectives: list[Collective], fallbacks: Sequence[Fallback], details: Details
) -> str:
    rows = []
    for group in folded(collectives):
        first, members = collectives[group[0]], [collectives[i] for i in group]
        rows.append(
            {name: sum(getattr(c, name) for c in members) for name in ("seconds", "bytes", "trips")}
            | {"kind": first.kind, "over": "*".join(first.axes), "axes": _axes(_named(first.axes, mesh))}
            | {"at": place(first.source), "file": first.source.file, "line": first.source.line}
            | {"reason": pattern(first.reason) if len({c.reason for c in members}) > 1 else first.reason}
            | {"tensor": details.moved[group[0]], "times": sorted({round(details.times[i], 3) for i in group})}
        )
    data = {
        "heading": [*heading, *dict.fromkeys(map(str, fallbacks))],
        "mesh": {"names": mesh.names, "sizes": mesh.sizes, "size": mesh.size},
        "collectives": rows,
        "tensors": [t._asdict() | {"shardings": [_layout(s, mesh) for s in t.shardings]} for t in details.tensors],
        "curve": details.curve,
        "alive": details.alive[:8],
        "lines": details.lines,
    }
    parts = {name: (files(__package__) / f"page.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    head, tail = parts["html"].replace("/*css*/", parts["css"]).replace("/*js*/", parts["js"]).split("/*data*/")
    return head + json.dumps(data).replace("<", "\\u003c") + tail


def framed(page: str) -> str:
    """For a notebook, which should share neither styles nor scripts with the page."""
    style = "width:100%;height:760px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
