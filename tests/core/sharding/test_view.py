import random

from shardwright.core.sharding.view import Line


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
