"""The model of XLA:GPU's schedule, on which the headline figures rest."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import shardwright as sw

streams = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "hlo_streams.py")))

# A byte takes a second on a link inside a host, ten between hosts, and half a second in memory.
HARDWARE = sw.Hardware(flops_per_s=1, bytes_per_s=(1, 0.1), devices_per_host=8, latency_s=0, memory_bytes_per_s=2)

LOOP = """HloModule loop, num_partitions=16

%body (x: s8[10]) -> s8[20] {
  %x = s8[10]{0} parameter(0)
  %start = (s8[10]{0}, s8[20]{0}) all-gather-start(%x), replica_groups={{0,PARTNER}}, backend_config={"is_sync":SYNC}
  %beside = s8[10]{0} copy(%x)
  ROOT %done = s8[20]{0} all-gather-done(%start)
}

ENTRY %main (x: s8[10]) -> s8[10] {
  %x = s8[10]{0} parameter(0)
  ROOT %loop = s8[10]{0} while(%x), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""


@pytest.mark.parametrize(
    ("partner", "is_sync", "exposed"), [("1", "false", 0), ("1", "true", 10), ("8", "false", 90), ("8", "true", 100)]
)
def test_a_kernel_hides_only_an_asynchronous_collective_and_only_for_its_own_time(partner, is_sync, exposed):
    time = streams.model_step(LOOP.replace("PARTNER", partner).replace("SYNC", is_sync), HARDWARE)

    assert time.exposed_seconds == pytest.approx(3 * exposed)
    assert time.seconds == pytest.approx(3 * (10 + exposed))


@pytest.mark.parametrize(
    ("groups", "first"),
    [
        ("{{0,4},{1,5},{2,6},{3,7}}", [0, 4]),
        ("{}", list(range(8))),
        ("[2,4]<=[8]", [0, 1, 2, 3]),
        ("[4,2]<=[2,4]T(1,0)", [0, 4]),
        ("mesh['a'=2,'b'=4] {'a'}", [0, 4]),
        ("mesh['a'=2,'b'=4] {'a','b':(1)2}", [0, 2, 4, 6]),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'a'}", [0, 1, 2, 3]),
    ],
)
def test_each_notation_for_groups_is_read(groups, first):
    collective = streams.Instruction("sum", "all-reduce", [], [], f", replica_groups={groups}, to_apply=%add.1")

    assert list(streams.first_group(collective, devices=8)) == first
