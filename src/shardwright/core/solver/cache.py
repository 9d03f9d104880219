"""Arithmetic on arrays that is done once for equal operands, as those of repeated layers are.

>>> cache = ArrayCache()
>>> cache.apply(np.negative, np.ones(2)) is cache.apply(np.subtract, np.zeros(2), np.ones(2))
True
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np


class ArrayCache:
    """Gives one read-only array for each content, so that identity can stand for equality."""

    def __init__(self) -> None:
        self._by_content: dict[Hashable, np.ndarray] = {}
        self._by_call: dict[Hashable, np.ndarray] = {}
        self._operands: list[np.ndarray] = []  # They are kept alive, since a freed array's id could be used again.

    def apply(self, function: Callable[..., np.ndarray], *operands: np.ndarray) -> np.ndarray:
        """`function(*operands)`, computed only the first time that these very objects are given."""
        call = (function, *map(id, operands))
        result = self._by_call.get(call)
        if result is None:
            result = self._by_call[call] = self._intern(function(*operands))
            self._operands.extend(operands)
        return result

    def _intern(self, array: np.ndarray) -> np.ndarray:
        data = array.tobytes()
        content = (array.dtype.char, array.shape, data)
        if content not in self._by_content:
            self._by_content[content] = np.frombuffer(data, array.dtype).reshape(array.shape)
        return self._by_content[content]
