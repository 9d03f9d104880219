"""Write ops that JAX does not emit in terms of those that it does: batch norm, CHLO's broadcasting ops, and the ops
that only HLO and MHLO have.

An *expansion* appends the ops that replace one, and gives what stands for its results.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from shardwright.core.ir import Dense, Op, Region, Struct, Type, Value
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.ir.types import bits
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import marks_of, with_marks
from shardwright.stablehlo.rules.elementwise import ELEMENTWISE

Expansion = Callable[[StableHloBuilder, Op], Sequence[Value]]

_WITH_BODIES = CONTROL_FLOW | {"sdy.manual_computation"}


def expand(region: Region) -> Region:
    """Regions that work on single elements, as comparators do, also lose their shardings."""
    b = StableHloBuilder()
    for op in region.ops:
        if op.regions:
            op = op.with_regions(map(expand, op.regions if op.name in _WITH_BODIES else map(_unsharded, op.regions)))
        if op.name not in _EXPANSIONS:
            b.ops.append(op)
            continue
        first = len(b.ops)
        b.location = op.location
        for new, result in zip(_EXPANSIONS[op.name](b, op), op.results, strict=True):
            _define(b, result, new, first)
        if marks := marks_of(op):
            b.ops[first:] = with_marks(b.ops[first:], marks)
    return region.with_ops(b.ops)


def _define(b: StableHloBuilder, result: Value, new: Value, first: int) -> None:
    is_the_last = len(b.ops) > first and b.ops[-1].results == (new,) and new.known is None and b.ops[-1].operands
    if is_the_last:
        b.ops[-1] = b.ops[-1].with_results([result])
    else:
        b.ops.append(Op("stablehlo.reshape", (new,), (result,), (), (), b.location))


def _unsharded(region: Region) -> Region:
    same: dict[Value, Value] = {}
    for op in region.ops:
        if op.name == "sw.copy":
            same.update(zip(op.results, [same.get(value, value) for value in op.operands], strict=True))
    return region.with_ops(op for op in region.ops if op.name != "sw.copy").renamed(same) if same else region


# Batch norm. Narrow floats are normalised in f32.


class _Features:
    """The operand of a batch norm, and the way between it and vectors with an element for each feature."""

    def __init__(self, b: StableHloBuilder, op: Op) -> None:
        self._b = b
        self._dim = op.attr("feature_index")
        self._dtype = op.operands[0].dtype if bits(op.operands[0].dtype) >= 32 else "f32"
        self._epsilon = _float_of(op.attr("epsilon"))
        self.operands = [b.convert(value, self._dtype) for value in op.operands]
        self._shape = op.operands[0].shape
        self._others = [dim for dim in range(len(self._shape)) if dim != self._dim]

    def spread(self, vector: Value) -> Value:
        return self._b.broadcast(vector, self._shape, (self._dim,))

    def sum(self, x: Value) -> Value:
        b = self._b
        return b.reduce([x], [b.full(0, Type((), x.dtype))], self._others, b.combiner("sum", x.dtype))[0]

    def per_element(self, total: Value) -> Value:
        return self._b.binary("divide", total, math.prod(self._shape[dim] for dim in self._others))

    def centred(self, mean: Value) -> Value:
        return self._b.subtract(self.operands[0], self.spread(mean))

    def inverse_deviation(self, variance: Value) -> Value:
        return self._b.op("rsqrt", (self._b.add(variance, self._epsilon),), variance.type)

    def normalised(self, centred: Value, variance: Value) -> Value:
        b = self._b
        _, scale, offset, *_ = self.operands
        factor = b.multiply(scale, self.inverse_deviation(variance))
        return b.add(b.multiply(centred, self.spread(factor)), self.spread(offset))


def _float_of(text: str) -> float:
    """From an f32 attribute, which MLIR may print as its bits."""
    number = text.split()[0]
    return float(np.uint32(int(number, 16)).view(np.float32)) if number.startswith("0x") else float(number)


def _as_results(b: StableHloBuilder, op: Op, values: Sequence[Value]) -> list[Value]:
    """Each is made by an op of its own, which nothing else reads."""
    return [b.op("convert", (value,), result.type) for value, result in zip(values, op.results, strict=True)]


def _batch_norm_inference(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    features = _Features(b, op)
    *_, mean, variance = features.operands
    return _as_results(b, op, [features.normalised(features.centred(mean), variance)])


def _batch_norm_training(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    features = _Features(b, op)
    mean = features.per_element(features.sum(features.operands[0]))
    centred = features.centred(mean)
    variance = features.per_element(features.sum(b.multiply(centred, centred)))
    return _as_results(b, op, [features.normalised(centred, variance), mean, variance])


def _batch_norm_grad(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    features = _Features(b, op)
    _, scale, mean, variance, gradient = features.operands
    inverse = features.inverse_deviation(variance)
    standard = b.multiply(features.centred(mean), features.spread(inverse))
    of_offset = features.sum(gradient)
    of_scale = features.sum(b.multiply(gradient, standard))
    without_mean = b.subtract(gradient, features.spread(features.per_element(of_offset)))
    residual = b.subtract(without_mean, b.multiply(standard, features.spread(features.per_element(of_scale))))
    of_operand = b.multiply(residual, features.spread(b.multiply(scale, inverse)))
    return _as_results(b, op, [of_operand, of_scale, of_offset])


# Elementwise ops, and constants.


def _broadcasting(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    """An operand of lower rank has the last dimensions, as in NumPy, unless the op says which."""
    shape = op.result.shape
    operands = []
    for x in op.operands:
        last = range(len(shape) - x.rank, len(shape))
        given = op.attr("broadcast_dimensions") if 0 < x.rank < len(shape) else None
        operands.append(b.broadcast(x, shape, given or last))
    name = op.name.removeprefix("chlo.broadcast_")
    attrs = {key: text.replace("#chlo", "#stablehlo") for key, text in op.attrs if key.startswith("compar")}
    return [b.op(name if f"stablehlo.{name}" in ELEMENTWISE else f"chlo.{name}", operands, op.result.type, **attrs)]


def _as_chlo(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    return [b.op(op.name.replace("mhlo.", "chlo."), op.operands, op.result.type)]


def _constant(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    return [b.literal(op.attr("value"))]


def _constant_like(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    element = Type((), op.result.dtype)
    value = op.attr("value")
    if complex_parts := re.match(r"#complex\.number<:\w+ (.*)>", str(value)):
        literal = f"({complex_parts[1]})"
    else:
        literal = str(value).split()[0].lower() if isinstance(value, bool) else str(value).split()[0]
    return [b.full(b.literal(Dense(element, f"dense<{literal}>", None)), op.result.type)]


# Shapes. Those that an op takes as an operand are known from its result's type.


def _dimension_size(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    return [b.full(op.operands[0].shape[op.attr("dimension")], op.result.type)]


def _broadcast(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    x = op.operands[0]
    last = range(op.result.rank - x.rank, op.result.rank)
    return [b.broadcast(x, op.result.shape, op.attr("broadcast_dimensions", last))]


def _reshape(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    return [b.reshape(op.operands[0], op.result.shape)]


def _iota(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    return [b.op("iota", (), op.result.type, iota_dimension=op.attr("iota_dimension"))]


def _bitcast(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    """The same memory under another shape. A layout lists the dimensions from minor to major."""

    def major_first(key: str, rank: int) -> list[int]:
        layout = op.attr(key)
        return [int(dim) for dim in re.findall(r"\d+", layout.text)][::-1] if layout else [*range(rank)]

    (x,) = op.operands
    order = major_first("result_layout", op.result.rank)
    in_memory = b.transpose(x, major_first("source_layout", x.rank))
    stored = b.reshape(b.bitcast(in_memory, op.result.dtype), [op.result.shape[dim] for dim in order])
    return [b.transpose(stored, np.argsort(order).tolist())]


# Products and orders.


def _einsum(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    """A letter that only one operand has, and the result lacks, is summed first."""
    inputs, _, output = op.attr("einsum_config").strip('"').replace(" ", "").partition("->")
    words = inputs.split(",")
    operands = []
    for i, (x, word) in enumerate(zip(op.operands, words, strict=True)):
        elsewhere = "".join([output, *words[:i], *words[i + 1 :]])
        x = b.convert(x, op.result.dtype)
        if summed := [dim for dim, letter in enumerate(word) if letter not in elsewhere]:
            (x,) = b.reduce([x], [b.full(0, Type((), x.dtype))], summed, b.combiner("sum", x.dtype))
        operands.append((x, "".join(letter for letter in word if letter in elsewhere)))
    x, word = _product(b, operands[0], operands[1], output) if len(operands) == 2 else operands[0]
    return [b.transpose(x, map(word.index, output))]


def _product(b: StableHloBuilder, left: tuple[Value, str], right: tuple[Value, str], output: str) -> tuple[Value, str]:
    (x, first), (y, second) = left, right
    batch = [letter for letter in first if letter in second and letter in output]
    contracted = [letter for letter in first if letter in second and letter not in output]
    fields = [
        (f"{side}_{role}_dimensions", tuple(map(word.index, letters)))
        for role, letters in (("batching", batch), ("contracting", contracted))
        for side, word in (("lhs", first), ("rhs", second))
        if letters
    ]
    sizes = dict(zip(first + second, x.shape + y.shape, strict=True))
    word = "".join([*batch, *(letter for letter in first + second if letter not in batch + contracted)])
    type = x.type.with_shape(sizes[letter] for letter in word)
    return b.op("dot_general", (x, y), type, dot_dimension_numbers=Struct("stablehlo.dot", tuple(fields))), word


def _ragged_dot(b: StableHloBuilder, op: Op) -> Sequence[Value]:
    lists = re.findall(r"(\w+) = \[([\d, ]*)\]", op.attr("ragged_dot_dimension_numbers"))
    fields = tuple((key, tuple(map(int, re.findall(r"\d+", numbers)))) for key, numbers in lists)
    precision = op.attr("precision_config", "").replace("#mhlo", "#chlo") or None
    attrs = op.attrs_with(ragged_dot_dimension_numbers=Struct("chlo.ragged_dot", fields), precision_config=precision)
    return b.emit("chlo.ragged_dot", op.operands, [op.result.type], attrs)


_BROADCASTING = """add and atan2 compare complex divide maximum minimum multiply next_after or polygamma power remainder
select shift_left shift_right_arithmetic shift_right_logical subtract xor zeta"""

_EXPANSIONS: dict[str, Expansion] = {
    "stablehlo.batch_norm_inference": _batch_norm_inference,
    "stablehlo.batch_norm_training": _batch_norm_training,
    "stablehlo.batch_norm_grad": _batch_norm_grad,
    **{f"chlo.broadcast_{name}": _broadcasting for name in _BROADCASTING.split()},
    **{name.replace("chlo.", "mhlo."): _as_chlo for name in ELEMENTWISE if name.startswith("chlo.")},
    "chlo.constant": _constant,
    "chlo.constant_like": _constant_like,
    "stablehlo.get_dimension_size": _dimension_size,
    "stablehlo.broadcast": _broadcast,
    "stablehlo.dynamic_broadcast_in_dim": _broadcast,
    "stablehlo.dynamic_reshape": _reshape,
    "stablehlo.dynamic_iota": _iota,
    "mhlo.bitcast": _bitcast,
    "stablehlo.einsum": _einsum,
    "stablehlo.unary_einsum": _einsum,
    "mhlo.ragged_dot": _ragged_dot,
}
