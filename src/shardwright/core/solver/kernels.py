"""The inner loops of the search under a limit. Numba compiles them on first use, and keeps the result on disk.

They use only scalar code and allocate nothing, which keeps that compilation short. So they write their results into
their first arguments, and the caller lends them scratch arrays, each as long as the most labels that a node has.

`flat.py` describes `costs`, `first`, `tables`, links and items. `starts` says where each node's links or items begin.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from numba import njit
from numpy import inf, ndarray

Function = TypeVar("Function", bound=Callable[..., object])

# No check for division by zero, no counting of references, and no care for NaN or the sign of zero. Sums keep their
# order, so the results do not depend on the width of the processor's vectors.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "fastmath": {"nnan", "nsz"}, "no_cfunc_wrapper": True}

IN_TREE = -1  # in `grow_forest`'s count of contacts

# When `adopt_parts` takes a part, by what that does to the overflow.
IF_LESS = 0
IF_NO_MORE = 1
ALWAYS = 2


def _kernel(function: Function) -> Function:
    compiled = njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # No folder can be written, so each process compiles.
        compiled.enable_caching()
    return compiled


def _subroutine(function: Function) -> Function:
    """Only kernels can call it. That spares compiling a way in from Python."""
    return njit(**_OPTIONS, no_cpython_wrapper=True)(function)


@_kernel
def add_min_plus(
    out: ndarray, costs: ndarray, tables: ndarray, offset: int, stride: int, out_stride: int, scratch: ndarray
) -> None:
    """Add to each `out[j]` the least, over i, of `costs[i] + tables[offset + i * stride + j * out_stride]`.

    One of the strides must be 1. Either way the inner loop runs along memory, and has no branch, so it is vectorised.
    """
    if out_stride == 1:
        for j in range(len(out)):
            scratch[j] = inf
        for i in range(len(costs)):
            cost = costs[i]
            start = offset + i * stride
            row = tables[start : start + len(out)]
            for j in range(len(out)):
                total = cost + row[j]
                scratch[j] = total if total < scratch[j] else scratch[j]
        for j in range(len(out)):
            out[j] += scratch[j]
    else:
        for j in range(len(out)):
            start = offset + j * out_stride
            column = tables[start : start + len(costs)]
            least = inf
            for i in range(len(costs)):
                total = costs[i] + column[i]
                least = total if total < least else least
            out[j] += least


@_subroutine
def _cheapest_label(costs: ndarray, tables: ndarray, column: int, stride: int, current: int) -> int:
    """The label i with the least `costs[i] + tables[column + i * stride]`. The `current` one wins a tie."""
    best = current
    for i in range(len(costs)):
        if costs[i] + tables[column + i * stride] < costs[best] + tables[column + best * stride]:
            best = i
    return best


@_kernel
def add_rent(rent: ndarray, first: ndarray, items: ndarray, sizes: ndarray, price_sums: ndarray) -> None:
    """Add what each label pays for its items. `price_sums[t]` is the sum of the prices of the moments before t."""
    for i in range(len(items)):
        item = items[i]
        price = price_sums[item.end] - price_sums[item.start]
        start = first[item.node]
        for label in range(first[item.node + 1] - start):
            rent[start + label] += price * sizes[item.offset + label]


@_kernel
def eliminate(costs: ndarray, tables: ndarray, first: ndarray, steps: ndarray, row: ndarray, scratch: ndarray) -> None:
    """Move the cost of each step's node onto its neighbours. A step is a `relaxation.Step`; `row` is scratch too."""
    for s in range(len(steps)):
        step = steps[s]
        left = step.left
        right = step.right
        old = step.old
        own = costs[first[step.node] : first[step.node + 1]]
        left_costs = costs[first[left.other] : first[left.other + 1]]
        if right.other < 0:
            add_min_plus(left_costs, own, tables, left.offset, left.stride, left.other_stride, scratch)
            continue
        width = first[right.other + 1] - first[right.other]
        for j in range(len(left_costs)):
            for i in range(len(own)):
                row[i] = own[i] + tables[left.offset + i * left.stride + j * left.other_stride]
            start = step.new_offset + j * width
            new_row = tables[start : start + width]
            for k in range(width):
                new_row[k] = 0.0 if old.other < 0 else tables[old.offset + j * old.stride + k * old.other_stride]
            add_min_plus(new_row, row[: len(own)], tables, right.offset, right.stride, right.other_stride, scratch)


@_kernel
def expand(labels: ndarray, costs: ndarray, tables: ndarray, first: ndarray, steps: ndarray, row: ndarray) -> None:
    """Label the nodes that `eliminate` removed, last first, each by its neighbours' labels. `row` is scratch."""
    for s in range(len(steps) - 1, -1, -1):
        step = steps[s]
        u = step.node
        left = step.left
        right = step.right
        count = first[u + 1] - first[u]
        for i in range(count):
            row[i] = costs[first[u] + i]
            if right.other >= 0:
                row[i] += tables[right.offset + i * right.stride + labels[right.other] * right.other_stride]
        column = left.offset + labels[left.other] * left.other_stride
        labels[u] = _cheapest_label(row[:count], tables, column, left.stride, labels[u])


@_subroutine
def _write_message(
    message: ndarray, costs: ndarray, tables: ndarray, offset: int, stride: int, out_stride: int, scratch: ndarray
) -> float:
    """Set `message` to what `add_min_plus` adds, less its least entry, and return that entry."""
    for j in range(len(message)):
        message[j] = 0.0
    add_min_plus(message, costs, tables, offset, stride, out_stride, scratch)
    least = inf
    for j in range(len(message)):
        least = message[j] if message[j] < least else least
    for j in range(len(message)):
        message[j] -= least
    return least


@_kernel
def pass_messages(
    labels: ndarray,
    messages: ndarray,
    costs: ndarray,
    tables: ndarray,
    first: ndarray,
    starts: ndarray,
    links: ndarray,
    slots: ndarray,
    order: ndarray,
    direction: int,
    belief: ndarray,
    row: ndarray,
    scratch: ndarray,
) -> float:
    """Make one pass of TRW-S (see `messages.py`) over the nodes `order`, label them, and return the lower bound.

    `direction` is 1 if `order` rises and -1 if it falls. `slots` says for each link where in `messages` its `incoming`
    and its `outgoing` message lie. `belief` and `row` are scratch too.
    """
    bound = 0.0
    for u in order:
        count = first[u + 1] - first[u]

        # The belief has all messages. `row` has, in place of those from behind, the cost beside the labels chosen.
        for i in range(count):
            belief[i] = row[i] = costs[first[u] + i]
        ahead = 0
        for e in range(starts[u], starts[u + 1]):
            link = links[e]
            incoming = slots[e].incoming
            is_ahead = (link.other - u) * direction > 0
            ahead += is_ahead
            column = link.offset + labels[link.other] * link.other_stride
            for i in range(count):
                belief[i] += messages[incoming + i]
                row[i] += messages[incoming + i] if is_ahead else tables[column + i * link.stride]

        least = inf
        for i in range(count):
            least = belief[i] if belief[i] < least else least
            if row[i] < row[labels[u]]:
                labels[u] = i
        bound += least

        # Each neighbour ahead gets a message, made from one chain's share of the belief.
        behind = starts[u + 1] - starts[u] - ahead
        chains = ahead if ahead > behind else behind
        for e in range(starts[u], starts[u + 1]):
            link = links[e]
            slot = slots[e]
            v = link.other
            if (v - u) * direction > 0:
                for i in range(count):
                    row[i] = (belief[i] - least) / chains - messages[slot.incoming + i]
                message = messages[slot.outgoing : slot.outgoing + first[v + 1] - first[v]]
                bound += _write_message(
                    message, row[:count], tables, link.offset, link.stride, link.other_stride, scratch
                )
    return bound


@_kernel
def grow_forest(
    members: ndarray, contacts: ndarray, parents: ndarray, starts: ndarray, links: ndarray, roots: ndarray, size: int
) -> int:
    """Grow trees of up to `size` nodes, with no edge between two trees, and return how many nodes they have in all.

    `members` gets those nodes, parents before children, and `parents` gets each one's link to its parent, or -1.
    `contacts` starts as zeros. It gets `IN_TREE` for a member, and for another node how many members it is next to.
    """
    taken = 0
    for root in roots:
        if contacts[root] != 0:
            continue
        limit = taken + size
        members[taken] = root
        parents[root] = -1
        # The queue of candidates lies in `members` too, behind the nodes that were taken.
        head = taken
        tail = taken + 1
        while head < tail and taken < limit:
            u = members[head]
            head += 1
            if u != root and contacts[u] != 1:
                continue  # It would close a cycle.
            members[taken] = u
            contacts[u] = IN_TREE
            taken += 1
            degree = starts[u + 1] - starts[u]
            for turn in range(degree):
                e = starts[u] + (turn + root) % degree  # The root is random, so no neighbour always comes first.
                v = links[e].other
                if contacts[v] == IN_TREE:
                    parents[u] = e
                    continue
                contacts[v] += 1
                if contacts[v] == 1:
                    members[tail] = v
                    tail += 1
    return taken


@_kernel
def label_forest(
    labels: ndarray,
    costs: ndarray,
    tables: ndarray,
    first: ndarray,
    starts: ndarray,
    links: ndarray,
    members: ndarray,
    contacts: ndarray,
    parents: ndarray,
    scratch: ndarray,
) -> None:
    """Give the trees of `grow_forest` their best labels, while all other nodes keep theirs. `costs` is used up."""
    # From the leaves up, each node takes on the cost of its edges out of the forest, and hands all to its parent.
    for position in range(len(members) - 1, -1, -1):
        u = members[position]
        own = costs[first[u] : first[u + 1]]
        for e in range(starts[u], starts[u + 1]):
            link = links[e]
            if contacts[link.other] != IN_TREE:
                column = link.offset + labels[link.other] * link.other_stride
                for i in range(len(own)):
                    own[i] += tables[column + i * link.stride]
        if parents[u] >= 0:
            link = links[parents[u]]
            parent_costs = costs[first[link.other] : first[link.other + 1]]
            add_min_plus(parent_costs, own, tables, link.offset, link.stride, link.other_stride, scratch)

    # From the roots down, each node takes the label that is best beside its parent's.
    for u in members:
        column = stride = 0  # For a root, the same entry is added to every label.
        if parents[u] >= 0:
            link = links[parents[u]]
            column = link.offset + labels[link.other] * link.other_stride
            stride = link.stride
        labels[u] = _cheapest_label(costs[first[u] : first[u + 1]], tables, column, stride, labels[u])


@_kernel
def adopt_parts(
    labels: ndarray,
    excess: ndarray,
    proposal: ndarray,
    order: ndarray,
    conditions: ndarray,
    part_starts: ndarray,
    part_nodes: ndarray,
    starts: ndarray,
    items: ndarray,
    sizes: ndarray,
    steps: ndarray,
) -> None:
    """Take the labels of `proposal` for each of the parts `order` that meets its condition, and update `excess`.

    Part p has the nodes `part_nodes[part_starts[p] : part_starts[p + 1]]`. Its condition is on the sum of the moments'
    overflows: `IF_LESS`, `IF_NO_MORE` or `ALWAYS`. `steps` is scratch: zeros, one more than there are moments.
    """
    for part in order:
        nodes = part_nodes[part_starts[part] : part_starts[part + 1]]

        # The running sum of `steps` becomes how much more would be held. It is zero outside `low` to `high`.
        low = len(excess)
        high = 0
        for u in nodes:
            for i in range(starts[u], starts[u + 1]):
                item = items[i]
                growth = sizes[item.offset + proposal[u]] - sizes[item.offset + labels[u]]
                if growth != 0:
                    steps[item.start] += growth
                    steps[item.end] -= growth
                    low = item.start if item.start < low else low
                    high = item.end if item.end > high else high

        more_held = 0.0
        more_overflow = 0.0
        for moment in range(low, high):
            more_held += steps[moment]
            before = excess[moment]
            after = before + more_held
            more_overflow += (after if after > 0 else 0.0) - (before if before > 0 else 0.0)

        condition = conditions[part]
        if more_overflow < 0 or (more_overflow == 0 and condition == IF_NO_MORE) or condition == ALWAYS:
            for u in nodes:
                labels[u] = proposal[u]
            more_held = 0.0
            for moment in range(low, high):
                more_held += steps[moment]
                excess[moment] += more_held

        for moment in range(low, high + 1):
            steps[moment] = 0.0
