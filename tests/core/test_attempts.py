"""A large program is written out only for those searches that might give a quicker plan."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.attempts import Attempts
from shardwright.core.compile import Driver
from shardwright.core.planner import graph
from shardwright.core.planner.search import Search


def blocks(weights, x):
    for up, down in weights:
        x = x + jnp.tanh(x @ up) @ down
    return x


def planned(rows, is_large):
    """The plan's seconds, and how often the program was partitioned and scheduled for it."""
    weights = [(jax.ShapeDtypeStruct((1024, 4096), "f4"), jax.ShapeDtypeStruct((4096, 1024), "f4"))] * 6
    hardware = sw.Hardware(flops_per_s=1e12, bytes_per_s=7e9, latency_s=0, streams=2)
    ins = [(P(None, "x"), P("x"))] * 6, P("x")
    step = sw.jit(blocks, mesh={"x": 8}, in_shardings=ins, hardware=hardware, stages=False, blocks=False)
    with (
        mock.patch.object(graph, "_LARGE_ABOVE_SITES", 0 if is_large else 10**6),
        mock.patch.object(Driver, "finish", autospec=True, side_effect=Driver.finish) as finish,
    ):
        return step.plan(weights, jax.ShapeDtypeStruct((rows, 1024), "f4")).cost.seconds, finish.call_count


@pytest.mark.parametrize("rows", [256, 1024, 3072, 32768])
def test_the_attempts_that_are_left_out_would_not_have_won(rows):
    seconds, count = planned(rows, is_large=True)
    thorough_seconds, thorough_count = planned(rows, is_large=False)
    assert seconds <= 1.01 * thorough_seconds
    assert count <= thorough_count


def test_a_hope_to_hide_more_than_compute_can_is_not_written_out():
    assert planned(1024, is_large=True)[1] < planned(1024, is_large=False)[1]


def test_two_plans_that_are_about_as_quick_lead_to_a_quicker_one_between_them():
    weights = [(jax.ShapeDtypeStruct((1024, n), "f4"), jax.ShapeDtypeStruct((n, 1024), "f4")) for n in (2048, 4096)] * 3
    hardware = sw.Hardware(flops_per_s=1e12, bytes_per_s=3e9, latency_s=0, streams=2)
    ins = [(P(None, "x"), P("x"))] * 6, P("x")
    step = partial(sw.jit, blocks, mesh={"x": 8}, in_shardings=ins, hardware=hardware, stages=False, blocks=False)
    x = jax.ShapeDtypeStruct((2048, 1024), "f4")
    with mock.patch.object(Attempts, "_between_the_attempts", return_value=None):
        either_s = step().plan(weights, x).cost.seconds
    assert step().plan(weights, x).cost.seconds < 0.95 * either_s


def test_a_retry_goes_on_under_the_limit_if_it_repeats_a_result_that_passed_it():
    shapes = [(jax.ShapeDtypeStruct((1024, 1024), "f4"),) * 2] * 4, jax.ShapeDtypeStruct((65536, 1024), "f4")
    hardware = sw.Hardware(flops_per_s=1e12, bytes_per_s=2e8, latency_s=0, streams=2)
    gradient = jax.grad(lambda weights, x: (blocks(weights, x) ** 2).sum())
    as_written = {"stages": False, "blocks": False, "recompute": False}
    step = partial(sw.jit, gradient, mesh={"x": 8}, in_shardings=P("x"), hardware=hardware, **as_written)
    limit = step().plan(*shapes).cost.peak_memory - 16 * 1024**2
    with mock.patch.object(Search, "within", autospec=True, side_effect=Search.within) as within:
        assert step(memory_limit=limit).plan(*shapes).cost.peak_memory <= limit
    assert len({call.args[0] for call in within.call_args_list}) == 3
