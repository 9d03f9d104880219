"""A program in SSA form: ops over values, in regions.

Values and ops compare by identity. A value does not point back at its op, so a pass can replace an op and keep its
results. Only the regions of control flow may use values from around them.

An op's name starts with its dialect. The core itself knows only these ops, and those of `core.ir.collectives`:

    sw.while, sw.scan   loops: see `core.ir.loops`
    sw.case             runs the region that its operand picks
    sw.manual           a region for tiles, with sw.to_manual and sw.from_manual: see `core.ir.manual`
    sw.barrier          gives its operands again, and nothing is moved or merged across it
    sw.copy             gives its operands again, all in one sharding. It may have a `constraint`
    sw.place            copies a value to the kind of memory in its attribute `memory`
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from shardwright.core.ir.attributes import Attrs
from shardwright.core.ir.traits import HAS_EFFECTS
from shardwright.core.ir.types import Scalar, Type

MAX_NESTING = 64  # of regions and calls, so that passes may recurse
MAX_OPS = 5_000_000  # once calls are inlined

LOOPS = frozenset({"sw.while", "sw.scan"})
CONTROL_FLOW = LOOPS | {"sw.case", "sw.manual"}

# Kinds of memory, as JAX names them.
DEVICE = "device"
HOST = "pinned_host"


class Source(NamedTuple):
    """A line of the user's code, and the name scope around it."""

    file: str = ""
    line: int = 0
    scope: str = ""

    def __str__(self) -> str:
        if self.file:
            return f"{self.file}:{self.line}"
        return self.scope or "an unknown line"


# A function, because finding a line means walking a stack trace, and few ops are ever asked for theirs.
Location = Callable[[], Source]


class Origin:
    """A location that says more of an op than its line."""

    __slots__ = ()

    def within(self, inner: Location) -> Location:
        """The same origin for an op that is copied out of a region, where it had the location `inner`."""
        raise NotImplementedError


# The fields of values and ops are final, and not frozen, which would take three times as long to make one.
@dataclass(eq=False, slots=True)
class Value:
    """`known` is set where every element is known to be that number."""

    type: Final[Type]
    known: Final[Scalar | None] = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)


@dataclass(eq=False, slots=True)
class Op:
    name: Final[str]
    operands: Final[tuple[Value, ...]]
    results: Final[tuple[Value, ...]]
    attrs: Final[Attrs] = ()
    regions: Final[tuple[Region, ...]] = ()
    location: Final[Location] = Source

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def inputs(self) -> Sequence[Value]:
        """Its operands, and the values from around it that its loop or its branches use."""
        if self.name not in CONTROL_FLOW:
            return self.operands
        return [*self.operands, *(value for region in self.regions for value in region.captures())]

    @property
    def has_effects(self) -> bool:
        if self.name in HAS_EFFECTS or self.attr("has_side_effect"):
            return True
        return bool(self.regions) and any(op.has_effects for region in self.regions for op in region.ops)

    def attr(self, name: str, default: Any = None) -> Any:
        for key, value in self.attrs:
            if key == name:
                return value
        return default

    def attrs_with(self, **changes: object) -> Attrs:
        """The attributes, with some set and those given as None removed."""
        if not changes:
            return self.attrs
        changed = dict(self.attrs) | changes
        return tuple([(key, value) for key, value in changed.items() if value is not None])

    def with_attrs(self, changes: Mapping[str, object]) -> Op:
        return Op(self.name, self.operands, self.results, self.attrs_with(**changes), self.regions, self.location)

    def with_operands(self, operands: Iterable[Value]) -> Op:
        return Op(self.name, tuple(operands), self.results, self.attrs, self.regions, self.location)

    def with_results(self, results: Iterable[Value]) -> Op:
        return Op(self.name, self.operands, tuple(results), self.attrs, self.regions, self.location)

    def with_regions(self, regions: Iterable[Region]) -> Op:
        return Op(self.name, self.operands, self.results, self.attrs, tuple(regions), self.location)

    def map_control_flow(self, rewrite: Callable[[Region], Region]) -> Op:
        """A loop or a branch with its regions rewritten. Any other op stays as it is."""
        return self.with_regions(map(rewrite, self.regions)) if self.name in CONTROL_FLOW else self

    def signature(self) -> Hashable:
        """All that a rule may depend on. Repeated layers have equal signatures, and ops that differ never do."""
        return self._signature({})

    def _signature(self, numbers: dict[Value, int]) -> Hashable:
        operands = tuple([(value.type, value.known) for value in self.operands])
        results = tuple([value.type for value in self.results])
        regions = tuple([region._signature(numbers) for region in self.regions]) if self.regions else ()
        return self.name, self.attrs, operands, results, regions


@dataclass(frozen=True, eq=False, slots=True)
class Region:
    args: tuple[Value, ...]
    ops: tuple[Op, ...]
    returns: tuple[Value, ...]

    def with_ops(self, ops: Iterable[Op]) -> Region:
        return Region(self.args, tuple(ops), self.returns)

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
        used.update(dict.fromkeys(self.returns))
        return [value for value in used if value not in defined]

    def renamed(self, names: Mapping[Value, Value]) -> Region:
        """The region with each use of a key of `names` replaced by its value."""
        ops = []
        for op in self.ops:
            operands = tuple([names.get(value, value) for value in op.operands])
            regions = tuple([region.renamed(names) for region in op.regions])
            ops.append(Op(op.name, operands, op.results, op.attrs, regions, op.location))
        return Region(self.args, tuple(ops), tuple([names.get(value, value) for value in self.returns]))

    def _signature(self, numbers: dict[Value, int]) -> Hashable:
        """One numbering runs through all of an op's regions. A value from outside that op stands for itself."""

        def define(values: Iterable[Value]) -> None:
            for value in values:
                numbers.setdefault(value, len(numbers))

        def refer_to(values: Iterable[Value]) -> Hashable:
            return tuple([numbers.get(value, value) for value in values])

        define(self.args)
        ops = []
        for op in self.ops:
            ops.append((op._signature(numbers), refer_to(op.operands)))
            define(op.results)
        return tuple([value.type for value in self.args]), tuple(ops), refer_to(self.returns)


@dataclass(frozen=True)
class Program:
    """A main function, and by name the `functions` that its ops refer to."""

    body: Region
    name: str = "main"
    functions: tuple[tuple[str, Region], ...] = ()

    def with_body(self, body: Region) -> Program:
        return Program(body, self.name, self.functions)


def walk_all(op: Op) -> Iterator[Op]:
    """`op`, and every op in any region inside it."""
    yield op
    for region in op.regions:
        for inner in region.ops:
            if inner.regions:
                yield from walk_all(inner)
            else:
                yield inner


def drop_constraints(region: Region, keep: Callable[[Op], bool]) -> Region:
    """The region with only those sharding constraints for which `keep` is true."""
    ops = []
    for op in region.ops:
        if op.attr("constraint") and not keep(op):
            op = op.with_attrs({"constraint": None})
        elif op.regions:
            op = op.with_regions(drop_constraints(inner, keep) for inner in op.regions)
        ops.append(op)
    return region.with_ops(ops)
