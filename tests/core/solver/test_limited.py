import gzip
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

import shardwright as sw
from shardwright.cli.solve import run
from shardwright.core.solver import Memory, Problem, solve


def random_problem(seed, count=7):
    rng = np.random.default_rng(seed)
    nodes = [rng.integers(0, 50, rng.integers(1, 4)).astype(float) for _ in range(count)]
    edges = []
    for u, v in rng.integers(0, count, (count + 4, 2)):
        table = rng.integers(0, 50, (len(nodes[u]), len(nodes[v]))).astype(float)
        table[rng.random(table.shape) < 0.3] = np.inf
        table[0, 0] = min(table[0, 0], 40)
        edges.append((u, v, table))
    starts, every = rng.integers(0, 6, count), np.arange(count)
    memory = Memory(every, starts, starts + rng.integers(0, 5, count), every, [60 - c for c in nodes], 0)
    return Problem(nodes, edges, memory._replace(limit=memory.peak([0] * count) + rng.integers(0, 9)))


def least_cost_that_fits(problem):
    labellings = itertools.product(*(range(len(costs)) for costs in problem.nodes))
    cheapest_first = sorted(labellings, key=problem.cost)
    return next(problem.cost(x) for x in cheapest_first if problem.memory.peak(x) <= problem.memory.limit)


@pytest.mark.parametrize("seeds", [20, pytest.param(60, marks=pytest.mark.sweep)])
def test_small_problems_are_solved_as_by_brute_force(seeds):
    exact = 0
    for seed in range(seeds):
        problem = random_problem(seed)
        least = least_cost_that_fits(problem)
        found = solve(problem)
        assert found.fits and problem.memory.peak(found.labels) <= problem.memory.limit
        assert found.bound - 1e-6 <= least <= found.cost == problem.cost(found.labels)
        assert found.labels == solve(problem).labels
        exact += found.cost == least
    assert exact >= 0.95 * seeds


def test_where_nothing_fits_the_least_peak_is_given():
    sizes, every = [np.array([9.0, 5.0])] * 2, np.arange(2)
    found = solve(Problem([np.array([0.0, 7.0])] * 2, [], Memory(every, every * 0, every * 0 + 1, every, sizes, 8)))
    assert (found.labels, found.fits) == ([1, 1], False)


def contest(**changes):
    nodes = {
        "intervals": [[0, 2], [1, 3], [2, 2]],
        "costs": [[1, 9], [1, 5], [10**17 + 1]],
        "usages": [[6, 2], [6, 2], [99]],
    }
    return {
        "problem": {"nodes": nodes, "edges": {"nodes": [[0, 1]], "costs": [[0, 10**18, 2, 0]]}, "usage_limit": 8}
        | changes
    }


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")])
def test_a_contest_file_is_priced_in_exact_integers(tmp_path, monkeypatch, pack):
    clock = SimpleNamespace(monotonic=itertools.count(step=0.02).__next__)  # The same steps on any machine.
    monkeypatch.setattr("shardwright.cli.solve.time", clock)
    (tmp_path / "p").write_bytes(pack(json.dumps(contest(), indent=1).encode()))
    answer = run(str(tmp_path / "p"), 0.5)
    assert (answer["strategies"], answer["cost"], answer["peak"]) == ([1, 0, 0], 10**17 + 13, 8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{\n oops", "p:2:2"),
        ("[]", "no list problem.nodes.costs"),
        (json.dumps(contest(usage_limit=3)), "least peak found is 4"),
        (json.dumps(contest(edges={"nodes": [[0, 7]], "costs": [[1]]})), r"edges.nodes\[0\]"),
        (json.dumps(contest(edges={"nodes": [[0, 1]], "costs": [[1, "2", 3, 4]]})), "a list of 4 whole numbers"),
    ],
)
def test_a_bad_contest_file_is_refused(tmp_path, content, message):
    (tmp_path / "p").write_text(content)
    with pytest.raises(sw.ShardingError, match=message):
        run(str(tmp_path / "p"), 0.5)
