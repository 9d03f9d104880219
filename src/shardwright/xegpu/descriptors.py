"""What the types `!xegpu.tensor_desc` and `!xegpu.mem_desc` say, and what an access through one moves."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.ir import Op, Type
from shardwright.core.ir.types import bits
from shardwright.mlir.asm.places import need
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.levels import Shape, native

TENSOR_DESC, MEM_DESC = "!xegpu.tensor_desc", "!xegpu.mem_desc"
_ENCODED = {
    "block": {"memory_space": "global|slm", "array_length": r"-?\d{1,9}", "boundary_check": "true|false"},
    "scatter": {"memory_space": "global|slm", "chunk_size": r"-?\d{1,9}"},
}


def width(dtype: str) -> int:
    """In bits, as the hardware stores it."""
    return {"i1": 1, "tf32": 32}.get(dtype) or bits(dtype.removeprefix("s"))


def is_shared(type: Type) -> bool:
    """Whether a memref lies in the workgroup's memory."""
    return bool(re.search(r", (3( : i\d+)?|#gpu.address_space<workgroup>|#xegpu<memory_space slm>)>$", type.form))


class Descriptor(NamedTuple):
    shape: Shape
    dtype: str
    scattered: bool = False
    memory_space: str = "global"
    array_length: int = 1
    boundary_check: bool = True
    chunk_size: int = 1
    layout: Layout | None = None
    is_older: bool = False  # whether its layout is an sg_map

    @property
    def type(self) -> Type:
        plain = Descriptor((), "")
        own = {
            k: v
            for k in _ENCODED["scatter" if self.scattered else "block"]
            if (v := getattr(self, k)) != getattr(plain, k)
        }
        fields = ", ".join(f"{k} = {str(v).lower()}{' : i64' * (type(v) is int)}" for k, v in own.items())
        encoding = f", #xegpu.{'scatter' if self.scattered else 'block'}_tdesc_attr<{fields}>" * bool(
            own or self.scattered
        )
        return Type(self.shape, self.dtype, f"{TENSOR_DESC}<{{}}{encoding}{f', {self.layout}' if self.layout else ''}>")


@lru_cache(maxsize=1024)
def descriptor(type: Type) -> Descriptor:
    need(type.kind == TENSOR_DESC, f"it needs a {TENSOR_DESC} here.")
    found = re.fullmatch(r".*?\{\}(?:, #xegpu\.(block|scatter)_tdesc_attr<(.*?)>)?(?:, (.*))?>", type.form)
    assert found
    given: dict[str, Any] = {}
    for entry in filter(None, (found[2] or "").split(", ")):
        key, _, value = re.sub(r" ?: ?i\d+$", "", entry).partition(" = ")
        known = _ENCODED[found[1]]
        need(
            re.fullmatch(known.get(key, "(?!)"), value), f"a descriptor cannot have {entry}. It has {', '.join(known)}."
        )
        given[key] = value if key == "memory_space" else value == "true" if key == "boundary_check" else int(value)
    layout, older = Layout.parse(found[3]) if found[3] else None, "sg_map" in (found[3] or "")
    layout = layout.on(type.shape) if layout and older else layout
    return Descriptor(type.shape, type.dtype, found[1] == "scatter", **given, layout=layout, is_older=older)


def descriptor_of(op: Op) -> Descriptor | None:
    return next((descriptor(v.type) for v in op.operands if v.type.kind == TENSOR_DESC), None)


def value_of(op: Op) -> Type:
    """What an access loads or stores."""
    return (op.results or op.operands)[0].type


def order_of(op: Op, rank: int) -> Shape:
    return op.attr("transpose") or tuple(range(rank))


def loaded_shape(op: Op, own: Descriptor, lanes: Shape = ()) -> tuple[Shape, str]:
    """The shape that a block access has for a whole subgroup, or for one of a grid of `lanes`; and how that follows."""
    shape, how = [own.shape[d] for d in order_of(op, len(own.shape))], f"the descriptor's {list(own.shape)}"
    how += f", transposed to {shape}" * bool(op.attr("transpose"))
    if lanes:
        shape, how = [size // n for size, n in zip(shape, lanes, strict=True)], f"{how}, over wi_layout {list(lanes)}"
    if op.attr("packed") and len(shape) == 2:
        factor = value_of(op).shape[-1]
        shape, how = [shape[0] // factor, shape[1], factor], f"{how}, with its rows packed by {factor}"
    if own.array_length > 1:
        shape, how = [own.array_length, *shape], f"{how}, behind array_length {own.array_length}"
    return tuple(shape), how


def lanes_of(op: Op, own: Descriptor) -> int:
    """Among how many lanes a block access is dealt out. 1 if every thread has all of it."""
    return math.prod(own.shape) * own.array_length // max(value_of(op).size, 1)


@lru_cache(maxsize=1024)
def block_places(op: Op) -> np.ndarray:
    """For each dimension of the descriptor, each lane and each slot, the element's distance from the corner."""
    own, value = descriptor_of(op), value_of(op)
    assert own
    places = np.indices(own.shape).transpose(0, *(1 + d for d in order_of(op, len(own.shape))))
    shape, lanes = places.shape[1:], lanes_of(op, own)
    if lanes > 1:
        level = own.layout.level("lane", shape) if own.layout else native(shape, lanes)
        need(
            level,
            f"{lanes} lanes cannot share rows of {shape[-1]} elements. Use a width that divides or is a multiple.",
        )
        assert level
        places = places.reshape(len(shape), -1)[:, level.table()].reshape(len(shape), lanes, *level.local)
    else:
        places = places[:, None]
    if op.attr("packed") and len(shape) == 2 and value.rank > 1:
        places = places.reshape(2, lanes, -1, value.shape[-1], places.shape[-1]).swapaxes(-1, -2)
    blocks = np.stack([places.reshape(len(shape), lanes, -1)] * own.array_length, 2)
    blocks[-1] += np.arange(own.array_length)[:, None] * own.shape[-1]
    return blocks.reshape(len(shape), lanes, -1)


def chunk_of(op: Op) -> int:
    own = descriptor_of(op)
    return own.chunk_size if own else op.attr("chunk_size", 1)


@lru_cache(maxsize=256)
def matrix_layout(type: Type) -> dict[str, Shape]:
    found = re.findall(r"(stride|block) = \[([\d, ]+)\]", type.form)
    return {key: tuple(map(int, numbers.split(","))) for key, numbers in found}


def matrix_offset(type: Type, row: Any, column: Any) -> Any:
    """Where an element of a `mem_desc` lies. Blocks follow each other in the order that their elements do."""
    layout = matrix_layout(type)
    strides = layout.get("stride", (type.shape[1], 1))
    if "block" not in layout:
        return row * strides[0] + column * strides[1]
    step = 1 if strides[0] >= strides[1] else -1
    (major, minor), (tall, wide), length = (row, column)[::step], layout["block"][::step], type.shape[::step][1]
    return (major // tall * (length // wide) + minor // wide) * (tall * wide) + major % tall * wide + minor % wide
