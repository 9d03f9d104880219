import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SPLITTING, assert_same, kinds, mesh_of, normal

W, X = normal(8, 8) / 3, normal(16, 8)


def layer(w, x):
    return jnp.tanh(x @ w)


def split(fn, **options):
    options = {"mesh": mesh_of(x=4), "in_shardings": P("x"), "hardware": SPLITTING} | options
    return sw.jit(fn, **options)


def total(f):
    return lambda w, x: (f(w, x) ** 2).sum()


TRANSFORMS = {
    "grad": lambda f: jax.grad(total(f), (0, 1)),
    "jit of grad": lambda f: jax.jit(jax.value_and_grad(total(f))),
    "second derivative": lambda f: jax.grad(lambda w, x: (jax.grad(total(f))(w, x) ** 2).sum()),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w * 2, x + 1)),
    "vmap": lambda f: lambda w, x: jax.vmap(f, (None, 1))(w, jnp.stack([x, x * 2, x * 3], 1)),
    "vmap of grad": lambda f: lambda w, x: jax.vmap(jax.grad(total(f)), (None, 0))(w, jnp.stack([x, -2 * x])),
    "grad of vmap": lambda f: lambda w, x: jax.grad(total(jax.vmap(f, (None, 0))))(w, jnp.stack([x, -2 * x])),
    "grad of scan": lambda f: jax.grad(total(lambda w, x: lax.scan(lambda x, _: (f(w, x), None), x, length=3)[0])),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformation_gives_what_it_gives_for_the_function(name):
    assert_same(TRANSFORMS[name](split(layer))(W, X), TRANSFORMS[name](layer)(W, X))


def test_under_grad_the_forward_pass_runs_once_and_we_partition_both_passes():
    text = jax.jit(jax.grad(total(split(layer)))).lower(W, X).as_text()
    assert (text.count("stablehlo.tanh"), text.count("sdy.manual_computation")) == (1, 2)


def test_grad_passes_integers_closures_and_custom_rules():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))

    def loss(wrap, w):
        value, best = wrap(lambda rows: (clipped(layer(w, X))[rows].sum() * 3, rows.max()))(np.arange(8))
        return value * best

    assert_same(jax.grad(lambda w: loss(split, w))(W), jax.grad(lambda w: loss(jax.jit, w))(W))


def test_shapes_need_no_plan_and_weak_types_stay_weak():
    assert jax.eval_shape(split(layer, memory_limit=1), W, X).shape == (16, 8)
    doubled = split(lambda x: x * 2, in_shardings=None)
    assert doubled(2.0).weak_type and jax.jit(doubled)(2.0).weak_type and not doubled(np.float32(2)).weak_type


def test_one_call_inside_another_is_planned_with_it_and_keeps_its_promises():
    outer = split(lambda w, x: split(layer, in_shardings=(P("x"), P()))(w, x) + 1)
    assert_same(outer(W, X), layer(W, X) + 1)
    assert any(c.reason.startswith("x ") and "constraint" in c.reason for c in outer.plan(W, X).collectives)


def test_as_a_decorator_and_on_a_method_under_set_mesh():
    class Model:
        @sw.jit(static_argnums=0, in_shardings=P("x"), hardware=SPLITTING)
        def apply(self, w, x):
            return layer(w, x)

    with pytest.raises(sw.ShardingError, match="has no mesh"):
        sw.jit(layer)(W, X)
    with jax.set_mesh(mesh_of(x=4)):
        assert_same([Model().apply(W, X), sw.jit(layer)(W, X), jax.jit(Model().apply)(W, X)], [np.tanh(X @ W)] * 3)
        assert Model().apply.plan(W, X).mesh.size == 4


@pytest.mark.parametrize("typed", [False, True])
def test_explicit_axes(typed):
    def fn(w, x):
        return jnp.tanh(jnp.dot(x, w, out_sharding=P("x") if typed else None))

    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices()[:4])
    want = layer(W, X), jax.grad(total(layer))(W, X)
    with jax.set_mesh(mesh):
        w, x = jax.device_put((W, X), NamedSharding(mesh, P("x")))
        step = sw.jit(fn, hardware=SPLITTING, out_shardings=P("x"))
        assert_same([step(w, x), jax.jit(jax.grad(total(step)))(w, x)], want)
        assert step.plan(w, x).cost.flops == 2 * 16 * 8 * 8 / 4


def test_lower_and_compile():
    step = split(
        lambda w, x, scale, *, shift: layer(w, x) * scale + shift,
        static_argnums=2,
        donate_argnums=1,
        out_shardings=P("x"),
    )
    compiled = step.lower(W, X, 3, shift=X).compile()
    assert_same(compiled(W, X, shift=X), layer(W, X) * 3 + X)
    assert compiled.memory_analysis().alias_size_in_bytes == X.nbytes / 4


@pytest.mark.parametrize("hardware", ["h100", "tpu-v5e"])
def test_lowering_needs_no_device(hardware):
    shapes = [jax.ShapeDtypeStruct((8192, 8192), "bfloat16")] * 2
    step = sw.jit(jax.grad(total(layer)), mesh={"x": 16, "y": 4}, in_shardings=P("x", "y"), hardware=hardware)
    assert "mhlo.num_partitions = 64" in step.lower(*shapes).as_text()
    assert kinds(step.plan(*shapes))


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_callbacks_fire_once_in_order_with_whole_values(outer, capsys, tmp_path):
    seen = []

    def fn(w, x):
        def trip(i, x):
            lax.cond(i == 1, lambda: jax.debug.callback(lambda: seen.append("branch")), lambda: None)
            jax.debug.callback(lambda i: seen.append(int(i)), i)
            return x + 1

        y = layer(w, x)
        jax.debug.callback(lambda y: seen.append(np.asarray(y)), y)
        jax.debug.print("first row {}", x[0, :2].astype(int), ordered=True)
        y = lax.fori_loop(0, 3, trip, y)
        last = io_callback(lambda: np.float32(len(seen)), jax.ShapeDtypeStruct((), "float32"))
        return jax.pure_callback(np.flipud, jax.ShapeDtypeStruct(y.shape, y.dtype), y) + last

    step = split(fn, out_shardings=P("x"), strict=True)
    got = outer(lambda w, x: (jax.debug.callback(lambda: None), step(w, x))[1])(W, X)
    assert_same(got, layer(W, X)[::-1] + 3 + 5)
    jax.effects_barrier()
    assert_same(seen[0], layer(W, X))
    assert seen[1:] == [0, "branch", 1, 2]
    assert capsys.readouterr().out == f"first row {X[0, :2].astype(int)}\n"
    with pytest.raises(sw.ShardingError, match="host callback"):
        step.plan(W, X).save(tmp_path / "plan")
    assert not list(tmp_path.iterdir())


def test_an_uneven_boundary_under_grad_is_refused():
    with pytest.raises(sw.ShardingError, match="cannot be differentiated"):
        jax.grad(lambda x: split(jnp.sum)(x))(normal(5))
