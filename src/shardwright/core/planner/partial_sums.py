"""Which partial sums really add.

A lookup in a split array leaves a partial sum too, but of one term and zeros: each element has an *owner*. Those terms
are combined as bits, since adding zero to a float may change -0.0, a subnormal or a NaN's payload.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from shardwright.core.ir import Value, traits
from shardwright.core.ir.types import is_complex, is_float
from shardwright.core.planner.sites import Site, Use
from shardwright.core.rules import Option

Uses = Mapping[Value, Sequence[Use]]


def real_sums(sites: Sequence[Site], uses: Uses, options: Sequence[Option]) -> set[Value]:
    """The values that are partial under `options`, and in which several terms may meet in one element."""
    partial = [s for s, option in enumerate(options) if any(result.partial for result in option.results)]
    passing = {s for s in partial if options[s].placement.passing}
    return _reached_by_sums(sites, uses, partial, passing)


def sites_that_mix_sums_and_data(sites: Sequence[Site], uses: Uses, carry_sites: Collection[int]) -> set[int]:
    """The sites that put real sums beside data that was only moved. No partial sum may pass through them.

    A loop's carry does not count: one that starts as data and is added to is a sum.
    """
    passing = {s for s, site in enumerate(sites) if site.may_pass_sums}
    joining = {s for s in passing if s not in carry_sites and _joins_floats(sites[s])}
    mixing: set[int] = set()
    while joining:
        partial = [s for s, site in enumerate(sites) if s in passing or site.kind.may_start_partial_sums]
        sums = _reached_by_sums(sites, uses, partial, passing)
        found = _first_to_mix(sites, passing, joining, sums)
        if not found:
            break
        mixing |= found
        passing -= found
        joining -= found
    return mixing


def _first_to_mix(sites: Sequence[Site], passing: set[int], joining: set[int], sums: set[Value]) -> set[int]:
    """Those of `joining` that mix. No sum passes such a site, so what it fed leaves `sums` on the way.

    One sweep thus settles a whole chain of them. Only what goes round a loop takes another.
    """
    found = set()
    for s in sorted(passing):
        site = sites[s]
        if s in joining and len({value in sums for value in _data_operands(site)}) > 1:
            found.add(s)
        if _only_copies(site) and (s in found or sums.isdisjoint(site.op.operands[i] for i in site.kind.linear)):
            sums.difference_update(site.op.results)
    return found


def _reached_by_sums(sites: Sequence[Site], uses: Uses, partial: Iterable[int], passing: set[int]) -> set[Value]:
    """`partial` are the sites with partial results, and `passing` those of them that take partial operands."""
    pending = [value for s in partial if not _only_copies(sites[s]) for value in sites[s].op.results]
    found = set(pending)
    for value in pending:
        for use in uses.get(value, ()):
            user = sites[use.site]
            if use.site in passing and use.operand in user.kind.linear:
                fresh = [result for result in user.op.results if result not in found]
                found.update(fresh)
                pending += fresh
    return found


def _only_copies(site: Site) -> bool:
    return site.op.name in traits.COPIES_ELEMENTS and not site.kind.constraint


def _data_operands(site: Site) -> list[Value]:
    operands = (site.op.operands[i] for i in site.kind.linear)
    return [value for value in operands if value.known is None]


def _joins_floats(site: Site) -> bool:
    """Whether it copies from several tensors of floats into one, as a concatenation does."""
    if len(site.kind.linear) < 2 or not _only_copies(site):
        return False
    data = _data_operands(site)
    return len(data) > 1 and (is_float(data[0].dtype) or is_complex(data[0].dtype))
