"""Functions in MLIR's own dialects: their arguments, body, results, and what NumPy gives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view


class Case(NamedTuple):
    """What `tests.support.mlir.function` takes, and the same function in NumPy."""

    args: list[str]
    body: str
    results: list[str]
    reference: Callable  # gives a list if there are several results
    rest: str


CASES: dict[str, Case] = {}


def case(name, args, body, results, reference, rest=""):
    CASES[name] = Case(args.split(), body, results.split(), reference, rest)


def generic(maps, kinds, ins, outs, body):
    """Return a `linalg.generic`. `kinds` has a letter for each loop, which is a capital for a reduction."""
    loops = ", ".join(kinds.lower())
    map_texts = ", ".join(f"affine_map<({loops}) -> ({exprs})>" for exprs in maps)
    iterators = ", ".join('"reduction"' if kind.isupper() else '"parallel"' for kind in kinds)
    inputs = f"ins({ins})" if ins else ""
    types = outs.partition(":")[2]
    return (
        f"linalg.generic {{indexing_maps = [{map_texts}], iterator_types = [{iterators}]}} "
        f"{inputs} outs({outs}) {{\n^bb0{body}\n}} -> ({types})"
    )


def reduction_case(op, dtype, ufunc, view=None):
    """Add the reduction of rows by an arith op. NumPy does that with `ufunc`, reading the bits as `view`."""

    def reference(a, b):
        read_as = view or a.dtype
        reduced = ufunc(ufunc.reduce(a.view(read_as), 1), b.view(read_as))
        return reduced.astype(read_as).view(a.dtype)

    body = f"(%x: {dtype}, %y: {dtype}): %z = arith.{op} %x, %y : {dtype}\nlinalg.yield %z : {dtype}"
    text = generic(["i, j", "i"], "iJ", f"%a : <4x7x{dtype}>", f"%b : <4x{dtype}>", body)
    case(f"{op} of {dtype}", f"<4x7x{dtype}> <4x{dtype}>", f"%r0 = {text}", f"<4x{dtype}>", reference)


def separable_convolution(x, depthwise, bias, pointwise, shift):
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)]), 3, 1)
    first = np.einsum("nhwct,tcm->nhwcm", windows, depthwise[:, 0]).reshape(2, 9, 4, 10) + bias
    second = first[:, ::2] @ pointwise[:, 0, 0].T + shift
    return [first, sliding_window_view(second, (2, 2), (1, 2)).max((-1, -2))]


def grown(x):
    """The second of the while loops."""
    while (total := x.sum(0, keepdims=True))[0, 2] < 50:
        x = x + total + 1
    return total, x


reduction_case("mulf", "f32", np.multiply)
reduction_case("maxnumf", "f32", np.fmax)
reduction_case("minimumf", "f32", np.minimum)
reduction_case("maxui", "i32", np.maximum, view="u4")
reduction_case("minsi", "i32", np.minimum)
reduction_case("andi", "i32", np.bitwise_and)
reduction_case("xori", "i32", np.bitwise_xor)
reduction_case("addi", "i1", np.bitwise_xor)

case(
    "matmul",
    "<7x10> <10x6> <7x6>",
    "%r0 = linalg.matmul ins(%a, %b : <7x10>, <10x6>) outs(%c : <7x6>) -> <7x6>",
    "<7x6>",
    lambda a, b, c: a @ b + c,
)
case(
    "an argument used twice and an unused one",
    "<6x6> <5>",
    "%r0 = linalg.matmul ins(%a, %a : <6x6>, <6x6>) outs(%a : <6x6>) -> <6x6>",
    "<6x6>",
    lambda a, _: a @ a + a,
)
case(
    "sum of exponentials",
    "<5x2> <5>",
    "%r0 = "
    + generic(
        ["i, j", "i"],
        "iJ",
        "%a : <5x2>",
        "%b : <5>",
        "(%x: f32, %y: f32): %e = math.exp %x : f32\n%z = arith.addf %y, %e : f32\nlinalg.yield %z : f32",
    ),
    "<5>",
    lambda a, b: np.exp(a).sum(1) + b,
)
case(
    "a reduction in order",
    "<4x6> <4>",
    "%r0 = "
    + generic(
        ["i, j", "i"],
        "iJ",
        "%a : <4x6>",
        "%b : <4>",
        "(%x: f32, %y: f32): %z = arith.subf %x, %y : f32\nlinalg.yield %z : f32",
    ),
    "<4>",
    lambda a, b: b + (a * [-1, 1, -1, 1, -1, 1]).sum(1),
)
case(
    "index and captures",
    "<7x6> <7> f32",
    "%r0 = "
    + generic(
        ["i, j"],
        "ij",
        "",
        "%a : <7x6>",
        """(%y: f32): %i = linalg.index 0 : index
        %j = linalg.index 1 : index
        %x = tensor.extract %b[%i] : <7>
        %k = arith.index_cast %j : index to i32
        %l = arith.sitofp %k : i32 to f32
        %z = math.fma %x, %l, %c : f32
        linalg.yield %z : f32""",
    ),
    "<7x6>",
    lambda a, b, c: b[:, None] * np.arange(6) + c,
)
case(
    "a diagonal, a reversal and a shift",
    "<6x6> <6> <9> <6x6x6>",
    "%r0 = "
    + generic(
        ["i, i", "5 - j", "k + 3", "i, j, k"],
        "ijk",
        "%a, %b, %c : <6x6>, <6>, <9>",
        "%d : <6x6x6>",
        "(%x: f32, %y: f32, %z: f32, %w: f32): %v = math.fma %x, %y, %z : f32\nlinalg.yield %v : f32",
    ),
    "<6x6x6>",
    lambda a, b, c, _: np.outer(np.diag(a), b[::-1])[..., None] + c[3:],
)
case(
    "convolution",
    "<2x17x9x2> <3x2x2x3> <2x8x7x3>",
    """%r0 = linalg.conv_2d_nhwc_hwcf {strides = dense<[2, 1]> : <2xi64>, dilations = dense<[1, 2]> : <2xi64>}
    ins(%a, %b : <2x17x9x2>, <3x2x2x3>) outs(%c : <2x8x7x3>) -> <2x8x7x3>""",
    "<2x8x7x3>",
    lambda a, b, c: c + np.einsum("nhwcij,ijcf->nhwf", sliding_window_view(a, (3, 3), (1, 2))[:, ::2, ..., ::2], b),
)
case(
    "pooling",
    "<1x14x2> <5> <1x10x2>",
    "%r0 = linalg.pooling_nwc_max ins(%a, %b : <1x14x2>, <5>) outs(%c : <1x10x2>) -> <1x10x2>",
    "<1x10x2>",
    lambda a, _, c: np.maximum(c, sliding_window_view(a, 5, 1).max(-1)),
)
case(
    "fill, transpose, broadcast, reduce and map",
    "<5x6> f32",
    """%e = tensor.empty() : <6x5>
    %t = linalg.transpose ins(%a : <5x6>) outs(%e : <6x5>) permutation = [1, 0]
    %v = tensor.empty() : <6>
    %z = linalg.fill ins(%b : f32) outs(%v : <6>) -> <6>
    %r1 = linalg.reduce { arith.addf } ins(%t : <6x5>) outs(%z : <6>) dimensions = [1]
    %w = linalg.broadcast ins(%r1 : <6>) outs(%e : <6x5>) dimensions = [1]
    %r0 = linalg.map { arith.subf } ins(%t, %w : <6x5>, <6x5>) outs(%e : <6x5>)""",
    "<6x5> <6>",
    lambda a, b: [a.T - (a.sum(0) + b)[:, None], a.sum(0) + b],
)
case(
    "softmax",
    "<5x7>",
    "%r0 = linalg.softmax dimension(1) ins(%a : <5x7>) outs(%a : <5x7>) -> <5x7>",
    "<5x7>",
    lambda a: scipy.special.softmax(a, 1),
)
case(
    "tosa",
    "<2x5x7> <2x7x4> <1x5x1>",
    """%z = "tosa.const"() <{values = dense<0.0> : <1>}> : () -> <1>
    %m = tosa.matmul %a, %b, %z, %z : (<2x5x7>, <2x7x4>, <1>, <1>) -> <2x5x4>
    %s = tosa.add %m, %c : (<2x5x4>, <1x5x1>) -> <2x5x4>
    %r0 = tosa.reduce_sum %s {axis = 1 : i32} : (<2x5x4>) -> <2x1x4>
    %r1 = tosa.reduce_max %a {axis = 2 : i32, nan_mode = IGNORE} : (<2x5x7>) -> <2x5x1>
    %t = tosa.transpose %a {perms = array<i32: 2, 0, 1>} : (<2x5x7>) -> <7x2x5>
    %r2 = tosa.argmax %t {axis = 0 : i32} : (<7x2x5>) -> <2x5xi32>""",
    "<2x1x4> <2x5x1> <2x5xi32>",
    lambda a, b, c: [(a @ b + c).sum(1, keepdims=True), a.max(2, keepdims=True), a.argmax(2)],
)
case(
    "arith and constants",
    "<5x2>",
    """%k = arith.constant dense<[[0., 1.], [2., 3.], [4., 5.], [6., 7.], [8., 9.]]> : <5x2>
    %r1 = arith.constant dense<2.5> : <5x2>
    %p = arith.cmpf olt, %a, %r1 : <5x2>
    %e = math.exp %a : <5x2>
    %r0 = arith.select %p, %k, %e : <5x2xi1>, <5x2>""",
    "<5x2> <5x2>",
    lambda a: [np.where(a < 2.5, np.arange(10).reshape(5, 2), np.exp(a)), np.full((5, 2), 2.5)],
)
case(
    "slices",
    "<19x6> <17x6>",
    """%r0 = tensor.extract_slice %a[1, 0] [17, 6] [1, 1] : <19x6> to <17x6>
    %r1 = tensor.extract_slice %a[2, 3] [6, 1] [3, 1] : <19x6> to <6>
    %r2 = tensor.insert_slice %b into %a[2, 0] [17, 6] [1, 1] : <17x6> into <19x6>
    %r3 = tensor.insert_slice %r1 into %b[4, 0] [1, 6] [1, 1] : <6> into <17x6>""",
    "<17x6> <6> <19x6> <17x6>",
    lambda a, b: [a[1:18], a[2::3, 3], np.vstack([a[:2], b]), np.vstack([b[:4], a[2::3, 3], b[5:]])],
)
case(
    "pad and concat",
    "<12x5> <2x5> f32",
    """%r0 = tensor.pad %a low[1, 4] high[2, 0] { ^bb0(%i: index, %j: index): tensor.yield %c : f32 } : <12x5> to <15x9>
    %r1 = tensor.concat dim(0) %b, %a, %b : (<2x5>, <12x5>, <2x5>) -> <16x5>
    %r2 = tensor.splat %c : <7x2>""",
    "<15x9> <16x5> <7x2>",
    lambda a, b, c: [np.pad(a, [(1, 2), (4, 0)], constant_values=c), np.vstack([b, a, b]), np.full((7, 2), c)],
)
case(
    "reshapes",
    "<12x7> <2x6x5>",
    """%r0 = tensor.expand_shape %a [[0, 1], [2, 3]] output_shape [6, 2, 1, 7] : <12x7> into <6x2x1x7>
    %r1 = tensor.collapse_shape %b [[0, 1], [2]] : <2x6x5> into <12x5>
    %s = tosa.const_shape {values = dense<[1, 6, 2, 5, 1]> : <5xindex>} : () -> !tosa.shape<5>
    %r2 = tosa.reshape %b, %s : (<2x6x5>, !tosa.shape<5>) -> <1x6x2x5x1>
    %t = arith.constant dense<84> : <1xindex>
    %r3 = tensor.reshape %a(%t) : (<12x7>, <1xindex>) -> <84>""",
    "<6x2x1x7> <12x5> <1x6x2x5x1> <84>",
    lambda a, b: [a.reshape(6, 2, 1, 7), b.reshape(12, 5), b.reshape(1, 6, 2, 5, 1), a.ravel()],
)
case(
    "a loop and a branch",
    "<5x6> <6x6> i1",
    """%c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %z = arith.constant dense<0.0> : <5x6>
    %r0 = scf.for %i = %c0 to %c2 step %c1 iter_args(%x = %a) -> <5x6> {
      %y = linalg.matmul ins(%x, %b : <5x6>, <6x6>) outs(%z : <5x6>) -> <5x6>
      %row = tensor.extract_slice %b[%i, 0] [1, 6] [1, 1] : <6x6> to <1x6>
      %s = tosa.add %y, %row : (<5x6>, <1x6>) -> <5x6>
      scf.yield %s : <5x6>
    }
    %r1 = scf.if %c -> <5x6> { %n = arith.negf %a : <5x6>
      scf.yield %n : <5x6> } else { scf.yield %r0 : <5x6> }""",
    "<5x6> <5x6>",
    lambda a, b, c: [r := (a @ b + b[0]) @ b + b[1], -a if c else r],
)
case(
    "while loops",
    "<5x6> <6x6>",
    """%c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %z = arith.constant dense<0.0> : <5x6>
    %r0, %n = scf.while (%x = %a, %i = %c0) : (<5x6>, index) -> (<5x6>, index) {
      %go = arith.cmpi ult, %i, %c2 : index
      scf.condition(%go) %x, %i : <5x6>, index
    } do {
    ^bb0(%x: <5x6>, %i: index):
      %y = linalg.matmul ins(%x, %b : <5x6>, <6x6>) outs(%z : <5x6>) -> <5x6>
      %j = arith.addi %i, %c1 : index
      scf.yield %y, %j : <5x6>, index
    }
    %limit = arith.constant 50.0 : f32
    %one = arith.constant dense<1.0> : <5x6>
    %r1, %r2 = scf.while (%x = %a) : (<5x6>) -> (<1x6>, <5x6>) {
      %y = math.absf %x : <5x6>
      %s = tosa.reduce_sum %y {axis = 0 : i32} : (<5x6>) -> <1x6>
      %e = tensor.extract %s[%c0, %c2] : <1x6>
      %go = arith.cmpf olt, %e, %limit : f32
      scf.condition(%go) %s, %y : <1x6>, <5x6>
    } do {
    ^bb0(%s: <1x6>, %y: <5x6>):
      %t = tosa.add %y, %s : (<5x6>, <1x6>) -> <5x6>
      %u = arith.addf %t, %one : <5x6>
      scf.yield %u : <5x6>
    }""",
    "<5x6> <1x6> <5x6>",
    lambda a, b: [a @ b @ b, *grown(abs(a))],
)
case(
    "generate",
    "<5> <?x3>",
    """%r0 = tensor.generate {
    ^bb0(%i: index, %j: index):
      %x = tensor.extract %a[%i] : <5>
      %k = arith.index_cast %j : index to i32
      %y = arith.sitofp %k : i32 to f32
      %z = arith.mulf %x, %y : f32
      tensor.yield %z : f32
    } : <5x7>
    %c0 = arith.constant 0 : index
    %n = tensor.dim %b, %c0 : <?x3>
    %r1 = tensor.generate %n, %n {
    ^bb0(%i: index, %j: index, %k: index):
      %m = arith.addi %j, %k : index
      tensor.yield %m : index
    } : <?x?x7xindex>""",
    "<5x7> <?x?x7xindex>",
    lambda a, _: [a[:, None] * np.arange(7), np.indices((12, 12, 7))[1:].sum(0)],
)
case(
    "tosa's slice and pad",
    "<13x7> <1>",
    """%start = tosa.const_shape {values = dense<[2, 1]> : <2xindex>} : () -> !tosa.shape<2>
    %size = tosa.const_shape {values = dense<[10, 6]> : <2xindex>} : () -> !tosa.shape<2>
    %r0 = tosa.slice %a, %start, %size : (<13x7>, !tosa.shape<2>, !tosa.shape<2>) -> <10x6>
    %edges = tosa.const_shape {values = dense<[1, 2, 0, 3]> : <4xindex>} : () -> !tosa.shape<4>
    %r1 = tosa.pad %a, %edges, %b : (<13x7>, !tosa.shape<4>, <1>) -> <16x10>""",
    "<10x6> <16x10>",
    lambda a, b: [a[2:12, 1:], np.pad(a, [(1, 2), (0, 3)], constant_values=b[0])],
)
case(
    "tosa's windows",
    "<2x9x4x5> <3x1x5x2> <10> <7x1x1x10> <1>",
    """%z = "tosa.const"() <{values = dense<0.0> : <1>}> : () -> <1>
    %r0 = tosa.depthwise_conv2d %a, %b, %c, %z, %z {acc_type = f32, dilation = array<i64: 1, 1>,
      pad = array<i64: 1, 1, 0, 0>, stride = array<i64: 1, 1>}
      : (<2x9x4x5>, <3x1x5x2>, <10>, <1>, <1>) -> <2x9x4x10>
    %y = tosa.conv2d %r0, %d, %e, %z, %z {acc_type = f32, dilation = array<i64: 1, 1>, pad = array<i64: 0, 0, 0, 0>,
      stride = array<i64: 2, 1>} : (<2x9x4x10>, <7x1x1x10>, <1>, <1>, <1>) -> <2x5x4x7>
    %r1 = tosa.max_pool2d %y {kernel = array<i64: 2, 2>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 1>,
      nan_mode = IGNORE} : (<2x5x4x7>) -> <2x4x3x7>""",
    "<2x9x4x10> <2x4x3x7>",
    separable_convolution,
)
case(
    "calls",
    "<7x6>",
    "%x = call @plain(%a) : (<7x6>) -> <7x6>\n%r0 = call @tagged(%x) : (<7x6>) -> <7x6>",
    "<7x6>",
    lambda a: -abs(a),
    """func.func private @plain(%x: <7x6>) -> <7x6> { %y = math.absf %x : <7x6>
      return %y : <7x6> }
    func.func private @tagged(%x: <7x6>) -> <7x6> {
      %s = shard.sharding @g split_axes = [[1], [0]] halo_sizes = [1, 0, 1, 2] : !shard.sharding
      %t = shard.shard %x to %s : <7x6>
      %y = arith.negf %t : <7x6>
      return %y : <7x6> }""",
)
case(
    "dynamic extents",
    "<?x6> <6x?>",
    """%c0 = arith.constant 0 : index
    %r1 = tensor.dim %a, %c0 : <?x6>
    %one = arith.constant 1.0 : f32
    %e = tensor.empty(%r1, %r1) : <?x?>
    %z = linalg.fill ins(%one : f32) outs(%e : <?x?>) -> <?x?>
    %r0 = linalg.matmul ins(%a, %b : <?x6>, <6x?>) outs(%z : <?x?>) -> <?x?>""",
    "<?x?> index",
    lambda a, b: [a @ b + 1, len(a)],
)
