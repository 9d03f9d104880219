"""The passes of `shardwright opt`, by MLIR's names, and how `--pass-pipeline` lists them.

>>> parse_pipeline("builtin.module(sharding-propagation{traversal=forward})")
[PipelineStep(name='sharding-propagation', option='forward')]
"""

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
_ANNOTATING = ("sharding-propagation", "shard-plan")
_DISTRIBUTING = {
    "xegpu-wg-to-sg-distribute": to_subgroups,
    "xegpu-blocking": to_instructions,
    "xegpu-subgroup-distribute": to_lanes,
}
_ANCHORS = ("builtin.module", "func.func", "gpu.module", "gpu.func", "any")  # what passes may be nested in
_TOKEN = re.compile(r"(?P<name>[\w.-]+)\s*(?:(?P<options>\{[^{}]*\})|(?P<opens>\())?|(?P<closes>\))|[^\s,]")


class PipelineStep(NamedTuple):
    """One of `PASSES`, and the value of its option if it has one."""

    name: str
    option: str = ""


def parse_pipeline(text: str) -> list[PipelineStep]:
    """Every pass finds its own ops, so what it is nested in does not matter."""
    example = "builtin.module(func.func(sharding-propagation,shard-partition))"
    unreadable = ShardingError(f'Cannot read the pipeline "{text}". Write it as in "{example}".')
    steps = []
    depth = 0
    for token in _TOKEN.finditer(text):
        if token["opens"] and token["name"] in _ANCHORS:
            depth += 1
        elif token["closes"] and depth:
            depth -= 1
        elif token["name"] and not token["opens"]:
            steps.append(_parse_step(token["name"], token["options"] or ""))
        else:
            raise unreadable
    if depth:
        raise unreadable
    return steps


def _parse_step(written_name: str, options: str) -> PipelineStep:
    name = ALIASES.get(written_name, written_name)
    if name not in PASSES:
        raise ShardingError(
            f"There is no pass {name}. Use {', '.join(PASSES)}, or pipe through mlir-opt.{suggestion(name, PASSES)}"
        )
    known_key, known_values = _OPTIONS.get(name, ("", ("",)))
    value = known_values[-1]
    for option in options.strip("{}'\"").split():
        key, _, value = option.partition("=")
        if key != known_key:
            raise ShardingError(f"{written_name} has no option {key}. Leave it out.")
        if value not in known_values:
            raise ShardingError(f'{key} is "{value}". Use one of {", ".join(known_values)}.')
    return PipelineStep(name, value)


def run_pipeline(
    module: Op,
    steps: Sequence[PipelineStep],
    hardware: Hardware,
    warn: Callable[[ShardingError], object],
    chip: str | None = None,
    dump_to: str | None = None,
) -> Op:
    debugging = Debugging.of(dump_to)
    recorder = Recorder(debugging, "module")
    pending = list(steps)
    while pending:
        step = pending.pop(0)
        name = step.name
        options = PassOptions(_method(step), hardware, debugging)
        if name in _ANNOTATING and pending and pending[0].name == "shard-partition":
            name = pending.pop(0).name  # Annotations that the next pass would only read again are not written.

        if name in _ANNOTATING:
            module = annotate_module(module, options)
        elif name == "shard-partition":
            module = partition_module(module, options, warn)
        elif name == "shard-simplify":
            module = simplify_module(module)
        elif name == "xegpu-propagate-layout":
            module = apply_to_kernels(module, partial(annotate_layouts, kind=step.option), chip)
        else:
            module = apply_to_kernels(module, _DISTRIBUTING[name], chip)
        recorder.dump(f"{name}.mlir", partial(_format_module, module))
        recorder.check(name, partial(verify_after_pass, module))
    return module


def _method(step: PipelineStep) -> str:
    """How a pass of the Shard dialect chooses options. Partitioning propagates what is not annotated yet."""
    if step.name == "shard-plan":
        return "search"
    return f"propagate:{step.option}" if step.name == "sharding-propagation" else "propagate"


def _format_module(module: Op) -> str:
    """Only the older spelling has partial shardings."""
    try:
        return dump(module)
    except ShardingError:
        return dump(module, "mesh")
