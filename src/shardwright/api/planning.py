"""Plan a StableHLO module, whether it was traced from a function or read from a file."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial

from shardwright.api import cache
from shardwright.api.caller import Caller
from shardwright.api.plan import Plan
from shardwright.api.planned import announce_fallbacks, plan_job
from shardwright.api.settings import Settings
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Value
from shardwright.core.ir.program import DEVICE
from shardwright.core.job import Job
from shardwright.core.planner.boundary import Boundary
from shardwright.core.sharding import Constraint
from shardwright.jax_runtime.convention import Convention, Holding, non_default_holdings
from shardwright.stablehlo.dialect import STABLEHLO
from shardwright.stablehlo.reader.module import Module


def make_plan(
    module: Module,
    ins: Sequence[Constraint],
    outs: Sequence[Constraint],
    donated: Sequence[int],
    settings: Settings,
    caller: Caller | None = None,
) -> Plan:
    """By way of the disk cache, if there is one. Without a `caller`, the module describes its own boundary."""
    caller = caller or _caller_of(module)
    if not caller.home.file:
        caller = caller._replace(home=module.home)
    boundary = Boundary(
        ins,
        outs,
        sorted(set(donated)),
        host_arguments=caller.convention.from_host,
        result_memories={i: holding.memory for i, holding in caller.convention.outs.items()},
    )
    job = Job(module.program, STABLEHLO, boundary, settings.options)
    entry = cache.entry_path(module, boundary, settings, caller)
    # Whoever asks for dumps wants the passes to run.
    stored = cache.read_entry(entry, settings) if entry and not job.options.debugging.dump_to else None
    if stored:
        announce_fallbacks(stored.fallbacks, module.name, settings.strict)
        return Plan(stored, caller, partial(plan_job, job, settings, caller))
    planned = plan_job(job, settings, caller, warns=True)
    if entry:
        cache.write_entry(entry, planned)
    return Plan(planned, caller)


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
            warnings.warn(text, stacklevel=5)
    return holdings
