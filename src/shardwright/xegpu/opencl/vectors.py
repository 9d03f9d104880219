"""Ops on a lane's own scalars and vectors, which are arrays of terms."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from shardwright.core.ir import Op, Type, Value
from shardwright.mlir.asm.literals import affine_map, array, evaluate
from shardwright.mlir.asm.places import need
from shardwright.mlir.dialects.memref import strides_of
from shardwright.mlir.dialects.scalars import as_arith
from shardwright.mlir.dialects.vector import combining, moved
from shardwright.mlir.interpret.thread import fields
from shardwright.xegpu.descriptors import width
from shardwright.xegpu.opencl.addresses import scalar, term_array
from shardwright.xegpu.opencl.scalars import Term, constant, expression
from shardwright.xegpu.opencl.writer import Buffer, Source


def constants(x: np.ndarray, type: Type) -> np.ndarray:
    return term_array((constant(element, type.dtype) for element in x.flat), x.shape)


def pointwise(c: Source, op: Op, xs: Sequence[Any]) -> Any:
    name, dtype = as_arith(op.name), op.result.dtype
    if name.startswith("constant"):
        return constants(array(op.attr("value")) if name == "constant" else np.array(op.attr("value")), op.result.type)
    if op.name.startswith("affine."):
        map, args = affine_map(op.attr("map")), [scalar(x) for x in xs]
        values = (Term.of(evaluate(own, args[: map.num_dims], args[map.num_dims :])) for own in map.results)
        return reduced(c, f"{name}si", dtype, (term_array([value], ()) for value in values))
    if isinstance(xs[0], Buffer):
        need("cast" in name or "add" in name, "only casts and additions can be done to an address.")
        return xs[0]._replace(offset=sum((scalar(x) for x in xs[1:]), xs[0].offset))

    def element(*args: Term) -> Term:
        x, y = args[0], args[-1]
        if dtype == "index" and name in ("addi", "subi", "muli"):
            return c.let(dtype, x + y if name == "addi" else x - y if name == "subi" else x * y)
        if dtype == "index" and name[:3] in ("div", "rem") and x.low >= 0 < y.low == y.high:
            return c.let(dtype, x // int(y.low) if name[:3] == "div" else x % int(y.low))
        return c.let(dtype, expression(op, list(args)), any(arg.varies for arg in args))

    return np.asarray(np.frompyfunc(element, len(xs), 1)(*xs), object)


def reduced(c: Source, kind: str, dtype: str, rows: Iterable[np.ndarray]) -> np.ndarray:
    return reduce(lambda *pair: pointwise(c, combining(kind, dtype), pair), rows)


def moving(c: Source, op: Op, xs: Sequence[Any]) -> np.ndarray:
    if None not in op.attr("static_position", ()):
        return moved(op, xs)
    given, dtype = fields(op, xs), op.result.dtype
    whole, position = given.get("into", xs[0]), list(map(scalar, given["static_position"]))
    index = sum(i * n for i, n in zip(position, strides_of(whole.shape[: len(position)]), strict=True))
    rows = whole.reshape(math.prod(whole.shape[: len(position)]), -1)
    if op.name == "vector.extract":
        return term_array((c.pick(dtype, list(column), Term.of(index)) for column in rows.T), op.result.shape)
    chosen = (
        f"{index} == {i} ? {new} : {old}"
        for i, row in enumerate(rows)
        for new, old in zip(xs[0].flat, row, strict=True)
    )
    return term_array((c.let(dtype, text) for text in chosen), whole.shape)


def bitcast(c: Source, x: np.ndarray, dtype: str, type: Type) -> np.ndarray:
    """The first of the narrow elements is the lowest part of a wide one."""

    def cast(x: np.ndarray, old: str, new: str) -> np.ndarray:
        return pointwise(c, Op("arith.bitcast", (Value(Type.scalar(old)),), (Value(Type.scalar(new)),)), [x])

    old, new = width(dtype), width(type.dtype)
    need(min(old, new) >= 8, "OpenCL has no elements of under 8 bits. Run it in the simulator.")
    rows, words = cast(x, dtype, f"i{old}").reshape(-1, max(new // old, 1)), list[Term]()
    for row in rows:
        whole = " | ".join(f"((ulong){term} & {(1 << old) - 1}UL) << {i * old}" for i, term in enumerate(row))
        words += [c.let(f"i{new}", f"({whole}) >> {shift}") for shift in range(0, max(old, new), new)]
    return cast(term_array(words, type.shape), f"i{new}", type.dtype)
