"""When the search chooses a pipeline, what it then sends, and what the user is told."""

import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.ir.loops import READS_SLICE, SCANNED, body_of
from shardwright.core.planner import merged_graph, search
from shardwright.core.sharding import Mesh
from shardwright.core.stages.schedule import Schedule
from tests.support import assert_same, checked, mesh_of, normal
from tests.support.layers import FEATURES, Model, Staged, schedules

WIDTH = 128
# A layer's weights take far longer to send than to use on the whole batch.
SLOW = sw.Hardware(flops_per_s=1e8, bytes_per_s=4e6, latency_s=0)
BY_LAYERS = P("x"), P()


def layer(x, w):
    return x + jnp.tanh(x @ w)


def scanned(stack, x):
    return (lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0] ** 2).mean()


def unrolled(layers, x):
    for w in layers:
        x = layer(x, w)
    return (x**2).mean()


def arguments(layers, batch=32):
    return normal(layers, WIDTH, WIDTH) / WIDTH, normal(batch, WIDTH)


def planned(loss, *args, **options):
    """The plan of the gradient, once that has the right values."""
    fn = jax.value_and_grad(loss, argnums=(0, 1))
    step = sw.jit(fn, **{"mesh": mesh_of(x=4), "hardware": SLOW, "in_shardings": BY_LAYERS} | options)
    assert_same(step(*args), jax.jit(fn)(*args), 1e-4)
    return step.plan(*args)


@pytest.fixture(scope="module")
def plan():
    return planned(scanned, *arguments(16))


def test_a_stack_that_is_split_by_layers_stays_where_it_is(plan):
    forward, backward = plan.pipelines
    assert (forward.axis, forward.stages, forward.layers, forward.is_backward) == ("x", 4, 16, False)
    assert backward.is_backward and backward.microbatches == forward.microbatches > 4
    assert [c.trips for c in plan.collectives if c.kind == "permute"] == [forward.microbatches + 3] * 4
    assert plan.cost.bytes < 2 * WIDTH * WIDTH * 4  # less than two of the 16 layers


def test_the_estimate_has_the_bubble(plan):
    useful = 3 * 16 * 2 * 32 * WIDTH * WIDTH / 4
    assert plan.cost.flops == pytest.approx(useful / (1 - plan.pipelines[0].bubble), rel=0.01)


def test_the_user_is_told(plan):
    text = plan.explain(advice=False)
    assert "16 layers in 4 stages over x, with 32 microbatches. The bubble takes 8.6% of its time." in text
    assert "pipeline at test_stages.py" in text and "passes a microbatch to its neighbour" in " ".join(text.split())
    assert "4 stages over x" in repr(plan)


def test_a_saved_pipeline_runs_and_says_the_same(plan, tmp_path):
    plan.save(tmp_path / "step.plan")
    loaded = sw.load(tmp_path / "step.plan")
    assert loaded.pipelines == plan.pipelines
    assert_same(loaded.run(*arguments(16)), jax.value_and_grad(scanned, argnums=(0, 1))(*arguments(16)), 1e-4)


def test_a_keyword_turns_it_off(plan):
    flat = planned(scanned, *arguments(16), stages=False)
    assert not flat.pipelines and flat.cost.seconds > plan.cost.seconds


def test_fast_links_need_no_pipeline():
    fast = sw.Hardware(flops_per_s=1e8, bytes_per_s=1e11, latency_s=0)
    assert not sw.jit(jax.grad(scanned), mesh={"x": 4}, hardware=fast).plan(*arguments(16)).pipelines


def test_layers_that_do_not_divide():
    stack, x = arguments(15)
    plan = planned(scanned, stack, x, in_shardings=("x, _, _", "_, _"), out_shardings=(P(), ("x, _, _", P())))
    assert plan.pipelines[0].layers == 15 and plan.pipelines[0].bubble > 1 / 16
    assert plan.cost.bytes < 2 * WIDTH * WIDTH * 4


def test_with_few_microbatches_layers_are_dealt_round_several_times():
    def forward(stack, x):
        return lax.scan(lambda x, w: (layer(x - x.mean(1, keepdims=True), w), None), x, stack)[0]

    stack, x = normal(32, WIDTH, WIDTH) / WIDTH, normal(4, 32, WIDTH)
    hardware = sw.Hardware(flops_per_s=2e8, bytes_per_s=1e7, latency_s=0)
    plan = checked(forward, stack, x, mesh=mesh_of(x=4), ins=(P(None, "x"), P("x")), outs=P("x"), hardware=hardware)
    (pipeline,) = plan.pipelines
    assert pipeline.microbatches == 4 and pipeline.rounds > 1 and pipeline.bubble < 3 / 7


def test_a_python_loop_is_staged_too():
    stack, x = arguments(16, batch=64)
    plan = planned(unrolled, list(stack), x, in_shardings=(P("x"), P()), hardware=SLOW)
    assert [(pipeline.layers, pipeline.is_backward) for pipeline in plan.pipelines] == [(16, False), (16, True)]


def test_the_slices_of_a_stack_are_planned_as_one_and_each_gets_its_own_layer():
    def groups_and_plan(layers):
        stack, x = arguments(layers, batch=64)
        with (
            mock.patch.object(merged_graph, "_MERGE_ABOVE_NODES", 0),
            mock.patch.object(search, "Round", side_effect=search.Round) as round,
        ):
            plan = planned(unrolled, list(stack), x, in_shardings=(P("x"), P()), hardware=SLOW)
        merged = [call.args[0] for call in round.call_args_list]
        return max(len(one.representatives) for one in merged if one.graph.graph.carry_sites), plan

    few, _ = groups_and_plan(16)
    many, plan = groups_and_plan(48)
    assert plan.pipelines and many < few + 16


def test_gradients_of_a_stage_are_reduced_over_data_once():
    hardware = sw.Hardware(flops_per_s=1e8, bytes_per_s={"x": 4e6, "data": 1e8}, latency_s=1e-5)
    stack, x = arguments(8, batch=128)
    options = {"in_shardings": (P("x"), P("data")), "out_shardings": (P(), (P("x"), P("data")))}
    plan = planned(scanned, stack, x, mesh=mesh_of(x=4, data=2), hardware=hardware, **options)
    assert plan.pipelines
    assert {c.trips for c in plan.collectives if c.axes == ("data",)} == {1}


def test_a_pipeline_recomputes_to_fit():
    stack, x = arguments(16, batch=512)
    hardware = sw.Hardware(flops_per_s=1e9, bytes_per_s=4e6, latency_s=0)
    roomy = sw.jit(jax.value_and_grad(scanned, (0, 1)), mesh={"x": 4}, in_shardings=BY_LAYERS, hardware=hardware)
    limit = 0.85 * roomy.plan(stack, x).cost.peak_memory
    plan = planned(scanned, stack, x, hardware=hardware, memory_limit=limit)
    assert plan.pipelines and any(rewrite.recomputed for rewrite in plan.rewrites)
    assert plan.cost.peak_memory <= limit


def test_a_constraint_that_gives_the_axis_a_job_is_kept():
    def pinned(stack, x):
        def step(x, w):
            return lax.with_sharding_constraint(layer(x, w), P("x")), None

        return lax.scan(step, x, stack)[0].sum()

    step = sw.jit(jax.grad(pinned), mesh=mesh_of(x=4), in_shardings=BY_LAYERS, hardware=SLOW)
    assert not step.plan(*arguments(16)).pipelines


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x - x.mean(0) - x.mean(1, keepdims=True), lambda x: (jax.debug.callback(lambda: None), x)[1]],
    ids=["a coupled batch", "an effect"],
)
def test_what_microbatches_would_change_is_not_staged(spoil):
    def forward(stack, x):
        return lax.scan(lambda x, w: (spoil(layer(x, w)), None), x, stack)[0]

    step = sw.jit(forward, mesh=mesh_of(x=4), in_shardings=BY_LAYERS, hardware=SLOW)
    assert not step.plan(*arguments(16)).pipelines


@pytest.mark.parametrize("form", ["scan", "python"])
@pytest.mark.parametrize("feature", FEATURES)
def test_both_passes_can_be_staged(form, feature):
    model = Model(random.Random(0), 5, form, [feature], gradient=True)
    staged = Staged(model.fn, model.args, s=2)
    assert [loop.descends for loop in staged.loops] == [False, True]


@pytest.mark.parametrize("share", [0.5, 0.65, 0.8])
def test_what_is_computed_again_inside_a_layer_is_staged_with_it(share):
    """Its barriers stand in the way of the terms of gradients, and of the indices of slices."""

    def block(x, w):
        for part in w:
            x = jnp.sin(jnp.tanh(x @ part[0]) @ part[1]) * x
        return x, None

    fn = jax.grad(lambda stack, x: lax.scan(block, x, stack)[0].sum())
    args = [[normal(4, 8, 8, seed=2 * i + j) for j in range(2)] for i in range(6)], normal(16, 8)
    staged = Staged(fn, args, recomputed_from=share, s=2)
    _, backward = staged.loops
    assert any(op.name == "sw.barrier" for op in body_of(backward.scan).ops)
    assert len(backward.reads) == sum(op.attr(SCANNED) == READS_SLICE for op in body_of(backward.scan).ops)
    assert_same(staged.at_random(random.Random(0)), jax.tree.leaves(fn(*args)), 1e-3)


@pytest.mark.parametrize("schedule", schedules(Mesh.parse("x=3").axis("x"), layers=7, rows=12), ids=str)
def test_each_round_of_a_microbatch_starts_just_when_the_last_is_back(schedule: Schedule):
    work = list(zip(*(column.tolist() for column in schedule.work()), strict=True))
    assert sorted(work) == list(np.ndindex(schedule.microbatches, schedule.rounds))
    for step, (microbatch, round) in enumerate(work):
        assert not round or work[step - schedule.lag * schedule.stages] == (microbatch, round - 1)


def test_search_offers_an_axis_for_stages():
    ranking = sw.search(jax.grad(scanned), *arguments(16, batch=64), devices=8, hardware=SLOW)
    assert ranking[0].pipelines and "stages over" in repr(ranking)
    assert "stage=2, x=4" in repr(ranking)
