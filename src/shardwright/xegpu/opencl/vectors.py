"""Ops on a lane's own scalars and vectors, which are arrays of terms."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial, reduce

import numpy as np

from shardwright.core.ir import Op, Type, Value
from shardwright.mlir.asm.literals import constant_array, evaluate_affine, parse_affine_map
from shardwright.mlir.asm.places import require
from shardwright.mlir.dialects.memref import strides_of
from shardwright.mlir.dialects.scalars import as_arith
from shardwright.mlir.dialects.vector import combiner_op, move_elements
from shardwright.mlir.interpret.thread import operands_by_group
from shardwright.xegpu.descriptors import bit_width
from shardwright.xegpu.kernel import reduction_dims
from shardwright.xegpu.opencl.scalars import constant, expression
from shardwright.xegpu.opencl.terms import Term, as_term, scalar_array, term_array
from shardwright.xegpu.opencl.values import Buffer, Symbolic
from shardwright.xegpu.opencl.writer import CodeWriter

_INDEX_OPERATORS = {"addi": operator.add, "subi": operator.sub, "muli": operator.mul}


def constant_terms(values: np.ndarray, dtype: str) -> np.ndarray:
    return term_array((constant(value, dtype) for value in values.flat), values.shape)


def emit_pointwise(code: CodeWriter, op: Op, operands: Sequence[Symbolic]) -> Symbolic:
    """An op of arith, math, index or affine."""
    name = as_arith(op.name)
    if name.startswith("constant"):
        values = constant_array(op.attr("value")) if name == "constant" else np.array(op.attr("value"))
        return constant_terms(values, op.result.dtype)
    if op.name.startswith("affine."):
        return _emit_affine(code, op, [as_term(operand) for operand in operands])
    if isinstance(operands[0], Buffer):
        require("cast" in name or "add" in name, "only casts and additions can be done to an address.")
        address, *added = operands
        return address._replace(offset=sum(map(as_term, added), address.offset))
    for_each_element = np.frompyfunc(partial(_emit_element, code, op), len(operands), 1)
    return np.asarray(for_each_element(*operands), object)


def _emit_element(code: CodeWriter, op: Op, *args: Term) -> Term:
    dtype = op.result.dtype
    if dtype == "index" and (bounded := _index_arithmetic(as_arith(op.name), args)):
        return code.let_term(dtype, bounded)
    return code.let(dtype, expression(op, args), any(arg.varies for arg in args))


def _index_arithmetic(name: str, args: Sequence[Term]) -> Term | None:
    """The result, if the op is one through which a `Term` can follow its bounds."""
    if name in _INDEX_OPERATORS:
        return _INDEX_OPERATORS[name](*args)
    if name.startswith(("div", "rem")):
        dividend, divisor = args
        if dividend.low >= 0 and divisor.constant is not None and divisor.constant > 0:
            return dividend // divisor.constant if name.startswith("div") else dividend % divisor.constant
    return None


def _emit_affine(code: CodeWriter, op: Op, args: Sequence[Term]) -> np.ndarray:
    """affine.apply has one result, and affine.min and affine.max reduce theirs."""
    map = parse_affine_map(op.attr("map"))
    dims = args[: map.num_dims]
    symbols = args[map.num_dims :]
    results = [scalar_array(Term.of(evaluate_affine(result, dims, symbols))) for result in map.results]
    return emit_combination(code, f"{as_arith(op.name)}si", op.result.dtype, results)


def emit_combination(code: CodeWriter, kind: str, dtype: str, arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Combine arrays element by element, from left to right, as a reduction of that `kind` does."""
    return reduce(lambda x, y: emit_pointwise(code, combiner_op(kind, dtype), (x, y)), arrays)


def emit_reduction(code: CodeWriter, op: Op, source: np.ndarray, *accumulator: np.ndarray) -> np.ndarray:
    dims = reduction_dims(op)
    stacked = np.moveaxis(source, dims, range(len(dims))).reshape(-1, *op.result.shape)
    rows = [stacked[i, ...] for i in range(len(stacked))]  # The ellipsis keeps a scalar in an array.
    return emit_combination(code, op.attr("kind"), op.result.dtype, [*accumulator, *rows])


def emit_mask(code: CodeWriter, op: Op, operands: Sequence[np.ndarray]) -> np.ndarray:
    sizes = [as_term(size) for size in op.attr("mask_dim_sizes", operands)]
    varies = any(size.varies for size in sizes)
    elements = []
    for index in np.ndindex(*op.result.shape):
        test = " && ".join(f"{i} < {size}" for i, size in zip(index, sizes, strict=True))
        elements.append(code.let("i1", test, varies))
    return term_array(elements, op.result.shape)


def emit_moving(code: CodeWriter, op: Op, operands: Sequence[np.ndarray]) -> np.ndarray:
    """An op that only moves elements. It takes code only to extract or insert at a dynamic position."""
    if None not in op.attr("static_position", ()):
        return move_elements(op, operands)
    given = operands_by_group(op, operands)
    whole = given.get("into", given["x"])
    position = [as_term(i) for i in given["static_position"]]
    leading = whole.shape[: len(position)]
    index = sum((i * stride for i, stride in zip(position, strides_of(leading), strict=True)), Term.of(0))
    rows = whole.reshape(math.prod(leading), -1)

    dtype = op.result.dtype
    if op.name == "vector.extract":
        return term_array([code.look_up(dtype, list(column), index) for column in rows.T], op.result.shape)
    elements = []
    for i, row in enumerate(rows):
        for new, old in zip(given["x"].flat, row, strict=True):
            elements.append(code.let(dtype, f"{index} == {i} ? {new} : {old}"))
    return term_array(elements, whole.shape)


def emit_bitcast(code: CodeWriter, op: Op, source: np.ndarray) -> np.ndarray:
    """The first of the narrow elements is the lowest part of a wide one."""
    old_dtype = op.operands[0].dtype
    old_bits = bit_width(old_dtype)
    new_bits = bit_width(op.result.dtype)
    require(min(old_bits, new_bits) >= 8, "OpenCL has no elements of under 8 bits. Run it in the simulator.")
    wide_bits = max(old_bits, new_bits)
    mask = (1 << old_bits) - 1

    integers = _reinterpret(code, source, old_dtype, f"i{old_bits}")
    elements = []
    for parts in integers.reshape(-1, wide_bits // old_bits):
        wide = " | ".join(f"((ulong){part} & {mask}UL) << {i * old_bits}" for i, part in enumerate(parts))
        elements += [code.let(f"i{new_bits}", f"({wide}) >> {shift}") for shift in range(0, wide_bits, new_bits)]
    return _reinterpret(code, term_array(elements, op.result.shape), f"i{new_bits}", op.result.dtype)


def _reinterpret(code: CodeWriter, x: np.ndarray, old: str, new: str) -> np.ndarray:
    """The same bits, as elements of another type that is as wide."""
    cast = Op("arith.bitcast", (Value(Type.scalar(old)),), (Value(Type.scalar(new)),))
    return emit_pointwise(code, cast, [x])
