"""Whether every replica of a result agrees with the result on one device."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np


def difference(got: Any, want: Any, tolerance: float | None = None) -> float | None:
    """The largest error as a share of the largest value, or None if that is within `tolerance`.

    Sums in another order round differently, so the default tolerance is the square root of the type's precision.
    """
    want = np.asarray(want)
    sharded = isinstance(got, jax.Array)
    pieces = [(np.asarray(s.data), s.index) for s in got.addressable_shards] if sharded else [(np.asarray(got), ())]
    inexact = jax.dtypes.issubdtype(want.dtype, np.inexact)
    if tolerance is None or not inexact:
        tolerance = float(jax.dtypes.finfo(want.dtype).eps) ** 0.5 if inexact else 0.0
    wide = complex if want.dtype.kind == "c" else float
    whole = want.astype(wide)
    scale, worst = np.abs(whole[np.isfinite(whole)]).max(initial=0) or 1.0, 0.0
    for piece, index in pieces:
        ours, theirs = piece.astype(wide), whole[index]
        differs = (piece != want[index]) & ~(np.isnan(ours) & np.isnan(theirs))
        if differs.any():
            errors = np.nan_to_num(np.abs(ours[differs] - theirs[differs]), nan=np.inf, posinf=np.inf)
            worst = max(worst, float(errors.max() / scale), 1e-300)
    return worst if worst > tolerance else None
