"""The matmuls that give the weights' gradients run while the backward pass waits for an activation's gradient."""

import random
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.schedule import overlap
from shardwright.stablehlo import targets
from tests.support import TWO_STREAMS, assert_same, checked, normal
from tests.support.forced import Forced
from tests.support.simulate import simulate

FENCED = replace(targets.CPU, needs_fences=True)
LAYERS = 6
HARDWARE = sw.Hardware(flops_per_s=1e6, bytes_per_s=3e5, latency_s=0, streams=2)


def block(x, weights):
    up, down = weights
    return x + jnp.sin(x @ up) @ down, None


def scanned(weights, x):
    return (lax.scan(block, x, weights)[0] ** 2).sum()


def unrolled(weights, x):
    for layer in weights:
        x, _ = block(x, layer)
    return (x**2).sum()


def tensor_parallel(loss, **options):
    """The plan of the gradient, once that has the right values. Each layer all-reduces once in each pass."""
    weights = normal(LAYERS, 16, 64) / 8, normal(LAYERS, 64, 16) / 8
    specs = P(None, None, "x"), P(None, "x")
    if loss is unrolled:
        weights = list(zip(*weights, strict=True))
        specs = [(P(None, "x"), P("x"))] * LAYERS
    layout = {"mesh": {"x": 4}, "ins": (specs, P()), "outs": specs, "hardware": HARDWARE, "method": "propagate"}
    with mock.patch.dict(targets.TARGETS, cpu=FENCED):
        return checked(jax.grad(loss), weights, normal(64, 16), **layout, blocks=False, tolerance=1e-4, **options)


def in_their_order(loss, **options):
    with mock.patch.object(overlap, "side_work", return_value=set()):
        return tensor_parallel(loss, **options)


@pytest.mark.parametrize("loss", [scanned, unrolled])
def test_the_all_reduces_of_the_backward_pass_are_hidden(loss):
    plan = tensor_parallel(loss)
    one_pass_s = sum(collective.seconds for collective in plan.collectives) / 2
    assert {collective.kind for collective in plan.collectives} == {"all_reduce"}
    assert plan.cost.bytes == in_their_order(loss).cost.bytes
    assert plan.cost.seconds < in_their_order(loss).cost.seconds - 0.7 * one_pass_s


@pytest.mark.parametrize("loss", [scanned, unrolled])
def test_what_is_held_back_stays_within_the_limit(loss):
    limit = tensor_parallel(loss).cost.peak_memory - 1
    assert tensor_parallel(loss, memory_limit=limit, recompute=False).cost.peak_memory <= limit


@pytest.mark.parametrize("seed", range(8))
def test_any_shardings_keep_their_values_with_all_side_work_held(seed):
    args = (normal(3, 6, 10) / 3, normal(3, 10, 6) / 3), normal(7, 6)
    gradient = jax.value_and_grad(scanned, argnums=(0, 1))
    forced = Forced(jax.jit(gradient).lower(*args).compiler_ir(), target=FENCED, hardware=TWO_STREAMS, x=2, y=2)
    rng = random.Random(seed)
    with (
        mock.patch.object(overlap, "_WORTH_FILLING", -10),
        mock.patch.object(overlap, "_KERNELS_HELD", (1 + seed % 4,)),
        mock.patch.object(overlap, "FillingOrder", side_effect=overlap.FillingOrder) as filling,
    ):
        body = forced.partitioned([forced.drawn(site, rng) for site in forced.graph.sites])
    assert filling.called
    for got in simulate(body, jax.tree.leaves(args), forced.mesh):
        assert_same(got, jax.tree.leaves(gradient(*args)), 1e-4)
