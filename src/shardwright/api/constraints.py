"""Set a program's sharding constraints aside, or state them on another mesh than the one that they were written for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Program, Region
from shardwright.core.ir.program import drop_constraints, walk_all
from shardwright.core.sharding import Axes, Axis, Constraint, Mesh, Sharding
from shardwright.report.names import op_title
from shardwright.stablehlo.rules.kernel import Kernel


def _all_ops(program: Program) -> Iterator[Op]:
    for body in (program.body, *dict(program.functions).values()):
        for op in body.ops:
            yield from walk_all(op)


def _with_each_function(program: Program, rewrite: Callable[[Region], Region]) -> Program:
    functions = tuple((name, rewrite(body)) for name, body in program.functions)
    return replace(program, body=rewrite(program.body), functions=functions)


def constraint_ops(program: Program) -> list[Op]:
    return [op for op in _all_ops(program) if op.attr("constraint")]


def constrained_axes(program: Program) -> set[Axis]:
    """Those that any constraint names."""
    constraints = {op.attr("constraint") for op in constraint_ops(program)}
    return {axis for constraint in constraints for axis in constraint.sharding.axes + constraint.barred}


def without_constraints(program: Program) -> Program:
    return _with_each_function(program, lambda body: drop_constraints(body, keep=lambda op: False))


def check_can_leave(own: Mesh, program: Program) -> None:
    """Refuse a program that has more than constraints to tie it to its `own` mesh."""
    for op in _all_ops(program):
        is_callback = not isinstance(op.attr("sw.hosted"), Kernel | None)
        if is_callback or op.name == "sdy.manual_computation":
            raise ShardingError(
                f"{op.location()}: the {op_title(op)} belongs to one mesh, {own}. Leave it out to try others."
            )


def restated(program: Program, own: Mesh, mesh: Mesh) -> Program | None:
    """The program with its constraints, which are on `own`, stated on `mesh`. None if that mesh cannot say them."""
    if own == mesh:
        return program
    counterparts = _counterparts(constrained_axes(program), own, mesh)
    if counterparts is None:
        return None
    return _with_each_function(program, lambda body: _restated_region(body, counterparts, mesh))


def _counterparts(axes: set[Axis], own: Mesh, mesh: Mesh) -> dict[Axis, Axes] | None:
    """The axes of the same names, whatever their sizes. Or else those that order the same number of devices alike."""
    if all(axis.name in mesh.names and axis.size == axis.full for axis in axes):
        return {axis: tuple(namesake for namesake in mesh.axes if namesake.name == axis.name) for axis in axes}
    adopted = {axis: parts for axis in axes if own.size == mesh.size and (parts := mesh.adopt(axis))}
    return adopted if len(adopted) == len(axes) else None


def _restated_region(region: Region, counterparts: Mapping[Axis, Axes], mesh: Mesh) -> Region:
    def translate(axes: Axes) -> Axes:
        return tuple(part for axis in axes for part in counterparts[axis])

    ops = []
    for op in region.ops:
        if constraint := op.attr("constraint"):
            old = constraint.sharding
            new = Sharding.of(mesh, tuple(map(translate, old.dims)), translate(old.partial), old.reduction)
            op = op.with_attrs({"constraint": Constraint(new, constraint.open, translate(constraint.barred))})
        elif op.regions:
            op = op.with_regions(_restated_region(inner, counterparts, mesh) for inner in op.regions)
        ops.append(op)
    return region.with_ops(ops)
