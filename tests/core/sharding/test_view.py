import random

from shardwright.core.sharding.view import Line
from shardwright.stablehlo.reshard.exchange import Need, schedule


def shown(line, source):
    values = [None] * line.size
    for run in line.runs:
        for at, i in zip(run.at, run.source, strict=True):
            values[at] = source[i]
    return values


def random_line(rng, size):
    if rng.random() < 0.5:
        return Line.padded(size, rng.randint(-2, 4), rng.randint(-2, 4), rng.randint(0, 2))
    return Line.of(range(size)[rng.randint(0, 3) :][:: rng.choice([1, 2, 3, -1, -2])])


def test_a_view_of_a_view_is_one_view():
    rng = random.Random(0)
    for _ in range(2000):
        values = source = list(range(rng.randint(0, 20)))
        composed = Line.of(range(len(source)))
        for _ in range(3):
            line = random_line(rng, len(values))
            values, composed = shown(line, values), line.after(composed)
        assert shown(composed, source) == values


def test_a_halo_wider_than_a_tile_takes_as_many_hops_as_it_needs():
    rounds = schedule(Line.padded(16, 5, 0), 8, 2, Need(2, 7)).rounds
    assert [(r.size, {to - sender for sender, to in r.pairs}) for r in rounds if not r.local] == [
        (2, {2}),
        (2, {1}),
        (1, {3}),
    ]
