"""XeGPU's rules: those of LLVM 22, and those of the era of sg_map. `chips` adds what the hardware can do."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.program import everything
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import spell
from shardwright.mlir.asm.places import Invalid, at, need
from shardwright.mlir.asm.syntax import group
from shardwright.xegpu import chips, dialect  # noqa: F401 (registers the syntax that `group` reads)
from shardwright.xegpu.descriptors import (
    MEM_DESC,
    TENSOR_DESC,
    Descriptor,
    descriptor,
    descriptor_of,
    is_shared,
    loaded_shape,
    matrix_layout,
    order_of,
    value_of,
    width,
)
from shardwright.xegpu.layout import Layout

_POINTERS = ("ui64", "ui32", "i64", "i32")
_OLDER_CHUNKS = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
_SCALAR = re.compile(r"[su]?i(1|8|16|32|64)|i4|f(16|32|64)|bf16|tf32")


def verify(module: Op, chip: str | None = None, older: bool = False) -> None:
    """The `older` rules also hold wherever a module has an sg_map or transposes a gather."""
    ops = list(everything(module))
    for op in ops:
        older |= op.name in ("xegpu.load", "xegpu.store") and bool(op.attr("transpose"))
        older |= any("sg_map" in v.type.form for v in op.results + op.operands)
    checked, targets = (
        set[Type](),
        {inner: chips.of(op) for op in ops if op.name == "gpu.module" for inner in everything(op)},
    )
    for op in ops:
        types = [
            v.type for v in (*op.results, *(arg for r in op.regions for arg in r.args)) if v.type.kind == TENSOR_DESC
        ]
        if not (types or op.name.startswith("xegpu.") or any("#xegpu." in str(text) for _, text in op.attrs)):
            continue
        with at(op):
            for type in [type for type in dict.fromkeys(types) if type not in checked]:
                _type(descriptor(type), older)
                checked.add(type)
            _attributes(op)
            if rule := _RULES.get(op.name.removeprefix("xegpu.")) if op.name.startswith("xegpu.") else None:
                rule(op, older)
            chips.check(op, chip or targets.get(op))


def _attributes(op: Op) -> None:
    for key, text in op.attrs:
        if isinstance(text, str) and text.startswith(("#xegpu.layout", "#xegpu.slice")):
            layout = Layout.parse(text)
            ranks = [v.rank for v in op.results[:1] if key == "layout_result_0" and v.type.kind == "vector"]
            need(all(layout.rank <= rank for rank in ranks), f"{key} has rank {layout.rank}, more than its result.")
        elif isinstance(text, str) and (found := re.fullmatch(r"#xegpu.range<\[(-?\d+), (-?\d+)\]>", text)):
            need(int(found[1]) < int(found[2]), f"the range in {key} is empty. End it after its start.")
    allowed = ("write_back", "write_through") if "store" in op.name else ("streaming", "read_invalidate")
    for key in ("l1_hint", "l2_hint", "l3_hint"):
        fits = op.attr(key) in (None, "cached", "uncached", *allowed)
        need(fits, f"{key} is {op.attr(key)}. In this direction, use cached, uncached, {' or '.join(allowed)}.")


def expect(what: str, given: Sequence[int], wanted: Sequence[int], why: str) -> None:
    need(
        tuple(given) == tuple(wanted),
        f"expected {what} of shape {list(wanted)}, but found {list(given)}. That is {why}.",
    )


def _type(own: Descriptor, older: bool) -> None:
    rank, chunk = len(own.shape), own.chunk_size
    need(
        rank and all(0 < n < DYNAMIC for n in own.shape),
        "a descriptor needs at least one extent, all static and positive.",
    )
    need(rank <= 2 or not older, f"with sg_map a descriptor has rank 1 or 2, not {rank}.")
    need(own.scattered or rank == 1 or own.memory_space != "slm", "a block in slm must have one dimension.")
    need(own.array_length > 0 and chunk > 0, "array_length and chunk_size must be positive.")
    if chunk > 1:
        need(rank > 1, f"a chunk_size of {chunk} needs a second dimension. Write [lanes, {chunk}].")
        expect("a descriptor", own.shape, (*own.shape[:-1], chunk), "one that ends in chunk_size")
        need(chunk * width(own.dtype) % 32 == 0, f"{chunk} elements of {own.dtype} do not fill 32-bit words. Use more.")
    need(
        not older or chunk in _OLDER_CHUNKS, f"with sg_map, chunk_size is one of {', '.join(map(str, _OLDER_CHUNKS))}."
    )
    if own.layout and not own.layout.sliced:
        need(own.is_older or own.layout.rank == rank, f"the layout has rank {own.layout.rank}, and the tile {rank}.")
        own.layout.check(own.shape)
        packing, data = max(32 // width(own.dtype), 1) if chunk > 1 else 1, own.layout.lane_data
        need(
            own.is_older or not data or data[-1] % packing == 0,
            f"lane_data must end in a multiple of {packing}: a word.",
        )


def _source(source: Value, own: Descriptor, flat: bool) -> None:
    memref = (
        source.type.kind == "memref"
        and _SCALAR.fullmatch(source.dtype)
        and (source.rank == 1 or (source.rank and not flat))
    )
    wanted = f"{'a one-dimensional' if flat else 'a'} memref or a pointer"
    need(
        memref or (not source.type.kind and source.dtype in _POINTERS),
        f"its source must be {wanted}, not {spell(source.type)}.",
    )
    space = "slm" if is_shared(source.type) else "global"
    need(space == own.memory_space, f"its source is in {space} memory, and the descriptor in {own.memory_space}.")


def _block(op: Op) -> Descriptor:
    own = descriptor(group(op, "source")[0].type)
    need(not own.scattered, "it needs a block descriptor, and this one is scattered. Use create_nd_tdesc.")
    offsets, rank = op.attr("const_offsets"), len(own.shape)
    need(
        offsets is None or len(offsets) == rank,
        f"it has {len(offsets or ())} offsets, and the descriptor {rank} dimensions.",
    )
    need(all(v.dtype == "index" for v in group(op, "const_offsets")), "its offsets must be of type index.")
    return own


def _create_block(op: Op, older: bool) -> None:
    source, own = op.operands[0], descriptor(op.result.type)
    _source(source, own, False)
    lists = [op.attr(f"const_{name}") for name in ("offsets", "shape", "strides")]
    need(source.rank or all(lists[1:]), "a pointer has no shape or strides of its own. Give both.")
    need(lists[0] or not older, "with sg_map it needs offsets. Give one for each dimension of the source.")
    ranks = {len(part) for part in (*lists, source.shape) if part}
    need(len(ranks) == 1, f"its offsets, shape, strides and source have ranks {sorted(ranks)}. Make them agree.")
    need(
        len(own.shape) <= min(ranks), f"the descriptor has rank {len(own.shape)}, more than its source's {min(ranks)}."
    )
    need(
        not source.rank or source.dtype == own.dtype,
        f"its source holds {source.dtype}, and the descriptor {own.dtype}.",
    )
    need(not own.scattered, "it makes a block descriptor, and this one is scattered. Use create_tdesc.")


def _update_block(op: Op, _: bool) -> None:
    _block(op)
    need(op.result.type == op.operands[0].type, "its result must have the type of its descriptor.")


def _access_block(op: Op, older: bool) -> None:
    own, value = _block(op), value_of(op)
    rank, size = len(own.shape), math.prod(own.shape) * own.array_length
    need(
        value.kind == "vector" and value.rank and _SCALAR.fullmatch(value.dtype),
        f"it moves a vector, not {spell(value)}.",
    )
    need(value.dtype == own.dtype, f"its vector holds {value.dtype}, and the descriptor {own.dtype}.")
    need(rank <= 2, f"it moves blocks of one or two dimensions, not {rank}.")
    need(op.results or own.array_length == 1, "it stores one block. Leave array_length out.")
    need(sorted(order_of(op, rank)) == list(range(rank)), f"transpose must have each of 0 to {rank - 1} once.")
    if not older and value.rank == 1 and value.size < size:
        need(
            not own.layout,
            "a lane's part comes from a descriptor without a layout. Drop that, or move the whole block.",
        )
        need(
            size % value.size == 0, f"expected a lane's part, but {value.size} does not divide the descriptor's {size}."
        )
        return
    need(rank == 2 or not op.attr("packed"), "only a block of two dimensions can be packed.")
    shape, how = loaded_shape(op, own, own.layout.lane_layout if own.layout and own.is_older else ())
    expect("a vector", value.shape, shape, how)
    lanes = own.layout.lanes if own.layout and own.is_older else 1
    need(value.size * lanes == size, f"a vector of {list(value.shape)} leaves out part of {how}.")


def _vectors(what: str, values: Sequence[Value], dtype: str) -> None:
    for value in values:
        need(
            value.dtype == dtype and value.type.kind in ("vector", ""),
            f"its {what} must hold {dtype}, not {spell(value.type)}.",
        )


def _rows(own: Descriptor) -> tuple[int, ...]:
    need(own.scattered, "it needs a scattered descriptor, and this one is a block. Use create_tdesc.")
    return own.shape[:-1] if own.chunk_size > 1 else own.shape


def _create_scattered(op: Op, older: bool) -> None:
    own, (source, offsets) = descriptor(op.result.type), op.operands
    _vectors("offsets", [offsets], "index")
    rows = _rows(own)
    expect("offsets", offsets.shape, rows, f"the descriptor's {list(own.shape)} without its chunks")
    if op.name == "xegpu.create_tdesc":
        _source(source, own, True)
        need(
            not source.rank or source.dtype == own.dtype,
            f"its source holds {source.dtype}, and the descriptor {own.dtype}.",
        )
    size = math.prod(own.shape) * width(own.dtype) // 8
    need(not older or size <= 512, f"with sg_map it covers at most 512 bytes, not {size}.")
    need(not older or len(rows) == 1, "with sg_map its shape is [lanes] or [lanes, chunk].")


def _gathered(op: Op) -> Descriptor | None:
    (source,), own, offsets = group(op, "source"), descriptor_of(op), group(op, "offsets")
    _vectors("offsets", offsets, "index")
    need(bool(offsets) != bool(own), "give it a scattered descriptor, or else a buffer and offsets.")
    if own:
        _rows(own)
    else:
        _source(source, Descriptor((), "", memory_space="slm" if is_shared(source.type) else "global"), True)
    return own


def _prefetch(op: Op, _: bool) -> None:
    _gathered(op)
    pointer = not op.operands[0].type.kind
    need(pointer == (op.attr("offset_align_byte") is not None), "give offset_align_byte with a pointer, and only then.")


def _access_scattered(op: Op, older: bool) -> None:
    own, value, (mask,), (source,) = _gathered(op), value_of(op), group(op, "mask"), group(op, "source")
    _vectors("mask", [mask], "i1")
    need(value.kind in ("vector", "") and _SCALAR.fullmatch(value.dtype), f"it moves a vector, not {spell(value)}.")
    need(
        not source.rank or source.dtype == value.dtype,
        f"its vector holds {value.dtype}, and its source {source.dtype}.",
    )
    if not own:
        (offsets,), chunk = group(op, "offsets"), op.attr("chunk_size", 1)
        need(chunk > 0, "chunk_size must be positive.")
        expect("offsets", offsets.shape, mask.shape, "that of the mask")
        lane = mask.type.size == 1 and value.size == chunk and (value.rank or not mask.rank)
        wanted = value.shape if lane else (*mask.shape, *[chunk] * (chunk > 1))
        expect("a vector", value.shape, wanted, f"the mask's {list(mask.shape)} with chunks of {chunk}")
        return
    rows, chunk, how = _rows(own), own.chunk_size, f"the descriptor's {list(own.shape)}"
    need(value.rank and mask.rank, "with a descriptor, its value and its mask are vectors.")
    if not older:
        expect("a mask", mask.shape, rows, f"{how} without its chunks")
        if value.shape == (chunk,) != own.shape:
            need(not own.layout, "a lane's part comes from a descriptor without a layout. Drop that.")
        else:
            expect("a vector", value.shape, own.shape, f"{how}; a lane's would be [{chunk}]")
        return
    expect("a mask", mask.shape[:1], rows, f"the first of {how}")
    need(len(own.shape) == 1 or op.attr("transpose"), "with sg_map, chunks must be transposed. Add transpose.")
    wanted, how = own.shape[::-1], how + ", transposed" * (len(own.shape) > 1)
    if own.layout:
        need(math.prod(own.layout.lane_data) == chunk, f"wi_data must hold a chunk of {chunk}.")
        wanted, how = (*wanted[:-1], 1), f"{how}, for one lane"
    expect("a vector", value.shape, wanted, how)


def _atomic(op: Op, _: bool) -> None:
    own, (_source, mask, x) = descriptor(op.operands[0].type), op.operands
    _vectors("mask", [mask], "i1")
    _vectors("values", [x, op.result], own.dtype)
    for value in (x, op.result):
        expect("a vector", value.shape, own.shape, "the descriptor's")
    expect("a mask", mask.shape, _rows(own), "the descriptor's without its chunks")
    need(
        op.attr("kind") == "assign" or op.attr("kind").endswith("f") == ("f" in own.dtype),
        f"its kind is not one for {own.dtype}.",
    )


def _dpas(op: Op, older: bool) -> None:
    a, b, *acc = op.operands
    result = op.result
    need(
        all(v.type.kind == "vector" and _SCALAR.fullmatch(v.dtype) for v in (a, b, result)),
        "it takes and gives vectors.",
    )
    need(a.dtype == b.dtype, f"its operands hold {a.dtype} and {b.dtype}. Give both one type.")
    need(all(v.type == result.type for v in acc), f"its accumulator must have its result's type, {spell(result.type)}.")
    if a.rank == b.rank == result.rank == 1 and not older:
        need(
            b.type.size * width(b.dtype) % 32 == 0, f"a lane's part of B, {spell(b.type)}, does not fill 32-bit words."
        )
        return
    need(a.rank == result.rank == 2 and b.rank in (2, 3), "A and the result have two dimensions, and B two or three.")
    inner, why = b.shape[0] * math.prod(b.shape[2:]), f"A's {list(a.shape)} times B's {list(b.shape)}"
    if not (older and b.shape[1] == 1 and inner % a.shape[1] == 0):
        expect("an A", a.shape, (a.shape[0], inner), f"one with the {inner} rows of B's {list(b.shape)} as its columns")
        expect("a result", result.shape, (a.shape[0], b.shape[1]), why)


def _convert(op: Op, _: bool) -> None:
    old, new = op.attr("input_layout"), op.attr("target_layout")
    need(op.result.type.kind == "vector" and _SCALAR.fullmatch(op.result.dtype), "it converts a vector of numbers.")
    need(
        old.has("subgroup") == new.has("subgroup"), "one layout has subgroups and the other none. Give both one level."
    )
    for layout in (old, new):
        need(layout.rank == op.result.rank, f"a layout has rank {layout.rank}, and the vector {op.result.rank}.")
        layout.check(op.result.shape)


def _create_matrix(op: Op, _: bool) -> None:
    source, made = op.operands[0].type, op.result.type
    shared = source.kind == "memref" and is_shared(source) and source.rank in (1, 2) and DYNAMIC not in source.shape
    need(shared and made.kind == MEM_DESC, f"it makes a {MEM_DESC} from a static memref in shared memory.")
    sizes = [type.size * width(type.dtype) for type in (source, made)]
    need(sizes[0] == sizes[1], f"its source has {sizes[0]} bits, and {spell(made)} has {sizes[1]}. Make them agree.")


def _access_matrix(op: Op, _: bool) -> None:
    matrix, value, layout = group(op, "source")[0].type, value_of(op), op.attr("layout")
    need(matrix.kind == MEM_DESC and matrix.rank == 2, f"it needs a {MEM_DESC} of two dimensions.")
    need(value.dtype == matrix.dtype, f"its value holds {value.dtype}, and the matrix {matrix.dtype}.")
    need(len(op.attr("const_offsets")) == 2 and value.rank <= 2, "it needs two offsets, and at most two dimensions.")
    fields, shape = matrix_layout(matrix), (1, 1, *value.shape)[-2:]
    need(
        all(len(part) == 2 and min(part) > 0 for part in fields.values()), "stride and block need two positive entries."
    )
    if any(n > limit for n, limit in zip(shape, matrix.shape, strict=True)):
        raise Invalid(f"expected a value of at most the matrix's {list(matrix.shape)}, but found {list(value.shape)}.")
    if not op.attr("subgroup_block_io"):
        return
    strides = fields.get("stride", (1, 1))
    need(value.rank, "subgroup_block_io moves a vector, not a scalar.")
    need("block" in fields or (value.rank == 2 and not layout), "subgroup_block_io needs a matrix with blocks.")
    need(strides[1] == 1 or (value.rank == 2 and not layout), "subgroup_block_io needs a matrix in row-major order.")
    if layout and layout.lane_layout and value.rank == 2:
        need(layout.lane_data[:1] <= (1,), "subgroup_block_io needs lane_data of 1 row, whose elements are contiguous.")
        expect("lanes", layout.lane_layout, fields["block"], "that of the matrix's blocks")
        need(
            layout.lane_layout[0] == 1, "subgroup_block_io needs its lanes along a row, where elements are contiguous."
        )


def _barrier(op: Op, _: bool) -> None:
    wanted = ["i8", "i8", "!xegpu.nbarrier"][-len(op.operands + op.results) :]
    need([spell(v.type) for v in op.operands + op.results] == wanted, f"its types must be {', '.join(wanted)}.")


_RULES: dict[str, Callable[[Op, bool], object]] = {
    "create_nd_tdesc": _create_block,
    "update_nd_offset": _update_block,
    "prefetch_nd": lambda op, _: _block(op),
    **dict.fromkeys(("load_nd", "store_nd"), _access_block),
    **dict.fromkeys(("create_tdesc", "update_offset"), _create_scattered),
    **dict.fromkeys(("load", "store"), _access_scattered),
    "prefetch": _prefetch,
    "atomic_rmw": _atomic,
    "dpas": _dpas,
    "convert_layout": _convert,
    "create_mem_desc": _create_matrix,
    **dict.fromkeys(("load_matrix", "store_matrix"), _access_matrix),
    **dict.fromkeys(("init_nbarrier", "nbarrier_arrive", "nbarrier_wait"), _barrier),
}
