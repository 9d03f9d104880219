"""Setting a model's sharding constraints aside."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax.lax import with_sharding_constraint
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SPLITTING, assert_same, checked, kinds, mesh_of, numbers, split

W = numbers(8, 8)
X = numbers(16, 8)
WANT = 2 * (X @ W)


def model_with(sharding):
    return lambda w, x: 2 * with_sharding_constraint(x @ w, sharding)


def by_rows(model, **options):
    return split(model, **{"in_shardings": (P(), P("x")), "keep_constraints": False} | options)


def test_constraints_hold_unless_they_are_set_aside():
    kept = by_rows(model_with(P()), keep_constraints=True).plan(W, X)
    step = by_rows(model_with(P()))
    plan = step.plan(W, X)
    assert_same(step(W, X), WANT)
    assert kinds(kept) == ["all_gather"] and not isinstance(kept, sw.UnconstrainedPlan)
    assert not kinds(plan) and plan.constrained.cost == kept.cost
    assert [line.file for line in plan.constraints] == [__file__]
    assert "at 1 line of the model were set aside" in plan.explain() and "With them, " in plan._repr_html_()
    assert "set aside" in repr(plan)


def test_nothing_is_said_of_a_model_without_constraints():
    plan = by_rows(lambda w, x: x @ w).plan(W, X)
    assert plan.constrained is plan and not plan.constraints and "aside" not in plan.explain() + repr(plan)


def test_the_cache_keeps_the_two_apart(tmp_path):
    model = model_with(P())
    plans = [by_rows(model, keep_constraints=keep, cache=tmp_path).plan(W, X) for keep in (True, False, True, False)]
    assert list(map(kinds, plans)) == [["all_gather"], [], ["all_gather"], []]


def test_constraints_that_cannot_fit_are_said_not_to():
    x = jax.ShapeDtypeStruct((4096, 8), "f4")
    plan = by_rows(model_with(P()), memory_limit=100_000, method="propagate", blocks=False).plan(W, x)
    assert "With them nothing fits" in plan.explain(advice=False)
    with pytest.raises(sw.DoesNotFit):
        _ = plan.constrained


SPEC = P("data", "model")
# A model for data=2 and model=2, and the context in which it is called.
OWN_MESHES = {
    "bare": lambda: (model_with(SPEC), contextlib.nullcontext()),
    "set": lambda: (model_with(SPEC), jax.set_mesh(mesh_of(data=2, model=2))),
    "named": lambda: (model_with(NamedSharding(mesh_of(data=2, model=2), SPEC)), contextlib.nullcontext()),
    "explicit": lambda: (
        lambda w, x: 2 * jax.reshard(x @ w, SPEC),
        jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))),
    ),
}


@pytest.mark.parametrize("name", OWN_MESHES)
def test_a_model_for_another_mesh_is_searched_and_run(name):
    model, context = OWN_MESHES[name]()
    with context:
        ranking = sw.search(model, W, X, devices=8, hardware=SPLITTING)
        plans = {str(plan.mesh): plan for plan in ranking}
        flat = plans["x=8"]
        step = by_rows(model, mesh=flat.mesh, in_shardings=flat.in_shardings, out_shardings=flat.out_shardings)
        assert_same(step(W, X), WANT)
    assert flat.constrained is None and "lacks their axes" in flat.explain(advice=False)
    assert plans["data=4, model=2"].constrained.out_shardings.spec == SPEC
    assert "set aside" in repr(ranking) and "on data=4, model=2; without" in repr(ranking)


def test_a_gradient_around_it_sets_them_aside_too():
    step = by_rows(model_with(SPEC))
    assert_same(jax.grad(lambda w: step(w, X).sum())(W), jax.grad(lambda w: 2 * (X @ w).sum())(jnp.asarray(W)))


def test_check_needs_a_mesh_with_their_axes():
    sw.check(by_rows(model_with(P(None, "x"))), W, X)
    with pytest.raises(sw.ShardingError, match="for another mesh than x=8"):
        sw.check(by_rows(model_with(SPEC)), W, X)


def test_those_inside_a_shard_map_are_set_aside_too():
    model = jax.shard_map(model_with(P()), in_specs=(P(), P("x")), out_specs=P("x"), axis_names={"x"})
    rows = P(("x", "y"))
    step = by_rows(model, mesh=mesh_of(x=2, y=4), in_shardings=(P(), rows), out_shardings=rows)
    assert_same(step(W, X), WANT)
    assert not kinds(step.plan(W, X)) and kinds(step.plan(W, X).constrained) == ["all_gather"]


def test_the_models_own_mesh_is_tried_and_shows_the_cost():
    model = model_with(NamedSharding(mesh_of(data=2, model=4), P("data")))
    ranking = sw.search(model, W, X, devices=8, hardware=SPLITTING)
    assert {str(plan.mesh) for plan in ranking} == {"data=8", "x=4, y=2", "data=2, model=4"}
    assert "on data=2, model=4; without" in repr(ranking)


def test_a_search_that_keeps_them_tries_only_meshes_with_their_axes():
    ranking = sw.search(model_with(SPEC), W, X, devices=8, hardware=SPLITTING, keep_constraints=True)
    assert [(str(plan.mesh), plan.out_shardings.spec) for plan in ranking] == [("data=4, model=2", SPEC)]
    assert "aside" not in repr(ranking)
    with pytest.raises(sw.ShardingError, match="constraints name: data, model"):
        sw.search(model_with(SPEC), W, X, devices=7, hardware=SPLITTING, keep_constraints=True)


def test_what_cannot_be_set_aside_is_refused():
    manual = jax.shard_map(jnp.negative, mesh=mesh_of(data=8), in_specs=P("data"), out_specs=P("data"))
    with pytest.raises(sw.ShardingError, match="belongs to one mesh"):
        sw.search(manual, X, devices=8)
    with jax.set_mesh(mesh_of(data=8)), pytest.raises(sw.ShardingError, match="belongs to one mesh, data=8"):
        sw.search(manual, X, devices=8)
    with pytest.raises(ValueError, match="Resource axis: modle"):
        sw.search(lambda x: with_sharding_constraint(x, NamedSharding(mesh_of(model=2), P("modle"))), X, devices=8)
    with pytest.raises(sw.ShardingError, match="keep_constraints is 'no'"):
        sw.jit(jnp.negative, keep_constraints="no")


def test_a_module_for_another_mesh():
    mesh = mesh_of(data=2, model=2)
    step = jax.jit(model_with(NamedSharding(mesh, SPEC)), out_shardings=NamedSharding(mesh, P("data")))
    options = {"mesh": {"x": 8}, "hardware": SPLITTING, "keep_constraints": False}
    text = step.lower(W, X).as_text()
    assert_same(sw.partition(text, out_shardings="x", **options).run(W, X), [WANT])
    with pytest.raises(sw.ShardingError, match="result 0 has a sharding on data=2, model=2"):
        sw.partition(text, **options)


def test_a_constraint_that_splits_a_batch_of_one_costs_nothing():
    mesh = mesh_of(data=4, model=2)

    def layer(x, w):
        hidden = jax.lax.with_sharding_constraint(x @ w, jax.NamedSharding(mesh, P("data", "model")))
        return jnp.abs(hidden)

    plan = checked(layer, numbers(1, 6), numbers(6, 8), mesh=mesh, ins=(P(), P(None, "model")), outs=P(None, "model"))
    assert not plan.collectives
