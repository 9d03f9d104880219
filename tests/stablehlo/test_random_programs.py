import sys
from dataclasses import replace
from unittest import mock

import jax
import pytest

import shardwright as sw
from shardwright.api.planned import Planned
from shardwright.core.compile import Driver
from shardwright.core.ir import Region
from shardwright.core.planner import lifetimes
from shardwright.core.planner.search import Search
from shardwright.core.rules.registry import REGISTRY
from shardwright.stablehlo.device import DeviceBuilder
from shardwright.stablehlo.dialect import STABLEHLO
from shardwright.stablehlo.rules.custom import manual
from tests.support import assert_same
from tests.support.forced import on_one_device
from tests.support.generate import Program, recipe
from tests.support.trials import Trial, describe, failure, shrink


@pytest.mark.parametrize("drawn", [*map(recipe, range(300)), *(recipe(seed, True) for seed in range(300, 340))])
def test_a_random_program_gives_what_one_device_gives(drawn):
    if failure(drawn):
        pytest.fail(describe(shrink(drawn)))


@pytest.mark.parametrize("seed", range(400, 440))
def test_the_simulation_gives_what_xla_gives(seed):
    with jax.enable_x64(recipe(seed).has_64_bits):
        trial = Trial(recipe(seed))
        text = trial.reference.as_text()
        if "rng_bit_generator" in text or "f8E8M0FNU" in text:
            pytest.skip("the back end chooses the stream, and what becomes of numbers that the type lacks")
        got, want = trial.simulated_reference(), on_one_device(text, trial.program.args)
        trial.assert_same(got, want)


def first_to_fail(seeds):
    return next(filter(failure, map(recipe, seeds)), None)


def test_they_find_ops_that_are_merged_by_their_first_result():
    def careless(name, attrs, operands, results):
        return name, attrs, operands, results[0].type

    with mock.patch.object(sys.modules["shardwright.stablehlo.rewrites.inline"], "_merge_key", careless):
        assert first_to_fail(range(300))


def test_they_find_regions_that_differ_only_in_what_they_capture():
    signature = Region._signature

    def careless(region, numbers):
        return signature(region, Anonymous())

    class Anonymous(dict):
        def get(self, value, _):
            return super().get(value)

    def from_the_first_of_its_kind(op):
        return replace(manual(op), local=lambda local: local.b.inline(op.regions[0], local.tiles))

    with (
        mock.patch.object(Region, "_signature", careless),
        mock.patch.dict(REGISTRY, {"sdy.manual_computation": from_the_first_of_its_kind}),
    ):
        assert first_to_fail(range(300))


def test_they_find_data_that_is_moved_by_adding_floats():
    with mock.patch.object(DeviceBuilder, "_from_owners", lambda b, x, axes, dim: b._combine(x, axes, "sum", dim)):
        assert first_to_fail(range(4, 1500, 5))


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
    program = Program(recipe(seed))
    text, args = program.lowered(one_device=True).as_text(), program.args
    hardware = sw.Hardware(flops_per_s=1e3, bytes_per_s=1e9, latency_s=1e-5, memory_bytes_per_s=1e4, overlap=True)
    planned = sw.partition(text, mesh={"x": 2, "y": 2}, hardware=hardware)._planned
    driver = Driver(planned.compilation.job)
    with mock.patch.object(lifetimes, "_LONG_WAIT_OPS", 0):
        assignment = Search(driver.graph, STABLEHLO.builder(planned.settings.options.machine)).within(64)
    paced = Planned(driver.finish(assignment, must_pace=True), planned.settings, planned.caller)
    plan = sw.Plan(paced, planned.caller)
    assert_same(plan.run(*args), on_one_device(text, args))
    assert all(collective.reason for collective in plan.collectives) and plan._repr_html_()
