"""What to keep and what to compute again, given a price on each kept value: a minimum cut.

The side of the sink has what exists later. An op there is computed again, and pays its time. A value there whose op is
not there is kept, and pays its price. An op there needs its operands there, as the later ops need theirs. A
comparison with a maximum takes that maximum along.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from shardwright.core.fit.extremes import ops_between
from shardwright.core.ir import Op, Value

# SciPy's capacities are 32-bit integers. Keeping all that is needed costs the first, and no edge more than the second.
_UNITS = 1 << 27
_UNCUTTABLE = 1 << 29

_SOURCE = 0
_SINK = 1


class Choice(NamedTuple):
    recomputed: set[Op]
    kept: list[Value]  # with those that cost nothing


def choose(
    needed: Collection[Value],
    producers: Mapping[Value, Op],
    seconds: Callable[[Op], float],
    price: Callable[[Value], float],
) -> Choice:
    """`seconds` is infinite for an op that cannot be computed again, and `price` 0 for a value that is there anyway."""
    from scipy.sparse import csr_array  # It takes a while to load.
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    nodes: dict[Value | Op, int] = {value: number for number, value in enumerate(needed, 2)}
    edges = [(node, _SINK, math.inf) for node in nodes.values()]
    values = list(needed)

    def node_of(op: Op) -> int:
        if op not in nodes:
            nodes[op] = len(nodes) + 2
            edges.append((_SOURCE, nodes[op], seconds(op)))
            for operand in dict.fromkeys(op.inputs):
                if operand not in nodes:
                    nodes[operand] = len(nodes) + 2
                    values.append(operand)
                edges.append((nodes[operand], nodes[op], math.inf))
            for other in ops_between(op, producers):
                edges.append((node_of(other), nodes[op], math.inf))
        return nodes[op]

    for value in values:
        if not (value_price := price(value)):
            continue
        op = producers.get(value)
        source = _SOURCE if op is None or seconds(op) == math.inf else node_of(op)
        edges.append((source, nodes[value], value_price))

    total = sum(map(price, needed))
    if not total:
        return Choice(set(), list(needed))
    tails, heads, costs = map(np.array, zip(*edges, strict=True))
    capacities = np.ceil(np.minimum(costs * (_UNITS / total), _UNCUTTABLE)).astype(np.int32)
    graph = csr_array((capacities, (tails, heads)), shape=(len(nodes) + 2,) * 2)
    residual = (graph - maximum_flow(graph, _SOURCE, _SINK).flow) > 0
    later = set(breadth_first_order(residual.T.tocsr(), _SINK, return_predecessors=False).tolist())
    recomputed = {op for op, node in nodes.items() if isinstance(op, Op) and node in later}
    kept = [value for value in values if nodes[value] in later and producers.get(value) not in recomputed]
    return Choice(recomputed, kept)
