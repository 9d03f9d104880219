"""The moves for a target that has no permute and no sub-axes, as MLIR's Shard dialect.

Each takes the last axes from one dimension, or appends axes to one, so every arrangement on the way is a sharding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile

from shardwright.core.reshard.arrangement import PARTIAL, REPLICATED, Arrangement, Digit, with_digits
from shardwright.core.reshard.moves import Move, Moves


class WholeAxisMoves(Moves):
    def starting_at(self, now: Arrangement) -> Iterator[Move]:
        dims = range(len(self.shape))
        for dim in dims:
            for sliced in self._appending("slice", now, self._next_of_goal(now, dim, REPLICATED), dim):
                yield sliced
                return
        for dim in dims:
            yield from self._appending("reduce_scatter", now, self._next_of_goal(now, dim, PARTIAL), dim)
        if partial := self._astray(now, PARTIAL):
            yield Move("all_reduce", with_digits(now, dict.fromkeys(partial, REPLICATED)))
        yield from self._detours(now)
        yield from self._removals(now)

    def constructive_route(self, now: Arrangement) -> Iterator[Move]:
        """Reduce, gather in each dimension what follows the axes that are right, and slice."""
        dims = range(len(self.shape))
        removals = [("all_reduce", self._astray(now, PARTIAL))]
        removals += [("all_gather", _atoms_on(now, dim)[self._settled(now, dim) :]) for dim in dims]
        for kind, atoms in removals:
            if atoms:
                now = with_digits(now, dict.fromkeys(atoms, REPLICATED))
                yield Move(kind, now)
        for dim in dims:
            for move in self._appending("slice", now, self._next_of_goal(now, dim, REPLICATED), dim):
                now = move.after
                yield move

    def _detours(self, now: Arrangement) -> Iterator[Move]:
        """Put an axis that the goal will need on any dimension for the time being."""
        for atom, digit in enumerate(now):
            if digit.dim < 0 <= self.goal[atom].dim:
                kind = "slice" if digit == REPLICATED else "reduce_scatter"
                for dim in range(len(self.shape)):
                    yield from self._appending(kind, now, [atom], dim)

    def _removals(self, now: Arrangement) -> Iterator[Move]:
        """Gather the last axes of a dimension that are not where the goal has them, or move them to another."""
        for dim in range(len(self.shape)):
            atoms = _atoms_on(now, dim)
            for start in range(self._settled(now, dim), len(atoms)):
                yield Move("all_gather", with_digits(now, dict.fromkeys(atoms[start:], REPLICATED)))
                for other in range(len(self.shape)):
                    if other != dim:
                        yield from self._appending("all_to_all", now, atoms[start:], other)

    def _settled(self, now: Arrangement, dim: int) -> int:
        """How many of a dimension's leading axes are those of the goal."""
        return len(list(takewhile(lambda atom: now[atom] == self.goal[atom], _atoms_on(now, dim))))

    def _next_of_goal(self, now: Arrangement, dim: int, state: Digit) -> list[int]:
        """The axes that the goal has next on a dimension that is right so far, as long as they are in `state`."""
        settled = self._settled(now, dim)
        if settled < len(_atoms_on(now, dim)):
            return []
        return list(takewhile(lambda atom: now[atom] == state, _atoms_on(self.goal, dim)[settled:]))

    def _appending(self, kind: str, now: Arrangement, atoms: Sequence[int], dim: int) -> list[Move]:
        """The move that appends `atoms` to a dimension, unless there are none or they do not divide it."""
        held = _atoms_on(now, dim)
        pre = now[held[-1]].end if held else 1
        changes = {}
        for atom in atoms:
            changes[atom] = Digit(dim, pre, self.sizes[atom])
            pre *= self.sizes[atom]
        return [Move(kind, with_digits(now, changes))] if atoms and self.shape[dim] % pre == 0 else []


def _atoms_on(arrangement: Arrangement, dim: int) -> list[int]:
    """Major first."""
    return sorted((atom for atom, digit in enumerate(arrangement) if digit.dim == dim), key=arrangement.__getitem__)
