from unittest import mock

import pytest
from support.generate import describe, failure, recipe, shrink

from shardwright.reshard.device import DeviceBuilder


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_gives_what_one_device_gives(seed):
    if failure(recipe(seed)):
        pytest.fail(describe(shrink(recipe(seed))))


def test_a_planted_fault_is_found_and_shrunk():
    with mock.patch.object(DeviceBuilder, "all_reduce", lambda self, x, axes, reduction: x):
        found = next(r for r in map(recipe, range(200)) if len(r.steps) > 2 and failure(r))
        smaller = shrink(found)
        assert isinstance(failure(smaller), AssertionError)
    assert len(smaller.steps) < len(found.steps)
    assert smaller.unsplit
