"""Read the terms of a sum as a product of factors, whatever conversions, transposes and broadcasts lie between them.

Dimensions are told apart by *labels*. Those of one label run together, and one of size 1 has the label None.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from shardwright.core.fit.ops import OpFacts
from shardwright.core.fit.rings.all_pairs import shared_dims, sole_loop
from shardwright.core.ir import Op, Value
from shardwright.core.ir.types import bits, is_float
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rules.regions import reduction_of

Labels = tuple[Hashable, ...]

_RELABELLING = {"stablehlo.broadcast_in_dim", "stablehlo.transpose", "stablehlo.reshape", "sw.copy"}

# Products are taken apart so deep. Repeated squaring would otherwise give very many factors.
_MAX_DEPTH = 6


class Role(Enum):
    TIMES = auto()
    OVER = auto()
    WHERE = auto()  # The product is 0 where this is false.


class Factor(NamedTuple):
    value: Value
    labels: Labels
    role: Role = Role.TIMES

    def varies_along(self, labels: Iterable[Hashable]) -> bool:
        return any(label is not None and label in self.labels for label in labels)


class Product(NamedTuple):
    factors: list[Factor]
    coefficient: float = 1.0

    def times(self, other: Product) -> Product:
        return Product(self.factors + other.factors, self.coefficient * other.coefficient)


class Contraction(NamedTuple):
    """The labels of the tensors of a sum or a matmul, which are its loops."""

    operands: Sequence[Labels]
    result: Labels

    @property
    def summed(self) -> set[Hashable]:
        return {label for labels in self.operands for label in labels} - {None, *self.result}


def is_reduce(op: Op, reduction: str) -> bool:
    is_single = op.name == "stablehlo.reduce" and len(op.results) == 1
    return is_single and reduction_of(op.regions[0], op.operands[:1]) == reduction


def is_sum_of_floats(op: Op) -> bool:
    is_sum = op.name == "stablehlo.dot_general" or (is_reduce(op, "sum") and op.operands[1].known == 0)
    return is_sum and all(_is_wide_float(value) for value in op.operands + op.results)


def _is_wide_float(value: Value) -> bool:
    """A conversion to fewer bits is meant to round."""
    return is_float(value.dtype) and bits(value.dtype) >= 16


class Products:
    """`same` has values that equal others, as the slice that one scan reads equals what another has stacked."""

    def __init__(self, producers: Mapping[Value, Op], facts: OpFacts, same: Mapping[Value, Value]) -> None:
        self.producers = producers
        self._facts = facts
        self._same = same

    def contraction(self, op: Op) -> Contraction:
        rule = self._facts.rule(op)
        assert rule
        *operands, result = [tuple(map(sole_loop, tensor)) for tensor in rule.tensors]
        return Contraction(operands, result)

    def source(self, factor: Factor, crosses_scans: bool = True) -> Factor:
        """The earliest value that has the same numbers, apart from rounding."""
        while True:
            value = self._same.get(factor.value, factor.value) if crosses_scans else factor.value
            op = self.producers.get(value)
            labels = self._labels_before(op, factor.labels) if op else None
            if op is None or labels is None:
                return factor._replace(value=value)
            factor = Factor(op.operands[0], labels, factor.role)

    def _labels_before(self, op: Op, labels: Labels) -> Labels | None:
        """Those of the operand, if the op only relabels it."""
        if op.name == "stablehlo.convert":
            return labels if _is_wide_float(op.operands[0]) and _is_wide_float(op.result) else None
        if op.name not in _RELABELLING or op.attr("constraint") or len(op.operands) != 1:
            return None
        rule = self._facts.rule(op)
        assert rule
        dims = shared_dims(rule.operands[0], rule.results[0])
        shape = op.operands[0].shape
        if any(size > 1 and dim not in dims for dim, size in enumerate(shape)):
            return None
        return tuple(labels[dims[dim]] if dim in dims else None for dim in range(len(shape)))

    def expand(self, factor: Factor, summed: set[Hashable], depth: int = _MAX_DEPTH) -> Product:
        """Factors that are the same for all terms of the sum are not taken apart."""
        known = factor.value.known
        if known and math.isfinite(known) and factor.role is not Role.WHERE:
            return Product([], known if factor.role is Role.TIMES else 1 / known)
        factor = self.source(factor, crosses_scans=False)
        if not factor.varies_along(summed):
            return Product([factor])
        factor = self.source(factor)
        op = self.producers.get(factor.value)
        if op is None or factor.role is not Role.TIMES or not depth:
            return Product([factor])
        roles = _roles_of_operands(op)
        product = Product([] if roles else [factor], -1.0 if op.name == "stablehlo.negate" else 1.0)
        for operand, role in zip(op.operands, roles, strict=False):
            labels = factor.labels if operand.rank else ()
            product = product.times(self.expand(Factor(operand, labels, role), summed, depth - 1))
        return product


def _roles_of_operands(op: Op) -> Sequence[Role]:
    """Empty for an op that is no product."""
    if op.name == "stablehlo.select":
        return (Role.WHERE, Role.TIMES) if op.operands[2].known == 0 else ()
    if op.name == "stablehlo.divide":
        return Role.TIMES, Role.OVER
    return (Role.TIMES,) * len(op.operands) if op.name in ("stablehlo.multiply", "stablehlo.negate") else ()


def aligned(b: StableHloBuilder, x: Value, own: Labels, labels: Labels, shape: Sequence[int]) -> Value:
    """`x`, which has the labels `own`, as a tensor of `shape` with `labels`."""
    if own == labels and x.shape == tuple(shape):
        return x
    dims = [labels.index(label) for label in own if label is not None]
    x = b.reshape(x, [size for size, label in zip(x.shape, own, strict=True) if label is not None])
    x = b.transpose(x, sorted(range(len(dims)), key=dims.__getitem__))
    return b.broadcast(x, shape, sorted(dims))


def multiplied(b: StableHloBuilder, x: Value, labels: Labels, product: Product) -> Value:
    """Masks come last, so that they hide whatever the other factors have there."""
    x = b.multiply(x, product.coefficient)
    for factor in sorted(product.factors, key=lambda factor: factor.role is Role.WHERE):
        value = factor.value if factor.role is Role.WHERE else b.convert(factor.value, x.dtype)
        value = aligned(b, value, factor.labels, labels, x.shape)
        if factor.role is Role.WHERE:
            x = b.select(value, x, 0)
        else:
            x = b.binary("multiply" if factor.role is Role.TIMES else "divide", x, value)
    return x


def accumulated_dtype(*values: Value) -> str:
    return "f64" if any(value.dtype == "f64" for value in values) else "f32"


def rename_last(b: StableHloBuilder, x: Value, result: Value) -> None:
    """Make `result` stand for `x`, which is new."""
    if b.ops and b.ops[-1].results == (x,):
        b.ops[-1] = b.ops[-1].with_results([result])
    else:
        b.ops.append(Op("sw.copy", (x,), (result,), (), (), b.location))
