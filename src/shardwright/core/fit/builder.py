"""What the rewrites that save memory ask of a dialect."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Builder, Op, Region, Scalar, Type, Value


class Cut(NamedTuple):
    """Where a tensor has the rows that are dealt into blocks: dimension `dim` has the size `outer * rows * inner`."""

    dim: int
    outer: int = 1
    inner: int = 1

    def with_rows(self, type: Type, rows: int) -> Type:
        return type.with_dim(self.dim, self.outer * rows * self.inner)


@dataclass(frozen=True)
class Blocks:
    """`rows` are dealt in turn into `count` blocks, so that each block stays spread over the devices.

    If that does not come out even, the last few rows are the *rest*, and are done after the loop.
    """

    rows: int
    count: int

    @property
    def each(self) -> int:
        return self.rows // self.count

    @property
    def rest(self) -> int:
        return self.rows % self.count


class FitBuilder(Builder, ABC):
    """A *dealt* tensor has a dimension of its own for the number of the block, and lacks the rest."""

    @abstractmethod
    def full(self, value: Value | Scalar, type: Type) -> Value: ...

    @abstractmethod
    def convert(self, x: Value, dtype: str) -> Value: ...

    @abstractmethod
    def reshape(self, x: Value, shape: Iterable[int]) -> Value: ...

    @abstractmethod
    def combine(self, x: Value, y: Value, reduction: str) -> Value: ...

    # Blocks.

    @abstractmethod
    def can_resize(self, op: Op, cuts: Mapping[Value, Cut]) -> bool:
        """Whether `emit_resized` knows all of the op's attributes that change with the dimensions that are cut."""

    @abstractmethod
    def emit_resized(self, op: Op, operands: Sequence[Value], results: Sequence[Value]) -> None:
        """Append `op` for tensors that are shorter along one of its loops."""

    @abstractmethod
    def passes_terms(self, op: Op) -> Sequence[int]:
        """The operands in which the op is linear, apart from rounding."""

    @abstractmethod
    def dealt_type(self, type: Type, cut: Cut, blocks: Blocks) -> Type: ...

    @abstractmethod
    def deal(self, x: Value, cut: Cut, blocks: Blocks) -> Value: ...

    @abstractmethod
    def take_block(self, dealt: Value, type: Type, cut: Cut, blocks: Blocks, number: Value) -> Value:
        """`type` is that of the block."""

    @abstractmethod
    def take_rest(self, x: Value, cut: Cut, blocks: Blocks) -> Value: ...

    @abstractmethod
    def put_block(self, dealt: Value, block: Value, cut: Cut, blocks: Blocks, number: Value) -> Value: ...

    @abstractmethod
    def undeal(self, dealt: Value, rest: Value | None, type: Type, cut: Cut, blocks: Blocks) -> Value: ...

    # Halves of a per-device program. The rows of their cuts are just two, so a half has one.

    @abstractmethod
    def take_half(self, x: Value, cut: Cut, half: int) -> Value: ...

    @abstractmethod
    def join_halves(self, first: Value, second: Value, cut: Cut) -> Value: ...

    @abstractmethod
    def leaves_alone(self, op: Op, dim: int) -> bool:
        """Whether the op only picks and places elements of its first operand, and keeps their positions along `dim`."""

    @abstractmethod
    def is_marked(self, op: Op) -> bool:
        """Whether the user has told the back end something about this very op."""

    # Stacks, which have a slice for each trip of a scan.

    @abstractmethod
    def read_slice(self, stack: Value, index: Value) -> Value: ...

    @abstractmethod
    def write_slice(self, stack: Value, x: Value, index: Value) -> Value: ...

    @abstractmethod
    def evaluate(self, op: Op, operands: Mapping[Value, np.ndarray]) -> np.ndarray | None:
        """What an op on scalar integers gives in each trip, given that of its `operands`; None for any other op."""

    # Around the rewrites.

    @abstractmethod
    def before_fitting(self, region: Region) -> Region:
        """The program in a form that can be cut further."""

    @abstractmethod
    def after_fitting(self, region: Region) -> Region:
        """The program as the dialect's own rewrites would have left it."""
