"""What flops, bytes through memory and collectives cost. No other module divides by a rate of `Hardware`.

Collectives are priced as on a ring: a latency, plus the bytes that the busiest device receives.

>>> received_bytes("all_gather", operand_bytes=100, members=4)
300
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.ir.collectives import Transfer
from shardwright.core.sharding import Axes, Axis, Mesh
from shardwright.core.target import Hardware

# The search prices whole tables at once.
Amount = TypeVar("Amount", float, np.ndarray)

# Collectives work along the leading dimension. For any other the tile is copied transposed, which reads and writes it
# at half speed, and so takes as long as this many passes over it.
TRANSPOSE_PASSES = 4


def compute_seconds(hardware: Hardware, flops: float) -> float:
    return flops / hardware.flops_per_s


def memory_seconds(hardware: Hardware, touched_bytes: Amount) -> Amount:
    return touched_bytes / hardware.memory_bytes_per_s


def received_bytes(kind: str, operand_bytes: float, members: int) -> float:
    """The bytes into one of the `members` of a group, where each brings an operand of `operand_bytes`."""
    if kind == "permute":
        return operand_bytes
    if kind == "all_gather":
        return operand_bytes * (members - 1)
    rounds = 2 if kind == "all_reduce" else 1
    return operand_bytes * (members - 1) / members * rounds


class Link(NamedTuple):
    """The connection among the devices of one group. The least of several is the slowest."""

    bytes_per_s: float
    latency_s: float

    def wire_seconds(self, received: Amount) -> Amount:
        return received / self.bytes_per_s

    def seconds(self, received: float, hidden_s: float = 0.0) -> float:
        """One collective. Compute beside it may hide `hidden_s` of its time on the wire."""
        return self.latency_s + max(received / self.bytes_per_s - hidden_s, 0)


def link_over(hardware: Hardware, axes: Axes) -> Link:
    """A ring over `axes` is as fast as its slowest link."""
    return Link(min([_bandwidth(hardware, axis) for axis in axes]), hardware.latency_s)


def parts_inside_hosts(hardware: Hardware, mesh: Mesh) -> Axes:
    """For each axis that spans hosts, the minor part of it that stays inside one, if there is such a part."""
    per_host = int(hardware.devices_per_host or 1)
    sizes = {axis: math.gcd(axis.size, per_host // axis.stride) for axis in mesh.axes if per_host % axis.stride == 0}
    return tuple(axis.part(axis.size // size, size) for axis, size in sizes.items() if 1 < size < axis.size)


def collective_seconds(hardware: Hardware, transfer: Transfer, flops_beside: float = 0.0) -> float:
    """One run. With one stream, only a windowed matmul can hide a transfer: behind its `flops_beside`."""
    received = received_bytes(transfer.kind, transfer.operand_bytes, transfer.members)
    hidden_s = compute_seconds(hardware, flops_beside) if hardware.overlap else 0.0
    return link_over(hardware, transfer.axes).seconds(received, hidden_s)


def _bandwidth(hardware: Hardware, axis: Axis) -> float:
    rates = hardware.bytes_per_s
    if isinstance(rates, tuple):
        inside_host, between_hosts = rates
        stays_inside = (hardware.devices_per_host or 1) % (axis.stride * axis.size) == 0
        return inside_host if stays_inside else between_hosts
    if not isinstance(rates, Mapping):
        return rates
    if axis.name not in rates:
        raise ShardingError(f'Hardware\'s bytes_per_s has no figure for mesh axis "{axis.name}". Add one.')
    return rates[axis.name]
