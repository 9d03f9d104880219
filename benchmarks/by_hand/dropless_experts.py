"""The forward pass of a mixture of experts that drops no token. Tokens and experts are split over the same devices.

The plain function sorts the tokens by expert, and multiplies them in ragged dots. By hand, each token goes to the
device of its expert and back, in rounds of a fixed capacity.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from by_hand.contest import Contest, mesh_of
from by_hand.exchange import Slots

CHOICES = 2
WEIGHTS = {"router": P(), "gate": P("x"), "up": P("x"), "down": P("x")}


def choose(weights, tokens):
    scores, experts = lax.top_k(tokens @ weights["router"], CHOICES)
    return jax.nn.softmax(scores), experts.ravel()


def feed_forward(weights, rows, sizes):
    hidden = jax.nn.silu(lax.ragged_dot(rows, weights["gate"], sizes)) * lax.ragged_dot(rows, weights["up"], sizes)
    return lax.ragged_dot(hidden, weights["down"], sizes)


def mix(shares, answers):
    return jnp.sum(shares[..., None] * answers.reshape(*shares.shape, -1), axis=1)


def plain(weights, tokens):
    shares, experts = choose(weights, tokens)
    order = jnp.argsort(experts)
    answers = feed_forward(weights, tokens[order // CHOICES], jnp.bincount(experts, length=len(weights["up"])))
    return mix(shares, answers[jnp.argsort(order)])


def on_one_device(weights, tokens):
    own = len(weights["up"])
    shares, experts = choose(weights, tokens)
    routes = Slots.of(experts // own)

    def one_round(round, found):
        slots = routes.in_round(round)
        wanted = routes.exchange(routes.filled(slots, experts % own, own))
        message = tokens.at[routes.filled(slots, jnp.arange(len(experts)) // CHOICES, 0)].get(mode="clip")
        order = jnp.argsort(wanted)  # Empty slots come last, and belong to no expert.
        answers = feed_forward(weights, routes.exchange(message)[order], jnp.bincount(wanted, length=own))
        back = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        return routes.collect(slots, routes.exchange(answers[back]), found)

    nothing = jnp.zeros((len(experts), tokens.shape[1]), tokens.dtype)
    return mix(shares, lax.fori_loop(0, routes.rounds, one_round, nothing))


def contest(large):
    count, width, hidden, length = (64, 4096, 4096, 1 << 17) if large else (16, 128, 256, 1 << 12)
    dtype = jnp.bfloat16 if large else jnp.float32
    # Without devices, it is lowered for the hardware. JAX keeps a ragged dot for that, and expands it for a CPU.
    mesh = mesh_of(x=8).abstract_mesh if large else mesh_of(x=8)

    def inputs():
        shapes = {"router": (width, count), "down": (count, hidden, width)}
        shapes |= dict.fromkeys(("gate", "up"), (count, width, hidden))
        keys = jax.random.split(jax.random.key(0), len(shapes) + 1)
        weights = {
            name: jax.random.normal(key, shape, dtype) / shape[-2] ** 0.5
            for key, (name, shape) in zip(keys, shapes.items(), strict=False)
        }
        return weights, jax.random.normal(keys[-1], (length, width), dtype)

    by_hand = jax.shard_map(on_one_device, mesh=mesh, in_specs=(WEIGHTS, P("x")), out_specs=P("x"), check_vma=False)
    return Contest(plain, by_hand, inputs, mesh, (WEIGHTS, P("x")), P("x"), "h100" if large else "cpu")
