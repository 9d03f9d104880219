"""What a device receives under a module's plan, and under XLA's own partitioner. Both are compiled for CPU devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.mlir import ir

from shardwright.api.for_xla import for_xla, main_of
from shardwright.api.plan import Plan
from shardwright.core.errors import ShardingError
from shardwright.jax_runtime.compile_apart import compiled_text
from shardwright.report.compiled import Traffic, traffic_in
from shardwright.stablehlo.reader.parse import parse

MAX_DEVICES = 1024  # XLA starts a thread for each.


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
    theirs = compiled_text(for_xla(plan, parse(source, name), name, own_ins, own_outs), devices, name)
    ours = compiled_text(as_manual(parse(plan.stablehlo(), name), devices), devices, "the per-device program")
    return BothTraffics(traffic_in(ours, devices), traffic_in(theirs, devices))


def as_manual(module: ir.Module, devices: int) -> str:
    """A per-device module inside a `shard_map`, so that XLA's partitioner leaves it as it is."""
    main = main_of(module, "the per-device program")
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
