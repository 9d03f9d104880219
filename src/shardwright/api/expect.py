"""Hold a plan to limits, for users' own tests."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from shardwright.api.planned import Planned
from shardwright.api.settings import bytes_of
from shardwright.api.stored import Stored
from shardwright.core.errors import ShardingError, suggestion
from shardwright.core.ir.collectives import KINDS
from shardwright.report.explain import collective_rows, held_rows
from shardwright.report.units import size

_KINDS = (*KINDS, "any")


def failures(
    plan: Planned | Stored,
    bytes: float | str | None,
    memory: float | str | None,
    collectives: int | None,
    never: str | Iterable[str],
) -> Iterator[str]:
    cost, every = plan.cost, plan.collectives
    if bytes is not None and cost.bytes > (most := bytes_of(bytes, "bytes", may_be_zero=True)):
        yield f"Each device receives {size(cost.bytes)}, and at most {size(most)} was expected:"
        yield from collective_rows(every, 8)
    if memory is not None and cost.peak_memory > (most := bytes_of(memory, "memory")):
        yield f"Each device holds {size(cost.peak_memory)} at the peak, and at most {size(most)} was expected:"
        yield from held_rows(plan.alive, 8)
    if collectives is not None and (count := sum(c.trips for c in every)) > collectives:
        yield f"There are {count:,} collectives, and at most {collectives:,} were expected:"
        yield from collective_rows(every, 8)
    for text in [never] if isinstance(never, str) else never:
        kind, _, axis = (part.strip() for part in text.partition(" over "))
        if (kind := kind.replace("-", "_")) not in _KINDS:
            raise ShardingError(
                f'never has "{text}". Start it with one of {", ".join(_KINDS)}.{suggestion(kind, _KINDS)}'
            )
        if axis and axis not in plan.settings.mesh.names:
            raise ShardingError(f'never has "{text}", but the mesh is {plan.settings.mesh}. Name one of its axes.')
        over = re.compile(rf'"?{re.escape(axis)}"?(:\(\d+\)\d+)?' if axis else ".*")
        if found := [c for c in every if kind in (c.kind, "any") and any(map(over.fullmatch, c.axes))]:
            yield f'No "{text}" was expected:'
            yield from collective_rows(found, 8)
