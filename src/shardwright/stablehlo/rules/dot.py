"""Contractions: matmuls of any rank, with scaled blocks, and ragged ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from shardwright.core.ir import Op, Struct, Value, traits
from shardwright.core.rules import Index, Loop, Rule, parallel, rule
from shardwright.core.sharding import count
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.rules.indexing import signed_index
from shardwright.stablehlo.rules.opaque import FLOPS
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


@rule("stablehlo.dot_general", "stablehlo.dot", traits=[traits.OWN_KERNEL, traits.CONVERTS_OPERANDS])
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
    rules = [plain, *ring_rules(loops, flops)] if op.name == "stablehlo.dot_general" else [plain]
    return [replace(each, full_precision=True) for each in rules] if wants_full_precision(op) else rules


def wants_full_precision(op: Op) -> bool:
    """Whether a product of f32 operands may not round them first."""
    return "HIGHEST" in str(op.attr("precision_config"))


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


def block_scaled_dot(op: Op) -> list[Rule]:
    """The custom call of `scaled_matmul`. Its contraction is cut only between the blocks that share a scale."""
    if [value.rank for value in op.operands[:4]] != [3] * 4:
        return []
    left, right, left_scales, right_scales = op.operands[:4]
    batch, rows, columns = parallel(op.result.shape)
    blocks = Loop(math.gcd(left_scales.shape[2], right_scales.shape[2]), "sum", even=True)

    def indices(own: Loop, value: Value) -> list[Index]:
        return [batch, own, (blocks, Loop(value.shape[2] // max(blocks.size, 1), whole=True))]

    operands = list(map(indices, (rows, columns, rows, columns), (left, right, left_scales, right_scales)))
    operands += [[None] * value.rank for value in op.operands[4:]]  # a scale for all
    flops = 2.0 * op.result.type.size * left.shape[2]
    return [Rule(operands, [[batch, rows, columns]], flops=flops, reads=[1] * len(operands))]


def ragged_dot(op: Op) -> Rule:
    """As `dot_general`. Along the ragged dimension, each device clips the group sizes to its tile. Along the groups,
    each multiplies the rows of its own, which leaves a partial sum unless the result has the groups too."""
    return _RaggedDot(op).rule()


class _RaggedDot:
    """The ragged dimension of the left operand is cut into consecutive groups, whose sizes are the third operand.

    If it is a free dimension, each group has a matrix on the right. If it is contracted, each has one in the result.
    """

    def __init__(self, op: Op) -> None:
        self.op = op
        self.numbers = op.attr("ragged_dot_dimension_numbers")
        self.loops = _contraction_loops(op, self.numbers)
        self.ragged = self.loops.left[self.numbers.ints("lhs_ragged_dimensions")[0]]
        self.matrices = [self.loops.right[d] for d in self.numbers.ints("rhs_group_dimensions")]
        sizes = op.operands[2]
        # With several rows of sizes, a device's groups would start at another place for each.
        can_split = sizes.rank == 1 and bool(self.matrices or self.ragged.reduction)
        self.groups = Loop(sizes.shape[-1], "sum" if self.matrices else None, whole=not can_split, even=True)

    def rule(self) -> Rule:
        left, right, result = self.loops
        flops = 2.0 * math.prod(loop.size for loop in {*left, *right} if loop not in self.matrices)
        weights = [self.groups if loop in self.matrices else loop for loop in right]
        output = [loop for loop in result if loop not in self.matrices]
        if self.ragged.reduction:
            output.insert(0, self.groups)
        operands: list[Sequence[Index]] = [left, weights, [*self._preceding()[: self.op.operands[2].rank - 1], None]]
        return Rule(operands, [output], self.emit, masked=(0, 1), flops=self.op.attr(FLOPS, flops), reads=(1, 1, 1))

    def _preceding(self) -> list[Loop]:
        """The sizes may have a dimension for each before the ragged one: the batch, then those of its own kind."""
        left, right, _ = self.loops
        in_order = [left[d] for d in self.numbers.ints("lhs_batching_dimensions")]
        if self.ragged.reduction:
            in_order += [left[d] for d in self.numbers.ints("lhs_contracting_dimensions")]
        else:
            in_order += [loop for loop in left if loop not in right]
        return in_order[: in_order.index(self.ragged)]

    def emit(self, local: Local) -> Sequence[Value]:
        x, y, sizes = local.tiles
        # A kernel trusts the sizes to fit, so their padding must be zero.
        for dim, axes in enumerate(local.option.operands[2].dims):
            sizes = local.b.mask_padding(sizes, dim, axes, local.op.operands[2].shape[dim], 0)
        if local.axes(self.ragged):
            sizes = self._clipped(local, sizes)
        if local.axes(self.groups):
            return [self._emit_own_groups(local, x, y, sizes)]
        return local.emit([x, y, sizes])

    def _clipped(self, local: Local, sizes: Value) -> Value:
        """How much of each group lies in this device's tile of the ragged dimension."""
        b = local.b
        tile_size = local.size(self.ragged)
        signed = signed_index(b, sizes, self.ragged.size)
        ends = b.subtract(_group_ends(b, signed), b.offset(local.axes(self.ragged), tile_size))
        clipped_ends = b.clamp(ends, 0, tile_size)
        clipped_starts = b.clamp(b.subtract(ends, signed), 0, tile_size)
        return b.convert(b.subtract(clipped_ends, clipped_starts), sizes.dtype)

    def _emit_own_groups(self, local: Local, x: Value, y: Value, sizes: Value) -> Value:
        """The first group starts at row 0, so the rows of this device's groups are moved there, and the result back."""
        b = local.b
        axes = local.axes(self.groups)
        rows = local.size(self.ragged)
        own = local.size(self.groups)
        first = b.offset(axes, own)
        signed = signed_index(b, sizes, self.ragged.size)
        ends = b.clamp(_group_ends(b, signed), 0, rows)
        bounds = b.window(b.pad(ends, 0, 1, 0), 0, first, own + 1)
        start = b.reshape(b.slice(bounds, 0, 0, 1), ())
        stop = b.reshape(b.slice(bounds, 0, own, own + 1), ())
        own_sizes = b.convert(b.subtract(b.slice(bounds, 0, 1, own + 1), b.slice(bounds, 0, 0, own)), sizes.dtype)

        def to_front(tile: Value, dim: int) -> Value:
            return b.window(b.pad(tile, dim, 0, rows), dim, start, rows)

        x = to_front(x, self.loops.left.index(self.ragged))
        if self.ragged.reduction:
            y = to_front(y, self.loops.right.index(self.ragged))
        # Only the rows of its own groups cost anything, and the groups are taken to be of like sizes.
        share = math.prod(local.size(loop) / loop.size for loop in local.option.rule.loops if loop is not self.groups)
        (product,) = local.emit([x, y, own_sizes], **{FLOPS: local.option.rule.flops * share / count(axes)})
        if self.ragged.reduction:
            return product
        dim = list(local.option.rule.results[0]).index(self.ragged)
        in_place = b.window(b.pad(product, dim, rows, 0), dim, b.subtract(b.full(rows, start.type), start), rows)
        # A kernel need not write the rows past its last group.
        return b.select_along(dim, b.within(b.iota((rows,), 0, start.dtype), start, stop), in_place, 0)


def _group_ends(b: DeviceBuilder, sizes: Value) -> Value:
    """A group ends at the sum of the sizes up to its own: one row of a triangle."""
    last = sizes.rank - 1
    square = (*sizes.shape, sizes.shape[last])
    triangle = b.compare(b.iota(square, last + 1), "LE", b.iota(square, last))
    terms = b.select(triangle, b.broadcast(sizes, square, (*range(last), last + 1)), 0)
    return b.reduce_with(terms, (last + 1,), "sum")
