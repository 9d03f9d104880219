"""Indices that are worked out while planning are those that the program would compute."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

from tests.support import checked, numbers

STEPS = [
    lambda i, n: i + n,
    lambda i, n: n - i,
    lambda i, n: i * n,
    lambda i, n: i // n,
    lambda i, n: i % (3 * n),
    lambda i, n: jax.lax.rem(i - 5, n),
    lambda i, n: jax.lax.div(i - 5, n),
    lambda i, n: abs(i - n),
    lambda i, n: i.clip(n, 9),
    lambda i, n: i[::-1],
    lambda i, n: jnp.roll(i, n),
    lambda i, n: jnp.where(i > n, i, ~i),
    lambda i, n: i | n,
    lambda i, n: (i + 120 + n).astype(jnp.int8).astype(i.dtype) - 120,
    lambda i, n: jnp.floor((i + 0.5) / n).astype(i.dtype),
    lambda i, n: jnp.floor(i * (1 / n)).astype(i.dtype),
    lambda i, n: jnp.floor(i + 120.5).astype(jnp.int8).astype(i.dtype) - 120,
]
QUICK_SEEDS = {0, 2, 4, 8}  # Together they use every step.
SEEDS = [pytest.param(seed, marks=[] if seed in QUICK_SEEDS else [pytest.mark.sweep]) for seed in range(12)]


@pytest.mark.parametrize("seed", SEEDS)
def test_indices_made_of_constants(seed):
    rng = random.Random(seed)
    chains = [[(rng.choice(STEPS), rng.randint(1, 4)) for _ in range(rng.randint(1, 3))] for _ in range(4)]

    def touch(u, chain):
        i = jnp.arange(12)
        for step, n in chain:
            i = step(i, n)
        return u[i], u.at[i].get(mode="fill", fill_value=7), u.at[i].add(u[1:]), u.at[i].max(u[1:], mode="clip")

    checked(lambda u: [touch(u, chain) for chain in chains], numbers(13, 3), mesh={"x": 4}, ins=P("x"), outs=None)
