"""Random programs, under a random option for every op, give what one device gives.

The quick seeds were picked by a trace. Those that are simulated use every kind of step and every mesh five times or
more, and every element type. They also reach every line of the StableHLO rules, rewrites and reshards that all 300
reach. The other two sets use every kind of step, mesh and element type of their ranges once. A change to
tests/support/steps.py changes the programs: then run `pytest -m sweep` on this file, and pick again.
"""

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
from shardwright.stablehlo.rewrites import inline
from shardwright.stablehlo.rules.manual import manual_computation
from tests.support import assert_same
from tests.support.forced import on_one_device
from tests.support.generate import Program, recipe
from tests.support.trials import Trial, describe, failure, shrink

QUICK_SIMULATED = {4, 5, 7, 12, 15, 16, 25, 27, 39, 41, 45, 48, 50, 60, 71, 73, 90, 92, 99, 103, 106, 112, 119, 129}
QUICK_SIMULATED |= {130, 133, 134, 135, 142, 145, 150, 155, 157, 159, 161, 172, 182, 186, 197, 199, 216, 219, 226}
QUICK_SIMULATED |= {227, 230, 234, 235, 247, 248, 253, 255, 256, 260, 261, 265, 267}
QUICK_COMPILED = {300, 301, 302, 303, 304, 305, 308, 311, 314, 315, 316, 319, 321, 325, 330, 331, 332, 339}
QUICK_AGAINST_XLA = {401, 402, 404, 405, 406, 409, 413, 415, 416, 420, 421, 423, 424, 425, 426, 437, 438}


def seeds(every, quick):
    return [pytest.param(seed, marks=[] if seed in quick else [pytest.mark.sweep]) for seed in every]


def assert_passes(drawn):
    if failure(drawn):
        pytest.fail(describe(shrink(drawn)))


@pytest.mark.parametrize("seed", seeds(range(300), QUICK_SIMULATED))
def test_a_simulated_program_gives_what_one_device_gives(seed):
    assert_passes(recipe(seed))


@pytest.mark.parametrize("seed", seeds(range(300, 340), QUICK_COMPILED))
def test_a_compiled_program_gives_what_one_device_gives(seed):
    assert_passes(recipe(seed, is_compiled=True))


@pytest.mark.parametrize("seed", seeds(range(400, 440), QUICK_AGAINST_XLA))
def test_the_simulation_gives_what_xla_gives(seed):
    with jax.enable_x64(recipe(seed).has_64_bits):
        trial = Trial(recipe(seed))
        text = trial.reference.as_text()
        if "rng_bit_generator" in text or "f8E8M0FNU" in text:
            pytest.skip("the back end chooses the stream, and what becomes of numbers that the type lacks")
        trial.assert_same(trial.simulated_reference(), on_one_device(text, trial.program.args))


def finders(known, searched):
    """The seeds to try on a planted fault: one that is `known` to find it, or in a sweep all that are `searched`."""
    assert known in QUICK_SIMULATED, "it must be seen to pass without the fault"
    search = pytest.param(searched, id="search", marks=pytest.mark.sweep)
    return pytest.mark.parametrize("tried", [pytest.param([known], id="known"), search])


def first_to_fail(tried):
    return next(filter(failure, map(recipe, tried)), None)


@finders(25, range(300))
def test_they_find_ops_that_are_merged_by_their_first_result(tried):
    def careless(name, attrs, operands, results):
        return name, attrs, operands, results[0].type

    with mock.patch.object(inline, "_merge_key", careless):
        assert first_to_fail(tried)


@finders(16, range(300))
def test_they_find_regions_that_differ_only_in_what_they_capture(tried):
    signature = Region._signature

    def careless(region, numbers):
        return signature(region, Anonymous())

    class Anonymous(dict):
        def get(self, value, _):
            return super().get(value)

    def from_the_first_of_its_kind(op):
        return replace(manual_computation(op), local=lambda local: local.b.inline(op.regions[0], local.tiles))

    with (
        mock.patch.object(Region, "_signature", careless),
        mock.patch.dict(REGISTRY, {"sdy.manual_computation": from_the_first_of_its_kind}),
    ):
        assert first_to_fail(tried)


@finders(159, range(4, 1500, 5))
def test_they_find_data_that_is_moved_by_adding_floats(tried):
    with mock.patch.object(DeviceBuilder, "_from_owners", lambda b, x, axes, dim: b._combine(x, axes, "sum", dim)):
        assert first_to_fail(tried)


@finders(5, range(200))
def test_a_planted_fault_is_found_and_shrunk(tried):
    with mock.patch.object(DeviceBuilder, "all_reduce", lambda self, x, axes, reduction: x):
        found = first_to_fail(seed for seed in tried if len(recipe(seed).steps) > 2)
        smaller = shrink(found)
        assert isinstance(failure(smaller), AssertionError)
    assert len(smaller.steps) < len(found.steps)
    assert smaller.unsplit


@pytest.mark.parametrize("seed", range(100, 116))
def test_a_random_program_survives_waiting_pacing_and_merging(seed):
    """Every pause counts as long, the limit is hopeless, and every collective is small."""
    program = Program(recipe(seed))
    text = program.lowered(one_device=True).as_text()
    args = program.args
    hardware = sw.Hardware(flops_per_s=1e3, bytes_per_s=1e9, latency_s=1e-5, memory_bytes_per_s=1e4, overlap=True)
    planned = sw.partition(text, mesh={"x": 2, "y": 2}, hardware=hardware)._planned
    job = planned.compilation.job
    driver = Driver(replace(job, unfitted=job.program))  # A program that was made to fit is always paced.
    with mock.patch.object(lifetimes, "_LONG_WAIT_OPS", 0):
        assignment = Search(driver.graph, STABLEHLO.builder(planned.settings.options.machine)).within(64)
    paced = Planned(driver.finish(assignment), planned.settings, planned.caller)
    plan = sw.Plan(paced, planned.caller)
    assert_same(plan.run(*args), on_one_device(text, args))
    assert all(collective.reason for collective in plan.collectives) and plan._repr_html_()
