"""Top-k in all its spellings: MHLO's op, two custom calls and a composite. Each becomes `chlo.top_k`."""

from __future__ import annotations

from jax.extend.mlir import ir

from shardwright.core.ir import Value
from shardwright.core.ir.types import is_float
from shardwright.stablehlo.reader.functions import BlockReader, Handler, Tree, leaves

_CALL_TARGETS = ("TopK", "mhlo.topk")


def or_top_k(handler: Handler) -> Handler:
    """For a kind of op of which only some are a top-k. `handler` reads the others."""

    def read(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        (read_top_k if _is_top_k(op) else handler)(block, op, name, operands)

    return read


def _is_top_k(op: ir.Operation) -> bool:
    if op.name == "stablehlo.composite":
        return bool(op.attributes["name"].value == "chlo.top_k")
    if op.attributes["call_target_name"].value not in _CALL_TARGETS or len(op.operands) != 1:
        return False
    types = [result.type for result in op.results]
    gives_a_tuple = len(types) == 1 and isinstance(types[0], ir.TupleType)
    return (types[0].num_types if gives_a_tuple else len(types)) == 2


def read_top_k(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    """The smallest are the largest once the order is reversed, which negation does, or for integers `not`."""
    (x,) = leaves(operands)
    values, indices = leaves(block.reader.define(op.results))
    attrs = (("k", values.shape[-1]),)
    if _takes_largest(op):
        block.append("chlo.top_k", (x,), (values, indices), attrs)
    else:
        reversal = "stablehlo.negate" if is_float(x.dtype) else "stablehlo.not"
        reversed_x = Value(x.type)
        reversed_values = Value(values.type)
        block.append(reversal, (x,), (reversed_x,))
        block.append("chlo.top_k", (reversed_x,), (reversed_values, indices), attrs)
        block.append(reversal, (reversed_values,), (values,))
    block.constrain_results(op)


def _takes_largest(op: ir.Operation) -> bool:
    """The op has the attribute itself, and the custom call that stands for it has it in a dictionary."""
    attributes = op.attributes.get("mhlo.attributes") or op.attributes
    return "largest" not in attributes or bool(attributes["largest"].value)


HANDLERS: dict[str, Handler] = {
    "mhlo.topk": read_top_k,
}
