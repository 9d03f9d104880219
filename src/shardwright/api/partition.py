"""`sw.partition`: plan a StableHLO module."""

from __future__ import annotations

import os
from collections.abc import Sequence

import jax

from shardwright.api.boundary import MeshLike, PyTree, broadcast_prefix
from shardwright.api.plan import Plan
from shardwright.api.planning import Request, make_plan, read_for
from shardwright.api.settings import Settings
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Value
from shardwright.core.sharding import Constraint, Mesh
from shardwright.core.system.collector import without_collection
from shardwright.core.target.hardware import Hardware
from shardwright.stablehlo.reader.parse import parse


def partition(
    module: str | bytes,
    *,
    mesh: MeshLike | None = None,
    in_shardings: PyTree = None,
    out_shardings: PyTree = None,
    donate_argnums: int | Sequence[int] = (),
    hardware: Hardware | str | None = None,
    platform: str | None = None,
    memory_limit: float | str | None = None,
    recompute: bool = True,
    blocks: bool = True,
    stages: bool = True,
    method: str = "search",
    strict: bool = False,
    keep_constraints: bool = True,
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
        parsed = read_for(parse(module, name), None if mesh is None else Mesh.of(mesh), name, keep_constraints)
        if mesh is None:
            mesh = parsed.mesh
        settings = Settings(
            mesh,
            hardware,
            platform,
            memory_limit,
            method,
            strict,
            cache,
            dump_to,
            keep_constraints=keep_constraints,
            recompute=recompute,
            blocks=blocks,
            stages=stages,
        )
        main = parsed.functions[parsed.main]
        ins = _promises(in_shardings, "in_shardings", main.args, parsed.in_shardings, settings.mesh)
        outs = _promises(out_shardings, "out_shardings", main.returns, parsed.out_shardings, settings.mesh)
        donated = [donate_argnums] if isinstance(donate_argnums, int) else list(donate_argnums)
        return make_plan(Request(parsed, ins, outs, donated, settings))


def _promises(
    shardings: PyTree, root: str, values: Sequence[Value], annotations: Sequence[Constraint | None], mesh: Mesh
) -> list[Constraint]:
    """What the user gives counts before the module's own annotations."""
    entries = broadcast_prefix(shardings, jax.tree.structure([0] * len(values)), root)
    return [
        annotation if annotation and entry.given is None else entry.constraint(value.type, mesh)
        for entry, value, annotation in zip(entries, values, annotations, strict=True)
    ]
