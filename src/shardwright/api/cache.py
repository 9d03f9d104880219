"""The disk cache of plans.

An entry is a plan file, named by a hash of all that the plan depends on. Files are replaced whole, so writers may race,
and an entry that cannot be read is planned again.
"""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Set
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
import jaxlib

from shardwright.api.caller import Caller
from shardwright.api.planned import Planned
from shardwright.api.settings import Settings
from shardwright.api.stored import Stored, pack_plan, unpack_plan
from shardwright.core.errors import ShardingError
from shardwright.core.planner.boundary import Boundary
from shardwright.core.system import files
from shardwright.stablehlo.reader.module import Module
from shardwright.stablehlo.rules.custom import USER_RULES
from shardwright.stablehlo.rules.notation import Factors


def entry_path(module: Module, boundary: Boundary, settings: Settings, caller: Caller) -> Path | None:
    """None if there is no cache, or if the program refers to Python objects, which no file can keep."""
    folder = settings.cache or os.environ.get("SHARDWRIGHT_CACHE")
    fingerprint = module.fingerprint() if folder else None
    if not folder or not fingerprint:
        return None
    options = settings.options
    constraints = [(c.sharding, sorted(c.open), c.barred, c.order) for c in (*boundary.arguments, *boundary.results)]
    dependencies = (
        _code(),
        fingerprint,
        {name: _without_sets(factors) for name, factors in sorted(USER_RULES.items())},
        (constraints, boundary.donated, boundary.host_arguments, boundary.result_memories, caller.names),
        (settings.mesh, options.machine.hardware, settings.platform, options.memory_limit, options.method),
        (settings.keep_constraints, options.allowed, options.stages),
    )
    key = hashlib.sha256(ascii(dependencies).encode()).hexdigest()
    return Path(folder).expanduser() / f"{key}.plan"


def read_entry(path: Path, settings: Settings) -> Stored | None:
    try:
        stored, _ = unpack_plan(files.read(str(path)), str(path), settings.given_mesh)
    except ShardingError:
        return None
    return stored


def write_entry(path: Path, planned: Planned) -> None:
    """An entry keeps no arrays and no trees: whoever reads it has traced the function, and has their own."""
    names_only = Caller(planned.caller.arguments, planned.caller.results)
    try:
        with suppress(OSError):  # Writing says what is wrong.
            path.parent.mkdir(parents=True, exist_ok=True)
        files.write(path, pack_plan(planned, names_only, for_older=False))
    except ShardingError as error:
        warnings.warn(f"The plan was not cached. {error}", stacklevel=3)


def _without_sets(factors: Factors) -> list[object]:
    """Every field. The order of a set changes from one process to the next."""
    return [sorted(field) if isinstance(field, Set) else field for field in vars(factors).values()]


@cache
def _code() -> tuple[str, ...]:
    """Our own source and not only its version, so that a checkout that is being edited gets no stale plan."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py")))
    return hashlib.sha256(source).hexdigest(), jax.__version__, jaxlib.__version__
