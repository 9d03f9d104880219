"""A sharding through an op: what the op's rule makes of it.

>>> print(reshape("{devices=[4]<=[4]}", (8,), (2, 4)))
{devices=[2,2]<=[4]}
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

import shardwright.stablehlo.rules  # noqa: F401
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Type, Value
from shardwright.core.rules.options import follow
from shardwright.core.rules.rule import rules_for
from shardwright.core.sharding import Mesh, Sharding
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, check_rank, given, grid_of, on_axes, tiled
from shardwright.xla.tilings import Given

Shape = Sequence[int]


def _through(op: Op, position: int, sharding: Given) -> list[HloSharding]:
    """Those of all operands and results, from that of one. What an option leaves partial counts as reduced."""
    s, values, rule = given(sharding), op.operands + op.results, rules_for(op)[0]
    if s.kind != "tiled":
        return [s] * len(values)
    check_rank(s, values[position].rank)
    mesh = Mesh(tuple(map(str, range(len(s.tiles)))), s.tiles, s.devices)
    axes = [(mesh.axis(name),) for name in mesh.names]
    hint = (*rule.operands, *rule.results)[position], Sharding(mesh, tuple(axes[: s.rank]))
    option = follow(op, rule, mesh, [hint])
    assert option
    kept = {kind: own for kind, own in zip(s.subgroups, axes[s.rank :], strict=True) if kind != "replicated"}
    return [on_axes(mesh, found.dims, kept) for found in option.operands + option.results]


def _op(name: str, old: Shape, new: Shape, **attrs: Any) -> Op:
    return Op(name, (Value(Type(tuple(old), "f32")),), (Value(Type(tuple(new), "f32")),), tuple(attrs.items()))


def reshape(sharding: Given, old: Shape, new: Shape, exact: bool = True) -> HloSharding | None:
    """That of the result, if no element has to move. Otherwise None; or, unless `exact`, the part that fits."""
    if math.prod(old) != math.prod(new):
        raise ShardingError(f"{list(old)} cannot be reshaped to {list(new)}. Give shapes with equally many elements.")
    s, found = given(sharding), _through(_op("stablehlo.reshape", old, new), 0, sharding)[1]
    return None if exact and math.prod(found.tiles[: found.rank]) < math.prod(s.tiles[: s.rank]) else found


def transpose(sharding: Given, order: Iterable[int]) -> HloSharding:
    """Dimension i of the result is `order[i]` of the operand. Those that `order` leaves out turn into copies."""
    s, order = given(sharding), tuple(order)
    if s.kind != "tiled":
        return s
    if len(set(order)) < len(order) or not set(order) <= set(range(s.rank)):
        raise ShardingError(f"The order {list(order)} does not suit {s}. Give dimensions from 0 to {s.rank - 1}, once.")
    dropped = [d for d in range(s.rank) if d not in order]
    grid = grid_of(s).transpose(*order, *range(s.rank, len(s.tiles)), *dropped)
    return tiled(grid, [*s.subgroups, *["replicated"] * len(dropped)])


def reverse(sharding: Given, dims: Iterable[int]) -> HloSharding:
    """The tiles change places, so that no element of an even dimension has to move."""
    s, dims = given(sharding), tuple(set(dims))
    if s.kind == "tiled" and not set(dims) <= set(range(s.rank)):
        raise ShardingError(f"The dimensions {list(dims)} do not suit {s}. Give them from 0 to {s.rank - 1}.")
    return tiled(np.flip(grid_of(s), dims), s.subgroups) if s.kind == "tiled" else s


class Gathered(NamedTuple):
    operand: HloSharding
    indices: HloSharding
    output: HloSharding


class Scattered(NamedTuple):
    operand: HloSharding
    indices: HloSharding
    updates: HloSharding
    output: HloSharding


def _indexing(
    name: str, call: Callable[..., Any], shapes: Sequence[Shape], known: Sequence[Given | None]
) -> list[HloSharding]:
    import jax

    from shardwright.stablehlo.reader.module import read
    from shardwright.stablehlo.reader.parse import parse

    if len(chosen := [(i, s) for i, s in enumerate(known) if s is not None]) != 1:
        raise ShardingError(f"Give {name} the sharding of exactly one tensor. To use several, merge what each gives.")
    args = [jax.ShapeDtypeStruct(tuple(shape), "int32" if i == 1 else "float32") for i, shape in enumerate(shapes)]
    try:
        text = jax.jit(call).trace(*args).lower(lowering_platforms=("cpu",)).as_text()
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise ShardingError(f"The {name}'s shapes and dimension numbers do not agree: {error!s:.300}") from None
    ops = read(parse(text, name), Mesh((), ()), name).functions["main"].ops
    op = next((op for op in ops if op.name == f"stablehlo.{name}"), None)
    return _through(op, *chosen[0]) if op else [HloSharding()] * len(known)


def gather(
    numbers: Any,
    slice_sizes: Shape,
    operand_shape: Shape,
    indices_shape: Shape,
    *,
    operand: Given | None = None,
    indices: Given | None = None,
    output: Given | None = None,
) -> Gathered:
    """All three shardings from one. `numbers` are a `jax.lax.GatherDimensionNumbers`."""
    from jax import lax

    def call(x: Any, at: Any) -> Any:
        return lax.gather(x, at, numbers, tuple(slice_sizes), mode="promise_in_bounds")

    return Gathered(*_indexing("gather", call, (operand_shape, indices_shape), (operand, indices, output)))


def scatter(
    numbers: Any,
    operand_shape: Shape,
    indices_shape: Shape,
    updates_shape: Shape,
    *,
    operand: Given | None = None,
    indices: Given | None = None,
    updates: Given | None = None,
    output: Given | None = None,
) -> Scattered:
    """All four shardings of a scatter-add from one. `numbers` are a `jax.lax.ScatterDimensionNumbers`."""
    from jax import lax

    def call(x: Any, at: Any, new: Any) -> Any:
        return lax.scatter_add(x, at, new, numbers, mode="promise_in_bounds")

    shapes, known = (operand_shape, indices_shape, updates_shape), (operand, indices, updates, output)
    return Scattered(*_indexing("scatter", call, shapes, known))
