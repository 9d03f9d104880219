"""What users call the parts of their program."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.core.fit.seeds import RING
from shardwright.core.ir import Op, Source
from shardwright.core.sharding import Axes, Mesh
from shardwright.core.stages.schedule import STAGES
from shardwright.stablehlo.rules.custom import CALLBACK

_MAX_LISTED_AXES = 4  # Of more, most have size 1: some code bases name a dozen, and use two.

_TITLES = {
    "dot_general": "matmul",
    "dot": "matmul",
    "broadcast_in_dim": "broadcast",
    "view": "slice",
    "gather": "lookup",
    "reduce": "reduction",
    "reduce_window": "windowed reduction",
    "select_and_scatter": "max-pool gradient",
    "dynamic_update_slice": "slice update",
    "qr": "QR factorisation",
    "svd": "SVD",
    "pass_on": "pipeline",
    "while": "loop",
    "scan": "loop",
    "barrier": "optimization barrier",
    "case": "conditional",
    **dict.fromkeys(("manual_computation", "manual", "to_manual", "from_manual"), "shard_map"),
    "copy": "loop, branch or checkpoint boundary",
}


class BoundaryNames(NamedTuple):
    """`home` is the line of the function itself, for a reshard that no op has a part in."""

    arguments: Sequence[str]
    results: Sequence[str]
    home: Source


def op_title(op: Op) -> str:
    """What kind of op it is, in a user's words."""
    _, _, name = op.name.partition(".")
    if name == "custom_call":
        target = op.attr("call_target_name")
        return "host callback" if CALLBACK in target else f"custom call {target}"
    if op.attr(STAGES):
        return "pipeline"
    if op.attr(RING):
        return "ring"
    if op.attr("constraint"):
        return "sharding constraint"
    return _TITLES.get(name, name.replace("_", " "))


def brief_mesh(mesh: Mesh) -> Mesh:
    """Without the order of its devices, which may be thousands, and without a long list of idle axes.

    >>> print(brief_mesh(Mesh.parse("data=2, stage=1, fsdp=1, expert=1, tensor=2; devices 0 2 1 3")))
    data=2, tensor=2
    """
    if len(mesh.names) <= _MAX_LISTED_AXES or not mesh.axes:
        return Mesh(mesh.names, mesh.sizes)
    return Mesh.of({axis.name: axis.size for axis in mesh.axes})


def axes_text(axes: Axes) -> str:
    return "*".join(map(str, axes))


def file_and_line(source: Source) -> str:
    """
    >>> file_and_line(Source("models/llama.py", 12, "attention"))
    'llama.py:12'
    """
    return f"{os.path.basename(source.file)}:{source.line}" if source.file else str(source)
