"""How long the flops of an op take on a `Chip`: at the rate of their type, and padded to the matrix unit."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardwright.core.cost import prices
from shardwright.core.ir import Op, Type, traits
from shardwright.core.ir.types import bits, is_float, is_integer
from shardwright.core.rules import Loop, Rule
from shardwright.core.target import Hardware

# The rows that stream through a matrix unit come in so many at a time.
_ROWS_AT_ONCE = 8


def arithmetic_seconds(hardware: Hardware, op: Op, rule: Rule, flops: float, operands: Sequence[Type]) -> float:
    """`flops` and `operands` are those of one device."""
    chip = hardware.chip
    if chip is None or not flops:
        return prices.compute_seconds(hardware, flops)
    if chip.tile > 1 and op.name in traits.CONVERTS_OPERANDS:
        flops *= _padding_factor(rule, operands, chip.tile)
    return prices.compute_seconds(hardware, flops) / chip.rates.get(_arithmetic_of(op, rule, operands), 1)


def _arithmetic_of(op: Op, rule: Rule, operands: Sequence[Type]) -> str:
    """One of `hardware.ARITHMETIC`, or "bf16". The two largest operands decide: others are indices or scales."""
    largest = sorted(operands, key=lambda type: type.size, reverse=True)[:2]
    dtype = max([type.dtype for type in largest], key=lambda name: (bits(name), is_float(name)), default="f32")
    if "f64" in dtype:
        return "f64"
    uses_matrix_unit = op.name in traits.OWN_KERNEL or any(loop.reduction for loop in rule.loops)
    if uses_matrix_unit and is_integer(dtype) and bits(dtype) <= 8:
        return "i8"
    if not uses_matrix_unit or not is_float(dtype):
        return "f32"
    if bits(dtype) == 32:
        return "f32" if rule.full_precision else "tf32"
    return {4: "f4", 6: "f8", 8: "f8"}.get(bits(dtype), "bf16")


def _padding_factor(rule: Rule, operands: Sequence[Type], tile: int) -> float:
    """One operand is held in the unit, padded along both sides. The rows of the other stream through it."""
    left, right = (
        {index: size for index, size in zip(indices, type.shape, strict=True) if isinstance(index, Loop)}
        for indices, type in zip(rule.operands[:2], operands, strict=False)
    )
    rows = math.prod([size for loop, size in left.items() if loop not in right])
    columns = math.prod([size for loop, size in right.items() if loop not in left])
    depth = math.prod([size for loop, size in left.items() if loop.reduction])

    def growth(size: int, unit: int) -> float:
        return math.ceil(size / unit) * unit / size if size else 1

    held_right = growth(rows, _ROWS_AT_ONCE) * growth(columns, tile)
    held_left = growth(rows, tile) * growth(columns, _ROWS_AT_ONCE)
    return growth(depth, tile) * min(held_right, held_left)
