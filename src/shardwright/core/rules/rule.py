"""A rule: the loops that an op runs, and how they index its operands and results.

From a rule and an option (mesh axes on loops) follow the shardings, the partial axes, the halos and the local op.

>>> from shardwright.core.ir import Type, Value
>>> x, y = Value(Type((4, 6), "f32")), Value(Type((6, 4), "f32"))
>>> (rule,) = rules_for(Op("stablehlo.transpose", (x,), (y,), (("permutation", (1, 0)),)))
>>> [loop.size for loop in rule.results[0]]
[6, 4]
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from shardwright.core.ir import Op, Scalar, Value
from shardwright.core.sharding import Sharding
from shardwright.core.sharding.view import Line

if TYPE_CHECKING:
    from shardwright.core.rules.local import Local
    from shardwright.core.rules.options import Option


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop is parallel unless it has a `reduction`; then splitting it leaves the results partial."""

    size: int
    reduction: str | None = None
    whole: bool = False  # no axis may split it
    even: bool = False  # only counts that divide it may split it
    moves: bool = False  # if it is split, the local program may communicate


@dataclass(frozen=True, eq=False)
class Window:
    """The index `sum(step * loop for loop, step in terms)` into `view`, once that is dilated and padded.

    At most one of the loops is split, and then the dimension is split by the same axes, unless it stays `whole`.
    Gaps and padding show `fill`: a number, a function that gives a value, or None where they do not matter.
    """

    terms: tuple[tuple[Loop, int], ...]
    view: Line
    low: int = 0
    high: int = 0
    dilation: int = 1
    fill: Scalar | Callable[[Local], Value] | None = None
    whole: bool = False


# What indexes one dimension: a loop, several (major first), a window, or nothing, in which case it must be whole.
Index = Loop | tuple[Loop, ...] | Window | None


def loops_of(index: Index) -> tuple[Loop, ...]:
    if isinstance(index, Window):
        return tuple(loop for loop, _ in index.terms)
    return () if index is None else (index,) if isinstance(index, Loop) else index


@dataclass(frozen=True, eq=False)
class Rule:
    """One way to run an op. An op with several algorithms has a rule for each, named by `strategy`.

    Attributes:
        local: writes the local program. By default that is the same op on tiles.
        linear: operands in which the op is jointly linear, so that partial sums may pass through it.
        once: operands that enter a reduction once, such as its initial value. They arrive partial.
        masked: operands whose padding along a reduction loop must hold the reduction's identity.
        flops: arithmetic of the whole op, where it outweighs memory traffic.
        reads, writes: the share of each operand, and of every result, that passes through memory. The defaults
            suit an op that is fused with its producers.
        allows: a further test of an option, given the number of devices on each loop.
        pinned: the shardings of the operands and results, for an op that leaves no choice.
        overlaps: whether it is only worth offering where transfers overlap with compute.
        review: gets each option, and may change its shardings, or refuse it with None.
    """

    operands: Sequence[Sequence[Index]]
    results: Sequence[Sequence[Index]]
    local: Callable[[Local], Sequence[Value]] | None = None
    strategy: str = ""
    linear: Sequence[int] = ()
    once: Sequence[int] = ()
    masked: Sequence[int] = ()
    flops: float = 0.0
    reads: Sequence[float] = ()
    writes: float = 1.0
    allows: Callable[[dict[Loop, int]], bool] | None = None
    pinned: tuple[Sequence[Sharding], Sequence[Sharding]] | None = None
    overlaps: bool = False
    review: Callable[[Option], Option | None] | None = None

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        return tuple(index for tensor in (*self.results, *self.operands) for index in tensor)

    @cached_property
    def loops(self) -> tuple[Loop, ...]:
        """The loops that an option may split."""
        found = dict.fromkeys(loop for index in self.indices for loop in loops_of(index))
        return tuple(loop for loop in found if loop.size > 1 and not loop.whole)


def parallel(shape: Iterable[int]) -> list[Loop]:
    return [Loop(size) for size in shape]


def unsplit(op: Op) -> Rule:
    """Every device runs all of the op."""
    return Rule(
        [[None] * v.rank for v in op.operands], [[None] * v.rank for v in op.results], reads=[1] * len(op.operands)
    )


def splits_any(loops: Iterable[Loop]) -> Callable[[dict[Loop, int]], bool]:
    """For `allows`: a strategy that differs from the plain one only along `loops`."""
    loops = tuple(loops)
    return lambda counts: any(counts.get(loop, 1) > 1 for loop in loops)


Maker = TypeVar("Maker", bound=Callable[[Op], Rule | Sequence[Rule]])
REGISTRY: dict[str, Callable[[Op], Rule | Sequence[Rule]]] = {}


def rule(*names: str) -> Callable[[Maker], Maker]:
    """Register the function that gives these ops' rules. The first paragraph of its docstring goes into docs/ops.md."""

    def register(maker: Maker) -> Maker:
        REGISTRY.update(dict.fromkeys(names, maker))
        return maker

    return register


def rules_for(op: Op) -> Sequence[Rule]:
    """Empty for an op that has no rule."""
    found = REGISTRY[op.name](op) if op.name in REGISTRY else ()
    return (found,) if isinstance(found, Rule) else found
