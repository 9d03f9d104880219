"""Two halves of the batch hide each other's transfers, and give what the whole gives."""

import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core import compile as driver
from shardwright.core.fit.builder import Cut
from shardwright.core.fit.cuts import RegionGraph
from shardwright.core.fit.ops import OpFacts
from shardwright.core.halves.ahead import with_first_half_ahead
from shardwright.core.halves.cuts import HalfCutter
from shardwright.core.halves.turns import in_turns, scan_in_turns
from shardwright.core.ir.loops import body_of
from shardwright.core.job import Job
from shardwright.core.partitioner.cause import cause_of
from shardwright.core.partitioner.partition import partition
from shardwright.models import Llama
from shardwright.stablehlo import targets
from shardwright.stablehlo.dialect import STABLEHLO
from tests.support import TWO_STREAMS, assert_same, checked, normal
from tests.support.forced import Forced
from tests.support.generate import recipe
from tests.support.simulate import simulate
from tests.support.trials import describe, failure

FEATURES = P(None, None, "x")


@pytest.fixture(autouse=True)
def fenced_as_for_gpus():
    with mock.patch.dict(targets.TARGETS, cpu=replace(targets.CPU, needs_fences=True)):
        yield


def block(x, w):
    """Tensor parallelism, in which two matmuls share a gather. So windows would send everything twice."""
    whole = lax.with_sharding_constraint(x, P())
    hidden = lax.with_sharding_constraint(jnp.tanh(whole @ w[0]) * (whole @ w[1]), FEATURES)
    return lax.with_sharding_constraint(x + hidden @ w[2].T, FEATURES)


def unrolled(weights, x):
    for w in weights:
        x = block(x, w)
    return x


def scanned(weights, x):
    return lax.scan(lambda x, w: (block(block(x, w), w), None), x, weights)[0]


def trained(weights, x):
    return jax.grad(lambda weights: (jax.checkpoint(scanned)(weights, x) ** 2).sum())(weights)


def plan_of(fn, batch=4, layers=4, **options):
    columns = P(None, None, None, "x")
    layout = {"mesh": {"x": 4}, "ins": (columns, FEATURES), "outs": columns if fn is trained else FEATURES}
    args = normal(layers, 3, 16, 32) / 8 / layers**0.5, normal(batch, 6, 16)
    return checked(fn, *args, **layout, hardware=TWO_STREAMS, tolerance=1e-4, stages=False, **options)


@pytest.mark.parametrize("fn", [unrolled, scanned, trained])
def test_they_hide_transfers_on_the_critical_path(fn):
    whole = plan_of(fn, blocks=False)
    halved = plan_of(fn)
    assert halved.cost.seconds < 0.96 * whole.cost.seconds
    assert halved.cost.exposed_seconds < 0.5 * whole.cost.exposed_seconds
    assert halved.cost.flops <= 1.1 * whole.cost.flops  # A scan may start one trip too many.
    assert any(collective.reason.startswith("For one of two halves") for collective in halved.collectives)
    assert not any("two halves" in collective.reason for collective in whole.collectives)


def test_in_a_row_of_layers_only_the_first_gather_and_the_last_reduction_are_waited_for():
    timeline = plan_of(unrolled)._planned.compilation.timeline
    exposed = [event.exposed_s > 1e-9 for event, _ in timeline.collectives]
    assert exposed == [True] + [False] * 14 + [True]


def test_in_a_scan_the_first_half_runs_ahead_and_nothing_is_waited_for():
    timeline = plan_of(scanned, layers=24)._planned.compilation.timeline
    in_the_loop = [event.exposed_s for event, _ in timeline.collectives if event.trips > 1]
    assert in_the_loop == pytest.approx([0] * 8, abs=1e-9)


def test_a_batch_of_one_is_halved_along_its_positions():
    assert plan_of(unrolled, batch=1).cost.seconds < 0.95 * plan_of(unrolled, batch=1, blocks=False).cost.seconds


def test_a_llama_step_in_halves_gives_the_same_values():
    model = Llama(layers=2, width=32, hidden=64, heads=4, kv_heads=4, vocabulary=32, checkpoint=True)
    state = model.specs(None, "x")
    tokens = (abs(normal(4, 9)) * 9).astype("int32")
    layout = {"mesh": {"x": 4}, "ins": (state, state, P()), "outs": (state, state, P()), "method": "propagate"}
    plan = checked(model.step, model.init(0), model.init(1), tokens, **layout, hardware=TWO_STREAMS, tolerance=1e-4)
    matmuls = [op for op in plan._planned.compilation.program.body.ops if op.name == "stablehlo.dot_general"]
    assert sum(cause_of(op).half is not None for op in matmuls) > 0.9 * len(matmuls)


def test_latency_is_not_paid_twice_for_short_collectives():
    step = sw.jit(unrolled, mesh={"x": 4}, in_shardings=(P(None, None, None, "x"), FEATURES), hardware="h100")
    plan = step.plan(normal(4, 3, 16, 32), normal(4, 6, 16))
    assert plan.collectives and not any("two halves" in collective.reason for collective in plan.collectives)


def random_cuts(region, cutter, rng):
    """From any tensor and along any even factor of any dimension, whether or not that gains."""
    seeds = [
        (value, Cut(dim, outer, size // outer // 2))
        for op in region.ops
        for value in op.results
        if value.type.is_tensor and value.type.size and value.known is None
        for dim, size in enumerate(value.shape)
        for outer in range(1, size)
        if size % (2 * outer) == 0
    ]
    tried = [cutter.reach(RegionGraph(region), *seed) for seed in rng.sample(seeds, min(len(seeds), 4))]
    return max(tried, key=len, default={})


def cut_at_random(region, tiles, rng, counts):
    job = mock.Mock(dialect=STABLEHLO, options=mock.Mock(machine=tiles.machine))
    builder = STABLEHLO.fit_builder()
    cutter = HalfCutter(OpFacts(TWO_STREAMS), builder, lambda devices: Job.block_tiles(job, devices))
    ops = []
    for op in region.ops:
        if op.name == "sw.scan":
            halved = scan_in_turns(op, random_cuts(body_of(op), cutter, rng), builder)
            ahead = with_first_half_ahead(halved, tiles)
            counts["ahead"] += bool(ahead)
            ops += ahead or halved
        else:
            ops.append(op.map_control_flow(lambda inner: cut_at_random(inner, tiles, rng, counts)))
    region = region.with_ops(ops)
    cuts = random_cuts(region, cutter, rng)
    counts["cut"] += len(cuts)
    return in_turns(region, cuts, builder)


@contextmanager
def cutting_at_random():
    counts = Counter()

    def partition_and_cut(program, decisions, builder):
        body = partition(program, decisions, builder).body
        return program.with_body(cut_at_random(body, builder, random.Random(len(body.ops)), counts))

    with mock.patch.object(driver, "partition", partition_and_cut):
        yield counts


def check_random_programs(seeds, is_compiled):
    with cutting_at_random() as counts:
        for seed in seeds:
            drawn = recipe(seed, is_compiled=is_compiled)
            assert not failure(drawn), describe(drawn)
    assert counts["cut"] > 5 * len(seeds)


def tangled_scan(weights, x):
    """Carries that swap, that are returned twice and that are summed over the batch, and a stack of outputs."""

    def trip(carry, w):
        x, y, _, total = carry
        product = jnp.sin(x @ w)
        mixed = product @ w.T + y
        return (mixed, x, mixed, total + product.T @ y), product * total.sum()

    return lax.scan(trip, (x, -x, x, jnp.zeros((8, 8))), weights, reverse=True)


def test_a_scan_can_run_a_turn_ahead_under_any_options():
    args = normal(3, 8, 8) / 3, normal(12, 8)
    forced = Forced(jax.jit(tangled_scan).lower(*args).compiler_ir(), hardware=TWO_STREAMS, x=2, y=3)
    rng = random.Random(0)
    with cutting_at_random() as counts:
        for _ in range(40):
            body = forced.partitioned([forced.drawn(site, rng) for site in forced.graph.sites])
            for got in simulate(body, args, forced.mesh):
                assert_same(got, jax.tree.leaves(tangled_scan(*args)), 1e-4)
    assert counts["ahead"] >= 5


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 1000), marks=pytest.mark.sweep)], ids=len)
def test_random_programs_can_be_cut_anywhere(seeds):
    check_random_programs(seeds, is_compiled=False)


def test_xla_compiles_what_is_cut_anywhere():
    check_random_programs(range(300, 306), is_compiled=True)
