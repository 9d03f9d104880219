"""Sorts along a split dimension: what they give, and what they move beside XLA's partitioner."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.sharding import Mesh
from tests.support import SPLITTING, checked, kinds, mesh_of, normal, numbers, split
from tests.support.forced import Forced
from tests.support.simulate import simulate
from tests.support.steps import patterns

SIZE = 8192
TILE_BYTES = SIZE // 8 * 4


@pytest.mark.parametrize(("fn", "dtype", "tiles"), [(jnp.sort, "i4", 2), (jnp.sort, "f4", 3), (jnp.argsort, "f4", 4)])
def test_a_sort_takes_two_all_to_alls_and_keeps_ties_in_order(fn, dtype, tiles):
    """Zeros of both signs are ties, and so are all NaNs."""
    x = patterns(SIZE, dtype=dtype, seed=0)
    step = split(fn)
    for given in (x, np.sort(x)[::-1]):
        np.testing.assert_array_equal(np.asarray(step(given)).view("i4"), np.asarray(jax.jit(fn)(given)).view("i4"))
    assert kinds(step.plan(x)) == ["all_to_all"] * 2 and step.plan(x).cost.bytes < tiles * TILE_BYTES


@pytest.mark.parametrize(("devices", "size"), [(2, SIZE), (4, SIZE), (8, 64)])
@pytest.mark.parametrize("fn", [jnp.sort, jnp.argsort])
def test_a_sort_moves_no_more_than_under_xla(fn, devices, size):
    comparison = sw.compare(split(fn, mesh=mesh_of(x=devices)), normal(size))
    assert comparison.shardwright.bytes <= comparison.xla.bytes


@pytest.mark.parametrize("size", [180, 191, 200])
def test_columnsort_sorts_zeros_and_ones(size):
    """A sort that only compares is right if it sorts those. Columns differ most where all tiles have as many zeros."""
    forced = Forced(jax.jit(jnp.sort).lower(np.zeros(size, "i4")).as_text(), x=5)
    body = forced.partitioned([max(menu, key=lambda option: option.moves) for menu in forced.menus])
    assert sum(op.name == "sw.all_to_all" for op in body.ops) == 2
    tile = -(-size // 5)
    for zeros in range(tile):
        x = (np.arange(size) % tile >= zeros).astype("i4")
        np.testing.assert_array_equal(simulate(body, [x], Mesh.of({"x": 5}))[0][0], np.sort(x))


def test_unique_sends_only_the_keys():
    def unique(x):
        return jnp.unique(x, size=64)

    plan = checked(unique, numbers(SIZE, dtype="i4"), mesh=mesh_of(x=8), ins=P("x"), outs=P(), hardware=SPLITTING)
    assert plan.cost.bytes < 2.2 * TILE_BYTES


@pytest.mark.parametrize(
    ("fn", "gathers"),
    [
        (lambda x, y: x[jnp.argsort(x)], 0),
        (lambda x, y: y[jnp.lexsort((y, x))], 0),
        (lambda x, y: y[jnp.argsort(x)], 1),
        (lambda x, y: x[::-1][jnp.argsort(x)], 1),
        (lambda x, y: x[jnp.argsort(x)[::-1]], 1),
        (lambda x, y: x[jnp.argsort(x) - 1], 1),
        (lambda x, y: x[lax.sort((x, y.astype(int)))[1]], 1),
    ],
)
def test_only_a_gather_that_repeats_a_sort_is_left_out(fn, gathers):
    args = numbers(24), numbers(24, seed=1)
    plan = checked(fn, *args, mesh=mesh_of(x=2), ins=P(), outs=P())
    assert plan.stablehlo().count('"stablehlo.gather"') == gathers
