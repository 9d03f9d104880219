"""The body of a kernel in C, as it is written: statements, names and blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwright.xegpu.levels import common_step
from shardwright.xegpu.opencl.scalars import c_type
from shardwright.xegpu.opencl.terms import Term

_INDENT = "  "


class _Step(NamedTuple):
    """A statement that waits to be written."""

    turn: int
    text: str


class CodeWriter:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.lane = Term("lane", varies=True, low=0, high=lanes - 1)
        self._declarations: list[str] = []
        self._lines: list[str] = []
        self._steps: list[_Step] = []
        self._depth = 1
        self._divergent_blocks = 0
        self._name_count = 0
        # The names of arrays, by their definitions: those of constants, and the others that are in scope.
        self._constant_arrays: dict[str, str] = {}
        self._local_arrays: dict[str, str] = {}

    @property
    def lanes_may_diverge(self) -> bool:
        """Whether only some lanes may get here."""
        return self._divergent_blocks > 0

    def fresh_name(self) -> str:
        self._name_count += 1
        return f"v{self._name_count}"

    def declare(self, text: str) -> None:
        """Add a line to the start of the kernel, where OpenCL wants local and constant arrays."""
        self._declarations.append(_INDENT + text)

    def line(self, text: str) -> None:
        self._flush_steps()
        if text:
            self._lines.append(_INDENT * self._depth + text)

    def finish(self, prologue: Sequence[str]) -> list[str]:
        """All lines: the declarations, the `prologue` and the statements."""
        self._flush_steps()
        return [*self._declarations, *(_INDENT + text for text in prologue), *self._lines]

    def let(self, dtype: str, text: str, varies: bool = True) -> Term:
        """A new variable that holds an expression."""
        name = self.fresh_name()
        self.line(f"{c_type(dtype)} {name} = {text};")
        return Term(name, varies)

    def let_term(self, dtype: str, term: Term) -> Term:
        """As `let`, but what is known of the term is kept. A constant needs no variable."""
        if term.constant is not None:
            return term
        return replace(term, text=self.let(dtype, term.text).text)

    def let_in_turn(self, turn: int, dtype: str, text: str) -> Term:
        """As `let`. Such steps that follow each other are put in the order of their turns, to keep few values alive."""
        name = self.fresh_name()
        self._steps.append(_Step(turn, f"{c_type(dtype)} {name} = {text};"))
        return Term(name, varies=True)

    def _flush_steps(self) -> None:
        self._steps.sort(key=lambda step: step.turn)
        self._lines += [_INDENT * self._depth + step.text for step in self._steps]
        self._steps.clear()

    def all_of(self, tests: Sequence[str]) -> Term:
        return self.let("i32", " & ".join(f"({test})" for test in tests))

    @contextmanager
    def block(self, head: str, divergent: bool) -> Iterator[None]:
        """Braces after `head`. If it is `divergent`, only some lanes may enter."""
        self.line(f"{head} {{")
        outer_arrays = dict(self._local_arrays)
        self._depth += 1
        self._divergent_blocks += divergent
        yield
        self._flush_steps()
        self._divergent_blocks -= divergent
        self._depth -= 1
        self._local_arrays = outer_arrays
        self.line("}")

    def by_lane(self, numbers: np.ndarray, lane: Term) -> Term:
        """`numbers[lane]`: computed if they are evenly spaced, and else looked up."""
        step = common_step(numbers)
        if step is not None:
            return lane * step + numbers[0]
        return self.look_up("index", [Term.of(number) for number in numbers], lane)

    def look_up(self, dtype: str, terms: Sequence[Term], index: Term) -> Term:
        """`terms[index]`. An index that may be out of bounds is clamped."""
        if index.constant is not None and 0 <= index.constant < len(terms):
            return terms[index.constant]
        array = self._array(dtype, terms)
        position = f"clamp((long){index}, 0L, {len(terms) - 1}L)" if index.bounds_tests(len(terms)) else index
        element = Term(
            f"{array}[{position}]",
            varies=index.varies or any(term.varies for term in terms),
            low=min(term.low for term in terms),
            high=max(term.high for term in terms),
        )
        return self.let_term(dtype, element)

    def _array(self, dtype: str, terms: Sequence[Term]) -> str:
        """The name of an array that holds the terms."""
        entries = f"{{{', '.join(map(str, terms))}}}"
        if all(term.constant is not None for term in terms):
            if entries not in self._constant_arrays:
                self._constant_arrays[entries] = self.fresh_name()
                self.declare(f"__constant long {self._constant_arrays[entries]}[] = {entries};")
            return self._constant_arrays[entries]
        key = dtype + entries
        if key not in self._local_arrays:
            self._local_arrays[key] = self.fresh_name()
            self.line(f"{c_type(dtype)} {self._local_arrays[key]}[] = {entries};")
        return self._local_arrays[key]
