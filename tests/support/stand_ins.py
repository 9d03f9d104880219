"""What the kernels of GPUs and TPUs compute, in NumPy, so that the simulation can run programs that call them.

Each holds its call to the shapes that the real kernel would need.
"""

import jax
import numpy as np

from shardwright.core.compile import Driver
from shardwright.core.ir.types import DTYPES
from shardwright.core.planner.candidates import RoundAxes, constrained_options
from shardwright.core.planner.decisions import Assignment
from shardwright.core.rules.options import all_options
from shardwright.stablehlo.rules.opaque import call_target, json_config
from tests.support import assert_same, split
from tests.support.simulate import simulate


def custom_call(op, *operands):
    floats = [x if np.issubdtype(x.dtype, np.integer) else x.astype(float) for x in operands]
    results = (_attention if "fmha" in call_target(op) else _scaled_dot)(op, *floats)
    return [np.asarray(x).astype(DTYPES[value.dtype]) for x, value in zip(results, op.results, strict=True)]


def _scaled_dot(op, x, y, x_scales, y_scales):
    def scaled(matrix, scales):
        return matrix * np.repeat(scales, matrix.shape[2] // scales.shape[2], 2)

    return [scaled(x, x_scales) @ scaled(y, y_scales).mT]


def _attention(op, *operands):
    target, config = call_target(op), json_config(op)["cudnn_fmha_backend_config"]
    backward, fp8 = "Backward" in target, target.endswith("F8")
    names = ["q", "k", "v"] + (["o", "do", "stats"] if fp8 else ["stats", "do"]) * backward
    names += ["bias"] * ("Bias" in target) + ["o"] * (backward and not fp8)
    if not fp8:
        names += ["q_len", "k_len", *(["k_pages", "v_pages"] if config["is_paged_attention"] else ["q_at", "k_at"])]
    x = dict(zip(names, operands, strict=False))
    numbers = config["bmm1_grad_gemm1_dot_dimension_numbers" if backward else "bmm1_dot_dimension_numbers"]
    if numbers["rhs_batch_dimensions"] == ["0", "2"]:
        x |= {name: x[name].swapaxes(1, 2) for name in x.keys() & {"q", "k", "v", "o", "do"}}
    assert config["intermediate_tensor_shape"]["dimensions"][:3] == list(map(str, x["q"].shape[:3]))
    for name in "kv" if "k_pages" in x else "":
        pages = x[name][x[f"{name}_pages"][:, 0, :, 0]].swapaxes(1, 2)
        x[name] = pages.reshape(*pages.shape[:2], -1, pages.shape[-1])

    results = _backward(x, config) if backward else _forward(x, config)
    if fp8:  # The largest magnitudes, though not of the very tensors of which cuDNN takes them.
        main = 3 if backward else 1
        results[main:main] = [np.abs(results[i % main]).max(keepdims=True) for i in range(4 if backward else 2)]
    return [*results[: len(op.results) - 1], np.zeros(0)]


def _segments(x):
    """For each row of the statistics: its sequence in the batch, and its queries and its keys there."""
    (batch, heads, queries, width), keys = x["q"].shape, x["k"].shape[2]
    assert len(x["k"]) == len(x.get("q_len", x["q"])) == batch
    q_lens, k_lens = (x.get(name, np.full(batch, n)).ravel() for name, n in (("q_len", queries), ("k_len", keys)))
    for row, (q_len, k_len) in enumerate(zip(q_lens, k_lens, strict=True)):
        b, q, k = row, 0, 0
        if "q_at" in x:
            q_at, k_at = (x[name].ravel() // (heads * width) for name in ("q_at", "k_at"))
            (b, q), k = divmod(q_at[row], queries), k_at[row] % keys
        if q_len:
            yield row, b, slice(q, q + q_len), slice(k, k + k_len)


def _scores(x, config, b, q, k):
    group = x["q"].shape[1] // x["k"].shape[1]
    scores = x["q"][b, :, q] @ np.repeat(x["k"][b, :, k], group, 0).mT * config["fmha_scale"]
    if "bias" in x:
        scores += np.broadcast_to(x["bias"], (*x["q"].shape[:3], x["k"].shape[2]))[b, :, q, k]
    behind = np.subtract.outer(*map(np.arange, scores.shape[1:]))
    seen = (behind >= 0) | ("CAUSAL" not in config["mask_type"])
    return np.where(seen & (behind < (config.get("sliding_window_length") or np.inf)), scores, -1e9)


def _forward(x, config):
    group = x["q"].shape[1] // x["k"].shape[1]
    out = np.zeros((*x["q"].shape[:3], x["v"].shape[3]))
    stats = np.zeros((len(out) * config.get("max_seg_per_batch", 1), *out.shape[1:3]))
    for row, b, q, k in _segments(x):
        scores = _scores(x, config, b, q, k)
        normalisers = stats[row, :, : scores.shape[1]] = np.logaddexp.reduce(scores, -1)
        out[b, :, q] = np.exp(scores - normalisers[..., None]) @ np.repeat(x["v"][b, :, k], group, 0)
    return [out, stats]


def _backward(x, config):
    key_heads = x["k"].shape[1]
    group = x["q"].shape[1] // key_heads
    dq, dk, dv = (np.zeros_like(x[name]) for name in "qkv")
    dscores = np.zeros((*dq.shape[:3], dk.shape[2]))
    for row, b, q, k in _segments(x):
        scores, do = _scores(x, config, b, q, k), x["do"][b, :, q]
        p = np.exp(scores - x["stats"][row, :, : scores.shape[1], None])
        dp = do @ np.repeat(x["v"][b, :, k], group, 0).mT
        ds = dscores[b, :, q, k] = p * (dp - (do * x["o"][b, :, q]).sum(-1, keepdims=True))
        dq[b, :, q] = ds @ np.repeat(x["k"][b, :, k], group, 0) * config["fmha_scale"]
        for gradient, terms in ((dk, ds.mT @ x["q"][b, :, q] * config["fmha_scale"]), (dv, p.mT @ do)):
            gradient[b, :, k] = terms.reshape(key_heads, group, *terms.shape[1:]).sum(1)
    if "bias" not in x:
        return [dq, dk, dv]
    return [dq, dk, dv, dscores.sum(tuple(d for d in (0, 1) if x["bias"].shape[d] == 1), keepdims=True)]


def ragged_dot(op, x, y, sizes):
    """JAX defines it by masks, and lowers it so for the CPU. A kernel may leave junk past the last group."""
    numbers = op.attr("ragged_dot_dimension_numbers")
    pairs = [
        [numbers.ints(f"{side}_{kind}_dimensions") for side in ("lhs", "rhs")] for kind in ("contracting", "batching")
    ]
    ragged, groups = numbers.ints("lhs_ragged_dimensions"), numbers.ints("rhs_group_dimensions")
    assert sizes.min() >= 0 and sizes.sum(-1).max() <= x.shape[ragged[0]]
    assert not groups or y.shape[groups[0]] == sizes.shape[-1]
    dims = jax.lax.RaggedDotDimensionNumbers(pairs, ragged, groups)
    product = np.array(jax.lax.ragged_dot_general(x, y, sizes, dims))
    if groups and product.ndim == 2:
        product[sizes.sum() :] = np.nan
    return product


def cumulative_sum(op, x, init):
    """The only `chlo.scan` that these programs have. Newer versions of JAX emit it for GPUs."""
    return [np.cumsum(x, dtype=x.dtype), np.asarray(x.sum(dtype=x.dtype))]


def check_every_option(fn, *args, want=None, platform="cuda", tolerance=0, **axes):
    """Simulate `fn` under every option of each of its kernels, and give the most options that one has.

    The kernels are out of step with each other, so that what one leaves to the next cannot depend on its own split.
    By default, all must give what the program that splits nothing gives.
    """
    whole = jax.sharding.PartitionSpec()
    step = split(fn, mesh=axes, in_shardings=whole, out_shardings=whole, platform=platform, method="propagate")
    plan = step.plan(*args)
    assert not plan.fallbacks
    driver = Driver(plan._planned.compilation.job)
    mesh = plan.mesh

    def menu(site):
        if site.kind.constraint:
            return list(constrained_options(site.kind, RoundAxes(mesh.axes)))
        is_kernel = site.op.name in ("stablehlo.custom_call", "chlo.ragged_dot")
        return list(all_options(site.kind.op, site.kind.rules[0], mesh, mesh.axes if is_kernel else (), False))

    def results(options):
        return simulate(driver.finish(Assignment(options)).lowered.body, list(map(np.asarray, args)), mesh)

    menus = list(map(menu, driver.graph.sites))
    want = results([options[0] for options in menus])[0] if want is None else want
    kernels = np.cumsum([len(options) > 1 for options in menus])
    for i in range(max(map(len, menus))):
        for got in results([options[(i + n) % len(options)] for options, n in zip(menus, kernels, strict=True)]):
            assert_same(got, want, tolerance)
    return max(map(len, menus))
