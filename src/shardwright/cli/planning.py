"""How a command plans a StableHLO file, or opens a saved plan."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass

import jax

from shardwright.api.boundary import constraint_of
from shardwright.api.container import MAGIC
from shardwright.api.meshes import Ranking, first_mesh, rank_meshes
from shardwright.api.plan import Plan
from shardwright.api.planned import DoesNotFit
from shardwright.api.planning import Request, make_plan, read_for
from shardwright.api.settings import Settings
from shardwright.api.stored import unpack_plan
from shardwright.api.unconstrained import UnconstrainedPlan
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
    keep_constraints: bool = True
    memory_limit: str | None = None
    recompute: bool = True
    blocks: bool = True
    stages: bool = True
    dump_to: str | None = None


def plan_file(file: str, flags: PlanFlags) -> Plan:
    return plan_content(files.read(file), name_of(file), flags)


def plan_content(content: bytes, name: str, flags: PlanFlags) -> Plan:
    """Plan a module, and warn of its ops that have no rule. A saved plan is only opened."""
    if content.startswith(MAGIC):
        given = flags.mesh or flags.ins or flags.outs or flags.donate or flags.memory_limit or flags.dump_to
        if given or not (flags.keep_constraints and flags.recompute and flags.blocks and flags.stages):
            message = f"{name} is a saved plan, so its mesh and shardings are settled. Leave those flags out."
            raise ShardingError(message)
        return Plan(*unpack_plan(content, name))
    with _planning():
        plan = make_plan(_request(content, name, flags))
    _print_fallbacks(plan)
    return plan


def rank_file(file: str, devices: Sequence[int], hardware: str, flags: PlanFlags) -> Ranking:
    """Plan a module on several meshes. It is read on its own, if it has one."""
    content = files.read(file)
    name = name_of(file)
    if content.startswith(MAGIC):
        raise ShardingError(f"{name} is a saved plan, so its mesh and shardings are settled. Give its StableHLO.")
    settings = Settings(
        first_mesh(min(devices), hardware),
        hardware,
        memory_limit=flags.memory_limit,
        recompute=flags.recompute,
        blocks=flags.blocks,
        stages=flags.stages,
    )
    with _planning():
        module = read(parse(content, name), None, name, otherwise=settings.mesh)
        request = Request(module, (), (), list(flags.donate or []), settings)
        ranking = rank_meshes(request, devices, flags.keep_constraints)
    _print_fallbacks(ranking[0])
    return ranking


@contextmanager
def _planning() -> Iterator[None]:
    """A command prints its own warnings of fallbacks."""
    with without_collection(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        yield


def _print_fallbacks(plan: Plan) -> None:
    for fallback in dict.fromkeys(plan.fallbacks):
        print_diagnostic("warning", fallback)


def _request(content: bytes, name: str, flags: PlanFlags) -> Request:
    runs_here = not flags.hardware
    if flags.mesh is None:
        module = read(parse(content, name), None, name, otherwise=Mesh.of({"x": 1}) if runs_here else None)
        mesh = module.mesh
    else:
        mesh = Mesh.parse(flags.mesh)
        module = read_for(parse(content, name), mesh, name, flags.keep_constraints)
    if runs_here:
        request_cpu_devices(mesh.size)
    settings = Settings(
        mesh,
        flags.hardware,
        memory_limit=flags.memory_limit,
        recompute=flags.recompute,
        blocks=flags.blocks,
        stages=flags.stages,
        method=flags.method,
        strict=flags.strict,
        dump_to=flags.dump_to,
        keep_constraints=flags.keep_constraints,
    )
    main = module.functions[module.main]
    arguments = _constraints("--in", flags.ins or [], main.args, module.in_shardings, mesh)
    results = _constraints("--out", flags.outs or [], main.returns, module.out_shardings, mesh)
    return Request(module, arguments, results, list(flags.donate or []), settings)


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
    summary: dict[str, object] = {
        "mesh": str(plan.mesh),
        "in_shardings": [str(sharding) for _, sharding in plan._body.ins],
        "out_shardings": [str(sharding) for _, sharding in plan._body.outs],
        "cost": asdict(plan.cost),
        "collectives": [asdict(collective) | {"source": str(collective.source)} for collective in plan.collectives],
        "fallbacks": [{"op": fallback.op, "source": str(fallback.source)} for fallback in plan.fallbacks],
        "rewrites": [asdict(r) | {"source": str(r.source) if r.source.file else None} for r in plan.rewrites],
        "pipelines": [asdict(pipeline) | {"source": str(pipeline.source)} for pipeline in plan.pipelines],
    }
    if isinstance(plan, UnconstrainedPlan) and plan.constraints:
        summary["set_aside"] = {"constraints": list(map(str, plan.constraints))} | _summarize_constrained(plan)
    return summary


def _summarize_constrained(plan: UnconstrainedPlan) -> dict[str, object]:
    """The cost with the constraints. It is null if the mesh lacks their axes, or if nothing fits."""
    try:
        constrained = plan.constrained
    except DoesNotFit as error:
        return {"cost": None, "least_peak": error.peak}
    return {"cost": asdict(constrained.cost) if constrained else None}


def request_cpu_devices(count: int) -> None:
    """Ask JAX for at least so many CPU devices. That does nothing if it has started already."""
    wanted = max(min(count, _MAX_CPU_DEVICES), jax.config.values["jax_num_cpu_devices"])
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", wanted)
