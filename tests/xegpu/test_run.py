"""Kernels that are written for lanes or subgroups by hand, and what goes wrong in them."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import shardwright as sw
from shardwright.mlir.asm.syntax import SYNTAX
from shardwright.mlir.dialects.scalars import is_scalar_op
from tests.support import numbers
from tests.support.kernels import after_each_pass, kernel, run
from tests.support.mlir import mlir_opt, needs_mlir_opt, opt

both = pytest.mark.parametrize("backend", ["numpy", "opencl"])
TWO = "attributes {known_block_size = array<i32: 32, 1, 1>}"
ROW = "%d = xegpu.create_nd_tdesc %A : M<16> -> D<16>\n%x = arith.constant dense<1.0> : V<16>\n"


@both
def test_the_era_of_sg_map(backend):
    a, b, c = (
        f"D<{tile}, #xegpu.sg_map<wi_layout = [1, 16], wi_data = [{n}, 1]>>"
        for tile, n in (("8x16xf16", 1), ("16x16xf16", 2), ("8x16xf32", 1))
    )
    rows = "D<16x2, S<chunk_size = 2>, #xegpu.sg_map<wi_layout = [16, 1], wi_data = [1, 2]>>"
    body = f"""%a = xegpu.create_nd_tdesc %A[0, 0], [8, 16], [16, 1] : ui64 -> {a}
    %b = xegpu.create_nd_tdesc %B[0, 0] : M<16x16xf16> -> {b}
    %c = xegpu.create_nd_tdesc %C[0, 0] : M<8x16> -> {c}
    %x = xegpu.load_nd %a : {a} -> V<8x1xf16>
    %y = xegpu.load_nd %b <{{packed}}> : {b} -> V<8x1x2xf16>
    %z = xegpu.dpas %x, %y : V<8x1xf16>, V<8x1x2xf16> -> V<8x1>
    xegpu.store_nd %z, %c : V<8x1>, {c}
    %at = arith.constant dense<{list(range(30, -1, -2))}> : V<16xindex>
    %all = arith.constant dense<true> : V<16xi1>
    %d = xegpu.create_tdesc %D, %at : M<32>, V<16xindex> -> {rows}
    %top = vector.extract_strided_slice %z {{offsets = [0], sizes = [2], strides = [1]}} : V<8x1> to V<2x1>
    xegpu.store %top, %d, %all <{{transpose}}> : V<2x1>, {rows}, V<16xi1>"""
    text = kernel("%A: ui64, %B: M<16x16xf16>, %C: M<8x16>, %D: M<32>", body)
    x, y = numbers(8, 16, dtype="f2"), numbers(16, 16, dtype="f2")
    assert "[0, 0], [8, 16], [16, 1] : ui64" in opt(text) and after_each_pass(text)[-1] == opt(text)
    *_, product, top = run(text, x, y, numbers(8, 16), numbers(32), backend=backend)
    np.testing.assert_array_equal(product, x @ y)
    np.testing.assert_array_equal(top, product[:2, ::-1].T.ravel())


@both
@pytest.mark.parametrize("narrow, wide, depth", [("i8", "i32", 32), ("bf16", "f32", 16), ("tf32", "f32", 8)])
def test_dpas_in_each_type(backend, narrow, wide, depth):
    shapes = {"a": f"<8x{depth}x{narrow}>", "b": f"<{depth}x16x{narrow}>", "c": f"<8x16x{wide}>"}
    lines = [f"%{n} = xegpu.create_nd_tdesc %{n.upper()} : M{s} -> D{s}" for n, s in shapes.items()]
    lines += [f"%{n}{n} = xegpu.load_nd %{n}[0, 0] : D{s} -> V{s}" for n, s in shapes.items()]
    lines.append(f"%twice = arith.add{'i' if narrow == 'i8' else 'f'} %aa, %aa : V{shapes['a']}")
    lines.append(f"%z = xegpu.dpas %twice, %bb, %cc : {', '.join(f'V{s}' for s in shapes.values())} -> V{shapes['c']}")
    lines.append(f"xegpu.store_nd %z, %c[0, 0] : V{shapes['c']}, D{shapes['c']}")
    text = after_each_pass(kernel(", ".join(f"%{n.upper()}: M{s}" for n, s in shapes.items()), "\n".join(lines)))[-1]
    dtype = {"i8": "i1", "bf16": ml_dtypes.bfloat16, "tf32": "f4"}[narrow]
    x, y, z = numbers(8, depth), numbers(depth, 16), numbers(8, 16, dtype=f"{wide[0]}4")
    assert "gpu.shuffle" not in text
    np.testing.assert_array_equal(run(text, x.astype(dtype), y.astype(dtype), z, backend=backend)[2], 2 * x @ y + z)


@needs_mlir_opt
def test_what_mlir_opt_distributes_runs_too():
    text = (Path(__file__).parents[2] / "examples" / "xegpu" / "gemm.mlir").read_text().replace("?x?", "64x64")
    passes = "xegpu-blocking,xegpu-propagate-layout,xegpu-subgroup-distribute"
    theirs = mlir_opt(
        opt(text, "xegpu-wg-to-sg-distribute"), f"--pass-pipeline=builtin.module(gpu.module({passes},canonicalize))"
    )
    x = numbers(64, 64, dtype="f2")
    assert "vector<8xf16>, vector<16xf16>, vector<8xf32>" in theirs
    np.testing.assert_array_equal(run(theirs, x, x, numbers(64, 64))[2], x @ x)


@both
def test_lanes_workgroups_and_named_barriers(backend):
    body = """%shared = memref.alloca() : M<32, 3>
    %zero = arith.constant 0 : i8
    %two = arith.constant 2 : i8
    %one = arith.constant 1 : i32
    %width = arith.constant 16 : i32
    %last = arith.constant 31 : index
    %me = gpu.thread_id x
    %row = gpu.block_id y
    %x = memref.load %A[%row, %me] : M<2x32>
    %sum = gpu.subgroup_reduce add %x cluster(size = 4) : (f32) -> f32
    %next, %valid = gpu.shuffle down %x, %one, %width : f32
    %y = arith.select %valid, %next, %sum : f32
    memref.store %y, %shared[%me] : M<32, 3>
    xegpu.alloc_nbarrier 1
    %barrier = xegpu.init_nbarrier %zero, %two : i8, i8 -> !xegpu.nbarrier
    xegpu.fence memory_kind = slm, fence_scope = workgroup
    xegpu.nbarrier_arrive %barrier : !xegpu.nbarrier
    xegpu.nbarrier_wait %barrier : !xegpu.nbarrier
    %other = arith.subi %last, %me : index
    %z = memref.load %shared[%other] : M<32, 3>
    memref.store %z, %A[%row, %me] : M<2x32>"""
    x = numbers(2, 2, 16)
    want = np.concatenate([x[..., 1:], x[..., 12:].sum(-1, keepdims=True)], -1).reshape(2, 32)[:, ::-1]
    (got,) = run(kernel("%A: M<2x32>", body, TWO), x.reshape(2, 32), backend=backend, workgroups=(1, 2))
    np.testing.assert_array_equal(got, want)


@both
def test_lanes_that_loop_for_different_times(backend):
    body = """%c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c8 = arith.constant 8 : index
    %me = gpu.global_id x
    %bytes = memref.alloca() : M<32xi8>
    %own = memref.view %bytes[%c8][] : M<32xi8> to M<2xf16>
    %end = affine.min affine_map<(d0) -> (d0, 20)>(%me)
    %first = vector.load %A[%me, %c0] : M<32x2xf16>, V<2xf16>
    %r:2 = scf.while (%i = %c0, %x = %first) : (index, V<2xf16>) -> (index, V<2xf16>) {
      %going = arith.cmpi slt, %i, %end : index
      scf.condition(%going) %i, %x : index, V<2xf16>
    } do {
    ^bb0(%i: index, %x: V<2xf16>):
      %j = arith.addi %i, %c1 : index
      %y = arith.addf %x, %first : V<2xf16>
      scf.yield %j, %y : index, V<2xf16>
    }
    vector.store %r#1, %own[%c0] : M<2xf16>, V<2xf16>
    %same = memref.view %bytes[%c8][] : M<32xi8> to M<1xi32>
    %word = vector.load %same[%c0] : M<1xi32>, V<1xi32>
    %back = vector.bitcast %word : V<1xi32> to V<2xf16>
    %unset = ub.poison : V<1x2xf16>
    %row = vector.insert %back, %unset[0] : V<2xf16> into V<1x2xf16>
    vector.store %row, %A[%me, %c0] : M<32x2xf16>, V<1x2xf16>"""
    x, text = numbers(32, 2, dtype="f2"), kernel("%A: M<32x2xf16>", body)
    want = x * (1 + np.arange(32).clip(0, 20))[:, None]
    np.testing.assert_array_equal(run(opt(text, generic=True), x, backend=backend, workgroups=(2,))[0], want)


@pytest.mark.parametrize("dtype", ["f32", "f16", "i8"])
def test_scalar_ops_in_opencl_give_what_the_simulator_does(dtype):
    floats, lines = dtype != "i8", []
    for name, syntax in SYNTAX.items():
        plain = re.match(r"(\$\S+ , )?%x( ,| \?| +\{)", syntax.text) and " to " not in syntax.text
        if (
            is_scalar_op(name)
            and re.match("arith|math.(?!.powi|isnormal)", name)
            and plain
            and ("fastmath" in syntax.kinds) == floats
        ):
            for word in syntax.kinds["predicate"].starts.split("|")[1:] if "cmp" in name else [""]:
                i, truth = len(lines), bool(re.search(r"cmp|\.is", name))
                line = f"%r{i} = {name} {word}{word and ','} {', '.join(f'%{g}' for g in syntax.groups)} : {dtype}\n"
                line += f"%w{i} = arith.{'uitofp' if floats else 'extsi'} %r{i} : i1 to {dtype}\n" * truth
                lines.append(
                    f"{line}%i{i} = arith.constant {i} : index\nmemref.store %{'rw'[truth]}{i}, %B[%i{i}, %me] : OUT"
                )
    loads = [
        f"%{n}_at = arith.constant {i} : index\n%{n} = memref.load %A[%{n}_at, %me] : IN" for i, n in enumerate("xyz")
    ]
    text = "\n".join(["%me = gpu.lane_id", *loads, *lines])
    types = {"IN": f"M<3x16x{dtype}>", "OUT": f"M<{len(lines)}x16x{dtype}>"}
    text = kernel(*(re.sub("IN|OUT", lambda found: types[found[0]], part) for part in ("%A: IN, %B: OUT", text)))
    x = np.array([np.arange(-8, 8) * (0.5 if floats else 15), np.arange(16) % 7 + 1, np.arange(16)])
    x = x.astype({"f32": "f4", "f16": "f2", "i8": "i1"}[dtype])
    x[1, 3] = np.nan if floats else 1
    args = x, np.zeros((len(lines), 16), x.dtype)
    np.testing.assert_allclose(
        run(text, *args, backend="opencl")[1], run(text, *args)[1], rtol=2e-3 if dtype == "f16" else 1e-5
    )


@both
@pytest.mark.parametrize(
    "body, message",
    [
        (
            "%d = xegpu.create_nd_tdesc %A : M<16> -> D<16, B<boundary_check = false>>\n"
            "%x = xegpu.load_nd %d[1] : D<16, B<boundary_check = false>> -> V<16>\n"
            "xegpu.store_nd %x, %d[0] : V<16>, D<16, B<boundary_check = false>>",
            "in.mlir:4:6: xegpu.load_nd.* out of bounds",
        ),
        (
            "%at = arith.constant dense<-1> : V<16xindex>\n%m = vector.constant_mask [1] : V<16xi1>\n"
            "%x = arith.constant dense<0.0> : V<16>\nxegpu.store %x, %A[%at], %m : V<16>, M<16>, V<16xindex>, V<16xi1>",
            "in.mlir:6:1: xegpu.store.* out of bounds",
        ),
    ],
)
def test_an_access_out_of_bounds_is_reported(backend, body, message):
    with pytest.raises(sw.ShardingError, match=message):
        run(kernel("%A: M<16>", body), numbers(16), backend=backend)


@pytest.mark.parametrize(
    "body, how, message",
    [
        (
            f"{ROW}xegpu.store_nd %x, %d[0] : V<16>, D<16>",
            {"subgroups": 2},
            "element 0 of argument 0: subgroup 0 .* subgroup 1",
        ),
        (f"{ROW}xegpu.store_nd %x, %d[3] : V<16>, D<16>", {"workgroups": (2,)}, "two owners write element 3"),
        (f"{ROW}%me = gpu.lane_id\nxegpu.store_nd %x, %d[0] : V<16>, D<16>", {}, "two owners .* lane 0 .* lane 1"),
        (
            "%me = gpu.subgroup_id : index\n%odd = arith.index_cast %me : index to i1\nscf.if %odd { gpu.barrier }",
            {"subgroups": 2},
            "subgroup 1 .* waits here for others that never come",
        ),
    ],
)
def test_the_simulator_reports(body, how, message):
    with pytest.raises(sw.ShardingError, match=message):
        run(kernel("%A: M<16>", body), numbers(16), **how)


def test_writes_that_a_barrier_orders_are_no_race():
    store = "scf.if %{} {{ xegpu.store_nd %x, %d[0] : V<16>, D<16> }}"
    body = f"""{ROW}%me = gpu.subgroup_id : index
    %c0 = arith.constant 0 : index
    %first = arith.cmpi eq, %me, %c0 : index
    %second = arith.cmpi ne, %me, %c0 : index
    {store.format("first")}\ngpu.barrier\n{store.format("second")}"""
    np.testing.assert_array_equal(run(kernel("%A: M<16>", body, TWO), numbers(16))[0], 1)
    with pytest.raises(sw.ShardingError, match="two owners"):
        run(kernel("%A: M<16>", body.replace("gpu.barrier", ""), TWO), numbers(16))


@both
def test_a_dpas_that_feeds_another_under_a_condition_from_memory(backend):
    body = """%c0 = arith.constant 0 : index
    %d = xegpu.create_nd_tdesc %A : M<16x16> -> D<8x16>
    %e = xegpu.create_nd_tdesc %A : M<16x16> -> D<16x16>
    %x = xegpu.load_nd %d[0, 0] : D<8x16> -> V<8x16>
    %y = xegpu.load_nd %e[0, 0] : D<16x16> -> V<16x16>
    %twice = memref.load %F[%c0] : M<1xi1>
    %r = scf.if %twice -> V<8x16> {
      %p = xegpu.dpas %x, %y : V<8x16>, V<16x16> -> V<8x16>
      %q = xegpu.dpas %p, %y : V<8x16>, V<16x16> -> V<8x16>
      scf.yield %q : V<8x16>
    } else { scf.yield %x : V<8x16> }
    xegpu.store_nd %r, %d[8, 0] : V<8x16>, D<8x16>"""
    x, text = numbers(16, 16), after_each_pass(kernel("%A: M<16x16>, %F: M<1xi1>", body))[-1]
    np.testing.assert_array_equal(run(text, x, [True], backend=backend)[0][8:], x[:8] @ x @ x)


def test_a_dpas_of_any_shape_is_padded_to_the_hardwares():
    shapes = {"a": "<5x7>", "b": "<7x3>", "c": "<5x3>"}
    lines = [f"%{n} = xegpu.create_nd_tdesc %{n.upper()} : M{s} -> D{s}" for n, s in shapes.items()]
    lines += [f"%{n}{n} = xegpu.load_nd %{n}[0, 0] : D{s} -> V{s}" for n, s in shapes.items()]
    lines += ["%z = xegpu.dpas %aa, %bb, %cc : V<5x7>, V<7x3>, V<5x3> -> V<5x3>"]
    lines += ["xegpu.store_nd %z, %c[0, 0] : V<5x3>, D<5x3>"]
    text = after_each_pass(kernel("%A: M<5x7>, %B: M<7x3>, %C: M<5x3>", "\n".join(lines)))[-1]
    x, y, z = numbers(5, 7), numbers(7, 3), numbers(5, 3)
    np.testing.assert_array_equal(run(text, x, y, z, chip="pvc")[2], x @ y + z)
