"""Reshards give the right values, and take cheap routes."""

import itertools
import math
import random
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import shardwright as sw
from shardwright.core.ir import Program, Region, Type, Value
from shardwright.core.reshard.route import find_route
from shardwright.core.sharding import REDUCTIONS, Sharding
from shardwright.core.target import Machine
from shardwright.jax_runtime.runner import DeviceProgram, Runner
from shardwright.stablehlo.targets import CPU
from shardwright.stablehlo.tile_builder import StableHloTileBuilder
from shardwright.stablehlo.write import write
from tests.support import SLOW_LINKS, SPLITTING, mesh_of, numbers


def random_sharding(rng, mesh, rank, reductions=()):
    """Each mesh axis is cut in two, and each part splits a dimension, replicates, or is partial."""
    parts = []
    for axis in mesh.axes:
        cut = rng.choice([n for n in range(1, axis.size) if axis.size % n == 0])
        parts += [axis.part(1, cut), axis.part(cut, axis.size // cut)]
    dims = [[] for _ in range(rank)]
    replicating = []
    partial_axes = []
    homes = [*dims, replicating, partial_axes] if reductions else [*dims, replicating]
    for part in rng.sample(parts, len(parts)):
        rng.choice(homes).append(part)
    return Sharding(mesh, tuple(map(tuple, dims)), tuple(partial_axes), rng.choice(reductions or ["sum"]))


def spread(rng, shape, sharding):
    """An array with junk in its padding, and different terms on each device along the partial axes."""
    terms = math.prod(axis.size for axis in sharding.partial)
    data = numbers(terms, *sharding.padded_shape(shape), dtype=np.int32, seed=rng.getrandbits(16))
    return sw.UnevenArray(data if sharding.partial else data[0], shape, sharding)


class Case(NamedTuple):
    type: Type
    source: Sharding
    destination: Sharding
    end: Sharding  # in which the result is read
    hardware: sw.Hardware
    array: sw.UnevenArray


def random_case(rng, axes):
    mesh = sw.Mesh.of(axes)
    shape = tuple(rng.choice([1, 5, 10, 24, 36]) for _ in range(rng.randint(1, 3)))
    reductions = rng.choice([(), REDUCTIONS, ["sum"]])
    source = random_sharding(rng, mesh, len(shape), reductions)
    destination = random_sharding(rng, mesh, len(shape), reductions)
    hardware = rng.choice([SLOW_LINKS, sw.Hardware.preset("h100")])
    # JAX cannot hold x cut as 2*3 on one side and as 3*2 on the other.
    end = Sharding.replicated(mesh, len(shape)) if axes == {"x": 6} else destination
    return Case(Type(shape, "i32"), source, destination, end, hardware, spread(rng, shape, source))


def run_compiled(case, axes):
    type, source, destination, end, hardware, array = case
    b = StableHloTileBuilder(Machine(source.mesh, hardware, CPU))
    tile = Value(type.with_shape(source.tile_shape(type.shape)))
    moved = b.reshard(tile, type, source, destination)
    moved = b.reshard(moved, type, destination, end)
    program = Program(Region((tile,), tuple(b.ops), (moved,)))
    writer = partial(write, program, source.mesh)
    runner = Runner(DeviceProgram("reshard", writer, "cpu", [(type, source)], [(type, end)]), mesh_of(**axes))
    (result,) = runner.run(runner.place([array]))
    return result


@pytest.mark.parametrize(
    "chosen", [pytest.param(slice(32), id="first"), pytest.param(slice(32, None), id="rest", marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize(
    "axes", [{"x": 4, "y": 2}, {"x": 2, "y": 3}, {"x": 2, "y": 2, "z": 2}, {"x": 6}, {"x": 8}], ids=str
)
def test_any_sharding_becomes_any_other(axes, chosen):
    rng = random.Random(str(axes))
    cases = [random_case(rng, axes) for _ in range(60)]
    for case in cases[chosen]:
        message = f"{case.type}: {case.source} -> {case.destination}"
        np.testing.assert_array_equal(run_compiled(case, axes), np.asarray(case.array), message)


@pytest.mark.parametrize("axes", [{"x": 4, "y": 2}, {"x": 2, "y": 3}, {"x": 2, "y": 2, "z": 2}], ids=str)
def test_the_constructive_route_is_right_too(axes):
    rng = random.Random(f"constructive {axes}")
    with mock.patch("shardwright.core.reshard.route._MAX_EXPANDED", 0):
        for case in [random_case(rng, axes) for _ in range(12)]:
            np.testing.assert_array_equal(run_compiled(case, axes), np.asarray(case.array))
    find_route.cache_clear()


def route(type, source, destination, hardware):
    return find_route(type, source, destination, Machine(source.mesh, hardware, CPU))


def least_bytes(type, source, destination):
    def missing(position):
        held = source.tile(type.shape, position)
        wanted = destination.tile(type.shape, position)
        both = [max(0, min(h.stop, w.stop) - max(h.start, w.start)) for h, w in zip(held, wanted, strict=True)]
        return math.prod(w.stop - w.start for w in wanted) - math.prod(both)

    return 4 * max(map(missing, range(source.mesh.size)))


@pytest.mark.parametrize("mesh", ["x=4, y=2", "x=2, y=3", "x=16, y=32"])
def test_routes_move_little_more_than_they_must_and_stay_small(mesh):
    texts = ["_, _", "x, _", "_, x", "y, _", "_, y", "x, y", "y, x", "x*y, _", "y*x, _", "_, x*y", "_, y*x"]
    type = Type((4608, 4608), "f32")
    ratios = []
    for source, destination in itertools.permutations([Sharding.parse(text, mesh) for text in texts], 2):
        steps = route(type, source, destination, SLOW_LINKS).steps
        moved = sum(step.bytes for step in steps)
        floor = least_bytes(type, source, destination)
        assert moved <= 2 * floor
        if floor:
            ratios.append(moved / floor)
        coarsest = min(math.prod(axis.size for axis in s.axes) for s in (source, destination))
        assert all(math.prod(digit.size for digit in step.after) >= coarsest for step in steps)
    assert math.prod(ratios) ** (1 / len(ratios)) < 1.15


@pytest.mark.parametrize(
    ("source", "destination", "kinds"),
    [
        ("x, _", "x, y", ["slice"]),
        ("x, y", "_, _", ["all_gather"]),
        ("x*y, _", "_, y*x", ["all_to_all"]),
        ("x*y, _", "y*x, _", ["permute"]),
        ("y, _; sum x", "y, x", ["reduce_scatter"]),
        ("y, _; sum x", "y, _", ["all_reduce"]),
    ],
)
def test_one_collective_where_one_will_do(source, destination, kinds):
    found = route(Type((64, 64), "f32"), *(Sharding.parse(s, "x=4, y=2") for s in (source, destination)), SPLITTING)
    assert [step.kind for step in found.steps] == kinds
