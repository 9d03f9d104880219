"""The XeGPU dialect's syntax, in LLVM 22 and in the era of sg_map. Importing this module registers it.

`mlir.asm.syntax` explains the notation, and `xegpu.verify` says which ops are valid.
"""

from __future__ import annotations

from functools import partial

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Type, Value
from shardwright.mlir.asm.kinds import KINDS, attribute_kind, enum_kind, format_list
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import Invalid
from shardwright.mlir.asm.printer import Writer
from shardwright.mlir.asm.syntax import PIECES, SYNTAX, Element, Parts, Piece, define, mixed_list
from shardwright.xegpu.layout import Layout

_UNNAMED = "sw.unnamed"  # marks a shape and strides that are written without those words, as in the era of sg_map
_VIEW_LISTS = ("shape", "strides")


def _parse_layout(text: str) -> Layout:
    try:
        return Layout.parse(text)
    except ShardingError as error:
        raise Invalid(str(error)) from None


def _parse_view(reader: Reader, parts: Parts) -> None:
    """Read `, shape : [8, %n], strides : [%n, 1]`, if it is there."""
    if reader.peek != ",":
        return
    for name in _VIEW_LISTS:
        reader.require(",")
        if reader.accept(name):
            reader.require(":")
        else:
            parts.attrs[_UNNAMED] = True
        reader.parse_elements(SYNTAX["xegpu.create_nd_tdesc"], [Element("mixed", f"const_{name}")], parts)


def _show_view(writer: Writer, op: Op) -> str:
    if not op.attr("const_shape"):
        return ""
    unnamed = op.attr(_UNNAMED) or "sg_map" in op.result.type.form
    text = ""
    for name in _VIEW_LISTS:
        entries = format_list(writer.names[x] if isinstance(x, Value) else x for x in mixed_list(op, f"const_{name}"))
        text += f", {entries}" if unnamed else f", {name} : {entries}"
    return text


def _first_operand_type(op: Op) -> list[Type]:
    return [op.operands[0].type]


_HINT = enum_kind("#xegpu.cache_hint<{}>", "cached uncached streaming read_invalidate write_back write_through")
KINDS["hint"] = attribute_kind(_HINT.read, _HINT.write)
KINDS["layout"] = attribute_kind(_parse_layout, str)
KINDS["atomic"] = enum_kind(
    "i64", "addf addi andi assign maximumf maxnumf maxs maxu minimumf minnumf mins minu mulf muli ori xori"
)
KINDS["space"] = enum_kind("#xegpu<memory_space {}>", "global slm")
KINDS["scope"] = enum_kind("#xegpu<fence_scope {}>", "workgroup gpu")
PIECES["view"] = Piece(_parse_view, _show_view)

_define = partial(define, "xegpu")
_LAYOUT = "$layout:layout"
_HINTS = f"$l1_hint:hint $l2_hint:hint $l3_hint:hint {_LAYOUT}"

# Blocks, through a descriptor.
_AT = "?( ~$const_offsets:mixed )? <{}> {}"
_define(
    "create_nd_tdesc",
    "%source ?( ~$const_offsets:mixed )? ~<view> {} : T(source) -> T(=)",
    more="$const_shape:mixed $const_strides:mixed",
    segments="source const_offsets const_shape const_strides",
    hidden=("const_shape", "const_strides"),
)
_define("update_nd_offset", "%source , $const_offsets:mixed {} : T(=)")
_define("load_nd", f"%source {_AT} : T(source) -> T(=)", more=f"{_HINTS} $packed:unit $transpose:i64s")
_define("store_nd", f"%x , %source {_AT} : T(x) , T(source)", more=_HINTS, results=0)
_define("prefetch_nd", f"%source {_AT} : T(source)", more=_HINTS, results=0)

# Scattered elements, through a descriptor or at offsets into a buffer.
_OFFSETS = "?( ~[ %offsets ] )?"
_SCATTERED = f"{_HINTS} $chunk_size:i64 $transpose:unit"
_define("create_tdesc", "%source , %offsets {} : T(*) -> T(=)")
_define("update_offset", "%source , %offsets {} : T(*)", infer=_first_operand_type)
_define("load", f"%source {_OFFSETS} , %mask <{{}}> {{}} : T(*) -> T(=)", more=_SCATTERED)
_define("store", f"%x , %source {_OFFSETS} , %mask <{{}}> {{}} : T(*)", more=_SCATTERED, results=0)
_define("prefetch", f"%source {_OFFSETS} <{{}}> {{}} : T(*)", more=f"{_HINTS} $offset_align_byte:i64", results=0)
_define("atomic_rmw", "$kind:atomic %source , %mask , %x {} : T(*) -> T(=)", more=_LAYOUT)

# Matrices in shared memory.
_MATRIX = f"$subgroup_block_io:unit {_LAYOUT}"
_define("create_mem_desc", "%source <{}> {} : T(source) -> T(=)")
_define("load_matrix", "%source ~$const_offsets:mixed <{}> {} : T(*) -> T(=)", more=_MATRIX)
_define("store_matrix", "%x , %source ~$const_offsets:mixed <{}> {} : T(*)", more=_MATRIX, results=0)

# Vectors. dpas is the matrix product, with an optional accumulator.
_define("dpas", "%a , %b ?( , %acc )? {} : T(*) -> T(=)", more="$layout_a:layout $layout_b:layout $layout_cd:layout")
_define(
    "convert_layout",
    "%x <{}> {} : T(x)",
    more="$input_layout:layout! $target_layout:layout!",
    infer=_first_operand_type,
)

# Named barriers and fences.
_define("alloc_nbarrier", "$nbarrier_num:i64 {}", results=0)
_define("init_nbarrier", "%number , %members {} : T(*) -> T(=)")
_define("nbarrier_arrive nbarrier_wait", "%x {} : T(x)", results=0)
_define("fence", "memory_kind = $memory_kind:space , fence_scope = $fence_scope:scope {}", results=0)
