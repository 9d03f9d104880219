"""On two streams, transfers are hidden behind compute, within the memory limit, and the values stay the same."""

import math
import random
from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.ir import Struct, Type
from shardwright.core.ir.loops import body_of
from shardwright.core.planner.hiding import hideable_values
from shardwright.core.schedule import across_trips
from shardwright.core.schedule.overlap import overlap
from shardwright.core.target import Machine
from shardwright.jax_runtime.xla_options import in_this_xla
from shardwright.stablehlo import targets
from shardwright.stablehlo.dialect import STABLEHLO
from tests.support import SLOW_LINKS, TWO_STREAMS, assert_same, checked, normal
from tests.support.forced import Forced
from tests.support.simulate import simulate

FENCED = replace(targets.CPU, needs_fences=True)
ROWS = P("x")
STACKED = P(None, "x")


@pytest.fixture(autouse=True)
def fenced_as_for_gpus():
    with mock.patch.dict(targets.TARGETS, cpu=FENCED):
        yield


def layer(x, w):
    return jnp.tanh(x @ w)


def unrolled(weights, x):
    for w in weights:
        x = layer(x, w)
    return x


def scanned(weights, x, body=layer, **options):
    return lax.scan(lambda x, w: (body(x, w), None), x, weights, **options)[0]


def gradient(model):
    return jax.grad(lambda weights, x: (model(weights, x) ** 2).sum())


def timeline(plan):
    return plan._planned.compilation.timeline


def hidden_share(plan):
    return 1 - timeline(plan).exposed_seconds / sum(event.transfer_s for event, _ in timeline(plan).collectives)


def fsdp(fn, weights, spec, outs, **options):
    x = normal(512, 16)
    return checked(
        fn, weights, x, mesh={"x": 8}, ins=(spec, ROWS), outs=outs, hardware=TWO_STREAMS, tolerance=1e-4, **options
    )


def test_all_gathers_but_the_first_are_hidden_behind_earlier_layers():
    plan = fsdp(unrolled, [normal(16, 16, seed=i) / 4 for i in range(6)], ROWS, ROWS)
    assert [event.exposed_s > 0 for event, _ in timeline(plan).collectives] == [True] + [False] * 5


def test_one_stream_hides_nothing():
    step = sw.jit(unrolled, mesh={"x": 8}, in_shardings=ROWS, hardware=replace(TWO_STREAMS, streams=1))
    assert hidden_share(step.plan([normal(16, 16)] * 6, normal(512, 16))) == pytest.approx(0)


@pytest.mark.parametrize(
    "options",
    [{}, {"reverse": True}, {"body": jax.checkpoint(layer)}, {"unroll": 2}],
    ids=["forward", "reverse", "another body", "unrolled"],
)
def test_a_scan_prefetches_its_weights_and_reduces_behind_the_next_trip(options):
    plan = fsdp(gradient(lambda w, x: scanned(w, x, **options)), normal(12, 16, 16) / 4, STACKED, STACKED)
    in_loops = [event for event, _ in timeline(plan).collectives if event.trips > 1]
    assert {event.transfer.kind for event in in_loops} == {"all_gather", "reduce_scatter"}
    assert [event.exposed_s for event in in_loops] == pytest.approx([0] * len(in_loops), abs=1e-9)


def test_a_reduction_that_ends_a_trip_is_deferred():
    def outer_products(xs):
        return lax.map(lambda x: x.T @ x, xs)

    plan = checked(outer_products, normal(10, 512, 16), mesh={"x": 8}, ins=STACKED, outs=STACKED, hardware=TWO_STREAMS)
    assert [(event.trips, event.exposed_s > 0) for event, _ in timeline(plan).collectives] == [(10, False), (1, True)]


def test_prefetching_stays_within_the_memory_limit():
    shapes = [jax.ShapeDtypeStruct((1024, 1024), "f4")] * 8, jax.ShapeDtypeStruct((32768, 1024), "f4")
    hardware = sw.Hardware(flops_per_s=1e12, bytes_per_s=1e9, latency_s=0, streams=2)

    def plan(**options):
        return sw.jit(unrolled, mesh={"x": 8}, in_shardings=ROWS, out_shardings=ROWS, **options).plan(*shapes)

    in_order = plan(hardware=replace(hardware, streams=1)).cost.peak_memory
    roomy = plan(hardware=hardware)
    tight = plan(hardware=hardware, memory_limit=in_order * 1.02)
    assert roomy.cost.peak_memory == pytest.approx(in_order + 4 * 1024**2, rel=0.02)
    assert hidden_share(roomy) == pytest.approx(7 / 8, abs=0.01)
    assert tight.cost.peak_memory <= in_order * 1.02


def test_weights_are_prefetched_wherever_there_is_room_though_the_peak_leaves_none():
    def with_wide_head(weights, head, x):
        logits = unrolled(weights, x) @ head
        return (logits @ head.T).sum(1)

    f32 = partial(jax.ShapeDtypeStruct, dtype="f4")
    shapes = [f32((1024, 1024))] * 8, f32((1024, 8192)), f32((32768, 1024))
    hardware = sw.Hardware(flops_per_s=1e12, bytes_per_s=1e9, latency_s=0, streams=2)
    layout = {"mesh": {"x": 8}, "in_shardings": (ROWS, P(), ROWS), "out_shardings": ROWS, "method": "propagate"}
    step = partial(sw.jit, with_wide_head, **layout, recompute=False, blocks=False)
    peak = step(hardware=replace(hardware, streams=1)).plan(*shapes).cost.peak_memory
    tight = step(hardware=hardware, memory_limit=peak).plan(*shapes)
    assert tight.cost.peak_memory <= peak
    assert hidden_share(tight) == pytest.approx(7 / 8, abs=0.01)


def test_a_large_scatter_is_not_run_early_for_the_sake_of_a_small_reduction():
    def with_counts(weights, x, labels):
        y = unrolled(weights, x)
        counts = jnp.zeros((len(x), 4096)).at[jnp.arange(len(x)), labels].add(1)
        return (y @ y[:16].T).sum() + (counts * counts.sum(0)).sum(1)

    step = sw.jit(
        with_counts, mesh={"x": 8}, in_shardings=ROWS, out_shardings=ROWS, hardware=TWO_STREAMS, method="propagate"
    )
    plan = step.plan([normal(16, 16)] * 4, normal(512, 16), jnp.zeros(512, "int32"))
    names = [op.name for op in plan._planned.compilation.program.body.ops]
    assert names[: names.index("stablehlo.scatter")].count("stablehlo.dot_general") == 4


def test_more_bytes_are_moved_where_they_can_be_hidden():
    """Tensor parallelism would move less than gathering the weights does, but on the critical path."""

    def blocks(weights, x):
        return scanned(weights, x, lambda x, w: x + jnp.tanh(x @ w[0]) @ w[1])

    shapes = jax.ShapeDtypeStruct((16, 1024, 4096), "f4"), jax.ShapeDtypeStruct((16, 4096, 1024), "f4")
    hardware = sw.Hardware(flops_per_s=1e12, bytes_per_s=7e9, latency_s=0, streams=2)
    ins = (P(None, None, "x"), P(None, "x")), ROWS

    def cost(streams):
        machine = replace(hardware, streams=streams)
        step = sw.jit(blocks, mesh={"x": 8}, in_shardings=ins, hardware=machine, stages=False)
        return step.plan(shapes, jax.ShapeDtypeStruct((3072, 1024), "f4")).cost

    assert cost(2).bytes > 1.2 * cost(1).bytes
    assert cost(2).seconds < 0.75 * cost(1).seconds


def test_nothing_is_hoped_to_hide_a_whole_stack_even_before_it_is_cast():
    def loss(weights, x):
        return (scanned(weights.astype("bfloat16"), x, jax.checkpoint(layer)).astype("f4") ** 2).sum()

    weights = normal(3, 16, 16)
    graph = Forced(jax.jit(jax.grad(loss)).lower(weights, normal(64, 16).astype("bfloat16")).compiler_ir(), x=4).graph
    hideable = hideable_values(graph)
    (cast,) = [op for op in graph.body.ops if graph.body.args[0] in op.operands]
    assert cast.result not in hideable
    assert any(value.shape == weights.shape[1:] for value in hideable)


def test_the_users_own_barrier_is_not_passed():
    def held(x, w):
        x, w = lax.optimization_barrier((x, w))
        return layer(x, lax.with_sharding_constraint(w, P()))

    plan = fsdp(lambda w, x: scanned(w, x, held), normal(6, 16, 16) / 4, STACKED, ROWS)
    (scan,) = [op for op in plan._planned.compilation.job.program.body.ops if op.name == "sw.scan"]
    assert "sw.barrier" in [op.name for op in body_of(scan).ops]


def test_gpus_get_the_options_that_the_overlap_counts_on_unless_the_user_sets_them():
    own = {"xla_gpu_enable_latency_hiding_scheduler": False}
    step = sw.jit(unrolled, mesh={"x": 8}, hardware="h100", platform="cuda", compiler_options=own)
    options = step.plan([normal(16, 16)], normal(8, 16))._runner.jit_options["compiler_options"]
    assert options == in_this_xla(dict(targets.GPU.overlap_options) | own)
    assert jax.jit(jnp.negative, compiler_options=options)(1) == -1  # XLA refuses an option that it does not know.


def mixed_scan(weights, biases, x):
    """Stacks that are reduced, scaled by a carry, read again and returned twice."""

    def trip(carry, inputs):
        x, last = carry
        w, bias = inputs
        gram = x.T @ x
        return (jnp.sin(x @ w + bias), gram.sum(0)), (gram * last, gram, x.sum(0), w @ w)

    return lax.scan(trip, (x, x[0]), (weights, biases), reverse=True)


@pytest.mark.parametrize("seed", range(12))
def test_all_that_can_cross_trips_does_so_with_the_same_values(seed):
    args = normal(3, 6, 6) / 3, normal(3, 6), normal(7, 6)
    lowered = jax.jit(mixed_scan).lower(*args)
    forced = Forced(lowered.compiler_ir(), target=FENCED, hardware=TWO_STREAMS, x=2, y=2)
    rng = random.Random(seed)
    with (
        mock.patch("shardwright.core.schedule.overlap._WORTHWHILE", -10),
        mock.patch.object(across_trips, "prefetch", side_effect=across_trips.prefetch) as prefetch,
        mock.patch.object(across_trips, "defer", side_effect=across_trips.defer) as defer,
    ):
        body = forced.partitioned([forced.drawn(site, rng) for site in forced.graph.sites])
    assert prefetch.called or defer.called
    for got in simulate(body, args, forced.mesh):
        assert_same(got, jax.tree.leaves(mixed_scan(*args)), 1e-4)


def test_a_gather_on_the_critical_path_is_hidden_by_windows():
    layout = {"mesh": {"x": 4}, "ins": (ROWS, P(None, "x")), "outs": P(None, "x"), "hardware": TWO_STREAMS}
    plan = checked(jnp.matmul, normal(64, 32), normal(32, 128), **layout)
    assert {collective.kind for collective in plan.collectives} == {"permute"}
    assert hidden_share(plan) == pytest.approx(1)


def test_a_gather_in_a_loop_around_loops_depends_on_a_carry_on_gpus():
    def accumulate(w, batches):
        def add(total, x):
            return total + scanned(w, lax.with_sharding_constraint(x, P())).sum(), None

        return lax.scan(add, 0.0, batches)[0]

    step = sw.jit(accumulate, mesh={"x": 8}, in_shardings=(P(), STACKED), hardware=SLOW_LINKS, platform="cuda")
    lowered = step.plan(normal(3, 16, 16), normal(4, 64, 16))._planned.compilation.lowered
    ops = list(lowered.body.walk())
    (gather,) = [op for op in ops if op.name == "sw.all_gather"]
    assert [op.name for op in ops if gather.operands[0] in op.results] == ["sw.barrier"]


@pytest.mark.parametrize(("spare_bytes", "matmuls_before"), [(math.inf, 0), (0, 6)])
def test_a_sum_that_waits_in_pieces_is_gathered_early_only_if_there_is_room(spare_bytes, matmuls_before):
    mesh, square = sw.Mesh.of({"x": 4}), Type((64, 64), "f32")
    dims = Struct("stablehlo.dot", (("lhs_contracting_dimensions", (1,)), ("rhs_contracting_dimensions", (0,))))

    def with_late_use(b, terms, x):
        pieces = b.reduce_scatter(terms, mesh.axes, "sum", 0)
        for _ in range(6):
            x = b.op("dot_general", (x, x), square, dot_dimension_numbers=dims)
        return [b.add(x, b.all_gather(pieces, mesh.axes, 0))]

    builder = STABLEHLO.builder(Machine(mesh, TWO_STREAMS, FENCED))
    region = builder.region([square, square], with_late_use)
    names = [op.name for op in overlap(region, builder, [spare_bytes] * len(region.ops)).ops]
    assert names[: names.index("sw.all_gather")].count("stablehlo.dot_general") == pytest.approx(matmuls_before, abs=1)
