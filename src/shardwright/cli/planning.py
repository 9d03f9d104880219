"""How a command plans a StableHLO file, or opens a saved plan."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import jax

from shardwright.api.boundary import constraint_of
from shardwright.api.container import MAGIC
from shardwright.api.plan import Plan
from shardwright.api.planning import make_plan
from shardwright.api.settings import Settings
from shardwright.api.stored import unpack_plan
from shardwright.cli.options import name_of, print_diagnostic
from shardwright.core.errors import FallbackWarning, ShardingError
from shardwright.core.ir import Value
from shardwright.core.sharding import Constraint, Mesh
from shardwright.core.system import files
from shardwright.core.system.collector import without_collection
from shardwright.stablehlo.reader.module import read
from shardwright.stablehlo.reader.parse import parse

_MAX_CPU_DEVICES = 256  # Each is a thread.


@dataclass(frozen=True, kw_only=True)
class PlanFlags:
    """The flags that say how to plan, as they were given."""

    mesh: str | None = None
    ins: Sequence[str] | None = None
    outs: Sequence[str] | None = None
    donate: Sequence[int] | None = None
    hardware: str | None = None  # None for a plan to run here. A module that names no mesh then runs on one device
    method: str = "search"
    strict: bool = False
    memory_limit: str | None = None
    dump_to: str | None = None


def plan_file(file: str, flags: PlanFlags) -> Plan:
    return plan_content(files.read(file), name_of(file), flags)


def plan_content(content: bytes, name: str, flags: PlanFlags) -> Plan:
    """Plan a module, and warn of its ops that have no rule. A saved plan is only opened."""
    if content.startswith(MAGIC):
        if flags.mesh or flags.ins or flags.outs or flags.donate or flags.memory_limit or flags.dump_to:
            message = f"{name} is a saved plan, so its mesh and shardings are settled. Leave those flags out."
            raise ShardingError(message)
        return Plan(*unpack_plan(content, name))
    with without_collection(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        plan = _plan_module(content, name, flags)
    for fallback in dict.fromkeys(plan.fallbacks):
        print_diagnostic("warning", fallback)
    return plan


def _plan_module(content: bytes, name: str, flags: PlanFlags) -> Plan:
    runs_here = not flags.hardware
    mesh = None if flags.mesh is None else Mesh.parse(flags.mesh)
    default_mesh = Mesh.of({"x": 1}) if runs_here else None
    module = read(parse(content, name), mesh, name, otherwise=default_mesh)
    if runs_here:
        request_cpu_devices(module.mesh.size)
    settings = Settings(
        module.mesh,
        flags.hardware,
        memory_limit=flags.memory_limit,
        method=flags.method,
        strict=flags.strict,
        dump_to=flags.dump_to,
    )
    main = module.functions[module.main]
    arguments = _constraints("--in", flags.ins or [], main.args, module.in_shardings, module.mesh)
    results = _constraints("--out", flags.outs or [], main.returns, module.out_shardings, module.mesh)
    return make_plan(module, arguments, results, list(flags.donate or []), settings)


def _constraints(
    flag: str, texts: Sequence[str], values: Sequence[Value], declared: Sequence[Constraint | None], mesh: Mesh
) -> list[Constraint]:
    """Return one for each of `values`: from the `texts` of `flag`, or else as the module has `declared` it."""
    constraints = [own or Constraint.free(mesh, value.rank) for own, value in zip(declared, values, strict=True)]
    position = 0
    for text in texts:
        if numbered := re.fullmatch(r"\s*(\d{1,9})\s*=(.*)", text):
            position = int(numbered[1])
            text = numbered[2]
        if position >= len(values):
            what = "arguments" if flag == "--in" else "results"
            raise ShardingError(
                f'{flag} "{text}" is for position {position}, but the program has {len(values)} {what}. Count from 0.'
            )
        is_auto = text.strip() == "auto" and "auto" not in mesh.names
        entry = None if is_auto else text
        constraints[position] = constraint_of(entry, f"{flag} {position}", (), values[position].type, mesh)
        position += 1
    return constraints


def summarize(plan: Plan) -> dict[str, object]:
    """Return what --json prints of a plan."""
    return {
        "mesh": str(plan.mesh),
        "in_shardings": [str(sharding) for _, sharding in plan._body.ins],
        "out_shardings": [str(sharding) for _, sharding in plan._body.outs],
        "cost": asdict(plan.cost),
        "collectives": [asdict(collective) | {"source": str(collective.source)} for collective in plan.collectives],
        "fallbacks": [{"op": fallback.op, "source": str(fallback.source)} for fallback in plan.fallbacks],
    }


def request_cpu_devices(count: int) -> None:
    """Ask JAX for at least so many CPU devices. That does nothing if it has started already."""
    wanted = max(min(count, _MAX_CPU_DEVICES), jax.config.values["jax_num_cpu_devices"])
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", wanted)
