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
from dataclasses import dataclass, field, replace
from itertools import combinations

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
    """A factor can be split if some operand has it, and it is in every result, summed over or `offered`.

    A result that lacks a summed factor is a sum over it.
    """

    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    summed: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()  # never split
    sizes: dict[str, int] = field(default_factory=dict)  # those that the text states; once `fitted`, all
    offered: frozenset[str] = frozenset()  # those whose split the op itself makes good, by communicating

    def names(self) -> list[str]:
        return _factors_in(self.operands + self.results)

    def of_operands(self) -> list[str]:
        return _factors_in(self.operands)

    def beside(self, name: str) -> set[str]:
        """The factors that share a term with `name`, and that itself."""
        return set(_factors_in(term for term in self.operands + self.results if name in _factors_in([term])))

    def splittable(self) -> set[str]:
        in_every_result = set(self.names()).intersection(*[_factors_in([term]) for term in self.results])
        return set(self.of_operands()) & (self.summed | self.offered | in_every_result) - self.whole

    def fitted(self, op: Op, what: str) -> Factors:
        """With "..." spelt out and every size known, for the shapes of `op`. Errors call the op `what`."""
        n = len(op.operands)
        if len(self.operands) != n or len(self.results) != len(op.results):
            raise ShardingError(
                f"{op.location()}: {what} has {n} operands and {len(op.results)} results, but its rule has "
                f"{len(self.operands)} and {len(self.results)}. Give the rule one term for each."
            )
        shapes = [value.shape for value in op.operands + op.results]
        expanded = self.expanded(map(len, shapes))
        terms = expanded.operands + expanded.results
        sizes = self._infer_sizes(terms, shapes)
        _check_shapes(op, what, terms, sizes)
        return replace(expanded, sizes=sizes)

    def expanded(self, ranks: Iterable[int]) -> Factors:
        """With "..." spelt out, for operands and results of these ranks."""
        return self._with_terms(map(_expand, self.operands + self.results, ranks))

    def indices(self, opaque: bool = False) -> tuple[list[list[Index]], list[list[Index]]]:
        """What indexes the dimensions of the operands, and of the results. The factors must be `fitted`.

        An `opaque` op gets only even tiles, and is priced by its local program.
        """
        splittable = self.splittable()
        in_results = _factors_in(self.results)
        loops = {}
        for name, size in self.sizes.items():
            is_summed = name in self.summed
            reduction = "sum" if is_summed and name not in in_results else None
            loops[name] = Loop(size, reduction, whole=name not in splittable, even=opaque or is_summed, moves=opaque)

        def index(term: Term) -> list[Index]:
            return [tuple(loops[name] for name in dim) for dim in term]

        return list(map(index, self.operands)), list(map(index, self.results))

    def implied_flops(self) -> float:
        """A guess from `fitted` factors: a matmul of the two operands that span the most, or else an op an element."""

        def size(*terms: Term) -> int:
            return math.prod(self.sizes[name] for name in _factors_in(terms))

        flops = max(map(size, self.operands + self.results), default=0)
        for first, second in combinations(self.operands, 2):
            if set(_factors_in([first])) & set(_factors_in([second])):
                flops = max(flops, 2 * size(first, second))
        return float(flops)

    def tied(self, name: str, others: Iterable[str]) -> Factors:
        """With the factor `name` in the place of `others`."""
        renamed = dict.fromkeys(others, name)

        def rename(term: Term) -> Term:
            return tuple(tuple(renamed.get(old, old) for old in dim) for dim in term)

        return self._with_terms(map(rename, self.operands + self.results))

    def with_common_divisors(self, shapes: Sequence[tuple[int, ...]]) -> Factors:
        """Shardy lets one factor stand for dimensions of several sizes, as for a matrix and the scales of its blocks.

        It becomes their greatest common divisor, and what is left of each dimension stays whole.
        """
        terms = self.operands + self.results
        if list(map(len, terms)) != list(map(len, shapes)):
            return self  # `fitted` says what is wrong.
        common: dict[str, int] = {}
        for term, shape in zip(terms, shapes, strict=True):
            for dim, size in zip(term, shape, strict=True):
                if len(dim) == 1:
                    common[dim[0]] = math.gcd(common.get(dim[0], 0), size)

        def with_rest(dim: tuple[str, ...], size: int) -> tuple[str, ...]:
            return (dim[0], f"{dim[0]}/{size}") if len(dim) == 1 and size != common[dim[0]] else dim

        cut = self._with_terms(tuple(map(with_rest, term, shape)) for term, shape in zip(terms, shapes, strict=True))
        rests = set(cut.names()) - set(self.names())
        return replace(cut, whole=self.whole | rests, sizes=self.sizes | common)

    def _with_terms(self, terms: Iterable[Term]) -> Factors:
        every = tuple(terms)
        return replace(self, operands=every[: len(self.operands)], results=every[len(self.operands) :])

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


def _factors_in(terms: Iterable[Term]) -> list[str]:
    """In order of first appearance, so that every process tries them in the same order."""
    return list(dict.fromkeys(name for term in terms for dim in term for name in dim))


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
    if unknown := (factors.summed | factors.whole) - set(factors.names()):
        raise ShardingError(f'The rule "{text}" has no factor "{min(unknown)}". Name one of its factors.')
    if kept := factors.summed.intersection(*[_factors_in([term]) for term in factors.results]):
        raise ShardingError(
            f'The rule "{text}" sums over "{min(kept)}", which every result has. Leave it out of one of them.'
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
