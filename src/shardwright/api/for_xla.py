"""Restate a module so that XLA's partitioner has the same promises to keep as a plan.

XLA reads Shardy's dialect only as JAX writes it. It passes over a sharding on an ordinary op, rejects most of Shardy's
own ops, and takes from an argument or a result the axes that do not divide it. So the first two become sharding
constraints, and such a tensor crosses the boundary with its padding.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from shardwright.api.plan import Plan
from shardwright.core.errors import ShardingError
from shardwright.core.ir.text import string_literal
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Axes, Sharding
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding
from shardwright.stablehlo.reader.handlers.shardy import SDY_COLLECTIVES
from shardwright.stablehlo.reader.parse import all_ops, ops_named

_SHARDINGS = frozenset({"sdy.sharding", "mhlo.sharding"})
# Shardy's ops that give their operand back, each with the attribute that may say in which sharding.
_RESHARDS = dict.fromkeys(SDY_COLLECTIVES, "out_sharding")
_RESHARDS |= dict.fromkeys(("sdy.reshard", "sdy.data_flow_edge", "sdy.func_data_flow_edge"), "sharding")


def for_xla(plan: Plan, module: ir.Module, name: str, own_ins: bool, own_outs: bool) -> str:
    """XLA gets the plan's shardings at the boundary; but with `own_ins` and `own_outs`, the module's closed ones."""
    main = main_of(module, name)
    signature = ir.FunctionType(main.attributes["function_type"].value)
    is_shardy = bool(ops_named(module.operation, "sdy.mesh"))
    with module.context, ir.Location.unknown():
        _annotate(main, "arg_attrs", signature.inputs, plan._body.ins, own_ins, is_shardy)
        _annotate(main, "res_attrs", signature.results, plan._body.outs, own_outs, is_shardy)
        if is_shardy:
            for op in all_ops(module.operation):
                _state_as_constraints(op)
            _pad_boundary(main, plan._body.ins, plan._body.outs)
    return str(module)


def main_of(module: ir.Module, name: str) -> ir.Operation:
    for function in ops_named(module.operation, "func.func"):
        if function.attributes["sym_name"].value == "main":
            return function
    raise ShardingError(f"{name} has no function named main, and XLA needs one. Give it that name.")


def _annotate(
    main: ir.Operation, key: str, types: Sequence[ir.Type], ports: Sequence[Port], keeps_own: bool, is_shardy: bool
) -> None:
    remaining = iter(ports)
    entries = []
    for type, entry in zip(types, main.attributes.get(key) or [()] * len(types), strict=True):
        shardings = [next(remaining).sharding for _ in range(_count_leaves(type))]
        attributes = {named.name: named.attr for named in entry if keeps_own or named.name not in _SHARDINGS}
        if "sdy.sharding" in attributes and _is_open(attributes["sdy.sharding"]):  # XLA would add no axes to it.
            del attributes["sdy.sharding"]
        if _SHARDINGS.isdisjoint(attributes):
            attributes |= _as_attributes(type, shardings, is_shardy)
        entries.append(ir.DictAttr.get(attributes))
    main.attributes[key] = ir.ArrayAttr.get(entries)


def _is_open(sharding: ir.Attribute) -> bool:
    dims = sdy.TensorShardingAttr(sharding).dimension_shardings
    return not all(sdy.DimensionShardingAttr(dim).is_closed for dim in dims)


def _is_padded(port: Port) -> bool:
    return not port.sharding.is_even(port.type.shape)


def _count_leaves(type: ir.Type) -> int:
    if not isinstance(type, ir.TupleType):
        return 1
    return sum(_count_leaves(type.get_type(i)) for i in range(type.num_types))


def _as_attributes(type: ir.Type, shardings: Sequence[Sharding], is_shardy: bool) -> dict[str, ir.Attribute]:
    if is_shardy:
        return {"sdy.sharding": ir.Attribute.parse(_as_sdy(shardings[0]))} if isinstance(type, ir.ShapedType) else {}
    text = ", ".join(str(HloSharding.from_sharding(sharding)) for sharding in shardings)
    return {"mhlo.sharding": ir.StringAttr.get(f"{{{text}}}" if isinstance(type, ir.TupleType) else text)}


def _as_sdy(sharding: Sharding) -> str:
    def listed(axes: Axes) -> str:
        parts = [(axis.name, "" if axis.size == axis.full else f":({axis.pre}){axis.size}") for axis in axes]
        return "{" + ", ".join(string_literal(name) + part for name, part in parts) + "}"

    mesh = sharding.mesh
    sizes = ", ".join(f"{string_literal(name)}={size}" for name, size in zip(mesh.names, mesh.sizes, strict=True))
    order = f", device_ids={list(mesh.device_ids)}" if mesh.device_ids else ""
    unreduced = f", unreduced={listed(sharding.partial)}" if sharding.partial else ""
    return f"#sdy.sharding<mesh<[{sizes}]{order}>, [{', '.join(map(listed, sharding.dims))}]{unreduced}>"


def _state_as_constraints(op: ir.Operation) -> None:
    if op.name in _RESHARDS:
        (value,) = op.operands
        if _RESHARDS[op.name] in op.attributes:
            with ir.InsertionPoint(op):
                value = sdy.sharding_constraint(value, op.attributes[_RESHARDS[op.name]])
        op.result.replace_all_uses_with(value)
        op.erase()
    elif "sdy.sharding" in op.attributes and op.name != "stablehlo.custom_call":  # XLA reads those of custom calls.
        shardings = sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings
        for result, sharding in zip(op.results, shardings, strict=False):
            if isinstance(result.type, ir.RankedTensorType):
                with ir.InsertionPoint.after(op):
                    constrained = sdy.sharding_constraint(result, sharding)
                result.replace_all_uses_except(constrained, constrained.owner.operation)


def _pad_boundary(main: ir.Operation, ins: Sequence[Port], outs: Sequence[Port]) -> None:
    """Tiles keep their size when padding is cut off or added, so neither moves anything."""
    block = main.regions[0].blocks[0]
    end = block.operations[len(block.operations) - 1]
    if (len(ins), len(outs)) != (len(block.arguments), len(end.operands)):  # Shardy has no shardings for tuples.
        return
    for argument, port, entry in zip(block.arguments, ins, main.attributes["arg_attrs"], strict=True):
        if _is_padded(port):
            with ir.InsertionPoint.at_block_begin(block):
                _take_padded(argument, port, ir.DictAttr(entry)["sdy.sharding"])
    for i, (port, entry) in enumerate(zip(outs, main.attributes["res_attrs"], strict=True)):
        if _is_padded(port):
            with ir.InsertionPoint(end):
                end.operands[i] = _give_padded(end.operands[i], port, ir.DictAttr(entry)["sdy.sharding"])
    signature = ir.FunctionType.get([x.type for x in block.arguments], [x.type for x in end.operands])
    main.attributes["function_type"] = ir.TypeAttr.get(signature)


def _take_padded(argument: ir.BlockArgument, port: Port, sharding: ir.Attribute) -> None:
    shape = port.type.shape
    argument.set_type(ir.RankedTensorType.get(port.sharding.padded_shape(shape), argument.type.element_type))
    real = stablehlo.slice(argument, [0] * len(shape), shape, [1] * len(shape))
    argument.replace_all_uses_except(sdy.sharding_constraint(real, sharding), real.owner.operation)


def _give_padded(result: ir.Value, port: Port, sharding: ir.Attribute) -> ir.Value:
    shape = port.type.shape
    high = [padded - size for padded, size in zip(port.sharding.padded_shape(shape), shape, strict=True)]
    zero = stablehlo.constant(ir.Attribute.parse("dense<false> : tensor<i1>"))
    fill = stablehlo.convert(ir.RankedTensorType.get((), result.type.element_type), zero)
    return stablehlo.pad(sdy.sharding_constraint(result, sharding), fill, [0] * len(shape), high, [0] * len(shape))
