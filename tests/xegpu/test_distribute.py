"""A distributed kernel gives what NumPy does, at every level, in the simulator and in OpenCL."""

import random
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.special

from shardwright.tiles import Layout
from tests.support import numbers
from tests.support.kernels import SEEDS, after_each_pass, kernel, random_layout, run, seeded
from tests.support.mlir import mlir_opt, needs_mlir_opt, opt

EXAMPLES = Path(__file__).parents[2] / "examples" / "xegpu"
PROPAGATE = ["xegpu-propagate-layout{layout-kind=inst}", "xegpu-propagate-layout"]


def window(name, buffer, shape, layout="", dtype="f32"):
    dims = "x".join(map(str, shape))
    type = f"D<{dims}x{dtype}{f', {layout}' if layout else ''}>"
    return f"%{name} = xegpu.create_nd_tdesc {buffer} -> {type}", type, f"V<{dims}x{dtype}>"


def convert(rng):
    """Off the edges, too."""
    old, new = random_layout(rng, (16, 32)), random_layout(rng, (16, 32))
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
        window("a", "%A : M<16x32>", (16, 32), random_layout(rng, (16, 32))),
        window("b", "%B : M<32x16>", (32, 16), rng.choice(["", random_layout(rng, (32, 16))])),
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
    dim, (make_a, a, v) = rng.randrange(2), window("a", "%A : M<16x32>", (16, 32), random_layout(rng, (16, 32)))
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
    make_c, c, v = window("c", "%C : M<16x32>", (16, 32), random_layout(rng, (16, 32)))
    a, b = f"D<16x16xf16, {random_layout(rng, (16, 16))}>", "D<16x32xf16, B<array_length = 2>>"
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
    order, layout = rng.sample(range(128), 128), random_layout(rng, (8, 16))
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


def branches(rng):
    """A while loop, in which two descriptors swap, and whose test makes a third."""
    d, v = f"D<16x32, {random_layout(rng, (16, 32))}>", "V<16x32>"
    body = f"""%c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c3 = arith.constant 3 : index
    %a = xegpu.create_nd_tdesc %A[0, 0, 0] : M<2x16x32> -> {d}
    %b = xegpu.create_nd_tdesc %A[1, 0, 0] : M<2x16x32> -> {d}
    %zero = arith.constant dense<0.0> : {v}
    %r:5 = scf.while (%i = %c0, %p = %a, %q = %b, %sum = %zero)
      : (index, {d}, {d}, {v}) -> (index, {d}, {d}, {v}, {d}) {{
      %going = arith.cmpi slt, %i, %c3 : index
      %out = xegpu.create_nd_tdesc %B[%i, 0, 0] : M<4x16x32> -> {d}
      scf.condition(%going) %i, %p, %q, %sum, %out : index, {d}, {d}, {v}, {d}
    }} do {{
    ^bb0(%i: index, %p: {d}, %q: {d}, %sum: {v}, %out: {d}):
      %x = xegpu.load_nd %p : {d} -> {v}
      %next = arith.addf %sum, %x : {v}
      xegpu.store_nd %x, %out : {v}, {d}
      %j = arith.addi %i, %c1 : index
      scf.yield %j, %q, %p, %next : index, {d}, {d}, {v}
    }}
    xegpu.store_nd %r#3, %r#4 : {v}, {d}"""
    x = numbers(2, 16, 32)
    return kernel("%A: M<2x16x32>, %B: M<4x16x32>", body), [x, numbers(4, 16, 32)], [*x, x[0], 2 * x[0] + x[1]]


def bits(rng):
    """Views of a memref, and casts to narrower elements and back."""
    part = "M<16x32xi32, strided<[80, 2], offset: 643>>"
    make_b, b, w = window("b", "%B : M<16x64xi16>", (16, 64), random_layout(rng, (16, 64)), "i16")
    make_a, a, v = window("a", f"%part : {part}", (16, 32), random_layout(rng, (16, 32)), "i32")
    body = f"""%flat = memref.collapse_shape %A [[0, 1]] : M<32x80xi32> into M<2560xi32>
    %most = memref.reinterpret_cast %flat to offset: [0], sizes: [2400], strides: [1] : M<2560xi32> to M<2400xi32>
    %cube = memref.expand_shape %most [[0, 1, 2]] output_shape [1, 30, 80] : M<2400xi32> into M<1x30x80xi32>
    %part = memref.subview %cube[0, 8, 3] [1, 16, 32] [1, 1, 2] : M<1x30x80xi32> to {part}
    {make_a}\n{make_b}\n%x = xegpu.load_nd %a[0, 0] : {a} -> {v}
    %bytes = vector.bitcast %x : {v} to V<16x128xi8>
    %twice = arith.addi %bytes, %bytes : V<16x128xi8>
    %y = vector.bitcast %twice : V<16x128xi8> to {w}
    xegpu.store_nd %y, %b[0, 0] : {w}, {b}"""
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (32, 80), "i4")
    want = (x[8:24, 3:67:2].copy().view("i1") * 2).view("i2")
    return kernel("%A: M<32x80xi32>, %B: M<16x64xi16>", body), [x, np.zeros((16, 64), "i2")], want


def cube(rng):
    """Three dimensions change subgroups."""
    old, new = (
        Layout(grid, lane_layout=(1, 1, 16)) for grid in rng.sample([(4, 1, 1), (1, 4, 1), (2, 1, 2), (1, 2, 2)], 2)
    )
    v, i, m = "V<4x4x32>", "V<4x4x32xindex>", "V<4x4x32xi1>"
    body = f"""%steps = vector.step : V<512xindex>
    %at = vector.shape_cast %steps : V<512xindex> to {i}
    %c3 = arith.constant 3 : index
    %c20 = arith.constant 20 : index
    %all = arith.constant dense<true> : {m}
    %some = vector.create_mask %c3, %c20, %c20 : {m}
    %x = xegpu.load %A[%at], %all <{{layout = {old}}}> : M<512>, {i}, {m} -> {v}
    xegpu.store %x, %B[%at], %some <{{layout = {new}}}> : {v}, M<512>, {i}, {m}"""
    x, want = numbers(512), np.zeros((4, 4, 32), "f4")
    want[:3, :, :20] = x.reshape(4, 4, 32)[:3, :, :20]
    return kernel("%A: M<512>, %B: M<512>", body), [x, 0 * x], want.ravel()


def ranged(rng):
    """Four of six subgroups work, on a constant from outside."""
    layout, table = random_layout(rng, (16, 32)), np.arange(512.0).reshape(16, 32)
    make_a, a, v = window("a", "%A : M<16x32>", (16, 32), layout)
    make_b, b, _ = window("b", "%B : M<16x32>", (16, 32), layout)
    body = f"""%c2 = arith.constant 2 : index
    %me = gpu.subgroup_id : index
    %table = arith.constant dense<{table.tolist()}> : {v}
    %late = arith.cmpi uge, %me, %c2 : index
    scf.if %late {{
      {make_a}\n{make_b}\n%x = xegpu.load_nd %a[0, 0] : {a} -> {v}
      %y = arith.addf %x, %table : {v}
      xegpu.store_nd %y, %b[0, 0] : {v}, {b}
    }} {{sg_id_range = #xegpu.range<[2, 6]>}}"""
    x = numbers(16, 32)
    return kernel("%A: M<16x32>, %B: M<16x32>", body), [x, x], x + table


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


MAKERS = {maker.__name__: maker for maker in (convert, transpose, reduce, gemm, scatter, branches, bits, cube, ranged)}
EXAMPLE_CASES = [(path.stem, "example") for path in sorted(EXAMPLES.glob("*.mlir"))]
CASES = [(name, seed) for name in MAKERS for seed in SEEDS] + EXAMPLE_CASES
# With the propagation of each maker's seed 1, these take every branch of the passes that all of seeds 0 to 2 do.
QUICK_CASES = [*((name, 0) for name in MAKERS), ("transpose", 1), ("scatter", 1), *EXAMPLE_CASES]
PROPAGATED_SEEDS = ("example", 1, 5)  # Their layouts are propagated before they are distributed.
each_case = pytest.mark.parametrize("name, seed", [seeded(*key, quick=key in QUICK_CASES) for key in CASES])


@cache
def case(name, seed):
    """A kernel, its arguments, and what its last buffer must be afterwards."""
    return example(name) if seed == "example" else MAKERS[name](random.Random(f"{name} {seed}"))


@cache
def propagated(name, seed):
    text, _, _ = case(name, seed)
    return after_each_pass(text, PROPAGATE if seed in PROPAGATED_SEEDS else [])


@cache
def distributed(name, seed):
    """The kernel for subgroups, for instructions and for lanes."""
    return after_each_pass(propagated(name, seed)[-1])[1:]


def check_results(texts, name, seed, backend="numpy"):
    _, args, want = case(name, seed)
    for text in dict.fromkeys(texts):
        np.testing.assert_allclose(run(text, *args, backend=backend)[-1], want, rtol=1e-5, err_msg=text[:6000])


@pytest.mark.parametrize("name, seed", [seeded(name, seed, quick=seed in (0, 1, "example")) for name, seed in CASES])
def test_a_workgroups_program_in_the_simulator(name, seed):
    check_results(propagated(name, seed), name, seed)


@each_case
def test_every_lower_level_in_the_simulator(name, seed):
    subgroups, instructions, lanes = distributed(name, seed)
    assert "sg_layout" not in subgroups
    assert "inst_data" not in instructions
    assert "layout<l" not in lanes
    check_results([subgroups, instructions, lanes], name, seed)


@each_case
def test_the_lanes_program_in_opencl(name, seed):
    *_, lanes = distributed(name, seed)
    check_results([lanes], name, seed, backend="opencl")


@needs_mlir_opt
@pytest.mark.parametrize("cases", [QUICK_CASES, seeded(CASES, quick=False)], ids=["quick", "all"])
def test_mlir_opt_accepts_what_each_pass_writes(cases):
    texts = [text for key in CASES for text in propagated(*key)[1:]]
    texts += [text for key in cases for text in distributed(*key)]
    mlir_opt("\n// -----\n".join(dict.fromkeys(texts)), "--split-input-file")


@needs_mlir_opt
@pytest.mark.parametrize("flags", [[], ["--mlir-print-op-generic"]])
def test_both_forms_are_read_and_written_as_mlir_opt_does(flags):
    texts = [propagated(name, 0)[0] for name in MAKERS]
    theirs = mlir_opt("\n// -----\n".join(texts), "--split-input-file", *flags)
    ours = "\n// -----\n".join(opt(text, generic=bool(flags)) for text in theirs.split("// -----"))
    assert mlir_opt(ours, "--split-input-file", *flags) == theirs


def test_what_the_author_left_unused_stays():
    make, a, v = window("a", "%A : M<16x32>", (16, 32), Layout((2, 2)))
    assert "!xegpu.tensor_desc<8x16xf32>" in after_each_pass(kernel("%A: M<16x32>", make))[-1]
    assert (
        "-> vector<8xf32>"
        in after_each_pass(kernel("%A: M<16x32>", f"{make}\n%x = xegpu.load_nd %a[0, 0] : {a} -> {v}"))[-1]
    )


def test_matching_layouts_need_no_shuffle_and_no_shared_memory():
    *_, gemm_lanes = distributed("gemm", "example")
    *_, transpose_lanes = distributed("transpose", "example")
    softmax_subgroups, *_ = distributed("softmax", "example")
    assert not re.search("gpu.shuffle|alloca", gemm_lanes + transpose_lanes)
    assert gemm_lanes.count("xegpu.dpas") == 8
    assert softmax_subgroups.count("alloca") == 2


def test_one_long_chunk_at_a_scalar_offset_is_distributed():
    make, b, v = window("b", "%B : M<16>", (16,))
    body = f"""%at = arith.constant 8 : index
    %mask = arith.constant true
    %x = xegpu.load %A[%at], %mask <{{chunk_size = 16}}> : M<32>, index, i1 -> {v}
    {make}
    xegpu.store_nd %x, %b[0] : {v}, {b}"""
    x = numbers(32)
    lanes = after_each_pass(kernel("%A: M<32>, %B: M<16>", body))[-1]
    np.testing.assert_array_equal(run(lanes, x, numbers(16))[1], x[8:24])


def test_lanes_in_column_order_are_propagated_to_an_op_that_has_only_inst_data():
    make, a, v = window("a", "%A : M<16x16>", (16, 16))
    body = f"""{make}
    %x = xegpu.load_nd %a[0, 0] <{{layout = L<lane_layout = [2, 8], order = [0, 1]>}}> : {a} -> {v}
    xegpu.store_nd %x, %a[0, 0] <{{layout = L<inst_data = [8, 16]>}}> : {v}, {a}"""
    text = opt(kernel("%A: M<16x16>", body), "xegpu-propagate-layout")
    (store,) = re.findall("xegpu.store_nd.*", text)
    assert "<inst_data = [8, 16], lane_layout = [2, 8], order = [0, 1]>" in store
