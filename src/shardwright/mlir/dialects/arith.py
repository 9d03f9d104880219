"""The arith, math, index and affine dialects: ops that treat every element alone. `scalars` says what they compute."""

from __future__ import annotations

from shardwright.core.ir import Op, Type
from shardwright.core.ir.types import DTYPES, is_float
from shardwright.mlir.asm.kinds import KINDS, flags, word
from shardwright.mlir.asm.literals import INDEX, affine_map, array, spell
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import need
from shardwright.mlir.asm.printer import Writer
from shardwright.mlir.asm.syntax import PIECES, SYNTAX, Parts, Piece, Scope, define
from shardwright.mlir.dialects.control import same_types

_INTEGER_PREDICATES = word("i64", "eq ne slt sle sgt sge ult ule ugt uge")
KINDS |= {
    "fastmath": flags("#arith.fastmath<{}>"),
    "overflow": flags("#arith.overflow<{}>"),
    "cmpi": _INTEGER_PREDICATES,
    "cmpf": word("i64", "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true"),
    "rounding": word("i32", "to_nearest_even downward upward toward_zero to_nearest_away"),
}
FAST = "?( fastmath ~$fastmath:fastmath )?"
_WRAP = "?( overflow ~$overflowFlags:overflow )?"


def _alike(op: Op, _: Scope) -> None:
    """The operands have one type, which is a float if the op is one for floats."""
    type = (op.operands if "cmp" in op.name or ".is" in op.name else op.results)[0].type
    same_types("its operands", op.operands, [type] * len(op.operands))
    floats = "fastmath" in SYNTAX[op.name].kinds
    need(is_float(type.dtype) == floats, f"it works on {'floats' if floats else 'integers'}, not on {spell(type)}.")


def _cast(op: Op, _: Scope) -> None:
    same_types("its results", op.results, [op.operands[0].type.with_dtype(op.result.dtype)])


def _select(op: Op, _: Scope) -> None:
    type = op.result.type
    condition = type.with_dtype("i1") if op.operands[0].type.kind else Type.scalar("i1")
    same_types("its operands", op.operands, [condition, type, type])


def _constant(op: Op, _: Scope) -> None:
    same_types("its results", op.results, [op.attr("value").type])
    if op.result.dtype in DTYPES and len(text := op.attr("value").text) < 4096 and not text.startswith("dense_"):
        array(op.attr("value"))


def _apply(op: Op, _: Scope) -> None:
    map = affine_map(op.attr("map"))
    same_types("its operands", op.operands, [INDEX] * (map.num_dims + map.num_symbols))
    need(len(map.results) == 1 or (map.results and "apply" not in op.name), "its map must have one result.")


def _parse_select(reader: Reader, parts: Parts) -> None:
    parts.types = reader.types()[-1:]


def _show_select(_: Writer, op: Op) -> str:
    return (f"{spell(op.operands[0].type)}, " if op.operands[0].type.kind else "") + spell(op.result.type)


def _parse_inputs(reader: Reader, parts: Parts) -> None:
    dims = reader.listed("(", reader.operand)
    parts.groups["inputs"] = dims + (reader.listed("[", reader.operand) if reader.peek == "[" else [])


def _show_inputs(writer: Writer, op: Op) -> str:
    n = affine_map(op.attr("map")).num_dims
    return f"({writer.operands(op.operands[:n])})" + (
        f"[{writer.operands(op.operands[n:])}]" if op.operands[n:] else ""
    )


PIECES |= {"select": Piece(_parse_select, _show_select), "inputs": Piece(_parse_inputs, _show_inputs)}


def _same(dialect: str, names: str, operands: str, flag: str = "") -> None:
    define(dialect, names, f"{operands} {flag} {{}} : T(=)", verify=_alike)


def _truth(op: Op) -> list[Type]:
    return [op.operands[0].type.with_dtype("i1")]


_ONE, _TWO = "%x", "%x , %y"
_same("arith", "addi subi muli shli", _TWO, _WRAP)
_same("arith", "divsi divui shrsi shrui", _TWO, "?( exact $isExact:unit )?")
_same("arith", "ceildivsi ceildivui floordivsi remsi remui andi ori xori maxsi maxui minsi minui", _TWO)
_same("arith", "addf subf mulf divf remf maximumf minimumf maxnumf minnumf", _TWO, FAST)
_same("arith", "negf", _ONE, FAST)
_same("math", "absi ctlz cttz ctpop", _ONE)
_same("math", "ipowi", _TWO)
_same("math", "absf acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor", _ONE, FAST)
_same("math", "log log10 log1p log2 round roundeven rsqrt sin sinh sqrt tan tanh trunc", _ONE, FAST)
_same("math", "atan2 copysign powf", _TWO, FAST)
_same("math", "fma", "%x , %y , %z", FAST)
_same("math", "clampf", "%x to [ %y , %z ]", FAST)
define("math", "fpowi", f"{_TWO} {FAST} {{}} : T(*)", infer=lambda op: [op.operands[0].type])
define("math", "isfinite isinf isnan isnormal", "%x {} : T(x)", more="$fastmath:fastmath", infer=_truth, verify=_alike)
define("arith", "cmpi", "$predicate:cmpi , %x , %y {} : T(x)", infer=_truth, verify=_alike)
define("arith", "cmpf", f"$predicate:cmpf , %x , %y {FAST} {{}} : T(x)", infer=_truth, verify=_alike)
define("arith", "select", "%condition , %x , %y {} : <select>", verify=_select)
define("arith", "constant", "{} $value:typed", infer=lambda op: [op.attr("value").type], verify=_constant)
for _names, _flag in (
    ("extsi extui sitofp uitofp fptosi fptoui index_cast index_castui bitcast", ""),
    ("extf", FAST),
    ("trunci", _WRAP),
    ("truncf", f"?( $roundingmode:rounding )? {FAST}"),
):
    define("arith", _names, f"%x {_flag} {{}} : T(x) to T(=)", verify=_cast)
define(
    "index",
    "add sub mul divs divu rems remu floordivs ceildivs ceildivu maxs maxu mins minu and or xor shl shrs shru",
    "%x , %y {}",
    infer=lambda _: [INDEX],
    verify=_alike,
)
define("index", "constant", "{} $value:index", infer=lambda _: [INDEX])
define("index", "casts castu", "%x {} : T(x) to T(=)", verify=_cast)
define("affine", "apply min max", "$map:map ~<inputs> {}", more="%inputs*", infer=lambda _: [INDEX], verify=_apply)
