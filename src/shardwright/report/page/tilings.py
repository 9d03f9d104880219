"""The page's tensors, and their *tilings*: each is the drawing of one shape under one sharding, with its words."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from shardwright.core.sharding import Axes, Mesh, Sharding, count, tile_size
from shardwright.core.sharding.html import draw, other_axes
from shardwright.report.facts import Tensor
from shardwright.report.names import axes_text

Json = dict[str, Any]

_SHAPE = re.compile(r"\[([\d,]*)\]$")


class TensorList:
    """Has each name once, with all the tilings that it has. A plan's own list has it again for each reshard."""

    def __init__(self, listed: Sequence[Tensor], mesh: Mesh) -> None:
        self.tensors: list[Json] = []
        self.tilings: list[Json] = []
        self._mesh = mesh
        self._tensor_numbers: dict[str, int] = {}
        self._tiling_numbers: dict[Hashable, int] = {}
        self._shown: set[tuple[int, Sharding]] = set()  # the shardings that each tensor has a tiling for
        self._listed = listed
        self._found = [self._add(tensor) for tensor in listed]

    def find(self, position: int) -> tuple[int | None, list[int]]:
        """The numbers of the tensor and of the tilings at a position of the plan's list. -1 stands for none."""
        return self._found[position] if position >= 0 else (None, [])

    def largest_first(self, positions: Iterable[int]) -> list[int]:
        """The numbers of the tensors at these positions of the plan's list."""
        ordered = sorted(positions, key=lambda position: -math.prod(_shape_of(self._listed[position])))
        return list(dict.fromkeys(self._found[position][0] for position in ordered))

    def _add(self, tensor: Tensor) -> tuple[int, list[int]]:
        has_type = tensor.name.endswith(")") and tensor.type in tensor.name
        name = tensor.name if has_type else f"{tensor.name} ({tensor.type})"
        if name not in self._tensor_numbers:
            self._tensor_numbers[name] = len(self.tensors)
            self.tensors.append({"name": name, "tilings": []})
        number = self._tensor_numbers[name]
        shardings = [Sharding.parse(text, self._mesh) for text in tensor.shardings]
        # Before and after a reshard, the same dimensions run down and across.
        split = frozenset(d for sharding in shardings for d, axes in enumerate(sharding.dims) if axes)
        tilings = [self._add_tiling(_shape_of(tensor), sharding, split) for sharding in shardings]
        for sharding, tiling in zip(shardings, tilings, strict=True):
            if (number, sharding) not in self._shown:
                self._shown.add((number, sharding))
                self.tensors[number]["tilings"].append(tiling)
        return number, tilings

    def _add_tiling(self, shape: tuple[int, ...], sharding: Sharding, preferred: frozenset[int]) -> int:
        key = shape, sharding, preferred
        if key not in self._tiling_numbers:
            self._tiling_numbers[key] = len(self.tilings)
            self.tilings.append(_encode_tiling(shape, sharding, preferred))
        return self._tiling_numbers[key]


def _shape_of(tensor: Tensor) -> tuple[int, ...]:
    found = _SHAPE.search(tensor.type)
    return tuple(map(int, re.findall(r"\d+", found[1]))) if found else ()


def _encode_tiling(shape: tuple[int, ...], sharding: Sharding, preferred: frozenset[int]) -> Json:
    mesh = sharding.mesh
    dims = sharding.dims
    drawing = draw(mesh, dims, list(map(_first_short_tile, shape, dims)), preferred)

    def side(d: int | None, tiles: Sequence[int | None]) -> Json:
        if d is None:
            return {"title": "", "tiles": [{"text": "", "filled": 1}]}
        extents = [None if tile is None else _extent(shape[d], dims[d], tile) for tile in tiles]
        return {"title": f"dim {d}", "tiles": extents}

    def caption(fixed: dict[int, int]) -> str:
        return ", ".join(f"dim {d}: {_describe_range(shape[d], dims[d], tile)}" for d, tile in fixed.items())

    notes = [_describe_sharing(sharding)]
    if drawing.grids_left_out:
        notes.append(f"The {drawing.grids_left_out:,} grids between these two are left out.")
    if not sharding.is_even(shape):
        notes.append("What is hatched is padding.")
    return {
        "sharding": str(sharding),
        "dimensions": [f"dim {d}: {_describe_split(size, dims[d])}" for d, size in enumerate(shape)],
        "note": " ".join(notes),
        "isReplicated": bool(other_axes(mesh, sharding.axes)),
        "isPartial": bool(sharding.partial),
        "down": side(drawing.down, drawing.rows),
        "across": side(drawing.across, drawing.columns),
        "grids": [{"caption": caption(grid.fixed), "cells": grid.cells} for grid in drawing.grids],
    }


def _describe_sharing(sharding: Sharding) -> str:
    """What the devices that have the same tile are to each other."""
    partial = sharding.partial
    copies = other_axes(sharding.mesh, sharding.axes)
    sentences = []
    if partial:
        holders = f"{count(partial):,} devices along {axes_text(partial)}"
        sentences.append(f"Each tile is a partial {sharding.reduction}: {holders} hold a term each.")
    if copies:
        held = "term" if partial else "tile"
        sentences.append(f"Each {held} is replicated on {count(copies):,} devices along {axes_text(copies)}.")
    return " ".join(sentences) or "Each tile is on one device."


def _first_short_tile(size: int, axes: Axes) -> list[int]:
    """Its number, if a tile has padding."""
    return [size // tile_size(size, axes)] if size % count(axes) else []


def _elements(size: int, axes: Axes, tile: int) -> range:
    step = tile_size(size, axes)
    return range(min(tile * step, size), min((tile + 1) * step, size))


def _extent(size: int, axes: Axes, tile: int) -> Json:
    """How many elements a tile has along a dimension, and which share of its room they fill."""
    held = len(_elements(size, axes, tile))
    return {"text": f"{held:,}", "filled": held / tile_size(size, axes) if size else 1}


def _describe_range(size: int, axes: Axes, tile: int) -> str:
    elements = _elements(size, axes, tile)
    return f"elements {elements.start}:{elements.stop}" if elements else "only padding"


def _describe_split(size: int, axes: Axes) -> str:
    """
    >>> _describe_split(9, Mesh.parse("x=8").axes)
    '9 over x, as 4 tiles of 2, 1 of 1 and 3 empty'
    """
    if not axes:
        return f"{size:,}, whole"
    step = tile_size(size, axes)
    full, rest = divmod(size, step) if step else (count(axes), 0)
    parts = [f"{full:,} {'tile' if full == 1 else 'tiles'} of {step:,}"]
    if rest:
        parts.append(f"1 of {rest:,}")
    if empty := count(axes) - full - bool(rest):
        parts.append(f"{empty:,} empty")
    *others, last = parts
    tiles = f"{', '.join(others)} and {last}" if others else last
    return f"{size:,} over {axes_text(axes)}, as {tiles}"
