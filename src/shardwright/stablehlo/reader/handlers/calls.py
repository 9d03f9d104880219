"""Calls of functions, composites and custom calls."""

from __future__ import annotations

import re

from jax.extend.mlir import ir

from shardwright.core.errors import ShardingError
from shardwright.core.ir.collectives import TRANSFERS
from shardwright.core.ir.program import DEVICE, HOST
from shardwright.stablehlo.marks import FRONTEND
from shardwright.stablehlo.reader.functions import HOSTED, BlockReader, Handler, Tree, leaves
from shardwright.stablehlo.reader.gspmd import PORT, PORT_TARGETS
from shardwright.stablehlo.reader.handlers.devices import bytes_of, device_of
from shardwright.stablehlo.reader.handlers.top_k import or_top_k
from shardwright.stablehlo.reader.transfers import COLLECTIVE_CALLS
from shardwright.stablehlo.write import PLACEMENT

_SHARDING_RULE = "sdy.sharding_rule"
# The custom calls that XLA turns a placement into, and the kind of memory that each copies to.
_MOVES = {"MoveToHost": HOST, "MoveToDevice": DEVICE}

_BUFFER = "works on a pinned buffer, which cannot be cut into tiles. Use a ref without pinning it."
_REFUSED_CALLS = {
    "InspectSharding": "asks XLA's partitioner for a sharding, and that does not run. Read plan.explain() instead.",
    "CreateBuffer": _BUFFER,
    "Pin": _BUFFER,
    "Unpin": _BUFFER,
}


def read_call(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    attrs = block.reader.read_attributes(op.attributes)
    callee = block.reader.functions[op.attributes["callee" if name == "func.call" else "decomposition"].value]
    ins, outs = block.reader.shardings.of_callee(callee)
    block.emit_call(op, name, block.constrain_each(operands, ins), attrs)
    block.constrain_later_uses(op.results, outs)


def read_custom_call(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    target = op.attributes["call_target_name"].value
    if target in _REFUSED_CALLS:
        raise ShardingError(f"the custom call {target} {_REFUSED_CALLS[target]}")
    if target == "Sharding":
        constraint = None if block.is_manual else block.reader.shardings.of_sharding_call(op, next(leaves(operands)))
        block.emit(op, "sw.copy", operands, (("constraint", constraint),))
    elif target in PORT_TARGETS:
        block.reader.has_hlo_ports = True
        block.emit(op, PORT, operands, ())
        block.constrain_results(op)
    elif target == PLACEMENT:
        block.emit(op, "sw.place", operands, (("memory", _memory_kind(op)),))
    elif target in _MOVES:
        block.emit(op, "sw.place", operands, (("memory", _MOVES[target]),))
        block.constrain_results(op)
    else:
        _read_opaque_call(block, op, target, operands)


def _read_opaque_call(block: BlockReader, op: ir.Operation, target: str, operands: list[Tree]) -> None:
    attributes = op.attributes
    # Its attributes may have any type, and True would equal 1 in a key. So they stay text.
    attrs = [
        (key, value if key == "has_side_effect" else str(attributes[key]))
        for key, value in block.reader.read_attributes(attributes)
    ]
    if _SHARDING_RULE in attributes:
        attrs.append((_SHARDING_RULE, str(attributes[_SHARDING_RULE])))
    if target in COLLECTIVE_CALLS and block.is_manual:
        attrs.append((TRANSFERS, (block.reader.transfers.of_custom_call(op, target, bytes_of(operands[:1])),)))
    if HOSTED in attributes:
        attrs.append(("sw.hosted", block.reader.hosted[attributes[HOSTED].value]))
    elif ("has_side_effect", True) in attrs:
        attrs += device_of(block, op)
    block.emit_call(op, op.name, operands, tuple(attrs))


def _memory_kind(placement: ir.Operation) -> str:
    found = re.search(r'_xla_buffer_placement = "(\w+)"', str(placement.attributes.get(FRONTEND)))
    if not found:
        raise ShardingError(f"{PLACEMENT} names no memory kind. Give it the attribute _xla_buffer_placement.")
    return found[1]


HANDLERS: dict[str, Handler] = {
    "func.call": read_call,
    "stablehlo.composite": or_top_k(read_call),
    "stablehlo.custom_call": or_top_k(read_custom_call),
}
