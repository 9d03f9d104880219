"""Checks of the ops that take only vectors: dpas and convert_layout."""

from __future__ import annotations

import math

from shardwright.core.ir import Op
from shardwright.mlir.asm.literals import format_type
from shardwright.mlir.asm.places import require
from shardwright.xegpu.descriptors import WORD_BITS, bit_width
from shardwright.xegpu.verify.types import expect_shape, is_vector_of_numbers


def check_dpas(op: Op, older: bool) -> None:
    a, b, *accumulators = (operand.type for operand in op.operands)
    result = op.result.type
    require(all(map(is_vector_of_numbers, (a, b, result))), "it takes and gives vectors.")
    require(a.dtype == b.dtype, f"its operands hold {a.dtype} and {b.dtype}. Give both one type.")
    for accumulator in accumulators:
        require(accumulator == result, f"its accumulator must have its result's type, {format_type(result)}.")

    if a.rank == b.rank == result.rank == 1 and not older:
        fills_words = b.size * bit_width(b.dtype) % WORD_BITS == 0
        require(fills_words, f"a lane's part of B, {format_type(b)}, does not fill 32-bit words.")
        return
    require(
        a.rank == result.rank == 2 and b.rank in (2, 3), "A and the result have two dimensions, and B two or three."
    )
    rows, a_columns = a.shape
    words, columns, *packing = b.shape
    depth = words * math.prod(packing)
    # With sg_map a lane has one column of B, and only its share of each row of A.
    if older and columns == 1 and depth % a_columns == 0:
        return
    expect_shape("an A", a.shape, (rows, depth), f"one with the {depth} rows of B's {list(b.shape)} as its columns")
    expect_shape("a result", result.shape, (rows, columns), f"A's {list(a.shape)} times B's {list(b.shape)}")


def check_convert_layout(op: Op, older: bool) -> None:
    vector = op.result.type
    old = op.attr("input_layout")
    new = op.attr("target_layout")
    require(is_vector_of_numbers(vector), "it converts a vector of numbers.")
    require(
        old.has("subgroup") == new.has("subgroup"), "one layout has subgroups and the other none. Give both one level."
    )
    for layout in (old, new):
        require(layout.rank == vector.rank, f"a layout has rank {layout.rank}, and the vector {vector.rank}.")
        layout.check(vector.shape)
