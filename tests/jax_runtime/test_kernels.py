from functools import partial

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
from tests.support import SPLITTING, assert_same, checked, kinds, mesh_of, normal, numbers, split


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
    with pytest.warns(sw.FallbackWarning, match="takes no split .ValueError: the rows must come in blocks of 8"):
        assert kinds(split(ruled, mesh={"x": 4}).plan(normal(16, 8))) == ["all_gather"]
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


def attention(q, k, v, lengths):
    scores = jnp.einsum("bthd,bshd->bhts", q, jnp.repeat(k, q.shape[2] // k.shape[2], 2))
    seen = jnp.arange(k.shape[1]) < lengths.reshape(len(q), 1, 1, 1)
    weights = jax.nn.softmax(scores, where=seen)
    return jnp.einsum("bhts,bshd->bthd", weights, jnp.repeat(v, q.shape[2] // v.shape[2], 2))


def attention_gradients(q, k, v, lengths):
    return jax.grad(lambda *qkv: (attention(*qkv, lengths) ** 2).sum(), (0, 1, 2))(q, k, v)


@pytest.mark.parametrize("spec", [P("x"), P("x", None, "y")])
@pytest.mark.parametrize(
    ("fn", "rule"),
    [
        (attention, "b t h d, ...1, ...2, ...3 -> b t h d"),
        (attention_gradients, "...0, ...1, ...2, ...3 -> ...0, ...1, ...2"),
    ],
    ids=["forward", "backward"],
)
def test_operands_that_a_callback_wants_alike_are_split_alike_though_its_rule_does_not_say_so(fn, rule, spec):
    def partition(mesh, operands, results):
        q, k, v, _ = (x.sharding.spec for x in operands)
        if not q == k == v or q[1] or q[3]:
            raise ValueError("split the batch and the heads alike")
        return mesh, fn, operands[0].sharding, [x.sharding for x in operands]

    kernel = custom_partitioning(fn)
    kernel.def_partition(partition=partition, sharding_rule=rule)
    args = normal(4, 6, 8, 2), normal(4, 6, 2, 2), normal(4, 6, 2, 2, seed=1), np.int32([6, 1, 3, 4])
    assert kinds(checked(kernel, *args, mesh={"x": 2, "y": 2}, ins=(spec, spec, spec, P("x")), outs=spec)) == []


def as_offered(fn, rule, local=None):
    """A `custom_partitioning` function whose callback agrees to all. `local` also gets the first operand's spec."""

    def partition(mesh, operands, results):
        ins, outs = jax.tree.map(lambda x: x.sharding, (operands, results))
        return mesh, partial(local, ins[0].spec) if local else fn, outs, ins

    kernel = custom_partitioning(fn)
    kernel.def_partition(partition=partition, sharding_rule=rule)
    return kernel


def test_a_factor_that_a_result_lacks_is_split_only_if_the_callback_communicates():
    def both(x):
        return x * 2, x.sum(0)

    def reducing(spec, x):
        return x * 2, lax.psum(x.sum(0), spec[0] or ())

    options = {"mesh": {"x": 4}, "ins": P("x"), "outs": (P("x"), P())}
    assert kinds(checked(as_offered(both, "b d -> b d, d", reducing), numbers(64, 4), **options)) == ["all_reduce"]
    assert "all_reduce" not in kinds(checked(as_offered(both, "b d -> b d, d"), numbers(64, 4), **options))


def test_one_factor_of_a_callbacks_rule_may_have_several_sizes():
    scaled = as_offered(lambda x, scales: x * jnp.repeat(scales, 4, 1), "i k, i k -> i k")
    args = numbers(3, 16), numbers(3, 4)
    assert kinds(checked(scaled, *args, mesh={"x": 4}, ins=P(None, "x"), outs=P(None, "x"))) == []


def test_a_callback_that_refuses_every_split_is_quoted():
    kernel = refusing(lambda x: x * 2, "i -> i")
    x = numbers(8)
    with pytest.warns(sw.FallbackWarning, match="test_kernels.py.*RuntimeError: I only run on a Tuesday"):
        assert_same(split(kernel)(x), x * 2)
    with pytest.raises(sw.ShardingError, match="Tuesday"):
        split(kernel, strict=True).plan(x)


def test_a_callback_may_ask_for_more_than_it_was_offered():
    def partition(mesh, operands, result):
        return mesh, jnp.add, operands[0].sharding, (operands[0].sharding,) * 2

    kernel = custom_partitioning(lambda x, y: x + y)
    kernel.def_partition(partition=partition, sharding_rule="i, j -> i")
    assert kinds(checked(kernel, numbers(8), numbers(8, seed=1), mesh={"x": 4}, ins=P("x"), outs=P("x"))) == []


@pytest.mark.parametrize("wrap", [sw.register_rule, as_offered])
def test_a_kernel_is_traced_by_the_shapes_of_its_tiles_and_not_by_options_or_layers(wrap):
    traced = []

    def doubled(x):
        traced.append(x.shape)
        return x * 2

    kernel = wrap(doubled, "i j -> i j")
    step = split(lambda x: kernel(kernel(kernel(x))), mesh=dict.fromkeys("wxyz", 2), in_shardings=P("w", "x"))
    step.plan(jax.ShapeDtypeStruct((16, 16), "float32"))
    tiles = [shape for shape in traced if shape != (16, 16)]
    assert len(set(tiles)) <= len(tiles) <= len(set(tiles)) + 3


def refusing(fn, rule):
    def partition(mesh, operands, result):
        raise RuntimeError("I only run on a Tuesday")

    kernel = custom_partitioning(fn)
    kernel.def_partition(partition=partition, sharding_rule=rule)
    return kernel


@pytest.mark.filterwarnings("ignore:.*Tuesday")
@pytest.mark.parametrize(("wrap", "moved"), [(sw.register_rule, []), (as_offered, []), (refusing, ["all_gather"])])
def test_a_kernel_in_a_shard_map_is_split_over_the_free_axes(wrap, moved):
    mesh = mesh_of(x=2, y=4)
    kernel = wrap(lambda x: jnp.cumsum(x, 0) if wrap is refusing else x * 2, "i j -> i j")
    fn = jax.shard_map(kernel, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    x = numbers(4, 8)
    step = split(fn, mesh=mesh, in_shardings=P("x", "y"), out_shardings=P("x", "y"))
    assert_same(step(x), x.reshape(2, 2, 8).cumsum(1).reshape(4, 8) if moved else x * 2)
    assert kinds(step.plan(x)) == moved


@pytest.mark.parametrize("wrap", [sw.register_rule, as_offered])
def test_a_kernel_is_split_on_every_mesh_of_a_search(wrap):
    kernel = wrap(lambda x, w: x @ w, "i k, k j -> i j")
    plans = sw.search(kernel, numbers(8, 2), numbers(2, 8), devices=4, hardware=SPLITTING)
    assert [plan.cost.flops for plan in plans] == [2 * 8 * 2 * 8 / 4] * 2


def test_a_result_that_lacks_a_summed_factor_is_a_sum_beside_one_that_has_it():
    both = sw.register_rule(lambda x: (x * 2, x.sum(0)), "b d -> b d, d", reduce="b")
    assert kinds(checked(both, numbers(64, 2), mesh={"x": 4}, ins=P("x"), outs=(P("x"), P()))) == ["all_reduce"]
    assert sw.check_rule(both, numbers(4, 2), mesh={"x": 2, "y": 2}) == 9


def test_a_kernel_brings_the_functions_that_its_custom_calls_name():
    best = sw.register_rule(lambda x: lax.approx_max_k(x, 2), "i j -> i k, i k")
    assert kinds(checked(best, normal(8, 16), mesh={"x": 4}, ins=P("x"), outs=P("x"))) == []


def test_a_rule_holds_under_vmap():
    ruled = jax.vmap(sw.register_rule(softmax, "i j -> i j", whole="j"), 1)
    assert kinds(checked(ruled, normal(16, 2, 8), mesh={"x": 2, "y": 2}, ins=P("x", "y"), outs=P("y", "x"))) == []


def pallas_matmul(x, w, interpret=True, **options):
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((len(x), w.shape[1]), x.dtype), interpret=interpret, **options)(
        x, w
    )


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_rule_holds_for_the_backward_kernels_of_a_custom_vjp(platform):
    matmul = partial(pallas_matmul, interpret=platform == "cpu")
    product = jax.custom_vjp(lambda x, w: matmul(x, w))
    product.defvjp(lambda x, w: (matmul(x, w), (x, w)), lambda xw, g: (matmul(g, xw[1].T), matmul(xw[0].T, g)))
    ruled = sw.register_rule(product, "i k, k j -> i j", reduce="k")
    gradients = jax.grad(lambda x, w: (ruled(x, w) ** 2).sum(), (0, 1))
    x, w = numbers(64, 3), numbers(3, 5)
    specs = (P("x"), P())
    step = split(gradients, mesh={"x": 4}, in_shardings=specs, out_shardings=specs, platform=platform, strict=True)
    assert kinds(step.plan(x, w)) == ["all_reduce"]
    if platform == "cpu":
        assert_same(step(x, w), (2 * x @ w @ w.T, 2 * x.T @ x @ w))


@pytest.mark.parametrize("stated", [False, True])
def test_a_kernel_costs_what_it_states_or_else_what_its_rule_implies(stated):
    def matmul(x, w):
        estimate = pl.CostEstimate(10 * x.size * w.shape[1], 0, 0) if stated else None
        return pallas_matmul(x, w, interpret=False, cost_estimate=estimate)

    ruled = sw.register_rule(matmul, "i k, k j -> i j", reduce="k")
    step = split(ruled, mesh={"x": 4}, in_shardings=P(), out_shardings=P(), platform="tpu")
    assert step.plan(numbers(64, 128), numbers(128, 256)).cost.flops == (10 if stated else 2) * 64 * 128 * 256 / 4


def test_a_kernel_in_a_shard_map_costs_what_it_states():
    matmul = partial(pallas_matmul, interpret=False, cost_estimate=pl.CostEstimate(12345, 0, 0))
    fn = jax.shard_map(matmul, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    assert split(fn, mesh={"x": 2}, platform="tpu").plan(numbers(16, 128), numbers(256, 128)).cost.flops == 12345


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
