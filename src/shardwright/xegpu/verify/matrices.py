"""Checks of the ops on a matrix in shared memory, which is a `!xegpu.mem_desc`."""

from __future__ import annotations

from shardwright.core.ir import Op
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import format_type
from shardwright.mlir.asm.places import require
from shardwright.xegpu.accesses import moved_type, source_of
from shardwright.xegpu.descriptors import MEM_DESC, MatrixFormat, bit_width, is_shared, parse_matrix_format
from shardwright.xegpu.verify.types import expect_shape


def check_create(op: Op, older: bool) -> None:
    source = op.operands[0].type
    matrix = op.result.type
    is_static = source.kind == "memref" and source.rank in (1, 2) and DYNAMIC not in source.shape
    require(
        is_static and is_shared(source) and matrix.kind == MEM_DESC,
        f"it makes a {MEM_DESC} from a static memref in shared memory.",
    )
    source_bits = source.size * bit_width(source.dtype)
    matrix_bits = matrix.size * bit_width(matrix.dtype)
    require(
        source_bits == matrix_bits,
        f"its source has {source_bits} bits, and {format_type(matrix)} has {matrix_bits}. Make them agree.",
    )


def check_access(op: Op, older: bool) -> None:
    matrix = source_of(op).type
    moved = moved_type(op)
    require(matrix.kind == MEM_DESC and matrix.rank == 2, f"it needs a {MEM_DESC} of two dimensions.")
    require(moved.dtype == matrix.dtype, f"its value holds {moved.dtype}, and the matrix {matrix.dtype}.")
    require(len(op.attr("const_offsets")) == 2 and moved.rank <= 2, "it needs two offsets, and at most two dimensions.")

    format = parse_matrix_format(matrix)
    for entries in (format.stride, format.block):
        if entries:
            require(len(entries) == 2 and min(entries) > 0, "stride and block need two positive entries.")
    shape = (1, 1, *moved.shape)[-2:]
    require(
        all(size <= limit for size, limit in zip(shape, matrix.shape, strict=True)),
        f"expected a value of at most the matrix's {list(matrix.shape)}, but found {list(moved.shape)}.",
    )
    if op.attr("subgroup_block_io"):
        _check_block_io(op, format)


def _check_block_io(op: Op, format: MatrixFormat) -> None:
    """With subgroup_block_io, the lanes move adjacent elements together."""
    rank = moved_type(op).rank
    layout = op.attr("layout")
    require(rank, "subgroup_block_io moves a vector, not a scalar.")
    if rank == 2 and not layout:
        return
    require(format.block, "subgroup_block_io needs a matrix with blocks.")
    require(not format.stride or format.stride[1] == 1, "subgroup_block_io needs a matrix in row-major order.")
    if rank == 2 and layout.lane_layout:
        require(
            not layout.lane_data or layout.lane_data[0] == 1,
            "subgroup_block_io needs lane_data of 1 row, whose elements are contiguous.",
        )
        expect_shape("lanes", layout.lane_layout, format.block, "that of the matrix's blocks")
        require(
            layout.lane_layout[0] == 1, "subgroup_block_io needs its lanes along a row, where elements are contiguous."
        )
