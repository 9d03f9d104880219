"""Arrays whose sharding JAX cannot hold. Their padding and their terms never show as part of a value.

>>> array = UnevenArray(np.array([1, 2, 3, 99]), (3,), Sharding.parse("x", {"x": 2}))
>>> value_of(array), jax.tree.leaves(array)
(array([1, 2, 3]), [array([1, 2, 3])])
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import GetAttrKey

from shardwright.core.ir.types import DTYPES, identity
from shardwright.core.sharding import Sharding, count
from shardwright.jax_runtime import private
from shardwright.jax_runtime.context import on_mesh

# Each reduction's name in both NumPy and `jax.numpy`.
_UFUNCS = {
    "sum": "add",
    "product": "multiply",
    "max": "maximum",
    "min": "minimum",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}

# What a pytree's structure keeps of an `UnevenArray`.
_ShapeAndSharding = tuple[tuple[int, ...], Sharding]


@dataclass(frozen=True, eq=False)
class UnevenArray:
    """An array whose tiles are uneven or partial. `np.asarray` gives its value; a call takes it without a copy.

    `data` is the array padded to whole tiles, and what the padding holds is arbitrary. Under a partial sharding it has
    a leading dimension more, for the terms.

    As a pytree it has one leaf, which is its value and not `data`, so a tree map or a norm never sees the padding.
    Making that leaf gathers the uneven dimensions and adds up the terms.
    """

    data: Any
    shape: tuple[int, ...]
    sharding: Sharding

    # One that `_unflatten` made stores its value as `_leaf`, and has no `data` until that is asked for.

    def __getattr__(self, name: str) -> Any:
        if name != "data" or not _stores_value(self):
            raise AttributeError(f"An UnevenArray has no attribute {name!r}. jnp.asarray gives its value as an array.")
        return pad_to_tiles(self._leaf, self.shape, self.sharding)

    @property
    def dtype(self) -> np.dtype:
        """The type of its elements."""
        return stored_array(self).dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions of its value."""
        return len(self.shape)

    def block_until_ready(self) -> UnevenArray:
        """Wait until it has been computed, as for a `jax.Array`."""
        jax.block_until_ready(stored_array(self))
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        value = np.asarray(stored_array(self))
        if not _stores_value(self):
            value = _value_on_host(value, self.shape, self.sharding)
        return np.array(value, dtype, copy=copy or None)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(value_of(self))

    def __bool__(self) -> bool:
        return bool(value_of(self))

    def __eq__(self, other: object) -> Any:
        return value_of(self) == value_of(other)

    def __ne__(self, other: object) -> Any:
        return value_of(self) != value_of(other)

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        dtype = getattr(stored_array(self), "dtype", None)
        return f"UnevenArray(shape={self.shape}, dtype={dtype}, sharding={str(self.sharding)!r})"


def is_uneven(value: object) -> bool:
    return type(value) is UnevenArray


def _stores_value(array: UnevenArray) -> bool:
    return "_leaf" in vars(array)


def stored_array(array: Any) -> Any:
    """What an `UnevenArray` has in memory, be it padded or not. Nothing is computed. Anything else stays as it is."""
    if not isinstance(array, UnevenArray):
        return array
    return array._leaf if _stores_value(array) else array.data


def value_of(array: Any) -> Any:
    """An `UnevenArray` as an ordinary one. Anything else stays as it is."""
    if type(array) is not UnevenArray:
        return array
    if _stores_value(array):
        return array._leaf
    data = array.data
    if isinstance(data, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, data.dtype)
    if isinstance(data, np.ndarray):
        return _value_on_host(data, array.shape, array.sharding)
    if not isinstance(data, jax.Array):
        return data
    named = jax.typeof(data).sharding if isinstance(data, jax.core.Tracer) else data.sharding
    reduction = array.sharding.reduction if array.sharding.partial else None
    if not isinstance(named, NamedSharding) or named.mesh.empty:
        return _value_on_devices(data, array.shape, reduction, None)
    with on_mesh(named.mesh):
        return _value_on_devices(data, array.shape, reduction, named)


def _value_on_host(data: np.ndarray, shape: tuple[int, ...], sharding: Sharding) -> np.ndarray:
    unpadded = data[(..., *map(slice, shape))]  # type: ignore[index, arg-type]
    if not sharding.partial:
        return unpadded
    combine = getattr(np, _UFUNCS[sharding.reduction])
    return np.asarray(combine.reduce(unpadded, axis=0)).astype(data.dtype)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _value_on_devices(
    data: jax.Array, shape: tuple[int, ...], reduction: str | None, named: NamedSharding | None
) -> jax.Array:
    """`named` is the sharding of `data`, if it has one. Dimensions without padding stay split."""
    entries = list(named.spec) if named else []
    entries += [None] * (data.ndim - len(entries))
    if reduction:
        entries.pop(0)
    if reduction == "sum":
        data = data.sum(0, dtype=data.dtype)
    elif reduction:  # Collectives lack some reductions, and lose a NaN in others. So the terms are gathered.
        terms = _constrain(data, [None, *entries], named)
        data = reduce(getattr(jnp, _UFUNCS[reduction]), terms)
    entries = [entry if wide == size else None for entry, wide, size in zip(entries, data.shape, shape, strict=True)]
    unpadded = _constrain(data, entries, named)[tuple(map(slice, shape))]
    return _constrain(unpadded, entries, named)


def _constrain(x: jax.Array, entries: Sequence[object], like: NamedSharding | None) -> jax.Array:
    """Split `x` by the entries of a spec on the mesh of `like`, where JAX has a way to."""
    if like is None:
        return x
    if like.mesh.are_all_axes_explicit:
        return jax.sharding.reshard(x, NamedSharding(like.mesh, PartitionSpec(*entries)))
    if isinstance(like.mesh, jax.sharding.Mesh):
        return jax.lax.with_sharding_constraint(x, NamedSharding(like.mesh, PartitionSpec(*entries)))
    return x


def pad_to_tiles(value: Any, shape: tuple[int, ...], sharding: Sharding) -> Any:
    """An ordinary array as the `data` of an `UnevenArray`."""
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(value)
        words = pad_to_tiles(words, words.shape, sharding.with_rank(words.ndim))
        return jax.random.wrap_key_data(words, dtype=value.dtype)
    if not isinstance(value, jax.Array):
        return _pad_with(np, value, shape, sharding)
    mesh = jax.typeof(value).sharding.mesh
    if mesh.empty:
        return _pad_with(jnp, value, shape, sharding)
    if not isinstance(value, jax.core.Tracer):
        mesh = value.sharding.mesh  # type: ignore[attr-defined]
    with on_mesh(mesh):
        if mesh.explicit_axes:
            value = jax.sharding.reshard(value, NamedSharding(mesh, PartitionSpec()))
        return _pad_with(jnp, value, shape, sharding)


def _pad_with(numpy: ModuleType, value: Any, shape: tuple[int, ...], sharding: Sharding) -> Any:
    """Under a partial sharding the value is the first term, and the others are the reduction's identity."""
    if shape:
        widths = [(0, wide - size) for wide, size in zip(sharding.padded_shape(shape), shape, strict=True)]
        value = numpy.pad(value, widths)
    if not sharding.partial:
        return value
    dtype = next(name for name in DTYPES if DTYPES[name] == value.dtype)
    neutral = numpy.full_like(value, identity(sharding.reduction, dtype))
    return numpy.stack([value] + [neutral] * (count(sharding.partial) - 1))


# As a pytree.


class _Flattening(threading.local):
    skips_values = False


_flattening = _Flattening()


def flatten_without_values(tree: object) -> tuple[list[Any], Any]:
    """As `jax.tree.flatten`, but an `UnevenArray` gives a leaf that is no array. `is_leaf` would cost a call a node."""
    _flattening.skips_values = True
    try:
        return jax.tree_util.tree_flatten(tree)
    finally:
        _flattening.skips_values = False


def _flatten(array: UnevenArray) -> tuple[list[tuple[GetAttrKey, object]], _ShapeAndSharding]:
    leaf = NotImplemented if _flattening.skips_values else value_of(array)
    # A tree map must keep the structure, even if it changes the leaf's shape.
    node = vars(array).get("_node", (array.shape, array.sharding))
    return [(GetAttrKey("data"), leaf)], node


def _unflatten(node: _ShapeAndSharding, leaves: Iterable[object]) -> UnevenArray:
    """The leaf may be anything. One of the padded shape is `data`, as in a checkpoint that holds the tiles."""
    (leaf,) = leaves
    shape, sharding = node
    leaf_shape = getattr(leaf, "shape", shape)
    if leaf_shape != shape and leaf_shape == sharding.padded_shape(shape) and not sharding.partial:
        return UnevenArray(leaf, shape, sharding)
    array = object.__new__(UnevenArray)
    vars(array).update(_leaf=leaf, _node=node, shape=leaf_shape, sharding=sharding)
    return array


@dataclass(frozen=True)
class Padded:
    """It leaves a `jax.jit` as its `data`, and arrives as the `UnevenArray`."""

    array: UnevenArray


def _flatten_padded(padded: Padded) -> tuple[list[object], _ShapeAndSharding]:
    return [padded.array.data], (padded.array.shape, padded.array.sharding)


def _unflatten_padded(node: _ShapeAndSharding, leaves: Iterable[object]) -> Any:
    (data,) = leaves
    return UnevenArray(data, *node)


private.register_slow_pytree(UnevenArray, _flatten, _unflatten)
jax.tree_util.register_pytree_node(Padded, _flatten_padded, _unflatten_padded)
