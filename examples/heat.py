"""The heat equation on a plate, split both ways. The slices become one exchange of halos a sweep.

python examples/heat.py [SIDE]
"""

import sys

import jax
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw

LAYOUT = {"mesh": {"north": 4, "east": 2}, "in_shardings": P("north", "east"), "out_shardings": P("north", "east")}


def step(plate):
    def sweep(_, t):
        flow = t[:-2, 1:-1] + t[2:, 1:-1] + t[1:-1, :-2] + t[1:-1, 2:] - 4 * t[1:-1, 1:-1]
        return t.at[1:-1, 1:-1].add(0.2 * flow)

    return lax.fori_loop(0, 8, sweep, plate)


def inputs(side):
    return (jax.random.uniform(jax.random.key(0), (side, side)),)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    side = int(sys.argv[1]) if sys.argv[1:] else 1024
    args = jax.jit(inputs, static_argnums=0)(side)
    sharded = sw.jit(step, **LAYOUT)
    sw.check(sharded, *args)
    print(sw.compare(sharded, *args))
