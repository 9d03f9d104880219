"""How one tensor lies on a mesh.

Each dimension is cut by its axes, major first, into tiles of ceil(n/k) elements. What lies past the end is padding and
may hold anything. Along partial axes, the tensor is the reduction of the devices' tiles. Other axes replicate.

>>> sharding = Sharding.parse("x, _; sum y", "x=4, y=2")
>>> sharding.tile_shape((5, 3))
(2, 3)
>>> [sharding.tile((5, 3), position)[0] for position in (0, 2, 4, 6)]
[slice(0, 2, None), slice(2, 4, None), slice(4, 5, None), slice(5, 5, None)]
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations
from typing import Any

from shardwright.core import interop
from shardwright.core.errors import ShardingError
from shardwright.core.sharding.html import tiles_html
from shardwright.core.sharding.mesh import NAME, Axes, Axis, Mesh, count, merge_axes, unquote

REDUCTIONS = ("sum", "product", "max", "min", "and", "or", "xor")

_AXIS = rf"({NAME})(?::\((\d{{1,9}})\)(\d{{1,9}}))?"
_AXES = rf"{_AXIS}(?:\s*\*\s*{_AXIS})*"
_TEXT = re.compile(
    rf"\s*(?:\(\)|(?P<dims>{_AXES}(?:\s*,\s*{_AXES})*))?\s*(?:;\s*(?P<kind>\w+)\s+(?P<partial>{_AXES})\s*)?"
)


def tile_size(size: int, axes: Iterable[Axis]) -> int:
    return -(-size // count(axes))


@dataclass(frozen=True, slots=True, repr=False)
class Sharding:
    """How one tensor lies on a mesh. Make one with `parse`, `from_spec` or `from_named`.

    `dims` has for each dimension the axes that split it. Over the `partial` axes, the tensor is the `reduction` of the
    devices' tiles.
    """

    mesh: Mesh
    dims: tuple[Axes, ...]
    partial: Axes = ()
    reduction: str = "sum"
    _hash: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if self.reduction not in REDUCTIONS:
            raise ShardingError(f'"{self.reduction}" is not a reduction. Use one of {", ".join(REDUCTIONS)}.')
        for first, second in combinations(self.axes, 2):
            if first.clashes(second):
                cause = f'axis "{first}" is used twice' if first == second else f"{first} and {second} overlap"
                raise ShardingError(f"{cause}. An axis can split only one dimension, once.")
        object.__setattr__(self, "dims", tuple(merge_axes(a for a in axes if a.size > 1) for axes in self.dims))
        object.__setattr__(self, "partial", merge_axes(sorted(a for a in self.partial if a.size > 1)))
        object.__setattr__(self, "reduction", self.reduction if self.partial else "sum")
        object.__setattr__(self, "_hash", hash((self.dims, self.partial, self.reduction)))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Sharding, (self.mesh, self.dims, self.partial, self.reduction)

    @staticmethod
    @lru_cache(maxsize=1 << 16)
    def of(mesh: Mesh, dims: tuple[Axes, ...], partial: Axes = (), reduction: str = "sum") -> Sharding:
        """The constructor, remembered: planning asks for the same few shardings many times."""
        return Sharding(mesh, dims, partial, reduction)

    @staticmethod
    def replicated(mesh: object, rank: int) -> Sharding:
        """The sharding under which every device holds the whole tensor."""
        return Sharding.of(Mesh.of(mesh), ((),) * rank, (), "sum")

    @staticmethod
    def parse(text: str, mesh: object) -> Sharding:
        """The inverse of `str`: "x, _", "x*y, z", "x:(2)2, _" or "x, _; sum y"."""
        mesh = Mesh.of(mesh)
        found = _TEXT.fullmatch(text)
        if not found:
            raise ShardingError(
                f'"{text}" is not a sharding. Give each dimension its axes or _, as in "data, _" or "data*model, _".'
            )
        dims = tuple(_parse_axes(dim[0], mesh) for dim in re.finditer(_AXES, found["dims"] or ""))
        return Sharding(mesh, dims, _parse_axes(found["partial"] or "", mesh), found["kind"] or "sum")

    @staticmethod
    def from_spec(spec: Any, mesh: object) -> Sharding:
        """From a `jax.sharding.PartitionSpec`."""
        mesh = Mesh.of(mesh)
        kind = getattr(getattr(spec, "unreduced_kind", None), "name", "sum")
        if kind != "sum":
            raise ShardingError(f"it is unreduced for {kind}, and only sums are taken from JAX. Reshard it first.")
        dims = tuple(tuple(map(mesh.axis, _names_in(entry))) for entry in spec.partitions)
        return Sharding.of(mesh, dims, tuple(map(mesh.axis, sorted(spec.unreduced))), "sum")

    @staticmethod
    def from_named(named: Any) -> Sharding:
        """From a `jax.sharding.NamedSharding`."""
        return Sharding.from_spec(named.spec, named.mesh)

    def to_spec(self) -> Any:
        """As a `jax.sharding.PartitionSpec`, if one can say it."""
        return interop.load_jax_shardings().to_spec(self)

    def to_named(self, mesh: object = None) -> Any:
        """As a `jax.sharding.NamedSharding` on the JAX mesh `mesh`, or else on an abstract one."""
        return interop.load_jax_shardings().to_named(self, mesh)

    @property
    def axes(self) -> Axes:
        """Every axis that does not replicate."""
        return sum(self.dims, ()) + self.partial

    def with_dims(self, dims: Iterable[Axes]) -> Sharding:
        """The same partial axes, with other axes on the dimensions."""
        return Sharding.of(self.mesh, tuple(dims), self.partial, self.reduction)

    def reduced(self) -> Sharding:
        """The same tiles, without the partial axes."""
        return Sharding.of(self.mesh, self.dims, (), "sum") if self.partial else self

    def with_rank(self, rank: int) -> Sharding:
        """Leave the dimensions that were not mentioned whole."""
        if len(self.dims) > rank:
            raise ShardingError(
                f"it has entries for {len(self.dims)} dimensions and the array has {rank}. Give at most one each."
            )
        return self.with_dims(self.dims + ((),) * (rank - len(self.dims)))

    def tile_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape that each device holds, padding included."""
        return tuple(map(tile_size, shape, self.with_rank(len(shape)).dims))

    def padded_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of all tiles side by side, padding included."""
        dims = self.with_rank(len(shape)).dims
        return tuple(tile_size(size, axes) * count(axes) for size, axes in zip(shape, dims, strict=True))

    def is_even(self, shape: Sequence[int]) -> bool:
        """Whether the axes divide every dimension, so that no tile has padding."""
        return self.padded_shape(shape) == tuple(shape)

    def tile(self, shape: Sequence[int], position: int) -> tuple[slice, ...]:
        """The part of the tensor that the device at `position` holds."""
        slices = []
        for size, axes in zip(shape, self.with_rank(len(shape)).dims, strict=True):
            step = tile_size(size, axes)
            number = 0
            for axis in axes:
                number = number * axis.size + position // axis.stride % axis.size
            slices.append(slice(min(number * step, size), min((number + 1) * step, size)))
        return tuple(slices)

    def __str__(self) -> str:
        dims = ", ".join("*".join(map(str, axes)) or "_" for axes in self.dims) or "()"
        return dims + (f"; {self.reduction} {'*'.join(map(str, self.partial))}" if self.partial else "")

    def _repr_html_(self) -> str:
        return tiles_html(self.mesh, self.dims, f"{self} on {Mesh(self.mesh.names, self.mesh.sizes)}")

    def __repr__(self) -> str:
        return f"Sharding.parse({str(self)!r}, {str(self.mesh)!r})"


def without_axes(sharding: Sharding, names: frozenset[str]) -> Sharding:
    """The sharding that is left if the axes of these names replicate."""

    def kept(axes: Axes) -> Axes:
        return tuple(axis for axis in axes if axis.name not in names)

    return Sharding.of(sharding.mesh, tuple(map(kept, sharding.dims)), kept(sharding.partial), sharding.reduction)


def seen_where_manual(sharding: Sharding, names: frozenset[str]) -> Sharding:
    """The same sharding in a region that makes the axes of these names manual."""
    if names == sharding.mesh.manual:
        return sharding
    free = without_axes(sharding, names)
    return Sharding.of(sharding.mesh.with_manual(names), free.dims, free.partial, free.reduction)


def _names_in(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The axes in one entry of a PartitionSpec."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def _parse_axes(text: str, mesh: Mesh) -> Axes:
    if text == "_":
        return ()
    axes = []
    for name, pre, size in re.findall(_AXIS, text):
        axis = mesh.axis(unquote(name))
        if pre:
            end = int(pre) * int(size)
            if not end or axis.size % end:
                raise ShardingError(
                    f"{name}:({pre}){size} is no part of {name}={axis.size}: {pre}*{size} must divide it."
                )
            axis = axis.part(int(pre), int(size))
        axes.append(axis)
    return tuple(axes)


@dataclass(frozen=True)
class Constraint:
    """A promise about a sharding. The planner may append axes to the `open` dimensions, except those in `barred`.

    An `order` has, for each position of the mesh, the position that holds its tile instead. Only the boundary keeps it.
    """

    sharding: Sharding
    open: frozenset[int] = frozenset()
    barred: Axes = ()
    order: tuple[int, ...] = ()

    @staticmethod
    def free(mesh: Mesh, rank: int) -> Constraint:
        return Constraint(Sharding.replicated(mesh, rank), frozenset(range(rank)))
