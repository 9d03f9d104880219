"""Random layers under random schedules, with a random option for every op."""

import random

import jax
import pytest

from tests.support import assert_same
from tests.support.layers import MESHES, Model, Staged

QUICK = 10


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[] if n < QUICK else [pytest.mark.sweep]) for n in range(200)])
def test_a_pipeline_gives_what_one_device_gives(seed):
    rng = random.Random(seed)
    model = Model(rng, layers=rng.randint(3, 9))
    recomputed_from = rng.choice([None, rng.uniform(0.2, 0.9)])
    staged = Staged(model.fn, model.args, recomputed_from, **MESHES[seed % len(MESHES)])

    assert staged.loops or model.form == "python", model
    assert_same(staged.at_random(rng), jax.tree.leaves(jax.jit(model.fn)(*model.args)), 1e-4)
