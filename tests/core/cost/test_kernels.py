"""Kernels on a chip: what is fused, what passes through memory, and the rate of each type."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl

import shardwright as sw
from shardwright.core.cost.timeline import estimate
from shardwright.core.ir import Type
from shardwright.core.target import Machine
from shardwright.core.target.hardware import Chip
from shardwright.stablehlo.dialect import STABLEHLO
from shardwright.stablehlo.targets import GPU

# A byte through memory takes a second, and a launch so long that the two can be told apart in the sum.
LAUNCH = 1e9
COUNTING = sw.Hardware(flops_per_s=1e30, bytes_per_s=1, latency_s=0, memory_bytes_per_s=1, chip=Chip(launch_s=LAUNCH))
FUSING = replace(COUNTING, chip=Chip(launch_s=LAUNCH, fuses_matmuls=True))

N = 64
PASS = 4 * N * N
X = jax.ShapeDtypeStruct((N, N), "float32")


def seconds(function, *shapes, hardware, platform="cuda"):
    return sw.jit(function, mesh={"x": 1}, hardware=hardware, platform=platform).plan(*shapes).cost.seconds


def kernels_and_passes(function, *shapes, hardware=COUNTING, **options):
    kernels, touched = divmod(seconds(function, *shapes, hardware=hardware, **options), LAUNCH)
    return kernels, pytest.approx(touched / PASS, abs=0.05)


def moments(p, m, g):
    m = 0.9 * m + g
    return p - m / jnp.sqrt(g), m


@pytest.mark.parametrize(
    ("function", "operands", "kernels", "passes"),
    [
        pytest.param(lambda x: jnp.tanh(x * x + 1) * x, 1, 1, 2, id="a chain reads its input once"),
        pytest.param(lambda x: jnp.exp(x).sum(), 1, 1, 1, id="a reduction computes its operand"),
        pytest.param(lambda x: x[: N // 4] * 2, 1, 1, 0.5, id="a slice reads only itself"),
        pytest.param(lambda x: x / (x * x).sum(1, keepdims=True), 1, 2, 3, id="a norm needs two kernels"),
        pytest.param(moments, 3, 1, 5, id="results share a kernel"),
        pytest.param(lambda x, y: x.T @ y, 2, 1, 3, id="a matmul transposes"),
        pytest.param(lambda x, y: jnp.tanh(jnp.tanh(x) @ y), 2, 3, 7, id="a matmul's operands are stored"),
        pytest.param(lambda x: jnp.tanh(lax.optimization_barrier(x * 2)), 1, 2, 4, id="a barrier's are stored"),
    ],
)
def test_fusion(function, operands, kernels, passes):
    assert kernels_and_passes(function, *[X] * operands) == (kernels, passes)


def test_a_chip_that_fuses_matmuls_stores_nothing_round_them():
    assert kernels_and_passes(lambda x, y: jnp.tanh(jnp.tanh(x) @ y), X, X, hardware=FUSING) == (1, 3)


def test_an_update_writes_only_itself():
    stack = jax.ShapeDtypeStruct((100, N, N), "float32")
    assert kernels_and_passes(lambda s, x: lax.dynamic_update_slice(s, x[None] * 2, (3, 0, 0)), stack, X) == (1, 2)


def test_a_matmul_reads_quantized_weights_as_they_are_stored():
    weights = jax.ShapeDtypeStruct((N, N), "int8")
    assert kernels_and_passes(lambda x, w: x @ (w.astype(x.dtype) * 0.5), X, weights) == (1, 2.25)


def test_a_kernel_moves_the_bytes_that_it_states():
    def copy(x, out):
        out[...] = x[...]

    call = pl.pallas_call(copy, X, cost_estimate=pl.CostEstimate(0, 0, 7 * PASS))
    on_tiles = jax.shard_map(call, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    assert sw.jit(on_tiles, mesh={"x": 2}, hardware=COUNTING, platform="tpu").plan(X).cost.seconds == LAUNCH + 7 * PASS


@pytest.mark.parametrize(
    ("dtype", "precision", "slower"),
    [("float8_e4m3fn", None, 0.5), ("int8", None, 0.5), ("float32", None, 2), ("float32", "highest", 15)],
)
def test_each_type_has_its_rate(dtype, precision, slower):
    def square(dtype, precision):
        x = jax.ShapeDtypeStruct((8192, 8192), dtype)
        return seconds(partial(jnp.matmul, precision=precision), x, x, hardware="h100")

    assert square(dtype, precision) / square("bfloat16", None) == pytest.approx(slower, rel=0.01)


def test_a_matmul_is_padded_to_the_matrix_unit():
    hardware = replace(COUNTING, flops_per_s=1, memory_bytes_per_s=1e30, chip=Chip(launch_s=0, tile=128))
    x, w = jax.ShapeDtypeStruct((1000, 130), "bfloat16"), jax.ShapeDtypeStruct((130, 100), "bfloat16")
    assert seconds(jnp.matmul, x, w, hardware=hardware) == pytest.approx(2 * 1024 * 256 * 104)


def test_a_hidden_collective_slows_the_kernels_beside_it():
    mesh = sw.Mesh.of({"x": 8})

    def gather_and_add(b, w, x):
        return [b.all_gather(w, mesh.axes, 0), b.add(x, x)]

    def cost(contention):
        h100 = sw.Hardware.preset("h100")
        hardware = replace(h100, chip=replace(h100.chip, contention=contention))
        b = STABLEHLO.builder(Machine(mesh, hardware, GPU))
        body = b.region([Type((512, 512), "f32"), Type((1 << 14, 1 << 14), "f32")], gather_and_add)
        timeline = estimate(body, hardware)
        return timeline.seconds, timeline.events[0].transfer_s

    (free_s, transfer_s), (slowed_s, _) = cost(0), cost(0.25)
    assert slowed_s - free_s == pytest.approx(0.25 * transfer_s)
