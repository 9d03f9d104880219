"""Propagation, the search and partitioning, on every annotated function of a module. Callees come first."""

from __future__ import annotations

from collections.abc import Callable

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Region
from shardwright.core.ir.program import MAX_NESTING, everything
from shardwright.core.target.hardware import Hardware
from shardwright.mlir.asm.places import at, need, refusal
from shardwright.mlir.dialects.control import symbols
from shardwright.mlir.shard.annotate import annotated
from shardwright.mlir.shard.function import Planned
from shardwright.mlir.shard.lift import Ports


def planned(
    module: Op, method: str, partition: bool, hardware: Hardware, warn: Callable[[ShardingError], object]
) -> Op:
    """Choose by `method`, and then either partition or annotate."""
    named, (body,) = symbols(module), module.regions
    functions = {name: op for name, op in named.items() if op.name == "func.func"}
    grids: dict[str, list[str]] = {}
    ports: dict[str, Ports] = {}
    done: dict[Op, Op] = {}
    calling: list[str] = []
    recursive: set[str] = set()

    def visit(name: str) -> list[str]:
        """The grids that a function's annotations, and those of its callees, use."""
        if name in calling:
            recursive.add(name)
        elif name not in grids:
            calling.append(name)
            ops, used = list(everything(function := functions[name])), []
            with at(function):
                need(len(calling) <= MAX_NESTING, f"calls nest more than {MAX_NESTING} deep. Flatten the program.")
                if any(op.name == "shard.shard" for op in ops):
                    used = [op.attr("grid") for op in ops if op.name == "shard.sharding"]
                    need(used, "its shardings are not known before the program runs. Make them inside it.")
                used += [grid for op in ops if op.name == "func.call" for grid in visit(op.attr("callee"))]
                need(not (used and name in recursive), "it has annotations and calls itself. Write that as a loop.")
                grids[name] = sorted(set(used))
                if used:
                    shapes = {grid: named[grid].attr("shape") for grid in grids[name]}
                    plan = Planned(function, shapes, functions, ports, method, hardware)
                    ports[name], done[function] = plan.ports, plan.partitioned() if partition else annotated(plan)
                    for op in plan.fallbacks() if partition else ():
                        warn(
                            refusal(
                                op, f"{op.name} has no rule, so every device gathers its operands and runs all of it."
                            )
                        )
            calling.pop()
        return grids.get(name, [])

    for name in functions:
        visit(name)
    ops = (
        planned(op, method, partition, hardware, warn) if op.name == module.name else done.get(op, op)
        for op in body.ops
    )
    return module.with_regions([Region((), tuple(ops), ())])
