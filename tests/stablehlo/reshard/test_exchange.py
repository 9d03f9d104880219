"""An exchange gives each device its interval, in few rounds on any number of devices."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from shardwright.core.cost.timeline import estimate
from shardwright.core.ir import Table, Type
from shardwright.core.sharding import Mesh
from shardwright.core.sharding.view import Line, Run
from shardwright.core.target import Machine
from shardwright.stablehlo.reshard import stages
from shardwright.stablehlo.reshard.exchange import exchange
from shardwright.stablehlo.reshard.rounds import Intervals, Tiles, pack_rounds, transfers_for
from shardwright.stablehlo.targets import GPU
from shardwright.stablehlo.tile_builder import StableHloTileBuilder
from tests.support import SLOW_LINKS, checked, kinds, mesh_of, normal
from tests.support.simulate import simulate

FILL = -7


@pytest.fixture
def early_stages(monkeypatch):
    """Stages where a small mesh can show them."""
    monkeypatch.setattr(stages, "_MAX_PARTNERS", 2)
    monkeypatch.setattr(stages, "_PARTNERS_IN_STAGES", 2)
    stages.stages_for.cache_clear()
    yield
    stages.stages_for.cache_clear()


def exchanging(mesh, held, line, need):
    """The program in which each device cuts its tile out of the whole source, and then fetches its interval."""

    def body(b, whole):
        tile = b.window(whole, 0, b.offset(mesh.axes, held), held)
        return [exchange(b, tile, 0, mesh.axes, line, need, FILL)]

    builder = StableHloTileBuilder(Machine(mesh, SLOW_LINKS, GPU))
    return builder.region([Type((mesh.size * held,), "i32")], body)


def collectives_once_checked(mesh, held, line, need):
    source = np.arange(1, mesh.size * held + 1, dtype=np.int32)
    shown = np.full(line.size, FILL)
    for run in line.runs:
        shown[list(run.at)] = source[list(run.source)]
    program = exchanging(mesh, held, line, need)
    for (got,), start in zip(simulate(program, [source], mesh), need.starts(mesh.size), strict=True):
        positions = start + np.arange(need.length)
        is_inside = (positions >= 0) & (positions < line.size)
        np.testing.assert_array_equal(got[is_inside], shown[positions[is_inside]], f"{mesh}, {held}, {line}, {need}")
    return [transfer.kind for _, transfer in estimate(program, SLOW_LINKS).collectives]


def random_exchange(rng):
    mesh = Mesh.parse(rng.choice(["x=4", "x=7", "x=12", "x=16", "x=3, y=4", "x=4, y=2"]))
    held = rng.randint(1, 12)
    size = rng.randint(1, mesh.size * held)
    whole = Run(range(size), range(size))
    roll = rng.randint(0, size)
    line = rng.choice(
        [
            Line.padded(size, rng.randint(0, 60), rng.randint(0, 300), rng.randint(0, 2)),
            Line.of(range(size)[:: rng.choice([1, 2, 5, 13, -1, -3, -13])]),
            Line.make(size, [whole.shifted(at=roll), whole.shifted(at=roll - size)]),
        ]
    )
    step = -(-line.size // mesh.size)
    shifts = Table.of(np.array([rng.randint(-3, 3) for _ in range(mesh.size)])) if rng.random() < 0.2 else None
    return mesh, held, line, Intervals(step, step + rng.choice([0, 0, 2, 3 * held]), shifts)


def test_random_exchanges_take_only_permutes():
    rng = random.Random(0)
    assert {kind for _ in range(100) for kind in collectives_once_checked(*random_exchange(rng))} == {"permute"}


def test_random_exchanges_in_stages(early_stages):
    rng = random.Random(1)
    seen = {frozenset(collectives_once_checked(*random_exchange(rng))) - {"permute"} for _ in range(200)}
    assert seen == set(map(frozenset, [(), ["all_gather"], ["all_reduce"], ["all_gather", "all_reduce"]]))


@pytest.mark.parametrize(
    "fn, rows, stage",
    [
        (lambda x: x[3:11], 256, "all_reduce"),
        (lambda x: jnp.pad(x, ((0, 32), (0, 0))), 16, "all_gather"),
        (lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (5, 1), (1, 1), "SAME"), 32, "all_gather"),
    ],
)
def test_stages_run_on_devices(early_stages, fn, rows, stage):
    mesh = mesh_of(x=8)
    plan = checked(fn, normal(rows, 1), mesh=mesh, ins=P("x"), outs=P("x"), method="propagate")
    assert {stage, "permute"} == set(kinds(plan))


@pytest.mark.parametrize("mesh", ["x=4096", "x=60, y=50"])
@pytest.mark.parametrize("held, step", [(1024, 1), (1, 1024)], ids=["spreading", "collecting"])
def test_a_thousand_partners_take_few_rounds_and_hardly_more_bytes(mesh, held, step):
    mesh = Mesh.parse(mesh)
    timeline = estimate(exchanging(mesh, held, Line.of(range(mesh.size)), Intervals(step, step)), SLOW_LINKS)
    assert len(timeline.collectives) <= 36
    assert timeline.received_bytes <= 1.15 * 1024 * 4


def test_a_halo_wider_than_a_tile_takes_as_many_hops_as_it_needs():
    rounds = pack_rounds(transfers_for(Line.padded(16, 5, 0), Tiles(8, held=2), Intervals(step=2, length=7)))
    sent = [round for round in rounds if not round.is_local]
    assert [round.size for round in sent] == [2, 2, 1]
    assert [set(round.transfers.receiver - round.transfers.sender) for round in sent] == [{2}, {1}, {3}]
