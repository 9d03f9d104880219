"""What the partitioner and the scheduler ask of a dialect, to write the program that every device runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from shardwright.core.ir import Builder, Op, Scalar, Type, Value
from shardwright.core.ir.collectives import Transfer
from shardwright.core.rules.indices import Loop, Padding, Window
from shardwright.core.sharding import Axes, Sharding, tile_size
from shardwright.core.target import Machine


@lru_cache(maxsize=1 << 14)
def padded_tile_type(type: Type, sharding: Sharding) -> Type:
    """The type of the largest tile. Where tiles are padded, all have it."""
    return Type(tuple(map(tile_size, type.shape, sharding.dims)), type.dtype, type.form)


class WindowRead(NamedTuple):
    """One dimension of an operand that is read through a window. `axes` has the axes on each loop of the op."""

    tile: Value
    dim: int
    size: int  # of that dimension in the whole operand
    window: Window
    axes: Mapping[Loop, Axes]
    fill: Value | Scalar | None


class TileBuilder(Builder, ABC):
    """A builder whose values are tiles. A method that only some targets need says which.

    In a manual region `mesh` lacks the manual axes, and `may_diverge` says that not all devices may come this way.
    """

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self.mesh = machine.mesh
        self.target = machine.target
        self.may_diverge = False

    def for_pricing(self) -> Self:
        """An empty builder for a program that is only priced, as on the busiest device."""
        return self.nested()

    def tile_type(self, type: Type, sharding: Sharding) -> Type:
        return padded_tile_type(type, sharding)

    @abstractmethod
    def reshard(self, tile: Value, type: Type, source: Sharding, destination: Sharding, owned: bool = False) -> Value:
        """From a tile of a tensor of `type` under `source` to its tile under `destination`.

        `owned` says of a partial sum that each element has all its bits in one term.
        """

    @abstractmethod
    def fetch_window(self, read: WindowRead) -> tuple[Value, Padding]:
        """The elements that this device's share of the loops reads, and the padding that is left to the op."""

    def inherit_attributes(self, op: Op, first: int) -> None:
        """Give the ops from number `first` on, which stand for `op`, whatever they should keep of its attributes."""

    def full(self, value: Value | Scalar, type: Type) -> Value:
        """A tensor that repeats one number. Needed where values can be `known`."""
        raise NotImplementedError

    def mask_padding(self, x: Value, dim: int, axes: Axes, size: int, fill: Value | Scalar) -> Value:
        """Put `fill` where a dimension of global `size` has ended. Needed where the target pads tiles."""
        raise NotImplementedError

    def axes_waited_on(self, transfer: Transfer) -> Axes:
        """The axes along which all devices must come to a collective for it to end."""
        return transfer.axes

    def runs_on_host(self, op: Op, local_ops: Sequence[Op]) -> bool:
        """Whether the local program of an op that only copies can run on tiles in the host's memory."""
        return False

    def wait_for(self, tile: Value, others: Sequence[Value]) -> Value:
        """`tile`, but not before `others` exist. Needed where the target may reorder ops."""
        raise NotImplementedError

    def advance(self, counter: Value, step: Value) -> Value:
        """A scan's counter in the next trip. Needed where the target may reorder ops."""
        raise NotImplementedError

    def emit_as_one(self, collectives: Sequence[Op]) -> None:
        """Append one collective that gives the results of several, which differ only in shape and dimension."""
        self.ops.extend(collectives)
