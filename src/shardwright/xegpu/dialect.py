"""The XeGPU dialect's spelling, in LLVM 22 and in the era of sg_map. `tiles.verify` has its rules."""

from __future__ import annotations

from typing import Any

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Value
from shardwright.mlir.asm.kinds import KINDS, attribute, listed, word
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import Invalid
from shardwright.mlir.asm.printer import Writer
from shardwright.mlir.asm.syntax import PIECES, SYNTAX, Element, Parts, Piece, define, mixed
from shardwright.xegpu.layout import Layout

_UNNAMED = "sw.unnamed"  # marks a shape and strides that are written without those words, as they once were


def _layout(text: str) -> Layout:
    try:
        return Layout.parse(text)
    except ShardingError as error:
        raise Invalid(str(error)) from None


def _parse_view(reader: Reader, parts: Parts) -> None:
    for name in ("shape", "strides") if reader.peek == "," else ():
        reader.require(",")
        if reader.accept(name):
            reader.require(":")
        else:
            parts.attrs[_UNNAMED] = True
        reader.elements(SYNTAX["xegpu.create_nd_tdesc"], [Element("mixed", f"const_{name}")], parts)


def _show_view(writer: Writer, op: Op) -> str:
    lists = {
        n: listed(writer.names[v] if isinstance(v, Value) else v for v in mixed(op, f"const_{n}"))
        for n in ("shape", "strides")
    }
    named = not op.attr(_UNNAMED) and "sg_map" not in op.result.type.form
    return "".join(f", {f'{name} : ' * named}{text}" for name, text in lists.items()) if op.attr("const_shape") else ""


_HINT = word("#xegpu.cache_hint<{}>", "cached uncached streaming read_invalidate write_back write_through")
_ATOMICS = "addf addi andi assign maximumf maxnumf maxs maxu minimumf minnumf mins minu mulf muli ori xori"
KINDS |= {
    "hint": attribute(_HINT.read, _HINT.write),
    "layout": attribute(_layout, str),
    "atomic": word("i64", _ATOMICS),
    "space": word("#xegpu<memory_space {}>", "global slm"),
    "scope": word("#xegpu<fence_scope {}>", "workgroup gpu"),
}
PIECES["view"] = Piece(_parse_view, _show_view)


def _op(names: str, text: str, more: str = "", results: int = 1, **rest: Any) -> None:
    define("xegpu", names, text, more=more, results=results, **rest)


def _first(op: Op) -> list[Any]:
    return [op.operands[0].type]


_LAYOUT = "$layout:layout"
_HINTS = f"$l1_hint:hint $l2_hint:hint $l3_hint:hint {_LAYOUT}"
_SCATTERED = f"{_HINTS} $chunk_size:i64 $transpose:unit"
_AT, _EACH, _MATRIX = "?( ~$const_offsets:mixed )? <{}> {}", "?( ~[ %offsets ] )?", f"$subgroup_block_io:unit {_LAYOUT}"
_op(
    "create_nd_tdesc",
    "%source ?( ~$const_offsets:mixed )? ~<view> {} : T(source) -> T(=)",
    "$const_shape:mixed $const_strides:mixed",
    segments="source const_offsets const_shape const_strides",
    hidden=("const_shape", "const_strides"),
)
_op("update_nd_offset", "%source , $const_offsets:mixed {} : T(=)")
_op("load_nd", f"%source {_AT} : T(source) -> T(=)", f"{_HINTS} $packed:unit $transpose:i64s")
_op("store_nd", f"%x , %source {_AT} : T(x) , T(source)", _HINTS, 0)
_op("prefetch_nd", f"%source {_AT} : T(source)", _HINTS, 0)
_op("create_tdesc", "%source , %offsets {} : T(*) -> T(=)")
_op("update_offset", "%source , %offsets {} : T(*)", infer=_first)
_op("load", f"%source {_EACH} , %mask <{{}}> {{}} : T(*) -> T(=)", _SCATTERED)
_op("store", f"%x , %source {_EACH} , %mask <{{}}> {{}} : T(*)", _SCATTERED, 0)
_op("prefetch", f"%source {_EACH} <{{}}> {{}} : T(*)", f"{_HINTS} $offset_align_byte:i64", 0)
_op("atomic_rmw", "$kind:atomic %source , %mask , %x {} : T(*) -> T(=)", _LAYOUT)
_op("dpas", "%a , %b ?( , %acc )? {} : T(*) -> T(=)", "$layout_a:layout $layout_b:layout $layout_cd:layout")
_op("alloc_nbarrier", "$nbarrier_num:i64 {}", results=0)
_op("init_nbarrier", "%number , %members {} : T(*) -> T(=)")
_op("nbarrier_arrive nbarrier_wait", "%x {} : T(x)", results=0)
_op("fence", "memory_kind = $memory_kind:space , fence_scope = $fence_scope:scope {}", results=0)
_op("convert_layout", "%x <{}> {} : T(x)", "$input_layout:layout! $target_layout:layout!", infer=_first)
_op("create_mem_desc", "%source <{}> {} : T(source) -> T(=)")
_op("load_matrix", "%source ~$const_offsets:mixed <{}> {} : T(*) -> T(=)", _MATRIX)
_op("store_matrix", "%x , %source ~$const_offsets:mixed <{}> {} : T(*)", _MATRIX, 0)
