"""The ops that speak of devices: collectives that the user wrote, a device's number, and transfers."""

from __future__ import annotations

from collections.abc import Iterable

from jax.extend.mlir import ir

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Attrs
from shardwright.core.ir.collectives import TRANSFERS
from shardwright.stablehlo.device import WRITTEN_COLLECTIVES
from shardwright.stablehlo.reader.functions import BlockReader, Handler, Tree, leaves
from shardwright.stablehlo.rules.opaque import ON_DEVICE


def read_per_device(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    """A collective that the user wrote, or a device's number."""
    is_in_hlo_region = block.reader.has_hlo_ports or "manual" in str(op.attributes.get("mhlo.sharding"))
    if not block.is_manual and not is_in_hlo_region:
        raise ShardingError(f"{name} belongs to a program that is partitioned already. Give the one for one device.")
    attrs = block.reader.read_attributes(op.attributes)
    if name in WRITTEN_COLLECTIVES:
        attrs += ((TRANSFERS, (block.reader.transfers.of_op(op, bytes_of(operands)),)),)
    block.emit(op, name, operands, attrs)
    block.constrain_results(op)


def read_transfer(block: BlockReader, op: ir.Operation, name: str, operands: list[Tree]) -> None:
    """To or from the host, or another device."""
    attrs = block.reader.read_attributes(op.attributes) + device_of(block, op)
    if name == "stablehlo.send" and block.is_manual and "source_target_pairs" in op.attributes:
        attrs += ((TRANSFERS, (block.reader.transfers.of_op(op, bytes_of(operands[:-1])),)),)
    block.emit(op, name, operands, attrs)
    block.constrain_results(op)


def device_of(block: BlockReader, op: ir.Operation) -> Attrs:
    """For an op with effects, the attribute that keeps it on one device, if it asks for that."""
    position = None if block.is_manual else block.reader.shardings.only_device(op)
    return () if position is None else ((ON_DEVICE, position),)


def bytes_of(trees: Iterable[Tree]) -> float:
    return sum(value.type.bytes for value in leaves(trees))


HANDLERS: dict[str, Handler] = {
    "stablehlo.partition_id": read_per_device,
    **dict.fromkeys(WRITTEN_COLLECTIVES, read_per_device),
    **{f"stablehlo.{name}": read_transfer for name in ("send", "recv", "infeed", "outfeed")},
}
