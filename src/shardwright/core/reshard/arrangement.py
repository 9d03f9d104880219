"""The states that a reshard passes through.

Mesh axes are cut into prime *atoms*. An index along a dimension is read as a mixed-radix number, and an *arrangement*
says which digit of which dimension each atom selects. A sharding uses the leading digits. On the way an arrangement
may use any, which lets one collective do what would take several between shardings.

>>> sharding = Sharding.parse("_, x", "x=6")
>>> arrangement_of(sharding, atoms_of(sharding, sharding))
(Digit(dim=1, pre=1, size=3), Digit(dim=1, pre=3, size=2))
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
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
        """Whether it lies wholly above or below each of `others` that is in its dimension."""
        end = self.pre * self.size
        for dim, pre, size in others:
            if dim == self.dim and pre % end and self.pre % (pre * size):
                return False
        return True


# In place of a digit: the atom replicates the value, or the value is partial over it.
REPLICATED = Digit(-1, 1, 1)
PARTIAL = Digit(-2, 1, 1)

Arrangement = tuple[Digit, ...]  # a digit for each atom


def primes(number: int) -> list[int]:
    """The prime factors, smallest first."""
    factors = []
    trial = 2
    while number > 1:
        while number % trial:
            trial += 1
        factors.append(trial)
        number //= trial
    return factors


@lru_cache(maxsize=1 << 12)
def atoms_of(source: Sharding, destination: Sharding) -> Axes | None:
    """Prime parts of the mesh's axes from which both shardings can be put together, if there are any."""
    parts = cut_axes(source.mesh.axes, source.axes + destination.axes)
    if parts is None:
        return None
    atoms = []
    for part in parts:
        pre = 1
        for prime in reversed(primes(part.size)):  # The twos come last, as they are what may stay inside a host.
            atoms.append(part.part(pre, prime))
            pre *= prime
    return tuple(atoms)


def arrangement_of(sharding: Sharding, atoms: Axes) -> Arrangement:
    digits: dict[Axis, Digit] = dict.fromkeys(cut_axes(sharding.partial, atoms) or (), PARTIAL)
    for dim, axes in enumerate(sharding.dims):
        pre = 1
        for atom in cut_axes(axes, atoms) or ():
            digits[atom] = Digit(dim, pre, atom.size)
            pre *= atom.size
    return tuple(digits.get(atom, REPLICATED) for atom in atoms)


def split_digits(arrangement: Arrangement) -> list[Digit]:
    """The digits that some atom selects."""
    return [digit for digit in arrangement if digit.dim >= 0]


def with_digits(arrangement: Arrangement, changes: dict[int, Digit]) -> Arrangement:
    return tuple([changes.get(atom, digit) for atom, digit in enumerate(arrangement)])
