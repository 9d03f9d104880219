import random

from shardwright.core.sharding.view import Line
from shardwright.stablehlo.reshard.exchange import Intervals, schedule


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
            values = shown(line, values)
            composed = line.after(composed)
        assert shown(composed, source) == values


def test_a_halo_wider_than_a_tile_takes_as_many_hops_as_it_needs():
    rounds = schedule(Line.padded(16, 5, 0), tiles=8, held=2, need=Intervals(step=2, length=7)).rounds
    sent = [round for round in rounds if not round.is_local]
    assert [round.size for round in sent] == [2, 2, 1]
    assert [{receiver - sender for sender, receiver in round.pairs} for round in sent] == [{2}, {1}, {3}]
