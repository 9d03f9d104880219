"""What the hand-written exchanges share: slots of a fixed capacity for each device, and rounds until all rows had one."""

import math

import jax
import jax.numpy as jnp
from jax import lax

CAPACITY_FACTOR = 1.125


class Slots:
    """For rows that go to `owners` along `axis`. Use it inside a `shard_map`."""

    def __init__(self, owners, axis):
        devices = lax.axis_size(axis)
        self.owners = owners
        self.axis = axis
        self.capacity = math.ceil(CAPACITY_FACTOR * len(owners) / devices)
        self.count = devices * self.capacity
        is_owner = jax.nn.one_hot(owners, devices, dtype=jnp.int32, axis=0)
        self.turns = jnp.sum(is_owner * jnp.cumsum(is_owner, axis=1), axis=0) - 1
        self.rounds = lax.pmax(self.turns.max() // self.capacity + 1, axis)

    def in_round(self, round):
        """The slot of each row, which is out of range for those of other rounds."""
        place = self.turns - round * self.capacity
        return jnp.where((place >= 0) & (place < self.capacity), self.owners * self.capacity + place, self.count)

    def filled(self, slots, values, empty):
        """One of `values` in each slot."""
        return jnp.full(self.count, empty, values.dtype).at[slots].set(values, mode="drop", unique_indices=True)

    def exchange(self, rows):
        return lax.all_to_all(rows, self.axis, 0, 0, tiled=True)

    def collect(self, slots, answers, earlier):
        """The answer to each row of this round, beside those of `earlier` rounds."""
        return jnp.where((slots < self.count)[:, None], answers.at[slots].get(mode="clip"), earlier)
