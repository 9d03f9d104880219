"""The boundary of a program: what is promised of its arguments and results."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from shardwright.core.ir import Region, Type
from shardwright.core.sharding import Axes, Constraint, Sharding


class Port(NamedTuple):
    """An argument or a result: the type of the whole tensor, and how it lies."""

    type: Type
    sharding: Sharding


@dataclass(frozen=True)
class Boundary:
    """Arguments and results are named by their positions.

    Attributes:
        arguments, results: a constraint for each.
        donated: the arguments whose buffers results may take over.
        alike: arguments, each with a result that must get the same sharding though nothing is donated.
        host_arguments: those that come in the host's memory.
        result_memories: the kind of memory in which a result must end, where that is not the device's.
        must_be_even: whether what the planner chooses here must divide the shape, with whole axes.
    """

    arguments: Sequence[Constraint]
    results: Sequence[Constraint]
    donated: Sequence[int] = ()
    alike: Mapping[int, int] = field(default_factory=dict)
    host_arguments: Collection[int] = ()
    result_memories: Mapping[int, str] = field(default_factory=dict)
    must_be_even: bool = True


class Ties(NamedTuple):
    """`pairs` maps arguments to results that get their sharding. The constraints of two such are equal."""

    pairs: dict[int, int]
    arguments: list[Constraint]
    results: list[Constraint]


def tie_by_type(body: Region, boundary: Boundary, arguments: Sequence[int]) -> Ties:
    """Pair each of `arguments` with the first result of its type, as JAX pairs what is donated.

    A pair whose constraints contradict each other is left out.
    """
    ties = Ties({}, list(boundary.arguments), list(boundary.results))
    unpaired: dict[Type, deque[int]] = defaultdict(deque)
    for r, value in enumerate(body.returns):
        unpaired[value.type].append(r)
    for i in arguments:
        waiting = unpaired[body.args[i].type]
        if not waiting:
            continue
        r = waiting.popleft()
        if both := _intersection(ties.arguments[i], ties.results[r]):
            ties.arguments[i] = ties.results[r] = both
            ties.pairs[i] = r
    return ties


def _intersection(first: Constraint, second: Constraint) -> Constraint | None:
    """The constraint that keeps both, if there is one."""
    if first.sharding.with_dims(()) != second.sharding.with_dims(()):
        return None
    dims = [max(pair, key=len) for pair in zip(first.sharding.dims, second.sharding.dims, strict=True)]
    if not (_admits(first, dims) and _admits(second, dims)):
        return None
    if any(a.clashes(b) for a, b in combinations(sum(dims, first.sharding.partial), 2)):
        return None
    return Constraint(first.sharding.with_dims(dims), first.open & second.open, first.barred + second.barred)


def _admits(constraint: Constraint, dims: Sequence[Axes]) -> bool:
    for dim, (promised, axes) in enumerate(zip(constraint.sharding.dims, dims, strict=True)):
        extends = dim in constraint.open and axes[: len(promised)] == promised
        if axes != promised and not extends:
            return False
    return True
