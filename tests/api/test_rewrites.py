"""Recomputation and blocks, as a user controls them and reads of them."""

import inspect
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import assert_same, normal
from tests.support.tight import HARDWARE, LIMIT, WEIGHTS, X, gradient, layer, limited

LAYER = inspect.getsourcelines(layer)[1] + 1


def lines(plan, where):
    return {rewrite.source.line for rewrite in plan.rewrites if where(rewrite)}


@pytest.fixture(scope="module")
def plan():
    return limited().plan(WEIGHTS, X)


@pytest.fixture(scope="module")
def unlimited():
    return limited(memory_limit="inf").plan(WEIGHTS, X)


def test_a_program_that_fits_lists_nothing(unlimited):
    assert unlimited.rewrites == []
    assert "to fit" not in repr(unlimited) + unlimited.explain(advice=False)


def test_each_keyword_leaves_only_the_other_rewrite():
    recomputed = limited(blocks=False).plan(WEIGHTS, X)
    assert LAYER in lines(recomputed, lambda r: r.recomputed) and not lines(recomputed, lambda r: r.blocks > 1)
    assert "stablehlo.while" not in recomputed.stablehlo()
    blocked = limited(recompute=False).plan(WEIGHTS, X)
    assert LAYER in lines(blocked, lambda r: r.blocks > 1) and not lines(blocked, lambda r: r.recomputed)
    assert "stablehlo.while" in blocked.stablehlo()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "Recomputation and loops over blocks were tried"),
        ({"blocks": False}, "Recomputation was tried. Loops over blocks are turned off"),
        ({"recompute": False}, "blocks were tried. Recomputation is turned off"),
        ({"recompute": False, "blocks": False}, "Recomputation and loops over blocks are turned off"),
        ({"memory_limit": 1000}, "The arguments alone take 131 kB"),
    ],
)
def test_the_error_says_what_was_tried(options, said):
    with pytest.raises(sw.DoesNotFit, match=said):
        limited(**{"memory_limit": 135_000, "method": "propagate"} | options).plan(WEIGHTS, X)


@pytest.mark.parametrize("name", ["recompute", "blocks"])
def test_a_keyword_must_be_a_bool(name):
    with pytest.raises(sw.ShardingError, match=f"{name} is 4. Give True or False"):
        limited(**{name: 4})


def test_the_cache_tells_the_keywords_apart_and_keeps_the_rewrites(plan, tmp_path):
    for _ in range(2):
        assert limited(cache=tmp_path).plan(WEIGHTS, X).rewrites == plan.rewrites
    assert len(list(tmp_path.iterdir())) == 1
    with pytest.raises(sw.DoesNotFit):
        limited(cache=tmp_path, recompute=False, blocks=False).plan(WEIGHTS, X)


def test_the_keywords_hold_under_a_transformation():
    def batched(**options):
        return jax.vmap(limited(**options), (None, 0))(WEIGHTS, X[None])

    assert_same(batched(), jax.vmap(gradient, (None, 0))(WEIGHTS, X[None]), 1e-4)
    with pytest.raises(sw.DoesNotFit):
        batched(recompute=False, blocks=False)


def test_a_module_is_fitted_too():
    text = jax.jit(gradient).lower(WEIGHTS, X).as_text()
    options = {"mesh": {"x": 1}, "hardware": HARDWARE, "memory_limit": 2 * LIMIT}
    assert sw.partition(text, **options).rewrites
    with pytest.raises(sw.DoesNotFit):
        sw.partition(text, **options, recompute=False, blocks=False)


def test_check_passes_a_rewritten_plan():
    sw.check(limited(), WEIGHTS, X)


def test_advice_starts_from_the_program_as_written():
    """With its constraint, the step must be rewritten. Without, it fits as it is."""

    def loss(w, x, pin):
        hidden = pin(jnp.tanh(pin(x @ w[0])))
        return jnp.mean((hidden @ w[1]) ** 2)

    def plan(pin):
        return limited(jax.grad(partial(loss, pin=pin)), memory_limit="1.5MB").plan(WEIGHTS[0], X)

    pinned = plan(lambda x: jax.lax.with_sharding_constraint(x, P()))
    free = plan(lambda x: x)
    assert pinned.rewrites and not free.rewrites
    assert pinned.advice()[0].seconds == pytest.approx(pinned.cost.seconds - free.cost.seconds, rel=1e-4)


@pytest.mark.parametrize("options", [{"blocks": False}, {"recompute": False}])
def test_on_one_device_the_savings_add_up_to_what_the_peak_fell_by(options):
    one = {"mesh": {"x": 1}} | options
    before = limited(memory_limit="inf", **one).plan(WEIGHTS, X).cost
    plan = limited(memory_limit=2 * LIMIT, **one).plan(WEIGHTS, X)
    saved = sum(rewrite.bytes for rewrite in plan.rewrites)
    assert saved == pytest.approx(before.peak_memory - plan.cost.peak_memory, rel=0.15)
    paid = sum(rewrite.seconds for rewrite in plan.rewrites)
    assert paid == pytest.approx(plan.cost.seconds - before.seconds, abs=0.03 * before.seconds)


def test_what_a_scan_stacks_is_saved_at_the_line_in_its_body():
    def loss(weights, x):
        return jnp.mean(jax.lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0] ** 2)

    stacked = jax.tree.map(lambda *ws: jnp.stack(ws), *WEIGHTS)
    first = limited(jax.grad(loss), blocks=False).plan(stacked, X).rewrites[0]
    assert (first.source.line, first.recomputed) == (LAYER, True) and first.bytes > LIMIT / 2


def test_the_users_own_checkpoints_are_not_listed():
    def loss(weights, x):
        for w in weights:
            x = jax.checkpoint(layer)(x, w)
        return jnp.mean(x**2)

    plan = limited(jax.grad(loss), memory_limit=LIMIT / 4, recompute=False).plan(WEIGHTS, X)
    assert LAYER in lines(plan, lambda r: r.blocks > 1) and not lines(plan, lambda r: r.recomputed)


def test_a_saved_plan_says_the_same_and_runs(plan, tmp_path):
    assert "to fit in" in repr(plan) and f"tight.py:{LAYER}" in plan.explain(advice=False).split("Rewritten")[-1]
    plan.save(tmp_path / "step.plan")
    loaded = sw.load(tmp_path / "step.plan")
    assert (loaded.rewrites, loaded.explain()) == (plan.rewrites, plan.explain(advice=False))
    assert_same(loaded.run(*jax.tree.leaves((WEIGHTS, X))), gradient(WEIGHTS, X), 1e-4)
    with pytest.raises(sw.ShardingError, match="cannot be planned again"):
        loaded.tradeoff()


def test_the_tradeoff_runs_from_the_quickest_plan_to_a_much_smaller_one():
    step = limited(mesh={"x": 1}, memory_limit=2 * LIMIT)
    curve = step.plan(WEIGHTS[:2], X).tradeoff(3)
    assert len(curve) == 3 and not curve[0].rewrites and curve[-1].rewrites
    for larger, smaller in pairwise(plan.cost for plan in curve):
        assert larger.peak_memory > smaller.peak_memory and larger.seconds <= smaller.seconds
    assert curve[-1].cost.peak_memory < curve[0].cost.peak_memory / 5
    with pytest.raises(sw.ShardingError, match="points is 1"):
        curve[0].tradeoff(1)


def test_search_finds_the_fewest_devices():
    def search(devices, **options):
        weights = WEIGHTS[:2]
        return sw.search(gradient, weights, normal(2048, 16), devices=devices, hardware=HARDWARE, **options)

    limit = 0.7 * search(1)[0].cost.peak_memory
    as_written = search([4, 2, 1], memory_limit=limit, recompute=False, blocks=False)
    assert {plan.mesh.size for plan in as_written} == {2} and "does not fit" in repr(as_written)
    assert {plan.mesh.size for plan in search([4, 2, 1], memory_limit=limit)} == {1}
    with pytest.raises(sw.ShardingError, match=r"devices is \[\]"):
        search([])
