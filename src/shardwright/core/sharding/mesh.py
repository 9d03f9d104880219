"""A named grid of devices, and its axes.

Devices are numbered by their row-major position in the grid. An axis is one digit of that number, so it needs only
a size and a stride to say where a device lies along it.

>>> mesh = Mesh.parse("x=4, y=2")
>>> print(mesh.axis("x").part(2, 2))
x:(2)2
>>> mesh.groups((mesh.axis("x"),)).tolist()
[[0, 2, 4, 6], [1, 3, 5, 7]]
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from numbers import Integral
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from shardwright.core.errors import ShardingError, suggestion

MAX_DEVICES = 1 << 20
NAME = r'"(?:[^"\\]|\\.)*"|\w+'


def quote(name: str) -> str:
    """An axis's name as the notation has it: in quotes, unless it is one word."""
    is_word = re.fullmatch(r"\w+", name) and name != "_"
    return name if is_word else json.dumps(name, ensure_ascii=False)


def unquote(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if text.startswith('"') else text


class Axis(NamedTuple):
    """A mesh axis, or a sub-axis: one factor of it. "x:(2)4" is the factor 4 of x that follows a major factor 2.

    Attributes:
        pre: the product of the factors before it, which is 1 for a whole axis.
        stride: how far apart in the mesh two devices lie that are neighbours along it.
        full: the size of the whole axis.
    """

    name: str
    pre: int
    size: int
    stride: int
    full: int

    def part(self, pre: int, size: int) -> Axis:
        """The sub-axis of `size` devices that follows major factors of product `pre`."""
        return Axis(self.name, self.pre * pre, size, self.stride * self.size // (pre * size), self.full)

    def clashes(self, other: Axis) -> bool:
        """Whether the two cannot be independent digits of one device number."""
        if self.name != other.name:
            return False
        major, minor = sorted((self, other))
        return major == minor or minor.pre % (major.pre * major.size) != 0

    def __str__(self) -> str:
        return quote(self.name) + ("" if self.size == self.full else f":({self.pre}){self.size}")


Axes = tuple[Axis, ...]


def count(axes: Iterable[Axis]) -> int:
    """The number of devices that `axes` span."""
    product = 1
    for axis in axes:
        product *= axis.size
    return product


def merge_axes(axes: Iterable[Axis]) -> Axes:
    """Join neighbouring parts of one axis, so that equal splits compare equal."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].name == axis.name and merged[-1].pre * merged[-1].size == axis.pre:
            major = merged.pop()
            axis = axis._replace(pre=major.pre, size=major.size * axis.size)
        merged.append(axis)
    return tuple(merged)


def cut_axes(axes: Iterable[Axis], like: Iterable[Axis]) -> Axes | None:
    """Cut `axes` wherever one of `like` starts or ends. None if the cuts are not nested, as 2 and 3 are not in 6."""
    like = tuple(like)
    parts = []
    for axis in axes:
        last = axis.pre * axis.size
        ends = {end for other in like if other.name == axis.name for end in (other.pre, other.pre * other.size)}
        cuts = sorted({axis.pre, last} | {end for end in ends if axis.pre < end < last})
        for start, end in pairwise(cuts):
            if end % start:
                return None
            parts.append(axis.part(start // axis.pre, end // start))
    return tuple(parts)


@runtime_checkable
class _JaxMesh(Protocol):
    """A `jax.sharding.Mesh` or `AbstractMesh`."""

    axis_names: Sequence[str]
    axis_sizes: Sequence[int]
    abstract_mesh: object


@dataclass(frozen=True)
class Mesh:
    """A grid of devices with named axes, major first.

    `device_ids` gives the device at each position, in row-major order. None stands for 0, 1, 2 and so on.
    Inside a `shard_map`, `manual` has the names of its axes. No sharding there can use them.
    """

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    device_ids: tuple[int, ...] | None = None
    manual: frozenset[str] = field(default=frozenset(), repr=False)

    def __post_init__(self) -> None:
        for name, size in zip(self.names, self.sizes, strict=True):
            if not isinstance(name, str) or not name:
                raise ShardingError(f'The mesh has an axis named {name!r}. Name axes with text, such as "data".')
            if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
                raise ShardingError(f'Mesh axis "{name}" has size {size!r}. Give a whole number of 1 or more.')
            if self.names.count(name) > 1:
                raise ShardingError(f'The mesh names axis "{name}" twice. Give each axis its own name.')
        object.__setattr__(self, "sizes", tuple(map(int, self.sizes)))
        if self.size > MAX_DEVICES:
            raise ShardingError(f"The mesh {self} has {self.size:,} devices. Use at most {MAX_DEVICES:,}.")
        ids = self.device_ids
        if ids is not None and not len(ids) == len(set(ids)) == self.size:
            raise ShardingError(f"The mesh needs {self.size} different devices, but lists {list(ids)}.")
        if ids == tuple(range(self.size)):
            object.__setattr__(self, "device_ids", None)

    @staticmethod
    def of(mesh: object) -> Mesh:
        """From a dict of axis sizes, text such as "data=2, model=4", or a JAX mesh."""
        if isinstance(mesh, Mesh):
            return mesh
        if isinstance(mesh, str):
            return Mesh.parse(mesh)
        if isinstance(mesh, Mapping):
            return Mesh(tuple(mesh), tuple(mesh.values()))
        if isinstance(mesh, _JaxMesh):
            is_abstract = mesh.abstract_mesh is mesh
            ids = None if is_abstract else tuple(device.id for device in mesh.devices.flat)  # type: ignore[attr-defined]
            return Mesh(tuple(mesh.axis_names), tuple(mesh.axis_sizes), ids)
        raise ShardingError(f'mesh is {mesh!r}. Give a jax.sharding.Mesh, or sizes such as {{"data": 2, "model": 4}}.')

    @staticmethod
    def parse(text: str) -> Mesh:
        """The inverse of `str`: "x=2, y=2", or "x=2, y=2; devices 0 2 1 3"."""
        axis = rf"\s*({NAME})\s*=\s*(-?\d{{1,18}})\s*"
        whole = re.fullmatch(rf"(?P<axes>{axis}(?:,{axis})*)(?:;\s*devices(?P<ids>(?:\s+\d{{1,18}})+)\s*)?", text)
        if not whole:
            raise ShardingError(f'Cannot read the mesh "{text}". Write names and sizes, such as "data=2,model=4".')
        found = re.findall(axis, whole["axes"])
        ids = tuple(map(int, whole["ids"].split())) if whole["ids"] else None
        return Mesh(tuple(unquote(name) for name, _ in found), tuple(int(size) for _, size in found), ids)

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(self.sizes)

    @cached_property
    def axes(self) -> Axes:
        """The axes that can split something: those of size 2 or more that are not manual."""
        return tuple(axis for axis in map(self.axis, self.names) if axis.size > 1 and axis.name not in self.manual)

    def with_manual(self, names: frozenset[str]) -> Mesh:
        """The same grid, as it is seen where the axes of these names are manual."""
        return self if names == self.manual else _with_manual(self, names)

    def __hash__(self) -> int:
        return hash((self.names, self.sizes))  # It leaves out the devices, which may be many.

    def axis(self, name: str) -> Axis:
        """The whole axis of this name."""
        if name not in self.names:
            axes = ", ".join(f"{quote(n)}={size}" for n, size in zip(self.names, self.sizes, strict=True))
            raise ShardingError(
                f'the mesh has no axis "{name}". Its axes are {axes}.{suggestion(str(name), self.names)}'
            )
        index = self.names.index(name)
        return Axis(name, 1, self.sizes[index], math.prod(self.sizes[index + 1 :]), self.sizes[index])

    def adopt(self, foreign: Axis) -> Axes | None:
        """The axes of this mesh that order devices as an axis of another grid over the same devices does."""
        # An axis spans the digits of a device's number from its stride up to its stride times its size.
        low = foreign.stride
        high = foreign.stride * foreign.size
        parts = []
        for axis in self.axes:
            top = axis.stride * axis.size
            start = max(low, axis.stride)
            end = min(high, top)
            if start >= end:
                continue
            if start % axis.stride or start % low or end % start or top % end or high % end:
                return None
            parts.append(axis.part(top // end, end // start))
        return tuple(parts) if count(parts) == foreign.size else None

    def tile_numbers(self, axes: Axes) -> np.ndarray:
        """For each position, which of the `count(axes)` tiles it holds."""
        positions = np.arange(self.size)
        numbers = np.zeros(self.size, int)
        for axis in axes:
            numbers = numbers * axis.size + positions // axis.stride % axis.size
        return numbers

    def groups(self, axes: Axes) -> np.ndarray:
        """A row for each set of positions that differ only along `axes`, in the order of their tiles."""
        steps = np.zeros(1, int)
        for axis in axes:
            steps = (steps[:, None] + np.arange(axis.size) * axis.stride).ravel()
        return np.flatnonzero(self.tile_numbers(axes) == 0)[:, None] + steps

    def __str__(self) -> str:
        axes = ", ".join(f"{quote(name)}={size}" for name, size in zip(self.names, self.sizes, strict=True))
        return axes + (f"; devices {' '.join(map(str, self.device_ids))}" if self.device_ids else "")


@lru_cache(maxsize=64)
def _with_manual(mesh: Mesh, names: frozenset[str]) -> Mesh:
    return replace(mesh, manual=names)
