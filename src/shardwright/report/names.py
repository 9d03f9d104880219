"""What users call the parts of their program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.core.ir import Op, Source
from shardwright.stablehlo.rules.custom import CALLBACK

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
    "while": "loop",
    "scan": "loop",
    "barrier": "optimization barrier",
    "case": "conditional",
    "manual_computation": "shard_map",
    "copy": "loop or checkpoint boundary",
}


class BoundaryNames(NamedTuple):
    """`home` is the line of the function itself, for a reshard that no op has a part in."""

    arguments: Sequence[str]
    results: Sequence[str]
    home: Source


def title(op: Op) -> str:
    name = op.name.partition(".")[2]
    if name == "custom_call" and CALLBACK in op.attr("call_target_name"):
        return "host callback"
    if name == "custom_call":
        return f"custom call {op.attr('call_target_name')}"
    return "sharding constraint" if op.attr("constraint") else _TITLES.get(name, name.replace("_", " "))
