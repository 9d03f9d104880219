"""The ops of Shardy's dialect. Most become constraints."""

from __future__ import annotations

from jax.extend.mlir import ir

from shardwright.core.ir import Value
from shardwright.core.sharding import Constraint
from shardwright.stablehlo.reader.functions import BlockReader, Handler, Tree, leaves

# Shardy's collectives take and give whole values. Each only changes a sharding, to its `out_sharding`.
SDY_COLLECTIVES = (
    "sdy.all_gather",
    "sdy.all_reduce",
    "sdy.all_slice",
    "sdy.all_to_all",
    "sdy.collective_permute",
    "sdy.reduce_scatter",
    "sdy.replicated_to_unreduced",
    "sdy.sharded_to_unreduced",
)


def read_named_computation(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    ins, outs = block.reader.shardings.of_named_computation(op)
    block.emit(op, name, block.constrain_each(operands, ins), ())
    block.constrain_later_uses(op.results, outs)


def read_shard_map(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    """What its specs say of the free axes becomes constraints around it."""
    specs = block.reader.shardings.of_shard_map(op)
    attrs = (
        ("in_shardings", tuple(spec.over_manual_axes for spec in specs.operands)),
        ("out_shardings", tuple(spec.over_manual_axes for spec in specs.results)),
        ("manual_axes", specs.manual_axes),
        ("mesh", block.reader.shardings.mesh),
    )
    operands = block.constrain_each(operands, [spec.with_free_axes for spec in specs.operands])
    block.emit(op, name, operands, attrs, has_manual_regions=True)
    block.constrain_later_uses(op.results, [spec.with_free_axes for spec in specs.results])


def read_constraint(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    key = "out_sharding" if name in SDY_COLLECTIVES else "sharding"
    constraint = block.reader.shardings.from_sdy(op.attributes[key])
    if block.is_manual and _promises_nothing(constraint):  # JAX puts one after nearly every op there.
        block.skip(op, name, operands)
    else:
        block.emit(op, "sw.copy", operands, (("constraint", constraint),))


def read_sharding_constraint(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    """One whose result has no use speaks of its operand, so later ops use the result in its place."""
    read_constraint(block, op, name, operands)
    if next(iter(op.result.uses), None) is None:
        block.replaced.setdefault(op.operands[0], operands[0])
        block.values[op.operands[0]] = block.values[op.result]


def read_edge(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    """A data-flow edge or a barrier steers Shardy's propagation. Only a sharding on it is a promise."""
    if "sharding" in op.attributes:
        read_constraint(block, op, name, operands)
    else:
        block.skip(op, name, operands)
        block.constrain_results(op)


def read_sharding_group(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    """From here on, the members of the group in this block are copies that have one sharding."""
    members = block.reader.groups.add(op, block.reader.location)
    block.replaced.setdefault(op.operands[0], operands[0])
    if len(members) > 1:
        originals = tuple(leaves(block.values[member] for member in members))
        copies = tuple(Value(value.type) for value in originals)
        block.append("sw.copy", originals, copies, (("alike", True),))
        block.values.update(zip(members, copies, strict=True))


def _promises_nothing(constraint: Constraint | None) -> bool:
    if not constraint:
        return True
    return (
        not constraint.sharding.axes and not constraint.barred and len(constraint.open) == len(constraint.sharding.dims)
    )


HANDLERS: dict[str, Handler] = {
    "sdy.manual_computation": read_shard_map,
    "sdy.named_computation": read_named_computation,
    "sdy.sharding_constraint": read_sharding_constraint,
    **dict.fromkeys(SDY_COLLECTIVES, read_constraint),
    "sdy.reshard": read_constraint,
    "sdy.sharding_group": read_sharding_group,
    "sdy.propagation_barrier": read_edge,
    "sdy.data_flow_edge": read_edge,
    "sdy.func_data_flow_edge": read_edge,
}
