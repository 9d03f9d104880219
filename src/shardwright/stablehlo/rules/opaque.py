"""What the rules of custom calls share. An op is *opaque* if its code is not ours to see."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from shardwright.core.ir import Op, Value
from shardwright.core.ir.types import identity
from shardwright.core.rules import Option, Rule, unsplit
from shardwright.core.rules.indices import loops_of
from shardwright.core.sharding import Sharding
from shardwright.stablehlo.device import Local

FLOPS = "sw.flops"  # on an op of a per-device program whose shapes do not tell its arithmetic
ON_DEVICE = "sw.on_device"  # on an op with effects: the position of the only device that may run it


def call_target(op: Op) -> str:
    """The name that a custom call calls, without its quotes."""
    return op.attr("call_target_name")[1:-1]


def json_config(op: Op) -> dict[str, Any]:
    """A custom call's `backend_config`. Empty unless that is a JSON object."""
    literal = op.attr("backend_config", '""')[1:-1].replace("\\\\", "\\5C")
    text = re.sub(r"\\([0-9A-F]{2})", lambda escape: chr(int(escape[1], 16)), literal)
    try:
        config = json.loads(text)
    except ValueError:
        return {}
    return config if isinstance(config, dict) else {}


def fallback(op: Op, reason: str, flops: float) -> Rule:
    """Every device runs all of the op, and the user is told why."""
    return replace(unsplit(op), flops=flops, fallback=reason)


def with_zeroed_padding(local: Local) -> list[Value]:
    """The operands' tiles. Foreign code may trip over what padding holds, so it gets zeros."""
    tiles = []
    for tile, value, sharding in zip(local.tiles, local.op.operands, local.option.operands, strict=True):
        for dim, axes in enumerate(sharding.dims):
            tile = local.b.mask_padding(tile, dim, axes, value.shape[dim], identity("sum", tile.dtype) or 0)
        tiles.append(tile)
    return tiles


def with_partial_results(option: Option, maxima: Collection[int] = ()) -> Option:
    """Make each result partial along the split loops that it lacks, for an op whose results reduce different loops.

    They are sums, but for those at the positions `maxima`.
    """
    results = []
    for position, (indices, sharding) in enumerate(zip(option.rule.results, option.results, strict=True)):
        own = {loop for index in indices for loop in loops_of(index)}
        lacking = tuple(axis for loop, axes in option.axes.items() if loop not in own for axis in axes)
        results.append(Sharding.of(sharding.mesh, sharding.dims, lacking, "max" if position in maxima else "sum"))
    return option._replace(results=tuple(results))
