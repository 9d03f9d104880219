from unittest import mock

import pytest
from support import assert_same
from support.forced import on_one_device
from support.generate import build, describe, failure, recipe, shrink

import shardwright as sw
from shardwright.api.draft import Draft
from shardwright.planner import timeline
from shardwright.planner.search import Search
from shardwright.reshard.device import DeviceBuilder


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_gives_what_one_device_gives(seed):
    if failure(recipe(seed)):
        pytest.fail(describe(shrink(recipe(seed))))


def test_a_planted_fault_is_found_and_shrunk():
    with mock.patch.object(DeviceBuilder, "all_reduce", lambda self, x, axes, reduction: x):
        found = next(r for r in map(recipe, range(200)) if len(r.steps) > 2 and failure(r))
        smaller = shrink(found)
        assert isinstance(failure(smaller), AssertionError)
    assert len(smaller.steps) < len(found.steps)
    assert smaller.unsplit


@pytest.mark.parametrize("seed", range(100, 116))
def test_a_random_program_survives_waiting_pacing_and_merging(seed):
    """Every pause counts as long, the limit is hopeless, and every collective is small."""
    text, args, _ = build(recipe(seed))
    hardware = sw.Hardware(flops_per_s=1e3, bytes_per_s=1e9, latency_s=1e-5, memory_bytes_per_s=1e4, overlap=True)
    job = sw.partition(text, mesh={"x": 2, "y": 2}, hardware=hardware)._draft.job
    with mock.patch.object(timeline, "_LONG_OPS", 0):
        picks = Search(job.graph, job.settings.mesh, hardware).within(64)
    plan = sw.Plan(Draft(job, picks, paced=True), job.caller)
    assert_same(plan.run(*args), on_one_device(text, args))
    assert all(collective.reason for collective in plan.collectives) and plan._repr_html_()
