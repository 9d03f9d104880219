"""Between JAX's arrays and the plain tensors that a program sees.

An "array" here may also be a tracer, a ref, a NumPy array, a Python number or an `UnevenArray`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.core.ir.program import DEVICE, HOST
from shardwright.jax_runtime.context import on_mesh
from shardwright.jax_runtime.uneven import UnevenArray, is_uneven, stored_array


def is_ordinary(value: object) -> bool:
    """Whether a program sees it as it is."""
    return not (_is_key(value) or isinstance(value, jax.Ref) or getattr(value, "dtype", None) == jax.dtypes.float0)


def _is_key(value: object) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def to_tensors(arrays: Iterable[object]) -> list[Any]:
    """The arrays as a program sees them: random keys become integers, refs their contents, and float0 booleans."""
    return [array if is_ordinary(array) else _to_tensor(array) for array in arrays]


def _to_tensor(array: Any) -> object:
    if isinstance(array, jax.Ref):
        contents = array[...]
        return contents if is_ordinary(contents) else _to_tensor(contents)
    if not _is_key(array):
        return np.zeros(array.shape, bool)
    if not is_uneven(array):
        return jax.random.key_data(array)
    words = jax.random.key_data(array.data)
    return UnevenArray(words, array.shape + words.shape[array.ndim :], array.sharding.with_rank(words.ndim))


def from_tensor(array: Any, like: jax.ShapeDtypeStruct) -> Any:
    """A program's result with the element type of `like`: the inverse of `to_tensors`."""
    if like.dtype == jax.dtypes.float0:
        return np.zeros(like.shape, like.dtype)
    if not _is_key(like):
        return array
    if not is_uneven(array):
        return jax.random.wrap_key_data(array, dtype=like.dtype)
    sharding = array.sharding.with_dims(array.sharding.dims[: like.ndim])
    return UnevenArray(from_tensor(array.data, like), like.shape, sharding)


def put(array: Any, sharding: NamedSharding) -> jax.Array:
    """As `jax.device_put`, for any array. What is no `jax.Array`, every process must have all of."""
    if not isinstance(array, jax.Array):
        return jax.make_array_from_callback(np.shape(array), sharding, np.asarray(array).__getitem__)
    if jax.typeof(array).sharding.spec.unreduced:  # `device_put` takes no such array.
        mesh = array.sharding.mesh  # type: ignore[attr-defined]
        spec = sharding.spec if mesh == sharding.mesh else PartitionSpec()
        with on_mesh(mesh):
            array = jax.sharding.reshard(array, NamedSharding(mesh, spec))
        if spec.unreduced:
            return array
    return jax.device_put(array, sharding)


def has_sharding(array: jax.Array, sharding: NamedSharding) -> bool:
    """The array's own spec may go on with dimensions that are whole."""
    actual = array.sharding
    if actual == sharding:
        return True
    if not isinstance(actual, NamedSharding):
        return False
    missing = len(actual.spec.partitions) - len(sharding.spec.partitions)
    if missing <= 0:
        return False
    longer = sharding.spec.update(partitions=(*sharding.spec.partitions, *[None] * missing))
    return actual == sharding.update(spec=longer)


def memory_of(array: object) -> str:
    """The kind of memory in which an array, a shape or an abstract value lies."""
    array = stored_array(array)
    aval = jax.typeof(array) if isinstance(array, jax.core.Tracer) else array
    if isinstance(aval, jax.core.ShapedArray):
        return HOST if aval.memory_space == jax.memory.Space.Host else DEVICE
    sharding = getattr(array, "sharding", None)
    return getattr(sharding, "memory_kind", None) or DEVICE


def space_of(memory: str) -> Any:
    """A kind of memory as JAX's types name it."""
    return jax.memory.Space.Device if memory == DEVICE else jax.memory.Space.Host
