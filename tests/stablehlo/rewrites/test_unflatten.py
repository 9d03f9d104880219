"""A flatten moves nothing unless an op needs the merged dimension."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import checked, kinds, mesh_of, normal, numbers

FIELD = P("x", "y")
WHOLE = P()


def on_a_grid(fn, *args, ins=FIELD, outs=WHOLE):
    return checked(fn, *args, mesh=mesh_of(x=2, y=4), ins=ins, outs=outs)


def reshapes(fn, *args):
    """The shapes that the reshapes of the planned program give."""
    program = sw.jit(fn, mesh={"x": 2}).plan(*args)._planned.compilation.job.program
    return [op.result.shape for op in program.body.walk() if op.name == "stablehlo.reshape"]


def power_iteration(x, y):
    def scale(_, v):
        return lax.cond(v.sum() > 0, lambda: v * y.ravel(), lambda: v + 1) / jnp.linalg.norm(v)

    return lax.fori_loop(0, 2, scale, x.ravel()).max()


REDUCED = {
    "vdot": jnp.vdot,
    "complex vdot": lambda x, y: jnp.vdot(x + 1j * y, y - 2j * x),
    "vdot of bf16": lambda x, y: jnp.vdot(x[..., :1].astype("bfloat16"), y[..., :1].astype("bfloat16") > 2),
    "batched vdot": jax.vmap(jnp.vdot, 2),
    "norm": lambda x, y: jnp.linalg.norm((x - y).ravel(), 1),
    "variance": lambda x, y: jnp.var(x.ravel() * y.ravel()),
    "weighted by position": lambda x, y: (x.ravel() * jnp.arange(x.size)).sum(),
    "argmin": lambda x, y: jnp.argmin(x),
    "element at the argmax": lambda x, y: y.ravel()[jnp.argmax(x)],
    "merged twice": lambda x, y: jnp.vdot(x.reshape(-1, x.shape[-1]) + 1, y.reshape(-1, x.shape[-1])),
    "partial merge": lambda x, y: (x.reshape(-1, 3) * y.reshape(-1, 3))[:, 1:].mean(0),
    "gram matrix": lambda x, y: x.reshape(-1, 3).T @ y.reshape(-1, 3),
    "histogram": lambda x, y: jnp.histogram(x.ravel(), 4, (-2, 2), weights=y.ravel())[0],
    "histogram2d": lambda x, y: jnp.histogram2d(x.ravel(), y.ravel(), 2, [(-3, 3), (-3, 3)])[0],
    "segment_sum": lambda x, y: jax.ops.segment_sum(x.reshape(-1, 3), y[..., 0].astype(int).ravel(), 3),
    "take_along_axis": lambda x, y: x.reshape(-1, 3)[jnp.arange(x.size // 3), y[..., 0].astype(int).ravel() % 3].sum(),
    "loop and branch": power_iteration,
}


@pytest.mark.parametrize("name", REDUCED)
def test_only_the_reduced_values_move(name):
    x = numbers(30, 44, 3)
    plan = on_a_grid(REDUCED[name], x, numbers(*x.shape, seed=1))

    assert plan.cost.bytes <= 128


def test_uneven_tiles_are_reduced_where_they_lie():
    def measures(x, y):
        x, y = x[:29, :43], y[:29, :43]
        return jnp.vdot(x, y), jnp.bincount(x.astype(int).ravel(), y.ravel(), length=4)

    plan = on_a_grid(measures, numbers(30, 44), numbers(30, 44, seed=1))

    assert set(kinds(plan)) == {"all_reduce"}


@pytest.mark.parametrize("best", [np.nan, 7.0])
def test_argmax_finds_the_first_of_several_whichever_device_has_it(best):
    x = numbers(32, 64)
    x[5, 0] = x[2, 63] = x[20, 1] = best
    plan = on_a_grid(jnp.argmax, x)

    assert np.argmax(x) == 2 * 64 + 63
    assert plan.cost.bytes <= 64


def test_a_field_that_is_flattened_and_restored_stays_where_it_is():
    def dense(x, w):
        return jnp.tanh(x.reshape(-1, 3) @ w).ravel().reshape(8, 16, 5)

    assert not on_a_grid(dense, normal(8, 16, 3), normal(3, 5), ins=(FIELD, P()), outs=FIELD).collectives


def test_a_scatter_into_a_flattened_field_leaves_it_where_it_is():
    def deposit(field, cells):
        return field.ravel().at[cells].add(1, wrap_negative_indices=False).reshape(field.shape)

    cells = np.array([-65, -64, -1, 0, 63, 64, 700, 700, 2047, 2048, 2111], np.int32)

    assert not on_a_grid(deposit, numbers(32, 64), cells, ins=(FIELD, WHOLE), outs=FIELD).collectives


def test_gradients_through_a_scan_and_a_scatter_move_only_the_bins():
    def loss(mass, cells):
        flat, _ = lax.scan(lambda v, _: (jnp.sin(v), None), mass.ravel(), length=3)
        return (jnp.zeros(4).at[cells.ravel()].add(flat) ** 2).sum()

    plan = on_a_grid(jax.grad(loss), normal(32, 64), numbers(32, 64, dtype=np.int32), outs=FIELD)

    assert plan.cost.bytes <= 2 * 4 * 4


def test_conjugate_gradients_exchange_only_halos_and_numbers():
    def solve(b):
        def operator(u):
            return 5 * u - sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))

        return jax.scipy.sparse.linalg.cg(operator, b, maxiter=5)[0]

    plan = on_a_grid(solve, normal(32, 64), outs=FIELD)

    assert set(kinds(plan)) == {"permute", "all_reduce"}
    assert max(c.bytes for c in plan.collectives if c.kind == "permute") <= 4 * 18


def test_a_small_flat_operand_is_reshaped_in_place_of_a_large_field():
    def totals(x, ids):
        return jax.ops.segment_sum(x.reshape(-1, 16), ids, 3)

    plan = on_a_grid(totals, numbers(8, 16, 16), numbers(128, dtype=np.int32), ins=(FIELD, P()))

    assert kinds(plan) == ["all_reduce"]


def latest(x):
    return lax.reduce(x.ravel(), np.float32(0), lambda a, b: jnp.where(b != 0, b, a), (0,))


@pytest.mark.parametrize(
    "fn", [lambda x: x.ravel() * 2, lambda x: jnp.cumsum(x.ravel()).sum(), lambda x: x.ravel()[3:].sum(), latest]
)
def test_the_merge_stays_where_the_order_matters(fn):
    assert reshapes(fn, numbers(4, 6)) == [(24,)]
