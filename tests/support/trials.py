"""Run random programs under a random option for every op, compare them with one device, and shrink those that differ.

A trial is simulated, or compiled by XLA. Compiling takes ten times as long, and also tries what we write and what XLA
makes of it.
"""

import random
from dataclasses import replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from shardwright.core.sharding import Mesh
from shardwright.stablehlo.reader.module import read
from shardwright.stablehlo.targets import CPU
from tests.support import TWO_STREAMS, assert_same
from tests.support.forced import Forced, on_one_device, on_the_mesh
from tests.support.generate import Program
from tests.support.simulate import simulate


class Trial:
    def __init__(self, recipe):
        self.recipe, self.program = recipe, Program(recipe)
        self.lowered = self.program.lowered()

    @cached_property
    def reference(self):
        return self.program.lowered(one_device=True) if self.program.is_manual else self.lowered

    @cached_property
    def forced(self):
        """Every other program is also scheduled for overlap, and fenced as for a GPU."""
        overlapped = (
            {"hardware": TWO_STREAMS, "target": replace(CPU, needs_fences=True)} if self.recipe.seed % 2 else {}
        )
        return Forced(self.lowered.compiler_ir(), as_planned=self.recipe.only_moves, **overlapped, **self.recipe.axes)

    @cached_property
    def picks(self):
        forced, rng = self.forced, random.Random(self.recipe.seed + 1)
        picks = [forced.drawn(site, rng) for site in forced.graph.sites]
        for s in self.recipe.unsplit & set(range(len(picks))):
            picks[s] = forced.first(forced.graph.sites[s])
        return picks

    def simulated_reference(self):
        """The module as it was read, before any rewrite."""
        mesh = Mesh.of(self.recipe.axes)
        module = read(self.reference.compiler_ir(), mesh, "test") if self.program.is_manual else self.forced.module
        return simulate(module.functions[module.main], self.program.args, Mesh.of({"x": 1}), module.functions)[0]

    def check_simulated(self):
        want, body = self.simulated_reference(), self.forced.partitioned(self.picks)
        for got in simulate(body, self.program.args, self.forced.mesh):
            self.assert_same(got, want)

    def check_compiled(self):
        try:
            want = jax.block_until_ready(on_one_device(self.reference.as_text(), self.program.args))
        except jax.errors.JaxRuntimeError:
            return  # XLA cannot run it on one device.
        (got,) = on_the_mesh([self.forced.partitioned(self.picks)], self.program.args, self.recipe.axes)
        for replica in zip(*(x.addressable_shards for x in got), strict=True):
            self.assert_same([np.asarray(shard.data) for shard in replica], want)

    def assert_same(self, got, want):
        for ours, theirs in zip(got, map(np.asarray, want), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            if ours.tobytes() != theirs.tobytes():
                (assert_same_bits if self.recipe.only_moves else assert_same)(ours, theirs)


def assert_same_bits(got, want):
    """On one device too, XLA's CPU back end replaces some NaNs of bf16 and f8. Those may have kept their bits."""
    got, want = got.ravel(), want.ravel()
    if want.dtype in (jnp.bfloat16, jnp.float8_e5m2, jnp.float8_e4m3, jnp.float8_e3m4):
        patterns = f"u{want.itemsize}"
        is_usual = np.isin(want.view(patterns), [*np.array([np.nan, -np.nan], want.dtype).view(patterns), 0x7F, 0xFF])
        with np.errstate(invalid="ignore"):
            want = np.where(is_usual & np.isnan(want) & np.isnan(got), got, want)
    np.testing.assert_array_equal(got.view("u1"), want.view("u1"))


def failure(recipe):
    """What goes wrong under the recipe's options, or None."""
    with jax.enable_x64(recipe.has_64_bits):
        trial = Trial(recipe)
        try:
            trial.check_compiled() if recipe.is_compiled else trial.check_simulated()
        except Exception as error:
            return error
    return None


def shrink(recipe):
    """Leave out steps, and then splits, for as long as it still fails."""
    for seed in reversed(recipe.steps):
        fewer = recipe._replace(steps=tuple(s for s in recipe.steps if s != seed))
        recipe = fewer if failure(fewer) else recipe
    with jax.enable_x64(recipe.has_64_bits):
        sites = min(Program(recipe).lowered().as_text().count(" = "), 60)
    for site in range(sites):
        simpler = recipe._replace(unsplit=recipe.unsplit | {site})
        recipe = simpler if failure(simpler) else recipe
    return recipe


def describe(recipe):
    with jax.enable_x64(recipe.has_64_bits):
        trial = Trial(recipe)
    lines = [f"{recipe} ({', '.join(trial.program.names)})", f"{failure(recipe)!r}"[:600], trial.lowered.as_text()]
    try:
        picks = zip(trial.forced.graph.sites, trial.picks, strict=True)
    except Exception:
        return "\n".join(lines)
    for site, option in picks:
        if option.placement.axes:
            shardings = [str(s) for s in option.operands + option.results]
            lines.append(f"{trial.forced.mesh}: {site.op.name} {option.rule.strategy} {shardings}")
    return "\n".join(lines)
