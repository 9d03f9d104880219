"""The indexing maps and the scalar bodies that the names of linalg's ops stand for.

The maps of a contraction, a convolution or a pooling are written as in einsum, with a letter for each loop. Those of
the last two follow from the layouts in the op's name.

>>> loop_letters("conv_1d_nwc_wcf")
Letters(input='nwc', filter='Wcf', output='nwf')
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from xdsl.ir.affine import AffineDimExpr, AffineExpr

from shardwright.core.ir import Builder, Region, Type, Value
from shardwright.core.ir.types import bits, is_complex, is_float
from shardwright.mlir.asm.literals import constant_array, make_constant, parse_affine_map
from shardwright.mlir.asm.places import require

IndexingMap = tuple[AffineExpr, ...]  # for each dimension of an operand, its index in terms of the loops
_Attributes = Mapping[str, Any]


class Indexing(NamedTuple):
    loop_count: int
    maps: tuple[IndexingMap, ...]  # for each operand


class Letters(NamedTuple):
    """The loop that indexes each dimension of two inputs and the output. A capital is a loop over a window."""

    input: str
    filter: str
    output: str


class _Arithmetic(NamedTuple):
    """The op that computes a binary function on each kind of element."""

    floats: str
    integers: str
    booleans: str


CONTRACTIONS = {
    "matmul": Letters("mk", "kn", "mn"),
    "matmul_transpose_a": Letters("km", "kn", "mn"),
    "matmul_transpose_b": Letters("mk", "nk", "mn"),
    "quantized_matmul": Letters("mk", "kn", "mn"),
    "batch_matmul": Letters("bmk", "bkn", "bmn"),
    "batch_matmul_transpose_a": Letters("bkm", "bkn", "bmn"),
    "batch_matmul_transpose_b": Letters("bmk", "bnk", "bmn"),
    "quantized_batch_matmul": Letters("bmk", "bkn", "bmn"),
    "batch_reduce_matmul": Letters("bmk", "bkn", "mn"),
    "matvec": Letters("mk", "k", "m"),
    "vecmat": Letters("k", "kn", "n"),
    "batch_matvec": Letters("bmk", "bk", "bm"),
    "batch_vecmat": Letters("bk", "bkn", "bn"),
    "dot": Letters("k", "k", ""),
    "mmt4d": Letters("mkac", "nkbc", "mnab"),
    "batch_mmt4d": Letters("zmkac", "znkbc", "zmnab"),
}
WINDOWED = """conv_1d conv_2d conv_3d conv_1d_ncw_fcw conv_1d_nwc_wcf conv_2d_nchw_fchw conv_2d_nchw_fchw_q
conv_2d_ngchw_fgchw conv_2d_ngchw_gfchw conv_2d_ngchw_gfchw_q conv_2d_nhwc_fhwc conv_2d_nhwc_fhwc_q conv_2d_nhwc_hwcf
conv_2d_nhwc_hwcf_q conv_2d_nhwgc_gfhwc conv_2d_nhwgc_gfhwc_q conv_3d_ncdhw_fcdhw conv_3d_ndhwc_dhwcf
conv_3d_ndhwc_dhwcf_q depthwise_conv_1d_ncw_cw depthwise_conv_1d_nwc_wc depthwise_conv_1d_nwc_wcm
depthwise_conv_2d_nchw_chw depthwise_conv_2d_nhwc_hwc depthwise_conv_2d_nhwc_hwc_q depthwise_conv_2d_nhwc_hwcm
depthwise_conv_2d_nhwc_hwcm_q depthwise_conv_3d_ncdhw_cdhw depthwise_conv_3d_ndhwc_dhwc depthwise_conv_3d_ndhwc_dhwcm
pooling_nchw_max pooling_nchw_sum pooling_ncw_max pooling_ncw_sum pooling_ndhwc_max pooling_ndhwc_min pooling_ndhwc_sum
pooling_nhwc_max pooling_nhwc_max_unsigned pooling_nhwc_min pooling_nhwc_min_unsigned pooling_nhwc_sum pooling_nwc_max
pooling_nwc_max_unsigned pooling_nwc_min pooling_nwc_min_unsigned pooling_nwc_sum"""
UNARY = "exp log abs ceil floor negf reciprocal round sqrt rsqrt square tanh erf"
POINTWISE = f"{UNARY} add sub mul div div_unsigned max min powf select fill copy"

_COPYING = ("fill", "copy", "transpose", "broadcast")
_BINARY = {
    "add": _Arithmetic("arith.addf", "arith.addi", "arith.ori"),
    "sub": _Arithmetic("arith.subf", "arith.subi", "arith.subi"),
    "mul": _Arithmetic("arith.mulf", "arith.muli", "arith.andi"),
    "div": _Arithmetic("arith.divf", "arith.divsi", "arith.divsi"),
    "div_unsigned": _Arithmetic("arith.divf", "arith.divui", "arith.divui"),
    "max_signed": _Arithmetic("arith.maximumf", "arith.maxsi", "arith.maxsi"),
    "min_signed": _Arithmetic("arith.minimumf", "arith.minsi", "arith.minsi"),
    "max_unsigned": _Arithmetic("arith.maximumf", "arith.maxui", "arith.maxui"),
    "min_unsigned": _Arithmetic("arith.minimumf", "arith.minui", "arith.minui"),
    "powf": _Arithmetic("math.powf", "math.powf", "math.powf"),
}
# What the `kind` of linalg.elementwise, and the `fun` of the older elemwise ops, may be.
FUNCTIONS = f"{UNARY} {' '.join(_BINARY)} select"
# The function that a name stands for, where that is not the name itself. The elemwise ops may give another.
_FUNCTION_OF_NAME = {
    "max": "max_signed",
    "min": "min_signed",
    "sum": "add",
    "elemwise_unary": "exp",
    "elemwise_binary": "add",
}


# Indexing maps


def projection(loops: Iterable[int]) -> IndexingMap:
    """Return the map that indexes each dimension by one loop."""
    return tuple(map(AffineDimExpr, loops))


def parse_maps(texts: Sequence[str], loop_count: int) -> tuple[IndexingMap, ...]:
    maps = [parse_affine_map(text) for text in texts]
    for map in maps:
        require(map.num_dims == loop_count and not map.num_symbols, f"each map needs {loop_count} loops and no symbol.")
    return tuple(map.results for map in maps)


def loop_letters(name: str) -> Letters:
    """Return the letters of an op of `CONTRACTIONS` or `WINDOWED`."""
    if name in CONTRACTIONS:
        return CONTRACTIONS[name]
    layouts = re.findall(r"_([ndhwcgfm]{2,})(?=_|$)", name)
    if not layouts:  # conv_1d, conv_2d and conv_3d have only spatial dimensions.
        rank = int(name.removeprefix("conv_").removesuffix("d"))
        layouts = ["dhw"[-rank:]]
    input = layouts[0]
    # Where the name has no second layout, the window has neither a batch nor channels.
    filter = layouts[1] if len(layouts) > 1 else re.sub("[nc]", "", input)
    if "f" in filter:
        output = input.replace("c", "f")
    elif "m" in filter:  # a depthwise convolution's channel multiplier
        output = input + "m"
    else:
        output = input
    return Letters(input, re.sub("[dhw]", lambda letter: letter[0].upper(), filter), output)


def named_indexing(name: str, attrs: _Attributes, types: Sequence[Type]) -> Indexing:
    """Return the loops and maps of `linalg.<name>` on operands of `types`, of which the last is the output."""
    if "indexing_maps" in attrs:
        texts = attrs["indexing_maps"]
        require(texts, "its indexing_maps are empty. Give one for each operand.")
        loop_count = parse_affine_map(texts[0]).num_dims
        return Indexing(loop_count, parse_maps(texts, loop_count))
    if name in CONTRACTIONS or name in WINDOWED.split():
        return _indexing_from_letters(name, attrs, len(types))

    rank = types[-1].rank
    maps = [projection(range(rank)) if type.rank else () for type in types]
    if name == "transpose":
        order = attrs["permutation"]
        require(sorted(order) == list(range(rank)), f"its permutation must have each of 0 to {rank - 1} once.")
        maps[0] = projection(order.index(dim) for dim in range(rank))
    elif name == "broadcast":
        maps[0] = projection(dim for dim in range(rank) if dim not in attrs["dimensions"])
    return Indexing(rank, tuple(maps))


def _indexing_from_letters(name: str, attrs: _Attributes, operand_count: int) -> Indexing:
    letters = loop_letters(name)
    # Maps that the op brings number the loops of a matmul as batch, m, n, k.
    first = "b" if name == "batch_reduce_matmul" else ""
    loops = list(dict.fromkeys(first + letters.output + letters.filter + letters.input))

    def map_of(word: str) -> IndexingMap:
        return projection(loops.index(letter) for letter in word)

    # Along a spatial dimension, the input's index is position * stride + offset in the window * dilation.
    input_map = list(map_of(letters.input))
    window = [letter for letter in letters.filter if letter.isupper()]
    strides = _window_steps(attrs, "strides", len(window))
    dilations = _window_steps(attrs, "dilations", len(window))
    for letter, stride, dilation in zip(window, strides, dilations, strict=True):
        dim = letters.input.index(letter.lower())
        input_map[dim] = input_map[dim] * stride + AffineDimExpr(loops.index(letter)) * dilation

    zero_point_maps = [()] * (operand_count - 3)
    return Indexing(len(loops), (tuple(input_map), map_of(letters.filter), *zero_point_maps, map_of(letters.output)))


def _window_steps(attrs: _Attributes, key: str, count: int) -> list[int]:
    if key not in attrs:
        return [1] * count
    steps = constant_array(attrs[key]).ravel()
    require(len(steps) == count and min(steps, default=1) > 0, "give each window a positive step.")
    return [int(step) for step in steps]


# Bodies


def named_body(name: str, attrs: _Attributes, types: Sequence[Type]) -> Region:
    """Return the region that takes an element of each operand of `linalg.<name>`, and gives the output's new one."""
    elements = [Type.scalar(type.dtype) for type in types]
    return Builder().region(elements, lambda b, *args: [_emit_body(b, name, attrs, args)])


def _emit_body(b: Builder, name: str, attrs: _Attributes, args: Sequence[Value]) -> Value:
    *ins, out = args
    function = attrs.get("kind") or attrs.get("fun") or _FUNCTION_OF_NAME.get(name, name)
    is_unsigned = name.endswith("_unsigned") or attrs.get("cast") == "cast_unsigned"
    is_quantized = name.endswith("_q") or name.startswith("quantized")
    input_count = 4 if is_quantized else _input_count(function)
    require(len(ins) == input_count, f"it needs {input_count} ins and one out.")

    if function == "select":
        return b.op("arith.select", ins, out.type)
    if name.startswith("pooling"):
        # Its second input only gives the window's shape.
        _, _, reduction = name.split("_", 2)
        x = _emit_cast(b, ins[0], out.dtype, is_unsigned)
        return _emit_binary(b, _FUNCTION_OF_NAME.get(reduction, reduction), out, x)

    ins = [_emit_cast(b, x, out.dtype, is_unsigned) for x in ins]
    if function in _COPYING:
        return ins[0]
    if input_count == 1:
        return _emit_unary(b, function, ins[0])
    if function in _BINARY:
        return _emit_binary(b, function, *ins)
    # What is left is a contraction or a convolution.
    if is_quantized:
        x, y, x_zero, y_zero = ins
        ins = [_emit_binary(b, "sub", x, x_zero), _emit_binary(b, "sub", y, y_zero)]
    return _emit_binary(b, "add", out, _emit_binary(b, "mul", *ins))


def _input_count(function: str) -> int:
    if function == "select":
        return 3
    return 1 if function in _COPYING or function in UNARY.split() else 2


def _emit_unary(b: Builder, function: str, x: Value) -> Value:
    if function == "square":
        return _emit_binary(b, "mul", x, x)
    if function == "reciprocal":
        one = b.op("arith.constant", (), x.type, value=make_constant(1, x.type))
        return _emit_binary(b, "div", one, x)
    name = {"negf": "arith.negf", "abs": "math.absf"}.get(function, f"math.{function}")
    return b.op(name, (x,), x.type)


def _emit_binary(b: Builder, function: str, x: Value, y: Value) -> Value:
    if is_complex(x.dtype):
        name = f"complex.{function}"
    elif is_float(x.dtype):
        name = _BINARY[function].floats
    elif x.dtype == "i1":
        name = _BINARY[function].booleans
    else:
        name = _BINARY[function].integers
    return b.op(name, (x, y), x.type)


def _emit_cast(b: Builder, x: Value, dtype: str, is_unsigned: bool) -> Value:
    if x.dtype == dtype:
        return x
    return b.op(_cast_name(x.dtype, dtype, is_unsigned), (x,), x.type.with_dtype(dtype))


def _cast_name(source: str, target: str, is_unsigned: bool) -> str:
    sign = "ui" if is_unsigned else "si"
    is_widening = bits(target) > bits(source)
    if is_float(source) and is_float(target):
        return "arith.extf" if is_widening else "arith.truncf"
    if is_float(source):
        return f"arith.fpto{sign}"
    if is_float(target):
        return f"arith.{sign}tofp"
    if "index" in (source, target):
        return "arith.index_cast"
    return f"arith.ext{sign}" if is_widening else "arith.trunci"
