"""Every linalg op as the generic one that it stands for: a nest of loops, a map for each operand, and a scalar body.

>>> _letters("conv_1d_nwc_wcf")
('nwc', 'Wcf', 'nwf')
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from xdsl.ir.affine import AffineDimExpr, AffineExpr

from shardwright.core.ir import Attrs, Builder, Op, Region, Type, Value
from shardwright.core.ir.types import DYNAMIC, bits, is_complex, is_float
from shardwright.mlir.asm.literals import affine_map, array, literal
from shardwright.mlir.asm.places import need
from shardwright.mlir.asm.syntax import OUTS

# So many of an op's last operands, and of its regions' last arguments, stand for values from around it.
CAPTURES = "sw.captures"

CONTRACTIONS = {
    "matmul": "mk kn mn",
    "matmul_transpose_a": "km kn mn",
    "matmul_transpose_b": "mk nk mn",
    "quantized_matmul": "mk kn mn",
    "batch_matmul": "bmk bkn bmn",
    "batch_matmul_transpose_a": "bkm bkn bmn",
    "batch_matmul_transpose_b": "bmk bnk bmn",
    "quantized_batch_matmul": "bmk bkn bmn",
    "batch_reduce_matmul": "bmk bkn mn",
    "matvec": "mk k m",
    "vecmat": "k kn n",
    "batch_matvec": "bmk bk bm",
    "batch_vecmat": "bk bkn bn",
    "dot": "k k ",
    "mmt4d": "mkac nkbc mnab",
    "batch_mmt4d": "zmkac znkbc zmnab",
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
# For floats, integers and i1.
_BINARY = {
    "add": "addf addi ori",
    "sub": "subf subi subi",
    "mul": "mulf muli andi",
    "div": "divf divsi divsi",
    "div_unsigned": "divf divui divui",
    "max_signed": "maximumf maxsi maxsi",
    "min_signed": "minimumf minsi minsi",
    "max_unsigned": "maximumf maxui maxui",
    "min_unsigned": "minimumf minui minui",
    "powf": "powf powf powf",
}
_SHORT = {"max": "max_signed", "min": "min_signed", "sum": "add"}
FUNCTIONS = f"{UNARY} {' '.join(_BINARY)} select"
POINTWISE = f"{UNARY} add sub mul div div_unsigned max min powf select fill copy"


class Structure(NamedTuple):
    """The body takes an element of each operand, then any captures, and gives the new element of each output."""

    maps: tuple[tuple[AffineExpr, ...], ...]
    reductions: tuple[bool, ...]  # for each loop
    body: Region
    outs: int

    def sizes(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        found: dict[int, int] = {}
        for exprs, shape in zip(self.maps, shapes, strict=False):
            for expr, size in zip(exprs, shape, strict=True):
                if isinstance(expr, AffineDimExpr):
                    old = found.setdefault(expr.position, size)
                    if old != size and DYNAMIC not in (old, size):
                        need(False, f"loop d{expr.position} has {old} trips in one operand and {size} in another.")
                    found[expr.position] = min(old, size)
        need(len(found) == len(self.reductions), "a loop indexes no dimension alone, so it has no size. Make it do so.")
        return [found[d] for d in range(len(found))]


def structure(op: Op) -> Structure:
    name, outs = op.name.removeprefix("linalg."), op.attr(OUTS, 0)
    types = tuple([v.type for v in op.operands[: len(op.operands) - op.attr(CAPTURES, 0)]])
    need(0 < outs <= len(types), "it has no outs. Give it one.")
    if name not in ("generic", "reduce", "map"):
        return _named(name, op.attrs, types)
    need(len(op.regions) == 1, "it needs one region.")
    body, rank = op.regions[0], types[0].rank
    if name == "generic":
        reductions = tuple(kind == "reduction" for kind in op.attr("iterator_types"))
        return Structure(_parsed(op.attr("indexing_maps"), len(reductions)), reductions, body, outs)
    dims = op.attr("dimensions", ())
    need(all(0 <= d < rank for d in dims), f"its dimensions must lie between 0 and {rank - 1}.")
    if name == "map" and len(body.args) < len(op.operands):  # Before LLVM 22, the body did not get the output.
        n = len(types) - 1
        body = Region((*body.args[:n], Value(Type.scalar(types[-1].dtype)), *body.args[n:]), body.ops, body.returns)
    maps = [_dims(range(rank))] * (len(types) - outs) + [_dims([d for d in range(rank) if d not in dims])] * outs
    return Structure(tuple(maps), tuple(d in dims for d in range(rank)), body, outs)


def _dims(positions: Sequence[int]) -> tuple[AffineExpr, ...]:
    return tuple(map(AffineDimExpr, positions))


def _parsed(texts: Sequence[str], loops: int) -> tuple[tuple[AffineExpr, ...], ...]:
    maps = list(map(affine_map, texts))
    need(all((m.num_dims, m.num_symbols) == (loops, 0) for m in maps), f"each map needs {loops} loops and no symbol.")
    return tuple(m.results for m in maps)


def _letters(name: str) -> tuple[str, ...]:
    """Those of two inputs and the output. A capital is a loop over a window."""
    if name in CONTRACTIONS:
        return tuple(CONTRACTIONS[name].split(" "))
    image, *rest = re.findall(r"_([ndhwcgfm]{2,})(?=_|$)", name) or ["dhw"[-int(name[-2]) :]]
    window = rest[0] if rest else re.sub("[nc]", "", image)
    output = image.replace("c", "f") if "f" in window else image + "m" * ("m" in window)
    return image, re.sub("[dhw]", lambda letter: letter[0].upper(), window), output


@lru_cache(maxsize=4096)
def _named(name: str, attrs: Attrs, types: tuple[Type, ...]) -> Structure:
    given, rank = dict(attrs), types[-1].rank
    maps = [_dims(range(rank if type.rank else 0)) for type in types]
    if name in ("transpose", "broadcast"):
        order = given.get("permutation", range(rank))
        need(sorted(order) == list(range(rank)), f"its permutation must have each of 0 to {rank - 1} once.")
        maps[0] = _dims([list(order).index(d) for d in range(rank) if d not in given.get("dimensions", ())])
    elif name in CONTRACTIONS or name in WINDOWED.split():
        image, window, output = _letters(name)
        # Maps that the op brings number the loops of a matmul as batch, m, n, k.
        order = list(dict.fromkeys("b" * (name == "batch_reduce_matmul") + output + window + image))
        maps = [_dims([order.index(letter) for letter in word]) for word in (image, window, output)]
        taps, exprs = [letter for letter in window if letter.isupper()], list(maps[0])
        steps = [array(given[key]).ravel() if key in given else [1] * len(taps) for key in ("strides", "dilations")]
        need(all(len(s) == len(taps) and min(s, default=1) > 0 for s in steps), "give each window a positive step.")
        for tap, stride, gap in zip(taps, *steps, strict=True):
            at = image.index(tap.lower())
            exprs[at] = exprs[at] * int(stride) + AffineDimExpr(order.index(tap)) * int(gap)
        maps = [tuple(exprs), maps[1], *[()] * (len(types) - 3), maps[2]]
        rank = len(order)
    if "indexing_maps" in given:
        need(given["indexing_maps"], "its indexing_maps are empty. Give one for each operand.")
        rank = affine_map(given["indexing_maps"][0]).num_dims
        maps = list(_parsed(given["indexing_maps"], rank))
    body = Builder().region([Type.scalar(t.dtype) for t in types], lambda b, *xs: [_body(b, name, given, list(xs))])
    return Structure(tuple(maps), tuple(AffineDimExpr(d) not in maps[-1] for d in range(rank)), body, 1)


def _body(b: Builder, name: str, given: dict[str, str], args: list[Value]) -> Value:
    *ins, out = args
    unsigned = name.endswith("_unsigned") or given.get("cast") == "cast_unsigned"
    function = (
        given.get("kind") or given.get("fun") or {"elemwise_unary": "exp", "elemwise_binary": "add"}.get(name, name)
    )
    quantized, one = (
        name.endswith("_q") or name.startswith("quantized"),
        f"{UNARY} fill copy transpose broadcast".split(),
    )
    inputs = 4 if quantized else 3 if function == "select" else 1 if function in one else 2
    need(len(ins) == inputs, f"it needs {inputs} ins and one out.")
    if function == "select":
        return b.op("arith.select", ins, out.type)
    if name.startswith("pooling"):
        kind = name.split("_", 2)[2]
        return binary(b, _SHORT.get(kind, kind), out, cast(b, ins[0], out.dtype, unsigned))
    ins = [cast(b, x, out.dtype, unsigned) for x in ins]
    if inputs == 1:
        return _unary(b, function, ins[0]) if function in UNARY.split() else ins[0]
    if (function := _SHORT.get(function, function)) in _BINARY:
        return binary(b, function, *ins)
    if quantized:
        ins = [binary(b, "sub", x, zero) for x, zero in zip(ins[:2], ins[2:], strict=True)]
    return binary(b, "add", out, binary(b, "mul", *ins))


def _unary(b: Builder, name: str, x: Value) -> Value:
    if name == "square":
        return binary(b, "mul", x, x)
    if name == "reciprocal":
        return binary(b, "div", b.op("arith.constant", (), x.type, value=literal(1, x.type)), x)
    return b.op({"negf": "arith.negf", "abs": "math.absf"}.get(name, f"math.{name}"), (x,), x.type)


def binary(b: Builder, name: str, x: Value, y: Value) -> Value:
    spelled = _BINARY[name].split()[0 if is_float(x.dtype) else 2 if x.dtype == "i1" else 1]
    dialect, spelled = ("complex", name) if is_complex(x.dtype) else ("math" if name == "powf" else "arith", spelled)
    return b.op(f"{dialect}.{spelled}", (x, y), x.type)


def cast(b: Builder, x: Value, dtype: str, unsigned: bool = False) -> Value:
    if x.dtype == dtype:
        return x
    sign, wider = "ui" if unsigned else "si", bits(dtype) > bits(x.dtype)
    if is_float(x.dtype):
        name = ("extf" if wider else "truncf") if is_float(dtype) else f"fpto{sign}"
    elif is_float(dtype):
        name = f"{sign}tofp"
    else:
        name = "index_cast" if "index" in (x.dtype, dtype) else f"ext{sign}" if wider else "trunci"
    return b.op(f"arith.{name}", (x,), x.type.with_dtype(dtype))


def combiners(structure: Structure) -> list[tuple[Op, Value]] | None:
    """For each output, the op that combines it with a new term, and that term; if the body does no more with them."""
    body, first = structure.body, len(structure.maps) - structure.outs
    makers, found = {result: op for op in body.ops for result in op.results}, []
    uses = [v for op in body.ops for v in (*op.operands, *(c for r in op.regions for c in r.captures()))]
    for out, returned in zip(body.args[first:], body.returns, strict=False):
        op = makers.get(returned)
        if not op or len(op.operands) != 2 or out not in op.operands or uses.count(out) > 1 or returned in uses:
            return None
        found.append((op, op.operands[op.operands[0] is out]))
    return found
