"""Marks: what `xla_metadata`, `compute_on` and the like say to XLA about an op, or about a call around it.

Whatever replaces a marked op takes its marks. Calls are inlined, so each op remembers the marked ones around it,
and the ops of one call are put into a function again when the program is written.
"""

from __future__ import annotations

from collections.abc import Iterable

from shardwright.core.cost.host_memory import ON_HOST
from shardwright.core.ir.attributes import Attrs
from shardwright.core.ir.program import CONTROL_FLOW, Op, Region

FRONTEND = "mhlo.frontend_attributes"
CALLS = "sw.calls"  # the attributes of each marked call around the op, the outermost first

_OWN_BUSINESS = {"sw.copy", "sw.place", "stablehlo.constant", "sdy.constant"}


def marks_of(op: Op) -> Attrs:
    """The frontend attributes of a custom call are parameters of that call alone."""
    is_foreign = op.name == "stablehlo.custom_call" and not op.attr("sw.hosted")
    return tuple([(key, value) for key, value in op.attrs if key == CALLS or (key == FRONTEND and not is_foreign)])


def marked(ops: Iterable[Op], marks: Attrs) -> list[Op]:
    """`ops`, as parts of an op that had `marks`."""
    return [_marked(op, dict(marks)) for op in ops] if marks else list(ops)


def _marked(op: Op, marks: dict[str, tuple[Attrs, ...]]) -> Op:
    if op.name in _OWN_BUSINESS:
        return op
    around, own = marks.get(CALLS, ()), op.attr(CALLS, ())
    calls = own if own[: len(around)] == around else around + own
    changes = {FRONTEND: op.attr(FRONTEND) or marks.get(FRONTEND), CALLS: calls or None}
    attrs = op.attrs_with(**changes, **{ON_HOST: any(map(_is_host_call, calls)) or None})
    regions = op.regions
    if around and op.name in CONTROL_FLOW:
        regions = tuple(Region(r.args, tuple(marked(r.ops, ((CALLS, around),))), r.returns) for r in regions)
    return Op(op.name, op.operands, op.results, attrs, regions, op.location)


def _is_host_call(attrs: Attrs) -> bool:
    return '_xla_compute_type = "host"' in dict(attrs).get(FRONTEND, "")
