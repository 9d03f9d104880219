"""The inner loops of the search under a limit. Numba compiles them on first use, and keeps the result on disk.

They use only scalar code and allocate nothing, which keeps that compilation short. `flat.py` describes the arrays.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit
from numpy import inf, ndarray


def kernel(function: Callable[..., Any]) -> Any:
    compiled = njit(error_model="numpy", _nrt=False, fastmath={"nnan", "nsz"})(function)
    with suppress(RuntimeError):  # No folder can be written, so each process compiles.
        compiled.enable_caching()
    return compiled


@kernel
def spread(out: ndarray, costs: ndarray, tables: ndarray, t: int, a: int, b: int, least: ndarray) -> None:
    """For each label of `out`, add the least that one of `costs` comes to together with it. `least` is scratch."""
    n = len(out)
    if b == 1:  # Either way, the inner loop runs along memory.
        for j in range(n):
            least[j] = inf
        for i in range(len(costs)):
            row, own = tables[t + i * a : t + i * a + n], costs[i]
            for j in range(n):
                least[j] = own + row[j] if own + row[j] < least[j] else least[j]
        for j in range(n):
            out[j] += least[j]
        return
    for j in range(n):
        row, own = tables[t + j * b : t + j * b + len(costs)], inf
        for i in range(len(costs)):
            own = costs[i] + row[i] if costs[i] + row[i] < own else own
        out[j] += own


@kernel
def pick(costs: ndarray, at: int, k: int, tables: ndarray, t: int, a: int, usual: int) -> int:
    """The cheapest label beside one column of a table. `usual` wins a tie."""
    best = usual
    for i in range(k):
        if costs[at + i] + tables[t + i * a] < costs[at + best] + tables[t + best * a]:
            best = i
    return best


@kernel
def weigh(out: ndarray, first: ndarray, nodes: ndarray, items: ndarray, sizes: ndarray, paid: ndarray) -> None:
    """Add what each label pays for memory. `paid` is the running sum of the prices."""
    for i in range(len(nodes)):
        price, at = paid[items[i, 1]] - paid[items[i, 0]], first[nodes[i]]
        for a in range(first[nodes[i] + 1] - at):
            out[at + a] += price * sizes[items[i, 2] + a]


@kernel
def eliminate(costs: ndarray, first: ndarray, tables: ndarray, steps: ndarray, row: ndarray, spare: ndarray) -> None:
    for s in range(len(steps)):
        u, v, w, old, new = steps[s, 0], steps[s, 1], steps[s, 5], steps[s, 9], steps[s, 12]
        at, k, m = first[u], first[u + 1] - first[u], first[v + 1] - first[v]
        if w < 0:
            spread(
                costs[first[v] : first[v + 1]], costs[at : at + k], tables, steps[s, 2], steps[s, 3], steps[s, 4], spare
            )
            continue
        n = first[w + 1] - first[w]
        for j in range(m):
            for i in range(k):
                row[i] = costs[at + i] + tables[steps[s, 2] + i * steps[s, 3] + j * steps[s, 4]]
            for i in range(n):
                tables[new + j * n + i] = 0.0 if old < 0 else tables[old + j * steps[s, 10] + i * steps[s, 11]]
            spread(tables[new + j * n : new + j * n + n], row[:k], tables, steps[s, 6], steps[s, 7], steps[s, 8], spare)


@kernel
def expand(labels: ndarray, costs: ndarray, first: ndarray, tables: ndarray, steps: ndarray, row: ndarray) -> None:
    for s in range(len(steps) - 1, -1, -1):
        u, w = steps[s, 0], steps[s, 5]
        k = first[u + 1] - first[u]
        for i in range(k):
            row[i] = costs[first[u] + i]
            if w >= 0:
                row[i] += tables[steps[s, 6] + i * steps[s, 7] + labels[w] * steps[s, 8]]
        column = steps[s, 2] + labels[steps[s, 1]] * steps[s, 4]
        labels[u] = pick(row, first[0], k, tables, column, steps[s, 3], labels[u])


@kernel
def sweep(
    labels: ndarray,
    costs: ndarray,
    first: ndarray,
    tables: ndarray,
    order: ndarray,
    starts: ndarray,
    links: ndarray,
    messages: ndarray,
    slots: ndarray,
    belief: ndarray,
    row: ndarray,
    spare: ndarray,
    direction: int,
) -> float:
    """One pass of TRW-S over the nodes `order`, which also labels them. Returns the lower bound.

    `slots` gives for each link where its incoming and its outgoing message lie.
    """
    bound = 0.0
    for u in order:
        k, ahead = first[u + 1] - first[u], 0
        for i in range(k):
            belief[i] = row[i] = costs[first[u] + i]
        for e in range(starts[u], starts[u + 1]):
            later = (links[e, 0] - u) * direction > 0
            ahead += later
            column = links[e, 1] + labels[links[e, 0]] * links[e, 3]
            for i in range(k):
                belief[i] += messages[slots[e, 0] + i]
                row[i] += messages[slots[e, 0] + i] if later else tables[column + i * links[e, 2]]
        least = inf
        for i in range(k):
            least = belief[i] if belief[i] < least else least
            labels[u] = i if row[i] < row[labels[u]] else labels[u]
        bound += least
        behind = starts[u + 1] - starts[u] - ahead
        for e in range(starts[u], starts[u + 1]):
            v, to = links[e, 0], slots[e, 1]
            if (v - u) * direction > 0:
                n = first[v + 1] - first[v]
                for i in range(k):
                    row[i] = (belief[i] - least) / (ahead if ahead > behind else behind) - messages[slots[e, 0] + i]
                for j in range(n):
                    messages[to + j] = 0.0
                spread(messages[to : to + n], row[:k], tables, links[e, 1], links[e, 2], links[e, 3], spare)
                floor = inf
                for j in range(n):
                    floor = messages[to + j] if messages[to + j] < floor else floor
                for j in range(n):
                    messages[to + j] -= floor
                bound += floor
    return bound


@kernel
def forests(
    labels: ndarray,
    costs: ndarray,
    first: ndarray,
    tables: ndarray,
    roots: ndarray,
    starts: ndarray,
    links: ndarray,
    size: int,
    work: ndarray,
    spare: ndarray,
) -> None:
    """Grow trees of up to `size` nodes that touch no other, and give each its best labels while the rest stay.

    `costs` is used up. `work` starts as zeros, with three rows: the trees' nodes in order, how many neighbours in a
    tree each node has (-1 once it is in one), and the link to each node's parent.
    """
    end = 0
    for root in roots:
        if work[1, root] != 0:
            continue
        begin = head = end
        stack = end + 1
        work[0, end], work[2, root] = root, -1
        while head < stack and end - begin < size:  # Candidates wait behind the nodes that were taken.
            u = work[0, head]
            head += 1
            if u != root and work[1, u] != 1:
                continue
            work[0, end], work[1, u] = u, -1
            end += 1
            count = starts[u + 1] - starts[u]
            for turn in range(count):
                e = starts[u] + (turn + root) % count
                v = links[e, 0]
                if work[1, v] < 0:
                    work[2, u] = e
                else:
                    work[1, v] += 1
                    if work[1, v] == 1:
                        work[0, stack] = v
                        stack += 1
    for position in range(end - 1, -1, -1):
        u = work[0, position]
        at, k = first[u], first[u + 1] - first[u]
        for e in range(starts[u], starts[u + 1]):
            if work[1, links[e, 0]] >= 0:
                column = links[e, 1] + labels[links[e, 0]] * links[e, 3]
                for i in range(k):
                    costs[at + i] += tables[column + i * links[e, 2]]
        e = work[2, u]
        if e >= 0:
            v = links[e, 0]
            spread(
                costs[first[v] : first[v + 1]], costs[at : at + k], tables, links[e, 1], links[e, 2], links[e, 3], spare
            )
    for position in range(end):
        u = work[0, position]
        e = work[2, u]
        column = stride = 0
        if e >= 0:
            column, stride = links[e, 1] + labels[links[e, 0]] * links[e, 3], links[e, 2]
        labels[u] = pick(costs, first[u], first[u + 1] - first[u], tables, column, stride, labels[u])


@kernel
def adopt(
    labels: ndarray,
    other: ndarray,
    members: ndarray,
    groups: ndarray,
    wanted: ndarray,
    starts: ndarray,
    items: ndarray,
    sizes: ndarray,
    excess: ndarray,
    change: ndarray,
) -> None:
    """Take the `other` labels for one group of nodes after another, if that lessens the overflow.

    A group that is `wanted` 1 is also taken if the overflow stays the same, and one wanted 2 always.
    """
    for g in range(len(groups)):
        low, high = len(excess), 0
        for m in range(groups[g, 0], groups[g, 1]):
            u = members[m]
            for i in range(starts[u], starts[u + 1]):
                more = sizes[items[i, 2] + other[u]] - sizes[items[i, 2] + labels[u]]
                if more != 0:
                    change[items[i, 0]] += more
                    change[items[i, 1]] -= more
                    low, high = items[i, 0] if items[i, 0] < low else low, items[i, 1] if items[i, 1] > high else high
        worse = more = 0.0
        for t in range(low, high):
            more += change[t]
            worse += (excess[t] + more if excess[t] + more > 0 else 0.0) - (excess[t] if excess[t] > 0 else 0.0)
        taken, more = worse < 0 or wanted[g] > (worse > 0), 0.0
        for t in range(low, high):
            more += change[t] * taken
            excess[t] += more
            change[t] = 0.0
        change[high] = 0.0
        for m in range(groups[g, 0], groups[g, 1] if taken else 0):
            labels[members[m]] = other[members[m]]
