"""A rule says which loops an op runs, and how they index its operands and results.

An option puts mesh axes on those loops. From the two follow the shardings, the partial sums, the halos and the op's
local program, which is what one device runs in its place.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from shardwright.core.ir import Op, Type, Value
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.rules.indices import Index, Loop, Padding, Window, loops_of
from shardwright.core.sharding import Axes, Sharding, count, tile_size


@dataclass(frozen=True, eq=False)
class Rule:
    """One way to run an op. An op with several algorithms has a rule for each, named by `strategy`.

    Attributes:
        operands, results: for each tensor, what indexes each of its dimensions.
        local: writes the local program. By default that is the same op on tiles.
        linear: operands in which the op is jointly linear, so that partial sums may pass through it.
        once: operands that enter a reduction once, such as its initial value. They arrive partial.
        masked: operands whose padding along a reduction loop must hold the reduction's identity.
        flops: arithmetic of the whole op, where it outweighs memory traffic.
        full_precision: whether f32 operands are multiplied as they are, which is slower than rounding them first.
        reads, writes: the share of each operand, and of every result, that passes through memory. The defaults
            suit an op that is fused with its producers.
        stated_bytes: what a custom kernel says that it moves through memory, or 0. On a `Chip` it replaces those two.
        priced_in_full: whether the price counts every op of the local program, on top of `reads` and `writes`. For
            one that communicates, and runs many kernels that do not fuse with those around it.
        allows: a further test of an option, given the number of devices on each loop.
        allows_empty: whether it may be split although some tensor has no elements, as an unused workspace has.
        pinned: the shardings of the operands and results, for an op that leaves no choice.
        overlaps: whether it is only worth offering where transfers overlap with compute.
        splits_single_elements: whether it is only worth offering where a constraint splits a dimension of size 1.
        review: gets each option, and may change its shardings, or refuse it with None.
        fallback: for a rule that splits nothing though the user would expect it to, why. It follows the op's name.
        sends: for the reasons of its collectives, what the local program sends. It follows the op's name too.
        family: ops that have the same one have matching rules at about the same prices, as the slices of a stack do.
            In a large program, one of them is priced for all.
    """

    operands: Sequence[Sequence[Index]]
    results: Sequence[Sequence[Index]]
    local: Callable[[Local[Any]], Sequence[Value]] | None = None
    strategy: str = ""
    linear: Sequence[int] = ()
    once: Sequence[int] = ()
    masked: Sequence[int] = ()
    flops: float = 0.0
    full_precision: bool = False
    reads: Sequence[float] = ()
    writes: float = 1.0
    stated_bytes: float = 0.0
    priced_in_full: bool = False
    allows: Callable[[dict[Loop, int]], bool] | None = None
    allows_empty: bool = False
    pinned: Pinned | None = None
    overlaps: bool = False
    splits_single_elements: bool = False
    review: Callable[[Option], Option | None] | None = None
    fallback: str = ""
    sends: str = ""
    family: Hashable = None

    @cached_property
    def windows(self) -> list[dict[int, Window]]:
        """For each operand, by the dimension."""
        return [{d: index for d, index in enumerate(tensor) if isinstance(index, Window)} for tensor in self.operands]

    @cached_property
    def tensors(self) -> tuple[Sequence[Index], ...]:
        """The operands, and then the results."""
        return (*self.operands, *self.results)

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        """Those of all dimensions, the results' first."""
        return tuple(index for tensor in (*self.results, *self.operands) for index in tensor)

    @cached_property
    def loops(self) -> tuple[Loop, ...]:
        """The loops that an option may split."""
        every = dict.fromkeys(loop for index in self.indices for loop in loops_of(index))
        return tuple(loop for loop in every if loop.size > 1 and not loop.whole)


class Pinned(NamedTuple):
    operands: Sequence[Sharding]
    results: Sequence[Sharding]


class Placement(NamedTuple):
    """Where an option puts the mesh's axes. Along any other, all devices do the same work."""

    loops: tuple[Axes, ...]  # the axes on each of the rule's loops, major first
    passing: Axes = ()  # those over which partial sums pass through the op

    @staticmethod
    def empty(loops: int) -> Placement:
        return Placement(((),) * loops)

    @property
    def axes(self) -> Axes:
        return sum(self.loops, ()) + self.passing


class Option(NamedTuple):
    """One way to split an op, and the shardings that it then takes and gives."""

    rule: Rule
    placement: Placement
    operands: tuple[Sharding, ...]
    results: tuple[Sharding, ...]

    @property
    def axes(self) -> dict[Loop, Axes]:
        return dict(zip(self.rule.loops, self.placement.loops, strict=False))

    @property
    def shardings(self) -> tuple[Sharding, ...]:
        """Those of the operands, and then of the results."""
        return self.operands + self.results

    @property
    def devices(self) -> int:
        """How many share the op's work."""
        return count(sum(self.placement.loops, ()))

    @property
    def moves(self) -> bool:
        """Whether the local program may communicate."""
        return any(axes and loop.moves for loop, axes in zip(self.rule.loops, self.placement.loops, strict=False))


B = TypeVar("B", bound=TileBuilder)


class Local(Generic[B]):
    """What a rule's `local` function works with.

    Attributes:
        b: the dialect's builder.
        tiles: those of the operands, with halos fetched and padding masked.
        types: those of the results' tiles.
        padding: for each window, what the op must still do to that dimension.
    """

    def __init__(self, b: B, op: Op, option: Option, tiles: Sequence[Value]) -> None:
        self.b = b
        self.op = op
        self.option = option
        self.tiles = list(tiles)
        self.types = [b.tile_type(v.type, sharding) for v, sharding in zip(op.results, option.results, strict=True)]
        self.padding: dict[Window, Padding] = {}

    @cached_property
    def _axes(self) -> dict[Loop, Axes]:
        return self.option.axes

    def axes(self, index: Index) -> Axes:
        """The axes that split a loop, or the loops of an index."""
        return sum((self._axes.get(loop, ()) for loop in loops_of(index)), ())

    def size(self, loop: Loop) -> int:
        """How many trips of `loop` one device runs."""
        return tile_size(loop.size, self.axes(loop))

    def emit(
        self, operands: Sequence[Value] | None = None, types: Sequence[Type] = (), /, **attrs: object
    ) -> Sequence[Value]:
        """The op itself, on the tiles or on `operands`, with some attributes changed."""
        op = self.op
        operands = self.tiles if operands is None else operands
        return self.b.emit(op.name, operands, types or self.types, op.attrs_with(**attrs), op.regions)


def unsplit(op: Op) -> Rule:
    """The rule by which every device runs all of the op."""
    operands = [[None] * value.rank for value in op.operands]
    results = [[None] * value.rank for value in op.results]
    return Rule(operands, results, reads=[1] * len(operands))


def splits_any(loops: Iterable[Loop]) -> Callable[[dict[Loop, int]], bool]:
    """For `allows`: a strategy that differs from the plain one only along `loops`."""
    loops = tuple(loops)
    return lambda counts: any(counts.get(loop, 1) > 1 for loop in loops)
