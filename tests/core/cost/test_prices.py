"""Collectives on the presets' networks: by their kind, and by where their group lies."""

import math
from dataclasses import replace

import numpy as np
import pytest
from jax import ShapeDtypeStruct
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.cost import prices, topology
from shardwright.core.target import Machine, Target

H100 = sw.Hardware.preset("h100")
NVLINK, CARD = H100.bytes_per_s


def link(hardware, mesh, names, kind="all_gather"):
    machine = Machine(sw.Mesh.of(mesh), hardware, Target(name="any"))
    return prices.link_over(machine.hardware, tuple(map(machine.mesh.axis, names)), kind)


@pytest.mark.parametrize(
    ("mesh", "names", "kind", "rate"),
    [
        ({"h": 4, "g": 8}, "g", "all_gather", NVLINK * 7 / 7.5),
        ({"h": 4, "g": 8}, "h", "all_gather", CARD),
        ({"h": 4, "g": 8}, "hg", "reduce_scatter", 8 * CARD),
        ({"d": 8, "m": 4}, "d", "all_reduce", 2 * CARD),
        ({"h": 4, "g": 8}, "hg", "all_to_all", CARD * 31 / 24),
        ({"h": 4, "g": 8}, "hg", "permute", CARD),
        ({"g": 6}, "g", "all_gather", NVLINK * 5 / 5.5),
        ({"a": 2, "b": 3}, "b", "all_gather", NVLINK * 2 / 2.5),
        ({"a": 4, "b": 6}, "b", "all_gather", 2 * CARD),
    ],
)
def test_a_ring_uses_the_cards_of_its_members_in_a_host(mesh, names, kind, rate):
    assert link(H100, mesh, names, kind).bytes_per_s == pytest.approx(rate)


@pytest.mark.parametrize("sizes", [(2, 8, 4), (3, 2, 2), (16, 2, 1), (4, 6, 2), (8, 3, 1)])
def test_no_group_has_fewer_members_in_a_host_than_strides_say(sizes):
    mesh = sw.Mesh(("a", "b", "c"), sizes)
    for names in ("a", "b", "c", "ab", "ac", "bc", "abc"):
        axes = tuple(map(mesh.axis, names))
        fewest = min(np.unique(group // 8, return_counts=True)[1].min() for group in mesh.groups(axes))
        said = topology.members_in_domain(H100, axes)
        assert said == fewest if mesh.size & (mesh.size - 1) == 0 else said <= fewest


@pytest.mark.parametrize(
    ("name", "mesh", "names", "links"),
    [
        ("tpu-v5e", {"a": 16, "b": 16}, "b", 2),
        ("tpu-v5e", {"a": 16, "b": 16}, "ab", 4),
        ("tpu-v5e", {"a": 8, "b": 8}, "b", 1),
        ("tpu-v5p", {"a": 16, "b": 4}, "a", 4),
        ("tpu-v5p", {"a": 16, "b": 4}, "ab", 6),
        ("tpu-v5p", {"a": 4, "b": 4}, "b", 1),
    ],
)
def test_a_group_uses_each_side_of_the_torus_that_it_spans_and_both_ways_where_it_wraps(name, mesh, names, links):
    hardware = sw.Hardware.preset(name)
    assert link(hardware, mesh, names).bytes_per_s == links * hardware.bytes_per_s[0]


def test_slices_are_joined_by_the_slow_links():
    hardware = sw.Hardware.preset("tpu-v5p", devices_per_slice=64, between_hosts_bytes_per_s=2e9)
    assert link(hardware, {"s": 2, "x": 64}, "s").bytes_per_s == pytest.approx(2e9)
    assert link(hardware, {"s": 2, "x": 64}, "x").bytes_per_s == 6 * 90e9


def test_the_latency_of_a_ring_grows_with_its_group_and_that_of_a_tree_hardly():
    rack = sw.Hardware.preset("gb200")
    gather, reduce = (
        [link(rack, {"x": n}, "x", kind).latency_s for n in (16, 64)] for kind in ("all_gather", "all_reduce")
    )
    assert gather[1] > 2.5 * gather[0]
    assert reduce[0] < reduce[1] < 1.5 * reduce[0]


def test_without_a_network_a_collective_is_a_ring_on_its_slowest_link():
    hardware = sw.Hardware(flops_per_s=1, bytes_per_s=(450, 50), latency_s=2, devices_per_host=8)
    assert link(hardware, {"h": 4, "g": 8}, "g", "all_to_all").seconds(900) == 2 + 2
    assert link(hardware, {"h": 4, "g": 8}, "hg").seconds(900) == 2 + 18


@pytest.mark.parametrize(("hardware", "collectives"), [(H100, 1), (replace(H100, network=None), 2)])
def test_a_gather_over_whole_hosts_is_split_only_where_that_gains(hardware, collectives):
    step = sw.jit(lambda x: x, mesh={"x": 32}, in_shardings=P("x"), out_shardings=P(), hardware=hardware)
    plan = step.plan(ShapeDtypeStruct((1 << 14, 1 << 14), "bfloat16"))
    assert [c.kind for c in plan.collectives] == ["all_gather"] * collectives


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("h100", {"devices_per_slice": 2.5}, "devices_per_slice is 2.5"),
        ("h100", {"devices_per_slice": 0}, "devices_per_slice is 0"),
        ("h100", {"between_hosts_bytes_per_s": math.nan}, "between_hosts_bytes_per_s is nan"),
        ("cpu", {"devices_per_slice": 2}, "one level of links"),
    ],
)
def test_a_preset_refuses_a_change_that_makes_no_sense(name, change, message):
    with pytest.raises(sw.ShardingError, match=message):
        sw.Hardware.preset(name, **change)
