"""Remove the constraints on values that no device ever holds. HLO has a sharding on every op, so it has many such.

- An op builds a constant operand for itself, in the sharding that it wants. A constraint on a constant stays for what
  returns or carries it, and on a tensor that repeats one number, which is how users ask for a sharded accumulator.
- Slices, pads, reversals and concatenations in a row become one view, which a dynamic slice may read in turn. A
  constraint between them says no more than the same one after them does.
- An axis on a dimension of size 1 gives the element to its first device, and padding to the others. They may as well
  hold the element too, or the next op would have to fetch it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.sharding import Constraint

_VIEWS = {f"stablehlo.{name}" for name in ("slice", "pad", "reverse", "concatenate")}
_READ_VIEWS = _VIEWS | {"stablehlo.dynamic_slice"}
_LITERALS = {"stablehlo.constant", "stablehlo.iota"}
_REARRANGEMENTS = _VIEWS | {"stablehlo.reshape", "stablehlo.transpose", "stablehlo.broadcast_in_dim"}


def remove_vacuous_constraints(region: Region) -> Region:
    if not any(op.attr("constraint") for op in region.walk()):
        return region
    region = region.with_ops(map(_inside, region.ops))
    return _on_single_elements(without_dead_ops(_between_views(_on_constants(region))))


def _inside(op: Op) -> Op:
    if op.name == "sdy.manual_computation":
        return op.with_regions(map(remove_vacuous_constraints, op.regions))
    return op.map_control_flow(remove_vacuous_constraints)


def _constraint_of(op: Op) -> Constraint | None:
    constraint = op.attr("constraint") if op.name == "sw.copy" and len(op.operands) == 1 else None
    return constraint if constraint and not constraint.sharding.partial else None


def _on_constants(region: Region) -> Region:
    constants: dict[Value, Value] = {}  # each as it is without its constraints
    ops = []
    for op in region.ops:
        if op.name not in CONTROL_FLOW and not constants.keys().isdisjoint(op.operands):
            op = op.with_operands(constants.get(value, value) for value in op.operands)
        ops.append(op)
        if not all(value in constants for value in op.operands):
            continue
        if _constraint_of(op) and (op.operands[0].known is None or not op.result.rank):
            constants[op.result] = op.operands[0]
        elif op.name in _LITERALS or op.name in _REARRANGEMENTS or op.name in traits.ELEMENTWISE:
            constants[op.result] = op.result
    return region.with_ops(ops)


def _between_views(region: Region) -> Region:
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in region.ops:
        for value in op.inputs:
            users[value].append(op)
    viewed: set[Value] = set()  # the results of views, and their constrained copies
    names: dict[Value, Value] = {}

    def repeats(user: Op, constraint: Constraint) -> bool:
        after = [user] if user.name == "sw.copy" else users[user.results[0]] if user.name in _READ_VIEWS else []
        return bool(after) and all(_constraint_of(op) == constraint for op in after)

    for op in region.ops:
        if op.name in _VIEWS:
            viewed.add(op.result)
        elif (constraint := _constraint_of(op)) and op.operands[0] in viewed:
            viewed.add(op.result)
            if op.result not in region.returns and all(repeats(user, constraint) for user in users[op.result]):
                names[op.result] = names.get(op.operands[0], op.operands[0])
    return region.renamed(names) if names else region


def _on_single_elements(region: Region) -> Region:
    """What is only returned has no next op."""
    only_returned = set(region.returns).difference(value for op in region.ops for value in op.inputs)
    return region.with_ops(_loosened(op) if only_returned.isdisjoint(op.results) else op for op in region.ops)


def _loosened(op: Op) -> Op:
    """A constraint under which the axes of its dimensions of size 1 replicate. Any other op stays as it is."""
    constraint = _constraint_of(op)
    if not constraint or 1 not in op.result.shape:
        return op
    dims = list(zip(op.result.shape, constraint.sharding.dims, strict=True))
    vacant = tuple(axis for size, axes in dims if size == 1 for axis in axes)
    sharding = constraint.sharding.with_dims(() if size == 1 else axes for size, axes in dims)
    loosened = replace(constraint, sharding=sharding, barred=constraint.barred + vacant)
    return op.with_attrs({"constraint": loosened})
