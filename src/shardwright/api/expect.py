"""Hold a plan to limits, for users' own tests."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from shardwright.api.planned import Planned
from shardwright.api.settings import bytes_of
from shardwright.api.stored import Stored
from shardwright.core.errors import ShardingError, suggestion
from shardwright.core.ir.collectives import KINDS
from shardwright.core.sharding import Mesh
from shardwright.report.explain import collective_rows, held_rows
from shardwright.report.facts import Collective
from shardwright.report.units import format_bytes, format_count

_KINDS = (*KINDS, "any")
_ROWS = 8  # of offenders, under each limit that is passed


def describe_failures(
    plan: Planned | Stored,
    bytes: float | str | None,
    memory: float | str | None,
    collectives: int | None,
    never: str | Iterable[str],
) -> Iterator[str]:
    """The lines of `Plan.expect`'s message. There are none if the plan keeps to the limits."""
    cost = plan.cost
    if bytes is not None:
        limit = bytes_of(bytes, "bytes", may_be_zero=True)
        if cost.bytes > limit:
            yield f"Each device receives {format_bytes(cost.bytes)}, and at most {format_bytes(limit)} was expected:"
            yield from collective_rows(plan.collectives, _ROWS)
    if memory is not None:
        limit = bytes_of(memory, "memory")
        if cost.peak_memory > limit:
            peak = format_bytes(cost.peak_memory)
            yield f"Each device holds {peak} at the peak, and at most {format_bytes(limit)} was expected:"
            yield from held_rows(plan.alive, _ROWS)
    count = sum(collective.trips for collective in plan.collectives)
    if collectives is not None and count > collectives:
        yield f"The plan runs {format_count(count, 'collective')}, and the limit is {collectives:,}:"
        yield from collective_rows(plan.collectives, _ROWS)
    for text in [never] if isinstance(never, str) else never:
        if offenders := _matching(text, plan.collectives, plan.settings.mesh):
            yield f'No "{text}" was expected:'
            yield from collective_rows(offenders, _ROWS)


def _matching(text: str, collectives: list[Collective], mesh: Mesh) -> list[Collective]:
    """Those that a text such as "all_gather over model" describes. An axis stands for its sub-axes too."""
    kind, _, axis = map(str.strip, text.partition(" over "))
    kind = kind.replace("-", "_")
    if kind not in _KINDS:
        raise ShardingError(f'never has "{text}". Start it with one of {", ".join(_KINDS)}.{suggestion(kind, _KINDS)}')
    if axis and axis not in mesh.names:
        raise ShardingError(f'never has "{text}", but the mesh is {mesh}. Name one of its axes.')
    over = re.compile(rf'"?{re.escape(axis)}"?(:\(\d+\)\d+)?' if axis else ".*")
    return [c for c in collectives if kind in (c.kind, "any") and any(map(over.fullmatch, c.axes))]
