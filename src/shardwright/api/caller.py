"""How the user sees a program's boundary."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardwright.core.ir import Source
from shardwright.jax_runtime.convention import Convention
from shardwright.report.names import BoundaryNames


class Caller(NamedTuple):
    """
    Attributes:
        arguments, results: the names of the leaves.
        constants: arrays that the function closed over. They are passed ahead of its arguments, and named among them.
        in_tree, out_tree: put a list of leaves into the user's structure.
        home: the line of the function itself.
    """

    arguments: Sequence[str]
    results: Sequence[str]
    constants: Sequence[object] = ()
    in_tree: Callable[[list[Any]], Any] = tuple
    out_tree: Callable[[list[Any]], Any] = tuple
    home: Source = Source()
    convention: Convention = Convention()

    @property
    def names(self) -> BoundaryNames:
        return BoundaryNames(self.arguments, self.results, self.home)
