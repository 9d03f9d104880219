import gc

import pytest

from shardwright.core.system.collector import with_rare_collection, without_collection


@pytest.mark.parametrize("context", [with_rare_collection, without_collection])
def test_the_collector_is_left_as_it_was_when_two_threads_overlap(context):
    before = gc.isenabled(), gc.get_threshold()
    first, second = context(), context()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert (gc.isenabled(), gc.get_threshold()) == before
