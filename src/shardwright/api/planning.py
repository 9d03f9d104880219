"""Plan a StableHLO module, whether it was traced from a function or read from a file."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jax.extend.mlir import ir

from shardwright.api import cache
from shardwright.api.caller import Caller
from shardwright.api.constraints import check_can_leave, constraint_ops, restated, without_constraints
from shardwright.api.plan import Plan
from shardwright.api.planned import announce_fallbacks, plan_job
from shardwright.api.settings import Settings
from shardwright.api.unconstrained import UnconstrainedPlan
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Program, Value
from shardwright.core.ir.program import DEVICE
from shardwright.core.job import Job
from shardwright.core.planner.boundary import Boundary
from shardwright.core.sharding import Constraint, Mesh
from shardwright.core.target import Machine
from shardwright.jax_runtime.convention import Convention, Holding, non_default_holdings
from shardwright.stablehlo.dialect import STABLEHLO
from shardwright.stablehlo.reader.module import Module, read
from shardwright.stablehlo.rules.kernel import with_kernels_on
from shardwright.stablehlo.rules.reorder import with_reorders


class Request(NamedTuple):
    """What is to be planned. Without a `caller`, the module describes its own boundary.

    `ins` and `outs` are on the mesh of the `settings`. The module's constraints may be on another.
    """

    module: Module
    ins: Sequence[Constraint]
    outs: Sequence[Constraint]
    donated: Sequence[int]
    settings: Settings
    caller: Caller | None = None


def read_for(parsed: ir.Module, mesh: Mesh | None, name: str, keep_constraints: bool) -> Module:
    """Read a module on `mesh`. Constraints that are set aside need not fit that: it is then read on its own mesh."""
    try:
        return read(parsed, mesh, name)
    except ShardingError:
        if keep_constraints or mesh is None:
            raise
    return read(parsed, None, name, otherwise=mesh)


def make_plan(request: Request, warns: bool = True) -> Plan:
    """`warns` is for a module's first plan: its fallbacks are then warned of, or refused."""
    module = request.module
    settings = request.settings
    if module.mesh != settings.mesh:
        _check_boundary(request)
        check_can_leave(module.mesh, module.program)
    if not settings.keep_constraints:
        plan = _plan_program(without_constraints(module.program), request, warns)
        keeping = request._replace(settings=replace(settings, keep_constraints=True, dump_to=None))
        return UnconstrainedPlan(plan, constraint_ops(module.program), partial(_plan_if_possible, keeping, warns=False))
    kept = _plan_if_possible(request, warns)
    assert kept, "Only who sets constraints aside reads a module on a mesh that cannot say them."
    return kept


def _check_boundary(request: Request) -> None:
    mesh = request.settings.mesh
    for what, promises in (("argument", request.ins), ("result", request.outs)):
        for position, promise in enumerate(promises):
            if promise.sharding.mesh != mesh:
                raise ShardingError(
                    f"The module's {what} {position} has a sharding on {promise.sharding.mesh}, which does not fit "
                    f"the mesh {mesh}. Give it another, or leave it to the planner with AUTO."
                )


def _plan_if_possible(request: Request, warns: bool) -> Plan | None:
    """With the module's constraints, if the mesh can say them."""
    program = restated(request.module.program, request.module.mesh, request.settings.mesh)
    return _plan_program(program, request, warns) if program else None


def _plan_program(program: Program, request: Request, warns: bool) -> Plan:
    """By way of the disk cache, if there is one."""
    module, ins, outs, donated, settings, caller = request
    if module.mesh != settings.mesh:
        program = with_kernels_on(settings.mesh, program)
    caller = caller or _caller_of(module)
    caller = _with_overlap_options(caller, settings.options.machine)
    if not caller.home.file:
        caller = caller._replace(home=module.home)
    boundary = Boundary(
        ins,
        outs,
        sorted(set(donated)),
        host_arguments=caller.convention.from_host,
        result_memories={i: holding.memory for i, holding in caller.convention.outs.items()},
    )
    job = Job(with_reorders(program, ins, outs), STABLEHLO, boundary, settings.options)
    entry = cache.entry_path(module, boundary, settings, caller)
    # Whoever asks for dumps wants the passes to run.
    stored = cache.read_entry(entry, settings) if entry and not job.options.debugging.dump_to else None
    if stored:
        if warns:
            announce_fallbacks(stored.fallbacks, module.name, settings.strict)
        return Plan(stored, caller, partial(plan_job, job, settings, caller))
    planned = plan_job(job, settings, caller, warns)
    if entry:
        cache.write_entry(entry, planned)
    return Plan(planned, caller)


def _with_overlap_options(caller: Caller, machine: Machine) -> Caller:
    """The user's own options win."""
    if machine.hardware.streams == 1 or machine.mesh.size == 1:
        return caller
    options = {**dict(machine.target.overlap_options), **caller.convention.compiler_options}
    return caller._replace(convention=caller.convention._replace(compiler_options=options))


def _caller_of(module: Module) -> Caller:
    main = module.functions[module.main]
    convention = Convention(
        _holdings(module, "argument", main.args, module.argument_attrs),
        _holdings(module, "result", main.returns, module.result_attrs),
    )
    arguments = [f"argument {i}" for i in range(len(main.args))]
    results = [f"result {i}" for i in range(len(main.returns))]
    return Caller(arguments, results, convention=convention)


def _holdings(module: Module, what: str, values: Sequence[Value], attrs: list[dict[str, str]]) -> dict[int, Holding]:
    holdings = non_default_holdings([Holding(own.get("mhlo.memory_kind", DEVICE)) for own in attrs])
    if holdings and len(attrs) != len(values):
        raise ShardingError(f"{module.home}: mhlo.memory_kind cannot be kept beside a tuple. Take the tuple apart.")
    for i, own in enumerate(attrs):
        if own.get("mhlo.layout_mode", "default") not in ("default", "auto"):
            text = f"{module.home}: {what} {i} has an mhlo.layout_mode, but its tiles get the default layout."
            warnings.warn(text, stacklevel=7)
    return holdings
