"""Each rewrite that saves memory, by itself: the values stay the same, and what should be gone is gone."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from shardwright.core.cost.kernels import KernelCosts
from shardwright.core.cost.memory import Residence, memory_profile
from shardwright.core.fit.blocks import BLOCKS
from shardwright.core.fit.min_cut import choose
from shardwright.core.fit.ops import producers_in
from shardwright.core.fit.two_levels import in_two_levels
from shardwright.core.ir.loops import TRIPS, Scan
from tests.support import SPLITTING, assert_same, normal
from tests.support.fitting import Rewrites
from tests.support.generate import recipe
from tests.support.simulate import simulate
from tests.support.trials import Trial

IDS = np.arange(30, dtype="i4").reshape(6, 5) % 7


def layer(x, w):
    return x + jnp.tanh(x @ w) * jnp.sin(x)


def unrolled(weights, x):
    for w in weights:
        x = layer(x, w)
    return (x**2).mean()


def scanned(weights, x, **options):
    return (lax.scan(lambda x, w: (layer(x, w), None), x, weights, **options)[0] ** 2).mean()


def reversed_scan(weights, x):
    return scanned(weights, x, reverse=True)


def checkpointed(weights, x):
    for w in weights:
        x = jax.checkpoint(layer)(x, w)
    return (lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, weights)[0] ** 2).mean()


def batch_normalised(weights, x):
    for w in weights:
        x = layer((x - x.mean((0, 1))) / x.std((0, 1)), w)
    return (x**3).mean()


def with_dropout(weights, x):
    def dropping(x, inputs):
        w, number = inputs
        keep = jax.random.bernoulli(jax.random.fold_in(jax.random.key(1), number), 0.7, x.shape)
        return layer(x, w) * keep, (x**2).mean()

    x, penalties = lax.scan(dropping, x, (weights, jnp.arange(len(weights))))
    return (x**2).mean() + penalties.sum()


def attending(weights, x):
    def attend(x, w):
        scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), jnp.einsum("bsd,btd->bst", x @ w, x), -1e4)
        return x + jax.nn.softmax(scores) @ x, None

    return (lax.scan(attend, attend(x, weights[0])[0], weights)[0] ** 2).mean()


def classifying(weights, x):
    """The loss is divided by a count of the labels, which every gradient needs whole."""
    logits = (x + weights[0][IDS % 4]).reshape(30, 4) @ weights[1]
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), IDS.reshape(30, 1) % 4, 1)[:, 0]
    counts = (x[..., 0] > 0).ravel()
    return -(picked * counts).sum() / counts.sum() + logits.max()


MODELS = [unrolled, scanned, reversed_scan, checkpointed, batch_normalised, with_dropout, attending, classifying]
ARGS = normal(4, 4, 4) / 3, normal(6, 5, 4)


def rewrites_of(model, args=ARGS, **axes):
    step = jax.jit(jax.value_and_grad(model))
    return Rewrites(step.lower(*args), **axes), jax.tree.leaves(step(*args))


def assert_right(rewrites, body, want, args=ARGS, rng=None):
    assert_same(rewrites.run(body, jax.tree.leaves(args), rng), want, 1e-4)


def peak(body):
    return memory_profile(body, Residence(), KernelCosts(SPLITTING)).peak - sum(arg.type.bytes for arg in body.args)


def loops_over_blocks(body):
    return [op for op in body.walk() if op.attr(BLOCKS)]


def turn_of(body):
    curve = memory_profile(body, Residence(), KernelCosts(SPLITTING)).curve
    return curve.index(max(curve))


@pytest.mark.parametrize("count", [pytest.param(3, marks=pytest.mark.sweep), 4])
@pytest.mark.parametrize("model", [model for model in MODELS if model is not batch_normalised])
def test_a_step_runs_in_microbatches_also_if_they_do_not_divide(model, count):
    rewrites, want = rewrites_of(model)
    body = rewrites.in_blocks(rewrites.body, rewrites.body.args[1], 0, count)
    loops = loops_over_blocks(body)
    assert {op.attr(TRIPS) for op in loops} == {count}
    assert len(loops) <= (3 if model is classifying else 1)
    assert model is classifying or peak(body) < 0.7 * peak(rewrites.body)
    assert_right(rewrites, body, want)


def test_a_coupled_batch_ends_each_loop_and_keeps_its_values():
    rewrites, want = rewrites_of(batch_normalised)
    body = rewrites.in_blocks(rewrites.body, rewrites.body.args[1], 0, 3)
    assert len(loops_over_blocks(body)) > 8
    assert_right(rewrites, body, want)


@pytest.mark.parametrize("count", [4, 5])
def test_attention_and_its_gradient_never_hold_all_scores(count):
    def attend(w, x):
        return (jnp.tanh(jax.nn.softmax(x @ w @ x.T) @ x @ w) ** 2).sum()

    args = normal(4, 4) / 3, normal(64, 4)
    rewrites, want = rewrites_of(attend, args)
    scores = next(op.result for op in rewrites.body.ops if op.results[0].shape == (64, 64))
    body = rewrites.in_blocks(rewrites.body, scores, 0, count, above_bytes=64 * 64)
    assert len(loops_over_blocks(body)) == 2
    assert not [value for op in body.walk() for value in op.results if value.type.size >= 64 * 64]
    assert_right(rewrites, body, want, args)


def test_narrow_terms_are_added_up_in_f32():
    x = np.ones((1024, 2), jnp.bfloat16)
    rewrites = Rewrites(jax.jit(lambda x: x.T @ x).lower(x))
    (got,) = rewrites.run(rewrites.in_blocks(rewrites.body, rewrites.body.args[0], 0, 512), [x])
    np.testing.assert_array_equal(got, np.full((2, 2), 1024, jnp.bfloat16))


@pytest.mark.parametrize("model", [scanned, reversed_scan, with_dropout])
def test_a_scan_stacks_only_its_carry_and_draws_the_same_bits_again(model):
    rewrites, want = rewrites_of(model)
    body = rewrites.recomputed(rewrites.body, 0)
    forward = next(op for op in body.ops if op.name == "sw.scan" and op.attr(TRIPS) == 4)
    stacks = [output.slice for output in Scan.of(forward).outputs if output.slice.type.size > 2]
    assert [value.type.size for value in stacks] == [ARGS[1].size]
    assert_right(rewrites, body, want)


@pytest.mark.parametrize("extreme", [lambda h: h.max(-1, keepdims=True), lambda h: jnp.maximum(h, 0.1)])
def test_a_comparison_that_is_computed_again_takes_its_maximum_along(extreme):
    def is_extreme(x, w):
        return x @ w == extreme(x @ w)

    body = Rewrites(jax.jit(is_extreme).lower(normal(8, 4), normal(4, 32))).body
    (maximum,) = [op for op in body.ops if op.name in ("stablehlo.reduce", "stablehlo.maximum")]

    def price(value):
        """The maximum is cheaper to keep than to compute."""
        return 0.0 if value in body.args or value.known is not None else 1 if value in maximum.results else 100

    choice = choose(body.returns, producers_in(body), lambda op: 2, price)
    assert {"stablehlo.compare", "stablehlo.dot_general", maximum.name} <= {op.name for op in choice.recomputed}


def test_a_deep_chain_is_rebuilt_a_segment_at_a_time():
    args = list(normal(36, 4, 4) / 9), normal(64, 4)
    rewrites, want = rewrites_of(unrolled, args)
    body = rewrites.recomputed(rewrites.body, turn_of(rewrites.body))
    assert peak(body) < 0.35 * peak(rewrites.body)
    assert_right(rewrites, body, want, args)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_scan_keeps_a_carry_only_for_each_run_of_trips(reverse):
    def recurrent(w, xs):
        _, outputs = lax.scan(
            lambda h, x: (layer(h, w) / 2 + x, h.sum(1)), xs[0] * jnp.ones((32, 1)), xs, reverse=reverse
        )
        return (outputs**2).mean()

    args = normal(16, 16) / 4, normal(96, 16)
    rewrites, want = rewrites_of(recurrent, args)
    one_level = rewrites.recomputed(rewrites.body, 0)
    two_levels = rewrites.recomputed(in_two_levels(one_level, rewrites.builder), 0)
    assert peak(two_levels) < 0.45 * peak(one_level)
    assert_right(rewrites, two_levels, want, args)


def quick_first(count, every):
    return [pytest.param(seed, marks=[pytest.mark.sweep] * (seed >= count)) for seed in range(every)]


@pytest.mark.parametrize("seed", quick_first(8, 400))
def test_any_rewrites_of_a_training_step_keep_its_values(seed):
    rng = random.Random(seed)
    rewrites, want = rewrites_of(MODELS[seed % len(MODELS)], x=rng.choice([1, 2, 3]))
    assert_right(rewrites, rewrites.at_random(rng), want, rng=rng)


@pytest.mark.parametrize("seed", quick_first(24, 2000))
def test_any_rewrites_of_a_random_program_keep_its_values(seed):
    drawn = recipe(seed)
    with jax.enable_x64(drawn.has_64_bits):
        trial = Trial(drawn)
        rewrites = Rewrites(trial.lowered, **drawn.axes)
        rng = random.Random(seed)
        for got in simulate(
            rewrites.partitioned(rewrites.at_random(rng), rng), trial.program.args, rewrites.forced.mesh
        ):
            trial.assert_same(got, trial.simulated_reference())
