"""What the hand-written exchanges share: a fixed number of slots for each device, and rounds until all rows had one."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

CAPACITY_FACTOR = 1.125


class Slots(NamedTuple):
    """For rows that go to `owners` along "x", inside a `shard_map`. `turns` numbers the rows of each owner."""

    owners: jax.Array
    turns: jax.Array
    rounds: jax.Array

    @staticmethod
    def of(owners):
        places = jnp.arange(len(owners))
        in_order, origins = lax.sort_key_val(owners, places)
        starts = jnp.searchsorted(in_order, jnp.arange(lax.axis_size("x")), method="compare_all")
        turns = places.at[origins].set(places - starts[in_order], unique_indices=True)
        slots = Slots(owners, turns, None)
        return slots._replace(rounds=lax.pmax(turns.max() // slots.capacity + 1, "x"))

    @property
    def capacity(self):
        return math.ceil(CAPACITY_FACTOR * len(self.owners) / lax.axis_size("x"))

    @property
    def size(self):
        return lax.axis_size("x") * self.capacity

    def in_round(self, round):
        """The slot of each row, which is out of range for those of other rounds."""
        place = self.turns - round * self.capacity
        return jnp.where((place >= 0) & (place < self.capacity), self.owners * self.capacity + place, self.size)

    def filled(self, slots, values, empty):
        """One of `values` in each slot."""
        return jnp.full(self.size, empty, values.dtype).at[slots].set(values, mode="drop", unique_indices=True)

    def exchange(self, rows):
        return lax.all_to_all(rows, "x", 0, 0, tiled=True)

    def collect(self, slots, answers, earlier):
        """The answer to each row of this round, beside those of `earlier` rounds."""
        return jnp.where((slots < self.size)[:, None], answers.at[slots].get(mode="clip"), earlier)
