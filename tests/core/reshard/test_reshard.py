import itertools
import math
import random
from functools import partial

import numpy as np
import pytest

import shardwright as sw
from shardwright.core.ir import Program, Region, Type, Value
from shardwright.core.reshard.route import find_route
from shardwright.core.sharding import REDUCTIONS, Sharding
from shardwright.core.target import Machine
from shardwright.jax_runtime.embed import Runner
from shardwright.stablehlo.targets import CPU
from shardwright.stablehlo.tile_builder import StableHloTileBuilder
from shardwright.stablehlo.write import write
from tests.support import SLOW_LINKS, SPLITTING, mesh_of, numbers


def random_sharding(rng, mesh, rank, reductions=()):
    axes = []
    for axis in mesh.axes:
        cut = rng.choice([n for n in range(1, axis.size) if axis.size % n == 0])
        axes += [axis.part(1, cut), axis.part(cut, axis.size // cut)]
    homes = [[] for _ in range(rank + 2)]
    for axis in rng.sample(axes, len(axes)):
        homes[rng.randrange(rank + 1 + bool(reductions))].append(axis)
    return Sharding(mesh, tuple(map(tuple, homes[:rank])), tuple(homes[-1]), rng.choice(reductions or ["sum"]))


def spread(rng, shape, sharding):
    """An array with junk in its padding, and different terms on each device along the partial axes."""
    terms = math.prod(axis.size for axis in sharding.partial)
    data = numbers(terms, *sharding.padded_shape(shape), dtype=np.int32, seed=rng.getrandbits(16))
    return sw.UnevenArray(data if sharding.partial else data[0], shape, sharding)


@pytest.mark.parametrize(
    "axes", [{"x": 4, "y": 2}, {"x": 2, "y": 3}, {"x": 2, "y": 2, "z": 2}, {"x": 6}, {"x": 8}], ids=str
)
def test_any_sharding_becomes_any_other(axes):
    rng, mesh = random.Random(str(axes)), sw.Mesh.of(axes)
    for _ in range(60):
        shape = tuple(rng.choice([1, 5, 10, 24, 36]) for _ in range(rng.randint(1, 3)))
        reductions = rng.choice([(), REDUCTIONS, ["sum"]])
        source, target = (random_sharding(rng, mesh, len(shape), reductions) for _ in range(2))
        type = Type(shape, "i32")
        b = StableHloTileBuilder(Machine(mesh, rng.choice([SLOW_LINKS, sw.Hardware.preset("h100")]), CPU))
        tile = Value(type.with_shape(source.tile_shape(shape)))
        moved = b.reshard(tile, type, source, target)
        end = target
        if axes == {"x": 6}:  # JAX cannot hold x cut as 2*3 on one side and as 3*2 on the other.
            end = Sharding.replicated(mesh, len(shape))
            moved = b.reshard(moved, type, target, end)
        program = Program(Region((tile,), tuple(b.ops), (moved,)))
        runner = Runner(
            "reshard", partial(write, program, mesh), mesh_of(**axes), "cpu", [(type, source)], [(type, end)], ()
        )
        array = spread(rng, shape, source)
        (result,) = runner.run(runner.place([array]))
        np.testing.assert_array_equal(result, np.asarray(array), f"{type}: {source} -> {target}")


def route(type, source, target, hardware):
    return find_route(type, source, target, Machine(source.mesh, hardware, CPU))


def least_bytes(type, source, target):
    def missing(position):
        held, wanted = (s.tile(type.shape, position) for s in (source, target))
        both = [max(0, min(h.stop, w.stop) - max(h.start, w.start)) for h, w in zip(held, wanted, strict=True)]
        return math.prod(w.stop - w.start for w in wanted) - math.prod(both)

    return 4 * max(map(missing, range(source.mesh.size)))


@pytest.mark.parametrize("mesh", ["x=4, y=2", "x=2, y=3", "x=16, y=32"])
def test_routes_move_little_more_than_they_must_and_stay_small(mesh):
    texts = ["_, _", "x, _", "_, x", "y, _", "_, y", "x, y", "y, x", "x*y, _", "y*x, _", "_, x*y", "_, y*x"]
    type, ratios = Type((4608, 4608), "f32"), []
    for source, target in itertools.permutations([Sharding.parse(text, mesh) for text in texts], 2):
        steps, floor = route(type, source, target, SLOW_LINKS).steps, least_bytes(type, source, target)
        assert sum(step.bytes for step in steps) <= 2 * floor
        ratios += [sum(step.bytes for step in steps) / floor] if floor else []
        coarsest = min(math.prod(axis.size for axis in s.axes) for s in (source, target))
        assert all(math.prod(digit.size for digit in step.after) >= coarsest for step in steps)
    assert math.prod(ratios) ** (1 / len(ratios)) < 1.15


@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        ("x, _", "x, y", ["slice"]),
        ("x, y", "_, _", ["all_gather"]),
        ("x*y, _", "_, y*x", ["all_to_all"]),
        ("x*y, _", "y*x, _", ["permute"]),
        ("y, _; sum x", "y, x", ["reduce_scatter"]),
        ("y, _; sum x", "y, _", ["all_reduce"]),
    ],
)
def test_one_collective_where_one_will_do(source, target, kinds):
    found = route(Type((64, 64), "f32"), *(Sharding.parse(s, "x=4, y=2") for s in (source, target)), SPLITTING)
    assert [step.kind for step in found.steps] == kinds
