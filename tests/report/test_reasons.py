"""Reasons speak of the model's own lines, scopes and parameters, wherever it is installed."""

import runpy
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.report.scopes import user_scope
from shardwright.report.units import format_bytes
from tests.support import SLOW_LINKS

TOKENS = jax.ShapeDtypeStruct((1 << 16, 64), "float32")
WEIGHT = jax.ShapeDtypeStruct((64, 64), "float32")


def plan_of(fn, *args, ins=None, outs=None, mesh="x=8"):
    return sw.jit(fn, mesh=mesh, in_shardings=ins or P("x"), out_shardings=outs or P("x"), hardware=SLOW_LINKS).plan(
        *args
    )


def code_of(collective):
    return Path(collective.source.file).read_text().splitlines()[collective.source.line - 1].strip()


def install(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return runpy.run_path(str(path))


@pytest.mark.parametrize("place", ["site-packages/zoo", "dist-packages/zoo/flax", "site-packages/flaxformer", "haiku"])
def test_a_model_is_blamed_wherever_it_is_and_its_library_never(place, tmp_path):
    library = install(tmp_path / "site-packages/haiku/basic.py", "def linear(w, x):\n    return x @ w\n")
    text = "def model(linear, w, x):\n    h = linear(w[0], x)\n    return linear(w[1], h)\n"
    model = install(tmp_path / place / "net.py", text)["model"]
    for linear in (library["linear"], jax.jit(library["linear"])):
        plan = plan_of(lambda w, x, linear=linear: model(linear, w, x), [WEIGHT] * 2, TOKENS)
        assert list(map(code_of, plan.collectives)) == ["h = linear(w[0], x)", "return linear(w[1], h)"]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(64, use_bias=False, name="up")(x), None


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        layers = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return layers(name="layers")(x, None)[0]


def test_a_flax_model_has_its_line_scope_and_parameter_in_both_passes():
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))

    def step(variables, x):
        gradients = jax.grad(lambda variables: jnp.square(Decoder().apply(variables, x)).sum())(variables)
        updates, _ = optimizer.update(gradients, optimizer.init(variables))
        return optax.apply_updates(variables, updates)

    variables = jax.eval_shape(Decoder().init, jax.random.key(0), TOKENS)
    plan = plan_of(step, variables, TOKENS, ins=(P(None, "x"), P("x")), outs=P(None, "x"))
    *of_layers, of_norm = plan.collectives
    assert {collective.kind for collective in of_layers} == {"all_gather", "reduce_scatter"}
    for collective in of_layers:
        assert "nn.Dense" in code_of(collective)
        assert collective.source.file == __file__
        assert "in `Decoder/layers/up`" in collective.reason
        assert '["params"]["layers"]["up"]["kernel"]' in collective.reason
    assert "optimizer.update" in code_of(of_norm)


def test_equinox_layers_that_share_one_trace_are_told_apart():
    def model(layers, x):
        hidden = jax.vmap(eqx.filter_jit(layers[0]))(x)
        return jax.vmap(eqx.filter_jit(layers[1]))(hidden)

    layer = jax.eval_shape(lambda: eqx.nn.Linear(64, 64, use_bias=False, key=jax.random.key(0)))
    first, second = plan_of(model, [layer, layer], TOKENS).collectives
    assert "layers[0]" in code_of(first) and first.reason.startswith("layers[0].weight ")
    assert "layers[1]" in code_of(second) and second.reason.startswith("layers[1].weight ")


def test_a_parameter_keeps_its_path_through_a_scale_and_a_constraint():
    def model(w, x):
        return x @ lax.with_sharding_constraint(w["values"] * w["scale"][:, None], P("x"))

    (gather,) = plan_of(model, {"values": WEIGHT, "scale": jax.ShapeDtypeStruct((64,), "f4")}, TOKENS).collectives
    assert '(f32[64,64], from w["values"])' in gather.reason


def test_a_quantized_parameter_keeps_its_path():
    def model(w, x):
        scale = jnp.abs(w["up"]).max(1, keepdims=True) / 127
        return x @ lax.with_sharding_constraint(jnp.round(w["up"] / scale).astype("int8"), P("x"))

    (gather,) = plan_of(model, {"up": WEIGHT}, TOKENS).collectives
    assert 'from w["up"])' in gather.reason


def test_constraints_that_pass_through_one_helper_have_their_callers_lines():
    def maybe_shard(x, spec):
        return lax.with_sharding_constraint(x, spec)

    def model(x):
        x = maybe_shard(jnp.sin(x), P(None, "x"))
        return maybe_shard(jnp.cos(x), P("x"))

    first, second = plan_of(model, TOKENS).collectives
    assert "jnp.sin" in code_of(first) and "jnp.cos" in code_of(second)


def test_a_collective_that_the_user_wrote_has_its_own_line():
    def total(tile):
        with jax.named_scope("ring"):
            return lax.psum(tile, "x")

    def model(x):
        return jax.shard_map(total, in_specs=P("x"), out_specs=P())(x)

    (written,) = plan_of(model, TOKENS).collectives
    assert "lax.psum" in code_of(written) and f":{written.source.line} in `ring`" in written.reason


def test_an_activation_is_named_with_the_parameter_that_it_meets():
    def model(w, x):
        return jnp.tanh(x @ w["up"]) @ w["down"]

    weights = {"up": jax.ShapeDtypeStruct((512, 4096), "f4"), "down": jax.ShapeDtypeStruct((4096, 512), "f4")}
    ins = {"up": P(None, "x"), "down": P("x")}, P("x")
    gather, scatter = plan_of(model, weights, jax.ShapeDtypeStruct((8, 512), "f4"), ins=ins).collectives
    assert '(with w["up"])' in gather.reason
    assert 'made with w["down"]' in scatter.reason


def test_layers_with_scopes_of_their_own_share_a_row():
    def model(w, x):
        for i, layer in enumerate(w[0]):
            with jax.named_scope(f"block{i}"), jax.named_scope("mlp2"):
                x = jnp.tanh(x @ layer)
        return x

    plan = plan_of(model, [[WEIGHT] * 3], TOKENS)
    assert "in `block2/mlp2`" in plan.collectives[2].reason
    text = " ".join(plan.explain(advice=False).split())
    assert text.count("all_gather") == 1 and "w[0][*] " in text and "in `block*/mlp2`" in text


@pytest.mark.parametrize(
    ("stack", "scope"),
    [
        ("jit(f)/dot_general", ""),
        ("jit(f)/transpose(jvp())/mul", ""),
        ("jit(f)/vmap(jvp(net/~/linear_0))/bh,hd->bd/dot_general", "net/~/linear_0"),
        ("jit(f)/body/cond/branch_1_fun/act (fast)/jit(relu)/max", "body/act (fast)"),
        ("jit(f)/transpose(jvp(Net))/mlp/jvp(Net)/mlp/checkpoint/rematted_computation/up/add", "Net/mlp/up"),
        ("jit(f)/mlp/mlp/checkpoint/add", "mlp/mlp"),
    ],
)
def test_a_scope_has_only_the_names_that_the_model_gave(stack, scope):
    assert user_scope(stack) == scope


def test_each_exchange_is_explained_by_its_own_axis():
    def blur(u):
        return lax.fori_loop(0, 4, lambda _, u: jnp.roll(u, 1, 0) + jnp.roll(u, 1, 1), u)

    both = P("x", "y")
    plan = plan_of(blur, jax.ShapeDtypeStruct((512, 512), "f4"), ins=both, outs=both, mesh="x=4, y=2")
    words = {("x",): "its rows split over x,", ("y",): "its columns split over y,"}
    assert {collective.axes for collective in plan.collectives} == set(words)
    for collective in plan.collectives:
        assert words[collective.axes] in collective.reason and "at first u" in collective.reason


def test_a_figure_for_one_trip_says_so():
    def once(w, x):
        return x @ w

    def looped(stack, x):
        return lax.scan(lambda x, w: (once(w, x), None), x, stack)[0]

    (single,) = plan_of(once, WEIGHT, TOKENS).collectives
    plan = plan_of(looped, jax.ShapeDtypeStruct((5, 64, 64), "f4"), TOKENS, ins=(P(None, "x"), P("x")))
    (repeated,) = plan.collectives
    assert (repeated.trips, repeated.bytes) == (5, 5 * single.bytes)
    assert repeated.reason.partition("instead")[2] == single.reason.partition("instead")[2] + " each time"
    assert f"This one moves {format_bytes(single.bytes)} each time" in " ".join(plan.explain(advice=False).split())
