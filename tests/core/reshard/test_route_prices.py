"""The closed form agrees with the routes that are written, and the search for those is bounded."""

import random
from unittest import mock

import numpy as np
import pytest

import shardwright as sw
from shardwright.core.ir import Type
from shardwright.core.reshard import route
from shardwright.core.reshard.moves import Moves
from shardwright.core.reshard.route_prices import RoutePricer, ShardingTable
from shardwright.core.rules import Placement
from shardwright.core.rules.options import placements
from shardwright.core.target import Machine, Target
from tests.support import SLOW_LINKS

HOSTS = sw.Hardware(flops_per_s=1e15, bytes_per_s=(4e11, 5e10), latency_s=1e-5, devices_per_host=8)


def drawn(mesh, number, partial):
    every = placements(Placement.empty(3), mesh.axes, partial)
    return [sw.Sharding(mesh, p.loops, p.passing) for p in random.Random(partial).sample(every, number)]


@pytest.mark.parametrize(
    ("mesh", "hardware"), [("x=2, y=4", SLOW_LINKS), ("x=3, y=20", HOSTS), ("x=4, y=32, z=8", HOSTS)]
)
def test_the_closed_form_is_close_to_the_searched_route(mesh, hardware):
    mesh = sw.Mesh.parse(mesh)
    machine = Machine(mesh, hardware, Target(name="any"))
    type = Type((16 * mesh.size,) * 3, "f32")
    sources, destinations = drawn(mesh, 12, True), drawn(mesh, 10, False)

    priced = RoutePricer(machine).prices(ShardingTable(sources), ShardingTable(destinations)).seconds(type.bytes)
    found = np.array([[route.find_route(type, s, d, machine).seconds for d in destinations] for s in sources])

    np.testing.assert_array_equal(priced == 0, found == 0)
    ratios = priced[found > 0] / found[found > 0]
    assert np.median(ratios) == pytest.approx(1, abs=0.02)
    assert np.percentile(ratios, 10) > 0.8 and np.percentile(ratios, 90) < 1.5


@pytest.mark.parametrize("target", [Target(name="any"), Target(name="plain", has_permute=False, has_sub_axes=False)])
def test_without_any_search_a_route_still_arrives(target):
    mesh = sw.Mesh.parse("x=6, y=4, z=2")
    machine = Machine(mesh, HOSTS, target)
    with mock.patch.object(route, "_MAX_EXPANDED", 0):
        for source in drawn(mesh, 12, True):
            for destination in drawn(mesh, 10, False):
                steps = route.find_route.__wrapped__(Type((48,) * 3, "f32"), source, destination, machine).steps
                if steps:
                    assert steps[-1].after == route.arrangement_of(destination, steps[-1].atoms)
                assert bool(steps) == (source != destination)


def test_the_search_on_many_unequal_axes_is_bounded():
    mesh = sw.Mesh.parse("a=2, b=6, c=16, d=2, e=8")
    machine = Machine(mesh, HOSTS, Target(name="any"))
    with mock.patch.object(Moves, "starting_at", autospec=True, side_effect=Moves.starting_at) as expand:
        for source, destination in zip(drawn(mesh, 20, True), drawn(mesh, 20, False), strict=True):
            expand.reset_mock()
            route.find_route.__wrapped__(Type((4 * mesh.size,) * 3, "f32"), source, destination, machine)
            assert 0 < expand.call_count <= route._MAX_EXPANDED
