"""Contractions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardwright.core.ir import Op, Struct, Value, traits
from shardwright.core.rules import Index, Loop, Rule, parallel, rule
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.indexing import signed
from shardwright.stablehlo.rules.ring import windowed
from shardwright.stablehlo.targets import Workaround


def _contraction(op: Op, numbers: Struct) -> tuple[list[Loop], list[Loop], list[Loop]]:
    """The loops of the two operands, and the result's: batch, then the left's own, then the right's own."""
    left, right = parallel(op.operands[0].shape), parallel(op.operands[1].shape)
    for kind, reduction in (("batching", None), ("contracting", "sum")):
        for i, j in zip(numbers.ints(f"lhs_{kind}_dimensions"), numbers.ints(f"rhs_{kind}_dimensions"), strict=True):
            left[i] = right[j] = Loop(left[i].size, reduction)
    batch = [left[d] for d in numbers.ints("lhs_batching_dimensions")]
    return left, right, batch + [loop for loop in left + right if not (loop in left and loop in right)]


@rule("stablehlo.dot_general", "stablehlo.dot", traits=[traits.OWN_KERNEL])
def dot(op: Op) -> list[Rule]:
    """Batch and free dimensions, for nothing; contracted ones leave a partial sum. Where the hardware overlaps, a ring
    can hide the gather of an operand or the reduction of the result."""
    plain = (("lhs_contracting_dimensions", (op.operands[0].rank - 1,)), ("rhs_contracting_dimensions", (0,)))
    left, right, result = _contraction(op, op.attr("dot_dimension_numbers", Struct("", plain)))
    flops = 2.0 * math.prod(loop.size for loop in {*left, *right})
    shared = [loop for loop in left if loop.reduction]
    leading = (
        len(shared) > 1
        and left[: len(shared)] == right[: len(shared)] == shared
        and len(result) == len({*left} ^ {*right})
    )

    def as_matrices(local: Local) -> Sequence[Value]:
        """A weight's gradient, with its contracted dimensions merged into one."""
        if not local.b.target.needs(Workaround.SINGLE_CONTRACTION):
            return local.emit()
        b, n = local.b, len(shared)
        x, y = (b.reshape(t, (math.prod(t.shape[:n]), math.prod(t.shape[n:]))) for t in local.tiles)
        numbers = Struct("stablehlo.dot", tuple((f"{side}_contracting_dimensions", (0,)) for side in ("lhs", "rhs")))
        (z,) = local.emit([x, y], [op.result.type.with_shape((x.shape[1], y.shape[1]))], dot_dimension_numbers=numbers)
        return [b.reshape(z, local.types[0].shape)]

    whole = Rule([left, right], [result], as_matrices if leading else None, masked=(0, 1), flops=flops, reads=(1, 1))
    return [whole, *windowed(whole)] if op.name == "stablehlo.dot_general" else [whole]


@rule("chlo.ragged_dot")
def ragged_dot(op: Op) -> Rule:
    """As `dot_general`. Along the ragged dimension, each device clips the group sizes to its tile."""
    numbers, sizes = op.attr("ragged_dot_dimension_numbers"), op.operands[2]
    left, right, result = _contraction(op, numbers)
    ragged, groups = (
        left[numbers.ints("lhs_ragged_dimensions")[0]],
        [right[d] for d in numbers.ints("rhs_group_dimensions")],
    )
    flops = 2.0 * math.prod(loop.size for loop in {*left, *right} if loop not in groups)
    batch = [left[d] for d in numbers.ints("lhs_batching_dimensions")]
    contracted = [left[d] for d in numbers.ints("lhs_contracting_dimensions")]
    # The sizes have a dimension for each that precedes the ragged one: batch dimensions, then those of its own kind.
    kind = contracted if ragged.reduction else [loop for loop in left if loop not in right]
    before = batch[: batch.index(ragged)] if ragged in batch else batch + kind[: kind.index(ragged)]
    out: list[Index] = [*[None] * bool(ragged.reduction), *(loop for loop in result if loop not in groups)]

    def clipped(local: Local) -> Sequence[Value]:
        b, (x, y, counts), axes = local.b, local.tiles, local.axes(ragged)
        for dim, split in enumerate(local.option.operands[2].dims):  # A kernel trusts the sizes to fit.
            counts = b.mask_padding(counts, dim, split, sizes.shape[dim], 0)
        if axes:
            last, tile, wide = counts.rank - 1, local.size(ragged), signed(b, counts, ragged.size)
            square = (*counts.shape, counts.shape[-1])
            earlier = b.compare(b.iota(square, last + 1), "LE", b.iota(square, last))
            terms = b.select(earlier, b.broadcast(wide, square, (*range(last), last + 1)), 0)
            ends = b.subtract(b.reduce_with(terms, (last + 1,), "sum"), b.offset(axes, tile))
            counts = b.convert(
                b.subtract(b.clamp(ends, 0, tile), b.clamp(b.subtract(ends, wide), 0, tile)), counts.dtype
            )
        return local.emit([x, y, counts])

    operands: list[Sequence[Index]] = [left, [None if loop in groups else loop for loop in right]]
    operands.append([*before[: sizes.rank - 1], None])
    return Rule(operands, [out], clipped, masked=(0, 1), flops=flops, reads=(1, 1, 1))
