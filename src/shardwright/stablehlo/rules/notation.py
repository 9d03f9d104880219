"""Rules written as text: in einsum-like notation, or as Shardy's `sdy.sharding_rule`.

A rule has a *term* for each operand and result. A term gives each dimension one or more named *factors*, whose sizes
multiply to the dimension's. Each factor becomes a loop.

>>> parse("... i k, k j -> ... i j", reduce="k").operands
((('...',), ('i',), ('k',)), (('k',), ('j',)))
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op
from shardwright.core.rules import Index, Loop

# For each dimension of a tensor, its factors, major first.
Term = tuple[tuple[str, ...], ...]

_ELLIPSIS = ("...",)
_TERM = r"(?:\s*(?:\w+\b|\.\.\.|\(\s*\w+(?:\s+\w+)*\s*\)))*\s*"
_SDY_FACTOR = r"[a-z](?:_\d+)?"


@dataclass(frozen=True, eq=False)
class Factors:
    """A factor can be split if it is summed over, or else if it is in every result and in some operand."""

    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    summed: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()  # never split
    sizes: dict[str, int] = field(default_factory=dict)  # those that the text states

    def indices(self, op: Op, what: str, opaque: bool = False) -> tuple[list[list[Index]], list[list[Index]]]:
        """What indexes the dimensions of the op's operands, and of its results. Errors call the op `what`.

        An `opaque` op gets only even tiles, and is priced by its local program.
        """
        n = len(op.operands)
        if len(self.operands) != n or len(self.results) != len(op.results):
            raise ShardingError(
                f"{op.location()}: {what} has {n} operands and {len(op.results)} results, but its rule has "
                f"{len(self.operands)} and {len(self.results)}. Give the rule one term for each."
            )
        values = op.operands + op.results
        terms = [_expand(term, value.rank) for term, value in zip(self.operands + self.results, values, strict=True)]
        sizes = self._infer_sizes(terms, [value.shape for value in values])
        _check_shapes(op, what, terms, sizes)

        in_every_result = set(sizes).intersection(*[_factors_in([term]) for term in terms[n:]])
        splittable = (_factors_in(terms[:n]) & (self.summed | in_every_result)) - self.whole
        loops = {}
        for name, size in sizes.items():
            is_summed = name in self.summed
            reduction = "sum" if is_summed else None
            loops[name] = Loop(size, reduction, whole=name not in splittable, even=opaque or is_summed, moves=opaque)
        indices: list[list[Index]] = [[tuple(loops[name] for name in dim) for dim in term] for term in terms]
        return indices[:n], indices[n:]

    def _infer_sizes(self, terms: Sequence[Term], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        """A dimension gives the size of its last unknown factor, so those with the fewest factors go first."""
        dims: list[tuple[tuple[str, ...], int]] = []
        for term, shape in zip(terms, shapes, strict=True):
            dims.extend(zip(term, shape, strict=False))
        sizes = dict(self.sizes)
        for factors, size in sorted(dims, key=lambda dim: len(dim[0])):
            unknown = [name for name in factors if name not in sizes]
            if len(unknown) == 1:
                sizes[unknown[0]] = size // max(math.prod(sizes.get(name, 1) for name in factors), 1)
        return sizes


def _expand(term: Term, rank: int) -> Term:
    """Give a factor to each dimension that "..." stands for. They are numbered from the last, as in broadcasting."""
    if _ELLIPSIS not in term:
        return term
    at = term.index(_ELLIPSIS)
    dims = [(f"...{i}",) for i in reversed(range(rank - len(term) + 1))]
    return (*term[:at], *dims, *term[at + 1 :])


def _factors_in(terms: Iterable[Term]) -> set[str]:
    return {name for term in terms for dim in term for name in dim}


def _check_shapes(op: Op, what: str, terms: Sequence[Term], sizes: dict[str, int]) -> None:
    for term, value in zip(terms, op.operands + op.results, strict=True):
        expected = tuple(math.prod(sizes.get(name, -1) for name in dim) for dim in term)
        if expected != value.shape:
            text = " ".join(dim[0] if len(dim) == 1 else f"({' '.join(dim)})" for dim in term)
            known = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise ShardingError(
                f'{op.location()}: the rule of {what} has "{text}" for {value.type}, with {known}. '
                "Give each dimension one term, and equal names only to equal sizes."
            )


def parse(text: str, reduce: Iterable[str] = (), whole: Iterable[str] = ()) -> Factors:
    """Names are separated by spaces. "(a b)" is one dimension of two factors, and "..." any number of dimensions."""
    if not re.fullmatch(rf"{_TERM}(?:,{_TERM})*->{_TERM}(?:,{_TERM})*", text):
        raise ShardingError(f'Cannot read the rule "{text}". Write operands and results as in "b i k, k j -> b i j".')
    operands, results = map(_parse_terms, text.split("->"))
    factors = Factors(operands, results, _parse_names(reduce), _parse_names(whole))
    _check_names(text, factors)
    return factors


def _parse_terms(text: str) -> tuple[Term, ...]:
    terms = []
    for term in text.split(","):
        dims = re.findall(r"\(.*?\)|\w+|\.\.\.", term)
        terms.append(tuple(tuple(dim.strip("()").split()) for dim in dims))
    return tuple(terms)


def _parse_names(names: Iterable[str]) -> frozenset[str]:
    return frozenset(names.split() if isinstance(names, str) else names)


def _check_names(text: str, factors: Factors) -> None:
    terms = factors.operands + factors.results
    for term in terms:
        names = [name for dim in term for name in dim]
        for name in names:
            if names.count(name) > 1:
                raise ShardingError(f'The rule "{text}" has "{name}" twice in one term. Give each factor its own name.')
    if unknown := (factors.summed | factors.whole) - _factors_in(terms):
        raise ShardingError(f'The rule "{text}" has no factor "{min(unknown)}". Name one of its factors.')
    if kept := factors.summed & _factors_in(factors.results):
        raise ShardingError(
            f'The rule "{text}" sums over "{min(kept)}", which a result has. Leave it out of one of them.'
        )


def from_sdy(text: str) -> Factors:
    """Read `#sdy.op_sharding_rule<([i, jk])->([i]) {i=8, j=2, k=4} reduction={j, k}>`."""
    operands, results = map(_parse_sdy_terms, text.split("->"))
    lists = dict(re.findall(r"(\w+)=\{(.*?)\}", text))

    def listed(kind: str) -> frozenset[str]:
        return frozenset(re.findall(_SDY_FACTOR, lists.get(kind, "")))

    sizes = {name: int(size) for name, size in re.findall(rf"\b({_SDY_FACTOR})=(\d+)", text)}
    return Factors(operands, results, listed("reduction"), listed("need_replication") | listed("permutation"), sizes)


def _parse_sdy_terms(text: str) -> tuple[Term, ...]:
    terms = []
    for term in re.findall(r"\[(.*?)\]", text):
        terms.append(tuple(tuple(re.findall(_SDY_FACTOR, dim)) for dim in term.split(",") if dim))
    return tuple(terms)
