"""`sw.jit` has the keywords and methods of `jax.jit`, and keeps its promises on caches, threads and memory."""

import copy
import gc
import inspect
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.api.jit import _JitOptions
from shardwright.core.compile import Driver
from tests.support import assert_same, kinds, mesh_of, numbers, split

X = numbers(16, 4)


def placed(x=X):
    return jax.device_put(x, NamedSharding(mesh_of(x=8), P("x")))


def test_it_has_every_keyword_and_method():
    assert set(inspect.signature(jax.jit).parameters) <= set(inspect.signature(sw.jit).parameters)
    assert {name for name in dir(jax.jit(abs)) if not name.startswith("_")} <= set(dir(split(abs)))


@pytest.mark.parametrize("option", [{"device": "any"}, {"backend": "cpu"}, {"compiler_options": ["xla_dump_to"]}])
def test_an_option_is_refused_by_name(option):
    with pytest.raises(sw.ShardingError, match=next(iter(option))):
        split(abs, **option)


def test_compiler_options_reach_xla_by_every_way(tmp_path):
    step = split(jnp.sin, compiler_options={"xla_no_such_option": True}, cache=tmp_path)
    split(jnp.sin, cache=tmp_path)(X)
    step.plan(X).save(tmp_path / "saved")
    ways = step, lambda x: step.lower(x).compile(), sw.load(tmp_path / "saved").run, jax.grad(lambda x: step(x).sum())
    for way in ways:
        with pytest.raises(Exception, match="xla_no_such_option"):
            way(X)


@pytest.mark.parametrize("outer", [jax.jit, split])
def test_compiler_options_inside_another_jit_are_refused(outer):
    step = split(jnp.sin, compiler_options={"xla_embed_ir_in_executable": True})
    assert_same(step(X), np.sin(X))
    with pytest.raises(sw.ShardingError, match="compiler_options xla_embed_ir_in_executable"):
        outer(lambda x: step(x))(X)


@pytest.mark.parametrize("keep", [False, True])
def test_an_unused_argument_is_passed_only_if_it_is_kept(keep):
    step = split(lambda x, y: x * 2, keep_unused=keep)
    compiled = step.lower(X, numbers(8, 100)).compile()
    assert compiled.memory_analysis().argument_size_in_bytes == 32 + 400 * keep
    assert_same([compiled(X, numbers(8, 100)), step(X, numbers(8, 100))], [X * 2] * 2)


def test_ahead_of_time_with_static_and_keyword_arguments():
    class Model:
        @sw.jit(mesh={"x": 8}, static_argnums=(0, 2), out_shardings=P("x"))
        def apply(self, x, power, *, bias):
            return {"y": x**power + bias}

    apply = Model().apply
    with mock.patch.object(Driver, "compile", side_effect=AssertionError):
        shape = apply.eval_shape(X, 2, bias=X)["y"]
    assert (shape.shape, shape.sharding.spec) == (X.shape, P("x"))
    assert_same(apply.trace(X, 2, bias=X).lower().compile()(X, bias=X), {"y": X**2 + X})
    apply.clear_cache()


def test_an_exported_function_has_our_collectives():
    exported = jax.export.export(split(lambda x: x - x.sum(0)))(placed())
    assert "all_reduce" in exported.mlir_module()
    assert_same(exported.call(placed()), X - X.sum(0))
    with pytest.raises(sw.ShardingError, match="one platform, not for cpu, cuda"):
        jax.export.export(split(jnp.sin), platforms=["cpu", "cuda"])(X)


def test_float0_goes_in_and_out():
    gradient = split(jax.grad(lambda x, n: (x * n).sum(), (0, 1), allow_int=True))
    for function in (gradient, gradient, jax.jit(gradient)):
        dx, dn = function(placed(), placed(X.astype("i4")))
        assert_same(dx, X)
        assert (dn.shape, dn.dtype) == (X.shape, jax.dtypes.float0)
    assert_same(split(lambda dn, x: x + 1)(dn, X), X + 1)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit, split], ids=["alone", "in jax.jit", "in sw.jit"])
def test_refs_are_read_and_written(around):
    total, calls = jax.new_ref(placed(0 * X)), jax.new_ref(placed().sum() * 0)

    def accumulate(ref, x):
        ref[...] += x
        calls[...] += 1
        return ref[...] * 2

    inner = split(accumulate)
    step = around(lambda ref, x: inner(ref, x))
    assert_same([step(total, X), step(total, X), total[...], calls[...]], [2 * X, 4 * X, 2 * X, np.float32(2)])


def test_a_ref_that_is_passed_twice_is_refused():
    ref = jax.new_ref(jnp.zeros(8))
    with pytest.raises(sw.ShardingError, match=r"args\[1\] is a ref that is passed twice"):
        split(lambda a, b: a[...] + b[...])(ref, ref)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["alone", "in jax.jit"])
def test_checkify_reports_the_first_failure(around):
    def logarithm(x, i):
        checkify.check(i < 100, "{i} is too large", i=i)
        return jnp.log(x)[i]

    def twice(f):
        return checkify.checkify(lambda x, i: f(x, 0) + f(x, i), checkify.all_checks)

    ours = around(twice(split(logarithm, in_shardings=(P("x"), P()), out_shardings=P())))
    theirs = twice(jax.jit(logarithm))
    for args in ((X + 9, 1), (X - 9, 1), (X + 9, 50), (X + 9, 200)):
        assert ours(*args)[0].get() == theirs(*args)[0].get()


def test_checkify_inside_gives_an_error_as_a_result():
    error, _ = split(checkify.checkify(jnp.log, checkify.nan_checks), out_shardings=None)(X)
    assert "nan" in error.get()


def test_checkify_around_an_uneven_boundary_is_refused():
    with pytest.raises(sw.ShardingError, match="checkify"):
        checkify.checkify(split(jnp.log), checkify.nan_checks)(numbers(5))


@pytest.mark.parametrize("x", [X, placed()], ids=["numpy", "placed"])
def test_a_changed_context_and_a_cleared_cache_trace_again(x):
    scale, hidden = jax.make_user_context(1), [0]
    step = split(lambda x: x * scale.value + hidden[0])
    assert_same([step(x), step(x)], [X, X])
    with scale(3):
        assert_same(step(x), 3 * X)
    for clear in (step.clear_cache, jax.clear_caches):
        hidden[0] += 1
        clear()
        assert_same(step(x), X + hidden[0])


def test_each_mesh_of_one_shape_gets_its_own_program():
    step, x = sw.jit(lambda x: x * 2, out_shardings=P("x")), jnp.asarray(X)
    for devices in (jax.devices()[:4], jax.devices()[4:], jax.devices()[3::-1]):
        with jax.set_mesh(mesh := Mesh(np.array(devices), ("x",))):
            assert step(x).sharding.mesh == step(x).sharding.mesh == mesh


def test_a_closed_over_numpy_array_is_read_once():
    table = np.ones(80_000, "f4")
    step = split(lambda x: x + table)
    step(np.zeros_like(table))
    table[:] = 5
    assert_same(step(np.zeros_like(table)), np.ones_like(table))


@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.grad], ids=["alone", "in jax.jit", "in grad"])
def test_a_dropped_function_frees_what_it_closed_over(around):
    def evaluate():
        weights = jnp.arange(100_000.0)
        around(split(lambda x: (x[0] * weights).sum(), out_shardings=None))(jnp.ones(8)).block_until_ready()
        return weakref.ref(weights)

    weights = evaluate()
    gc.collect()
    gc.collect()  # The first empties JAX's weak caches.
    assert weights() is None


def test_threads_trace_and_plan_once():
    traces, together = [], threading.Barrier(4)

    def slow(x):
        traces.append(gc.isenabled())
        time.sleep(0.2)
        return x

    step = split(slow)
    with ThreadPoolExecutor(4) as pool:
        plans = list(pool.map(lambda _: (together.wait(), step.plan(X))[1], range(4)))
    assert traces == [True] and len(set(map(id, plans))) == 1


def test_a_misfit_is_pickled_as_itself():
    with pytest.raises(sw.DoesNotFit) as caught:
        split(jnp.negative, memory_limit=1, method="propagate").plan(X)
    copied = pickle.loads(pickle.dumps(caught.value))
    assert type(copied) is sw.DoesNotFit
    assert str(copied) == str(caught.value)
    assert copied.peak == caught.value.peak > 1


def test_the_overloads_of_jit_have_its_keywords():
    refused = {"device", "backend"}
    assert _JitOptions.__annotations__.keys() == inspect.signature(sw.jit).parameters.keys() - {"fun"} - refused


def test_a_copy_works():
    step = split(jnp.negative, mesh={"x": 8})
    step(X)
    assert_same(copy.deepcopy(step)(X), -X)


def test_a_nested_function_is_traced_once_and_keeps_its_promise():
    traces = []
    inner = split(lambda x: traces.append(1) or x * 2, out_shardings=P())
    outer = split(lambda x: inner(x) + inner(x))
    assert_same(outer(X), 4 * X)
    assert len(traces) == 1 and kinds(outer.plan(X)) == ["all_gather"]


def test_a_pullback_from_outside_is_planned_with_the_function_that_calls_it():
    _, pullback = jax.vjp(split(jnp.sin), X)
    assert_same(split(lambda g: pullback(g)[0])(X), X * np.cos(X))
