"""The best labelling among a few labels a node, by eliminating one variable after another."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

import numpy as np

from shardwright.core.solver.problem import Problem


class Buckets:
    """An order in which to eliminate a problem's nodes, and the neighbours that each has when its turn comes."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        around: list[set[int]] = [set() for _ in problem.nodes]
        for u, v, _ in problem.edges:
            around[u].add(v)
            around[v].add(u)
        queue = sorted((len(others), u) for u, others in enumerate(around))
        self.turn: dict[int, int] = {}
        while queue:
            degree, u = heapq.heappop(queue)
            if u not in self.turn and degree == len(around[u]):
                self.turn[u] = len(self.turn)
                for v in around[u]:
                    around[v] |= around[u]
                    around[v] -= {u, v}
                    heapq.heappush(queue, (len(around[v]), v))
        self.scopes = {u: [u, *sorted(around[u], key=self.turn.__getitem__)] for u in self.turn}

    def trimmed(
        self, ranked: Sequence[Sequence[int]], regrets: Sequence[Sequence[float]], entries: int
    ) -> list[Sequence[int]]:
        """The first few of each node's `ranked` labels, dropping the most regretted until no table passes `entries`."""
        counts = [len(labels) for labels in ranked]
        for scope in sorted(self.scopes.values(), key=len, reverse=True):
            size = math.prod(counts[v] for v in scope)
            queue = sorted((-regrets[v][counts[v] - 1], v) for v in scope if counts[v] > 1) if size > entries else []
            while size > entries:
                _, v = heapq.heappop(queue)
                size, counts[v] = size // counts[v] * (counts[v] - 1), counts[v] - 1
                if counts[v] > 1:
                    heapq.heappush(queue, (-regrets[v][counts[v] - 1], v))
        return [labels[:count] for labels, count in zip(ranked, counts, strict=True)]

    def best(self, allowed: Sequence[Sequence[int]]) -> list[int]:
        free = [len(labels) > 1 for labels in allowed]
        factors = {u: [([u], costs[list(allowed[u])])] for u, costs in enumerate(self.problem.nodes)}
        for u, v, table in self.problem.edges:
            part = table[np.ix_(allowed[u], allowed[v])]
            if self.turn[u] > self.turn[v]:
                u, v, part = v, u, part.T
            factors[u if free[u] else v].append(([w for w in (u, v) if free[w]], part))
        choices = []
        for u in filter(free.__getitem__, self.turn):
            scope = sorted({u}.union(*(nodes for nodes, _ in factors[u])), key=self.turn.__getitem__)
            shaped = (
                part.reshape([len(allowed[v]) if v in nodes else 1 for v in scope]) for nodes, part in factors.pop(u)
            )
            total = sum(sorted(shaped, key=np.size), np.zeros(()))
            choices.append((u, scope[1:], total))
            if scope[1:]:
                factors[scope[1]].append((scope[1:], total.min(axis=0)))
        picks = [0] * len(allowed)
        for u, others, total in reversed(choices):
            picks[u] = int(total[(slice(None), *(picks[v] for v in others))].argmin())
        return [int(labels[pick]) for labels, pick in zip(allowed, picks, strict=True)]
