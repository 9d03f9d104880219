"""Propagation, the search and partitioning, on every annotated function of a module. Callees come first."""

from __future__ import annotations

from collections.abc import Callable

from shardwright.core.compile import Driver, compile_job
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op
from shardwright.core.ir.program import MAX_NESTING, walk_all
from shardwright.mlir.asm.places import error_at, errors_at, require
from shardwright.mlir.dialects.control import symbols
from shardwright.mlir.shard.annotate import annotate_function
from shardwright.mlir.shard.function import AnnotatedFunction, PassOptions
from shardwright.mlir.shard.notes import Ports

# It gives the new function, and the shardings on its boundary.
_Transform = Callable[[AnnotatedFunction], tuple[Op, Ports]]


def annotate_module(module: Op, options: PassOptions) -> Op:
    """Give every tensor of an annotated function a sharding."""

    def annotate(function: AnnotatedFunction) -> tuple[Op, Ports]:
        driver = Driver(function.job)
        decisions = driver.decide(driver.assign())
        return annotate_function(function, driver.graph, decisions), function.ports(decisions)

    return _transform_module(module, options, annotate)


def partition_module(module: Op, options: PassOptions, warn: Callable[[ShardingError], object]) -> Op:
    """Replace each annotated function by the one that each device runs."""

    def partition(function: AnnotatedFunction) -> tuple[Op, Ports]:
        compilation = compile_job(function.job)
        partitioned = function.per_device_function(compilation)
        for op in compilation.graph.fallbacks:
            if any(value.type.kind == "tensor" and value.rank for value in op.operands + op.results):
                warn(error_at(op, f"{op.name} has no rule, so every device gathers its operands and runs all of it."))
        return partitioned, function.ports(compilation.decisions)

    return _transform_module(module, options, partition)


def _transform_module(module: Op, options: PassOptions, transform: _Transform) -> Op:
    walk = _CalleesFirst(module, options, transform)
    for name in walk.functions:
        walk.visit(name)
    (body,) = module.regions
    ops = []
    for op in body.ops:
        is_nested_module = op.name == module.name
        ops.append(_transform_module(op, options, transform) if is_nested_module else walk.transformed.get(op, op))
    return module.with_regions([body.with_ops(ops)])


class _CalleesFirst:
    """A caller is planned round the boundaries that its callees have got."""

    def __init__(self, module: Op, options: PassOptions, transform: _Transform) -> None:
        self.symbols = symbols(module)
        self.functions = {name: op for name, op in self.symbols.items() if op.name == "func.func"}
        self.transformed: dict[Op, Op] = {}
        self._options = options
        self._transform = transform
        self._grids: dict[str, list[str]] = {}
        self._ports: dict[str, Ports] = {}
        self._calling: list[str] = []
        self._recursive: set[str] = set()

    def visit(self, name: str) -> list[str]:
        """Transform a function if it has annotations. Give the grids that those, and those of its callees, use."""
        if name in self._calling:
            self._recursive.add(name)
        elif name not in self._grids:
            function = self.functions[name]
            self._calling.append(name)
            with errors_at(function):
                self._grids[name] = self._grids_used(name)
                if self._grids[name]:
                    shapes = {grid: self.symbols[grid].attr("shape") for grid in self._grids[name]}
                    planned = AnnotatedFunction(function, shapes, self.functions, self._ports, self._options)
                    self.transformed[function], self._ports[name] = self._transform(planned)
            self._calling.pop()
        return self._grids.get(name, [])

    def _grids_used(self, name: str) -> list[str]:
        require(len(self._calling) <= MAX_NESTING, f"calls nest more than {MAX_NESTING} deep. Flatten the program.")
        ops = list(walk_all(self.functions[name]))
        grids = []
        if any(op.name == "shard.shard" for op in ops):
            grids = [op.attr("grid") for op in ops if op.name == "shard.sharding"]
            require(grids, "its shardings are not known before the program runs. Make them inside it.")
        grids += [grid for op in ops if op.name == "func.call" for grid in self.visit(op.attr("callee"))]
        require(not (grids and name in self._recursive), "it has annotations and calls itself. Write that as a loop.")
        return sorted(set(grids))
