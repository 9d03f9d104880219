"""Fences keep the order of a schedule, and do not themselves make kernels wait."""

from dataclasses import replace

import pytest

import shardwright as sw
from shardwright.core.cost.timeline import estimate
from shardwright.core.ir import Struct, Type
from shardwright.core.schedule.fences import fence
from shardwright.core.target import Machine
from shardwright.stablehlo import targets
from shardwright.stablehlo.dialect import STABLEHLO

MESH = sw.Mesh.of({"x": 4})
HARDWARE = sw.Hardware(flops_per_s=1e11, bytes_per_s=1e9, latency_s=0, memory_bytes_per_s=1e9, streams=2)
ROWS_BY_COLUMNS = Struct("stablehlo.dot", (("lhs_contracting_dimensions", (1,)), ("rhs_contracting_dimensions", (0,))))


def matmul(b, x, w):
    return b.op("dot_general", (x, w), x.type.with_dim(1, w.shape[1]), dot_dimension_numbers=ROWS_BY_COLUMNS)


def gather(b, x):
    return b.all_gather(x, MESH.axes, 0)


def fenced(write, *shapes):
    builder = STABLEHLO.builder(Machine(MESH, HARDWARE, replace(targets.CPU, needs_fences=True)))
    return fence(builder.region([Type(shape, "f32") for shape in shapes], write), builder)


def named(region, name):
    return [op for op in region.ops if op.name.endswith(name)]


def waits_for(region, late, early):
    """A barrier waits for all of its operands."""
    needed = set(late.operands)
    for op in reversed(region.ops):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
    return early.result in needed


def test_a_prefetch_cannot_overtake_a_gather_that_is_waited_for():
    def write(b, x, v, w):
        urgent, early = gather(b, x), gather(b, w)
        return [matmul(b, matmul(b, urgent, v), early)]

    region = fenced(write, (64, 16), (16, 16), (4, 16))
    urgent, early = named(region, "all_gather")
    assert waits_for(region, early, urgent)


def test_a_long_prefetch_waits_for_a_very_short_one_that_is_needed_first():
    def write(b, x, u, v, w):
        short, long = gather(b, v), gather(b, w)
        return [matmul(b, matmul(b, matmul(b, x, u), short), long)]

    region = fenced(write, (64, 16), (16, 16), (4, 16), (4, 4096))
    short, long = named(region, "all_gather")
    assert waits_for(region, long, short)
    assert not waits_for(region, long, named(region, "dot_general")[0])


def test_the_second_step_of_a_gather_waits_for_the_kernel_that_hides_the_first():
    def write(b, x, v, w):
        half = gather(b, w)
        return [matmul(b, x, v), gather(b, half)]

    region = fenced(write, (64, 16), (16, 16), (1, 16))
    assert waits_for(region, named(region, "all_gather")[1], named(region, "dot_general")[0])


def test_a_gather_stays_hidden_behind_the_light_kernels_between_two_matmuls():
    def write(b, x, u, v, w):
        weights = gather(b, w)
        scores = matmul(b, x, u)
        for _ in range(30):
            scores = b.op("exponential", (scores,), scores.type)
        return [matmul(b, matmul(b, v, scores), weights)]

    region = fenced(write, (256, 8), (8, 256), (8, 256), (64, 1024))
    assert estimate(region, HARDWARE).exposed_seconds == 0


@pytest.mark.parametrize("short_rows", [16, 20])
def test_a_short_gather_is_hidden_though_a_long_one_must_not_overtake_it(short_rows):
    def write(b, x, u, v, w):
        short = gather(b, v)
        long = gather(b, w)
        x = matmul(b, matmul(b, x, u), short)
        for _ in range(8):
            x = matmul(b, x, b.full(1, Type((256, 256), "f32")))
        return [matmul(b, x, long)]

    region = fenced(write, (128, 64), (64, 4 * short_rows), (short_rows, 256), (64, 1024))
    short, long = named(region, "all_gather")
    assert waits_for(region, long, short)
    assert estimate(region, HARDWARE).exposed_seconds == 0
