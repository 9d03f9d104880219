import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.stablehlo.rules.custom import USER_RULES
from tests.support import SPLITTING, assert_same, checked, kinds, mesh_of, normal, numbers


def softmax(x, interpret=True):
    def kernel(x, out):
        e = jnp.exp(x[...])
        out[...] = e / e.sum(-1, keepdims=True)

    if len(x) % 8:
        raise ValueError("the rows must come in blocks of 8")
    block = pl.BlockSpec((8, x.shape[1]), lambda i: (i, 0))
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, shape, grid=(len(x) // 8,), in_specs=[block], out_specs=block, interpret=interpret)(x)


def test_a_pallas_kernel_is_traced_again_for_its_tiles():
    ruled = sw.register_rule(softmax, "i j -> i j", whole="j")
    assert kinds(checked(ruled, normal(32, 8), mesh={"x": 4}, ins=P("x"), outs=P("x"))) == []
    assert kinds(checked(ruled, normal(16, 8), mesh={"x": 4}, ins=P("x"), outs=P("x"))) == ["all_gather"]
    assert sw.check_rule(ruled, normal(32, 8), mesh={"x": 2, "y": 2}) == 5


def test_a_kernel_for_the_tpu_is_compiled_for_the_tile():
    ruled = sw.register_rule(lambda x: softmax(x, False), "i j -> i j", whole="j")
    step = sw.jit(ruled, mesh={"x": 4}, in_shardings=P("x"), out_shardings=P("x"), hardware="tpu-v5e", strict=True)
    plan = step.plan(jax.ShapeDtypeStruct((64, 128), "float32"))
    (call,) = [line for line in plan.stablehlo().splitlines() if "tpu_custom_call" in line]
    assert "(tensor<16x128xf32>) -> (tensor<16x128xf32>)" in call
    assert kinds(plan) == []


def test_a_wrong_rule_is_found():
    with pytest.raises(sw.ShardingError, match='softmax lets it take "_, x"'):
        sw.check_rule(sw.register_rule(softmax, "i j -> i j"), normal(8, 8), mesh={"x": 2})


def test_a_summed_factor_leaves_a_partial_sum():
    product = sw.register_rule(jnp.matmul, "... k, k j -> ... j", reduce="k")
    x, w = numbers(2, 3, 8), numbers(8, 2)
    assert kinds(checked(product, x, w, mesh={"x": 4}, ins=(P(None, None, "x"), P("x")), outs=P())) == ["all_reduce"]
    assert_same(jax.grad(lambda x: product(x, w).sum())(x), jax.grad(lambda x: (x @ w).sum())(x))
    assert_same(jax.vmap(product, (0, None))(x, w), x @ w)


def test_a_custom_call_is_a_fallback_until_it_has_a_rule():
    def fn(x):
        return jax.ffi.ffi_call("rows", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    def plan():
        return sw.jit(fn, mesh={"x": 4}, in_shardings=P("x"), out_shardings=P("x")).plan(numbers(8, 8))

    with pytest.warns(sw.FallbackWarning, match="test_kernels.py"):
        assert kinds(plan()) == ["all_gather"]
    sw.register_rule("rows", "i j -> i j", whole="j")
    try:
        assert (kinds(plan()), plan().fallbacks) == ([], [])
    finally:
        USER_RULES.clear()


@pytest.mark.parametrize(
    ("rule", "message"),
    [("i j", "Cannot read"), ("i i -> i", "twice"), ("i -> i", 'has "i" for f32.8,8.'), ("i j, j -> i", "1 operands")],
)
def test_a_bad_rule_is_refused(rule, message):
    with pytest.raises(sw.ShardingError, match=message):
        sw.jit(sw.register_rule(softmax, rule), mesh={"x": 2})(normal(8, 8))


def test_custom_partitioning_runs_what_its_callback_gives():
    def partition(mesh, operands, result):
        rows, inner = operands[0].sharding.spec
        shardings = NamedSharding(mesh, P(rows, inner)), NamedSharding(mesh, P(inner, None))
        return mesh, lambda x, w: lax.psum(x @ w, inner or ()), NamedSharding(mesh, P(rows, None)), shardings

    product = custom_partitioning(lambda x, w: x @ w)
    product.def_partition(partition=partition, sharding_rule="i k, k j -> i j", reduction_factors=("k",))
    x, w = numbers(4, 64), numbers(64, 2)
    plan = checked(product, x, w, mesh={"x": 2, "y": 4}, ins=(P("x", "y"), P("y")), outs=P("x"))
    assert [(c.kind, c.axes, c.bytes) for c in plan.collectives] == [("all_reduce", ("y",), 24)]


def test_a_shard_map_with_a_loop_passes_through_and_is_counted():
    mesh = mesh_of(x=4)

    def ring(x):
        pairs = [(i, (i + 1) % 4) for i in range(4)]
        return lax.fori_loop(0, 3, lambda _, y: lax.ppermute(y, "x", pairs) + x, x)

    fn = jax.shard_map(ring, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    plan = checked(lambda x: fn(x * 2), numbers(8, 3), mesh=mesh, ins=P("x"), outs=P("x"))
    assert [(c.kind, c.trips, c.bytes) for c in plan.collectives] == [("permute", 3, 72)]


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("name", ["cholesky", "qr", "eigh", "inv", "svd", "slogdet"])
def test_linear_algebra_is_split_by_batch_on_every_platform(name, platform):
    x = np.einsum("bij,bkj->bik", *[normal(8, 4, 4)] * 2) + np.eye(4, dtype=np.float32)
    fn = getattr(jnp.linalg, name)
    step = sw.jit(fn, mesh={"x": 4}, in_shardings=P("x"), out_shardings=P("x"), hardware=SPLITTING, platform=platform)
    plan = step.plan(x)
    assert plan.fallbacks == []
    assert plan.cost.bytes < x.nbytes / 4
    if platform == "cpu":
        assert_same(step(x), fn(x), 1e-4)
