"""Bits, indices past 2^31, promises about padding, and rounding."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.ir import Type
from shardwright.stablehlo.builder import StableHloBuilder
from tests.support import kinds, normal, split
from tests.support.forced import Forced
from tests.support.simulate import simulate
from tests.support.steps import FLOATS, patterns


def each_option_alone(forced):
    """The per-device program for each option of each op, with the first option for all others."""
    for site, menu in enumerate(forced.menus):
        for option in menu:
            picks = [others[0] for others in forced.menus]
            picks[site] = option
            yield forced.partitioned(picks)


def moves(x, i):
    return x[i], x[jnp.stack([i, 0, 15])], x[3:4], jnp.roll(x, 3, 0), jnp.concatenate([x[i][None], x[1:2]])


@pytest.mark.parametrize("dtype", ["float32", "complex64", *FLOATS])
def test_moved_data_keeps_its_bits(dtype):
    x = patterns(16, 6, dtype=dtype, seed=0)
    if dtype == "float8_e5m2fnuz" and "--xla_cpu_use_fusion_emitters=false" in os.environ["XLA_FLAGS"]:
        pytest.skip("XLA's older emitters change some numbers of this type, even on one device")
    step = split(moves, in_shardings=(P("x"), P()), out_shardings=P(), hardware=sw.Hardware.preset("h100"))
    want = x[5], x[[5, 0, 15]], x[3:4], np.roll(x, 3, 0), x[[5, 1]]
    assert [np.asarray(got).tobytes() for got in step(x, 5)] == [array.tobytes() for array in want]


def test_a_lookup_in_narrow_floats_moves_no_more_than_its_bytes():
    table = jax.ShapeDtypeStruct((4096, 64), "bfloat16")
    ids = jax.ShapeDtypeStruct((8,), "i4")
    plan = split(lambda table, ids: table[ids], in_shardings=(P("x"), P()), out_shardings=P()).plan(table, ids)
    assert kinds(plan) == ["all_reduce"] and plan.cost.bytes == 2 * 7 / 8 * (8 * 64 * 2)
    assert "8x32xui32" in plan.stablehlo()


def test_data_beside_a_real_sum_keeps_its_bits():
    def beside(x, a):
        return jnp.concatenate([x, a.sum(0)])

    x = patterns(64, dtype="float32", seed=0)
    a = np.ones((8, 4), "f4")
    forced = Forced(jax.jit(beside).lower(x, a).as_text(), as_planned=True, x=2)
    for body in each_option_alone(forced):
        (got,) = simulate(body, [x, a], forced.mesh)[0]
        assert got[:64].tobytes() == x.tobytes()


def test_zeros_of_two_signs_are_two_constants():
    b = StableHloBuilder()
    type = Type((2,), "f32")
    assert b.full(0.0, type) is not b.full(-0.0, type) and b.full(-0.0, type).known is None


HUGE = (1 << 32) + 24
AT_SIZE = {
    "gather": lambda x, i: lax.gather(
        x, i[:, None], lax.GatherDimensionNumbers((), (0,), (0,)), (1,), mode="promise_in_bounds"
    ),
    "scatter": lambda x, i: lax.scatter_add(
        x, i[:, None], i.astype(x.dtype), lax.ScatterDimensionNumbers((), (0,), (0,))
    ),
    "dynamic_slice": lambda x, i: lax.dynamic_slice(x, [i[0]], [4], allow_negative_indices=False),
    "dynamic_update_slice": lambda x, i: lax.dynamic_update_slice(x, x[:4], [i[0]], allow_negative_indices=False),
    "pad": lambda x, i: lax.pad(x, np.int8(1), [(5, 1 << 31, 0)]),
    "concatenate": lambda x, i: lax.concatenate([x, -x], 0),
    "sum": lambda x, i: x[3:].sum(dtype="i1"),
}


@pytest.mark.parametrize("name", AT_SIZE)
def test_no_index_into_a_huge_dimension_is_narrowed(name):
    shapes = jax.ShapeDtypeStruct((HUGE,), "i1"), jax.ShapeDtypeStruct((4,), "i4")
    forced = Forced(jax.jit(AT_SIZE[name]).lower(*shapes).as_text(), x=8)
    for body in each_option_alone(forced):
        branches = {op.operands[0] for op in body.walk() if op.name == "sw.case"}
        for op in body.walk():
            narrow = [v for v in op.results if v.dtype == "i32" and v not in branches]
            assert not (narrow and op.name == "stablehlo.convert" and op.operands[0].dtype == "i64")
            assert all(abs(v.known or 0) < 1 << 31 and max(v.shape, default=0) < 1 << 31 for v in narrow)


@pytest.mark.parametrize("count", [13, 16])
def test_indices_are_promised_to_be_sorted_only_without_padding(count):
    def take(table, at):
        return table.at[at].get(indices_are_sorted=True, mode="promise_in_bounds")

    plan = split(take, in_shardings=(P(), P("x"))).plan(normal(32, 64), np.arange(count))
    assert not kinds(plan) and ("indices_are_sorted = true" in plan.stablehlo()) == (count == 16)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_ring_rounds_once(dtype):
    a = normal(16, 256).astype(dtype)
    w = normal(256, 16, seed=1).astype(dtype)
    forced = Forced(jax.jit(jnp.matmul).lower(a, w).as_text(), x=8)
    exact = a.astype("f8") @ w.astype("f8")
    rings = [option for option in forced.menus[0] if option.rule.strategy]
    assert {option.rule.strategy for option in rings} == {"windowed all-gather", "windowed reduce-scatter"}
    for ring in rings:
        body = forced.partitioned([ring, *(menu[0] for menu in forced.menus[1:])])
        got = simulate(body, [a, w], forced.mesh)[0][0]
        assert np.linalg.norm(got.astype("f8") - exact) <= 1.01 * np.linalg.norm(exact.astype(dtype) - exact)
