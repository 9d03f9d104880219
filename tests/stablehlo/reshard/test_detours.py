"""Reshards that spare padding and neutral terms their journey."""

import random
from functools import reduce

import jax.numpy as jnp
import numpy as np
import pytest

import shardwright as sw
from shardwright.core.ir import Region, Type, Value
from shardwright.core.reshard.detours import detours
from shardwright.core.target import Machine
from shardwright.stablehlo.reshard.detours import _emit_detour
from shardwright.stablehlo.targets import CPU
from shardwright.stablehlo.tile_builder import StableHloTileBuilder
from tests.core.reshard.test_reshard import random_sharding, spread
from tests.support import SLOW_LINKS, assert_same, mesh_of, numbers
from tests.support.simulate import simulate

COMBINE = {"sum": np.add, "max": np.maximum, "product": np.multiply, "xor": np.bitwise_xor}


def tiles_of(array):
    """What each device holds of an uneven array, with the junk in its padding."""
    sharding = array.sharding
    mesh = sharding.mesh
    terms = array.data if sharding.partial else array.data[None]
    numbered = [mesh.tile_numbers(axes) for axes in sharding.dims]
    sizes = sharding.tile_shape(array.shape)
    for position, term in enumerate(mesh.tile_numbers(sharding.partial)):
        starts = [tiles[position] * size for tiles, size in zip(numbered, sizes, strict=True)]
        yield terms[term][tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]


def assert_holds(tiles, sharding, want):
    """Every replica of every tile, once its terms are combined."""
    for group in sharding.mesh.groups(sharding.partial):
        part = want[sharding.tile(want.shape, group[0])]
        got = reduce(COMBINE[sharding.reduction], [tiles[position] for position in group])
        np.testing.assert_array_equal(got[tuple(map(slice, part.shape))], part)


@pytest.mark.parametrize("cases", [60, pytest.param(1500, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("mesh", ["x=4, y=2", "x=2, y=3", "x=6, y=2", "x=2, y=2, z=2"])
def test_every_detour_gives_the_same_tensor(mesh, cases):
    rng = random.Random(mesh)
    mesh = sw.Mesh.of(mesh)
    tried = 0
    for _ in range(cases):
        type = Type(tuple(rng.choice([1, 2, 3, 5, 8, 13]) for _ in range(rng.randint(1, 3))), "i32")
        source = random_sharding(rng, mesh, type.rank, rng.choice([(), (), list(COMBINE)]))
        destination = random_sharding(rng, mesh, type.rank, rng.choice([(), ["sum"], list(COMBINE)]))
        array = spread(rng, type.shape, source)
        for detour in detours(type.shape, source, destination)[1:]:
            b = StableHloTileBuilder(Machine(mesh, SLOW_LINKS, CPU))
            tile = Value(b.tile_type(type, source))
            moved = _emit_detour(b, tile, type, detour, destination, owned=False)
            assert moved.type == b.tile_type(type, destination)
            args = [[own] for own in tiles_of(array)]
            results = simulate(Region((tile,), tuple(b.ops), (moved,)), args, mesh, is_per_device=True)
            assert_holds([own for (own,) in results], destination, np.asarray(array))
            tried += 1
    assert tried > cases / 2


def moved(x, mesh, source, destination):
    """The collectives of a reshard, once it has given `x`."""
    same = sw.jit(lambda x: x, mesh=mesh, in_shardings=source, out_shardings=destination, hardware=SLOW_LINKS)
    assert_same(np.asarray(same(x)), x, tolerance=0)
    return [(collective.kind, collective.bytes) for collective in same.plan(x).collectives]


@pytest.mark.parametrize(
    ("source", "destination", "collectives"),
    [
        ("x, y", "_, y; sum x", []),
        ("x*y, _", "_, _; sum x*y", []),
        ("x*y, _", "x, _; max y", []),
        ("x, y", "_, _; sum x", [("all_gather", 2 * 3 * 4)]),
    ],
)
def test_a_split_axis_becomes_partial_for_nothing(source, destination, collectives):
    assert moved(numbers(7, 6), mesh_of(x=4, y=2), source, destination) == collectives


def test_one_row_on_many_devices_is_broadcast_and_not_gathered():
    assert moved(numbers(1, 64), mesh_of(x=8), "x, _", "_, _") == [("all_reduce", 2 * 56 * 4)]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_broadcast_keeps_every_bit(dtype):
    x = np.array([[-0.0, np.nan, -np.inf, 1e-40] * 4], dtype)
    same = sw.jit(lambda x: x, mesh=mesh_of(x=8), in_shardings="x, _", out_shardings="_, _", hardware=SLOW_LINKS)
    assert np.asarray(same(x)).tobytes() == x.tobytes()
    assert [collective.kind for collective in same.plan(x).collectives] == ["all_reduce"]


def test_devices_that_get_only_padding_are_sent_nothing():
    assert moved(numbers(2, 64), mesh_of(x=4, y=2), "y, _", "x*y, _") == []


@pytest.mark.parametrize(
    ("source", "destination", "kinds"),
    [("_, x", "x, y", ["all_to_all"]), ("x, y", "_, x", ["all_gather", "all_to_all"])],
)
def test_a_dimension_is_padded_anew_where_it_is_whole(source, destination, kinds):
    assert [kind for kind, _ in moved(numbers(64, 8), mesh_of(x=2, y=3), source, destination)] == kinds
