"""The JSON of the ASPLOS 2025 contest on intra-operator parallelism: a labelling problem under a memory limit.

The contest calls a label a *strategy*. Each node has a cost and a usage of memory for each of its strategies, and an
interval of time in which it uses that memory. Each edge has a cost for each pair of strategies, in row-major order.
"""

from __future__ import annotations

import gzip
import io
import json
import math
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.solver.problem import Edge, Memory, Problem
from shardwright.core.system.files import MAX_BYTES

FORBIDDEN = 10**18  # The contest's way to write that a strategy or a pair must not be used.
_GZIP_MAGIC = b"\x1f\x8b"
_ANY_LENGTH = (-1,)


class _Row(NamedTuple):
    """A list of the file's integers, as floats."""

    array: np.ndarray
    subtracted: int  # from each of them


class Instance:
    """A contest's file. `price` and `peak` use its own integers, and so are exact.

    Attributes:
        problem: the same in floats, for the solver.
        floor: what every answer costs at least. It is left out of `problem`, where it would drown the rest.
        limit: on the usage at one time, or None.
    """

    def __init__(self, content: bytes, name: str) -> None:
        self._name = name
        document = _load_json(content, name)
        self._costs = self._find_list(document, "nodes", "costs")
        self._usages = self._find_list(document, "nodes", "usages")
        self._intervals = self._find_list(document, "nodes", "intervals")
        self._pairs = self._find_list(document, "edges", "nodes")
        self._tables = self._find_list(document, "edges", "costs")
        self.limit: int | None = document["problem"].get("usage_limit")
        self._check_lengths_and_limit()

        self.floor = 0
        self._rows: dict[Hashable, _Row] = {}  # One array for equal rows is how the solver finds repetition.
        nodes = [self._read_costs(row, "nodes.costs", i, _ANY_LENGTH) for i, row in enumerate(self._costs)]
        memory = self._read_memory(nodes)
        self.problem = Problem(nodes, self._read_edges(nodes), memory)

    def price(self, labels: Sequence[int]) -> int:
        """The cost of an answer."""
        total = sum(row[label] for row, label in zip(self._costs, labels, strict=True))
        for (u, v), table in zip(self._pairs, self._tables, strict=True):
            total += table[labels[u] * len(self._costs[v]) + labels[v]]
        return total

    def peak(self, labels: Sequence[int]) -> int:
        """The most memory that an answer uses at one time."""
        changes: Counter[int] = Counter()
        for (start, end), usages, label in zip(self._intervals, self._usages, labels, strict=True):
            changes[start] += usages[label]
            changes[max(start, end)] -= usages[label]
        return max(accumulate(changes[time] for time in sorted(changes)), default=0)

    def _find_list(self, document: Any, group: str, key: str) -> list[Any]:
        try:
            found = document["problem"][group][key]
        except (KeyError, TypeError):
            found = None
        if not isinstance(found, list):
            raise ShardingError(f"{self._name} has no list problem.{group}.{key}. Give the contest's JSON.")
        return found

    def _check_lengths_and_limit(self) -> None:
        nodes_agree = len(self._costs) == len(self._usages) == len(self._intervals)
        if not nodes_agree or len(self._pairs) != len(self._tables):
            raise self._format_error("nodes or problem.edges", "the lists of each the same length")
        if self.limit is not None and not _is_below(self.limit, 1 << 64):
            raise self._format_error("usage_limit", "a whole number of 0 or more")

    def _read_memory(self, nodes: Sequence[np.ndarray]) -> Memory:
        """One item for each node."""
        usages = [self._read_row(row, "nodes.usages", i, nodes[i].shape).array for i, row in enumerate(self._usages)]
        intervals = [self._read_row(row, "nodes.intervals", i, (2,)).array for i, row in enumerate(self._intervals)]
        # Only the order of the times matters.
        _, ranks = np.unique(np.array(intervals), return_inverse=True)
        starts, ends = ranks.reshape(-1, 2).T
        limit = np.inf if self.limit is None else float(self.limit)
        # A usage far above the limit overflows all the same when it is cut down, and then sums keep their last digits.
        ceiling = min(2 * limit + 1, FORBIDDEN)
        capped = {id(usage): np.minimum(usage, ceiling) for usage in usages}
        sizes = [capped[id(usage)] for usage in usages]
        items = np.arange(len(nodes))
        return Memory(nodes=items, starts=starts, ends=np.maximum(starts, ends), kinds=items, sizes=sizes, limit=limit)

    def _read_edges(self, nodes: Sequence[np.ndarray]) -> list[Edge]:
        edges = []
        for i, (pair, row) in enumerate(zip(self._pairs, self._tables, strict=True)):
            is_pair = isinstance(pair, list) and len(pair) == 2
            if not is_pair or not all(_is_below(node, len(nodes)) for node in pair):
                raise self._format_error(f"edges.nodes[{i}]", f"two node numbers below {len(nodes)}")
            u, v = pair
            edges.append((u, v, self._read_costs(row, "edges.costs", i, nodes[u].shape + nodes[v].shape)))
        return edges

    def _read_costs(self, row: Any, where: str, index: int, shape: tuple[int, ...]) -> np.ndarray:
        """The costs less the least of them, which is added to `floor`."""
        costs = self._read_row(row, where, index, shape, subtract_least=True)
        self.floor += costs.subtracted
        return costs.array

    def _read_row(self, row: Any, where: str, index: int, shape: tuple[int, ...], subtract_least: bool = False) -> _Row:
        """`row` is what the file has at `problem.{where}[{index}]`."""
        try:
            key = (subtract_least, shape, *row)
            found = self._rows.get(key)
            if found is None:
                found = self._rows[key] = _to_floats(row, shape, subtract_least)
        except (TypeError, ValueError, OverflowError):
            count = "one or more" if shape == _ANY_LENGTH else math.prod(shape)
            raise self._format_error(f"{where}[{index}]", f"a list of {count} whole numbers, none negative") from None
        return found

    def _format_error(self, where: str, wanted: str) -> ShardingError:
        return ShardingError(f"{self._name}: problem.{where} is not as the format asks. Give {wanted}.")


def _load_json(content: bytes, name: str) -> Any:
    """The content may be gzipped."""
    try:
        if content.startswith(_GZIP_MAGIC):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ShardingError(f"{name} holds more than {MAX_BYTES:,} bytes of JSON. Give a smaller problem.")
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise ShardingError(f"{name}:{error.lineno}:{error.colno}: {error.msg}. Give the contest's JSON.") from None
    except (OSError, EOFError, zlib.error, UnicodeError, RecursionError) as error:
        raise ShardingError(f"{name} is damaged or not JSON ({error}). Give the contest's JSON.") from None


def _is_below(number: object, end: int) -> bool:
    """Whether it is a whole number from 0 to just before `end`. True and false are none."""
    return type(number) is int and 0 <= number < end


def _to_floats(row: list[int], shape: tuple[int, ...], subtract_least: bool) -> _Row:
    """What the contest forbids becomes infinite."""
    if set(map(type, row)) != {int} or min(row) < 0:
        raise ValueError("not whole numbers of 0 or more")
    least = min(row) if subtract_least else 0
    if least:
        row = [number - least for number in row]
    array = np.array(row, float).reshape(shape)
    # If the whole row is forbidden, one of its entries must still be chosen.
    forbidden = FORBIDDEN - least if least < FORBIDDEN else FORBIDDEN
    return _Row(np.where(array < forbidden, array, np.inf), least)
