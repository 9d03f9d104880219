import gc
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SPLITTING, assert_same, checked, kinds, mesh_of, normal, numbers

MESH = mesh_of(x=4, y=2)
x, w = numbers(8, 16), numbers(16, 4)


def jit(fn, **options):
    return sw.jit(fn, **{"mesh": MESH, "hardware": SPLITTING, **options})


def put(array, *spec):
    return jax.device_put(array, NamedSharding(MESH, P(*spec)))


def test_split_contraction_needs_one_all_reduce():
    plan = checked(jnp.matmul, numbers(2, 8), numbers(8, 3), mesh={"x": 4}, ins=(P(None, "x"), P("x")), outs=P())
    (collective,) = plan.collectives
    assert (collective.kind, collective.axes, collective.bytes) == ("all_reduce", ("x",), 36)
    assert plan.cost.flops == 24


class State(NamedTuple):
    w: object
    rest: object


def test_trees_keywords_and_static_arguments():
    def fn(mode, state, *, scale, power=1):
        y = state.rest["x"] @ state.w * scale
        return {"y": y**power if mode == "power" else -y, "nothing": None}

    step = jit(
        fn, in_shardings=[State(P("x"), P("y"))], out_shardings=P("y"), static_argnums=0, static_argnames="power"
    )
    state = State(w, {"x": x, "none": None})
    assert_same(step("power", state, scale=2.0, power=2), fn("power", state, scale=2.0, power=2))
    assert_same(step("other", state, scale=3.0), fn("other", state, scale=3.0))
    plan = step.plan("other", state, scale=3.0)
    assert plan.in_shardings == (State(NamedSharding(MESH, P("x")), {"x": NamedSharding(MESH, P("y")), "none": None}),)
    assert plan.out_shardings == {"y": NamedSharding(MESH, P("y")), "nothing": None}


def test_arguments_unused_used_twice_or_returned_as_they_came():
    fn = lambda a, unused, b: (a @ a.T, b, b, 3)  # noqa: E731
    checked(fn, x, w, w, mesh=MESH, ins=(P("x", "y"), P("x"), P("y")), outs=(P("x"), P("y"), P(None, "x"), P()))


def test_functions_without_arguments_or_results():
    assert kinds(checked(lambda: jnp.arange(32.0).reshape(8, 4) * 2, mesh=MESH, ins=None, outs=P("x", "y"))) == []
    assert jit(lambda a: None)(x) is None


@pytest.mark.parametrize("rows", [16, 4096])
def test_closed_over_arrays(rows):
    table = jnp.asarray(numbers(rows, 16))
    plan = checked(lambda a: a @ table.T + table[:, 0], x, mesh=MESH, ins=P("x"), outs=P("x", "y"), hardware=SPLITTING)
    assert len(plan.in_shardings) == 1
    assert len(plan.stablehlo()) < 20_000
    assert_same(plan.run(x), [x @ table.T + table[:, 0]])


def test_inside_jax_jit_also_with_a_closed_over_tracer():
    @jax.jit
    def outer(a, b):
        return jit(lambda a: a @ (b + 1), in_shardings=P("x"), out_shardings=P("y"))(a * 2) - 1

    assert_same(outer(x, w), (x * 2) @ (w + 1) - 1)
    assert_same(outer(x, -w), (x * 2) @ (1 - w) - 1)


def test_donation_reuses_buffers_and_keeps_the_sharding():
    step = jit(lambda w, x: (w - x.T @ (x @ w), x.sum()), donate_argnums=0)
    weights = put(w, "x")
    new, _ = step(weights, x)
    assert weights.is_deleted()
    assert new.sharding == weights.sharding
    assert_same(new, w - x.T @ (x @ w))


def test_a_committed_argument_keeps_its_sharding():
    step = jit(jnp.matmul)
    for spec in (P("x", "y"), P(None, "x")):
        assert step.plan(put(x, *spec), w).in_shardings[0].spec == spec
        assert_same(step(put(x, *spec), w), x @ w)


def test_an_argument_under_another_sharding_is_moved():
    step = jit(jnp.negative, in_shardings=P("x"))
    for array in (put(x, "y"), jax.device_put(x, jax.devices()[3]), put(x, "y")):
        assert_same(step(array), -x)


def test_later_calls_plan_and_compile_nothing():
    step, compiled = jit(lambda a, b: a @ b, in_shardings=(P("x"), P())), []
    step.plan(x, w)
    with mock.patch.object(sys.modules["shardwright.api.call"], "make_plan", side_effect=AssertionError):
        calls = [(x, w), (put(x, "x"), put(w))]
        for args in calls:
            step(*args)

        def listen(event, *_, **__):
            compiled.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        for args in calls * 2:
            assert_same(step(*args), x @ w)
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled == []
    assert gc.isenabled()


@pytest.mark.parametrize("sharding", [P(None, "x"), NamedSharding(MESH, P(None, "x"))])
def test_constraints_are_kept(sharding):
    step = jit(
        lambda a: lax.with_sharding_constraint(a * 2, sharding) + 1,
        in_shardings=P("x"),
        out_shardings=P("x"),
        hardware="cpu",
    )
    assert_same(step(x), x * 2 + 1)
    assert kinds(step.plan(x)) == ["all_to_all", "all_to_all"]


def test_an_unconstrained_dimension_is_the_planners():
    fn = lambda a: lax.with_sharding_constraint(a, NamedSharding(MESH, P("x", P.UNCONSTRAINED))) * 2  # noqa: E731
    assert kinds(checked(fn, x, mesh=MESH, ins=P("x", "y"), outs=P("x", "y"))) == []


def test_a_constraint_on_another_grid_of_the_same_devices():
    flat = NamedSharding(mesh_of(all=8), P("all"))
    fn = lambda a: lax.with_sharding_constraint(a, flat) * 2  # noqa: E731
    assert kinds(checked(fn, x, mesh=MESH, ins=flat, outs=P(("x", "y")))) == []


def test_partial_sums_travel_in_the_type_of_the_product():
    def reduced(fn):
        a, b = jnp.bfloat16(numbers(2, 64)), jnp.bfloat16(numbers(64, 2))
        text = checked(fn, a, b, mesh={"x": 4}, ins=(P(None, "x"), P("x")), outs=P()).stablehlo()
        return text.split('"stablehlo.all_reduce"')[1].split("-> (tensor<2x2x")[1].split(">")[0]

    assert reduced(lambda a, b: a @ b) == "bf16"
    assert reduced(lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.float32).astype(jnp.bfloat16)) == "f32"


def test_any_order_of_devices():
    mesh = Mesh(np.array(jax.devices())[[5, 0, 7, 2, 1, 6]].reshape(3, 2), ("x", "y"))
    checked(
        lambda a: jnp.cumsum(a.T @ a, 0),
        numbers(6, 12),
        mesh=mesh,
        ins=P("x", "y"),
        outs=P("y", "x"),
        hardware=SPLITTING,
    )


def test_meshes_from_make_mesh_and_axes_of_one_device():
    mesh = jax.make_mesh((1, 8), ("data", "model"))
    step = sw.jit(jnp.matmul, mesh=mesh, in_shardings=(P("data", "model"), P("model")), out_shardings=P("model"))
    assert_same(step(x, w), x @ w)
    assert_same(jax.jit(step)(jax.device_put(x, NamedSharding(mesh, P())), w), x @ w)
    assert_same(sw.jit(jnp.negative, mesh=mesh)(step(x, w)), -x @ w)


def test_sub_axes_and_partial_sums_on_the_boundary():
    terms = jit(
        jnp.matmul, in_shardings=("x:(1)2, y", "y, x:(2)2"), out_shardings="x:(1)2, x:(2)2; sum y", hardware="cpu"
    )
    assert kinds(terms.plan(x, w)) == []
    assert str(terms.plan(x, w).out_shardings) == "x:(1)2, x:(2)2; sum y"
    assert_same(terms(x, w), x @ w)
    assert_same(jit(jnp.tanh, out_shardings=P())(terms(x, w)), np.tanh(x @ w))


def test_random_keys_go_in_and_out():
    def fn(key):
        key, own = jax.random.split(key)
        return key, jax.random.normal(own, (8, 6))

    (key, drawn), (want_key, want) = jit(fn, out_shardings=(P(), P("x")))(jax.random.key(1)), fn(jax.random.key(1))
    assert key == want_key
    assert_same(drawn, want)


def test_planning_needs_no_devices():
    step = sw.jit(
        jnp.matmul, mesh={"data": 64, "model": 8}, in_shardings=(P("data"), P(None, "model")), hardware="tpu-v5p"
    )
    plan = step.plan(*[jax.ShapeDtypeStruct((8192, 8192), "bfloat16")] * 2)
    assert (plan.platform, plan.cost.flops, plan.cost.bytes) == ("tpu", 2 * 8192**3 / 512, 0)
    assert isinstance(plan.out_shardings.mesh, AbstractMesh)


def test_an_op_without_a_rule_is_listed_and_right():
    lax.linalg.lu(np.eye(2))  # loads LAPACK
    results = [jax.ShapeDtypeStruct(*type) for type in [((8, 16), "f4"), ((8,), "i4"), ((), "i4")]]

    def fn(a):
        return jax.ffi.ffi_call("lapack_sgetrf_ffi", results, input_output_aliases={0: 0})(a)[0]

    with pytest.warns(sw.FallbackWarning, match=r"test_jit.py:\d+: the custom call"):
        step = jit(fn, in_shardings=P("x", "y"), out_shardings=P("x"))
        assert_same(step(normal(8, 16)), fn(normal(8, 16)))
    assert [f.source.line for f in step.plan(x).fallbacks] == [fn.__code__.co_firstlineno + 1]
    with pytest.raises(sw.ShardingError, match="has no sharding rule"):
        jit(fn, strict=True).plan(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"in_shardings": ({"w": P("x", "yy")}, P())},
            r'in_shardings\[0\]\["w"\] is P\("x", "yy"\), but the mesh has no axis "yy".*Did you mean "y"',
        ),
        ({"in_shardings": P("x", "x")}, 'axis "x" is used twice'),
        ({"out_shardings": P("x", None, None)}, "out_shardings is .* 3 dimensions and the array has 2"),
        (
            {"in_shardings": ({"v": P()}, P())},
            r'in_shardings\[0\] is a dict with the keys "v", but the arguments have a dict with the keys "w"',
        ),
        ({"in_shardings": (P(),)}, "a tuple of 1, but the arguments have a tuple of 2"),
        ({"out_shardings": (P(), P())}, "the result has an array"),
        ({"in_shardings": 3}, "no sharding"),
        ({"in_shardings": NamedSharding(mesh_of(x=2), P("x"))}, r"its mesh is \(x=2\)"),
        ({"mesh": {"x": 16}}, "needs 16 devices, and JAX has 8"),
        ({"hardware": "h1000"}, 'Did you mean "h100"'),
        ({"hardware": sw.Hardware(flops_per_s=1, bytes_per_s={"x": 1}, latency_s=0)}, 'no figure for mesh axis "y"'),
        ({"hardware": "h100", "mesh": {"x": 2}}, "made for cuda"),
        ({"method": "serach"}, 'Did you mean "search"'),
        ({"donate_argnums": 2}, "donate_argnums has 2"),
        ({"static_argnums": 0}, "has no hash"),
    ],
)
def test_bad_input_is_refused_with_its_place(options, message):
    with pytest.raises(sw.ShardingError, match=message):
        jit(lambda params, a: a @ params["w"], **options)({"w": w}, x)


def test_arguments_that_are_no_arrays_are_named():
    with pytest.raises(sw.ShardingError, match=r'args\[0\]\["mode"\] is a str'):
        jit(lambda options: 1)({"mode": "fast"})


def test_symbolic_shapes_are_refused():
    with pytest.raises(sw.ShardingError, match="dynamic shape"):
        jit(jnp.negative).plan(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), "float32"))


def test_hardware_figures_are_checked():
    with pytest.raises(sw.ShardingError, match="flops_per_s is 0"):
        sw.Hardware(flops_per_s=0, bytes_per_s=1, latency_s=0)


def test_importing_starts_no_back_end_and_changes_no_setting():
    script = """
import os, jax
from jax._src import xla_bridge
before = dict(jax.config.values), dict(os.environ)
import shardwright
shardwright.jit(abs, mesh={"x": 2})
assert not xla_bridge.backends_are_initialized()
assert before == ({name: jax.config.values[name] for name in before[0]}, dict(os.environ))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
