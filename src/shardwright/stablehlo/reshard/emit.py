"""Write a reshard as collectives and local reshapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shardwright.core.ir import Type, Value
from shardwright.core.reshard.arrangement import Arrangement, Digit, atoms_of, split_digits
from shardwright.core.reshard.route import Step, find_route
from shardwright.core.sharding import Axes, Sharding, count, cut_axes
from shardwright.stablehlo.device import OWNER, DeviceBuilder
from shardwright.stablehlo.reshard.exchange import retile


def emit_reshard(b: DeviceBuilder, x: Value, type: Type, source: Sharding, destination: Sharding, owned: bool) -> Value:
    """See `TileBuilder.reshard`."""
    if source == destination:
        return x
    if not type.size:
        return b.full(0, type.with_shape(destination.tile_shape(type.shape)))
    shape, steps, end = find_route(type, source, destination, b.machine)
    for dim, size in enumerate(source.tile_shape(shape)):
        x = retile(b, x, dim, source.dims[dim], type.shape[dim], size)
    reduction = OWNER if owned and source.reduction == "sum" else source.reduction
    for step in steps:
        x = _step(b, x, step, reduction)
    for dim, size in enumerate(end.tile_shape(type.shape)):
        x = retile(b, x, dim, end.dims[dim], type.shape[dim], size)
    if (atoms := atoms_of(source, destination)) is None:
        return emit_reshard(b, x, type, end, destination, owned)
    kept = cut_axes(end.partial, atoms) or ()
    return b.count_once(
        x, tuple(a for a in cut_axes(destination.partial, atoms) or () if a not in kept), destination.reduction
    )


def _step(b: DeviceBuilder, x: Value, step: Step, reduction: str) -> Value:
    axes = tuple(step.atoms[i] for i in step.moved)
    left, taken = (tuple(arrangement[i] for i in step.moved) for arrangement in (step.before, step.after))
    held, holds = split_digits(step.before), split_digits(step.after)
    if step.kind == "all_reduce":
        return b.all_reduce(x, axes, reduction)
    if step.kind == "permute":
        return b.permute(x, axes, _pairs(axes, left, taken))
    if step.kind == "all_gather":
        if _leading(left, holds):
            return b.all_gather(x, axes, left[0].dim)
        return _from_front(b, b.stack(x, axes), left, holds)
    if step.kind == "slice":
        if _leading(taken, held):
            size = x.shape[taken[0].dim] // count(axes)
            return b.window(x, taken[0].dim, b.offset(axes, size), size)
        exposed, at, rest = _expose(x.shape, taken, held)
        starts = {position: b.axis_index((axis,)) for position, axis in zip(at, axes, strict=True)}
        sizes = [1 if position in at else size for position, size in enumerate(exposed)]
        return b.reshape(b.dynamic_slice(b.reshape(x, exposed), starts, sizes), rest)
    if step.kind == "reduce_scatter":
        if _leading(taken, held):
            return b.reduce_scatter(x, axes, reduction, taken[0].dim)
        piece = b.reduce_scatter(_to_front(b, x, taken, held), axes, reduction, 0)
        return b.reshape(piece, piece.shape[1:])
    if _leading(taken, held) and _leading(left, holds) and taken[0].dim != left[0].dim:
        return b.all_to_all(x, axes, taken[0].dim, left[0].dim)
    return _from_front(b, b.all_to_all(_to_front(b, x, taken, held), axes, 0, 0), left, holds)


def _outer(digit: Digit, taken: Sequence[Digit]) -> int:
    """How many values the digits above `digit` still take inside a tile."""
    return digit.pre // math.prod(other.size for other in taken if other.dim == digit.dim and other.pre < digit.pre)


def _leading(digits: Arrangement, taken: Sequence[Digit]) -> bool:
    """Whether `digits`, in their order, are the most significant that one dimension of a tile has left."""
    return all(d.dim == digits[0].dim and _outer(d, [*taken, *digits[:i]]) == 1 for i, d in enumerate(digits))


def _expose(
    shape: Sequence[int], digits: Arrangement, taken: Sequence[Digit]
) -> tuple[list[int], list[int], list[int]]:
    """A tile's shape with `digits` as dimensions of their own; where those are; and the tile's shape without them."""
    exposed: list[int] = []
    at, rest = {}, list(shape)
    for dim, size in enumerate(shape):
        above = 1
        for digit in sorted(digit for digit in digits if digit.dim == dim):
            outer = _outer(digit, taken)
            exposed += [outer // above] * (outer > above)
            at[digit], above = len(exposed), outer * digit.size
            exposed.append(digit.size)
            rest[dim] //= digit.size
        exposed.append(size // above)
    return exposed, [at[digit] for digit in digits], rest


def _to_front(b: DeviceBuilder, x: Value, digits: Arrangement, taken: Sequence[Digit]) -> Value:
    exposed, at, rest = _expose(x.shape, digits, taken)
    order = at + [position for position in range(len(exposed)) if position not in at]
    return b.reshape(b.transpose(b.reshape(x, exposed), order), (math.prod(d.size for d in digits), *rest))


def _from_front(b: DeviceBuilder, x: Value, digits: Arrangement, taken: Sequence[Digit]) -> Value:
    shape = [size * math.prod(d.size for d in digits if d.dim == dim) for dim, size in enumerate(x.shape[1:])]
    exposed, at, _ = _expose(shape, digits, taken)
    order = at + [position for position in range(len(exposed)) if position not in at]
    return b.reshape(b.transpose(b.reshape(x, [exposed[p] for p in order]), np.argsort(order).tolist()), shape)


def _pairs(axes: Axes, before: Arrangement, after: Arrangement) -> list[tuple[int, int]]:
    """Match the members that hold a tile with those that need it. One that does both keeps its own."""
    coordinates = np.unravel_index(np.arange(count(axes)), [axis.size for axis in axes])
    digits = split_digits(before + after)

    def tiles(arrangement: Arrangement) -> np.ndarray:
        keys = np.zeros((1 + max(digit.dim for digit in digits), count(axes)), int)
        for digit, coordinate in zip(arrangement, coordinates, strict=True):
            if digit.dim >= 0:
                keys[digit.dim] += coordinate * (math.lcm(*(d.end for d in digits if d.dim == digit.dim)) // digit.end)
        return keys

    held, needed = tiles(before), tiles(after)
    changes = (held != needed).any(axis=0)
    senders, receivers = (np.lexsort((changes, *keys)).tolist() for keys in (held, needed))
    return list(zip(senders, receivers, strict=True))
