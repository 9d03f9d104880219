"""The JSON of the ASPLOS 2025 contest on intra-operator parallelism: a labelling problem under a memory limit."""

from __future__ import annotations

import gzip
import io
import json
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.solver.problem import Memory, Problem
from shardwright.core.system.files import MAX_BYTES

FORBIDDEN = 10**18  # The contest's way to write that a strategy or a pair must not be used.


class Instance:
    """`problem` has floats, for the solver. `price` and `peak` use the file's own integers."""

    def __init__(self, content: bytes, name: str) -> None:
        self.name, self._arrays = name, dict[tuple[Any, ...], tuple[np.ndarray, int]]()
        self.floor = 0  # what every answer costs at least. It is left out of `problem`, where it would drown the rest
        try:
            if content.startswith(b"\x1f\x8b"):
                content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES:
                raise ShardingError(f"{name} holds more than {MAX_BYTES:,} bytes of JSON. Give a smaller problem.")
            top = json.loads(content)
        except json.JSONDecodeError as error:
            raise ShardingError(f"{name}:{error.lineno}:{error.colno}: {error.msg}. Give the contest's JSON.") from None
        except (OSError, EOFError, zlib.error, UnicodeError, RecursionError) as error:
            raise ShardingError(f"{name} is damaged or not JSON ({error}). Give the contest's JSON.") from None
        self.costs, self.usages, self.intervals = (
            self._list(top, "nodes", k) for k in ("costs", "usages", "intervals")
        )
        self.pairs, self.tables = (self._list(top, "edges", key) for key in ("nodes", "costs"))
        self.limit = top["problem"].get("usage_limit")
        self.problem = self._problem()

    def _list(self, top: Any, group: str, key: str) -> list[Any]:
        try:
            found = top["problem"][group][key]
        except (KeyError, TypeError):
            found = None
        if not isinstance(found, list):
            raise ShardingError(f"{self.name} has no list problem.{group}.{key}. Give the contest's JSON.")
        return found

    def _refuse(self, where: str, wanted: str) -> ShardingError:
        return ShardingError(f"{self.name}: problem.{where} is not as the format asks. Give {wanted}.")

    def _array(self, row: Any, where: str, i: int, shape: tuple[int, ...]) -> np.ndarray:
        """One array for equal rows, which is how the solver finds repetition."""
        try:
            if (key := (is_cost := where.endswith("costs"), shape, *row)) not in self._arrays:
                if set(map(type, row)) != {int} or min(row) < 0:
                    raise TypeError
                least = min(row) * is_cost
                array = np.array([number - least for number in row] if least else row, float).reshape(shape)
                self._arrays[key] = np.where(array < FORBIDDEN - least * (least < FORBIDDEN), array, np.inf), least
            array, least = self._arrays[key]
            self.floor += least
            return array
        except (TypeError, ValueError, OverflowError):
            count = "one or more" if shape == (-1,) else int(np.prod(shape))
            raise self._refuse(f"{where}[{i}]", f"a list of {count} whole numbers, none negative") from None

    def _problem(self) -> Problem:
        if not len(self.costs) == len(self.usages) == len(self.intervals) or len(self.pairs) != len(self.tables):
            raise self._refuse("nodes or problem.edges", "the lists of each the same length")
        if self.limit is not None and (type(self.limit) is not int or not 0 <= self.limit < 1 << 64):
            raise self._refuse("usage_limit", "a whole number of 0 or more")
        nodes = [self._array(row, "nodes.costs", i, (-1,)) for i, row in enumerate(self.costs)]
        sizes = [self._array(row, "nodes.usages", i, nodes[i].shape) for i, row in enumerate(self.usages)]
        times = np.array([self._array(row, "nodes.intervals", i, (2,)) for i, row in enumerate(self.intervals)])
        edges = []
        for i, (pair, row) in enumerate(zip(self.pairs, self.tables, strict=True)):
            if not (
                isinstance(pair, list) and len(pair) == 2 and all(type(u) is int and 0 <= u < len(nodes) for u in pair)
            ):
                raise self._refuse(f"edges.nodes[{i}]", f"two node numbers below {len(nodes)}")
            u, v = pair
            edges.append((u, v, self._array(row, "edges.costs", i, nodes[u].shape + nodes[v].shape)))
        limit = np.inf if self.limit is None else float(self.limit)
        starts, ends = np.unique(times, return_inverse=True)[1].reshape(-1, 2).T
        capped = {id(size): np.minimum(size, min(2 * limit + 1, FORBIDDEN)) for size in sizes}
        every = np.arange(len(nodes))
        return Problem(
            nodes, edges, Memory(every, starts, np.maximum(starts, ends), every, [capped[id(s)] for s in sizes], limit)
        )

    def price(self, labels: Sequence[int]) -> int:
        on_edges = (
            row[labels[u] * len(self.costs[v]) + labels[v]] for (u, v), row in zip(self.pairs, self.tables, strict=True)
        )
        return sum(on_edges) + sum(row[label] for row, label in zip(self.costs, labels, strict=True))

    def peak(self, labels: Sequence[int]) -> int:
        changes: Counter[int] = Counter()
        for (start, end), row, label in zip(self.intervals, self.usages, labels, strict=True):
            changes[start] += row[label]
            changes[max(start, end)] -= row[label]
        return max(accumulate(changes[time] for time in sorted(changes)), default=0)
