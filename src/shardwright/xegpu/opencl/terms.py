"""C expressions, with what is known of them before the kernel runs.

The bounds of an index show which tests an access can do without.

>>> index = Term("lane", varies=True, low=0, high=15) * 4 + 3
>>> print(index, index.bounds_tests(64), index.bounds_tests(32))
((lane * 4L) + 3L) [] ['((lane * 4L) + 3L) < 32']
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import SupportsInt

import numpy as np

_MAX_BOUND = 1 << 62  # Beyond this a long may wrap, and then nothing is known of it.


@dataclass(frozen=True)
class Term:
    """A C expression. It lies between `low` and `high`, and is the same in all lanes unless it `varies`."""

    text: str
    varies: bool = False
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def of(value: Term | SupportsInt) -> Term:
        """A term as it is, or an index."""
        if isinstance(value, Term):
            return value
        number = int(value)
        return Term(f"{number}L", False, number, number)

    def __str__(self) -> str:
        return self.text

    @property
    def constant(self) -> int | None:
        """Its value, if that is a known integer."""
        return int(self.low) if self.low == self.high else None

    def _binary(self, operator: str, other: Term, extremes: Sequence[float]) -> Term:
        """`extremes` includes the least and the greatest value that the result can have."""
        text = f"({self} {operator} {other})"
        varies = self.varies or other.varies
        if not all(abs(extreme) < _MAX_BOUND for extreme in extremes):
            return Term(text, varies)
        low = min(extremes)
        high = max(extremes)
        return Term.of(low) if low == high else Term(text, varies, low, high)

    def __add__(self, value: Term | SupportsInt) -> Term:
        other = Term.of(value)
        if self.constant == 0:
            return other
        if other.constant == 0:
            return self
        return self._binary("+", other, (self.low + other.low, self.high + other.high))

    def __sub__(self, value: Term | SupportsInt) -> Term:
        other = Term.of(value)
        return self._binary("-", other, (self.low - other.high, self.high - other.low))

    def __mul__(self, value: Term | SupportsInt) -> Term:
        other = Term.of(value)
        if other.constant == 1:
            return self
        return self._binary("*", other, [x * y for x in (self.low, self.high) for y in (other.low, other.high)])

    def __floordiv__(self, divisor: int) -> Term:
        """Rounds down as Python does, and not towards zero as C does."""
        dividend = self if self.low >= 0 else self - self % divisor
        return dividend._binary("/", Term.of(divisor), (self.low // divisor, self.high // divisor))

    def __mod__(self, divisor: int) -> Term:
        """Is never negative, unlike C's."""
        if self.low >= 0:
            return self._binary("%", Term.of(divisor), (0, divisor - 1))
        signed = self._binary("%", Term.of(divisor), (1 - divisor, divisor - 1))
        return (signed + divisor) % divisor

    __radd__ = __add__
    __rmul__ = __mul__

    def bounds_tests(self, size: Term | int) -> list[str]:
        """The tests that it is an index into so many elements, without those that cannot fail."""
        tests = []
        if self.low < 0:
            tests.append(f"{self} >= 0")
        if self.high >= Term.of(size).low:
            tests.append(f"{self} < {size}")
        return tests


def term_array(terms: Iterable[Term], shape: Sequence[int] = (-1,)) -> np.ndarray:
    return np.array(list(terms), object).reshape(shape)


def scalar_array(term: Term) -> np.ndarray:
    return term_array([term], ())


def as_term(x: np.ndarray | Term | SupportsInt) -> Term:
    """The term of a scalar's array, or of a number."""
    return Term.of(x.item() if isinstance(x, np.ndarray) else x)
