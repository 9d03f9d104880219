"""Let a sum of exponentials be found in the loop that finds their maximum, as in an online softmax.

For `shift` and `scale` that are the same for all terms of a sum, and any finite `peak`:

    sum(exp(x - shift) * scale * y) = sum(exp(x - peak) * y) * exp(peak - shift) * scale

The new sum no longer waits for the other two. Its `peak` is the maximum of `x`, so that nothing overflows. Each block
uses its own, and the loop rescales what it adds up.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from shardwright.core.fit.ops import OpFacts, producers_in, users_in
from shardwright.core.fit.rings.all_pairs import NO_SIDES, AllPairs, find_levels
from shardwright.core.fit.rings.builder import OnlineSum
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.types import limits
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rings.products import (
    Contraction,
    Factor,
    Labels,
    Product,
    Products,
    Role,
    accumulated_dtype,
    aligned,
    is_reduce,
    is_sum_of_floats,
    multiplied,
    rename_last,
)


def make_sums_online(region: Region, pairs: AllPairs, facts: OpFacts) -> tuple[Region, list[OnlineSum]]:
    rewriter = _Rewriter(region, pairs, facts)
    totals = {op for op in pairs.totals if is_sum_of_floats(op) and pairs.ops[op].result != NO_SIDES}
    for op in region.ops:
        if op not in totals or not rewriter.add(op):
            rewriter.b.ops.append(op)
    return without_dead_ops(region.with_ops(rewriter.b.ops)), rewriter.sums


def finite(b: StableHloBuilder, peak: Value) -> Value:
    """Where all of a block is masked its maximum is -inf, and subtracting that would give NaN."""
    largest = float(limits(peak.dtype).max)
    return b.binary("minimum", b.binary("maximum", peak, -largest), largest)


def rescale(b: StableHloBuilder, x: Value, labels: Labels, old: Factor, new: Factor) -> Value:
    """`x * exp(old - new)`, where `new` has no label that `old` lacks."""
    subtracted = aligned(b, b.convert(new.value, x.dtype), new.labels, old.labels, old.value.shape)
    difference = b.subtract(b.convert(old.value, x.dtype), subtracted)
    scale = b.op("exponential", (difference,), difference.type)
    return b.multiply(x, aligned(b, scale, old.labels, labels, x.shape))


class _Exponential(NamedTuple):
    """The factor `exp(x - shift)`, where the program has the maximum of `x` as `peak`."""

    factor: Factor
    x: Value
    shift: Factor
    peak: Factor


class _Shifted(NamedTuple):
    finite_peak: Value
    shift: Value
    exponential: Value


class _Rewriter:
    def __init__(self, region: Region, pairs: AllPairs, facts: OpFacts) -> None:
        self.b = StableHloBuilder()
        self.sums: list[OnlineSum] = []
        self._pairs = pairs
        self._products = Products(producers_in(region), facts, {})
        self._users = users_in(region)
        self._positions = {op: position for position, op in enumerate(region.ops)}
        self._levels = find_levels(region.ops, pairs, {})
        self._shifted: dict[tuple[Value, Value], _Shifted] = {}

    def add(self, op: Op) -> bool:
        """Append the sum in its new form, if it has one."""
        contraction = self._products.contraction(op)
        for position, operand in enumerate(op.operands):
            if operand not in self._pairs.values:
                continue
            product = self._products.expand(Factor(operand, contraction.operands[position]), contraction.summed)
            for factor in product.factors:
                found = self._as_exponential(op, factor, product, contraction)
                if found and self._can_join_the_peak(op, position, found, product, contraction):
                    self._add_online(op, position, found, product, contraction)
                    return True
        return False

    def _as_exponential(self, total: Op, factor: Factor, product: Product, sum: Contraction) -> _Exponential | None:
        producers = self._products.producers
        exponential = producers.get(factor.value)
        if factor.role is not Role.TIMES or not exponential or exponential.name != "stablehlo.exponential":
            return None
        difference = producers.get(exponential.operands[0])
        if not difference or difference.name != "stablehlo.subtract" or factor.value not in self._pairs.values:
            return None
        x, subtracted = difference.operands
        shift = self._products.source(Factor(subtracted, factor.labels))
        for maximum in self._maxima_of(x, factor.labels, product):
            if self._positions[maximum] > self._positions[total] or not self._has_the_side_of(maximum, total):
                continue
            kept = [label for dim, label in enumerate(factor.labels) if dim not in maximum.attr("dimensions")]
            peak = Factor(maximum.result, tuple(kept))
            if not peak.varies_along(sum.summed) and {*shift.labels} <= {None, *kept}:
                return _Exponential(factor, x, shift, peak)
        return None

    def _maxima_of(self, x: Value, labels: Labels, product: Product) -> list[Op]:
        """Of all of `x`; or of the part that a mask picks, if that also masks the terms."""
        candidates = [x]
        for user in self._users[x]:
            if user.name == "stablehlo.select" and user.operands[1] is x and user.operands[2].known == -math.inf:
                mask = Factor(user.operands[0], labels if user.operands[0].rank else (), Role.WHERE)
                candidates += [user.result] * (self._products.source(mask) in product.factors)
        return [user for value in candidates for user in self._users[value] if is_reduce(user, "max")]

    def _has_the_side_of(self, maximum: Op, total: Op) -> bool:
        first, second = ([dim is None for dim in self._pairs.ops[op].result] for op in (maximum, total))
        return first == second

    def _can_join_the_peak(
        self, op: Op, position: int, found: _Exponential, product: Product, sum: Contraction
    ) -> bool:
        """Whether all that stays inside the sum is there for the loop that finds the peak."""
        inside = [factor.value for factor in _staying(product, sum.summed) if factor != found.factor]
        others = [operand for other, operand in enumerate(op.operands) if other != position]
        is_once = product.factors.count(found.factor) == 1
        level = self._levels[found.peak.value]
        return is_once and all(self._levels.get(value, 0) < level for value in (*inside, *others))

    def _add_online(self, op: Op, position: int, found: _Exponential, product: Product, sum: Contraction) -> None:
        b = self.b
        b.location = op.location
        shifted = self._shift(found)
        operand = op.operands[position]
        labels = sum.operands[position]
        inside = [factor for factor in _staying(product, sum.summed) if factor != found.factor]
        terms = aligned(b, shifted.exponential, found.factor.labels, labels, operand.shape)
        if inside:
            widest = max([terms, *(factor.value for factor in inside)], key=_float_bytes)
            terms = multiplied(b, b.convert(terms, widest.dtype), labels, Product(inside))
        total = self._emit_sum(op, position, terms)
        peak_dims = tuple(None if label is None else sum.result.index(label) for label in found.peak.labels)
        self.sums.append(OnlineSum(total, found.peak.value, shifted.shift, peak_dims))

        result = rescale(b, total, sum.result, found.peak._replace(value=shifted.finite_peak), found.shift)
        outside = [factor for factor in product.factors if not factor.varies_along(sum.summed)]
        result = multiplied(b, result, sum.result, Product(outside, product.coefficient))
        if any(factor.role is Role.WHERE for factor in inside):
            # Where all terms are masked the sum is 0, though the scale may be NaN.
            result = b.select(b.compare(total, "NE", 0), result, 0)
        rename_last(b, b.convert(result, op.result.dtype), op.result)

    def _shift(self, found: _Exponential) -> _Shifted:
        b = self.b
        key = found.x, found.peak.value
        if key not in self._shifted:
            peak = finite(b, found.peak.value)
            shift = aligned(b, peak, found.peak.labels, found.factor.labels, found.x.shape)
            exponential = b.op("exponential", (b.subtract(found.x, shift),), found.x.type)
            self._shifted[key] = _Shifted(peak, shift, exponential)
        return self._shifted[key]

    def _emit_sum(self, op: Op, position: int, terms: Value) -> Value:
        """In f32 at least: before it is scaled, it may be too large for its own type."""
        b = self.b
        type = op.result.type.with_dtype(accumulated_dtype(op.result, *op.operands))
        if op.name == "stablehlo.reduce":
            zero = b.full(0, type.with_shape(()))
            sum_of_two = b.combiner("sum", type.dtype)
            return b.reduce([b.convert(terms, type.dtype)], [zero], op.attr("dimensions"), sum_of_two)[0]
        operands = list(op.operands)
        operands[position] = b.convert(terms, operands[position].dtype)
        return b.emit(op.name, operands, [type], op.attrs)[0]


def _staying(product: Product, summed: set[Hashable]) -> list[Factor]:
    return [factor for factor in product.factors if factor.varies_along(summed)]


def _float_bytes(value: Value) -> float:
    return 0 if value.dtype == "i1" else value.type.with_shape(()).bytes
