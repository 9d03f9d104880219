"""The moves of a format that has no permute and no sub-axes, as MLIR's Shard dialect.

Each takes the last axes from one dimension, or appends axes to one, so every layout on the way is a sharding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile

from shardwright.core.reshard.moves import FREE, PARTIAL, Digit, Layout, Move, Moves


class PlainMoves(Moves):
    def __call__(self, layout: Layout) -> Iterator[Move]:
        held, wanted = self._dims(layout), self._dims(self.goal)
        settled = [len(list(takewhile(lambda i: layout[i] == self.goal[i], atoms))) for atoms in held]

        def appended(atoms: Sequence[int], dim: int) -> Layout | None:
            pre, changes = layout[held[dim][-1]].end if held[dim] else 1, {}
            for i in atoms:
                changes[i], pre = Digit(dim, pre, self.sizes[i]), pre * self.sizes[i]
            return self._with(layout, changes) if atoms and self.shape[dim] % pre == 0 else None

        def next_of(dim: int, state: Digit) -> list[int]:
            ready = settled[dim] == len(held[dim])
            return list(takewhile(lambda i: ready and layout[i] == state, wanted[dim][settled[dim] :]))

        dims = range(len(self.shape))
        for dim in dims:
            if sliced := appended(next_of(dim, FREE), dim):
                yield "slice", sliced
                return
        partial = [i for i, digit in enumerate(layout) if digit == PARTIAL != self.goal[i]]
        moves = [("reduce_scatter", appended(next_of(dim, PARTIAL), dim)) for dim in dims]
        moves.append(("all_reduce", self._with(layout, dict.fromkeys(partial, FREE)) if partial else None))
        for i, digit in enumerate(layout):
            if digit.dim < 0 <= self.goal[i].dim:
                moves += [("slice" if digit == FREE else "reduce_scatter", appended([i], dim)) for dim in dims]
        for dim, atoms in enumerate(held):
            for last in (atoms[start:] for start in range(settled[dim], len(atoms))):
                moves.append(("all_gather", self._with(layout, dict.fromkeys(last, FREE))))
                moves += [("all_to_all", appended(last, other)) for other in dims if other != dim]
        yield from ((kind, after) for kind, after in moves if after)

    def _dims(self, layout: Layout) -> list[list[int]]:
        dims: list[list[int]] = [[] for _ in self.shape]
        for digit, i in sorted((digit, i) for i, digit in enumerate(layout) if digit.dim >= 0):
            dims[digit.dim].append(i)
        return dims
