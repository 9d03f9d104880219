import itertools
import sys

import numpy as np
import pytest

from shardwright.core.solver import Problem, messages, solve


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


def grid_of_two_labels(rng, side):
    """Neighbours pay for differing, so the messages' bound can reach the least cost."""
    right = [(u, u + 1) for u in range(side * side) if (u + 1) % side]
    below = [(u, u + side) for u in range(side * (side - 1))]
    return Problem(
        list(rng.random((side * side, 2))), [(u, v, rng.random() * (1 - np.eye(2))) for u, v in right + below]
    )


@pytest.mark.parametrize("seed", range(6))
def test_what_the_messages_find_is_kept_though_the_exact_search_has_no_room_for_it(seed, monkeypatch):
    monkeypatch.setattr(sys.modules[solve.__module__], "_MOST_ENTRIES", 1)
    solution = solve(grid_of_two_labels(np.random.default_rng(seed), 12))
    assert solution.cost == pytest.approx(solution.bound, rel=2e-4)


@pytest.mark.parametrize("seed", range(10))
def test_batches_do_not_change_the_bound_and_no_labelling_is_below_it(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 6, 7)
    pairs = [pair for pair in itertools.combinations(range(7), 2) if rng.random() < 0.5]
    problem = Problem([rng.random(n) for n in sizes], [(u, v, rng.random((sizes[u], sizes[v]))) for u, v in pairs])
    least = min(map(problem.cost, itertools.product(*map(range, sizes))))

    batched = messages.MessagePassing(problem)
    monkeypatch.setattr(messages, "_BATCH_ENTRIES", 0)
    one_by_one = messages.MessagePassing(problem)
    for _ in range(12):
        bound = batched.sweep()
        assert bound == pytest.approx(one_by_one.sweep())
        assert bound <= least + 1e-9
    assert bound > 0.9 * least
