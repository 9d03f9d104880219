"""Which partial sums really add.

A lookup in a split array leaves a partial sum too, but of one term and zeros: each element has an *owner*. Those terms
are combined as bits, since adding zero to a float may change -0.0, a subnormal or a NaN's payload.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from shardwright.core.ir import Op, Value
from shardwright.core.ir.program import COPYING
from shardwright.core.ir.types import is_complex, is_float
from shardwright.core.rules.options import Option

if TYPE_CHECKING:
    from shardwright.core.planner.graph import Graph, Site


def summed(graph: Graph, options: Sequence[Option]) -> set[Value]:
    """The values that are partial under `options`, and in which several terms may meet in one element."""
    partial = [s for s, option in enumerate(options) if any(result.partial for result in option.results)]
    return _reached(graph, partial, {s for s in partial if options[s].placement[-1]})


def mixing_sites(graph: Graph) -> set[int]:
    """The sites that put real sums beside data that was only moved. No partial sum may pass through them."""
    passing = {s for s, site in enumerate(graph.sites) if site.passing}
    joining = {s for s in passing if _joins(graph, s)}
    mixing: set[int] = set()
    while joining:
        partial = [s for s, site in enumerate(graph.sites) if s in passing or site.kind.sums]
        sums = _reached(graph, partial, passing)
        found = {s for s in joining if len({value in sums for value in _data(graph.sites[s])}) > 1}
        if not found:
            break
        mixing |= found
        passing -= found
        joining -= found
    return mixing


def _reached(graph: Graph, partial: Iterable[int], passing: set[int]) -> set[Value]:
    """`partial` are the sites with partial results, and `passing` those of them that take partial operands."""
    sites = graph.sites
    pending = [value for s in partial if not _only_copies(sites[s]) for value in sites[s].op.results]
    found = set(pending)
    for value in pending:
        for s, operand in graph.uses.get(value, ()):
            if s in passing and operand in sites[s].kind.linear:
                fresh = [result for result in sites[s].op.results if result not in found]
                found.update(fresh)
                pending += fresh
    return found


def _only_copies(site: Site) -> bool:
    return site.op.name in COPYING and not site.kind.constraint


def _data(site: Site) -> list[Value]:
    operands = (site.op.operands[i] for i in site.kind.linear)
    return [value for value in operands if value.known is None]


def _joins(graph: Graph, s: int) -> bool:
    """A loop's carry does not count: one that starts as data and is added to is a sum."""
    site = graph.sites[s]
    if len(site.kind.linear) < 2 or not _only_copies(site):
        return False
    if any(isinstance(anchor, Op) and anchor.name == "stablehlo.while" for anchor in graph.anchors.get(s, ())):
        return False
    data = _data(site)
    return len(data) > 1 and (is_float(data[0].dtype) or is_complex(data[0].dtype))
