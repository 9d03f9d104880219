"""Every registered rule, under every option, against the op on one device.

A *variant* of a case picks one option for each of its ops. The quick tests simulate enough variants to use every
option, and compile with XLA enough to split every loop of every rule. The sweeps compile every option.
"""

import re
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
from jax.extend.mlir.dialects import stablehlo

from shardwright.core.ir import Program
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.ir.manual import FROM_MANUAL, TO_MANUAL
from shardwright.core.ir.printer import format_program
from shardwright.core.ir.program import CONTROL_FLOW, walk_all
from shardwright.core.rules.registry import REGISTRY
from shardwright.stablehlo.device import WRITTEN_COLLECTIVES
from shardwright.stablehlo.rules.elementwise import ELEMENTWISE
from shardwright.stablehlo.targets import CPU, GPU, Workaround
from tests.support import assert_same
from tests.support.cases import CASES, elementwise
from tests.support.forced import Forced, on_one_device, on_the_mesh
from tests.support.meanings import MEANINGS
from tests.support.simulate import simulate

# Tokens and tuples have no dimensions, and so one option. tests/stablehlo/reader covers them.
WITHOUT_DIMENSIONS = {f"stablehlo.{name}" for name in ("after_all", "create_token", "tuple", "get_tuple_element")}
WITHOUT_DIMENSIONS |= {f"stablehlo.{name}" for name in ("infeed", "outfeed", "send", "recv")}  # that could be split
# These are only in a shard_map, whose specs name a mesh. tests/stablehlo/test_manual_regions.py forces their options.
IN_MANUAL_REGIONS = {TO_MANUAL, FROM_MANUAL, "sw.stage", "sw.pass_on", *WRITTEN_COLLECTIVES}
FROM_HLO = {"sw.reorder", "mhlo.add_dependency", "mhlo.stochastic_convert"}  # tests/stablehlo/reader has them

SIMULATED_OPS = {*MEANINGS, *CONTROL_FLOW, "sw.axis_index", "stablehlo.partition_id"}
# Each back end chooses its random bits, and whether a pool's padding counts. Here the simulation and XLA differ.
LEFT_TO_THE_BACK_END = {"random_bits", "window_from_five"}

# For each workaround that a rule asks for, a case whose program it changes.
NEEDS_WORKAROUND = {
    Workaround.FLAT_ALL_TO_ALL: "fft",
    Workaround.FLAT_FFT: "fft",
    Workaround.NO_NEGATIVE_CONVOLUTION_PADDING: "conv_strided",
    Workaround.PAD_BEFORE_FILTER_GRADIENT: "conv_filter_gradient",
    Workaround.POINTWISE_CONVOLUTION_ORDER: "conv_2d",
    Workaround.SINGLE_CONTRACTION: "dot_weight_gradient",
}
ASKED_FOR_BY_NO_RULE = {
    Workaround.MOVE_NARROW_FLOATS_AS_BITS,  # a pass over the finished program
    Workaround.PIN_OUTER_GATHERS,  # another: tests/core/schedule/test_overlap.py
    Workaround.SEPARATE_SCATTER_TARGETS,  # another: tests/stablehlo/reader/test_hlo_ops.py
    Workaround.SEPARATE_CHANNELS,  # another: tests/stablehlo/lowering
    Workaround.FUSE_HALOS,  # another: tests/stablehlo/lowering
    Workaround.NO_PERMUTE_WHERE_DEVICES_DIVERGE,  # the builder: tests/stablehlo/test_manual_regions.py
}
# The cases with an op whose rule asks for any. In the others the targets differ only in how they move data.
DEPENDS_ON_TARGET = re.compile("conv|reversed_kernel|fft|dot_weight_gradient")


@cache
def load(name):
    return CASES[name]()


@cache
def expected(name):
    case = load(name)
    return case.want or on_one_device(case.text, case.args)


@cache
def force(name, target):
    return Forced(load(name).text, target=target, x=2, y=3)


def variants_of(menus):
    """As few variants as use every option. `menus` has the options of each op."""
    return [[menu[i % len(menu)] for menu in menus] for i in range(max(map(len, menus)))]


def splitting_every_loop(menu):
    """A few options that between them use every rule of the menu, and split every loop that any of it splits."""

    def features(option):
        found = {(option.rule, loop) for loop, axes in option.axes.items() if axes}
        found.add((option.rule, "passes sums" if option.placement.passing else "runs"))
        return found

    missing = set().union(*map(features, menu))
    chosen = []
    while missing:
        chosen.append(max(menu, key=lambda option: (len(features(option) & missing), option.devices)))
        missing -= features(chosen[-1])
    return chosen


@contextmanager
def naming_the_options(forced, variant):
    try:
        yield
    except AssertionError as error:
        for site, option in zip(forced.graph.sites, variant, strict=True):
            error.add_note(f"{site.op.name} {option.rule.strategy}: {list(map(str, option.shardings))}")
        raise


def check_compiled(forced, variants, args, want):
    bodies = list(map(forced.partitioned, variants))
    for variant, got in zip(variants, on_the_mesh(bodies, args, forced.axes, forced.program.functions), strict=True):
        with naming_the_options(forced, variant):
            assert_same(got, want)


def simulate_every_option(name, target):
    """Check a case's variants, until one has an op that the simulation lacks. Returns those that are left."""
    forced = force(name, target)
    variants = variants_of(forced.menus)
    if name in LEFT_TO_THE_BACK_END:
        return variants
    args = list(map(np.asarray, load(name).args))
    want = list(map(np.asarray, expected(name)))
    for i, variant in enumerate(variants):
        body = forced.partitioned(variant)
        if not can_simulate(body):
            return variants[i:]
        with naming_the_options(forced, variant):
            for got in distinct(simulate(body, args, forced.mesh)):
                assert_same(got, want)
    return []


def can_simulate(body):
    return all(op.name in SIMULATED_OPS or transfers_of(op) for outer in body.ops for op in walk_all(outer))


def distinct(results_by_device):
    """Devices mostly agree to the bit, and comparing within a tolerance is slow."""
    return {tuple(x.tobytes() for x in results): results for results in results_by_device}.values()


@pytest.mark.parametrize("name", CASES)
def test_every_option_gives_the_unsharded_result(name):
    forced = force(name, CPU)
    assert not any(site.kind.is_fallback for site in forced.graph.sites)

    not_simulated = simulate_every_option(name, CPU)
    sample = variants_of([splitting_every_loop(menu) for menu in forced.menus])
    check_compiled(forced, not_simulated + sample, load(name).args, expected(name))


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_every_option_gives_the_unsharded_result_when_compiled(name):
    forced = force(name, CPU)
    check_compiled(forced, variants_of(forced.menus), load(name).args, expected(name))


@pytest.mark.parametrize(
    "name", [name if DEPENDS_ON_TARGET.search(name) else pytest.param(name, marks=pytest.mark.sweep) for name in CASES]
)
def test_every_option_is_right_without_the_workarounds(name):
    """This can only be simulated: XLA's CPU back end would trip over the very faults."""
    if simulate_every_option(name, GPU):
        assert not DEPENDS_ON_TARGET.search(name)
        pytest.skip("it cannot be simulated")


@pytest.mark.parametrize("workaround", [w for w in Workaround if w not in ASKED_FOR_BY_NO_RULE])
def test_a_workaround_changes_the_program(workaround):
    def programs(target):
        forced = force(NEEDS_WORKAROUND[workaround], target)
        for variant in variants_of(forced.menus):
            yield format_program(Program(forced.partitioned(variant)))

    without = replace(CPU, workarounds=CPU.workarounds - {workaround})
    assert any(ours != theirs for ours, theirs in zip(programs(CPU), programs(without), strict=True))


@pytest.mark.parametrize("name", sorted(ELEMENTWISE))
def test_every_elementwise_op(name):
    short = name.split(".")[1]
    if name == "chlo.mulhi" and jax.__version_info__ < (0, 11):
        pytest.skip("this XLA cannot compile mulhi for several devices")
    if short in ("exp2", "fma", "log2") and not hasattr(stablehlo, short):
        pytest.skip("this StableHLO has no such op")
    text, args, _ = elementwise(name)
    forced = Forced(text, x=4)
    assert not any(site.kind.is_fallback for site in forced.graph.sites)
    check_compiled(forced, variants_of(forced.menus), args, on_one_device(text, args))


def test_the_cases_use_every_rule_and_strategy():
    ops = set()
    offered = set()
    used = set()
    for name in CASES:
        forced = force(name, CPU)
        ops |= {op.name for op in forced.program.body.walk()}
        for site, menu in zip(forced.graph.sites, forced.menus, strict=True):
            offered |= {(site.op.name, rule.strategy) for rule in site.kind.rules}
            used |= {(site.op.name, option.rule.strategy) for option in menu}
    registered = {name for name, function in REGISTRY.items() if ".mlir." not in function.__module__}
    assert "stablehlo.dot_general" in registered
    assert registered - ELEMENTWISE - WITHOUT_DIMENSIONS - IN_MANUAL_REGIONS - FROM_HLO <= ops
    assert offered == used
