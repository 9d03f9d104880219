"""On the CPU, the collectives of loops that may run at the same time cannot meet each other."""

import re

import jax.numpy as jnp
from jax import lax

from tests.support import assert_same, normal, split


def test_each_loop_has_its_own_channel():
    def rolls(x, y):
        def rolled(x, shift):
            return lax.scan(lambda x, _: (jnp.sin(jnp.roll(x, shift, 0)), None), x, length=3)[0]

        return rolled(x, 1), rolled(y, -1), jnp.roll(x + y, 1, 0)

    args = normal(8, 4), normal(8, 4, seed=1)
    step = split(rolls)
    channels = re.findall(r"collective_permute.*?handle = (\d+)", step.lower(*args).as_text())
    assert len(channels) == len(set(channels)) == 3
    assert_same(step(*args), rolls(*args))
