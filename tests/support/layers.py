"""Random stacks of layers, and a way to stage them under any schedule and partition the result at random."""

import random
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

import shardwright as sw
from shardwright.core.compile import Driver
from shardwright.core.fit.recompute import recompute_after
from shardwright.core.fit.recompute_scans import recompute_in_scans
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.stages.loops import LoopFinder, with_broadcasts_inside
from shardwright.core.stages.pipeline import in_stages
from shardwright.core.stages.reroll import reroll
from shardwright.core.stages.schedule import Schedule
from shardwright.stablehlo.dialect import STABLEHLO
from tests.support import normal
from tests.support.fitting import Rewrites
from tests.support.forced import on_the_mesh

MESHES = [{"s": 2}, {"s": 3}, {"s": 4}, {"s": 2, "y": 2}, {"y": 2, "s": 3}, {"s": 2, "y": 3}, {"y": 2, "s": 2, "z": 2}]
FEATURES = ("norm", "mask", "shared", "side_loss", "outputs", "dropout", "index", "inner_scan", "checkpoint")
FORMS = ("scan", "scan", "reversed", "fori", "python")


class Model:
    """`fn(*args)` is a forward pass, or with `gradient` a backward one too."""

    def __init__(self, rng, layers, form=None, features=None, gradient=None):
        self.layers = layers
        self.form = form or rng.choice(FORMS)
        self.features = set(rng.sample(FEATURES, rng.randint(0, 3))) if features is None else set(features)
        self.gradient = rng.random() < 0.7 if gradient is None else gradient
        batch, width = rng.choice([4, 6, 8, 12]), rng.choice([3, 5, 8])
        stack = {"w": normal(layers, width, width) / width, "scale": normal(layers, width)}
        if self.form == "python":
            stack = [jax.tree.map(lambda x, i=i: x[i], stack) for i in range(layers)]
        self.args = (stack, normal(width, width) / width, normal(batch, width)), normal(batch, width, seed=1) > -1

    def __repr__(self):
        return f"{self.layers} layers as {self.form} with {sorted(self.features)}, gradient={self.gradient}"

    def layer(self, shared, mask, state, weights, i):
        x, side = state
        has = self.features.__contains__
        h = x / jnp.sqrt((x * x).sum(-1, keepdims=True)) if has("norm") else x  # An idle stage gets NaN here.
        h = jnp.tanh(h @ weights["w"]) * weights["scale"]
        if has("mask"):
            h = jnp.where(mask, h, 0)
        if has("shared"):
            h = h @ shared
        if has("dropout"):
            h = h * jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), i), 0.8, h.shape)
        if has("index"):
            h = h / (i + 1)
        if has("inner_scan"):
            h = lax.scan(lambda h, _: (jnp.sin(h), None), h, length=2)[0]
        return (x + h, side + (h * h).sum() if has("side_loss") else side), h if has("outputs") else None

    def forward(self, parameters, mask):
        stack, shared, x = parameters

        def layer(state, inputs):
            return self.layer(shared, mask, state, *inputs)

        step = jax.checkpoint(layer) if "checkpoint" in self.features else layer
        state, outputs = (x, jnp.float32(0)), None
        if self.form == "python":
            outputs = []
            for i, weights in enumerate(stack):
                state, output = step(state, (weights, i))
                outputs.append(output)
        elif self.form == "fori":

            def trip(i, state):
                return step(state, (jax.tree.map(lambda x: x[i], stack), i))[0]

            state = lax.fori_loop(0, self.layers, trip, state)
        else:
            state, outputs = lax.scan(step, state, (stack, jnp.arange(self.layers)), reverse=self.form == "reversed")
        return jnp.cos(state[0]).sum() + state[1], (state[0], outputs)

    def fn(self, parameters, mask):
        return (jax.value_and_grad(self.forward, has_aux=True) if self.gradient else self.forward)(parameters, mask)


def plan_a_pipeline():
    def forward(stack, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0].sum()

    hardware = sw.Hardware(flops_per_s=1e8, bytes_per_s=4e6, latency_s=0)
    step = sw.jit(jax.grad(forward), mesh={"x": 4}, in_shardings=("x, _, _", "x, _"), hardware=hardware)
    return step.plan(normal(16, 128, 128), normal(16, 128))


def schedules(axis, layers, rows):
    counts = [count for count in range(1, rows + 1) if rows % count == 0]
    every = [Schedule(axis, layers, count, rounds, lag) for count in counts for rounds in (1, 2, 3) for lag in (1, 2)]
    return [schedule for schedule in every if schedule.is_valid]


class Staged(Rewrites):
    """`loops` are those that can be staged."""

    def __init__(self, fn, args, recomputed_from=None, **axes):
        """With `recomputed_from`, a share, scans keep little, and each body computes again what it made before that."""
        super().__init__(jax.jit(fn, keep_unused=True).lower(*args), **axes)
        self.args = jax.tree.leaves(args)
        self.builder = STABLEHLO.stage_builder()
        rerolled = reroll(self.forced.program.body, 2, self.facts, self.builder)
        if recomputed_from is not None:
            rerolled = self._recomputed_in_scans(rerolled, recomputed_from)
        self.body = with_broadcasts_inside(self.builder.before_fitting(rerolled))
        self.loops = [loop for loop, _ in LoopFinder(self.cutter, self.facts, self.builder).find(self.body)]

    def _recomputed_in_scans(self, body, share):
        def inside(region):
            return without_dead_ops(
                recompute_after(region, int(share * len(region.ops)), 1e9, self.facts, self.builder)
            )

        body = recompute_in_scans(body, lambda value: 1e9 * value.type.bytes, self.facts, self.builder)
        return body.with_ops(op.map_control_flow(inside) for op in body.ops)

    def at_random(self, rng):
        """The results. Loops of one size mostly share their schedule, as they do in a plan."""
        mesh = self.forced.mesh
        shared_seed = rng.random()
        chosen = {}
        for loop in self.loops:
            picker = random.Random(shared_seed) if rng.random() < 0.8 else rng
            options = schedules(mesh.axis("s"), loop.layers, loop.rows)
            rounds = picker.choice(sorted({schedule.rounds for schedule in options}))
            chosen[loop.scan] = loop, picker.choice([schedule for schedule in options if schedule.rounds == rounds])
        return self.results(self.builder.after_staging(in_stages(self.body, chosen, mesh, self.builder)), rng)

    def results(self, body, rng):
        forced = self.forced
        job = forced.driver.job
        forced.driver = Driver(replace(job, program=job.program.with_body(body)))
        forced.graph = forced.driver.graph
        picks = [forced.drawn(site, rng) for site in forced.graph.sites]
        (results,) = on_the_mesh([forced.partitioned(picks)], self.args, forced.axes)
        return results
