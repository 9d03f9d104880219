"""What the Flax and Equinox examples share: some steps of Adam on a mesh, beside the same on one device.

Each of them takes the arguments [STEPS] [BATCH].
"""

import argparse

import jax
import numpy as np
import optax

import shardwright as sw

MESH = {"data": 2, "model": 4}
VOCABULARY = 96


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("steps", type=int, nargs="?", default=20)
    parser.add_argument("batch", type=int, nargs="?", default=64, help="an even number of sequences")
    return parser.parse_args()


def follow(logits_of, parameters, shardings):
    """Learn to count. `shardings` are those of the parameters; the planner chooses those of Adam's state."""
    arguments = parse_arguments()
    adam = optax.adam(3e-3)
    tokens = ((np.arange(arguments.batch)[:, None] * 7 + np.arange(33)) % VOCABULARY).astype(np.int32)

    def loss(parameters, tokens):
        logits = logits_of(parameters, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(parameters, state, tokens):
        value, gradients = jax.value_and_grad(loss)(parameters, tokens)
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    boundary = (shardings, sw.AUTO, jax.sharding.PartitionSpec("data"))
    sharded = sw.jit(step, mesh=MESH, in_shardings=boundary, donate_argnums=(0, 1), strict=True)
    alone = jax.jit(step)
    reference = (parameters, jax.jit(adam.init)(parameters))
    state = jax.tree.map(np.array, reference)  # A copy, since it is donated.
    losses = []
    for _ in range(arguments.steps):
        *state, value = sharded(*state, tokens)
        *reference, expected = alone(*reference, tokens)
        np.testing.assert_allclose(value, expected, rtol=2e-3)
        losses.append(value)
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}; on one device, to {expected:.3f}.")
    print(sharded.plan(*state, tokens))
