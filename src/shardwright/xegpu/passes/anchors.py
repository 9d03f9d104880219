"""Where propagation starts: the layouts that ops state, and those that the hardware has by default."""

from __future__ import annotations

import math
from typing import NamedTuple

from shardwright.core.ir import Op, Value
from shardwright.xegpu.accesses import MEMORY_OPS, SCATTERED_OPS, chunk_size_of, descriptor_of, moved_value
from shardwright.xegpu.chips import DPAS_ROWS, dpas_depth
from shardwright.xegpu.descriptors import elements_per_word
from shardwright.xegpu.kernel import result_layout
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.levels import Shape, hardware_level


class Anchor(NamedTuple):
    """A layout that an op gives to one of its operands, or to its result."""

    value: Value
    layout: Layout


def dpas_vectors(op: Op) -> dict[str, Value]:
    """The vectors of a dpas, by the attributes that give their layouts."""
    return {"layout_a": op.operands[0], "layout_b": op.operands[1], "layout_cd": op.result}


def stated_anchors(op: Op) -> list[Anchor]:
    """Those in the op's attributes and its descriptor. Of several for one vector, the first counts most."""
    stated: list[tuple[Value, Layout | None]] = []
    on_result = [(result, result_layout(op)) for result in op.results[:1]]
    if op.name == "xegpu.dpas":
        stated += [(value, op.attr(key)) for key, value in dpas_vectors(op).items()]
        stated += [(accumulator, op.attr("layout_cd")) for accumulator in op.operands[2:]]
        stated += on_result
    elif op.name == "xegpu.convert_layout":
        stated += [(op.operands[0], op.attr("input_layout")), (op.result, op.attr("target_layout"))]
    elif op.name in MEMORY_OPS and (moved := moved_value(op)):
        stated += [(moved, op.attr("layout")), *on_result]
        descriptor = descriptor_of(op)
        if descriptor and not op.attr("transpose"):
            stated.append((moved, descriptor.layout))
    else:
        stated += on_result
    return [Anchor(value, layout) for value, layout in stated if layout and value.rank and layout.rank == value.rank]


def stated_layouts(op: Op, value: Value) -> list[Layout]:
    return [anchor.layout for anchor in stated_anchors(op) if anchor.value is value]


def default_anchors(op: Op, level: str, lanes: int) -> list[Anchor]:
    """The hardware's own layouts at the level "inst" or "lane", for those of the op's vectors that they fit."""
    found: list[tuple[Value, Layout | None]] = []
    if op.name == "xegpu.dpas":
        found = [(value, _dpas_default(key, value, level, lanes)) for key, value in dpas_vectors(op).items()]
    elif op.name in MEMORY_OPS:
        moved = moved_value(op)
        has_chunks = op.name in SCATTERED_OPS and chunk_size_of(op) > 1
        make_default = _chunked_default if has_chunks else _access_default
        if moved and moved.rank:
            found = [(moved, make_default(moved, level, lanes))]
    return [Anchor(value, layout) for value, layout in found if layout]


def _divides(block: Shape, shape: Shape) -> bool:
    return all(size % step == 0 for size, step in zip(shape, block, strict=True))


def _in_hardware_blocks(shape: Shape, block: Shape, level: str, lanes: int, lane_data: Shape = ()) -> Layout | None:
    """The layout in which one instruction takes a `block`, if there is one."""
    dealt = hardware_level(block, lanes) if _divides(block, shape) else None
    if not dealt:
        return None
    if level == "inst":
        return Layout(inst_data=block)
    return Layout(lane_layout=tuple(cut.axis.size for cut in dealt.cuts), lane_data=lane_data or dealt.block)


def _dpas_default(key: str, value: Value, level: str, lanes: int) -> Layout | None:
    depth = dpas_depth(value.dtype)
    if key == "layout_b":
        packed = (elements_per_word(value.dtype), 1)
        return _in_hardware_blocks(value.shape, (depth, lanes), level, lanes, lane_data=packed)
    rows = value.shape[0]
    if rows > DPAS_ROWS:
        rows = math.gcd(rows, DPAS_ROWS)
    columns = depth if key == "layout_a" else lanes
    return _in_hardware_blocks(value.shape, (rows, columns), level, lanes)


def _access_default(value: Value, level: str, lanes: int) -> Layout | None:
    *rows, columns = value.shape
    block = (*(math.gcd(size, DPAS_ROWS) for size in rows), min(columns, lanes))
    return _in_hardware_blocks(value.shape, block, level, lanes)


def _chunked_default(value: Value, level: str, lanes: int) -> Layout | None:
    """Each lane has one chunk, which is the last dimension."""
    if value.rank < 2 or value.shape[-2] % lanes:
        return None
    ones = (1,) * (value.rank - 2)
    chunk = value.shape[-1]
    if level == "inst":
        return Layout(inst_data=(*ones, lanes, chunk))
    packing = math.gcd(elements_per_word(value.dtype), chunk)
    return Layout(lane_layout=(*ones, lanes, 1), lane_data=(*ones, 1, packing))
