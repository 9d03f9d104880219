"""A plan as one HTML page. The page's script draws it from JSON, and puts users' text only into text nodes."""

from __future__ import annotations

import html
import json
from collections.abc import Sequence
from importlib.resources import files

from shardwright.core.sharding import Axes, Mesh, Sharding, count
from shardwright.report.facts import Collective, CollectiveGroup, Details, Fallback, Tensor, group_by_layer
from shardwright.report.names import file_and_line

_HELD_ROWS = 8


def render(
    heading: Sequence[str], mesh: Mesh, collectives: list[Collective], fallbacks: Sequence[Fallback], details: Details
) -> str:
    data = {
        "heading": [*heading, *dict.fromkeys(map(str, fallbacks))],
        "mesh": {"names": mesh.names, "sizes": mesh.sizes, "size": mesh.size},
        "collectives": [_encode_group(group, mesh, details) for group in group_by_layer(collectives)],
        "tensors": [_encode_tensor(tensor, mesh) for tensor in details.tensors],
        "curve": details.curve,
        "alive": details.alive[:_HELD_ROWS],
        "lines": details.lines,
    }
    template = _read_asset("page.html").replace("/*css*/", _read_asset("page.css"))
    template = template.replace("/*js*/", _read_asset("page.js"))
    # With "<" escaped, no text of the user's can end the script element.
    return template.replace("/*data*/", json.dumps(data).replace("<", "\\u003c"))


def _read_asset(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")


def _encode_group(group: CollectiveGroup, mesh: Mesh, details: Details) -> dict[str, object]:
    total = group.total
    return {
        "seconds": total.seconds,
        "bytes": total.bytes,
        "trips": total.trips,
        "kind": total.kind,
        "over": "*".join(total.axes),
        "axes": _encode_axes(_parse_axes(total.axes, mesh)),
        "at": file_and_line(total.source),
        "file": total.source.file,
        "line": total.source.line,
        "reason": total.reason,
        "tensor": details.moved[group.positions[0]],
        "times": sorted({round(details.times[i], 3) for i in group.positions}),
    }


def _encode_tensor(tensor: Tensor, mesh: Mesh) -> dict[str, object]:
    shardings = []
    for text in tensor.shardings:
        sharding = Sharding.parse(text, mesh)
        shardings.append(
            {"text": text, "dims": list(map(_encode_axes, sharding.dims)), "terms": count(sharding.partial)}
        )
    return {"name": tensor.name, "type": tensor.type, "shardings": shardings}


def _encode_axes(axes: Axes) -> list[list[int]]:
    return [[axis.size, axis.stride] for axis in axes]


def _parse_axes(names: Sequence[str], mesh: Mesh) -> Axes:
    """Each is the bare name of an axis, or a sub-axis in the notation of shardings."""
    axes: Axes = ()
    for name in names:
        axes += (mesh.axis(name),) if name in mesh.names else Sharding.parse(name, mesh).dims[0]
    return axes


def in_iframe(page: str) -> str:
    """For a notebook, which should share neither styles nor scripts with the page."""
    style = "width:100%;height:760px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
