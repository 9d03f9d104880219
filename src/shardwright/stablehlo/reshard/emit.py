"""Write the route of a reshard as collectives and local reshapes.

`core.reshard.route` finds the steps, and `core.reshard.arrangement` explains their *digits*. A digit that a mesh axis
selects is *split*, and the others are still inside the tile. A collective cuts or joins only the leading digits of one
dimension of a tile. Any others are first transposed into a new first dimension, or afterwards out of it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Table, Type, Value
from shardwright.core.reshard.arrangement import Arrangement, Digit, atoms_of, split_digits
from shardwright.core.reshard.route import Step, find_route
from shardwright.core.sharding import Axes, Sharding, count, cut_axes
from shardwright.stablehlo.device import OWNER, DeviceBuilder
from shardwright.stablehlo.reshard.exchange import retile


def emit_route(b: DeviceBuilder, x: Value, type: Type, source: Sharding, destination: Sharding, owned: bool) -> Value:
    """See `TileBuilder.reshard`."""
    if source == destination:
        return x
    padded_shape, steps, end = find_route(type, source, destination, b.machine)
    reduction = OWNER if owned and source.reduction == "sum" else source.reduction
    x = _retile_all(b, x, type, source, source.tile_shape(padded_shape))
    for step in steps:
        x = _emit_step(b, x, step, reduction)
    x = _retile_all(b, x, type, end, end.tile_shape(type.shape))
    atoms = atoms_of(source, destination)
    if atoms is None:  # The two cut an axis in ways that do not fit together, so the route ended between them.
        return emit_route(b, x, type, end, destination, owned)
    already_partial = cut_axes(end.partial, atoms) or ()
    wanted_partial = cut_axes(destination.partial, atoms) or ()
    newly_partial = tuple(atom for atom in wanted_partial if atom not in already_partial)
    return b.count_once(x, newly_partial, destination.reduction)


def _retile_all(b: DeviceBuilder, x: Value, type: Type, sharding: Sharding, tile_shape: Sequence[int]) -> Value:
    for dim, size in enumerate(tile_shape):
        x = retile(b, x, dim, sharding.dims[dim], type.shape[dim], size)
    return x


class _Digits(NamedTuple):
    """Some digits inside a tile: those that a step is about to cut out of it, or has just joined to it."""

    digits: Arrangement
    split: Sequence[Digit]  # all that are not inside that tile

    @property
    def dim(self) -> int:
        return self.digits[0].dim

    @property
    def are_leading(self) -> bool:
        """Whether they are, in their order, the most significant that one dimension of the tile has."""
        return all(
            digit.dim == self.dim and _values_above(digit, [*self.split, *self.digits[:i]]) == 1
            for i, digit in enumerate(self.digits)
        )


def _values_above(digit: Digit, split: Sequence[Digit]) -> int:
    """How many values the digits above `digit` take inside a tile."""
    return digit.pre // math.prod(other.size for other in split if other.dim == digit.dim and other.pre < digit.pre)


def _emit_step(b: DeviceBuilder, x: Value, step: Step, reduction: str) -> Value:
    moved = step.moved
    axes = tuple(step.atoms[atom] for atom in moved)
    joined = _Digits(tuple(step.before[atom] for atom in moved), split_digits(step.after))
    cut = _Digits(tuple(step.after[atom] for atom in moved), split_digits(step.before))
    match step.kind:
        case "all_reduce":
            return b.all_reduce(x, axes, reduction)
        case "permute":
            return b.permute(x, axes, Table(_permute_pairs, (axes, joined.digits, cut.digits)))
        case "slice":
            return _emit_slice(b, x, axes, cut)
        case "all_gather":
            if joined.are_leading:
                return b.all_gather(x, axes, joined.dim)
            return _from_front(b, b.stack(x, axes), joined)
        case "reduce_scatter":
            if cut.are_leading:
                return b.reduce_scatter(x, axes, reduction, cut.dim)
            piece = b.reduce_scatter(_to_front(b, x, cut), axes, reduction, 0)
            return b.reshape(piece, piece.shape[1:])
    assert step.kind == "all_to_all"
    if cut.are_leading and joined.are_leading and cut.dim != joined.dim:
        return b.all_to_all(x, axes, cut.dim, joined.dim)
    pieces = b.all_to_all(_to_front(b, x, cut), axes, 0, 0)
    return _from_front(b, pieces, joined)


def _emit_slice(b: DeviceBuilder, x: Value, axes: Axes, cut: _Digits) -> Value:
    if cut.are_leading:
        size = x.shape[cut.dim] // count(axes)
        return b.window(x, cut.dim, b.offset(axes, size), size)
    exposed = _expose(x.shape, cut)
    starts = {dim: b.axis_index((axis,)) for dim, axis in zip(exposed.digit_dims, axes, strict=True)}
    sizes = [1 if dim in starts else size for dim, size in enumerate(exposed.shape)]
    piece = b.dynamic_slice(b.reshape(x, exposed.shape), starts, sizes)
    return b.reshape(piece, exposed.piece_shape)


class _Exposed(NamedTuple):
    """A tile, reshaped so that some of its digits are dimensions of their own."""

    shape: list[int]
    digit_dims: list[int]  # where in `shape` each of those digits is
    piece_shape: list[int]  # that of the tile without them

    @property
    def digits_first(self) -> list[int]:
        """The permutation that brings them to the front."""
        return self.digit_dims + [dim for dim in range(len(self.shape)) if dim not in self.digit_dims]


def _expose(tile_shape: Sequence[int], chosen: _Digits) -> _Exposed:
    shape: list[int] = []
    dim_of = {}
    piece_shape = list(tile_shape)
    for dim, size in enumerate(tile_shape):
        covered = 1  # the product of what `shape` has of this dimension so far
        for digit in sorted(digit for digit in chosen.digits if digit.dim == dim):
            above = _values_above(digit, chosen.split)
            if above > covered:
                shape.append(above // covered)
            dim_of[digit] = len(shape)
            shape.append(digit.size)
            covered = above * digit.size
            piece_shape[dim] //= digit.size
        shape.append(size // covered)
    return _Exposed(shape, [dim_of[digit] for digit in chosen.digits], piece_shape)


def _to_front(b: DeviceBuilder, x: Value, cut: _Digits) -> Value:
    """The tile as a stack of pieces, one for each value of the digits."""
    exposed = _expose(x.shape, cut)
    x = b.transpose(b.reshape(x, exposed.shape), exposed.digits_first)
    pieces = math.prod(digit.size for digit in cut.digits)
    return b.reshape(x, (pieces, *exposed.piece_shape))


def _from_front(b: DeviceBuilder, pieces: Value, joined: _Digits) -> Value:
    """The inverse of `_to_front`."""
    tile_shape = list(pieces.shape[1:])
    for digit in joined.digits:
        if digit.dim >= 0:
            tile_shape[digit.dim] *= digit.size
    exposed = _expose(tile_shape, joined)
    order = exposed.digits_first
    x = b.reshape(pieces, [exposed.shape[dim] for dim in order])
    return b.reshape(b.transpose(x, np.argsort(order).tolist()), tile_shape)


def _permute_pairs(axes: Axes, before: Arrangement, after: Arrangement) -> np.ndarray:
    """Match the members that hold a tile with those that need it. One that does both keeps its own."""
    members = count(axes)
    coordinates = np.unravel_index(np.arange(members), [axis.size for axis in axes])
    digits = split_digits(before + after)
    rank = 1 + max(digit.dim for digit in digits)

    def tile_starts(arrangement: Arrangement) -> np.ndarray:
        """By dimension and member, where its tile starts, in a unit that suits both arrangements."""
        starts = np.zeros((rank, members), int)
        for digit, coordinate in zip(arrangement, coordinates, strict=True):
            if digit.dim >= 0:
                units = math.lcm(*(other.end for other in digits if other.dim == digit.dim))
                starts[digit.dim] += coordinate * (units // digit.end)
        return starts

    held = tile_starts(before)
    needed = tile_starts(after)
    changes_tile = (held != needed).any(axis=0)
    # Sorted by tile, the two sides line up. Within one tile, those that keep it come first on both.
    senders = np.lexsort((changes_tile, *held))
    receivers = np.lexsort((changes_tile, *needed))
    return np.stack([senders, receivers], axis=1)[np.argsort(senders)]
