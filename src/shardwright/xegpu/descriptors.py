"""What the types `!xegpu.tensor_desc` and `!xegpu.mem_desc` say.

A tensor descriptor points at a block of a buffer, or, if it is scattered, at a chunk of elements for each of a vector
of offsets. A memory descriptor shows shared memory as a matrix.

>>> Descriptor((16, 4), "f32", scattered=True, chunk_size=4).type.form
'!xegpu.tensor_desc<{}, #xegpu.scatter_tdesc_attr<chunk_size = 4 : i64>>'
"""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import NamedTuple

from shardwright.core.ir import Type
from shardwright.core.ir.types import bits
from shardwright.mlir.asm.places import Invalid, require
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.levels import IndexLike, Shape

TENSOR_DESC = "!xegpu.tensor_desc"
MEM_DESC = "!xegpu.mem_desc"
WORD_BITS = 32  # The hardware packs narrower elements into words of this size.

# The entries that each kind of encoding may have, with a pattern for their values.
_ENCODINGS = {
    "block": {"memory_space": "global|slm", "array_length": r"-?\d{1,9}", "boundary_check": "true|false"},
    "scatter": {"memory_space": "global|slm", "chunk_size": r"-?\d{1,9}"},
}
_FORM = r".*?\{\}(?:, #xegpu\.(block|scatter)_tdesc_attr<(.*?)>)?(?:, (.*))?>"
_SHARED_SPACE = r", (3( : i\d+)?|#gpu.address_space<workgroup>|#xegpu<memory_space slm>)>$"


def bit_width(dtype: str) -> int:
    """That of an element as the hardware stores it."""
    return {"i1": 1, "tf32": 32}.get(dtype) or bits(dtype.removeprefix("s"))


def elements_per_word(dtype: str) -> int:
    return max(WORD_BITS // (bit_width(dtype) or WORD_BITS), 1)


def is_shared(type: Type) -> bool:
    """Whether a memref lies in the workgroup's memory, which XeGPU calls slm."""
    return bool(re.search(_SHARED_SPACE, type.form))


class Descriptor(NamedTuple):
    """A `!xegpu.tensor_desc` type."""

    shape: Shape
    dtype: str
    scattered: bool = False
    memory_space: str = "global"
    array_length: int = 1  # how many blocks, side by side, a load gives
    boundary_check: bool = True  # whether elements outside the buffer are skipped
    chunk_size: int = 1  # how many elements follow each offset
    layout: Layout | None = None
    has_sg_map: bool = False  # whether the layout is spelled so

    @property
    def size(self) -> int:
        """How many elements an access moves."""
        return math.prod(self.shape) * self.array_length

    @property
    def type(self) -> Type:
        kind = "scatter" if self.scattered else "block"
        entries = []
        for key in _ENCODINGS[kind]:
            value = getattr(self, key)
            if value != self._field_defaults[key]:
                entries.append(f"{key} = {value} : i64" if type(value) is int else f"{key} = {str(value).lower()}")
        parameters = ["{}"]
        if entries or self.scattered:
            parameters.append(f"#xegpu.{kind}_tdesc_attr<{', '.join(entries)}>")
        if self.layout:
            parameters.append(str(self.layout))
        return Type(self.shape, self.dtype, f"{TENSOR_DESC}<{', '.join(parameters)}>")


@lru_cache(maxsize=1024)
def parse_descriptor(type: Type) -> Descriptor:
    require(type.kind == TENSOR_DESC, f"it needs a {TENSOR_DESC} here.")
    found = re.fullmatch(_FORM, type.form)
    assert found
    kind, encoding, layout_text = found.groups(default="")
    entries = _parse_encoding(kind, encoding)
    has_sg_map = "sg_map" in layout_text
    layout = Layout.parse(layout_text) if layout_text else None
    if layout and has_sg_map:
        layout = layout.on(type.shape)
    return Descriptor(
        type.shape,
        type.dtype,
        scattered=kind == "scatter",
        memory_space=entries.get("memory_space", "global"),
        array_length=int(entries.get("array_length", 1)),
        boundary_check=entries.get("boundary_check") != "false",
        chunk_size=int(entries.get("chunk_size", 1)),
        layout=layout,
        has_sg_map=has_sg_map,
    )


def _parse_encoding(kind: str, text: str) -> dict[str, str]:
    entries = {}
    for entry in filter(None, text.split(", ")):
        untyped = re.sub(r" ?: ?i\d+$", "", entry)
        key, _, value = untyped.partition(" = ")
        patterns = _ENCODINGS[kind]
        if key not in patterns or not re.fullmatch(patterns[key], value):
            raise Invalid(f"a descriptor cannot have {entry}. It has {', '.join(patterns)}.")
        entries[key] = value
    return entries


class MatrixFormat(NamedTuple):
    """The `#xegpu.mem_layout` of a `!xegpu.mem_desc` type. What it does not give is empty."""

    stride: Shape = ()
    block: Shape = ()


@lru_cache(maxsize=256)
def parse_matrix_format(type: Type) -> MatrixFormat:
    found = re.findall(r"(stride|block) = \[([\d, ]+)\]", type.form)
    return MatrixFormat(**{key: tuple(map(int, numbers.split(","))) for key, numbers in found})


def matrix_offset(type: Type, row: IndexLike, column: IndexLike) -> IndexLike:
    """Where an element of a `mem_desc` lies. Blocks follow each other in the order that their elements do."""
    format = parse_matrix_format(type)
    rows, columns = type.shape
    row_stride, column_stride = format.stride or (columns, 1)
    if not format.block:
        return row * row_stride + column * column_stride
    if row_stride >= column_stride:
        return _blocked_offset(row, column, format.block, columns)
    return _blocked_offset(column, row, format.block[::-1], rows)


def _blocked_offset(major: IndexLike, minor: IndexLike, block: Shape, minor_size: int) -> IndexLike:
    height, width = block
    block_number = major // height * (minor_size // width) + minor // width
    return block_number * (height * width) + major % height * width + minor % width
