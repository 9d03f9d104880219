"""Random programs that favour the steps of one strategy, under a random option for every op."""

import pytest

from tests.support.generate import recipe
from tests.support.strategy_steps import FLATTENING, INDEPENDENT_LOOPS, LONG_MATRICES
from tests.support.trials import describe, failure, shrink

SIMULATED = {"flattening": FLATTENING, "independent loops": INDEPENDENT_LOOPS}
STRATEGIES = SIMULATED | {"long matrices": LONG_MATRICES}  # The simulation has no LAPACK.


def seeds(every, quick):
    return [pytest.param(seed, marks=[] if seed < quick else [pytest.mark.sweep]) for seed in range(every)]


def assert_passes(drawn):
    if failure(drawn):
        pytest.fail(describe(shrink(drawn)))


@pytest.mark.parametrize("seed", seeds(100, quick=9))
@pytest.mark.parametrize("strategy", SIMULATED)
def test_a_simulated_program_gives_what_one_device_gives(strategy, seed):
    assert_passes(recipe(seed, favoured=STRATEGIES[strategy]))


@pytest.mark.parametrize("seed", seeds(40, quick=3))
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_compiled_program_gives_what_one_device_gives(strategy, seed):
    assert_passes(recipe(100 + seed, is_compiled=True, favoured=STRATEGIES[strategy]))
