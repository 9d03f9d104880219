"""The arith, math, index and affine dialects: ops that treat every element alone. `scalars` says what they compute."""

from __future__ import annotations

from shardwright.core.ir import Dense, Op, Type
from shardwright.core.ir.types import DTYPES, is_float
from shardwright.mlir.asm.kinds import KINDS, enum_kind, flags_kind
from shardwright.mlir.asm.literals import I1, INDEX, constant_array, format_type, parse_affine_map
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import Invalid, require
from shardwright.mlir.asm.printer import Writer
from shardwright.mlir.asm.syntax import PIECES, SYNTAX, Parts, Piece, Scope, define
from shardwright.mlir.dialects.checks import expect_types, infer_index

# A longer constant's elements are checked only when something needs them, as reading them takes long.
_MAX_CHECKED_CONSTANT = 4096


# Verifiers and result types


def _verify_elementwise(op: Op, _: Scope) -> None:
    """The operands have the type of the result."""
    _expect_operands(op, op.result.type)


def _verify_predicate(op: Op, _: Scope) -> None:
    """The operands have one type, though the result is of i1."""
    _expect_operands(op, op.operands[0].type)


def _expect_operands(op: Op, type: Type) -> None:
    expect_types("its operands", op.operands, [type] * len(op.operands))
    is_for_floats = "fastmath" in SYNTAX[op.name].kinds
    if is_float(type.dtype) != is_for_floats:
        raise Invalid(f"it works on {'floats' if is_for_floats else 'integers'}, not on {format_type(type)}.")


def _verify_cast(op: Op, _: Scope) -> None:
    expect_types("its results", op.results, [op.operands[0].type.with_dtype(op.result.dtype)])


def _verify_select(op: Op, _: Scope) -> None:
    type = op.result.type
    condition = type.with_dtype("i1") if op.operands[0].type.kind else I1
    expect_types("its operands", op.operands, [condition, type, type])


def _verify_constant(op: Op, _: Scope) -> None:
    value: Dense = op.attr("value")
    expect_types("its results", op.results, [value.type])
    if op.result.dtype in DTYPES and len(value.text) < _MAX_CHECKED_CONSTANT and not value.text.startswith("dense_"):
        constant_array(value)  # This refuses elements that do not fit the type.


def _verify_affine(op: Op, _: Scope) -> None:
    map = parse_affine_map(op.attr("map"))
    expect_types("its operands", op.operands, [INDEX] * (map.num_dims + map.num_symbols))
    require(len(map.results) == 1 if op.name == "affine.apply" else map.results, "its map must have one result.")


def _infer_mask(op: Op) -> list[Type]:
    return [op.operands[0].type.with_dtype("i1")]


# Pieces


def _parse_select_types(reader: Reader, parts: Parts) -> None:
    """Parse the result's type. That of the condition comes first, unless it is a scalar."""
    parts.types = reader.parse_types()[-1:]


def _show_select_types(_: Writer, op: Op) -> str:
    condition = op.operands[0].type
    result = format_type(op.result.type)
    return f"{format_type(condition)}, {result}" if condition.kind else result


def _parse_map_operands(reader: Reader, parts: Parts) -> None:
    """Parse `(dimensions)[symbols]`."""
    dims = reader.parse_list("(", reader.parse_operand)
    symbols = reader.parse_list("[", reader.parse_operand) if reader.peek == "[" else []
    parts.groups["inputs"] = dims + symbols


def _show_map_operands(writer: Writer, op: Op) -> str:
    dim_count = parse_affine_map(op.attr("map")).num_dims
    dims = writer.format_operands(op.operands[:dim_count])
    symbols = writer.format_operands(op.operands[dim_count:])
    return f"({dims})[{symbols}]" if symbols else f"({dims})"


# Definitions

KINDS["fastmath"] = flags_kind("#arith.fastmath<{}>")
KINDS["overflow"] = flags_kind("#arith.overflow<{}>")
KINDS["cmpi"] = enum_kind("i64", "eq ne slt sle sgt sge ult ule ugt uge")
KINDS["cmpf"] = enum_kind("i64", "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true")
KINDS["rounding"] = enum_kind("i32", "to_nearest_even downward upward toward_zero to_nearest_away")
PIECES["select_types"] = Piece(_parse_select_types, _show_select_types)
PIECES["map_operands"] = Piece(_parse_map_operands, _show_map_operands)

FASTMATH = "?( fastmath ~$fastmath:fastmath )?"
_OVERFLOW = "?( overflow ~$overflowFlags:overflow )?"
_UNARY = "%x"
_BINARY = "%x , %y"


def _define_elementwise(dialect: str, names: str, operands: str, flags: str = "") -> None:
    define(dialect, names, f"{operands} {flags} {{}} : T(=)", verify=_verify_elementwise)


def _define_cast(dialect: str, names: str, flags: str = "") -> None:
    define(dialect, names, f"%x {flags} {{}} : T(x) to T(=)", verify=_verify_cast)


def _define_predicate(dialect: str, names: str, operands: str, more: str = "") -> None:
    define(dialect, names, f"{operands} {{}} : T(x)", more=more, infer=_infer_mask, verify=_verify_predicate)


_define_elementwise("arith", "addi subi muli shli", _BINARY, _OVERFLOW)
_define_elementwise("arith", "divsi divui shrsi shrui", _BINARY, "?( exact $isExact:unit )?")
_define_elementwise("arith", "ceildivsi ceildivui floordivsi remsi remui", _BINARY)
_define_elementwise("arith", "andi ori xori maxsi maxui minsi minui", _BINARY)
_define_elementwise("arith", "addf subf mulf divf remf maximumf minimumf maxnumf minnumf", _BINARY, FASTMATH)
_define_elementwise("arith", "negf", _UNARY, FASTMATH)
_define_elementwise("math", "absi ctlz cttz ctpop", _UNARY)
_define_elementwise("math", "ipowi", _BINARY)
_define_elementwise("math", "absf acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc", _UNARY, FASTMATH)
_define_elementwise("math", "exp exp2 expm1 floor log log10 log1p log2 round roundeven", _UNARY, FASTMATH)
_define_elementwise("math", "rsqrt sin sinh sqrt tan tanh trunc", _UNARY, FASTMATH)
_define_elementwise("math", "atan2 copysign powf", _BINARY, FASTMATH)
_define_elementwise("math", "fma", "%x , %y , %z", FASTMATH)
_define_elementwise("math", "clampf", "%x to [ %y , %z ]", FASTMATH)
define("math", "fpowi", f"{_BINARY} {FASTMATH} {{}} : T(*)", infer=lambda op: [op.operands[0].type])

_define_predicate("math", "isfinite isinf isnan isnormal", _UNARY, more="$fastmath:fastmath")
_define_predicate("arith", "cmpi", f"$predicate:cmpi , {_BINARY}")
_define_predicate("arith", "cmpf", f"$predicate:cmpf , {_BINARY} {FASTMATH}")

define("arith", "select", "%condition , %x , %y {} : <select_types>", verify=_verify_select)
define("arith", "constant", "{} $value:typed", infer=lambda op: [op.attr("value").type], verify=_verify_constant)

_define_cast("arith", "extsi extui sitofp uitofp fptosi fptoui index_cast index_castui bitcast")
_define_cast("arith", "extf", FASTMATH)
_define_cast("arith", "trunci", _OVERFLOW)
_define_cast("arith", "truncf", f"?( $roundingmode:rounding )? {FASTMATH}")

define(
    "index",
    "add sub mul divs divu rems remu floordivs ceildivs ceildivu maxs maxu mins minu and or xor shl shrs shru",
    "%x , %y {}",
    infer=infer_index,
    verify=_verify_elementwise,
)
define("index", "constant", "{} $value:index", infer=infer_index)
_define_cast("index", "casts castu")

define(
    "affine", "apply min max", "$map:map ~<map_operands> {}", more="%inputs*", infer=infer_index, verify=_verify_affine
)
