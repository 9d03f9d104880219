"""The collectives that are worth trying on the way to a goal: a handful from each arrangement, on a mesh of any size.

Atoms are named by their positions in an arrangement.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardwright.core.reshard.arrangement import (
    PARTIAL,
    REPLICATED,
    Arrangement,
    Digit,
    primes,
    split_digits,
    with_digits,
)
from shardwright.core.sharding import Axes

Changes = dict[int, Digit]  # the new digit of each atom that takes part in a move
_Stage = tuple[str, Callable[[Arrangement], Changes]]  # a kind of move, and what it changes, if anything


class Move(NamedTuple):
    kind: str  # that of a collective, or "slice", which is local
    after: Arrangement


class Moves:
    """`slow` are the atoms whose links are not the fastest."""

    def __init__(self, atoms: Axes, shape: tuple[int, ...], goal: Arrangement, slow: set[int]) -> None:
        self.sizes = [atom.size for atom in atoms]
        self.shape = shape
        self.goal = goal
        self.goal_digits = split_digits(goal)
        self.slow = slow

    def starting_at(self, now: Arrangement) -> Iterator[Move]:
        replicated = self._astray(now, REPLICATED)
        if sliced := self._settle(now, replicated):  # It costs nothing and makes all else smaller, so it comes first.
            yield Move("slice", with_digits(now, sliced))
            return
        partial = self._astray(now, PARTIAL)
        misplaced = self._misplaced(now)
        tries = [*self._slices(now, replicated), *self._reductions(now, partial), *self._exchanges(now, misplaced)]
        if self.slow:
            tries += self._sparing_slow_links(now, partial, misplaced)
        yield from dict.fromkeys([Move(kind, with_digits(now, changes)) for kind, changes in tries if changes])
        if misplaced:
            permuted = self._permuted(now)
            if permuted != now:
                yield Move("permute", permuted)

    def constructive_route(self, now: Arrangement) -> Iterator[Move]:
        """A route to the goal that needs no search: make the tile small, put the atoms in place, and then gather."""
        for kind, changes_from in self._constructive_stages():
            if changes := changes_from(now):
                now = with_digits(now, changes)
                yield Move(kind, now)

    def _constructive_stages(self) -> list[_Stage]:
        def settling(state: Digit) -> Callable[[Arrangement], Changes]:
            return lambda now: self._park(now, self._astray(now, state), self._settle(now, self._astray(now, state)))

        def exchanging(now: Arrangement) -> Changes:
            return self._settle(now, self._misplaced(now))

        def exchanging_for_a_permute(now: Arrangement) -> Changes:
            surplus = [atom for atom in self._misplaced(now) if now[atom] not in self.goal_digits]
            return self._park(now, surplus, exchanging(now), anywhere=False)

        def permuting(now: Arrangement) -> Changes:
            if all(self.goal[atom] == REPLICATED for atom in self._misplaced(now)):
                return {}
            return {atom: digit for atom, digit in enumerate(self._permuted(now)) if digit != now[atom]}

        return [
            ("slice", settling(REPLICATED)),
            ("reduce_scatter", settling(PARTIAL)),
            ("all_to_all", exchanging_for_a_permute),
            ("permute", permuting),
            ("all_to_all", exchanging),
            *self._last_resort(),
        ]

    def _last_resort(self) -> list[_Stage]:
        """These stages reach the goal from anywhere."""
        return [
            ("all_reduce", lambda now: dict.fromkeys(self._astray(now, PARTIAL), REPLICATED)),
            ("all_gather", lambda now: dict.fromkeys(self._misplaced(now), REPLICATED)),
            ("slice", lambda now: self._settle(now, self._astray(now, REPLICATED))),
        ]

    def _astray(self, now: Arrangement, state: Digit) -> list[int]:
        return [atom for atom, digit in enumerate(now) if digit == state and self.goal[atom] != state]

    def _misplaced(self, now: Arrangement) -> list[int]:
        return [atom for atom, digit in enumerate(now) if digit.dim >= 0 and digit != self.goal[atom]]

    def _slices(self, now: Arrangement, replicated: list[int]) -> list[tuple[str, Changes]]:
        """Split along idle atoms for the time being, so that the collectives that follow move less."""
        idle = [atom for atom, digit in enumerate(now) if digit == REPLICATED]
        return [
            ("slice", self._park(now, replicated, {})),
            ("slice", self._park(now, idle, {}, anywhere=False)),
            ("slice", self._park(now, idle, {})),
        ]

    def _reductions(self, now: Arrangement, partial: list[int]) -> list[tuple[str, Changes]]:
        if not partial:
            return []
        scattered = self._settle(now, partial)
        return [
            ("reduce_scatter", scattered),
            ("reduce_scatter", self._park(now, partial, scattered)),
            ("all_reduce", dict.fromkeys(partial, REPLICATED)),
        ]

    def _exchanges(self, now: Arrangement, misplaced: list[int]) -> list[tuple[str, Changes]]:
        if not misplaced:
            return []
        settled = self._settle(now, misplaced)
        surplus = [atom for atom in misplaced if now[atom] not in self.goal_digits]
        in_the_way = [atom for atom in misplaced if not now[atom].fits(self.goal_digits)]
        return [
            ("all_to_all", settled),
            ("all_to_all", self._park(now, surplus, settled, anywhere=False)),
            ("all_to_all", self._park(now, in_the_way, settled, aside=True)),
            ("all_gather", {atom: REPLICATED for atom in misplaced if self.goal[atom] == REPLICATED}),
            ("all_gather", dict.fromkeys(misplaced, REPLICATED)),
        ]

    def _sparing_slow_links(
        self, now: Arrangement, partial: list[int], misplaced: list[int]
    ) -> list[tuple[str, Changes]]:
        """Reduce over the fast links first, and gather over the slow ones first: the tile is smallest there."""
        fast = [atom for atom in partial if atom not in self.slow]
        gathered = [atom for atom in misplaced if atom in self.slow and self.goal[atom] == REPLICATED]
        return [
            ("reduce_scatter", self._park(now, fast, self._settle(now, fast))),
            ("all_gather", dict.fromkeys(gathered, REPLICATED)),
        ]

    def _settle(self, now: Arrangement, atoms: list[int]) -> Changes:
        """Put each of `atoms` on its own digit of the goal, if that is vacant."""
        taken = split_digits(now)
        return {atom: self.goal[atom] for atom in atoms if self.goal[atom].dim >= 0 and self.goal[atom].fits(taken)}

    def _park(
        self, now: Arrangement, atoms: list[int], changes: Changes, anywhere: bool = True, aside: bool = False
    ) -> Changes:
        """Add to `changes` a digit for the time being for each of `atoms`.

        The best is one that the goal gives to another atom, since a permute can then finish. With `anywhere`, the next
        free digit of any dimension will do too. With `aside`, it must lie below all those of the goal.
        """
        changes = dict(changes)
        taken = split_digits(now) + list(changes.values())
        for atom in atoms:
            if atom in changes:
                continue
            digits = [] if aside else [digit for digit in self.goal_digits if digit.size == self.sizes[atom]]
            if anywhere:
                digits += self._next_digits(atom, taken + self.goal_digits if aside else taken)
            for digit in digits:
                if self.shape[digit.dim] % digit.end == 0 and digit.fits(taken):
                    changes[atom] = digit
                    taken.append(digit)
                    break
        return changes

    def _next_digits(self, atom: int, taken: list[Digit]) -> list[Digit]:
        """In each dimension, the digit below all that are `taken`. The atom's own dimension comes first."""
        dims = sorted(range(len(self.shape)), key=lambda dim: dim != self.goal[atom].dim)
        return [Digit(dim, math.lcm(*[d.end for d in taken if d.dim == dim]), self.sizes[atom]) for dim in dims]

    def _permuted(self, now: Arrangement) -> Arrangement:
        """The arrangement with the same tiles that has the most atoms on their own digits of the goal."""
        digits = [digit for run in _runs(now) for digit in self._cut_like_the_goal(run)]
        result = [PARTIAL if digit == PARTIAL else REPLICATED for digit in now]
        for atom, digit in enumerate(self.goal):
            if digit in digits and result[atom] == REPLICATED:
                result[atom] = digit
                digits.remove(digit)
        for digit in digits:
            # Atoms that the goal places come first: an all-to-all moves them for less than a gather would cost.
            idle = [atom for atom, size in enumerate(self.sizes) if size == digit.size and result[atom] == REPLICATED]
            chosen = min(idle, key=lambda atom: (self.goal[atom] == REPLICATED, now[atom] != digit))
            result[chosen] = digit
        return tuple(result)

    def _cut_like_the_goal(self, run: Digit) -> list[Digit]:
        """Prime digits that make up `run`, with those of the goal among them where they lie inside it."""
        inside = [d for d in self.goal_digits if d.dim == run.dim and d.pre % run.pre == 0 and run.end % d.end == 0]
        digits = []
        pre = run.pre
        for wanted in [*sorted(inside), Digit(run.dim, run.end, 1)]:
            for size in primes(wanted.pre // pre) + primes(wanted.size):
                digits.append(Digit(run.dim, pre, size))
                pre *= size
        return digits


def _runs(arrangement: Arrangement) -> list[Digit]:
    """The selected digits, with neighbours joined into one of a larger radix."""
    runs: list[Digit] = []
    for digit in sorted(split_digits(arrangement)):
        if runs and runs[-1].dim == digit.dim and runs[-1].end == digit.pre:
            runs[-1] = runs[-1]._replace(size=runs[-1].size * digit.size)
        else:
            runs.append(digit)
    return runs
