"""Marks: what `xla_metadata`, `compute_on` and the like say to XLA about an op, or about a call around it.

Whatever replaces a marked op takes its marks. Calls are inlined, so each op remembers the marked ones around it,
and the ops of one call are put into a function again when the program is written.
"""

from __future__ import annotations

from collections.abc import Iterable

from shardwright.core.cost.host_memory import ON_HOST
from shardwright.core.ir.attributes import Attrs
from shardwright.core.ir.program import Op

FRONTEND = "mhlo.frontend_attributes"
CALLS = "sw.calls"  # the attributes of each marked call around the op, the outermost first

_NEVER_MARKED = {"sw.copy", "sw.place", "stablehlo.constant", "sdy.constant"}


def marks_of(op: Op) -> Attrs:
    """Its attributes that are marks. The frontend attributes of a custom call are parameters of that call alone."""
    if not op.attrs:
        return ()
    has_parameters = op.name == "stablehlo.custom_call" and not op.attr("sw.hosted")
    keys = (CALLS,) if has_parameters else (CALLS, FRONTEND)
    return tuple([(key, value) for key, value in op.attrs if key in keys])


def with_marks(ops: Iterable[Op], marks: Attrs) -> list[Op]:
    """`ops`, as parts of an op that had `marks`."""
    if not marks:
        return list(ops)
    by_key = dict(marks)
    return [_mark(op, by_key.get(FRONTEND), by_key.get(CALLS, ())) for op in ops]


def _mark(op: Op, frontend: str | None, outer_calls: tuple[Attrs, ...]) -> Op:
    if op.name in _NEVER_MARKED:
        return op
    calls = op.attr(CALLS, ())
    if calls[: len(outer_calls)] != outer_calls:
        calls = outer_calls + calls
    if outer_calls:
        op = op.map_control_flow(lambda region: region.with_ops(with_marks(region.ops, ((CALLS, outer_calls),))))
    is_on_host = any(map(_is_host_call, calls))
    return op.with_attrs({FRONTEND: op.attr(FRONTEND) or frontend, CALLS: calls or None, ON_HOST: is_on_host or None})


def _is_host_call(attrs: Attrs) -> bool:
    return '_xla_compute_type = "host"' in dict(attrs).get(FRONTEND, "")
