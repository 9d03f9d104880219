"""The layouts that a reshard passes through, and the moves between them.

Mesh axes are cut into prime *atoms*. An index along a dimension is read as a mixed-radix number, and a layout says
which digit of which dimension each atom selects. A sharding uses the leading digits. On the way a layout may use any,
which lets one collective do what would take several between shardings.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardwright.core.sharding import Axes, Axis, Sharding, cut_axes


class Digit(NamedTuple):
    """The digit of radix `size` that follows major digits whose radices multiply to `pre`."""

    dim: int
    pre: int
    size: int

    @property
    def end(self) -> int:
        return self.pre * self.size

    def fits(self, others: Iterable[Digit]) -> bool:
        dim, pre, size = self
        return all(d != dim or not p % (pre * size) or not pre % (p * s) for d, p, s in others)


# For each atom, its digit, or that it replicates, or that the value is partial over it.
FREE, PARTIAL = Digit(-1, 1, 1), Digit(-2, 1, 1)
Layout = tuple[Digit, ...]
Move = tuple[str, Layout]


def primes(number: int, least: int = 2) -> list[int]:
    """If `number` is a power of `least`, that counts as a prime."""
    factors, trial = [], least
    while number > 1:
        while number % trial:
            trial += 1
        factors.append(trial)
        number //= trial
    return factors


def atoms_of(source: Sharding, target: Sharding, least: int = 2) -> Axes | None:
    """Prime parts of the mesh's axes from which both shardings can be put together, if there are any."""
    parts = cut_axes(source.mesh.axes, source.axes + target.axes)
    if parts is None:
        return None
    return tuple(
        p.part(math.prod(fs[:i]), f) for p in parts for fs in [primes(p.size, least)] for i, f in enumerate(fs)
    )


def layout_of(sharding: Sharding, atoms: Axes) -> Layout:
    digits: dict[Axis, Digit] = dict.fromkeys(cut_axes(sharding.partial, atoms) or (), PARTIAL)
    for dim, axes in enumerate(sharding.dims):
        pre = 1
        for atom in cut_axes(axes, atoms) or ():
            digits[atom] = Digit(dim, pre, atom.size)
            pre *= atom.size
    return tuple(digits.get(atom, FREE) for atom in atoms)


def placed(layout: Layout) -> list[Digit]:
    return [digit for digit in layout if digit.dim >= 0]


class Moves:
    """The moves that can lead towards `goal`: a handful from each layout, whatever the size of the mesh."""

    def __init__(self, atoms: Axes, shape: tuple[int, ...], goal: Layout, links: list[float]) -> None:
        self.slow = {i for i, link in enumerate(links) if link < max(links)}
        self.sizes, self.shape, self.goal, self.wanted = [atom.size for atom in atoms], shape, goal, placed(goal)

    def __call__(self, layout: Layout) -> Iterator[Move]:
        astray = [i for i, digit in enumerate(layout) if digit != self.goal[i]]
        free = [i for i in astray if layout[i] == FREE]
        partial = [i for i in astray if layout[i] == PARTIAL]
        misplaced = [i for i in astray if layout[i].dim >= 0]
        if sliced := self._settle(layout, free):
            yield "slice", self._with(layout, sliced)
            return
        surplus = [i for i in misplaced if layout[i] not in self.wanted]
        blocking = [i for i in misplaced if not layout[i].fits(self.wanted)]
        spare = [i for i, digit in enumerate(layout) if digit == FREE]
        settled, scattered = self._settle(layout, misplaced), self._settle(layout, partial)
        moves: list[tuple[str, dict[int, Digit]]] = [
            ("slice", self._park(layout, free, {})),
            ("slice", self._park(layout, spare, {}, anywhere=False)),
            ("slice", self._park(layout, spare, {})),
            ("reduce_scatter", scattered),
            ("reduce_scatter", self._park(layout, partial, scattered)),
            ("all_reduce", dict.fromkeys(partial, FREE)),
            ("all_to_all", settled),
            ("all_to_all", self._park(layout, surplus, settled, anywhere=False)),
            ("all_to_all", self._park(layout, blocking, settled, aside=True)),
            ("all_gather", {i: FREE for i in misplaced if self.goal[i] == FREE}),
            ("all_gather", dict.fromkeys(misplaced, FREE)),
        ]
        if self.slow:  # What crosses the slow links should be as small as it gets.
            fast = [i for i in partial if i not in self.slow]
            moves.append(("reduce_scatter", self._park(layout, fast, self._settle(layout, fast))))
            moves.append(("all_gather", {i: FREE for i in misplaced if i in self.slow and self.goal[i] == FREE}))
        yield from dict.fromkeys((kind, self._with(layout, changes)) for kind, changes in moves if changes)
        if misplaced and (permuted := self._permuted(layout)) != layout:
            yield "permute", permuted

    @staticmethod
    def _with(layout: Layout, changes: dict[int, Digit]) -> Layout:
        return tuple([changes.get(i, digit) for i, digit in enumerate(layout)])

    def _settle(self, layout: Layout, atoms: list[int]) -> dict[int, Digit]:
        """Put each of `atoms` on its own digit of the goal, if that is vacant."""
        taken = placed(layout)
        return {i: self.goal[i] for i in atoms if self.goal[i].dim >= 0 and self.goal[i].fits(taken)}

    def _park(
        self, layout: Layout, atoms: list[int], changes: dict[int, Digit], anywhere: bool = True, aside: bool = False
    ) -> dict[int, Digit]:
        """Put `atoms` on digits for the time being: best another atom's of the goal, or `aside` from all of those."""
        changes, taken = dict(changes), placed(layout) + list(changes.values())
        for i in atoms:
            if i in changes:
                continue
            size = self.sizes[i]
            choices = [digit for digit in self.wanted if digit.size == size and not aside]
            if anywhere:
                for dim in sorted(range(len(self.shape)), key=lambda dim: dim != self.goal[i].dim):
                    ends = [digit.end for digit in taken + self.wanted * aside if digit.dim == dim]
                    choices.append(Digit(dim, math.lcm(*ends), size))
            for digit in choices:
                if self.shape[digit.dim] % digit.end == 0 and digit.fits(taken):
                    changes[i] = digit
                    taken.append(digit)
                    break
        return changes

    def _permuted(self, layout: Layout) -> Layout:
        """The layout with the same tiles that has the most atoms on their own digits of the goal."""
        spans: list[Digit] = []
        for digit in sorted(placed(layout)):
            if spans and (spans[-1].dim, spans[-1].end) == digit[:2]:
                spans[-1] = spans[-1]._replace(size=spans[-1].size * digit.size)
            else:
                spans.append(digit)
        digits = []
        for span in spans:
            inside = [d for d in self.wanted if d.dim == span.dim and not d.pre % span.pre and not span.end % d.end]
            pre = span.pre
            for own in [*sorted(inside), Digit(span.dim, span.end, 1)]:
                for size in primes(own.pre // pre, min(self.sizes)) + primes(own.size, min(self.sizes)):
                    digits.append(Digit(span.dim, pre, size))
                    pre *= size
        result = [PARTIAL if digit == PARTIAL else FREE for digit in layout]
        for i, digit in enumerate(self.goal):
            if digit in digits and result[i] == FREE:
                result[i] = digit
                digits.remove(digit)
        for digit in digits:
            # Atoms that the goal places come first: an all-to-all moves them for less than a gather would cost.
            idle = [i for i, size in enumerate(self.sizes) if size == digit.size and result[i] == FREE]
            result[min(idle, key=lambda i: (self.goal[i] == FREE, layout[i] != digit))] = digit
        return tuple(result)
