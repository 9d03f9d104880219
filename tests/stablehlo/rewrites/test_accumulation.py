"""Gradients of several microbatches are reduced once, wherever that gives the same numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.support import SLOW_LINKS, assert_same, checked, mesh_of, numbers, split
from tests.support.forced import Forced
from tests.support.simulate import simulate

MICROBATCHES = 4
bf16 = jnp.bfloat16


def widened(grad):
    return grad.astype("f4")


# The next total, from the total, a gradient in bf16 and the number of the microbatch.
UPDATES = {
    "sum": lambda total, grad, i: total + widened(grad),
    "mean": lambda total, grad, i: total + widened(grad) / MICROBATCHES,
    "scaled while narrow": lambda total, grad, i: total - widened(0.25 * grad),
    "transposed": lambda total, grad, i: total + widened(grad.T).reshape(-1).reshape(total.shape),
    "running mean": lambda total, grad, i: total + (widened(grad) - total) / (i + 1),
    "weighted running mean": lambda total, grad, i: total * (i / (i + 1)) + widened(grad) * (1 / (i + 1)),
}


def gradient(w, x):
    return jax.grad(lambda w: (jax.nn.relu(x @ w)).astype("f4").sum())(w)


def in_scan(update, zeros, batches):
    return lax.scan(lambda total, item: (update(total, *item), None), zeros, (batches, jnp.arange(len(batches))))[0]


def in_scan_with_counter(update, zeros, batches):
    return lax.scan(lambda carry, x: ((update(carry[0], x, carry[1]), carry[1] + 1), None), (zeros, 0), batches)[0][0]


def in_fori_loop(update, zeros, batches):
    return lax.fori_loop(0, len(batches), lambda i, total: update(total, batches[i], i), zeros)


def in_python(update, total, batches):
    for i in range(len(batches)):
        total = update(total, batches[i], i)
    return total


def reductions(step, w, tolerance=1e-6):
    """How often terms are added over devices. The data is so small that no sum in bf16 rounds."""
    batches = np.sign(numbers(MICROBATCHES, 128, 8)).astype(bf16)
    plan = checked(step, w, batches, mesh=mesh_of(x=4), ins=(P(), P(None, "x")), outs=P(), tolerance=tolerance)
    assert plan.cost.bytes == 2 * 3 / 4 * 4 * w.size  # One all-reduce in f32, or its two halves.
    return sum(collective.trips for collective in plan.collectives if "reduce" in collective.kind)


@pytest.mark.parametrize(
    ("loop", "name"),
    [(in_scan, name) for name in UPDATES]
    + [(loop, "running mean") for loop in (in_scan_with_counter, in_fori_loop, in_python)],
)
def test_narrow_gradients_are_reduced_once(loop, name):
    def step(w, batches):
        return loop(lambda total, x, i: UPDATES[name](total, gradient(w, x), i), jnp.zeros(w.shape), batches)

    assert reductions(step, numbers(8, 8, dtype=bf16)) == 1


def test_stacked_layers_with_master_weights_are_reduced_once():
    def loss(stack, x):
        return lax.scan(lambda x, w: (x @ w.astype(bf16), None), x, stack)[0].astype("f4").sum()

    def step(stack, batches):
        return in_scan(lambda total, x, i: total + jax.grad(loss)(stack, x), jnp.zeros_like(stack), batches)

    assert reductions(step, np.stack([np.eye(8, dtype="f4")] * 3)) == 1


@pytest.mark.parametrize("axes", [{"x": 4}, {"x": 4, "y": 2}])
def test_gradients_of_a_shard_map_are_reduced_once(axes):
    layer = jax.shard_map(lambda w, x: x @ w.astype(bf16), in_specs=(P(), P("x")), out_specs=P("x"), axis_names={"x"})

    def step(w, batches):
        grad = jax.grad(lambda w, x: jax.nn.relu(layer(w, x)).astype("f4").sum())
        return in_scan(lambda total, x, i: total + grad(w, x), jnp.zeros_like(w), batches)

    w = numbers(8, 8)
    batches = np.sign(numbers(MICROBATCHES, 128, 8)).astype(bf16)
    jitted = split(step, mesh=mesh_of(**axes), in_shardings=(P(), P(None, "x")), out_shardings=P(), hardware=SLOW_LINKS)
    assert_same(jitted(w, batches), sum(widened(gradient(w.astype(bf16), x)) for x in batches))
    assert {collective.trips for collective in jitted.plan(w, batches).collectives} == {1}


def results_of_passing(function, *args):
    """For each op, the result when partial sums start wherever they can, and pass as far as that op."""
    forced = Forced(jax.jit(function, keep_unused=True).lower(*args).as_text(), as_planned=True, x=2)

    def eagerness(option):
        return any(result.partial for result in option.results)

    for last in range(len(forced.menus)):
        picks = [max(menu, key=eagerness) if site <= last else menu[0] for site, menu in enumerate(forced.menus)]
        yield simulate(forced.partitioned(picks), list(args), forced.mesh)[0][0]


# Each has two terms that give another result if they go through it one by one.
NOT_LINEAR = {
    "narrowing": (lambda s, n: s.astype(bf16).astype("f4"), np.float32([1025, -1024])),
    "less range": (lambda s, n: s.astype("f2").astype("f4"), np.array([1 << 17, -(1 << 17)], bf16)),
    "to integers": (lambda s, n: s.astype("i4"), np.float32([0.5, 0.5])),
    "wider integers": (lambda s, n: s.astype("i4"), np.int8([100, 100])),
    "divisor of zero": (lambda s, n: s / n, np.float32([2, -1])),
    "divisor that wraps to zero": (lambda s, n: s / (jnp.maximum(n - 1, 255).astype("u1") + 1), np.float32([2, -1])),
    "infinite factor": (lambda s, n: s * (1 / n), np.float32([2, -1])),
    "factor that overflows": (lambda s, n: s * ((n + 70000).astype("f2")), np.float16([2, -1])),
}


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_sum_is_finished_before_what_is_not_linear(name):
    after, terms = NOT_LINEAR[name]

    def function(terms, n):
        return after(lax.reduce_sum(terms, (0,)), n) + 1

    args = terms[:, None], np.zeros((), "i4")
    want = function(*map(jnp.asarray, args))
    for got in results_of_passing(function, *args):
        np.testing.assert_array_equal(got, want)


def test_a_lookup_that_is_only_widened_keeps_its_bits():
    table = np.array([[-0.0, 1e-39], [1, 2]], bf16)
    index = np.zeros((), "i4")
    for got in results_of_passing(lambda table, i: table[i].astype("f4"), table, index):
        assert got.tobytes() == table[0].astype("f4").tobytes()


@pytest.mark.parametrize("start", [2, None])
def test_terms_pass_through_every_way_to_write_a_slice(start):
    def function(stack, update, i):
        return lax.dynamic_update_slice(stack.sum(0), update.sum(0), [start or i]) + 1

    args = [numbers(4, 9), numbers(4, 5), np.array(3, "i4")]
    forced = Forced(jax.jit(function, keep_unused=True).lower(*args).as_text(), as_planned=True, x=2, y=2)
    (write,) = [s for s, site in enumerate(forced.graph.sites) if site.op.name.endswith("update_slice")]
    passing = [option for option in forced.menus[write] if option.placement.passing]
    assert {option.rule.strategy for option in passing} == {"", "shift"}
    for option in passing:
        picks = [option if site == write else menu[0] for site, menu in enumerate(forced.menus)]
        np.testing.assert_array_equal(simulate(forced.partitioned(picks), args, forced.mesh)[0][0], function(*args))
