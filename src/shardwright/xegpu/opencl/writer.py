"""The text of a kernel as it is written: statements, names, and accesses to memory.

Every access is tested against its buffer's bounds, unless the ranges of its indices show that it cannot fail.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op
from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import need
from shardwright.xegpu.descriptors import width
from shardwright.xegpu.opencl.scalars import Term, ctype


class Buffer(NamedTuple):
    """`offset` counts bytes from the start of `name`, and so does `base`, where the memref's own offset is 0."""

    name: str
    space: str
    bytes: int
    shape: Sequence[Term | int] = ()
    strides: Sequence[Term | int] = ()
    offset: Term = Term.of(0)
    base: Term = Term.of(0)


@dataclass(frozen=True)
class Place:
    """An element. It is skipped unless all of `wanted` hold, and it is a fault unless all of `inside` do too."""

    buffer: Buffer
    index: Term
    wanted: Sequence[str] = ()
    inside: Sequence[str] = ()


class Source:
    """Buffers that are not among the `written` never change, so any lane may read them at any time."""

    def __init__(self, lanes: int, written: Collection[str]) -> None:
        self.lines, self.heading, self.indent, self.names = list[str](), list[str](), "  ", 0
        self.lanes, self.lane, self.written = lanes, Term("lane", True, 0, lanes - 1), written
        self.writes: set[str] = set()
        self.tables: dict[str, str] = {}  # the names of arrays of constants, by their entries
        self.arrays: dict[str, str] = {}  # the same for the others that can be seen from here
        self.faults: list[Op] = []
        self.parted, self.unsettled = 0, False  # how deep lanes have parted; whether they must meet before they go on
        self.steps: list[tuple[int, str]] = []

    def line(self, text: str) -> None:
        steps, self.steps = sorted(self.steps, key=lambda step: step[0]), []
        self.lines += [self.indent + line for line in [*(step for _, step in steps), text] if line]

    def name(self) -> str:
        self.names += 1
        return f"v{self.names}"

    def let(self, dtype: str, value: str | Term, varies: bool = True) -> Term:
        if isinstance(value, Term) and value.low == value.high:
            return value
        self.line(f"{ctype(dtype)} {(name := self.name())} = {value};")
        return replace(value, text=name) if isinstance(value, Term) else Term(name, varies)

    def step(self, turn: int, dtype: str, value: str) -> Term:
        """As `let`. Steps that follow each other are put in the order of their turns, which keeps few values alive."""
        self.steps.append((turn, f"{ctype(dtype)} {(name := self.name())} = {value};"))
        return Term(name, True)

    @contextmanager
    def block(self, head: str, parts: bool) -> Iterator[None]:
        self.line(f"{head} {{")
        self.indent, self.parted = self.indent + "  ", self.parted + parts
        outer = dict(self.arrays)
        yield
        self.arrays = outer
        self.line("")
        self.indent, self.parted = self.indent[:-2], self.parted - parts
        self.line("}")

    def settle(self) -> None:
        """Lanes go in step, so each must see what the others wrote."""
        if self.unsettled and not self.parted:
            self.line("sub_group_barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
            self.unsettled = False

    def by_lane(self, column: np.ndarray, lane: Term) -> Term:
        steps = set(np.diff(column).tolist()) or {0}
        if len(steps) == 1:
            return lane * steps.pop() + column[0]
        return self.pick("index", list(map(Term.of, column)), lane)

    def pick(self, dtype: str, terms: Sequence[Term], index: Term) -> Term:
        if index.low == index.high and 0 <= index.low < len(terms):
            return terms[int(index.low)]
        fresh, entries = self.name(), f"[] = {{{', '.join(map(str, terms))}}};"
        if all(t.low == t.high for t in terms):
            if (name := self.tables.setdefault(entries, fresh)) is fresh:
                self.heading.append(f"  __constant long {name}{entries}")
        elif (name := self.arrays.setdefault(dtype + entries, fresh)) is fresh:
            self.line(f"{ctype(dtype)} {name}{entries}")
        ends, varies = (min(t.low for t in terms), max(t.high for t in terms)), any(t.varies for t in (index, *terms))
        at = f"clamp((long){index}, 0L, {len(terms) - 1}L)" if index.inside(len(terms)) else index
        return self.let(dtype, Term(f"{name}[{at}]", varies, *ends))

    def located(self, op: Op, place: Place, dtype: str) -> tuple[str, Term, Term | None]:
        """A pointer, an index, and whether to access it, if that is in doubt. Branches would slow the compiler."""
        buffer, size = place.buffer, numpy_type(dtype).itemsize
        stored = {"f16": "half", "bf16": "ushort"}.get(dtype) or ctype(dtype)
        index, allowed = place.index + buffer.offset // size, list(place.wanted)
        if tests := [*place.inside, *index.inside(buffer.bytes // size)]:
            self.faults += [op] * (op not in self.faults)
            allowed.append(str(inside := self.all_of(tests)))
            self.line(f"failed = {self.all_of([*place.wanted, f'!{inside}'])} ? {self.faults.index(op) + 1} : failed;")
        self.unsettled |= buffer.name in self.written
        return f"(({buffer.space} {stored} *){buffer.name})", index, self.all_of(allowed) if allowed else None

    def may_fail(self, place: Place, dtype: str) -> bool:
        size = numpy_type(dtype).itemsize
        return bool(
            place.wanted
            or place.inside
            or (place.index + place.buffer.offset // size).inside(place.buffer.bytes // size)
        )

    def all_of(self, tests: Sequence[str]) -> Term:
        return self.let("i32", " & ".join(f"({test})" for test in tests))

    def load(self, op: Op, place: Place, dtype: str) -> str:
        form = {"f16": "load_f16({0}, {1})", "bf16": "from_bf16({0}[{1}])"}.get(dtype, "{0}[{1}]")
        pointer, index, allowed = self.located(op, place, dtype)
        if not allowed:
            return form.format(pointer, index)
        return f"({allowed} ? {self.let(dtype, form.format(pointer, f'{allowed} * {index}'))} : 0)"

    def store(self, op: Op, place: Place, dtype: str, x: Term) -> None:
        form = {"f16": "store_f16({0}, {1}, {2})", "bf16": "{0}[{1}] = to_bf16({2})"}.get(dtype, "{0}[{1}] = {2}")
        pointer, index, allowed = self.located(op, place, dtype)
        self.writes.add(place.buffer.name)
        self.line(f"{f'if ({allowed}) ' if allowed else ''}{form.format(pointer, index, x)};")

    def update(self, op: Op, place: Place, dtype: str, combined: Callable[[Term], str]) -> Term:
        """An atomic one, by compare and exchange. Gives what was there before."""
        need(width(dtype) in (32, 64), f"OpenCL has no atomics for {dtype}. Use 32 or 64 bits.")
        type, word, space, name = ctype(dtype), "int" if width(dtype) == 32 else "long", place.buffer.space, self.name()
        self.writes.add(place.buffer.name)
        self.line(f"{type} {name} = 0;")
        pointer, index, allowed = self.located(op, place, dtype)
        self.line(f"volatile {space} {word} *{name}_at = ({space} {word} *)({pointer} + {index});")
        with self.block(f"while ({allowed or 1})", True):
            self.line(f"{word} old = *{name}_at;")
            self.line(f"{name} = as_{type}(old);")
            self.line(f"if (atom_cmpxchg({name}_at, old, as_{word}({combined(Term(name, True))})) == old) break;")
        return Term(name, True)
