"""Whether every replica of a result agrees with the result on one device."""

from __future__ import annotations

import jax
import numpy as np

_LEAST_ERROR = 1e-300  # Two large integers may differ, and yet be equal as floats.


def difference(got: object, want: object, tolerance: float | None = None) -> float | None:
    """The largest error as a share of the largest value, or None if that is within `tolerance`.

    Sums in another order round differently, so the default tolerance is the square root of the type's precision.
    Integers must be equal.

    >>> difference([1.0, 3.0], [1.0, 4.0]), difference([1.0, 3.0], [1.0, 4.0], tolerance=0.5)
    (0.25, None)
    """
    expected = np.asarray(want)
    if not jax.dtypes.issubdtype(expected.dtype, np.inexact):
        tolerance = 0.0
    elif tolerance is None:
        tolerance = float(jax.dtypes.finfo(expected.dtype).eps) ** 0.5
    wide = _widen(expected, expected.dtype)
    scale = np.abs(wide[np.isfinite(wide)]).max(initial=0) or 1.0
    if isinstance(got, jax.Array):
        errors = [_error(np.asarray(shard.data), expected[shard.index], scale) for shard in got.addressable_shards]
    else:
        errors = [_error(np.asarray(got), expected, scale)]
    worst = max(errors, default=0.0)
    return worst if worst > tolerance else None


def _widen(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return array.astype(complex if dtype.kind == "c" else float)


def _error(got: np.ndarray, want: np.ndarray, scale: float) -> float:
    """A NaN agrees with a NaN, and is infinitely far from all else."""
    ours = _widen(got, want.dtype)
    theirs = _widen(want, want.dtype)
    differs = (got != want) & ~(np.isnan(ours) & np.isnan(theirs))
    if not differs.any():
        return 0.0
    errors = np.nan_to_num(np.abs(ours[differs] - theirs[differs]), nan=np.inf, posinf=np.inf)
    return max(float(errors.max() / scale), _LEAST_ERROR)
