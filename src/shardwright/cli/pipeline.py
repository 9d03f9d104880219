"""The passes of `shardwright opt`, by MLIR's names, and how flags and `--pass-pipeline` spell them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardwright.errors import ShardingError, suggestion
from shardwright.grid.passes import planned
from shardwright.grid.simplify import simplified
from shardwright.hardware import Hardware
from shardwright.ir import Op
from shardwright.planner.propagate import TRAVERSALS

PASSES = {
    "sharding-propagation": f"annotate every tensor; takes traversal={'|'.join(TRAVERSALS)}",
    "shard-plan": "the same, but by the cost search",
    "shard-partition": "write the function that each device runs",
    "shard-simplify": "merge all-reduces, fold queries of the grid, drop empty collectives",
}
ALIASES = {"mesh-spmdization": "shard-partition"}
_ANCHORS = ("builtin.module", "func.func", "gpu.module", "gpu.func", "any")


class Pass(NamedTuple):
    name: str
    traversal: str = TRAVERSALS[-1]

    @staticmethod
    def of(name: str, options: str) -> Pass:
        found = Pass(ALIASES.get(name, name))
        if found.name not in PASSES:
            raise ShardingError(
                f"There is no pass {name}. Use {', '.join(PASSES)}, or pipe through mlir-opt.{suggestion(name, PASSES)}"
            )
        for option in options.strip("{}'\"").split():
            key, _, value = option.partition("=")
            if (found.name, key) != ("sharding-propagation", "traversal"):
                raise ShardingError(f"{name} has no option {key}. Leave it out.")
            if value not in TRAVERSALS:
                raise ShardingError(f'traversal is "{value}". Use one of {", ".join(TRAVERSALS)}.')
            found = found._replace(traversal=value)
        return found


def parse_pipeline(text: str) -> list[Pass]:
    """Every pass finds its own ops, so what it is nested in does not matter."""
    passes, depth = [], 0
    for name, options, opens, closes, other in re.findall(r"([\w.-]+)\s*(?:(\{[^{}]*\})|(\())?|(\))|([^\s,])", text):
        depth += bool(opens) - bool(closes)
        if other or depth < 0 or (opens and name not in _ANCHORS):
            depth = -1
            break
        passes += [Pass.of(name, options)] if name and not opens else []
    if depth:
        example = "builtin.module(func.func(sharding-propagation,shard-partition))"
        raise ShardingError(f'Cannot read the pipeline "{text}". Write it as in "{example}".')
    return passes


def apply(module: Op, passes: Sequence[Pass], hardware: Hardware, warn: Callable[[ShardingError], object]) -> Op:
    pending = list(passes)
    while pending:
        name, traversal = pending.pop(0)
        if name == "shard-simplify":
            module = simplified(module)
        elif name == "shard-partition":
            module = planned(module, "forward-backward", True, hardware, warn)
        else:
            # Annotations that the next pass would only read again are not written.
            partition = pending[:1] == [Pass("shard-partition")] and bool(pending.pop(0))
            module = planned(module, "search" if name == "shard-plan" else traversal, partition, hardware, warn)
    return module
