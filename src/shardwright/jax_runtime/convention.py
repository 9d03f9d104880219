"""How JAX calls a per-device program, apart from the types and shardings of its arguments and results."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shardwright.core.ir.program import DEVICE
from shardwright.jax_runtime.callbacks import Callback


class Holding(NamedTuple):
    """How a `jax.Array` holds one argument or result. `unreduced` and `reduced` exist only on explicit axes."""

    memory: str = DEVICE
    unreduced: bool = False  # whether its partial sums are those of JAX, and not of an `UnevenArray`
    reduced: frozenset[str] = frozenset()  # the axes that its `PartitionSpec` marks so


class Convention(NamedTuple):
    """`ins` and `outs` have the arguments and results, by position, that are not held in the default way."""

    ins: Mapping[int, Holding] = {}
    outs: Mapping[int, Holding] = {}
    weak: Collection[int] = ()  # the results that are weakly typed
    callbacks: Sequence[Callback] = ()
    has_effects: bool = False
    keep_unused: bool = False
    compiler_options: Mapping[str, object] = {}

    @property
    def from_host(self) -> list[int]:
        """The arguments that come in the host's memory."""
        return [i for i, holding in self.ins.items() if holding.memory != DEVICE]


def non_default_holdings(holdings: Sequence[Holding], first: int = 0) -> dict[int, Holding]:
    """The holdings that are not the default, by their positions counted from `first`."""
    return {i: holding for i, holding in enumerate(holdings, first) if holding != Holding()}
