import pickle

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw

MESH = sw.Mesh.parse("x=4, y=2")


@pytest.mark.parametrize("text", ["()", "_", "x, _", "y*x, _", "x:(2)2, y*x:(1)2", "_, y; max x", "(); sum x*y"])
def test_prints_as_it_parses(text):
    sharding = sw.Sharding.parse(text, MESH)
    assert str(sharding) == text
    assert eval(repr(sharding), {"Sharding": sw.Sharding}) == pickle.loads(pickle.dumps(sharding)) == sharding


@pytest.mark.parametrize("text", ["x=2, y=2; devices 3 1 2 0", '"a b"=2, größe=3, "_"=2'])
def test_meshes_print_as_they_parse(text):
    assert str(sw.Mesh.parse(text)) == text


def test_neighbouring_sub_axes_are_the_whole_axis():
    assert sw.Sharding.parse("x:(1)2*x:(2)2", MESH) == sw.Sharding.parse("x", MESH)


@pytest.mark.parametrize("spec", [P(), P("x"), P(None, ("y", "x")), P("y", "x")])
def test_tiles_are_those_of_jax_in_any_device_order(spec):
    mesh = Mesh(np.array(jax.devices())[[3, 0, 7, 1, 2, 6, 5, 4]].reshape(4, 2), ("x", "y"))
    named = NamedSharding(mesh, spec)
    sharding, array = sw.Sharding.from_named(named), np.arange(128).reshape(8, 16)
    for position, device in enumerate(mesh.devices.flat):
        theirs = named.devices_indices_map(array.shape)[device]
        np.testing.assert_array_equal(array[sharding.tile(array.shape, position)], array[theirs])
    assert sharding.to_named(mesh) == named
    assert sharding.mesh.device_ids == (3, 0, 7, 1, 2, 6, 5, 4)


def test_partial_sums_are_unreduced_axes():
    sharding = sw.Sharding.parse("x; sum y", MESH)
    assert sharding.to_spec() == P("x", unreduced={"y"})
    assert sw.Sharding.from_named(sharding.to_named()) == sharding


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x, x", 'axis "x" is used twice'),
        ("x; sum x:(2)2", "overlap"),
        ("xx", 'no axis "xx". Its axes are x=4, y=2. Did you mean "x"'),
        ("x:(1)3", "must divide"),
        ("x,,y", "is not a sharding"),
        ("x; mean y", "is not a reduction"),
    ],
)
def test_bad_shardings_are_refused(text, message):
    with pytest.raises(sw.ShardingError, match=message):
        sw.Sharding.parse(text, MESH)


@pytest.mark.parametrize("mesh", ["x=0", "x=2,x=2", "x", {"x": 2.5}, {0: 2}, "x=2; devices 1 1", [2, 4], {"x": 10**9}])
def test_bad_meshes_are_refused(mesh):
    with pytest.raises(sw.ShardingError, match=r"[Mm]esh"):
        sw.Mesh.of(mesh)


def test_jax_has_no_sub_axes():
    with pytest.raises(sw.ShardingError, match="cannot say"):
        sw.Sharding.parse("x:(1)2", MESH).to_spec()
