"""The ops that come from HLO: copies, fusions, asynchronous calls and tuples."""

from __future__ import annotations

from jax.extend.mlir import ir

from shardwright.core.ir import Op, Value
from shardwright.core.ir.attributes import symbols
from shardwright.stablehlo.reader.functions import BlockReader, Handler, Tree, leaves


def read_copy(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    block.skip(op, name, operands)
    block.constrain_results(op)


def read_fusion(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    block.emit(op, "sdy.named_computation", operands, ())
    block.constrain_results(op)


def read_async_start(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    """A call. Its results stand for the bundle, until the op that waits for them takes them out."""
    reader = block.reader
    location = reader.location
    callee = str(op.attributes["called_computation"])
    body = reader.read_function(symbols(callee)[0], block.is_manual)
    results = [Value(value.type) for value in body.returns]
    block.ops.append(Op("func.call", tuple(leaves(operands)), tuple(results), (("callee", callee),), (), location))
    block.values[op.result] = list(results)


def read_async_done(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    finished = leaves(operands)

    def fill(tree: Tree) -> Tree:
        return list(map(fill, tree)) if isinstance(tree, list) else next(finished)

    block.values.update(zip(op.results, map(fill, block.reader.define(op.results)), strict=True))
    block.constrain_results(op)


def read_tuple(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    block.reader.has_tuples = True
    block.values[op.result] = operands


def read_tuple_element(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    (elements,) = operands
    assert isinstance(elements, list)
    block.values[op.result] = elements[op.attributes["index"].value]


HANDLERS: dict[str, Handler] = {
    "mhlo.copy": read_copy,
    "mhlo.domain": read_copy,
    "mhlo.fusion": read_fusion,
    "mhlo.async_start": read_async_start,
    "mhlo.async_update": BlockReader.skip,
    "mhlo.async_done": read_async_done,
    "stablehlo.tuple": read_tuple,
    "stablehlo.get_tuple_element": read_tuple_element,
}
