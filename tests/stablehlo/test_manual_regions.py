"""A shard_map keeps what the user wrote for its own axes, and the other axes are planned inside it."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SLOW_LINKS, SPLITTING, assert_same, kinds, mesh_of, normal, numbers
from tests.support.forced import Forced

AXES = {"x": 2, "y": 2, "z": 2}
CUBE = mesh_of(**AXES)
GRID = mesh_of(x=2, y=4)


def over(axes, body, ins, outs, mesh=None, **options):
    return jax.shard_map(body, mesh=mesh, in_specs=ins, out_specs=outs, axis_names=set(axes), **options)


def planned(fn, args, want, mesh=GRID, hardware=SPLITTING, **options):
    step = sw.jit(fn, mesh=mesh, hardware=hardware, strict=True, **options)
    assert_same(step(*args), want)
    return step.plan(*args)


@pytest.mark.parametrize("method", ["search", "propagate"])
def test_a_pipeline_stage_splits_its_matmul_over_the_free_axis(method):
    a, w = normal(16, 32), normal(2, 32, 64)
    stage = over("x", lambda a, w: lax.ppermute(a @ w[0], "x", [(0, 1), (1, 0)]), P("x"), P("x"), GRID)
    layout = {"in_shardings": (P("x"), P("x", None, "y")), "out_shardings": P("x", "y"), "method": method}

    plan = planned(stage, (a, w), np.concatenate([a[8:] @ w[1], a[:8] @ w[0]]), **layout)

    assert kinds(plan) == ["permute"]
    assert plan.cost.bytes == 8 * 16 * 4
    assert plan.cost.flops == 2 * 16 * 32 * 64 / 8
    assert "test_manual_regions.py" in plan.explain()


def test_a_constraint_inside_is_kept():
    def body(a):
        return lax.with_sharding_constraint(jnp.sin(a), P(None, "y")) * 2

    a = normal(16, 32)
    rows = P(("x", "y"))
    plan = planned(over("x", body, P("x"), P("x"), GRID), (a,), np.sin(a) * 2, in_shardings=rows, out_shardings=rows)
    assert [(c.kind, c.axes) for c in plan.collectives] == [("all_to_all", ("y",))] * 2


def test_no_reshard_inside_borrows_a_manual_axis():
    """Outside, an all-reduce is cheapest if an idle axis splits it first. A manual axis only looks idle."""
    a, w = numbers(8, 64), numbers(64, 32)
    layout = {"in_shardings": (P("y", "x"), P("x")), "out_shardings": P("y"), "hardware": SLOW_LINKS}
    plan = planned(over("y", jnp.matmul, (P("y"), P()), P("y"), GRID), (a, w), a @ w, **layout)
    assert {c.axes for c in plan.collectives} == {("x",)}


def every_collective(a):
    a = lax.all_gather(a, "x", tiled=True) * (1 + lax.axis_index("x"))
    a = lax.all_to_all(lax.psum_scatter(a, "x", tiled=True), "x", 0, 1, tiled=True)
    return lax.ppermute(a, "x", [(0, 1)]) + lax.pmax(a, "x")[::-1]


def nested(a):
    def inner(c):
        return c * lax.axis_index("y") + lax.axis_index("x") + lax.psum(c, ("x", "y")).sum(1, keepdims=True)

    return over("y", inner, P("y"), P("y"), check_vma=False)(a + 1).cumsum(0)


def nested_to_the_end(a):
    return over(("y", "z"), lambda c: c[::-1] - lax.psum(c, "z"), P("y", "z"), P("y", "z"))(a * 2).T


def looping(a):
    def trip(carry, row):
        return lax.ppermute(carry, "x", [(0, 1), (1, 0)]) + row, carry.sum()

    last, sums = lax.scan(trip, a[0], a)
    return a * sums[:, None] + last


def diverging(a):
    a = lax.cond(lax.axis_index("x") == 0, lambda a: jnp.roll(a, 1, 0) + a.sum(), lambda a: a, a)
    return lax.fori_loop(0, 1 + lax.axis_index("x"), lambda _, a: a + a[:, ::-1], a)


def ending_in_a_sum(a):
    return lax.pmean(a.astype("bfloat16"), "x").T.astype("float32")


def on_whole_tiles(body, a, **axes):
    """What the body gives where every axis is manual, so that no partitioner has a say."""
    return jax.jit(jax.shard_map(body, mesh=mesh_of(**axes), in_specs=P("x"), out_specs=P("x"), check_vma=False))(a)


def of_nested(a):
    c = (a + 1).reshape(2, 2, -1, a.shape[1])
    x, y = np.arange(2).reshape(2, 1, 1, 1), np.arange(2).reshape(2, 1, 1)
    inner = c * y + x + c.sum((0, 1)).sum(1, keepdims=True)
    return inner.reshape(2, -1, a.shape[1]).cumsum(1).reshape(a.shape).astype("f4")


def of_nested_to_the_end(a):
    c = (a * 2).reshape(2, 2, 3, 2, 5)
    return (c[:, :, ::-1] - c.sum(3, keepdims=True)).reshape(2, 6, 10).transpose(0, 2, 1).reshape(20, 6)


@pytest.mark.parametrize("body", [every_collective, nested, nested_to_the_end, looping, diverging, ending_in_a_sum])
def test_any_options_inside_give_the_same_values(body):
    a = numbers(12, 10)
    by_hand = {nested: of_nested, nested_to_the_end: of_nested_to_the_end}
    want = by_hand[body](a) if body in by_hand else on_whole_tiles(body, a, x=2)
    outs = P() if body is ending_in_a_sum else P("x")
    want = want[:10] if body is ending_in_a_sum else want
    forced = Forced(jax.jit(over("x", body, P("x"), outs, CUBE, check_vma=False)).lower(a).compiler_ir(), True, **AXES)
    assert not forced.graph.fallbacks
    rng = random.Random(0)
    variants = [[rng.randrange(len(menu)) for menu in forced.menus] for _ in range(6)]
    for got in forced.run(variants, [a]):
        assert_same(got, [want])


@pytest.mark.parametrize("axes", [("x",), ("x", "y")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gradient_of_a_whole_weight_is_reduce_scattered(axes, dtype):
    def layer(w, a):
        return (a.astype(dtype) @ w.astype(dtype)).astype("float32")

    def loss(w, a):
        return over(axes, layer, (P(), P(axes)), P(axes), GRID)(w, a).sum()

    w, a = numbers(16, 8), numbers(32, 16)
    want = jax.grad(lambda w: layer(w, a).sum())(w)
    plan = planned(jax.grad(loss), (w, a), want, hardware=SLOW_LINKS, in_shardings=P(axes), out_shardings=P(axes))
    assert [c.kind for c in plan.collectives if "x" in c.axes] == ["reduce_scatter"]


def test_a_sum_that_is_wanted_whole_stays_an_all_reduce():
    a = numbers(8, 4)
    total = over("xy", lambda a: lax.psum(a, ("x", "y")), P(("x", "y")), P(), GRID)
    plan = planned(total, (a,), a.sum(0, keepdims=True), in_shardings=P(("x", "y")), out_shardings=P())
    assert kinds(plan) == ["all_reduce"]


def test_callbacks_inside_run_once_for_each_manual_tile():
    seen = []

    def body(a):
        jax.debug.callback(lambda tile: seen.append(float(tile.sum())), a)
        return a * 2

    a = numbers(8, 8)
    planned(over("x", body, P("x"), P("x"), GRID), (a,), a * 2, in_shardings=P("x", "y"), out_shardings=P("x", "y"))
    jax.effects_barrier()
    assert sorted(seen) == sorted([a[:4].sum(), a[4:].sum()])


@pytest.mark.parametrize(("axes", "row_bytes"), [(("expert", "model"), 1024), (("expert",), 256)])
def test_a_ragged_all_to_all_is_listed_and_priced(axes, row_bytes):
    def exchange(*tiles):
        return lax.ragged_all_to_all(*tiles, axis_name="expert")

    wide = P("expert", "model") if len(axes) == 1 else P("expert")
    step = sw.jit(
        over(axes, exchange, P("expert"), P("expert"), check_vma=False),
        mesh={"expert": 64, "model": 4},
        hardware="h100",
        in_shardings=(wide, wide, *[P("expert")] * 4),
        out_shardings=wide,
        strict=True,
    )
    plan = step.plan(*[jax.ShapeDtypeStruct((64 * 128, 256), "f4")] * 2, *[jax.ShapeDtypeStruct((64 * 64,), "i4")] * 4)
    assert [(c.kind, c.axes, c.bytes) for c in plan.collectives] == [("all_to_all", ("expert",), 126 * row_bytes)]
    with pytest.raises(AssertionError):
        plan.expect(never="any over expert")


def test_written_collectives_are_priced_on_a_large_mesh():
    def body(a):
        return lax.ppermute(lax.pmax(a, "y"), "x", [(i, i + 1) for i in range(31)])

    both = P(("x", "y"))
    step = sw.jit(over("xy", body, both, P("x")), mesh={"x": 32, "y": 16}, hardware="h100", in_shardings=both)
    plan = step.plan(jax.ShapeDtypeStruct((512, 256), "f4"))
    assert [(c.kind, c.axes, c.bytes) for c in plan.collectives] == [
        ("all_reduce", ("y",), 1920),
        ("permute", ("x",), 1024),
    ]


def partitioned_softmax():
    softmax = custom_partitioning(lambda a: jax.nn.softmax(a))

    def partition(mesh, operands, result):
        rows = NamedSharding(mesh, P(operands[0].sharding.spec[0]))
        return mesh, jax.nn.softmax, rows, (rows,)

    softmax.def_partition(partition, sharding_rule="i j -> i j", need_replication_factors=("j",))
    return softmax


@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize(
    "make", [partitioned_softmax, lambda: sw.register_rule(jax.nn.softmax, "i j -> i j", whole="j")]
)
def test_a_kernel_inside_is_split_over_the_free_axis_by_its_rule(make, check_vma):
    a = normal(16, 8)
    fn = over("x", make(), P("x"), P("x"), GRID, check_vma=check_vma)
    by_rows, by_columns = (
        planned(fn, (a,), jax.nn.softmax(a), in_shardings=spec, out_shardings=spec)
        for spec in (P(("x", "y")), P("x", "y"))
    )
    assert kinds(by_rows) == []
    assert kinds(by_columns) == ["all_to_all"] * 2
