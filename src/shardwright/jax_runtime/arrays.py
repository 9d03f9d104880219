"""Between JAX's arrays and the plain tensors that a program sees."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.core.ir.program import DEVICE, HOST
from shardwright.jax_runtime.context import on_mesh
from shardwright.jax_runtime.uneven import UnevenArray, is_uneven


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_ordinary(value: Any) -> bool:
    """Whether a program sees it as it is."""
    return not (is_key(value) or isinstance(value, jax.Ref) or getattr(value, "dtype", None) == jax.dtypes.float0)


def raw(arrays: Iterable[Any]) -> list[Any]:
    """Random keys become integers, refs their contents, and float0 booleans."""
    return [array if is_ordinary(array) else _raw(array) for array in arrays]


def _raw(array: Any) -> Any:
    if isinstance(array, jax.Ref):
        return raw([array[...]])[0]
    if not is_key(array):
        return np.zeros(array.shape, bool)
    if not is_uneven(array):
        return jax.random.key_data(array)
    words = jax.random.key_data(array.data)
    return UnevenArray(words, array.shape + words.shape[array.ndim :], array.sharding.with_rank(words.ndim))


def typed(array: Any, like: jax.ShapeDtypeStruct) -> Any:
    """The inverse of `raw`."""
    if like.dtype == jax.dtypes.float0:
        return np.zeros(like.shape, like.dtype)
    if not is_key(like):
        return array
    if not is_uneven(array):
        return jax.random.wrap_key_data(array, dtype=like.dtype)
    sharding = array.sharding.with_dims(array.sharding.dims[: like.ndim])
    return UnevenArray(typed(array.data, like), like.shape, sharding)


def put(array: Any, sharding: NamedSharding) -> jax.Array:
    """What is no `jax.Array`, every process has all of."""
    if isinstance(array, jax.Array) and jax.typeof(array).sharding.spec.unreduced:
        own: Any = array.sharding  # `device_put` takes no such array.
        spec = sharding.spec if own.mesh == sharding.mesh else PartitionSpec()
        with on_mesh(own.mesh):
            array = jax.sharding.reshard(array, NamedSharding(own.mesh, spec))
        return array if spec.unreduced else jax.device_put(array, sharding)
    if isinstance(array, jax.Array):
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(np.shape(array), sharding, np.asarray(array).__getitem__)


def lies_as(array: jax.Array, sharding: NamedSharding) -> bool:
    """A spec may or may not end in dimensions that are whole."""
    own = array.sharding
    if not isinstance(own, NamedSharding) or own == sharding:
        return own == sharding
    longer = (*sharding.spec.partitions, *[None] * array.ndim)[: len(own.spec.partitions)]
    is_padded = len(longer) > len(sharding.spec.partitions)
    return is_padded and own == sharding.update(spec=sharding.spec.update(partitions=longer))


def memory_of(array: Any) -> str:
    """The kind of memory in which an array, a tracer, a shape or an abstract value lies."""
    array = array._held if is_uneven(array) else array
    aval = jax.typeof(array) if isinstance(array, jax.core.Tracer) else array
    if isinstance(aval, jax.core.ShapedArray):
        return HOST if aval.memory_space == jax.memory.Space.Host else DEVICE
    return getattr(getattr(array, "sharding", None), "memory_kind", None) or DEVICE


def space_of(memory: str) -> Any:
    return jax.memory.Space.Device if memory == DEVICE else jax.memory.Space.Host
