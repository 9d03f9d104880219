"""Sequences of calls give what `jax.jit` gives, and would show the faults that they are meant for."""

from unittest import mock

import jax
import pytest

from shardwright.jax_runtime import private, uneven
from tests.support.sequences import failure

# Between them, the quick seeds have every event, both types of axis, and every way to give the mesh.
SEEDS = [0, 1, 2, 5, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in (3, 4, 6, 7))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sequence_of_calls_gives_what_jax_jit_gives(seed):
    assert not failure(seed)


def test_they_find_padding_in_a_leaf():
    with mock.patch.object(uneven, "value_of", uneven.stored_array):
        assert any(map(failure, range(20)))


def test_they_find_a_key_without_the_context():
    with mock.patch.object(
        private, "trace_context", lambda: (jax.sharding.get_abstract_mesh(), private.context_mesh())
    ):
        assert any(map(failure, range(20)))
