"""Meshes of explicit axes, on which shardings are part of JAX's types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SPLITTING, assert_same, kinds, numbers

MESH = jax.make_mesh((2, 4), ("x", "y"))
A, W = numbers(8, 8), numbers(8, 8, seed=1)


@pytest.fixture(autouse=True)
def explicit_axes():
    with jax.set_mesh(MESH):
        yield


def jit(function, **options):
    return sw.jit(function, hardware=SPLITTING, **options)


def assert_as_jax(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        assert_same(jax.reshard(ours, P()), jax.reshard(theirs, P()))


FUNCTIONS = {
    "elementwise": lambda a, w: (a * 2, w + 1, jnp.arange(8), a.sum(0)),
    "out_sharding": lambda a, w: jnp.dot(a, w, out_sharding=P(None, "y")),
    "reshard": lambda a, w: jax.reshard(a, P("y", "x")) * 2,
    "unreduced": lambda a, w: jnp.einsum("bi,bj->ij", a, a, out_sharding=P("y", unreduced={"x"})),
    "twice unreduced": lambda a, w: jnp.einsum(
        "bi,bj->ij", *[jax.reshard(a, P(("y", "x")))] * 2, out_sharding=P(unreduced={"x", "y"})
    ),
    "reduced": lambda a, w: jax.reshard(w, P("y", reduced={"x"})) * 2,
    "keys": lambda a, w: jax.random.key_data(jax.reshard(jax.random.split(jax.random.key(0), 8), P("y"))),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jit], ids=["alone", "in jax.jit", "in sw.jit"])
def test_a_result_has_the_type_that_jax_gives_it(name, around):
    args, runs = (jax.device_put(A, P("x")), W), []
    step = jit(lambda *args: runs.append(1) or FUNCTIONS[name](*args))
    assert_as_jax(around(lambda *args: step(*args))(*args), jax.jit(FUNCTIONS[name])(*args))
    assert len(runs) == 1


def test_unreduced_and_reduced_arrays_pass_through_without_a_reduction():
    gram, reduced = (FUNCTIONS[name](jax.device_put(A, P("x")), jnp.asarray(W)) for name in ("unreduced", "reduced"))
    step = jit(lambda gram, reduced: (gram + gram, reduced * 2))
    assert_as_jax(step(gram, reduced), (gram + gram, reduced * 2))
    assert_as_jax(step.lower(gram, reduced).compile()(gram, reduced), (gram + gram, reduced * 2))
    assert not {"all_reduce", "reduce_scatter"} & set(kinds(step.plan(gram, reduced)))
    assert_same(jit(lambda gram: gram + 1, in_shardings=P())(gram), A.T @ A + 1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda a, w: f(a, w).sum(), (0, 1)),
        lambda f: jax.jit(jax.grad(lambda a, w: f(a, w).sum(), (0, 1))),
        lambda f: lambda a, w: jax.jvp(f, (a, w), (a, w)),
        lambda f: lambda a, w: jax.vmap(f, (None, 0))(a, jnp.stack([w, w])),
    ],
    ids=["grad", "jit of grad", "jvp", "vmap"],
)
@pytest.mark.parametrize("weights", [jnp.asarray, lambda w: jax.device_put(w, P("y"))], ids=["whole", "split"])
def test_transformations_keep_the_types(transform, weights):
    def layer(a, w):
        return jnp.tanh(jnp.dot(a, w, out_sharding=P("x", "y")) / 16)

    args = jax.device_put(A, P("x")), weights(W)
    assert_as_jax(transform(jit(layer))(*args), transform(jax.jit(layer))(*args))


def test_code_for_one_device_needs_no_types():
    a = jax.device_put(A, P("x"))
    inner = jit(lambda a: jnp.sort(a.T @ a, 0)[1:])
    assert_same([inner(a), jit(lambda a: inner(a) + 1)(a) - 1], [np.sort(A.T @ A, 0)[1:]] * 2)
    sw.check(inner, a)
    assert_same(jax.grad(lambda a: jit(lambda a: a.T @ a)(a).sum())(a), 2 * A.sum(1, keepdims=True) + 0 * A)


def test_auto_leaves_a_result_to_the_planner():
    assert any(jit(jnp.tanh, in_shardings=sw.AUTO)(A).sharding.spec)
    assert any(jit(jnp.tanh, out_shardings=sw.AUTO)(A).sharding.spec)


@pytest.mark.parametrize("mistake", [lambda a: {}["mesh"], lambda a: a + jnp.ones(3)], ids=["own", "shapes"])
def test_an_exception_comes_out_of_the_first_run(mistake):
    runs = []
    with pytest.raises((KeyError, TypeError, ValueError), match=r"mesh|ncompatible shapes"):
        jit(lambda a: runs.append(1) or mistake(a))(jax.device_put(A, P("x")))
    assert len(runs) == 1


@pytest.mark.parametrize("mesh", [{"x": 2, "y": 4}, {"z": 8}, {"z": 4}, jax.make_mesh((8,), ("z",))], ids=str)
def test_a_mesh_of_its_own_under_another(mesh):
    step = jit(lambda a: a * 2, mesh=mesh)
    for a in (A, jax.device_put(A, P("x")), jnp.asarray(A)):
        assert_same([step(a), step(a)], [A * 2] * 2)


def test_a_type_binds_only_the_explicit_axes():
    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"), (AxisType.Explicit, AxisType.Auto))):
        a = jax.device_put(A, P("x"))
        got = jit(jnp.tanh, in_shardings=P("x", "y"))(a)
        assert jax.typeof(got) == jax.typeof(jnp.tanh(a)) and got.sharding.spec == P("x", "y")
        assert_same(got, np.tanh(A))
