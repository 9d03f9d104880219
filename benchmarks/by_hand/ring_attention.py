"""The gradient of a few layers of causal attention with grouped heads, on one long sequence that is split.

By hand, keys and values go round a ring, each step's transfer beside its arithmetic. As in FlashAttention, the softmax
is found online, the backward pass has the saved log-sum and takes one more round, and scores exist for a block of
queries at a time. Neither version uses a fused kernel, or skips masked blocks: the last device has none to skip.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from by_hand.contest import Contest, mesh_of

DEVICES = 8
SEQUENCE = P("x")
MASKED = -1e30

# The plain function may hold so much more than the hand version does.
SPARE = 1.1

einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


def attention(q, k, v):
    """`q` is [position, key head, head of its group, feature]. `k` and `v` lack the third."""
    scores = jnp.einsum("shgd,thd->hgst", q, k).astype(jnp.float32) / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), scores, MASKED))
    return jnp.einsum("hgst,thd->shgd", weights.astype(v.dtype), v)


def pass_on(x):
    return lax.ppermute(x, "x", [(i, (i - 1) % DEVICES) for i in range(DEVICES)])


def masked_scores(q, k, rows, step):
    """[key head, head of its group, query, key], for the keys that are here in this step."""
    columns = (lax.axis_index("x") + step) % DEVICES * k.shape[1] + jnp.arange(k.shape[1])
    scores = jnp.einsum("hgsd,htd->hgst", q, k).astype(jnp.float32) / q.shape[-1] ** 0.5
    return scores + MASKED * (rows[:, None] < columns)


def own_rows(q):
    """They are tied to `q`, or JAX would move the masks of all steps out of the loop over layers, and hold them."""
    blocks, _, _, each, _ = q.shape
    rows = lax.axis_index("x") * blocks * each + jnp.arange(blocks * each).reshape(blocks, each)
    return lax.optimization_barrier((rows, q))[0]


@jax.custom_vjp
def ring(q, k, v):
    """`q` is [block, key head, head of its group, query, feature], and the others are [key head, key, feature]."""
    return ring_forward(q, k, v)[0]


def ring_forward(q, k, v):
    def step(carry, number):
        k, v, state = carry

        def block(arrays):
            q, rows, (peak, total, out) = arrays
            scores = masked_scores(q, k, rows, number)
            new_peak = jnp.maximum(peak, scores.max(-1))
            weights = jnp.exp(scores - new_peak[..., None])
            decay = jnp.exp(peak - new_peak)
            mixed = einsum("hgst,htd->hgsd", weights.astype(v.dtype), v)
            return new_peak, total * decay + weights.sum(-1), out * decay[..., None] + mixed

        return (pass_on(k), pass_on(v), lax.map(block, (q, own_rows(q), state))), None

    empty = jnp.full(q.shape[:-1], MASKED), jnp.zeros(q.shape[:-1]), jnp.zeros(q.shape)
    (_, _, (peak, total, out)), _ = lax.scan(step, (k, v, empty), jnp.arange(DEVICES))
    out = (out / total[..., None]).astype(q.dtype)
    return out, (q, k, v, out, peak + jnp.log(total))


def ring_backward(saved, d_out):
    q, k, v, out, log_sum = saved
    delta = (out.astype(jnp.float32) * d_out).sum(-1)

    def step(carry, number):
        k, v, d_q, d_k, d_v = carry

        def block(sums, arrays):
            q, rows, d_out, log_sum, delta, d_q = arrays
            weights = jnp.exp(masked_scores(q, k, rows, number) - log_sum[..., None])
            d_weights = jnp.einsum("hgsd,htd->hgst", d_out, v)
            d_scores = (weights * (d_weights - delta[..., None]) / q.shape[-1] ** 0.5).astype(q.dtype)
            d_k = sums[0] + einsum("hgst,hgsd->htd", d_scores, q)
            d_v = sums[1] + einsum("hgst,hgsd->htd", weights.astype(q.dtype), d_out)
            return (d_k, d_v), d_q + einsum("hgst,htd->hgsd", d_scores, k)

        # The sums so far arrive while this step's terms are computed.
        arriving = pass_on(k), pass_on(v), pass_on(d_k), pass_on(d_v)
        zeros = jnp.zeros(k.shape), jnp.zeros(v.shape)
        terms, d_q = lax.scan(block, zeros, (q, own_rows(q), d_out, log_sum, delta, d_q))
        return (*arriving[:2], d_q, arriving[2] + terms[0], arriving[3] + terms[1]), None

    start = k, v, jnp.zeros(q.shape), jnp.zeros(k.shape), jnp.zeros(v.shape)
    (_, _, d_q, d_k, d_v), _ = lax.scan(step, start, jnp.arange(DEVICES))
    return d_q.astype(q.dtype), pass_on(d_k.astype(k.dtype)), pass_on(d_v.astype(v.dtype))


ring.defvjp(ring_forward, ring_backward)


def ring_attention(q, k, v, blocks):
    in_blocks = q.reshape(blocks, -1, *q.shape[1:]).transpose(0, 2, 3, 1, 4)
    out = ring(in_blocks, k.swapaxes(0, 1), v.swapaxes(0, 1))
    return out.transpose(0, 3, 1, 2, 4).reshape(q.shape)


def gradient(attend):
    def layer(x, w):
        q = jnp.einsum("sm,mhgd->shgd", x, w["q"])
        k, v = (jnp.einsum("sm,mhd->shd", x, w[name]) for name in "kv")
        return x + jnp.einsum("shgd,mhgd->sm", attend(q, k, v), w["out"]), None

    return jax.grad(lambda weights, x: (lax.scan(layer, x, weights)[0].astype(jnp.float32) ** 2).sum())


def by_hand(mesh, blocks):
    @partial(jax.shard_map, mesh=mesh, in_specs=(P(), SEQUENCE), out_specs=P(), check_vma=False)
    def on_each_device(weights, x):
        return lax.psum(gradient(partial(ring_attention, blocks=blocks))(weights, x), "x")

    return on_each_device


def contest(large):
    """At full size there are two key heads, too few to give each device its own."""
    layers, length, heads, group, features, blocks = (4, 1 << 18, 2, 8, 128, 64) if large else (2, 4096, 2, 2, 32, 8)
    width = heads * group * features
    dtype = jnp.bfloat16 if large else jnp.float32
    mesh = mesh_of(x=DEVICES)

    def inputs():
        def normal(seed, *shape):
            return jax.random.normal(jax.random.key(seed), shape, dtype)

        shapes = {"q": (heads, group), "k": (heads,), "v": (heads,), "out": (heads, group)}
        weights = {
            name: normal(seed, layers, width, *shape, features) / width**0.5
            for seed, (name, shape) in enumerate(shapes.items())
        }
        return weights, normal(len(shapes), length, width)

    rival = by_hand(mesh, blocks)
    boundary = {"in_shardings": (P(), SEQUENCE), "out_shardings": P()}
    hardware = "h100" if large else "cpu"
    held = sw.jit(rival, mesh=mesh, hardware=hardware, **boundary).plan(*jax.eval_shape(inputs)).cost.peak_memory
    options = {"memory_limit": SPARE * held}
    return Contest(gradient(attention), rival, inputs, mesh, **boundary, hardware=hardware, options=options)
