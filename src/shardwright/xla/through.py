"""A sharding through an op: that of its other tensors, given that of one.

Reshape, gather and scatter ask the op's rule, so they agree with the partitioner. JAX is loaded only for the last two.

>>> print(reshape("{devices=[4]<=[4]}", (8,), (2, 4)))
{devices=[2,2]<=[4]}
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import shardwright.stablehlo.rules  # noqa: F401
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Type, Value
from shardwright.core.rules import rules_for
from shardwright.core.rules.options import closest_option
from shardwright.core.sharding import Mesh, Sharding
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, from_record
from shardwright.stablehlo.hlo_sharding.normalize import from_axes, from_grid
from shardwright.stablehlo.hlo_sharding.record import ShardingRecord
from shardwright.xla.arguments import ShardingLike, read_sharding

if TYPE_CHECKING:
    import jax

Shape = Sequence[int]

_INDICES = 1  # their position among the operands, in a gather and in a scatter


class Gathered(NamedTuple):
    """The shardings of a gather's tensors."""

    operand: HloSharding
    indices: HloSharding
    output: HloSharding


class Scattered(NamedTuple):
    """The shardings of a scatter's tensors."""

    operand: HloSharding
    indices: HloSharding
    updates: HloSharding
    output: HloSharding


def reshape(sharding: ShardingLike, old: Shape, new: Shape, exact: bool = True) -> HloSharding | None:
    """That of the result, if no element has to move. Otherwise None; or, unless `exact`, the part that fits."""
    if math.prod(old) != math.prod(new):
        raise ShardingError(f"{list(old)} cannot be reshaped to {list(new)}. Give shapes with equally many elements.")
    before = read_sharding(sharding)
    operand = Value(Type(tuple(old), "f32"))
    result = Value(Type(tuple(new), "f32"))
    _, after = _propagate(Op("stablehlo.reshape", (operand,), (result,), ()), 0, before)
    if exact and after.tile_count < before.tile_count:
        return None
    return from_record(after)


def transpose(sharding: ShardingLike, order: Iterable[int]) -> HloSharding:
    """Dimension i of the result is `order[i]` of the operand. Those that `order` leaves out turn into copies."""
    record = read_sharding(sharding)
    kept = list(order)
    if record.kind != "tiled":
        return from_record(record)
    if len(set(kept)) < len(kept) or not set(kept) <= set(range(record.rank)):
        raise ShardingError(
            f"The order {kept} does not suit {record}. Give dimensions from 0 to {record.rank - 1}, once."
        )
    subgroup_dims = range(record.rank, len(record.tiles))
    dropped = [dim for dim in range(record.rank) if dim not in kept]
    grid = record.grid.transpose(*kept, *subgroup_dims, *dropped)
    return from_record(from_grid(grid, record.subgroups + ("replicated",) * len(dropped)))


def reverse(sharding: ShardingLike, dims: Iterable[int]) -> HloSharding:
    """The tiles change places, so that no element of an even dimension has to move."""
    record = read_sharding(sharding)
    flipped = set(dims)
    if record.kind != "tiled":
        return from_record(record)
    if not flipped <= set(range(record.rank)):
        raise ShardingError(
            f"The dimensions {list(flipped)} do not suit {record}. Give them from 0 to {record.rank - 1}."
        )
    return from_record(from_grid(np.flip(record.grid, tuple(flipped)), record.subgroups))


def gather(
    numbers: jax.lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    operand_shape: Shape,
    indices_shape: Shape,
    *,
    operand: ShardingLike | None = None,
    indices: ShardingLike | None = None,
    output: ShardingLike | None = None,
) -> Gathered:
    """All three shardings of a gather, from one."""
    from jax import lax

    def call(array: jax.Array, at: jax.Array) -> jax.Array:
        return lax.gather(array, at, numbers, tuple(slice_sizes), mode="promise_in_bounds")

    return Gathered(*_propagate_indexing("gather", call, [operand_shape, indices_shape], [operand, indices, output]))


def scatter(
    numbers: jax.lax.ScatterDimensionNumbers,
    operand_shape: Shape,
    indices_shape: Shape,
    updates_shape: Shape,
    *,
    operand: ShardingLike | None = None,
    indices: ShardingLike | None = None,
    updates: ShardingLike | None = None,
    output: ShardingLike | None = None,
) -> Scattered:
    """All four shardings of a scatter-add, from one."""
    from jax import lax

    def call(array: jax.Array, at: jax.Array, terms: jax.Array) -> jax.Array:
        return lax.scatter_add(array, at, terms, numbers, mode="promise_in_bounds")

    shapes = [operand_shape, indices_shape, updates_shape]
    return Scattered(*_propagate_indexing("scatter", call, shapes, [operand, indices, updates, output]))


def _propagate(op: Op, position: int, sharding: ShardingRecord) -> list[ShardingRecord]:
    """The shardings of the op's operands and then its results, from the one at `position` among them.

    What the op's option leaves partial counts as reduced.
    """
    tensors = op.operands + op.results
    if sharding.kind != "tiled":
        return [sharding] * len(tensors)
    sharding.check_rank(tensors[position].rank)

    # The grid serves as a mesh: each of its dimensions is an axis.
    names = tuple(str(dim) for dim in range(len(sharding.tiles)))
    mesh = Mesh(names, sharding.tiles, sharding.devices)
    grid_axes = [(mesh.axis(name),) for name in names]
    on_mesh = Sharding(mesh, tuple(grid_axes[: sharding.rank]))
    subgroups = dict(zip(sharding.subgroups, grid_axes[sharding.rank :], strict=True))
    subgroups.pop("replicated", None)  # `from_axes` counts its axis with all others that are left over.

    rule = rules_for(op)[0]
    indexing = (*rule.operands, *rule.results)[position]
    option = closest_option(op, rule, mesh, [(indexing, on_mesh)])
    assert option
    return [from_axes(mesh, found.dims, subgroups) for found in option.operands + option.results]


def _propagate_indexing(
    name: str, call: Callable[..., jax.Array], shapes: Sequence[Shape], shardings: Sequence[ShardingLike | None]
) -> list[HloSharding]:
    """Fill in `shardings`, of which one is given, for the gather or scatter that `call` makes."""
    given = [(position, sharding) for position, sharding in enumerate(shardings) if sharding is not None]
    if len(given) != 1:
        raise ShardingError(f"Give {name} the sharding of exactly one tensor. To use several, merge what each gives.")
    [(position, sharding)] = given
    op = _trace_op(name, call, shapes)
    if op is None:  # JAX leaves the op out if it has nothing to do.
        return [HloSharding("replicated")] * len(shardings)
    return [from_record(record) for record in _propagate(op, position, read_sharding(sharding))]


def _trace_op(name: str, call: Callable[..., jax.Array], shapes: Sequence[Shape]) -> Op | None:
    """The StableHLO op `name` to which JAX lowers `call`. JAX also checks the dimension numbers on the way."""
    import jax

    from shardwright.stablehlo.reader.module import read
    from shardwright.stablehlo.reader.parse import parse

    args = [
        jax.ShapeDtypeStruct(tuple(shape), "int32" if i == _INDICES else "float32") for i, shape in enumerate(shapes)
    ]
    try:
        text = jax.jit(call).trace(*args).lower(lowering_platforms=("cpu",)).as_text()
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise ShardingError(f"The {name}'s shapes and dimension numbers do not agree: {error!s:.300}") from None
    module = read(parse(text, name), Mesh((), ()), name)
    return next((op for op in module.functions["main"].ops if op.name == f"stablehlo.{name}"), None)
