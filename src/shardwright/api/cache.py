"""Plan a module that has been read, by way of the disk cache if there is one.

An entry is a plan file, named by a hash of all that the plan depends on. Files are replaced whole, so writers may race,
and an entry that cannot be read is planned again.
"""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import jax
import jaxlib

from shardwright.api.draft import Draft
from shardwright.api.plan import Plan
from shardwright.api.settings import Settings
from shardwright.api.stored import packed, unpacked
from shardwright.core.compile import Caller, Job
from shardwright.core.cost.host_memory import with_results_placed
from shardwright.core.errors import FallbackWarning, ShardingError
from shardwright.core.ir.program import DEVICE
from shardwright.core.rules.notation import Factors
from shardwright.core.sharding import Constraint
from shardwright.core.system import files
from shardwright.jax_runtime.convention import Convention, Holding, unusual
from shardwright.report.facts import Fallback
from shardwright.stablehlo.reader.module import Module
from shardwright.stablehlo.rewrites import prepare
from shardwright.stablehlo.rules.custom import USER_RULES


def make_plan(
    module: Module,
    ins: Sequence[Constraint],
    outs: Sequence[Constraint],
    donated: Sequence[int],
    settings: Settings,
    caller: Caller | None = None,
) -> Plan:
    caller = caller or caller_of(module)
    caller = caller._replace(home=caller.home if caller.home.file else module.home)
    from_host = caller.convention.from_host
    to_memory = {i: holding.memory for i, holding in caller.convention.outs.items()}

    def draft(announce: Callable[[Sequence[Fallback]], object] = len) -> Draft:
        program = prepare(module.functions, module.main, module.name)
        program = replace(program, body=with_results_placed(program.body, from_host, to_memory))
        job = Job(program, ins, outs, donated, settings, caller)
        announce(job.fallbacks)
        return job.plan()

    def announce(fallbacks: Sequence[Fallback]) -> None:
        for fallback in dict.fromkeys(fallbacks):
            if settings.strict:
                raise ShardingError(f"{fallback}. Give it one with sw.register_rule, or plan without strict.")
            warnings.warn_explicit(
                str(fallback), FallbackWarning, fallback.source.file or module.name, fallback.source.line
            )

    folder = settings.cache or os.environ.get("SHARDWRIGHT_CACHE")
    if not folder or not (program := module.fingerprint()):
        return Plan(draft(announce), caller)
    rules = {name: _without_sets(factors) for name, factors in sorted(USER_RULES.items())}
    boundary = [(c.sharding, sorted(c.open), c.barred) for c in (*ins, *outs)], sorted(donated), caller[:2], caller.home
    machine = settings.mesh, settings.hardware, settings.platform, settings.limit, settings.method
    key = hashlib.sha256(ascii((_code(), program, rules, boundary, from_host, to_memory, machine)).encode()).hexdigest()
    path = Path(folder).expanduser() / f"{key}.plan"
    try:
        stored = unpacked(files.read(str(path)), str(path), settings.given_mesh)[0]
    except ShardingError:
        made = draft(announce)
    else:
        announce(stored.fallbacks)
        return Plan(stored, caller, draft)
    try:
        with suppress(OSError):  # Writing says what is wrong.
            path.parent.mkdir(parents=True, exist_ok=True)
        files.write(path, packed(made, Caller(*caller[:2]), for_older=False))
    except ShardingError as error:
        warnings.warn(f"The plan was not cached. {error}", stacklevel=2)
    return Plan(made, caller)


def caller_of(module: Module) -> Caller:
    """As the module itself describes its boundary."""
    main, holdings, names = module.functions[module.main], [], []
    for what, values, said in zip(("argument", "result"), (main.args, main.returns), module.said, strict=True):
        names.append([f"{what} {i}" for i in range(len(values))])
        holdings.append(unusual([Holding(attrs.get("mhlo.memory_kind", DEVICE)) for attrs in said]))
        if holdings[-1] and len(said) != len(values):
            raise ShardingError(f"{module.home}: mhlo.memory_kind cannot be kept beside a tuple. Take the tuple apart.")
        for i, attrs in enumerate(said):
            if attrs.get("mhlo.layout_mode", "default") not in ("default", "auto"):
                text = f"{module.home}: {what} {i} has an mhlo.layout_mode, but its tiles get the default layout."
                warnings.warn(text, stacklevel=4)
    return Caller(names[0], names[1], convention=Convention(holdings[0], holdings[1]))


def _without_sets(factors: Factors) -> list[object]:
    """Every field. The order of a set changes from one process to the next."""
    return [sorted(field) if isinstance(field, Set) else field for field in vars(factors).values()]


@cache
def _code() -> tuple[str, ...]:
    """Our own source and not only its version, so that a checkout that is being edited gets no stale plan."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py")))
    return hashlib.sha256(source).hexdigest(), jax.__version__, jaxlib.__version__
