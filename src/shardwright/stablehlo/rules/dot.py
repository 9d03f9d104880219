"""Contractions: matmuls of any rank, and ragged ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from shardwright.core.ir import Op, Struct, Value, traits
from shardwright.core.rules import Index, Loop, Rule, parallel, rule
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.indexing import signed_index
from shardwright.stablehlo.rules.ring import Contraction, ring_rules
from shardwright.stablehlo.targets import Workaround


def _contracting(left: int, right: int) -> Struct:
    """The dimension numbers of a matmul that contracts one dimension and has no batch."""
    return Struct("stablehlo.dot", (("lhs_contracting_dimensions", (left,)), ("rhs_contracting_dimensions", (right,))))


def _contraction_loops(op: Op, numbers: Struct) -> Contraction:
    """The result's loops are the batch, then the left's own, then the right's own."""
    left = parallel(op.operands[0].shape)
    right = parallel(op.operands[1].shape)
    for kind, reduction in (("batching", None), ("contracting", "sum")):
        for i, j in zip(numbers.ints(f"lhs_{kind}_dimensions"), numbers.ints(f"rhs_{kind}_dimensions"), strict=True):
            left[i] = right[j] = Loop(left[i].size, reduction)
    batch = [left[d] for d in numbers.ints("lhs_batching_dimensions")]
    free = [loop for loop in left + right if not (loop in left and loop in right)]
    return Contraction(left, right, batch + free)


@rule("stablehlo.dot_general", "stablehlo.dot", traits=[traits.OWN_KERNEL])
def dot(op: Op) -> list[Rule]:
    """Batch and free dimensions, for nothing; contracted ones leave a partial sum. Where the hardware overlaps, a ring
    can hide the gather of an operand or the reduction of the result."""
    numbers = op.attr("dot_dimension_numbers") or _contracting(op.operands[0].rank - 1, 0)
    loops = _contraction_loops(op, numbers)
    left, right, result = loops
    flops = 2.0 * math.prod(loop.size for loop in {*left, *right})
    contracted = [loop for loop in left if loop.reduction]
    n = len(contracted)
    is_weight_gradient = n > 1 and left[:n] == right[:n] == contracted and not numbers.ints("lhs_batching_dimensions")
    emit = partial(_emit_weight_gradient, n) if is_weight_gradient else None
    plain = Rule([left, right], [result], emit, masked=(0, 1), flops=flops, reads=(1, 1))
    return [plain, *ring_rules(loops, flops)] if op.name == "stablehlo.dot_general" else [plain]


def _emit_weight_gradient(contracted: int, local: Local) -> Sequence[Value]:
    """Both operands start with the same `contracted` dimensions, which some targets want merged into one."""
    b = local.b
    if not b.target.needs(Workaround.SINGLE_CONTRACTION):
        return local.emit()

    def as_matrix(tile: Value) -> Value:
        return b.reshape(tile, (math.prod(tile.shape[:contracted]), math.prod(tile.shape[contracted:])))

    x, y = map(as_matrix, local.tiles)
    type = local.op.result.type.with_shape((x.shape[1], y.shape[1]))
    (product,) = local.emit([x, y], [type], dot_dimension_numbers=_contracting(0, 0))
    return [b.reshape(product, local.types[0].shape)]


@rule("chlo.ragged_dot")
def ragged_dot(op: Op) -> Rule:
    """As `dot_general`. Along the ragged dimension, each device clips the group sizes to its tile."""
    numbers = op.attr("ragged_dot_dimension_numbers")
    left, right, result = _contraction_loops(op, numbers)
    ragged = left[numbers.ints("lhs_ragged_dimensions")[0]]
    groups = [right[d] for d in numbers.ints("rhs_group_dimensions")]
    flops = 2.0 * math.prod(loop.size for loop in {*left, *right} if loop not in groups)

    # The sizes have a dimension for each that precedes the ragged one: batch dimensions, then those of its own kind.
    in_order = [left[d] for d in numbers.ints("lhs_batching_dimensions")]
    if ragged.reduction:
        in_order += [left[d] for d in numbers.ints("lhs_contracting_dimensions")]
    else:
        in_order += [loop for loop in left if loop not in right]
    preceding = in_order[: in_order.index(ragged)]
    sizes = [*preceding[: op.operands[2].rank - 1], None]

    # The dimension that counts the groups stays whole, wherever it is.
    weights = [None if loop in groups else loop for loop in right]
    output: list[Index] = [loop for loop in result if loop not in groups]
    if ragged.reduction:
        output.insert(0, None)
    emit = partial(_emit_ragged_dot, ragged)
    return Rule([left, weights, sizes], [output], emit, masked=(0, 1), flops=flops, reads=(1, 1, 1))


def _emit_ragged_dot(ragged: Loop, local: Local) -> Sequence[Value]:
    x, y, sizes = local.tiles
    # A kernel trusts the sizes to fit, so their padding must be zero.
    for dim, axes in enumerate(local.option.operands[2].dims):
        sizes = local.b.mask_padding(sizes, dim, axes, local.op.operands[2].shape[dim], 0)
    if local.axes(ragged):
        sizes = _clip_group_sizes(local, sizes, ragged)
    return local.emit([x, y, sizes])


def _clip_group_sizes(local: Local, sizes: Value, ragged: Loop) -> Value:
    """How much of each group lies in this device's tile of the ragged dimension."""
    b = local.b
    last = sizes.rank - 1
    tile_size = local.size(ragged)
    signed = signed_index(b, sizes, ragged.size)

    # A group ends at the sum of the sizes up to its own: one row of a triangle.
    square = (*sizes.shape, sizes.shape[last])
    triangle = b.compare(b.iota(square, last + 1), "LE", b.iota(square, last))
    terms = b.select(triangle, b.broadcast(signed, square, (*range(last), last + 1)), 0)
    ends = b.subtract(b.reduce_with(terms, (last + 1,), "sum"), b.offset(local.axes(ragged), tile_size))

    clipped_ends = b.clamp(ends, 0, tile_size)
    clipped_starts = b.clamp(b.subtract(ends, signed), 0, tile_size)
    return b.convert(b.subtract(clipped_ends, clipped_starts), sizes.dtype)
