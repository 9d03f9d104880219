"""Routed gathers and scatters: what they give, however their indices are spread, and what they move."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.sharding import Mesh
from tests.support import SLOW_LINKS, SPLITTING, assert_same, checked, kinds, mesh_of, normal, numbers, split
from tests.support import simulate as simulation
from tests.support.forced import Forced
from tests.support.generate import recipe
from tests.support.routing_steps import check
from tests.support.steps import patterns

ROWS, WIDTH, COUNT = 8192, 64, 2048
RNG = np.random.default_rng(0)
SPREADS = {
    "even": RNG.integers(0, ROWS, COUNT),
    "on one device": RNG.integers(ROWS - ROWS // 8, ROWS, COUNT),
    "one row": np.full(COUNT, 5),
    "own rows": np.arange(COUNT) * (ROWS // COUNT),
    "out of range": RNG.integers(-2 * ROWS, 2 * ROWS, COUNT),
}
ROW_TILE_BYTES = COUNT // 8 * WIDTH * 4


def look_up(table, ids):
    return jnp.take(table, ids, axis=0, fill_value=7)


def assert_same_bits(got, want):
    np.testing.assert_array_equal(np.asarray(got).view("u1"), np.asarray(want).view("u1"))


def assert_routed(plan, times=1):
    """With so few indices a device, a round has half as many slots again."""
    assert kinds(plan) == ["all_to_all"] * 2 * times
    assert plan.cost.bytes < 1.45 * ROW_TILE_BYTES * times


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_lookup_moves_each_row_once_and_keeps_its_bits(dtype):
    table = patterns(ROWS, WIDTH * 4 // np.dtype(dtype).itemsize, dtype=dtype, seed=0)
    step = split(look_up)
    for ids in SPREADS.values():
        assert_same_bits(step(table, ids), jax.jit(look_up)(table, ids))
    assert_routed(step.plan(table, SPREADS["even"]))


@pytest.mark.parametrize("method", ["add", "subtract", "max", "set"])
def test_a_scatter_moves_each_update_once(method):
    def update(table, ids, rows):
        return getattr(table.at[ids], method)(rows, mode="drop")

    table, rows = numbers(ROWS, WIDTH), numbers(COUNT, WIDTH)
    step = split(update)
    for ids in SPREADS.values():
        np.testing.assert_array_equal(step(table, ids, rows), jax.jit(update)(table, ids, rows))
    assert_routed(step.plan(table, SPREADS["even"], rows))


def test_the_gradient_of_a_lookup_goes_back_the_same_way():
    def gradient(table, ids, weights):
        return jax.grad(lambda table: jnp.sum(weights * table[ids] ** 2))(table)

    args = numbers(ROWS, WIDTH), SPREADS["on one device"], numbers(COUNT, WIDTH)
    assert_routed(checked(gradient, *args, mesh=mesh_of(x=8), ins=P("x"), outs=P("x")), times=2)


@pytest.mark.parametrize("hardware", [SPLITTING, SLOW_LINKS])
def test_tokens_are_sorted_by_expert_in_one_exchange(hardware):
    args = normal(COUNT, WIDTH), RNG.integers(0, 8, COUNT)
    plan = checked(lambda x, e: x[jnp.argsort(e)], *args, mesh=mesh_of(x=8), ins=P("x"), outs=P("x"), hardware=hardware)
    assert kinds(plan) == ["all_to_all"] * 4 and plan.cost.bytes < 1.5 * ROW_TILE_BYTES
    assert "sends each index to the device that owns its row" in plan.collectives[-1].reason


@pytest.mark.parametrize("batch", [P(("x", "y")), P(("y", "x")), P("x", "y")])
def test_replicas_of_a_table_route_within_their_own_groups(batch):
    ids = np.concatenate([SPREADS["even"][: COUNT // 2], SPREADS["on one device"][: COUNT // 2]]).reshape(64, -1)
    plan = checked(look_up, numbers(ROWS, WIDTH), ids, mesh=mesh_of(x=2, y=4), ins=(P("y"), batch), outs=batch)
    assert kinds(plan) == ["all_reduce", "all_to_all", "all_to_all"] and plan.cost.bytes < 1.1 * ROW_TILE_BYTES


def test_particles_read_a_field_that_is_split_both_ways():
    args = numbers(128, 128, 8), RNG.integers(0, 128, COUNT), RNG.integers(0, 20, COUNT)
    particles = P(("x", "y"))
    ins = P("x", "y"), particles, particles
    plan = checked(lambda field, i, j: field[i, j], *args, mesh=mesh_of(x=2, y=4), ins=ins, outs=particles)
    assert kinds(plan) == ["all_to_all"] * 2


def test_groups_of_a_shard_map_may_run_different_numbers_of_rounds():
    mesh = mesh_of(x=2, y=4)
    ids = np.concatenate([SPREADS["even"], SPREADS["on one device"]])
    table = numbers(ROWS, WIDTH)
    manual = jax.shard_map(look_up, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"), axis_names={"x"})
    step = sw.jit(
        manual, mesh=mesh, in_shardings=(P("y"), P(("x", "y"))), out_shardings=P(("x", "y")), hardware=SLOW_LINKS
    )
    assert_same(step(table, ids), table[ids])
    assert kinds(step.plan(table, ids)) == ["all_to_all"] * 2


def test_a_small_table_is_gathered_instead():
    plan = split(look_up, hardware="h100").plan(numbers(64, WIDTH), SPREADS["even"] % 64)
    assert "all_to_all" not in kinds(plan)


@pytest.mark.parametrize(("spread", "rounds"), [("even", 1), ("one row", 1), ("own rows", 1), ("on one device", 5)])
def test_only_crowded_rows_take_more_rounds(spread, rounds, monkeypatch):
    args = numbers(ROWS, 1), SPREADS[spread].astype("i4")
    forced = Forced(jax.jit(lambda t, i: t.at[i].get(mode="clip")).lower(*args).as_text(), x=8)
    picks = [max(menu, key=lambda option: option.rule.strategy == "routed") for menu in forced.menus]
    seen = []
    in_group = simulation._in_group
    monkeypatch.setattr(simulation, "_in_group", lambda kind, *rest: seen.append(kind) or in_group(kind, *rest))
    for (got,) in simulation.simulate(forced.partitioned(picks), args, Mesh.of({"x": 8})):
        np.testing.assert_array_equal(got, args[0][args[1]])
    assert seen.count("all_to_all") == 2 * rounds


@pytest.mark.parametrize(
    ("seeds", "is_compiled"),
    [
        (range(30), False),
        (range(30, 36), True),
        pytest.param(range(36, 600), False, marks=pytest.mark.sweep),
        pytest.param(range(600, 700), True, marks=pytest.mark.sweep),
    ],
)
def test_random_programs_give_what_one_device_gives(seeds, is_compiled):
    used = set()
    for seed in seeds:
        try:
            used |= check(recipe(seed, is_compiled))
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert {("stablehlo.gather", "routed"), ("stablehlo.scatter", "routed"), ("stablehlo.sort", "")} <= used
