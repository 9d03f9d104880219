"""How a command plans a StableHLO file, or opens a saved plan."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import jax

from shardwright.api.boundary import constraint_of
from shardwright.api.container import MAGIC
from shardwright.api.plan import Plan
from shardwright.api.planning import make_plan
from shardwright.api.settings import Settings
from shardwright.api.stored import unpacked
from shardwright.cli.options import name_of, tell
from shardwright.core.errors import FallbackWarning, ShardingError
from shardwright.core.ir import Value
from shardwright.core.sharding import Constraint, Mesh
from shardwright.core.system import files
from shardwright.core.system.collector import without_collection
from shardwright.stablehlo.reader.module import read
from shardwright.stablehlo.reader.parse import parse


def summary(plan: Plan) -> dict[str, Any]:
    return {
        "mesh": str(plan.mesh),
        "in_shardings": [str(sharding) for _, sharding in plan._body.ins],
        "out_shardings": [str(sharding) for _, sharding in plan._body.outs],
        "cost": asdict(plan.cost),
        "collectives": [asdict(c) | {"source": str(c.source)} for c in plan.collectives],
        "fallbacks": [{"op": fallback.op, "source": str(fallback.source)} for fallback in plan.fallbacks],
    }


def make_devices(size: int) -> None:
    """As CPU devices, unless JAX has started already."""
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", max(min(size, 256), jax.config.values["jax_num_cpu_devices"]))


def settings_to_run(mesh: Mesh) -> Settings:
    make_devices(mesh.size)
    return Settings(mesh)


def plan_file(file: str, *flags: Any) -> Plan:
    return plan_of(files.read(file), name_of(file), *flags)


def plan_of(
    content: bytes,
    name: str,
    mesh: str | None,
    ins: list[str] | None,
    outs: list[str] | None,
    donate: list[int] | None,
    hardware: str | None,
    method: str,
    strict: bool,
    limit: str | None,
    dump_to: str | None = None,
) -> Plan:
    """Without `hardware` it is for running here, and then a module that names no mesh runs on one device."""
    if content.startswith(MAGIC):
        if mesh or ins or outs or donate or limit or dump_to:
            raise ShardingError(
                f"{name} is a saved plan, so its mesh and shardings are settled. Leave those flags out."
            )
        return Plan(*unpacked(content, name))
    with without_collection(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        given, alone = Mesh.parse(mesh) if mesh is not None else None, None if hardware else Mesh.of({"x": 1})
        module = read(parse(content, name), given, name, otherwise=alone)
        if not hardware:
            make_devices(module.mesh.size)
        settings = Settings(module.mesh, hardware, memory_limit=limit, method=method, strict=strict, dump_to=dump_to)
        main = module.functions[module.main]
        arguments = _boundary("--in", ins or [], main.args, module.in_shardings, module.mesh)
        results = _boundary("--out", outs or [], main.returns, module.out_shardings, module.mesh)
        plan = make_plan(module, arguments, results, donate or [], settings)
    for fallback in dict.fromkeys(plan.fallbacks):
        tell("warning", fallback)
    return plan


def _boundary(
    flag: str, given: list[str], values: Sequence[Value], own: Sequence[Constraint | None], mesh: Mesh
) -> list[Constraint]:
    found, position = [c or Constraint.free(mesh, v.rank) for c, v in zip(own, values, strict=True)], 0
    for text in given:
        if numbered := re.fullmatch(r"\s*(\d{1,9})\s*=(.*)", text):
            position, text = int(numbered[1]), numbered[2]
        if position >= len(values):
            what = "arguments" if flag == "--in" else "results"
            raise ShardingError(
                f'{flag} "{text}" is for position {position}, but the program has {len(values)} {what}. Count from 0.'
            )
        entry = None if text.strip() == "auto" and "auto" not in mesh.names else text
        found[position] = constraint_of(entry, f"{flag} {position}", (), values[position].type, mesh)
        position += 1
    return found
