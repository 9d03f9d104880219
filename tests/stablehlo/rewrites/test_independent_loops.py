"""Under `vmap`, each device leaves a `while` when its own rows are done, unless another needs it to go on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SLOW_LINKS, SPLITTING, checked, kinds, mesh_of, numbers


def collatz(n):
    """It never ends for 0, which padding may hold."""

    def step(state):
        n, steps = state
        return jnp.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

    return lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def starts(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape)


def planned(fn, *args, ins, outs=None, hardware=SPLITTING, **axes):
    return checked(fn, *args, mesh=mesh_of(**axes), ins=ins, outs=outs or ins, hardware=hardware)


def in_the_loop(plan):
    """The kind and the axes of each collective inside a loop."""
    events = plan._planned.compilation.timeline.collectives
    return {(sent.kind, *(axis.name for axis in sent.axes)) for event, sent in events if event.repeats}


@pytest.mark.parametrize("hardware", [SPLITTING, "h100"])
@pytest.mark.parametrize("rows", [32, 9])
def test_rows_need_no_collective_and_padding_does_not_count(rows, hardware):
    assert not planned(jax.vmap(collatz), starts(rows), ins=P("x"), hardware=hardware, x=8).collectives


def test_nested_vmaps_need_none():
    assert not planned(
        jax.vmap(jax.vmap(collatz)), starts(5, 7), ins=P("x", "y"), hardware=SLOW_LINKS, x=2, y=4
    ).collectives


def test_loops_in_the_body_and_in_the_condition_need_none():
    def first_long_run(n):
        return lax.while_loop(lambda n: collatz(n) < 12, lambda n: n + 1 + collatz(n) % 2, n)

    assert not planned(jax.vmap(first_long_run), starts(19), ins=P("x"), x=8).collectives


def test_a_random_key_may_be_carried():
    def draws_until_six(seed):
        def draw(state):
            key, subkey = jax.random.split(state[0])
            return key, jax.random.randint(subkey, (), 1, 7), state[2] + 1

        return lax.while_loop(lambda state: state[1] != 6, draw, (jax.random.key(seed), 0, 0))[2]

    assert not planned(jax.vmap(draws_until_six), starts(16), ins=P("x"), x=8).collectives


def test_rows_that_are_split_are_reduced_only_among_their_own_devices():
    def halve(row):
        return lax.while_loop(lambda row: row.sum() > 1, lambda row: row / 2, row)

    rows = abs(numbers(5, 512)) * 4.0 ** starts(5, 1).astype("f4")
    plan = planned(jax.vmap(halve), rows, ins=P("x", "y"), hardware=SLOW_LINKS, x=2, y=4)

    assert in_the_loop(plan) == {("all_reduce", "y")}


@pytest.mark.parametrize(("platform", "keeps_in_step"), [("cpu", True), ("cuda", False)])
def test_devices_stay_in_step_where_a_permute_waits_for_all(platform, keeps_in_step):
    def shift(row, trips):
        return lax.fori_loop(0, trips, lambda _, row: row + jnp.roll(row, 1), row)

    args = numbers(4, 512), starts(4)
    boundary = {"in_shardings": (P("x", "y"), P("x")), "out_shardings": P("x", "y")}
    step = sw.jit(jax.vmap(shift), mesh=mesh_of(x=2, y=4), platform=platform, hardware=SLOW_LINKS, **boundary)
    plan = step.plan(*args)

    assert ("permute", "y") in in_the_loop(plan)
    assert (("all_reduce", "x") in in_the_loop(plan)) == keeps_in_step
    if keeps_in_step:
        np.testing.assert_array_equal(step(*args), jax.vmap(shift)(*args))
        assert any("must agree on when their rows are done" in c.reason for c in plan.collectives)


def counts_all_trips(n):
    def step(state):
        n, trips = state
        return jnp.where(n > 1, n // 2, n), trips + 1

    return lax.while_loop(lambda state: (state[0] > 1).any(), step, (n, jnp.zeros_like(n)))[1]


def masks_other_rows(n):
    return lax.while_loop(lambda n: (n < 40).any(), lambda n: jnp.where(n < 50, n + 1, n), n)


def wakes_its_neighbour(n):
    def is_behind(n):
        return n < jnp.roll(n, 1)

    return lax.while_loop(lambda n: is_behind(n).any(), lambda n: jnp.where(is_behind(n), n + 1, n), n)


@pytest.mark.parametrize("fn", [counts_all_trips, masks_other_rows, wakes_its_neighbour])
def test_rows_that_depend_on_the_others_keep_the_all_reduce(fn):
    assert "all_reduce" in kinds(planned(fn, starts(32), ins=P("x"), x=8))


def test_every_trip_of_a_loop_with_effects_runs():
    seen = []

    def count_down(n):
        def step(n):
            jax.debug.callback(seen.append, n.max())
            return jnp.where(n > 0, n - 1, n)

        return lax.while_loop(lambda n: (n > 0).any(), step, n)

    sw.jit(count_down, mesh=mesh_of(x=8), in_shardings=P("x"), hardware=SPLITTING)(starts(8)).block_until_ready()
    jax.effects_barrier()

    assert sorted(seen) == list(range(1, 9))


def test_rows_that_every_device_has_are_not_split_for_the_condition():
    plan = checked(jax.vmap(collatz), starts(32), mesh=mesh_of(x=8), ins=P(), outs=P(), hardware="h100")

    assert not plan.collectives
