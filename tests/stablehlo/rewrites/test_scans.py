"""Counted loops are raised to one form, and lowered again."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.ir.loops import TRIPS, Scan
from tests.support import assert_same, checked, mesh_of, normal, numbers, split
from tests.support.forced import Forced


def loops(fn, *args):
    program = Forced(jax.jit(fn).lower(*args).as_text(), x=2).program
    return [op for op in program.body.walk() if op.name in ("sw.scan", "sw.while")]


def shapes(values):
    return [value.shape for value in values]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_has_carries_sliced_inputs_stacked_outputs_and_invariants(reverse):
    def fn(x, stack, bias):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w + bias), x.sum(1)), x, stack, reverse=reverse)

    (loop,) = loops(fn, normal(3, 8), normal(5, 8, 8), normal(8))
    scan = Scan.of(loop)
    assert loop.attr(TRIPS) == 5
    assert shapes(carry.init for carry in scan.carries) == [(3, 8)]
    assert [shapes(sliced) for sliced in scan.inputs] == [[(5, 8, 8), (1, 8, 8)]]
    assert [shapes([output.carry.result, output.slice]) for output in scan.outputs] == [[(5, 3), (1, 3)]]
    assert shapes(value for value in scan.invariants if value.known is None) == [(8,)]


def test_what_the_counter_does_not_decide_is_no_input_and_what_is_read_no_output():
    def fn(table, history):
        def step(i, carry):
            at, history = carry
            return table[at], history.at[i].set(history.sum() + at)

        return lax.fori_loop(0, 4, step, (0, history))

    (loop,) = loops(fn, np.arange(6, dtype="i4"), numbers(4))
    scan = Scan.of(loop)
    assert (scan.inputs, scan.outputs) == ([], [])


@pytest.mark.parametrize("has_known_length", [True, False])
def test_a_fori_loop_slices_by_its_index(has_known_length):
    def fn(x, stack, n):
        return lax.fori_loop(1, 5 if has_known_length else n, lambda i, x: x @ stack[i - 1], x)

    (loop,) = loops(fn, normal(3, 8), normal(5, 8, 8), np.int32(5))
    assert shapes(sliced.stack for sliced in Scan.of(loop).inputs) == [(5, 8, 8)]


def counting(start, stop, step):
    return lambda x, n: lax.while_loop(
        lambda c: c[0] < stop(n), lambda c: (c[0] + step, c[1] * 2 + c[0]), (start(n), x)
    )


COUNTS = {
    "by threes": (counting(lambda n: 1, lambda n: 9, 3), "sw.scan", 3),
    "never": (counting(lambda n: 5, lambda n: 2, 1), "sw.scan", 0),
    "up to an argument": (counting(lambda n: 0, lambda n: n, 2), "sw.scan", None),
    "from an argument": (counting(lambda n: n, lambda n: 8, 1), "sw.scan", None),
    "up to what the condition computes": (counting(lambda n: 0, lambda n: n * n - 20, 1), "sw.while", None),
    "doubling": (
        lambda x, n: lax.while_loop(lambda c: c[0] < 9, lambda c: (c[0] * 2, -c[1]), (1, x)),
        "sw.while",
        None,
    ),
    "down": (lambda x, n: lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, -c[1]), (n, x)), "sw.while", None),
}


@pytest.mark.parametrize("name", COUNTS)
def test_a_loop_counts_as_it_did_and_gives_its_last_count(name):
    fn, form, trips = COUNTS[name]
    args = numbers(8), np.int32(5)
    assert [(loop.name, loop.attr(TRIPS)) for loop in loops(fn, *args)] == [(form, trips)]
    assert_same(split(fn, in_shardings=(P("x"), P()), out_shardings=(P(), P("x")))(*args), jax.jit(fn)(*args))


def test_a_counter_that_wraps_round_has_no_known_number_of_trips():
    def fn(x):
        return lax.while_loop(lambda c: c[0] < np.int8(127), lambda c: (c[0] + np.int8(3), c[1] + 1), (np.int8(120), x))

    (loop,) = loops(fn, numbers(2))
    assert loop.attr(TRIPS) is None
    assert_same(split(fn, out_shardings=(P(), P("x")))(numbers(8)), jax.jit(fn)(numbers(8)))


def test_a_loop_inside_a_shard_map_is_priced_for_all_its_trips():
    def body(x):
        return lax.fori_loop(0, 7, lambda _, x: lax.ppermute(x, "x", [(0, 1), (1, 0)]), x)

    fn = jax.shard_map(body, mesh=mesh_of(x=2), in_specs=P("x"), out_specs=P("x"))
    plan = checked(fn, numbers(4, 3), mesh=mesh_of(x=2), ins=P("x"), outs=P("x"))
    assert [(c.kind, c.trips, c.bytes) for c in plan.collectives] == [("permute", 7, 7 * 24)]


def test_a_reason_names_what_a_loop_has_stacked():
    def fn(xs, w):
        return lax.map(lambda x: jnp.tanh(x @ w), xs)

    step = split(fn, in_shardings=(P(None, "x"), P()), out_shardings=P(), hardware=sw.Hardware.preset("cpu"))
    (gather,) = step.plan(normal(3, 4096, 64), normal(64, 8)).collectives
    assert re.match(r"the result of the tanh at test_scans.py:\d+ \(.*stacked, f32\[3,4096,8\]\)", gather.reason)
