"""What the rewrites into stages ask of a dialect."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from shardwright.core.fit.builder import Blocks, Cut, FitBuilder
from shardwright.core.ir import Op, Region, Scalar, Value
from shardwright.core.sharding import Axis

Starts = dict[int, Value]  # an index for some of a tensor's dimensions


class StageBuilder(FitBuilder):
    """An *index* is a 32-bit integer of rank 0."""

    # Inside the manual region of a pipeline.

    @abstractmethod
    def stage(self, axis: Axis) -> Value:
        """The index of this device along `axis`."""

    @abstractmethod
    def pass_on(self, x: Value, axis: Axis, step: int, wraps: bool) -> Value:
        """The `x` of the stage that lies `step` before this one. Without `wraps`, one at the end gets zeros."""

    # Indices and masks.

    @abstractmethod
    def entry(self, table: np.ndarray, index: Value) -> Value:
        """Of a table of integers."""

    @abstractmethod
    def is_below(self, index: Value, bound: int) -> Value: ...

    @abstractmethod
    def select(self, mask: Value, x: Value, otherwise: Value | Scalar) -> Value: ...

    # Parts of a tensor, which have the size 1 along the dimensions of their starts.

    @abstractmethod
    def read_part(self, x: Value, starts: Starts, is_layer: bool = False) -> Value:
        """`is_layer` says that `x` is a stack from around the scan, and that the counter chooses the part."""

    @abstractmethod
    def write_part(self, x: Value, part: Value, starts: Starts, has_terms: bool) -> Value:
        """With `has_terms`, partial sums may pass through it."""

    @abstractmethod
    def widen_terms(self, x: Value, dtype: str) -> Value:
        """A conversion that keeps every number, so that partial sums may pass through it."""

    @abstractmethod
    def number_dim(self, cut: Cut, blocks: Blocks) -> int:
        """The dimension in which a dealt tensor has the number of the block."""

    # Stacks.

    @abstractmethod
    def slices(self, x: Value, dim: int, indices: range) -> Value:
        """Those past the end are zeros."""

    @abstractmethod
    def concatenate(self, parts: Sequence[Value], dim: int) -> Value: ...

    @abstractmethod
    def is_sum(self, op: Op) -> bool:
        """Whether it adds its two operands."""

    @abstractmethod
    def is_plain_slice(self, op: Op) -> bool:
        """Of a read or a write of a slice: whether the index for the first dimension is all that it goes by."""

    @abstractmethod
    def after_staging(self, region: Region) -> Region:
        """Without what is no longer needed."""
