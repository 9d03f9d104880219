"""A kernel: the level at which it is written, how many threads run it, and which of its arguments are buffers."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.program import everything
from shardwright.mlir.asm.kinds import KINDS
from shardwright.mlir.asm.places import at, need
from shardwright.mlir.asm.syntax import SYNTAX, group
from shardwright.xegpu import dialect  # noqa: F401 (registers the syntax that `group` reads)
from shardwright.xegpu.descriptors import TENSOR_DESC, descriptor, descriptor_of, is_shared, lanes_of, value_of
from shardwright.xegpu.layout import Layout

# What the passes note on a function: how many of each run it. Without it, the code is for all of them at once.
COUNTS = {"subgroup": "shardwright.subgroups", "lane": "shardwright.lanes"}
RESULT = "layout_result_0"
MAX_THREADS = 1 << 14
ACCESSES = {
    *(
        f"xegpu.{name}"
        for name in ("load_nd", "store_nd", "load", "store", "load_matrix", "store_matrix", "atomic_rmw")
    ),
    *(f"{prefix}.{name}" for prefix in ("memref", "vector") for name in ("load", "store")),
}
_PER_LANE = {"gpu.lane_id", "gpu.thread_id", "gpu.global_id", "gpu.shuffle", "gpu.subgroup_reduce"}


def is_kernel(function: Op) -> bool:
    return function.name == "gpu.func" or any(op.name.startswith("xegpu.") for op in everything(function))


def layouts(function: Op) -> Iterator[Layout]:
    for op in everything(function):
        values = (*op.results, *(arg for region in op.regions for arg in region.args))
        yield from filter(None, (descriptor(v.type).layout for v in values if v.type.kind == TENSOR_DESC))
        yield from (value for _, value in op.attrs if isinstance(value, Layout))
        yield from [Layout.parse(op.attr(RESULT))] if op.attr(RESULT) else ()


def is_told_apart(function: Op) -> bool:
    """Whether its subgroups ask which they are."""
    return any(op.name == "gpu.subgroup_id" for op in everything(function))


def id_range(op: Op) -> range | None:
    """The subgroups among which the layouts inside a branch deal out their blocks, if they are not all."""
    found = re.fullmatch(r"#xegpu.range<\[(\d+), (\d+)\]>", op.attr("sg_id_range", ""))
    return range(int(found[1]), int(found[2])) if found and op.name == "scf.if" else None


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
    return not counted and is_told_apart(function) and not any(own.has("subgroup") for own in layouts(function))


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
            count = 1 if whole else subgroups or noted(function, "subgroup") or max(threads // (lanes or width), 1)
            grid = (*(workgroups or function.attr("known_grid_size", ())), 1, 1, 1)[:3]
            need(min(*grid, count, lanes or 1) > 0, "it needs at least one workgroup, subgroup and lane.")
            need(count * (lanes or 1) <= MAX_THREADS, f"a workgroup can have at most {MAX_THREADS:,} threads.")
        return Launch(grid, count, lanes or 1)


def moved_value(op: Op) -> Value | None:
    """The vector that an access loads or stores."""
    return op.result if op.results else op.operands[0] if "x" in SYNTAX[op.name].groups else None


def source_of(op: Op) -> Value:
    """The descriptor, buffer or address of an access."""
    return group(op, "source" if op.name.startswith("xegpu.") else "tensor")[0]


def origin_of(value: Value, makers: Mapping[Value, Op]) -> Value:
    """The buffer or address that a descriptor, view or cast comes from, as far as no choice is on the way."""
    while (op := makers.get(value)) and op.operands and not (op.regions or re.search("alloc|select|call", op.name)):
        value = op.operands[0]
    return value


def is_private(value: Value, makers: Mapping[Value, Op]) -> bool:
    """Whether it leads to a buffer of which each thread has its own."""
    maker = makers.get(buffer := origin_of(value, makers))
    return bool(maker and "alloc" in maker.name) and not is_shared(buffer.type)


def pointers(function: Op) -> dict[Value, str]:
    """The integer arguments that are addresses, and the type of what lies there."""
    makers, found = {v: op for op in everything(function) for v in op.results}, dict[Value, str]()
    for op in everything(function):
        if op.name in SYNTAX and "source" in SYNTAX[op.name].groups and op.name != "xegpu.prefetch":
            source = source_of(op)
            if not source.type.kind and not (source := origin_of(source, makers)).type.kind:
                found.setdefault(source, value_of(op).dtype)
    return found


def argument_types(function: Op) -> list[Type]:
    """A pointer takes an array of any shape."""
    addresses, body = pointers(function), function.regions[0]
    args = body.args[: len(function.attr("function_type").inputs)]
    return [Type((), addresses[arg], "*") if arg in addresses else arg.type for arg in args]
