"""What the Flax and Equinox examples share: twenty steps of Adam on a mesh, beside the same on one device."""

import jax
import numpy as np
import optax

import shardwright as sw

MESH = {"data": 2, "model": 4}
VOCABULARY = 96


def follow(logits_of, parameters, shardings):
    """Learn to count. `shardings` are those of the parameters; the planner chooses those of Adam's state."""
    adam = optax.adam(3e-3)
    tokens = ((np.arange(64)[:, None] * 7 + np.arange(33)) % VOCABULARY).astype(np.int32)

    def loss(parameters, tokens):
        logits = logits_of(parameters, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(parameters, state, tokens):
        value, gradients = jax.value_and_grad(loss)(parameters, tokens)
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    boundary = (shardings, sw.AUTO, jax.sharding.PartitionSpec("data"))
    sharded = sw.jit(step, mesh=MESH, in_shardings=boundary, donate_argnums=(0, 1), strict=True)
    theirs, alone = (parameters, adam.init(parameters)), jax.jit(step)
    ours, losses = jax.tree.map(np.array, theirs), []
    for _ in range(20):
        (*ours, value), (*theirs, expected) = sharded(*ours, tokens), alone(*theirs, tokens)
        losses.append((float(value), float(expected)))
    np.testing.assert_allclose(*zip(*losses, strict=True), rtol=2e-3)
    print(f"The loss fell from {losses[0][0]:.3f} to {losses[-1][0]:.3f}; on one device, to {losses[-1][1]:.3f}.")
    print(sharded.plan(*ours, tokens))
