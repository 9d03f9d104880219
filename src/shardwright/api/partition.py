"""Partition a StableHLO module."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import jax

from shardwright.api.boundary import constraint_of, spread
from shardwright.api.plan import Plan
from shardwright.api.planning import make_plan
from shardwright.api.settings import Settings
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Value
from shardwright.core.sharding import Constraint, Mesh
from shardwright.core.system.collector import without_collection
from shardwright.core.target.hardware import Hardware
from shardwright.stablehlo.reader.module import read
from shardwright.stablehlo.reader.parse import parse


def partition(
    module: str | bytes,
    *,
    mesh: Any = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    donate_argnums: int | Sequence[int] = (),
    hardware: Hardware | str | None = None,
    platform: str | None = None,
    memory_limit: float | str | None = None,
    method: str = "search",
    strict: bool = False,
    cache: str | os.PathLike[str] | None = None,
    dump_to: str | os.PathLike[str] | None = None,
    name: str = "<module>",
) -> Plan:
    """Plan a StableHLO module, given as text or bytecode, or HLO text, for a mesh.

    `in_shardings` and `out_shardings` are lists with an entry for each argument and result, or one entry for all. Where
    they are None, the module's `sdy` or `mhlo.sharding` annotations hold, and the planner chooses the rest; so too
    for `mesh`. `name` stands for the module in messages and source lines.
    The other arguments are as in `jit`.
    """
    if not isinstance(module, str | bytes):
        raise ShardingError(
            f"partition takes StableHLO text or bytecode, not a {type(module).__name__}. For a function, use sw.jit."
        )
    with without_collection():
        found = read(parse(module, name), None if mesh is None else Mesh.of(mesh), name)
        settings = Settings(
            found.mesh if mesh is None else mesh, hardware, platform, memory_limit, method, strict, cache, dump_to
        )
        main = found.functions[found.main]
        ins = _constraints(in_shardings, "in_shardings", main.args, found.in_shardings, found.mesh)
        outs = _constraints(out_shardings, "out_shardings", main.returns, found.out_shardings, found.mesh)
        donated = [donate_argnums] if isinstance(donate_argnums, int) else list(donate_argnums)
        return make_plan(found, ins, outs, donated, settings)


def _constraints(
    given: Any, root: str, values: Sequence[Value], own: Sequence[Constraint | None], mesh: Mesh
) -> list[Constraint]:
    entries = spread(given, jax.tree.structure([0] * len(values)), root)
    return [
        annotated if annotated and entry[0] is None else constraint_of(*entry, value.type, mesh)
        for entry, value, annotated in zip(entries, values, own, strict=True)
    ]
