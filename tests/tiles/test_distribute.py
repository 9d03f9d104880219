"""A distributed kernel gives what NumPy does, at every level, in the simulator and in OpenCL."""

import os
import random
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from support import numbers
from support.kernels import kernel, levels, run
from support.mlir import mlir_opt, needs_mlir_opt

import shardwright as sw
from shardwright.tiles import Layout

EXAMPLES = Path(__file__).parent.parent.parent / "examples" / "xegpu"
SEEDS = range(int(os.environ.get("SHARDWRIGHT_TEST_SEEDS", 3)))
PROPAGATE = ["xegpu-propagate-layout{layout-kind=inst}", "xegpu-propagate-layout"]


def drawn(rng, shape):
    """Any layout of 4 subgroups of 16 lanes that fits: round-robin or shared, in either order."""
    while True:
        fields = {"sg_layout": rng.choice([(4, 1), (2, 2), (1, 4)]), "order": rng.choice([(), (0, 1)])}
        fields |= {
            "sg_data": rng.choices([4, 8, 16, 32], k=2),
            "inst_data": rng.choice([(), rng.choices([4, 8, 16], k=2)]),
        }
        fields |= {
            "lane_layout": rng.choice([(1, 16), (1, 16), (16, 1), (2, 8), (4, 4)]),
            "lane_data": rng.choices([1, 1, 2], k=2),
        }
        try:
            Layout(**fields).check(shape)
        except sw.ShardingError:
            continue
        return Layout(**fields)


def window(name, buffer, shape, layout="", dtype="f32"):
    dims = "x".join(map(str, shape))
    type = f"D<{dims}x{dtype}{f', {layout}' if layout else ''}>"
    return f"%{name} = xegpu.create_nd_tdesc {buffer} -> {type}", type, f"V<{dims}x{dtype}>"


def convert(rng):
    """Off the edges, too."""
    old, new = drawn(rng, (16, 32)), drawn(rng, (16, 32))
    (make_a, a, v), (make_b, b, _) = (
        window("a", "%A : M<20x30>", (16, 32), old),
        window("b", "%B : M<15x40>", (16, 32), new),
    )
    body = f"""{make_a}\n{make_b}\n%x = xegpu.load_nd %a[3, -1] : {a} -> {v}
    %y = arith.mulf %x, %x : {v}
    %z = xegpu.convert_layout %y <{{input_layout = {old}, target_layout = {new}}}> : {v}
    xegpu.store_nd %z, %b[0, 2] : {v}, {b}"""
    x, y = numbers(20, 30), numbers(15, 40)
    return (
        kernel("%A: M<20x30>, %B: M<15x40>", body),
        [x, y],
        np.hstack([y[:, :2], np.pad(x[3:18], [(0, 0), (1, 1)]) ** 2, y[:, 34:]]),
    )


def transpose(rng):
    (make_a, a, v), (make_b, b, w) = (
        window("a", "%A : M<16x32>", (16, 32), drawn(rng, (16, 32))),
        window("b", "%B : M<32x16>", (32, 16), rng.choice(["", drawn(rng, (32, 16))])),
    )
    body = f"""{make_a}\n{make_b}\n%x = xegpu.load_nd %a[0, 0] : {a} -> {v}
    %y = vector.transpose %x, [1, 0] : {v} to {w}
    %t = xegpu.load_nd %a[0, 0] <{{transpose = array<i64: 1, 0>}}> : {a} -> {w}
    %r = vector.shape_cast %x : {v} to {w}
    %z = vector.fma %y, %t, %r : {w}
    xegpu.store_nd %z, %b[0, 0] : {w}, {b}"""
    x = numbers(16, 32)
    return kernel("%A: M<16x32>, %B: M<32x16>", body), [x, numbers(32, 16)], x.T**2 + x.reshape(32, 16)


def reduce(rng):
    dim, (make_a, a, v) = rng.randrange(2), window("a", "%A : M<16x32>", (16, 32), drawn(rng, (16, 32)))
    n, kept = (32, 16)[dim], ("1x32", "16x1")[dim]
    make_b, b, w = window("b", f"%B : M<{n}>", (n,))
    body = f"""{make_a}\n{make_b}\n%x = xegpu.load_nd %a[0, 0] : {a} -> {v}
    %acc = xegpu.load_nd %b[0] : {b} -> {w}
    %sum = vector.multi_reduction <add>, %x, %acc [{dim}] : {v} to {w}
    %kept = vector.shape_cast %sum : {w} to V<{kept}>
    %wide = vector.broadcast %kept : V<{kept}> to {v}
    %y = arith.subf %x, %wide : {v}
    %top = vector.multi_reduction <maximumf>, %y, %sum [{dim}] : {v} to {w}
    xegpu.store_nd %top, %b[0] : {w}, {b}"""
    x, y = numbers(16, 32), numbers(n)
    return kernel(f"%A: M<16x32>, %B: M<{n}>", body), [x, y], np.maximum(total := x.sum(dim) + y, x.max(dim) - total)


def gemm(rng):
    """Its descriptors move, and B comes packed, two blocks at a time."""
    make_c, c, v = window("c", "%C : M<16x32>", (16, 32), drawn(rng, (16, 32)))
    a, b = f"D<16x16xf16, {drawn(rng, (16, 16))}>", "D<16x32xf16, B<array_length = 2>>"
    body = f"""{make_c}
    %a = xegpu.create_nd_tdesc %A[0, 0] : M<16x32xf16> -> {a}
    %b = xegpu.create_nd_tdesc %B[0, 0] : M<32x64xf16> -> {b}
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %init = xegpu.load_nd %c[0, 0] : {c} -> {v}
    %r:3 = scf.for %k = %c0 to %c2 step %c1 iter_args(%p = %a, %q = %b, %acc = %init) -> ({a}, {b}, {v}) {{
      xegpu.prefetch_nd %p : {a}
      %x = xegpu.load_nd %p : {a} -> V<16x16xf16>
      %both = xegpu.load_nd %q <{{packed}}> : {b} -> V<2x8x32x2xf16>
      %y = vector.extract %both[1] : V<8x32x2xf16> from V<2x8x32x2xf16>
      %z = xegpu.dpas %x, %y, %acc : V<16x16xf16>, V<8x32x2xf16>, {v} -> {v}
      %p2 = xegpu.update_nd_offset %p, [0, 16] : {a}
      %q2 = xegpu.update_nd_offset %q, [16, 0] : {b}
      scf.yield %p2, %q2, %z : {a}, {b}, {v}
    }}
    xegpu.store_nd %r#2, %c[0, 0] : {v}, {c}"""
    x, y, z = numbers(16, 32, dtype="f2"), numbers(32, 64, dtype="f2"), numbers(16, 32)
    return kernel("%A: M<16x32xf16>, %B: M<32x64xf16>, %C: M<16x32>", body), [x, y, z], x @ y[:, 32:] + z


def scatter(rng):
    """A pointer, a mask, offsets that are a constant, shared memory and an atomic update."""
    order, layout = rng.sample(range(128), 128), drawn(rng, (8, 16))
    own, v, i, m = Layout((2, 2), lane_layout=(2, 8)), "V<8x16>", "V<8x16xindex>", "V<8x16xi1>"
    matrix = "!xegpu.mem_desc<8x16xf32, #xegpu.mem_layout<block = [4, 8]>>"
    body = f"""%at = arith.constant dense<{np.reshape(order, (8, 16)).tolist()}> : {i}
    %mask = vector.constant_mask [7, 13] : {m}
    %x = xegpu.load %A[%at], %mask <{{layout = {layout}}}> : ui64, {i}, {m} -> {v}
    %shared = memref.alloca() : M<512xi8, 3>
    %matrix = xegpu.create_mem_desc %shared : M<512xi8, 3> -> {matrix}
    xegpu.store_matrix %x, %matrix[0, 0] : {v}, {matrix}
    gpu.barrier
    %y = xegpu.load_matrix %matrix[0, 0] <{{layout = {own}}}> : {matrix} -> {v}
    %four = arith.constant dense<4> : {i}
    %few = arith.divui %at, %four : {i}
    %d = xegpu.create_tdesc %B, %few : M<32>, {i} -> D<8x16, S<>, {own}>
    %old = xegpu.atomic_rmw addf %d, %mask, %y : D<8x16, S<>, {own}>, {m}, {v} -> {v}"""
    x, y, kept = numbers(128), numbers(32), np.reshape(order, (8, 16))[:7, :13].ravel()
    return kernel("%A: ui64, %B: M<32>", body), [x, y], y + np.bincount(kept // 4, x[kept], 32)


def example(name):
    x, ids, table = numbers(8, 64), np.arange(32, dtype="i4") * 7 % 50 - 9, numbers(400)
    a, b = numbers(40, 50, dtype="f2"), numbers(50, 60, dtype="f2")
    args, want = {
        "gemm": ([a, b, numbers(40, 60)], a.astype("f4") @ b),
        "softmax": ([x, x], scipy.special.softmax(x, 1)),
        "gather": ([table, ids, np.ones(128, "f4")], np.where(ids[:, None] < 0, 1, table.reshape(-1, 4)[ids]).ravel()),
        "transpose": ([numbers(64, 16), numbers(16, 64)], numbers(64, 16).T),
    }[name]
    return (EXAMPLES / f"{name}.mlir").read_text(), args, want


MAKERS = {maker.__name__: maker for maker in (convert, transpose, reduce, gemm, scatter)}
CASES = [(name, seed) for name in MAKERS for seed in SEEDS] + [
    (path.stem, "example") for path in sorted(EXAMPLES.glob("*.mlir"))
]


@cache
def case(name, seed):
    text, args, want = example(name) if seed == "example" else MAKERS[name](random.Random(f"{name} {seed}"))
    return levels(text, PROPAGATE * (seed in ("example", 1) or seed == 5)), args, want


@pytest.mark.parametrize("name, seed", CASES)
def test_every_level_in_the_simulator(name, seed):
    texts, args, want = case(name, seed)
    assert (
        not re.search("sg_layout", texts[-3]) and not re.search("inst_data", texts[-2]) and "layout<l" not in texts[-1]
    )
    for text in texts:
        np.testing.assert_allclose(run(text, *args)[-1], want, rtol=1e-5, err_msg=text[:6000])


@pytest.mark.parametrize("name, seed", [key for key in CASES if key[1] != SEEDS[-1]])
def test_the_lanes_program_in_opencl(name, seed):
    texts, args, want = case(name, seed)
    np.testing.assert_allclose(run(texts[-1], *args, backend="opencl")[-1], want, rtol=1e-5)


@needs_mlir_opt
def test_mlir_opt_accepts_what_each_pass_writes():
    mlir_opt("\n// -----\n".join(text for key in CASES for text in case(*key)[0][1:]), "--split-input-file")


def test_matching_layouts_need_no_shuffle_and_no_shared_memory():
    assert not re.search("gpu.shuffle|alloca", case("gemm", "example")[0][-1] + case("transpose", "example")[0][-1])
    assert case("gemm", "example")[0][-1].count("xegpu.dpas") == 8
    assert case("softmax", "example")[0][-3].count("alloca") == 2
