"""A split of a matmul's result becomes a split of its weights."""

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from tests.support import checked, numbers


def test_only_weights_move_and_the_matmul_is_named_as_the_cause():
    def project(x, w):
        product = x @ w
        return jnp.split(product, 3, axis=1)

    columns = P(None, "x")
    plan = checked(project, numbers(256, 8), numbers(8, 24), mesh={"x": 4}, ins=(P(), columns), outs=columns)
    assert 0 < plan.cost.bytes <= 8 * 24 * 4
    line_of_matmul = project.__code__.co_firstlineno + 1
    assert all(f"{__file__}:{line_of_matmul}" in str(collective.source) for collective in plan.collectives)
