"""A program in SSA form: ops over values, in regions.

Values and ops compare by identity. A value does not point back at its op, so a pass can replace an op and keep its
results. The regions of `while` and `case` may use values from around them; all other regions are closed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shardwright.core.ir.attributes import Attrs
from shardwright.core.ir.types import Scalar, Type

MAX_NESTING = 64  # of regions and calls
CONTROL_FLOW = frozenset({"stablehlo.while", "stablehlo.case"})
# Memory kinds. `sw.place` copies a value to the one in its attribute `memory`.
DEVICE = "device"
HOST = "pinned_host"
# Ops that do no arithmetic: each element of a result is a copy of one of an operand, or a constant.
_COPYING = """broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather imag optimization_barrier pad real
reshape reverse select slice transpose"""
COPYING = frozenset(["sw.copy", "sw.view", *(f"stablehlo.{name}" for name in _COPYING.split())])


class Source(NamedTuple):
    """A line of the user's code, and the name scope around it."""

    file: str = ""
    line: int = 0
    scope: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else self.scope or "an unknown line"


# Finding a line means walking a stack trace, and few ops are ever asked for theirs.
Location = Callable[[], Source]


class Origin:
    """A location that says more of an op than its line."""

    __slots__ = ()

    def within(self, inner: Location) -> Location:
        """The same for an op that is copied from a region, where it has the location `inner`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """`known` is set where every element is known to be that number."""

    type: Type
    known: Scalar | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attrs: Attrs = ()
    regions: tuple[Region, ...] = ()
    location: Location = Source

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def attr(self, name: str, default: Any = None) -> Any:
        for key, value in self.attrs:
            if key == name:
                return value
        return default

    def attrs_with(self, **changes: Any) -> Attrs:
        """The attributes, with some set and those given as None removed."""
        return tuple((k, v) for k, v in (dict(self.attrs) | changes).items() if v is not None)

    def with_operands(self, operands: Iterable[Value]) -> Op:
        return Op(self.name, tuple(operands), self.results, self.attrs, self.regions, self.location)

    def with_regions(self, regions: Iterable[Region]) -> Op:
        return Op(self.name, self.operands, self.results, self.attrs, tuple(regions), self.location)

    def signature(self) -> Hashable:
        """All that a rule may depend on. Repeated layers have equal signatures."""
        return self._signature({})

    def _signature(self, numbers: dict[Value, int]) -> Hashable:
        operands = tuple([(v.type, v.known) for v in self.operands])
        regions = tuple([region._signature(numbers) for region in self.regions]) if self.regions else ()
        return self.name, self.attrs, operands, tuple([v.type for v in self.results]), regions

    @property
    def has_effects(self) -> bool:
        if self.name in _EFFECTS or (self.name == "stablehlo.custom_call" and self.attr("has_side_effect")):
            return True
        return bool(self.regions) and any(op.has_effects for region in self.regions for op in region.ops)


_EFFECTS = frozenset(f"stablehlo.{name}" for name in ("infeed", "outfeed", "send", "recv"))


@dataclass(frozen=True, eq=False, slots=True)
class Region:
    args: tuple[Value, ...]
    ops: tuple[Op, ...]
    returns: tuple[Value, ...]

    def walk(self) -> Iterator[Op]:
        """Every op, those of loops and branches too, each before the ops inside it."""
        for op in self.ops:
            yield op
            if op.name in CONTROL_FLOW:
                for region in op.regions:
                    yield from region.walk()

    def captures(self) -> list[Value]:
        """The values from around the region that it uses, in order of first use."""
        used: dict[Value, None] = {}
        defined = set(self.args)
        for op in self.ops:
            used.update(dict.fromkeys(op.operands))
            for region in op.regions:
                used.update(dict.fromkeys(region.captures()))
            defined.update(op.results)
        return [value for value in used | dict.fromkeys(self.returns) if value not in defined]

    def renamed(self, names: dict[Value, Value]) -> Region:
        """The region with each use of a key of `names` replaced."""
        ops = (
            Op(
                op.name,
                tuple([names.get(v, v) for v in op.operands]),
                op.results,
                op.attrs,
                tuple([region.renamed(names) for region in op.regions]),
                op.location,
            )
            for op in self.ops
        )
        return Region(self.args, tuple(ops), tuple(names.get(v, v) for v in self.returns))

    def _signature(self, numbers: dict[Value, int]) -> Hashable:
        """One numbering runs through all of an op's regions. A value from outside that op stands for itself."""

        def define(values: Iterable[Value]) -> None:
            for value in values:
                numbers.setdefault(value, len(numbers))

        def named(values: Iterable[Value]) -> Hashable:
            return tuple([numbers.get(value, value) for value in values])

        define(self.args)
        ops = []
        for op in self.ops:
            ops.append((op._signature(numbers), named(op.operands)))
            define(op.results)
        return tuple([v.type for v in self.args]), tuple(ops), named(self.returns)


@dataclass(frozen=True)
class Program:
    """A main function with every call inlined. `functions` are those that custom calls still refer to by name."""

    body: Region
    name: str = "main"
    functions: tuple[tuple[str, Region], ...] = ()


def everything(op: Op) -> Iterator[Op]:
    """`op`, and every op in any region inside it."""
    yield op
    for region in op.regions:
        for inner in region.ops:
            yield from everything(inner) if inner.regions else (inner,)


def with_constraints(region: Region, kept: Callable[[Op], object]) -> Region:
    """The region with only the sharding constraints that are `kept`."""

    def changed(op: Op) -> Op:
        if op.attr("constraint") and not kept(op):
            return replace(op, attrs=(("constraint", None),))
        return op.with_regions(with_constraints(inner, kept) for inner in op.regions) if op.regions else op

    return Region(region.args, tuple(map(changed, region.ops)), region.returns)
