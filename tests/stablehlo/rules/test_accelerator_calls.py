"""The calls that JAX emits for GPUs and TPUs. They cannot run here, so the simulation has stand-ins for them."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SLOW_LINKS, checked, kinds, normal, numbers, split, stand_ins
from tests.support.meanings import MEANINGS
from tests.support.stand_ins import check_every_option

shaped = jax.ShapeDtypeStruct


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setitem(MEANINGS, "stablehlo.custom_call", stand_ins.custom_call)
    monkeypatch.setitem(MEANINGS, "chlo.ragged_dot", stand_ins.ragged_dot)
    monkeypatch.setitem(MEANINGS, "chlo.scan", stand_ins.cumulative_sum)


def halves(*shapes, dtype=np.float16):
    return [normal(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]


def with_gradients(fn, differentiated):
    """The result of `fn`, and the gradients of its first few arguments for a cotangent that differs everywhere."""

    def both(*args):
        out, pull = jax.vjp(lambda *some: fn(*some, *args[differentiated:]), *args[:differentiated])
        return out, *pull(out)

    return both


def attention(q, k, v, bias=None, lengths=None, implementation="cudnn", **options):
    lengths = {"key_value_seq_lengths": lengths}
    return jax.nn.dot_product_attention(q, k, v, bias, implementation=implementation, **lengths, **options)


QUERY, KEY = (2, 6, 4, 8), (2, 6, 2, 8)
LENGTHS = np.int32([6, 3])


@pytest.mark.parametrize("bias", [(2, 4), (1, 4), (2, 1), (1, 1)])
def test_attention_and_its_gradients_are_those_of_jax_under_every_split(bias):
    args = [*halves(QUERY, KEY, KEY, (*bias, 6, 6)), LENGTHS]
    fn = partial(attention, is_causal=True, local_window_size=(3, 0))
    wide = [x.astype("f4") for x in args[:4]]
    want = jax.jit(with_gradients(partial(fn, implementation="xla"), 4))(*wide, LENGTHS)
    want = [np.float16(x) for x in want]
    assert check_every_option(with_gradients(fn, 4), *args, want=want, tolerance=1e-2, x=2, y=2) == 9


def test_attention_with_the_heads_second_and_one_head_of_keys():
    fn = with_gradients(partial(cudnn.dot_product_attention, qkv_layout="BNTH", scale=0.3), 3)
    args = halves((2, 4, 6, 8), (2, 1, 4, 8), (2, 1, 4, 16))
    assert check_every_option(fn, *args, tolerance=1e-2, x=2, y=2) == 9


def test_paged_attention_finds_its_pages_in_the_whole_pool():
    pages = np.int32([3, 0, 1, 2]).reshape(2, 1, 2, 1)
    args = [*halves(QUERY, (4, 3, 2, 8), (4, 3, 2, 8)), LENGTHS, LENGTHS, pages, pages[::-1]]
    assert check_every_option(cudnn.paged_attention, *args, x=2, y=2) == 9


def packed(q, k, v, bias, lengths, offsets):
    return cudnn.dot_product_attention(q, k, v, bias, None, lengths, lengths, offsets, offsets, scale=0.3)


PACKED = [*halves(KEY, KEY, KEY, (1, 2, 6, 6)), np.int32([[4, -1], [2, 3]]), np.int32([[0, -1, -1], [0, 3, -1]])]


def test_packed_attention_is_right_though_its_passes_are_split_differently():
    assert check_every_option(with_gradients(packed, 4), *PACKED, tolerance=1e-2, x=2) == 3
    rows = (P("x"),) * 3 + (P(),) + (P("x"),) * 2
    step = split(with_gradients(packed, 3), mesh={"x": 2}, in_shardings=rows, platform="cuda")
    assert kinds(step.plan(*PACKED)) == []


def test_packed_attention_in_a_module_is_split_by_heads(monkeypatch):
    text = jax.jit(packed).trace(*PACKED).lower(lowering_platforms=("cuda",)).as_text()
    heads = "_, _, x, _"
    ins = [heads] * 3 + ["_, x, _, _", "_, _", "_, _"]
    plan = sw.partition(
        text, mesh={"x": 2}, in_shardings=ins, out_shardings=heads, hardware=SLOW_LINKS, platform="cuda"
    )
    assert kinds(plan) == []
    # As in the module, the segments are numbered through the whole batch before the call.
    forward = cudnn._dot_product_attention_fwd_p_wrapper
    monkeypatch.setattr(forward, "bind", forward.impl)
    assert check_every_option(lambda *args: packed(*args), *PACKED, x=2) == 2


def test_the_largest_magnitudes_of_attention_in_fp8_are_those_of_all_devices():
    def both(q, k, v, scale):
        def fn(q, k, v, scales):
            return cudnn.dot_product_attention(q, k, v, fp8_params=scales, use_fp8=True, scale=0.01)

        outs, pull = jax.vjp(fn, q, k, v, dict.fromkeys(cudnn.fp8_params_keys, scale))
        *gradients, of_scales = pull(outs)
        return *outs, *gradients, of_scales["amax_dQ"], of_scales["amax_dP"]

    args = halves(*[(2, 128, 2, 128)] * 3, dtype=jnp.float8_e4m3fn)
    assert check_every_option(both, *args, np.ones((1, 1, 1, 1), "f4"), x=2) == 3


def cudnn_calls(text):
    """The target, the configuration and the types of each."""
    return re.findall(r'custom_call @(__cudnn\S+?)\(.*backend_config = (".*?").* : (\(.*)', text)


@pytest.mark.parametrize("spec", [P(("x", "y")), P("x", None, "y")])
def test_attention_is_set_up_as_jax_sets_it_up_for_the_tile(spec):
    fn = with_gradients(lambda q, k, v, lengths: attention(q, k, v, None, lengths, is_causal=True), 3)
    shapes = [shaped((8, 256, heads, 64), "bfloat16") for heads in (16, 4, 4)] + [shaped((8,), "int32")]
    mesh = AbstractMesh((2, 4), ("x", "y"), (AxisType.Auto,) * 2)
    specs = (spec, spec, spec, P(spec[0]))
    by_hand = jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=False))
    theirs = by_hand.trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()

    step = sw.jit(fn, mesh=mesh, in_shardings=specs, out_shardings=spec, hardware="h100", strict=True)
    assert cudnn_calls(step.lower(*shapes).as_text()) == cudnn_calls(theirs) != []
    assert kinds(step.plan(*shapes)) == []
    causal_scores = 8 * 16 * 256 * 257 / 2
    assert step.plan(*shapes).cost.flops == pytest.approx(7 * 2 * causal_scores * 64 / 8)


def test_attention_in_a_shard_map_is_split_over_the_free_axes():
    stage = jax.shard_map(attention, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    spec = P("x", None, "y")
    step = split(
        with_gradients(stage, 3), mesh={"x": 2, "y": 2}, in_shardings=spec, out_shardings=spec, platform="cuda"
    )
    assert kinds(step.plan(*halves(QUERY, KEY, KEY))) == []


def test_the_gradient_of_a_shared_mask_is_not_reduced():
    fn = with_gradients(lambda q, k, v: attention(q, k, v, mask=jnp.tri(6, dtype=bool)[None, None]), 3)
    assert kinds(split(fn, mesh={"x": 2}, platform="cuda").plan(*halves(QUERY, KEY, KEY))) == []


def test_attention_with_dropout_stays_whole_and_says_why(tmp_path):
    step = split(partial(cudnn.dot_product_attention, dropout_rate=0.1), mesh={"x": 2}, platform="cuda")
    with pytest.warns(sw.FallbackWarning, match="draws its dropout"):
        plan = step.plan(*halves(QUERY, KEY, KEY))
    assert "all_gather" in kinds(plan)
    plan.save(tmp_path / "dropout.plan")
    assert sw.load(tmp_path / "dropout.plan").fallbacks == plan.fallbacks


def test_scaled_matmul_is_cut_between_blocks():
    x, y = numbers(2, 3, 24, dtype=jnp.float8_e4m3fn), numbers(2, 2, 24, dtype=jnp.float8_e4m3fn)
    scales = [(2.0 ** numbers(*shape)).astype(jnp.float8_e8m0fnu) for shape in ((2, 3, 6), (2, 2, 6))]
    wide = [
        m.astype("f4") * np.repeat(s.astype("f4"), 24 // s.shape[2], 2) for m, s in zip((x, y), scales, strict=True)
    ]
    assert check_every_option(jax.nn.scaled_matmul, x, y, *scales, want=[wide[0] @ wide[1].mT], x=2, y=2) == 27


SIZES = np.int32([2, 0, 4, 1])


@pytest.mark.parametrize(("platform", "axes"), [("tpu", {"x": 2, "y": 2}), ("cuda", {"x": 4})])
def test_ragged_dot_and_its_gradients_under_every_split(platform, axes):
    fn, args = with_gradients(lax.ragged_dot, 2), (numbers(7, 2), numbers(4, 2, 1), SIZES)
    assert check_every_option(fn, *args, want=jax.jit(fn)(*args), platform=platform, **axes) > 3


@pytest.mark.parametrize(
    ("contracting", "ragged", "groups", "shapes", "sizes"),
    [
        ((2, 2), 1, [0], [(3, 7, 1), (4, 3, 1, 2)], [SIZES, SIZES[::-1], SIZES // 2]),
        ((1, 1), 1, [], [(3, 7, 1), (3, 7, 2)], [SIZES, SIZES[::-1], SIZES // 2]),
        ((1, 1), 0, [], [(7, 2, 1), (7, 2, 1)], [3, 0, 3, 1]),
    ],
    ids=["rows", "contraction", "batch"],
)
def test_ragged_dot_with_a_batch(contracting, ragged, groups, shapes, sizes):
    dims = (([contracting[0]], [contracting[1]]), ([0], [len(groups)]))
    fn = partial(
        lax.ragged_dot_general, ragged_dot_dimension_numbers=lax.RaggedDotDimensionNumbers(dims, [ragged], groups)
    )
    args = (*(numbers(*shape) for shape in shapes), np.int32(sizes))
    assert check_every_option(fn, *args, want=[jax.jit(fn)(*args)], platform="tpu", x=2) > 2


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_ragged_dot_moves_neither_its_rows_nor_its_experts(platform):
    fn = with_gradients(lax.ragged_dot, 2)
    for rows, experts, moved in ((P("x"), P(), ["all_reduce"]), (P(), P("x"), ["all_reduce"] * 2)):
        args = numbers(8 if experts else 512, 32), numbers(4, 32, 64 if experts else 2), SIZES
        options = {"in_shardings": (rows, experts, P()), "out_shardings": (rows, rows, experts)}
        step = split(fn, mesh={"x": 4}, platform=platform, hardware=SLOW_LINKS, strict=True, **options)
        assert kinds(step.plan(*args)) == moved
        if platform == "cpu":
            jax.tree.map(np.testing.assert_array_equal, step(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("best", [lax.approx_max_k, lax.approx_min_k])
def test_approx_top_k_gathers_only_the_best_of_each_device(best):
    x = normal(5, 256)
    plan = checked(lambda x: best(x, 3), x, mesh={"x": 2, "y": 4}, ins=P("x", "y"), outs=P("x"))
    assert set(kinds(plan)) == {"all_gather"} and plan.cost.bytes == 2 * 3 * x[:3, :3].nbytes
    assert kinds(checked(lambda x: best(x, 3, 0), x.T, mesh={"x": 4}, ins=P(None, "x"), outs=P(None, "x"))) == []


@pytest.mark.parametrize("options", [{"k": 100}, {"k": 3, "aggregate_to_topk": False}])
def test_approx_top_k_keeps_the_ranked_dimension_whole_where_it_must(options):
    checked(partial(lax.approx_max_k, **options), normal(2, 256), mesh={"x": 4}, ins=P(None, "x"), outs=P())


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_empty_buffer_is_allocated_as_a_tile(platform):
    def filled(x):
        return lax.fori_loop(0, 3, lambda i, stack: stack.at[i].set(x), lax.empty((3, *x.shape), x.dtype))

    plan = split(filled, out_shardings=P(None, "x"), platform=platform, strict=True).plan(shaped((64, 5), "float32"))
    (call,) = [line for line in plan.stablehlo().splitlines() if "AllocateBuffer" in line]
    assert "tensor<3x8x5xf32>" in call and kinds(plan) == []


def test_a_layout_constraint_is_kept_on_the_tile():
    def fn(x):
        return with_layout_constraint(x * 2, Layout((1, 0))) + 1

    plan = checked(fn, normal(7, 6), mesh={"x": 4}, ins=P("x"), outs=P("x"))
    (call,) = [line for line in plan.stablehlo().splitlines() if "LayoutConstraint" in line]
    assert "tensor<2x6xf32>" in call and kinds(plan) == []
