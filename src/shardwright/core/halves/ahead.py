"""Let the first half of a scan run one turn ahead of the second.

Otherwise each trip begins with a gather that nothing hides, and ends with a reduction likewise. So the start of a trip,
up to the first half's last kernel of its first turn, is moved to the end of the trip before.
"""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.ir.loops import TRIPS, body_of
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.partitioner.cause import cause_of
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.schedule.across_trips import ops_that_give, prefetch
from shardwright.core.schedule.tasks import is_anchor


def with_first_half_ahead(ops: Sequence[Op], builder: TileBuilder) -> list[Op] | None:
    """`ops` are a scan in turns, and those around it. None if the start of its trips cannot run once too often."""
    (at,) = [position for position, op in enumerate(ops) if op.name == "sw.scan"]
    scan = ops[at]
    start = _start_of(body_of(scan))
    if scan.attr(TRIPS, 0) < 2 or not start or not all(map(_can_repeat, start)):
        return None
    b = builder.nested()
    b.location = scan.location
    scan = prefetch(b, scan, dict.fromkeys(op for op in start if is_anchor(op) or transfers_of(op)))
    return [*ops[:at], *b.ops, scan, *ops[at + 1 :]]


def _start_of(body: Region) -> list[Op]:
    """The first half's kernels that come before any of the second's, and all that they need.

    Also what the second half's first kernel waits for, since those of the first half are to hide that.
    """
    computed: list[Value] = []
    for op in body.ops:
        if op.name in traits.OWN_KERNEL and cause_of(op).half is not None:
            if cause_of(op).half:
                return ops_that_give(body, [*computed, *op.operands]) if computed else []
            computed += op.results
    return []


def _can_repeat(op: Op) -> bool:
    is_unique = op.has_effects or op.name in traits.NONDETERMINISTIC
    return not (is_unique or op.name in CONTROL_FLOW or op.name in traits.UPDATES_IN_PLACE)
