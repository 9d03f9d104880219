import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.models import Llama
from shardwright.report.compiled import reserved_bytes
from tests.support import SLOW_LINKS, SPLITTING, assert_same, kinds, mesh_of, normal

MACHINE = sw.Hardware(flops_per_s=1e10, bytes_per_s=1e9, latency_s=0)
WEIGHTS, BATCH = [normal(128, 128, seed=i) / 12 for i in range(12)], normal(2048, 128)


def descend(weights, x):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return jnp.mean(x**2)

    return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, x))


def limited(limit, fn=descend, **options):
    options = {"mesh": mesh_of(x=8), "in_shardings": P("x"), "hardware": MACHINE} | options
    return sw.jit(fn, donate_argnums=0, memory_limit=limit, recompute=False, blocks=False, **options)


def test_under_pressure_weights_are_gathered_again_and_xla_leaves_it_so():
    roomy = limited(None).plan(WEIGHTS, BATCH)
    step = limited(roomy.cost.peak_memory - 8 * WEIGHTS[0].nbytes)
    plan = step.plan(WEIGHTS, BATCH)
    assert kinds(roomy).count("all_gather") == 12 < kinds(plan).count("all_gather")
    assert plan.cost.seconds > roomy.cost.seconds and 0 <= plan.cost.gap < 0.1
    compiled = jax.jit(step, in_shardings=plan.in_shardings, donate_argnums=0).lower(WEIGHTS, BATCH).compile()
    assert compiled.as_text().count(" all-gather(") == kinds(plan).count("all_gather")
    assert reserved_bytes(compiled) == pytest.approx(plan.cost.peak_memory, rel=0.15)
    assert_same(step(WEIGHTS, BATCH), descend(WEIGHTS, BATCH))


def test_weights_from_around_a_loop_are_gathered_again_within_a_trip():
    def twice(weights, x):
        def trip(x, _):
            for w in [*weights, *weights[::-1]]:
                x = jnp.tanh(x @ w)
            return x, None

        return weights, jax.lax.scan(trip, x, length=3)[0]

    roomy = limited(None, twice).plan(WEIGHTS, BATCH)
    limit = roomy.cost.peak_memory - 6 * WEIGHTS[0].nbytes
    step = limited(limit, twice)
    plan = step.plan(WEIGHTS, BATCH)
    assert plan.cost.peak_memory <= limit
    assert set(kinds(plan)) == {"all_gather"} and 12 < len(kinds(plan)) < 24
    assert_same(step(WEIGHTS, BATCH), twice(WEIGHTS, BATCH), 1e-4)


def test_other_platforms_get_barriers():
    limit = limited(None).plan(WEIGHTS, BATCH).cost.peak_memory - 8 * WEIGHTS[0].nbytes
    text = limited(limit, platform="tpu").plan(WEIGHTS, BATCH).stablehlo()
    assert text.count("optimization_barrier") > 12 and "stablehlo.select" not in text


def test_a_loop_and_donation_count():
    def peak(**options):
        step = sw.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: x @ (x.T @ x), x), mesh={"x": 1}, **options)
        return step.plan(BATCH).cost.peak_memory

    assert peak() - peak(donate_argnums=0) == pytest.approx(BATCH.nbytes, rel=0.01)


@pytest.mark.parametrize("method", ["search", "propagate"])
def test_if_nothing_fits_the_error_says_what_is_held(method):
    message = r"(?s)fits in 100 kB.*least peak found is .*tanh at .*test_memory_limit.py"
    with pytest.raises(sw.ShardingError, match=message):
        limited("100kB", method=method).plan(WEIGHTS, BATCH)


@pytest.mark.parametrize("limit", ["lots", -1, 0, True, float("nan")])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(sw.ShardingError, match="memory_limit is"):
        limited(limit)


def test_an_automatic_llama_fits_and_trains_as_on_one_device():
    model = Llama(layers=2, width=64, hidden=256, heads=4, kv_heads=2, vocabulary=64, checkpoint=True)
    weights, tokens = model.init(0), np.random.default_rng(0).integers(0, 64, (64, 17), np.int32)

    def step(limit):
        options = {"in_shardings": sw.AUTO, "donate_argnums": (0, 1), "hardware": SLOW_LINKS, "memory_limit": limit}
        return sw.jit(model.step, mesh=mesh_of(data=2, model=4), **options)

    limit = 0.5 * step(None).plan(weights, weights, tokens).cost.peak_memory
    tight = step(limit)
    plan = tight.plan(weights, weights, tokens)
    assert plan.cost.peak_memory <= limit
    assert plan.in_shardings[:2] == plan.out_shardings[:2]
    assert_same(
        tight(*jax.device_put((weights, weights, tokens), plan.in_shardings)),
        jax.jit(model.step)(weights, weights, tokens),
    )


def test_auto_mixes_with_fixed_shardings_and_picks_even_ones():
    ins = P("x", sw.AUTO), sw.AUTO
    step = sw.jit(jnp.matmul, mesh={"x": 2, "y": 4}, in_shardings=ins, hardware=SPLITTING)
    assert [s.spec for s in step.plan(normal(2, 64), normal(64, 3)).in_shardings] == [P("x", "y"), P("y")]


def test_search_ranks_meshes_and_keeps_heavy_traffic_inside_a_host():
    hosts = sw.Hardware(flops_per_s=1e12, bytes_per_s=(1e11, 1e9), latency_s=0, devices_per_host=4)
    weights = [jax.ShapeDtypeStruct((4096, 4096), "float32")] * 3
    ranking = sw.search(
        descend, weights, jax.ShapeDtypeStruct((512, 4096), "float32"), devices=8, hardware=hosts, donate_argnums=0
    )
    between_hosts = {"x=2, y=4": {"x"}, "x=4, y=2": {"x", "x:(1)2"}}
    assert {str(plan.mesh) for plan in ranking} == between_hosts.keys()
    assert ranking[0].cost.seconds <= ranking[1].cost.seconds
    for plan in ranking:
        assert (
            sum(c.bytes for c in plan.collectives if between_hosts[str(plan.mesh)] & set(c.axes)) < plan.cost.bytes / 2
        )
    assert len(ranking[1].in_shardings[0]) == 3 and "peak memory" in repr(ranking)


def test_parameters_are_made_in_their_shardings():
    def init(key):
        return {"w": jax.random.normal(key, (256, 64)) * 0.1, "b": jnp.zeros(64)}

    mesh, key = mesh_of(x=8), jax.random.key(3)
    shardings = {"w": NamedSharding(mesh, P("x")), "b": NamedSharding(mesh, P())}
    made = sw.initialize(init, key, shardings=shardings)
    assert jax.tree.map(lambda x: x.sharding, made) == shardings
    assert_same(made, jax.jit(init)(key))
    with pytest.warns(sw.FallbackWarning, match="whole f32"):
        sw.initialize(lambda key: jax.random.orthogonal(key, 64), key, shardings=shardings["w"])
