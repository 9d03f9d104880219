"""Programs that compute something for all pairs of rows, drawn at random, and a way to force rings on them."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardwright.core.fit.rings.loop import Ring
from shardwright.core.fit.rings.rewrite import run_in_rings
from shardwright.core.fit.seeds import RING, Blocker
from shardwright.stablehlo.dialect import STABLEHLO
from tests.support import normal
from tests.support.fitting import Rewrites


def in_rings(fn, args, lengths, **axes):
    """`Rewrites` for `fn`, and its program with rings along the first axis, for sides of these `lengths`."""
    rewrites = Rewrites(jax.jit(fn, keep_unused=True).lower(*args), **axes)
    mesh = rewrites.forced.mesh
    rings = dict.fromkeys([lengths, lengths[::-1]], Ring(mesh, mesh.axes[:1]))
    return rewrites, run_in_rings(rewrites.forced.program.body, rings, True, rewrites.facts, STABLEHLO.ring_builder())


def rings_of(body):
    return [op for op in body.walk() if op.name == "sw.scan" and op.attr(RING)]


def with_less_memory(rewrites, body, rng):
    """Blocks inside the rings, other rewrites around them, or neither."""
    way = rng.randrange(3)
    if way == 0:
        largest = max(value.type.bytes for op in body.walk() for value in op.results)
        return Blocker(rewrites.cutter, rewrites.facts, rewrites.builder).around_large_values(body, largest / 3)
    rewrites.body = body
    return rewrites.at_random(rng) if way == 1 else body


def positions(scores):
    return jnp.arange(scores.shape[-2])[:, None], jnp.arange(scores.shape[-1])


# From `a` and `b`, which are [row, head, feature], to scores [head, row of a, row of b].
SCORES = [
    lambda a, b: jnp.einsum("shd,thd->hst", a, b),
    lambda a, b: jnp.einsum("shd,thd->hst", a, jnp.repeat(b[:, :1], a.shape[1], 1)),
    lambda a, b: jnp.einsum("thd,shd->ths", jnp.tanh(b), a).transpose(1, 2, 0),
    lambda a, b: -((a[:, None] - b) ** 2).sum(-1).transpose(2, 0, 1),
    lambda a, b: jnp.tanh(a[:, None] * b)[..., 1:].sum(-1).transpose(2, 0, 1),
    lambda a, b: jnp.einsum("sthd,de->hst", jnp.sin(a[:, None] + b), a[0].T @ a[1]) / 4,
]

# From scores and `b` to which pairs count. With the last, some rows have none.
MASKS = [
    lambda scores, b: jnp.ones(scores.shape[1:], bool),
    lambda scores, b: jnp.tri(*scores.shape[1:], dtype=bool),
    lambda scores, b: abs(jnp.subtract(*positions(scores))) < 9,
    lambda scores, b: (b[:, 0, 0] > 0).at[-1].set(True),
    lambda scores, b: jnp.subtract(*positions(scores)) > 2,
]


def mix(weights, b):
    return jnp.einsum("hst,thd->shd", weights, b)


def softmax(scores, mask, b):
    return mix(jax.nn.softmax(jnp.where(mask, scores, -1e9)), b)


def softmax_where(scores, mask, b):
    return mix(jax.nn.softmax(scores, where=mask), b)


def gated_softmax(scores, mask, b):
    gate = jnp.maximum(scores.mean(-1, keepdims=True), 0)
    return mix(jnp.where(mask, jax.nn.softmax(scores) * gate / 0.8, 0), jnp.cos(b))


def softmax_over_rows(scores, mask, b):
    return mix(jax.nn.softmax(scores, 1) * mask, b)


def log_sums(scores, mask, b):
    across = jax.nn.logsumexp(jnp.where(mask, scores, -30), 2)
    return across.T[..., None] * jax.nn.logsumexp(scores, 1).mean()


def log_sum_of_all(scores, mask, b):
    return mix(jnp.exp(scores - jax.nn.logsumexp(scores)), b) * 30


def picked(scores, mask, b):
    labels = jnp.arange(scores.shape[1] * scores.shape[0]).reshape(-1, scores.shape[1], 1) * 5 % scores.shape[2]
    return jnp.take_along_axis(jax.nn.log_softmax(scores), labels, 2).transpose(1, 0, 2)


def extremes(scores, mask, b):
    fixed = lax.stop_gradient(scores)
    return (fixed.max(2) * scores.mean(2) + fixed.min(1).mean() + (mask & (scores > 0)).any(2)).T[..., None]


def plain_sum(scores, mask, b):
    return mix(jnp.where(mask, 1 / (1 + scores**2), 0), b) / 8


# From scores, a mask and `b` to something for each row of `a`.
TOTALS = [
    softmax,
    softmax_where,
    gated_softmax,
    softmax_over_rows,
    log_sums,
    log_sum_of_all,
    picked,
    extremes,
    plain_sum,
]


def unrolled(layer, weights, a):
    for w in weights:
        a = layer(a, w)
    return a


def scanned(layer, weights, a):
    return lax.scan(lambda a, w: (layer(a, w), None), a, weights)[0]


def checkpointed(layer, weights, a):
    return scanned(jax.checkpoint(layer), weights, a)


def random_program(seed):
    """A function, its arguments, the lengths of its sides, and the axes of a mesh. It needs 64-bit floats."""
    rng = random.Random(seed)
    score, mask, loop = (rng.choice(each) for each in (SCORES, MASKS, [unrolled, scanned, checkpointed]))
    total = TOTALS[seed % len(TOTALS)]
    rows = rng.randint(33, 40)
    attends_to_itself = rng.random() < 0.4
    columns = rows if attends_to_itself else rng.randint(33, 40)

    def layer(b, a, w):
        b = (a if attends_to_itself else b) * w
        scores = score(a, b)
        return a / 2 + jnp.sin(total(scores, mask(scores, b), b))

    def loss(weights, a, b):
        return (loop(partial(layer, b), weights, a) * np.arange(rows)[:, None, None]).mean()

    args = [normal(length, 2, 3, seed=seed + i).astype("f8") for i, length in enumerate((2, rows, columns))]
    fn = jax.value_and_grad(loss, (0, 1, 2)) if rng.random() < 0.8 else loss
    return fn, args, (rows, columns), rng.choice([{"x": 2}, {"x": 3}, {"x": 4}, {"x": 7}, {"x": 3, "y": 2}])
