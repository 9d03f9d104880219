"""Weights are cast once for all microbatches, if the layers are a loop."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.support import checked, numbers

MICROBATCHES = 3


def scanned(weights, x):
    return lax.scan(lambda x, w: (jnp.sign(x @ w), None), x, weights)[0]


def unrolled(weights, x):
    for w in weights:
        x = jnp.sign(x @ w)
    return x


def casts_of_weights(layers, dtype):
    """How often they are cast in a step."""

    def step(weights, batches):
        return lax.map(lambda x: layers(weights.astype(dtype), x.astype(dtype)) + weights[0, 0], batches)

    weights = numbers(2, 8, 8, dtype="f2" if dtype == "f4" else "f4")
    plan = checked(
        step, weights, numbers(MICROBATCHES, 64, 8), mesh={"x": 4}, ins=(P(), P(None, "x")), outs=P(None, "x")
    )
    body = plan._planned.compilation.program.body
    (cast,) = [op for op in body.walk() if op.name == "stablehlo.convert" and op.result.shape == weights.shape]
    return 1 if cast in body.ops else MICROBATCHES


def test_a_stack_is_narrowed_once():
    assert casts_of_weights(scanned, jnp.bfloat16) == 1


@pytest.mark.parametrize(("layers", "dtype"), [(scanned, "f4"), (unrolled, jnp.bfloat16)], ids=["widened", "unrolled"])
def test_a_cast_stays_where_it_would_otherwise_hold_more(layers, dtype):
    assert casts_of_weights(layers, dtype) == MICROBATCHES


def test_the_gradient_goes_through_it():
    def loss(weights, batches):
        return lax.map(
            jax.checkpoint(lambda x: scanned(weights.astype("f2"), x.astype("f2")) @ weights[0]), batches
        ).sum()

    args = numbers(2, 8, 8), numbers(MICROBATCHES, 64, 8)
    checked(jax.grad(loss), *args, mesh={"x": 4}, ins=(P(None, "x"), P(None, "x")), outs=P(None, "x"))
