"""Under a limit that binds, `sw.jit` finds the rewrites by itself, and the values stay those of one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import shardwright as sw
from shardwright.core.fit.blocks import BLOCKS
from tests.support import SPLITTING, assert_same, normal


def deep(weights, x):
    x, _ = lax.scan(lambda x, w: (x + jnp.tanh(jnp.sin(x @ w) @ w), None), x, weights)
    return (x**2).mean()


def all_pairs(w, x):
    scores = jnp.tanh(x @ w) @ x.T
    return jax.nn.logsumexp(scores, 1).mean() + jax.nn.logsumexp(scores, 0).mean()


def recurrent(w, x):
    state, _ = lax.scan(lambda h, _: (jnp.tanh(h @ w + h.mean(0)), None), x, length=100)
    return (state**2).mean()


def normalised(weights, x):
    for w in weights:
        x = jnp.tanh((x - x.mean(0)) / x.std(0) @ w)
    return (x**3).mean()


CASES = {
    "deep": (deep, normal(8, 8, 8) / 4, normal(509, 8), 0.15),
    "all pairs": (all_pairs, normal(4, 4), normal(331, 4), 0.15),
    "recurrent": (recurrent, normal(8, 8) / 3, normal(64, 8), 0.15),
    "normalised": (normalised, list(normal(16, 8, 8) / 3), normal(256, 8), 0.6),
}


def limited(fn, args, share, devices):
    options = {"mesh": {"x": devices}, "hardware": SPLITTING}
    limit = share * sw.jit(fn, **options).plan(*args).cost.peak_memory
    return sw.jit(fn, **options, memory_limit=limit), limit


@pytest.mark.parametrize(
    ("name", "devices"), [("deep", 1), ("deep", 4), ("all pairs", 4), ("recurrent", 1), ("normalised", 2)]
)
def test_a_plain_step_fits_a_small_share_of_what_it_would_hold(name, devices):
    model, *args, share = CASES[name]
    fn = jax.value_and_grad(model)
    step, limit = limited(fn, args, share, devices)
    assert step.plan(*args).cost.peak_memory <= limit
    assert step.plan(*args)._planned.compilation.job.unfitted
    assert_same(step(*args), jax.jit(fn)(*args), 1e-3)
    assert step.lower(*args).compile().memory_analysis().temp_size_in_bytes <= 1.3 * limit


def test_a_program_that_fits_is_left_as_it_is():
    _, *args, _ = CASES["deep"]
    step, _ = limited(jax.grad(deep), args, 1.0, 4)
    assert step.plan(*args)._planned.compilation.job.unfitted is None


def test_gradients_are_reduced_once_after_the_microbatches():
    shapes = jax.ShapeDtypeStruct((2, 256, 256), "f4"), jax.ShapeDtypeStruct((1 << 20, 256), "f4")
    options = {"mesh": {"x": 8}, "hardware": "h100", "in_shardings": ("_, _, _", "x, _"), "out_shardings": "_, _, _"}
    plan = sw.jit(jax.grad(deep), **options, memory_limit="300MB").plan(*shapes)
    assert any(op.attr(BLOCKS) for op in plan._planned.compilation.job.program.body.ops)
    assert {collective.trips for collective in plan.collectives} == {1}


def test_an_effect_runs_once():
    seen = []

    def noisy(weights, x):
        jax.debug.callback(lambda x: seen.append(x.shape), x)
        return deep(weights, x)

    _, *args, share = CASES["deep"]
    step, _ = limited(jax.grad(noisy), args, 2 * share, 1)
    np.testing.assert_allclose(step(*args), jax.grad(deep)(*args), atol=1e-3)
    jax.effects_barrier()
    assert seen == [(509, 8)]


def attending(weights, x):
    for w in weights:
        x = x + jax.nn.softmax(x @ w @ x.mT) @ x
    return (x**2).mean()


def test_a_batch_of_one_row_for_each_device_stays_where_it_is():
    shapes = [jax.ShapeDtypeStruct((32, 32), "f4")] * 2, jax.ShapeDtypeStruct((8, 1024, 32), "f4")
    options = {"mesh": {"x": 8}, "in_shardings": ("_, _", "x, _, _"), "out_shardings": "_, _"}
    plan = sw.jit(jax.grad(attending), **options, memory_limit="6MB").plan(*shapes)
    assert plan.cost.bytes < 4 * 1024 * 32


def test_without_recomputation_blocks_compute_nothing_again():
    shapes = [jax.ShapeDtypeStruct((8, 8), "f4")] * 2, jax.ShapeDtypeStruct((1, 1024, 8), "f4")
    with pytest.raises(sw.DoesNotFit):
        sw.jit(jax.grad(attending), mesh={"x": 1}, memory_limit="2MB", recompute=False).plan(*shapes)
