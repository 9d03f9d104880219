"""A sharding passes through reshapes for nothing, however they cut its axes."""

import jax.numpy as jnp
import pytest

from tests.support import checked, kinds, mesh_of, numbers


def test_one_axis_is_cut_in_three():
    def scaled(x):
        return (x.reshape(2, 2, 6) * jnp.arange(12.0).reshape(2, 6)).reshape(24)

    assert not kinds(checked(scaled, numbers(24), mesh=mesh_of(x=8), ins=("x",), outs="x"))


@pytest.mark.parametrize("axes", ["x*y", "y*x"])
def test_an_axis_is_cut_and_another_moves_with_it(axes):
    rows = 2 if axes == "x*y" else 4

    def transposed_twice(x):
        return jnp.abs(x.reshape(rows, -1).T).T.reshape(-1)

    assert not kinds(checked(transposed_twice, numbers(48), mesh=mesh_of(x=4, y=2), ins=(axes,), outs=axes))
