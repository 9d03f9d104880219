"""A callback that raises. If a device were left waiting, XLA would abort the process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.dispatch import runtime_tokens
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

from tests.support import assert_same, mesh_of, split

GOOD, BAD = np.ones((8, 4), "f4"), -np.ones((8, 4), "f4")


@pytest.fixture(autouse=True)
def forget_the_failure():
    """JAX would raise it again at the next `effects_barrier`."""
    yield
    runtime_tokens.clear()


def positive(x):
    if np.any(x < 0):
        raise KeyError("below zero")
    return x


def guarded(x):
    return jax.pure_callback(positive, x, x)


def printing(x):
    jax.debug.callback(lambda x: positive(x) is None, x)
    return x - x.sum(0)


def on_one_tile(x):
    def body(tile):
        return lax.psum(guarded(jnp.where(lax.axis_index("x") == 3, tile, 1)), "x")

    return jax.shard_map(body, mesh=mesh_of(x=8), in_specs=P("x"), out_specs=P("x"), check_vma=False)(x)


FUNCTIONS = {
    "with a result": lambda x: guarded(x) - x.sum(0),
    "without a result": printing,
    "of io, without a result": lambda x: io_callback(lambda x: positive(x)[:0].size or None, None, x) or x - x.sum(0),
    "before a loop that it guards": lambda x: lax.while_loop(lambda x: x.sum() < 99, lambda x: 2 * x, guarded(x)),
    "in a loop": lambda x: lax.while_loop(lambda x: x.sum() < 99, lambda x: 2 * guarded(x), x),
    "in a condition": lambda x: lax.while_loop(lambda x: guarded(x).sum() < 99, lambda x: 2 * x, x),
    "in a branch": lambda x: lax.cond(x.sum() != 0, guarded, jnp.sin, x),
    "on one device of a shard_map": on_one_tile,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_exception_reaches_the_caller_and_the_next_call_works(name):
    step = split(FUNCTIONS[name])
    with pytest.raises(Exception, match="below zero"):
        jax.block_until_ready(step(BAD))
    assert_same(step(GOOD), jax.jit(FUNCTIONS[name])(GOOD))


def test_it_passes_through_an_outer_jit_with_collectives_of_its_own():
    step = split(guarded)
    with pytest.raises(Exception, match="below zero"):
        jax.block_until_ready(jax.jit(lambda x: step(x).sum(0))(BAD))


def test_no_callback_runs_after_it():
    seen = []
    step = split(lambda x: io_callback(lambda x: seen.append(1) or x, x, guarded(x)))
    with pytest.raises(Exception, match="below zero"):
        jax.block_until_ready(step(BAD))
    assert not seen


def test_a_result_of_the_wrong_shape_is_an_error_too():
    with pytest.raises(Exception, match="Incorrect output shape"):
        jax.block_until_ready(split(lambda x: jax.pure_callback(lambda x: x[0], x, x))(GOOD))
