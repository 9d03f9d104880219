"""What a device receives under a module's plan, and under XLA's own partitioner. Both are compiled for CPU devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.mlir import ir

from shardwright.api.plan import Plan
from shardwright.core.errors import ShardingError
from shardwright.core.ir.text import string_literal
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Axes, Sharding
from shardwright.jax_runtime.compile_apart import compiled_text
from shardwright.report.compiled import Traffic, traffic_in
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding
from shardwright.stablehlo.reader.parse import ops_named, parse

MAX_DEVICES = 1024  # XLA starts a thread for each.
_SHARDINGS = frozenset({"sdy.sharding", "mhlo.sharding"})


class BothTraffics(NamedTuple):
    shardwright: Traffic
    xla: Traffic


def beside_xla(plan: Plan, source: str | bytes, name: str, own_ins: bool = True, own_outs: bool = True) -> BothTraffics:
    """`source` is the module that was planned. XLA gets the plan's shardings of arguments and results; but with
    `own_ins` and `own_outs`, those that the module has itself.
    """
    devices = plan.mesh.size
    if devices > MAX_DEVICES:
        raise ShardingError(f"XLA is asked for at most {MAX_DEVICES:,} devices, and the mesh has {devices:,}.")
    theirs = compiled_text(_for_xla(plan, parse(source, name), name, own_ins, own_outs), devices, name)
    ours = compiled_text(as_manual(parse(plan.stablehlo(), name), devices), devices, "the per-device program")
    return BothTraffics(traffic_in(ours, devices), traffic_in(theirs, devices))


def _main_of(module: ir.Module, name: str) -> ir.Operation:
    for function in ops_named(module.operation, "func.func"):
        if function.attributes["sym_name"].value == "main":
            return function
    raise ShardingError(f"{name} has no function named main, and XLA needs one. Give it that name.")


def _for_xla(plan: Plan, module: ir.Module, name: str, own_ins: bool, own_outs: bool) -> str:
    main = _main_of(module, name)
    signature = ir.FunctionType(main.attributes["function_type"].value)
    is_shardy = bool(ops_named(module.operation, "sdy.mesh"))
    with module.context:
        _annotate(main, "arg_attrs", signature.inputs, plan._body.ins, own_ins, is_shardy)
        _annotate(main, "res_attrs", signature.results, plan._body.outs, own_outs, is_shardy)
    return str(module)


def _annotate(
    main: ir.Operation, key: str, types: Sequence[ir.Type], ports: Sequence[Port], keeps_own: bool, is_shardy: bool
) -> None:
    remaining = iter(ports)
    entries = []
    for type, entry in zip(types, main.attributes.get(key) or [()] * len(types), strict=True):
        shardings = [next(remaining).sharding for _ in range(_count_leaves(type))]
        attributes = {named.name: named.attr for named in entry if keeps_own or named.name not in _SHARDINGS}
        if _SHARDINGS.isdisjoint(attributes):
            attributes |= _as_attributes(type, shardings, is_shardy)
        entries.append(ir.DictAttr.get(attributes))
    main.attributes[key] = ir.ArrayAttr.get(entries)


def _count_leaves(type: ir.Type) -> int:
    if not isinstance(type, ir.TupleType):
        return 1
    return sum(_count_leaves(type.get_type(i)) for i in range(type.num_types))


def _as_attributes(type: ir.Type, shardings: Sequence[Sharding], is_shardy: bool) -> dict[str, ir.Attribute]:
    if is_shardy:
        return {"sdy.sharding": ir.Attribute.parse(_as_sdy(shardings[0]))} if isinstance(type, ir.ShapedType) else {}
    text = ", ".join(str(HloSharding.from_sharding(sharding)) for sharding in shardings)
    return {"mhlo.sharding": ir.StringAttr.get(f"{{{text}}}" if isinstance(type, ir.TupleType) else text)}


def as_manual(module: ir.Module, devices: int) -> str:
    """A per-device module inside a `shard_map`, so that XLA's partitioner leaves it as it is."""
    main = _main_of(module, "the per-device program")
    signature = ir.FunctionType(main.attributes["function_type"].value)
    with module.context:
        main.attributes["sym_name"] = ir.StringAttr.get("shardwright.per_device")
        main.attributes["sym_visibility"] = ir.StringAttr.get("private")

    def named(prefix: str, types: Sequence[ir.Type]) -> str:
        return ", ".join(f"%{prefix}{i}" for i in range(len(types)))

    def declared(prefix: str, types: Sequence[ir.Type]) -> str:
        return ", ".join(f"%{prefix}{i}: {type}" for i, type in enumerate(types))

    def specs(types: Sequence[ir.Type]) -> str:
        return ", ".join(f"<@all, [{', '.join(['{}'] * getattr(type, 'rank', 0))}]>" for type in types)

    ins, outs = signature.inputs, signature.results
    results = ", ".join(map(str, outs))
    typed = f"({', '.join(map(str, ins))}) -> ({results})"
    equals, colon = ("=", ":") if outs else ("", "")
    wrapper = f"""
      sdy.mesh @all = <["all"={devices}]>
      func.func @main({declared("a", ins)}) -> ({results}) {{
        {named("r", outs)} {equals} sdy.manual_computation({named("a", ins)})
            in_shardings=[{specs(ins)}] out_shardings=[{specs(outs)}] manual_axes={{"all"}} ({declared("b", ins)}) {{
          {named("s", outs)} {equals} func.call @"shardwright.per_device"({named("b", ins)}) : {typed}
          sdy.return {named("s", outs)} {colon} {results}
        }} : {typed}
        return {named("r", outs)} {colon} {results}
      }}
    }}"""
    return str(module).rstrip().removesuffix("}") + wrapper


def _as_sdy(sharding: Sharding) -> str:
    def listed(axes: Axes) -> str:
        parts = [(axis.name, "" if axis.size == axis.full else f":({axis.pre}){axis.size}") for axis in axes]
        return "{" + ", ".join(string_literal(name) + part for name, part in parts) + "}"

    mesh = sharding.mesh
    sizes = ", ".join(f"{string_literal(name)}={size}" for name, size in zip(mesh.names, mesh.sizes, strict=True))
    order = f", device_ids={list(mesh.device_ids)}" if mesh.device_ids else ""
    unreduced = f", unreduced={listed(sharding.partial)}" if sharding.partial else ""
    return f"#sdy.sharding<mesh<[{sizes}]{order}>, [{', '.join(map(listed, sharding.dims))}]{unreduced}>"
