"""The padding and the terms of an `UnevenArray` never show."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import assert_same, mesh_of, numbers, split

X = numbers(5, 4)
MESHES = {"auto": mesh_of(x=4, y=2), "explicit": jax.make_mesh((4, 2), ("x", "y"))}


def uneven(mesh="auto", reduction=None):
    """Its padding holds 7."""
    sharding = sw.Sharding.parse("x, y", MESHES[mesh])
    if reduction:
        sharding = sw.Sharding.of(sharding.mesh, (sharding.dims[0], ()), sharding.dims[1], reduction)
    return split(lambda x: x + 7, mesh=MESHES[mesh], out_shardings=sharding)(X - 7)


@pytest.mark.parametrize("reduction", [None, "sum", "max"])
@pytest.mark.parametrize("mesh", MESHES)
def test_its_leaf_is_its_value(mesh, reduction):
    tree = {"w": uneven(mesh, reduction)}
    assert_same(jax.tree.leaves(tree), [X])
    assert_same(jax.tree.map(lambda x: x * x + 1, tree), [X * X + 1])
    assert_same(jax.tree.map(jnp.mean, tree), [X.mean()])
    assert_same(jax.device_get(jax.block_until_ready(tree)), [X])
    assert_same(jax.jit(lambda tree: sum(map(jnp.sum, jax.tree.leaves(tree))))(tree), X.sum())
    assert_same(split(lambda tree: tree["w"].mean(), mesh=MESHES[mesh], out_shardings=P())(tree), X.mean())


def test_what_a_tree_map_made_is_taken_by_the_next_call():
    doubled = jax.tree.map(lambda x: 2 * x, uneven())
    assert doubled.data.shape == (8, 4)
    assert_same(split(jnp.negative, mesh=MESHES["auto"], in_shardings=None)(doubled), -2 * X)


def test_a_call_does_not_gather_it(monkeypatch):
    array, step = uneven(), split(jnp.negative, mesh=MESHES["auto"], in_shardings=None)
    monkeypatch.setattr("shardwright.jax_runtime.uneven._value_on_devices", None)
    assert_same(step(step(array)), X)
    compiled = step.lower(X).compile()
    assert isinstance(compiled(X), sw.UnevenArray) and "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("reduction", [None, "sum"])
def test_repeated_calls_of_a_compiled_program_give_its_value(reduction):
    step = split(
        jnp.negative, mesh=MESHES["auto"], in_shardings=None, out_shardings=uneven(reduction=reduction).sharding
    )
    for function in (step.lower(X).compile(), jax.jit(step)):
        assert_same([function(X), function(X), function(X)], [-X] * 3)
    total = jax.jit(lambda x: jax.tree.leaves(x)[0].mean())
    assert_same([total(step(X)), total(step(X))], [-X.mean()] * 2)


def test_comparisons_and_truth_are_those_of_its_value():
    array = uneven()
    assert np.all(array == X) and not np.any(array != uneven()) and array in {array}
    assert_same(jnp.asarray(array), X)
    assert [bool(split(lambda x: x < 1)(np.float32([value]))) for value in (0, 1)] == [True, False]
    with pytest.raises(ValueError, match="ambiguous"):
        bool(array)


def test_it_is_a_carry_of_a_scan():
    step = split(lambda x: x + 1, mesh=MESHES["auto"], in_shardings="x, y", out_shardings="x, y")
    assert_same(jax.lax.scan(lambda x, _: (step(x), None), uneven(), length=3)[0], X + 3)


def test_inside_another_call_it_is_an_array():
    inner, closed_over = split(lambda x: {"w": x + 1}), uneven()
    outer = split(lambda x: (inner(x)["w"].mean(), inner(closed_over)["w"].sum()), out_shardings=P())
    assert_same(outer(X), ((X + 1).mean(), (X + 1).sum()))


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_keys_may_be_uneven(kind):
    key = jax.random.key(0, impl=kind)
    keys, want = split(lambda key: jax.random.split(key, 5), in_shardings=None)(key), jax.random.split(key, 5)
    assert (keys.shape, keys.dtype) == (want.shape, want.dtype)
    for given in (keys, want, jax.tree.map(lambda x: x, keys)):
        assert_same(split(jax.random.key_data, out_shardings=P())(given), jax.random.key_data(want))


def test_a_checkpoint_restores(tmp_path):
    checkpointer = pytest.importorskip("orbax.checkpoint").StandardCheckpointer()
    state = {"w": uneven()}
    checkpointer.save(tmp_path / "value", state)
    checkpointer.save(tmp_path / "tiles", {"w": {"data": state["w"].data}})
    checkpointer.wait_until_finished()
    assert_same(checkpointer.restore(tmp_path / "value", state), [X])
    assert_same(checkpointer.restore(tmp_path / "tiles", state, strict=False), [X])
    assert_same(jax.tree.structure(state).unflatten([np.asarray(state["w"].data)]), [X])
    assert_same(pickle.loads(pickle.dumps(jax.device_get(state))), [X])
