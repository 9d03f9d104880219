"""Inputs on which other partitioners give wrong values, or move far too much."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SLOW_LINKS, SPLITTING, assert_same, checked, kinds, normal, numbers

X4, ROWS = {"x": 4}, P("x")


def test_a_write_past_the_end_of_a_split_cache_lands_in_the_last_slot():
    def write(cache, token, at):
        return lax.dynamic_update_slice(cache, token, (at, 0))

    args = numbers(2048, 4), np.full((1, 4), 9, np.float32), np.int32(2048)
    assert kinds(checked(write, *args, mesh=X4, ins=(ROWS, P(), P()), outs=ROWS)) == []


def test_the_gradient_of_a_max_pool_at_stride_one():
    def gradient(x):
        return jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (3, 3), (1, 1), "SAME").sum())(x)

    plan = checked(gradient, numbers(32, 16), mesh=X4, ins=ROWS, outs=ROWS)
    assert kinds(plan) == ["permute"] * 2
    assert plan.cost.bytes <= 4 * 16 * 4


def test_a_roll_with_one_row_on_each_device():
    plan = checked(lambda x: jnp.roll(x, 1, 0), numbers(4, 5), mesh=X4, ins=ROWS, outs=ROWS)
    assert (kinds(plan), plan.cost.bytes) == (["permute"], 20)


def test_a_roll_by_a_traced_amount_moves_about_two_tiles():
    x = numbers(64, 8)
    layout = {"mesh": {"x": 8}, "in_shardings": (ROWS, P()), "out_shardings": ROWS}
    roll = sw.jit(lambda x, n: jnp.roll(x, n, 0), **layout, hardware=SLOW_LINKS, strict=True)
    for shift in (0, 3, 17, -30, 64):
        assert_same(roll(x, np.int32(shift)), np.roll(x, shift, 0))
    assert roll.plan(x, np.int32(0)).cost.bytes <= 2.1 * x.nbytes / 8


def test_a_concatenation_over_a_replicated_axis_is_not_doubled():
    args = numbers(8, 6), numbers(16, 6, seed=1)
    plan = checked(lambda x, y: jnp.concatenate([x, y]), *args, mesh={"x": 4, "y": 2}, ins=ROWS, outs=ROWS)
    assert plan.cost.bytes <= 1.5 * 6 * 6 * 4


@pytest.mark.parametrize(("groups", "stride"), [(4, 1), (1, 2)])
def test_a_convolution_split_by_batch_moves_nothing(groups, stride):
    def conv(x, w):
        return lax.conv_general_dilated(x, w, (stride, stride), "SAME", feature_group_count=groups)

    args = numbers(8, 8, 6, 6), numbers(8, 8 // groups, 3, 3)
    assert kinds(checked(conv, *args, mesh=X4, ins=(ROWS, P()), outs=ROWS)) == []


def test_setting_rows_moves_nothing():
    args = numbers(16, 3), numbers(4, 3, seed=1)
    assert kinds(checked(lambda a, u: jnp.asarray(a).at[5:9].set(u), *args, mesh=X4, ins=(ROWS, P()), outs=ROWS)) == []


@pytest.mark.parametrize("rows", [10, 5])
def test_nan_in_the_padding_reaches_no_result(rows):
    def fn(x):
        return x.max(0), x.mean(0), x.T @ x

    x = numbers(rows, 2)
    padded = np.pad(x, ((0, -rows % 4), (0, 0)), constant_values=np.nan)
    step = sw.jit(fn, mesh=X4, out_shardings=P(), hardware=SPLITTING)
    uneven = sw.UnevenArray(padded, x.shape, sw.Sharding.parse("x, _", X4))
    assert_same(step(uneven), fn(x))
    assert step.plan(uneven).cost.bytes <= 1.5 * 8 * 4


def test_an_unreduced_product_that_is_used_twice_is_reduced_once():
    def fn(x, w):
        def both(w):
            y = x @ w
            rows, columns = (lax.with_sharding_constraint(y, spec) for spec in (ROWS, P(None, "x")))
            return (rows**2).sum() + (columns**3).sum()

        return jax.grad(both)(w)

    plan = checked(fn, numbers(8, 256), numbers(256, 8), mesh=X4, ins=(P(None, "x"), ROWS), outs=ROWS)
    assert sum(kind in ("all_reduce", "reduce_scatter") for kind in kinds(plan)) == 1


@pytest.mark.parametrize("partitionable", [True, False])
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.sweep), 8])
def test_random_numbers_do_not_depend_on_the_mesh(devices, partitionable):
    def draw(seed):
        return jax.random.normal(jax.random.key(seed), (16, 6))

    with jax.threefry_partitionable(partitionable):
        plan = checked(draw, np.int32(7), mesh={"x": devices}, ins=P(), outs=ROWS, tolerance=1e-6)
    assert plan.cost.bytes <= (0 if partitionable else 16 * 6 * 4)


def test_an_associative_scan_moves_a_few_rows_a_level():
    x = numbers(1024, 16)
    plan = checked(lambda x: lax.associative_scan(jnp.add, x), x, mesh=X4, ins=ROWS, outs=ROWS)
    assert plan.cost.bytes <= 3 * 10 * x[0].nbytes


def test_gradients_over_microbatches_are_reduced_once():
    def accumulate(w, batches):
        def add(total, x):
            return total + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), None

        return lax.scan(add, jnp.zeros_like(w), batches)[0]

    plan = checked(accumulate, normal(8, 8), normal(5, 256, 8), mesh=X4, ins=(P(), P(None, "x")), outs=P())
    assert [(c.kind, c.trips) for c in plan.collectives] == [("all_reduce", 1)]


def test_an_uneven_vocabulary_goes_in_and_comes_out():
    table, ids = numbers(50257, 2), np.array([0, 50256, 7000], np.int32)
    step = sw.jit(lambda t, i: (t + 1, t[i]), mesh={"x": 8}, in_shardings=(ROWS, P()), out_shardings=(ROWS, P()))
    once, _ = step(table, ids)
    assert isinstance(once, sw.UnevenArray)
    assert_same(step(once, ids), (table + 2, table[ids] + 1))
    assert step.plan(table, ids).cost.bytes < 64


def test_empty_arrays_and_empty_tiles():
    def fn(x, y):
        return jnp.concatenate([x, y]), x * 2, x.sum(0)

    checked(fn, numbers(0, 3), numbers(2, 3), mesh=X4, ins=ROWS, outs=(ROWS, ROWS, P()), hardware=SPLITTING)


def test_a_lone_update_out_of_range_is_dropped():
    def write(x, at, row):
        return lax.scatter_min(x, at, row, lax.ScatterDimensionNumbers((0,), (0,), (0, 1)), mode="drop")

    def on_rows(x, at, row):
        return write(lax.with_sharding_constraint(x, ROWS), at, row)

    step = sw.jit(on_rows, mesh=X4, in_shardings=P(), out_shardings=ROWS, hardware=SPLITTING, strict=True)
    for at in [(16, 2), (16, 0), (5, 1), (-1, 0)]:
        args = normal(16, 12), np.array(at, np.int32), numbers(11)
        assert_same(step(*args), write(*args))
    assert kinds(step.plan(*args)) == []


def test_the_same_rows_are_picked_from_an_interleaving():
    def fn(x):
        return lax.pad(x, 0.0, [(0, 0, 1), (0, 0, 0)])[:2].repeat(2, 1)[::-1]

    checked(fn, numbers(8, 4) + 5, mesh=X4, ins=ROWS, outs=P(), hardware=SPLITTING)


@pytest.mark.parametrize("devices", [1, 4])
def test_negative_padding_of_a_convolution_is_a_slice(devices):
    """XLA's CPU back end gets this wrong on one device too, so the slice is the reference."""
    x, w = numbers(16, 9, 3), numbers(3, 9, 3)
    step = sw.jit(lambda x, w: lax.conv_general_dilated(x, w, (3,), [(-1, 2)]), mesh={"x": devices}, hardware=SPLITTING)
    assert_same(step(x, w), lax.conv_general_dilated(x[:, :, 1:], w, (3,), [(0, 2)]))


def test_a_constant_beside_partial_sums_counts_once():
    def fn(x, w):
        return jnp.concatenate([x @ w, jnp.ones((6, 2)), x @ w + 1]).sum(1)

    for hardware in (SPLITTING, sw.Hardware(flops_per_s=1e6, bytes_per_s=1e3, latency_s=0, memory_bytes_per_s=1e3)):
        ins = P("x", "y"), P("y")
        checked(fn, numbers(6, 64), numbers(64, 2), mesh={"x": 2, "y": 2}, ins=ins, outs=ROWS, hardware=hardware)


def test_a_program_whose_arguments_are_all_empty():
    checked(lambda x: x.T @ x, numbers(0, 4), mesh=X4, ins=P(), outs=ROWS)


def test_a_slice_of_a_slice_that_starts_out_of_range():
    x = numbers(8, 12)
    step = sw.jit(lambda x, at: lax.dynamic_slice_in_dim(x, at, 3, 1)[:, 1:2], mesh=X4, in_shardings=(ROWS, P()))
    assert_same(step(x, np.int32(12)), x[:, 10:11])
