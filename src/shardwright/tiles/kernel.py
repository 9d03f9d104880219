"""A kernel: the level at which it is written, how many threads run it, and which of its arguments are buffers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardwright.asm.kinds import KINDS
from shardwright.asm.places import at, need
from shardwright.asm.syntax import SYNTAX, group
from shardwright.ir import Op, Type, Value
from shardwright.ir.program import everything
from shardwright.tiles.descriptors import TENSOR_DESC, descriptor, descriptor_of, lanes_of, value_of
from shardwright.tiles.layout import Layout

# What the passes note on a function: how many of each run it. Without it, the code is for all of them at once.
COUNTS = {"subgroup": "shardwright.subgroups", "lane": "shardwright.lanes"}
RESULT = "layout_result_0"
MAX_THREADS = 1 << 14
_PER_LANE = {"gpu.lane_id", "gpu.thread_id", "gpu.shuffle", "gpu.subgroup_reduce"}


def is_kernel(function: Op) -> bool:
    return function.name == "gpu.func" or any(op.name.startswith("xegpu.") for op in everything(function))


def layouts(function: Op) -> Iterator[Layout]:
    for op in everything(function):
        values = (*op.results, *(arg for region in op.regions for arg in region.args))
        yield from filter(None, (descriptor(v.type).layout for v in values if v.type.kind == TENSOR_DESC))
        yield from (value for _, value in op.attrs if isinstance(value, Layout))
        yield from [Layout.parse(op.attr(RESULT))] if op.attr(RESULT) else ()


def noted(function: Op, level: str) -> int | None:
    return KINDS["i64"].read(text) if (text := function.attr(COUNTS[level])) else None


def lanes_shown(function: Op, default: int = 16) -> int | None:
    """How many lanes run it, or None if it is not written for lanes."""
    counts, marked = set[int](), False
    for op in everything(function):
        own = descriptor_of(op)
        if own and op.name in ("xegpu.load_nd", "xegpu.store_nd"):
            counts.add(lanes_of(op, own))
        elif own and op.name in ("xegpu.load", "xegpu.store"):
            counts.add(math.prod(own.shape) // value_of(op).size)
        marked |= op.name in _PER_LANE or (op.name == "xegpu.dpas" and op.result.rank == 1)
    counts = (counts | {noted(function, "lane") or 1}) - {1}
    need(len(counts) < 2, f"it is written for {' and for '.join(map(str, sorted(counts)))} lanes. Use one number.")
    return counts.pop() if counts else noted(function, "lane") or (default if marked else None)


def is_uncounted(function: Op) -> bool:
    """Whether it tells subgroups apart without saying how many there are."""
    counted = noted(function, "subgroup") or function.attr("known_block_size")
    return not counted and any(op.name == "gpu.subgroup_id" for op in everything(function))


class Launch(NamedTuple):
    """`lanes` is 1 for code in which a thread stands for a whole subgroup, and `subgroups` likewise."""

    workgroups: tuple[int, ...]
    subgroups: int
    lanes: int

    @staticmethod
    def of(function: Op, workgroups: tuple[int, ...] = (), subgroups: int | None = None, width: int = 16) -> Launch:
        with at(function):
            lanes, threads = lanes_shown(function, width), math.prod(function.attr("known_block_size", ()))
            whole = any(layout.has("subgroup") for layout in layouts(function))
            asks = any(op.name == "gpu.subgroup_id" for op in everything(function))
            need(not (whole and asks), "it has both subgroup layouts and gpu.subgroup_id. Distribute it first.")
            count = 1 if whole else subgroups or noted(function, "subgroup") or max(threads // (lanes or width), 1)
            grid = (*(workgroups or function.attr("known_grid_size", ())), 1, 1, 1)[:3]
            need(min(*grid, count, lanes or 1) > 0, "it needs at least one workgroup, subgroup and lane.")
            need(count * (lanes or 1) <= MAX_THREADS, f"a workgroup can have at most {MAX_THREADS:,} threads.")
        return Launch(grid, count, lanes or 1)


def pointers(function: Op) -> dict[Value, str]:
    """The integer arguments that are addresses, and the type of what lies there."""
    makers, found = {v: op for op in everything(function) for v in op.results}, dict[Value, str]()
    for op in everything(function):
        if (
            op.name in SYNTAX
            and "source" in SYNTAX[op.name].groups
            and not (source := group(op, "source")[0]).type.kind
        ):
            while source in makers and makers[source].operands:
                source = makers[source].operands[0]
            if op.name != "xegpu.prefetch" and not source.type.kind:
                found.setdefault(source, value_of(op).dtype)
    return found


def argument_types(function: Op) -> list[Type]:
    """A pointer takes an array of any shape."""
    addresses, body = pointers(function), function.regions[0]
    args = body.args[: len(function.attr("function_type").inputs)]
    return [Type((), addresses[arg], "*") if arg in addresses else arg.type for arg in args]
