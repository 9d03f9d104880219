"""Host memory, `compute_on`, XLA's metadata and name scopes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import compute_on as offloading
from jax.experimental.scheduling_groups import scheduling_group
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import assert_same, kinds, mesh_of, numbers, split

X = numbers(16, 8)
DEVICE = NamedSharding(mesh_of(x=8), P("x"))
HOST = DEVICE.with_memory_kind("pinned_host")
Space = jax.memory.Space
compute_on = getattr(offloading, "compute_on2", None) or offloading.compute_on


def momentum(m, g):
    return jax.device_put(0.5 * jax.device_put(m, Space.Device) + g, Space.Host)


@pytest.mark.parametrize("said", [True, False], ids=["by shardings", "by types"])
def test_state_stays_on_the_host(said, tmp_path):
    shardings = {"in_shardings": (HOST, DEVICE), "out_shardings": HOST} if said else {}
    step, m = split(momentum, **shardings, donate_argnums=0, cache=tmp_path), jax.device_put(X, HOST)
    plan = step.plan(m, X)
    plan.save(tmp_path / "saved")
    assert plan.in_shardings == (HOST, DEVICE) and plan.out_shardings == HOST and not kinds(plan)
    for run in (step, step, step.lower(m, X).compile(), lambda *args: sw.load(tmp_path / "saved").run(*args)[0]):
        got = run(jax.device_put(X, HOST), X)
        assert got.sharding.memory_kind == "pinned_host"
        assert_same(got, 1.5 * X)


def test_an_argument_that_only_its_sharding_puts_on_the_host_is_fetched():
    step = split(jnp.add, in_shardings=(HOST, DEVICE))
    assert_same(step(X, X), 2 * X)
    assert step(X, X).sharding == DEVICE and '_xla_buffer_placement = "device"' in step.plan(X, X).stablehlo()


def test_under_transformations():
    step = split(lambda x: x * x, out_shardings=HOST)
    assert jax.make_jaxpr(step)(X).out_avals[0].memory_space == Space.Host
    assert_same(jax.jit(step)(X), X * X)
    assert_same(jax.grad(lambda x: jax.device_put(step(x), Space.Device).sum())(X), 2 * X)


def test_a_value_on_the_host_is_resharded_on_the_device():
    step = split(lambda x: x, in_shardings=HOST, out_shardings=HOST.update(spec=P(None, "x")))
    x = jax.device_put(X, HOST)
    assert re.findall(r'placement = "(\w+)"|(all_to_all)', step.plan(x).stablehlo()) == [
        ("device", ""),
        ("", "all_to_all"),
        ("pinned_host", ""),
    ]
    assert_same(step(x), X)


def test_what_lies_on_the_host_is_not_counted(tmp_path):
    table = jax.ShapeDtypeStruct((64, 1024, 128), "f4")

    def plan(memory):
        sharding = NamedSharding(mesh_of(x=8), P(None, "x"), memory_kind=memory)
        take = split(
            lambda t, i: jax.device_put(t[i], Space.Device) * 2,
            in_shardings=(sharding, P()),
            memory_limit=1e6,
            cache=tmp_path,
        )
        return take.plan(table.update(sharding=sharding), 3)

    assert plan("pinned_host").cost.peak_memory < 3e5
    with pytest.raises(sw.ShardingError, match="No plan"):
        plan("device")


@pytest.mark.parametrize("looped", [True, False], ids=["scan", "unrolled"])
def test_offloaded_residuals_leave_the_device(looped):
    def gradient(policy, **options):
        layer = jax.checkpoint(lambda x, _: (jnp.sin(checkpoint_name(jnp.sin(x), "h")), None), policy=policy)
        return split(jax.grad(lambda x: lax.scan(layer, x, length=12, unroll=not looped)[0].sum()), **options)

    offload = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[], names_which_can_be_offloaded=["h"], offload_src="device", offload_dst="pinned_host"
    )
    keep = jax.checkpoint_policies.save_only_these_names("h")
    offloaded, kept = (gradient(policy, mesh={"x": 8}, platform="cuda").plan(X) for policy in (offload, keep))
    assert not kinds(offloaded) and offloaded.cost.peak_memory <= kept.cost.peak_memory - 9 * X.nbytes / 8
    assert_same(gradient(offload)(X), gradient(keep)(X))


def marked_calls(text, mark):
    """The ops of each function that is called with the mark."""
    names = re.findall(rf"callee = @(\w+).*{mark}", text)
    return [re.findall(r'"stablehlo\.(\w+)"', text.split(f'@"{name}"(')[1].split("\n  }")[0]) for name in names]


def test_work_for_the_host_is_one_call_on_tiles_and_its_collectives_stay_outside():
    def on_host(function):
        return split(compute_on(function, compute_type="device_host", out_memory_spaces=Space.Device))

    (ops,) = marked_calls(on_host(lambda x: jnp.sin(x) * 2).plan(X).stablehlo(), '_xla_compute_type = "host"')
    assert {"sine", "multiply"} <= set(ops)
    centred = on_host(lambda x: x - x.sum(0))
    before, after = marked_calls(centred.plan(numbers(8192, 8)).stablehlo(), '_xla_compute_type = "host"')
    assert "reduce" in before and "subtract" in after and "all_reduce" not in before + after
    assert_same(centred(X), X - X.sum(0))


def test_calls_with_marks_nest_and_are_not_merged_with_plain_work():
    def function(x):
        inner = scheduling_group("1")(jnp.sin)
        return jnp.sin(x) + scheduling_group("2")(lambda x: lax.fori_loop(0, 2, lambda _, x: inner(x), jnp.cos(x)))(x)

    text = split(function).plan(X).stablehlo()
    assert marked_calls(text, '= "1"') == [["sine"]] and "cosine" in marked_calls(text, '= "2"')[0]
    assert_same(split(function)(X), function(X))


TAGGED = {
    "slice": lambda x: x[:, 1:5],
    "pad": lambda x: jnp.pad(x, ((1, 7), (0, 0))),
    "concatenate": lambda x: lax.concatenate([x, x], 1),
    "dot": lambda x: x @ np.ones((8, 8), "f4"),
    "gather": lambda x: x[:, ::2],
    "fft": lambda x: lax.fft(x.astype("c8"), "FFT", (8,)),
    "shard_map": jax.shard_map(jnp.cos, mesh=mesh_of(x=8), in_specs=P("x"), out_specs=P("x")),
}


@pytest.mark.parametrize("name", TAGGED)
def test_metadata_and_name_scopes_outlive_every_rewrite(name):
    def function(x):
        y = jnp.sin(x)
        with set_xla_metadata(tag="kept"), jax.named_scope("my_scope"):
            z = TAGGED[name](y)
        return z[:, 1:]

    tagged = [line for line in split(function).plan(X).stablehlo().splitlines() if 'tag = "kept"' in line]
    assert any("my_scope" in line for line in tagged) and not any("stablehlo.sine" in line for line in tagged)
    assert_same(split(function)(X), function(X))


def test_a_name_scope_inside_a_shard_map_reaches_the_compiled_program():
    body = jax.named_scope("my_scope")(jnp.tanh)
    step = split(jax.shard_map(body, mesh=mesh_of(x=8), in_specs=P("x"), out_specs=P("x")))
    assert re.search('op_name="[^"]*my_scope', step.lower(X).compile().as_text())
