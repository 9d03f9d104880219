import itertools

import numpy as np
import pytest

from shardwright.core.solver import Problem, solve


def random_problem(rng, nodes, edges):
    sizes = rng.integers(1, 5, nodes)
    pairs = rng.integers(0, nodes, (edges, 2)).tolist()
    return Problem([rng.random(n) for n in sizes], [(u, v, 3 * rng.random((sizes[u], sizes[v]))) for u, v in pairs])


@pytest.mark.parametrize("seed", range(40))
def test_small_problems_are_solved_as_by_brute_force(seed):
    rng = np.random.default_rng(seed)
    problem = random_problem(rng, 7, rng.integers(0, 25))
    least = min(map(problem.cost, itertools.product(*(range(len(costs)) for costs in problem.nodes))))
    solution = solve(problem)
    assert solution.cost == pytest.approx(least) == problem.cost(solution.labels)


def test_repeated_layers_are_labelled_as_one_is():
    rng = np.random.default_rng(0)
    costs, pairs = [rng.random(4) for _ in range(5)], itertools.combinations(range(5), 2)
    layer = Problem(costs, [(u, v, rng.random((4, 4))) for u, v in pairs])
    many = Problem(costs * 100, [(u + 5 * i, v + 5 * i, table) for i in range(100) for u, v, table in layer.edges])
    assert solve(many).cost == pytest.approx(100 * solve(layer).cost)
