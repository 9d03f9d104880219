"""Arrays whose sharding JAX cannot hold."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.core.ir.types import DTYPES, identity
from shardwright.core.sharding import Sharding, count
from shardwright.jax_runtime import private
from shardwright.jax_runtime.context import on_mesh

_UFUNCS = {
    "sum": "add",
    "product": "multiply",
    "max": "maximum",
    "min": "minimum",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}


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

    def __getattr__(self, name: str) -> Any:
        """One that was put together from a leaf is padded only when `data` is asked for."""
        if name != "data" or "_leaf" not in vars(self):
            raise AttributeError(f"An UnevenArray has no attribute {name!r}. jnp.asarray gives its value as an array.")
        return padded(self._leaf, self.shape, self.sharding)

    @property
    def _held(self) -> Any:
        return self._leaf if "_leaf" in vars(self) else self.data

    @property
    def dtype(self) -> np.dtype:
        return self._held.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def block_until_ready(self) -> UnevenArray:
        jax.block_until_ready(self._held)
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        held = np.asarray(self._held)
        value = held if "_leaf" in vars(self) else _on_host(held, self.shape, self.sharding)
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
        dtype = getattr(self._held, "dtype", None)
        return f"UnevenArray(shape={self.shape}, dtype={dtype}, sharding={str(self.sharding)!r})"


def is_uneven(value: Any) -> bool:
    return type(value) is UnevenArray


def value_of(array: Any) -> Any:
    """An `UnevenArray` as an ordinary one. Anything else stays as it is."""
    if not is_uneven(array):
        return array
    held, shape, sharding = array._held, array.shape, array.sharding
    if "_leaf" in vars(array):
        return held
    if isinstance(held, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, held.dtype)
    if isinstance(held, np.ndarray):
        return _on_host(held, shape, sharding)
    if not isinstance(held, jax.Array):
        return held
    named = jax.typeof(held).sharding if isinstance(held, jax.core.Tracer) else held.sharding
    reduction = sharding.reduction if sharding.partial else None
    if not isinstance(named, NamedSharding) or named.mesh.empty:
        return _on_devices(held, shape, reduction, None)
    with on_mesh(named.mesh):
        return _on_devices(held, shape, reduction, named)


def _on_host(data: np.ndarray, shape: tuple[int, ...], sharding: Sharding) -> np.ndarray:
    unpadded: Any = (..., *map(slice, shape))
    if not sharding.partial:
        return data[unpadded]
    return np.asarray(getattr(np, _UFUNCS[sharding.reduction]).reduce(data[unpadded], axis=0)).astype(data.dtype)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _on_devices(data: jax.Array, shape: tuple[int, ...], reduction: str | None, named: NamedSharding | None) -> Any:
    """Dimensions without padding stay split."""

    def split_as(x: jax.Array, entries: list[Any]) -> jax.Array:
        if named is None or not (named.mesh.are_all_axes_explicit or isinstance(named.mesh, jax.sharding.Mesh)):
            return x
        move = jax.sharding.reshard if named.mesh.are_all_axes_explicit else jax.lax.with_sharding_constraint
        return move(x, NamedSharding(named.mesh, PartitionSpec(*entries)))

    entries = [*(named.spec if named else ()), *[None] * data.ndim][bool(reduction) : data.ndim]
    if reduction == "sum":
        data = data.sum(0, dtype=data.dtype)
    elif reduction:  # Collectives lack some reductions, and lose a NaN in others.
        data = reduce(getattr(jnp, _UFUNCS[reduction]), split_as(data, [None, *entries]))
    entries = [entry if held == size else None for entry, held, size in zip(entries, data.shape, shape, strict=True)]
    return split_as(split_as(data, entries)[tuple(map(slice, shape))], entries)


def padded(value: Any, shape: tuple[int, ...], sharding: Sharding) -> Any:
    """An ordinary array as the `data` of an `UnevenArray`."""
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(value)
        return jax.random.wrap_key_data(padded(words, words.shape, sharding.with_rank(words.ndim)), dtype=value.dtype)
    if not isinstance(value, jax.Array):
        return _padded(np, value, shape, sharding)
    mesh = jax.typeof(value).sharding.mesh
    if mesh.empty:
        return _padded(jnp, value, shape, sharding)
    mesh = mesh if isinstance(value, jax.core.Tracer) else value.sharding.mesh  # type: ignore[attr-defined]
    with on_mesh(mesh):
        if mesh.explicit_axes:
            value = jax.sharding.reshard(value, NamedSharding(mesh, PartitionSpec()))
        return _padded(jnp, value, shape, sharding)


def _padded(xp: Any, value: Any, shape: tuple[int, ...], sharding: Sharding) -> Any:
    if shape:
        value = xp.pad(
            value, [(0, wide - size) for wide, size in zip(sharding.padded_shape(shape), shape, strict=True)]
        )
    if not sharding.partial:
        return value
    dtype = next(name for name in DTYPES if DTYPES[name] == value.dtype)
    rest = xp.full_like(value, identity(sharding.reduction, dtype))
    return xp.stack([value, *[rest] * (count(sharding.partial) - 1)])


@dataclass(frozen=True)
class Padded:
    """It leaves a `jax.jit` as its `data`, and arrives as the `UnevenArray`."""

    array: UnevenArray


class _Flattening(threading.local):
    skips_values = False


_flattening = _Flattening()


def flattened_quickly(tree: Any) -> tuple[list[Any], Any]:
    """As `jax.tree.flatten`, but an `UnevenArray` gives a leaf that is no array. `is_leaf` would cost a call a node."""
    _flattening.skips_values = True
    try:
        return jax.tree_util.tree_flatten(tree)
    finally:
        _flattening.skips_values = False


def _flatten(array: UnevenArray) -> tuple[list[tuple[Any, Any]], Any]:
    leaf = NotImplemented if _flattening.skips_values else value_of(array)
    return [(jax.tree_util.GetAttrKey("data"), leaf)], vars(array).get("_node", (array.shape, array.sharding))


def _unflatten(node: tuple[tuple[int, ...], Sharding], leaves: Any) -> UnevenArray:
    """The leaf may be anything. One of the padded shape is `data`, as in a checkpoint that holds the tiles."""
    (leaf,), (shape, sharding) = leaves, node
    own = getattr(leaf, "shape", shape)
    if own != shape and own == sharding.padded_shape(shape) and not sharding.partial:
        return UnevenArray(leaf, shape, sharding)
    array = object.__new__(UnevenArray)
    vars(array).update(_leaf=leaf, _node=node, shape=own, sharding=sharding)
    return array


private.register_slow_pytree(UnevenArray, _flatten, _unflatten)
jax.tree_util.register_pytree_node(
    Padded,
    lambda outer: ([outer.array.data], (outer.array.shape, outer.array.sharding)),
    lambda node, leaves: UnevenArray(next(iter(leaves)), *node),  # type: ignore[arg-type, return-value]
)
