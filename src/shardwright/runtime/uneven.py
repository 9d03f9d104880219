"""Arrays whose sharding JAX cannot hold."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from shardwright.sharding import Sharding

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class UnevenArray:
    """An array whose tiles are uneven or partial. `np.asarray` gives its value; a call takes it without a copy.

    `data` is the array padded to whole tiles, and what the padding holds is arbitrary. Under a partial sharding it has
    a leading dimension more, for the terms.
    """

    data: Any
    shape: tuple[int, ...] = field(metadata={"static": True})
    sharding: Sharding = field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def block_until_ready(self) -> UnevenArray:
        self.data.block_until_ready()
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        unpadded: Any = (..., *map(slice, self.shape))
        data = np.asarray(self.data)[unpadded]
        if self.sharding.partial:
            data = _UFUNCS[self.sharding.reduction].reduce(data, axis=0).astype(data.dtype)
        return np.array(data, dtype, copy=copy or None)

    def __repr__(self) -> str:
        return f"UnevenArray(shape={self.shape}, dtype={self.dtype}, sharding={str(self.sharding)!r})"
