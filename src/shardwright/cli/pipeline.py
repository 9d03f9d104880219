"""The passes of `shardwright opt`, by MLIR's names, and how flags and `--pass-pipeline` spell them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from shardwright.core.errors import ShardingError, suggestion
from shardwright.core.ir import Op
from shardwright.core.passes import Debugging, Recorder
from shardwright.core.planner.propagate import TRAVERSALS
from shardwright.core.target import Hardware
from shardwright.mlir.dialects import dump
from shardwright.mlir.shard.function import PassOptions
from shardwright.mlir.shard.passes import annotate_module, partition_module
from shardwright.mlir.shard.simplify import simplify_module
from shardwright.mlir.verify import verify_after_pass
from shardwright.xegpu.layout import LEVELS
from shardwright.xegpu.passes import annotate_layouts, apply_to_kernels, to_instructions, to_lanes, to_subgroups

PASSES = {
    "sharding-propagation": f"annotate every tensor; takes traversal={'|'.join(TRAVERSALS)}",
    "shard-plan": "the same, but by the cost search",
    "shard-partition": "write the function that each device runs",
    "shard-simplify": "merge all-reduces, fold queries of the grid, drop empty collectives",
    "xegpu-propagate-layout": "give every vector of a kernel a layout; takes layout-kind=subgroup|inst|lane",
    "xegpu-wg-to-sg-distribute": "from a workgroup's program to a subgroup's",
    "xegpu-blocking": "cut vectors into the blocks of inst_data",
    "xegpu-subgroup-distribute": "from a subgroup's program to a lane's",
}
ALIASES = {"mesh-spmdization": "shard-partition"}
# The one option that a pass has, and its values. The last is the default.
_OPTIONS = {"sharding-propagation": ("traversal", TRAVERSALS), "xegpu-propagate-layout": ("layout-kind", tuple(LEVELS))}
_ON_KERNELS = {
    "xegpu-wg-to-sg-distribute": to_subgroups,
    "xegpu-blocking": to_instructions,
    "xegpu-subgroup-distribute": to_lanes,
}
_ANCHORS = ("builtin.module", "func.func", "gpu.module", "gpu.func", "any")


class Pass(NamedTuple):
    name: str
    option: str = ""

    @staticmethod
    def of(name: str, options: str) -> Pass:
        found = Pass(ALIASES.get(name, name))
        if found.name not in PASSES:
            raise ShardingError(
                f"There is no pass {name}. Use {', '.join(PASSES)}, or pipe through mlir-opt.{suggestion(name, PASSES)}"
            )
        own, values = _OPTIONS.get(found.name, ("", ("",)))
        value = values[-1]
        for option in options.strip("{}'\"").split():
            key, _, value = option.partition("=")
            if key != own:
                raise ShardingError(f"{name} has no option {key}. Leave it out.")
            if value not in values:
                raise ShardingError(f'{key} is "{value}". Use one of {", ".join(values)}.')
        return found._replace(option=value)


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


def apply(
    module: Op,
    passes: Sequence[Pass],
    hardware: Hardware,
    warn: Callable[[ShardingError], object],
    chip: str | None = None,
    dump_to: str | None = None,
) -> Op:
    debugging = Debugging.of(dump_to)
    recorder = Recorder(debugging, "module")
    pending = list(passes)
    while pending:
        name, option = pending.pop(0)
        if name.startswith("xegpu"):
            module = apply_to_kernels(module, _ON_KERNELS.get(name) or partial(annotate_layouts, kind=option), chip)
        elif name == "shard-simplify":
            module = simplify_module(module)
        else:
            options = PassOptions(_method(name, option), hardware, debugging)
            if name != "shard-partition" and pending[:1] == [Pass("shard-partition")]:
                name = pending.pop(0).name  # Annotations that the next pass would only read again are not written.
            is_partition = name == "shard-partition"
            module = partition_module(module, options, warn) if is_partition else annotate_module(module, options)
        recorder.dump(f"{name}.mlir", partial(_as_text, module))
        recorder.check(name, partial(verify_after_pass, module))
    return module


def _method(name: str, traversal: str) -> str:
    """How a pass of the Shard dialect chooses options. Partitioning propagates what is not annotated yet."""
    if name == "shard-plan":
        return "search"
    return f"propagate:{traversal}" if traversal else "propagate"


def _as_text(module: Op) -> str:
    """Only the older spelling has partial shardings."""
    try:
        return dump(module)
    except ShardingError:
        return dump(module, "mesh")
