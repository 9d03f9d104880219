"""What rings ask of a dialect."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardwright.core.fit.builder import FitBuilder
from shardwright.core.fit.ops import OpFacts
from shardwright.core.fit.rings.all_pairs import AllPairs
from shardwright.core.ir import Op, Region, Scalar, Type, Value


class OnlineSum(NamedTuple):
    """A total of terms `exp(x - shift) * y`, which one loop finds together with the maximum of `x`, its `peak`.

    Attributes:
        shift: the peak as a pairwise value. In the loop it is made from the peak of the block alone.
        peak_dims: for each dimension of the peak, that of the total; or None if its size is 1.
    """

    total: Value
    peak: Value
    shift: Value
    peak_dims: tuple[int | None, ...]


class RingBuilder(FitBuilder):
    """A *batched* tensor has a new first dimension, with one place for each member of the ring."""

    # Rewrites that let fewer loops do.

    @abstractmethod
    def before_rings(self, region: Region, lengths: Collection[tuple[int, ...]], facts: OpFacts) -> Region:
        """The program with fewer totals, and fewer ops that cannot be batched, where two sides have such `lengths`."""

    @abstractmethod
    def make_sums_online(self, region: Region, pairs: AllPairs, facts: OpFacts) -> tuple[Region, list[OnlineSum]]:
        """The region in which sums of exponentials no longer wait for their maximum, or for each other."""

    @abstractmethod
    def rescale(self, x: Value, old_peak: Value, new_peak: Value, online_sum: OnlineSum) -> Value:
        """A part of an online sum, as it would be for a higher peak. All three are batched."""

    # Batched tensors.

    @abstractmethod
    def can_batch(self, op: Op) -> bool: ...

    @abstractmethod
    def emit_batched(self, op: Op, operands: Sequence[Value], type: Type) -> Value:
        """`op` for each member, on shorter sides. Operands of rank 0 are not batched."""

    @abstractmethod
    def to_members(self, x: Value, dim: int | None, members: int) -> Value:
        """Each gets a tile along `dim`, of which the last ones are padded; or all of `x`, if `dim` is None."""

    @abstractmethod
    def from_members(self, x: Value, dim: int, size: int) -> Value:
        """The inverse of `to_members`."""

    @abstractmethod
    def reduce_members(self, x: Value, reduction: str) -> Value: ...

    @abstractmethod
    def pass_on(self, x: Value) -> Value:
        """Each member gets what the next one has."""

    @abstractmethod
    def is_positions(self, op: Op) -> bool:
        """Whether it gives the numbers from 0 on, as a vector."""

    @abstractmethod
    def positions(self, members: int, size: int, passes: Value | int) -> Value:
        """For each member, where the elements of its tile lie along the side, after so many `pass_on`s."""

    @abstractmethod
    def mask_from(self, x: Value, dim: int, positions: Value, end: int, fill: Scalar) -> Value:
        """`fill` in the place of what lies at `end` or beyond, along dimension `dim` of the batched `x`."""
