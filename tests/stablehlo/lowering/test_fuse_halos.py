"""On the CPU, a stencil reads its tile and halos where they lie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.report.compiled import reserved_bytes
from tests.support import SPLITTING, checked, kinds, numbers

GRID = {"x": 4, "y": 2}
TILED = P("x", "y")


def cross(u):
    shifts = [(shift, dim) for dim in range(u.ndim) for shift in (-1, 1)]
    return sum(weight * jnp.roll(u, *shift) for weight, shift in enumerate(shifts, 1))


def box(u):
    return sum((3 * i + j + 9) * jnp.roll(u, (i, j), (0, 1)) for i in (-1, 0, 2) for j in (-2, 0, 3))


@pytest.mark.parametrize(
    ("neighbours", "mesh", "shape"),
    [(cross, GRID, (512, 512)), (box, GRID, (512, 512)), (cross, {"x": 2, "y": 2, "z": 2}, (128, 128, 128))],
)
def test_two_fields_in_a_loop_take_at_most_two_more_tiles(neighbours, mesh, shape):
    def react(_, fields):
        u, v = fields
        return neighbours(u) - u * v, neighbours(v) + u * v

    def run(*fields):
        return lax.fori_loop(0, 5, react, fields)

    step = sw.jit(run, mesh=mesh, in_shardings=P(*mesh), out_shardings=P(*mesh), hardware=SPLITTING)
    field = jax.ShapeDtypeStruct(shape, "float32")
    tile_bytes = 4 * field.size / 8
    assert reserved_bytes(step.lower(field, field).compile()) < 6.5 * tile_bytes


@pytest.mark.parametrize("shape", [(128, 64), (125, 61)])
def test_corners_and_wide_halos_keep_their_values(shape):
    plan = checked(lambda u: (box(u), cross(u)), numbers(*shape), mesh=GRID, ins=TILED, outs=TILED)
    assert set(kinds(plan)) == {"permute"}


def test_elements_keep_their_bits():
    bits = np.random.default_rng(0).integers(1 << 16, size=(64, 64), dtype="uint16")
    shifts = [(1, 1), (0, -2), (-1, 0)]
    step = sw.jit(lambda u: [jnp.roll(u, s, (0, 1)) for s in shifts], mesh=GRID, in_shardings=TILED, hardware=SPLITTING)
    for rolled, shift in zip(step(bits.view(jnp.bfloat16)), shifts, strict=True):
        np.testing.assert_array_equal(np.asarray(rolled).view("uint16"), np.roll(bits, shift, (0, 1)))
