"""Checks of what a given chip can do, beyond what the dialect asks."""

from __future__ import annotations

from shardwright.core.ir import Op
from shardwright.mlir.asm.literals import format_type
from shardwright.mlir.asm.places import require
from shardwright.xegpu.accesses import descriptor_of, lanes_per_block, moved_type
from shardwright.xegpu.chips import DPAS_ROWS, LANES, dpas_depth
from shardwright.xegpu.descriptors import TENSOR_DESC, WORD_BITS, Descriptor, bit_width, parse_descriptor
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.levels import Shape


def check_for_chip(op: Op, chip: str) -> None:
    _check_lane_counts(op, chip)
    descriptor = descriptor_of(op)
    if descriptor and op.name in ("xegpu.load_nd", "xegpu.store_nd"):
        _check_block_access(op, descriptor, chip)
    elif op.name == "xegpu.dpas":
        _check_dpas(op, chip)


def _check_lane_counts(op: Op, chip: str) -> None:
    lanes = LANES[chip]
    layouts = [parse_descriptor(v.type).layout for v in op.results + op.operands if v.type.kind == TENSOR_DESC]
    layouts += [attribute for _, attribute in op.attrs if isinstance(attribute, Layout)]
    for layout in layouts:
        if layout and layout.lane_layout:
            require(
                layout.lanes == lanes, f"the layout has {layout.lanes} lanes, and a subgroup of {chip} has {lanes}."
            )


def _check_block_access(op: Op, descriptor: Descriptor, chip: str) -> None:
    moved = moved_type(op)
    bits = bit_width(descriptor.dtype)
    lanes = lanes_per_block(op, descriptor)
    require(
        lanes in (1, LANES[chip]),
        f"{format_type(moved)} is the part of one of {lanes} lanes, and a subgroup of {chip} has {LANES[chip]}.",
    )
    require(not (op.attr("packed") and op.attr("transpose")), f"{chip} cannot both pack and transpose. Drop one.")
    if op.attr("transpose") not in (None, (0, 1)):
        require(bits >= WORD_BITS, f"{chip} transposes only elements of 32 and 64 bits.")
    if op.attr("packed"):
        fills_words = bits < WORD_BITS and (moved.rank == 1 or moved.shape[-1] * bits == WORD_BITS)
        require(fills_words, f"{chip} packs smaller elements into 32 bits, and {format_type(moved)} does not.")


def _check_dpas(op: Op, chip: str) -> None:
    a = op.operands[0].type
    b = op.operands[1].type
    result = op.result.type
    lanes = LANES[chip]
    depth = dpas_depth(a.dtype)
    ability = f"{chip} multiplies up to {DPAS_ROWS}x{depth} by {depth}x{lanes} in {a.dtype}"

    is_for_one_lane = result.rank == 1 or result.shape[1] == 1
    if is_for_one_lane:
        fits = result.size <= DPAS_ROWS and b.size == depth and a.size * lanes == result.size * depth
        require(
            fits,
            f"{ability}. Lanes with {format_type(a)}, {format_type(b)} and {format_type(result)} are no part of that.",
        )
        return
    m, n = _instruction_shape(op.attr("layout_cd"), result.shape)[-2:]
    k = _instruction_shape(op.attr("layout_a"), a.shape)[-1]
    fits = (m <= DPAS_ROWS or m % DPAS_ROWS == 0) and n % lanes == 0 and k % depth == 0
    require(fits, f"{ability}, and {m}x{k} by {k}x{n} cannot be made of such steps.")


def _instruction_shape(layout: Layout | None, shape: Shape) -> Shape:
    return layout.inst_data if layout and layout.inst_data else shape
