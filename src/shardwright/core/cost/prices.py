"""What flops, bytes through memory and collectives cost. No other module divides by a rate of `Hardware`.

A collective takes a latency, plus the bytes that the busiest device receives over a rate. On a machine with a
`network`, both depend on its kind and on where its group lies.

>>> received_bytes("all_gather", operand_bytes=100, members=4)
300
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from shardwright.core.cost import topology
from shardwright.core.errors import ShardingError
from shardwright.core.ir.collectives import Transfer
from shardwright.core.sharding import Axes, Axis, Mesh, count
from shardwright.core.target import Hardware
from shardwright.core.target.hardware import Network

# The search prices whole tables at once.
Amount = TypeVar("Amount", float, np.ndarray)

# Collectives work along the leading dimension. For any other the tile is copied transposed. On a CPU that reads and
# writes it at half speed, and so takes as long as four passes over it.
_TRANSPOSE_PASSES = 4
_TRANSPOSE_PASSES_ON_CHIP = 2

# NCCL, as measured on five kinds of GPU: what a byte of a device's own share costs beside one that it receives, and
# how many hops of a ring take as long as going up and down one level of a tree.
_OWN_SHARE = 0.5
_HOPS_PER_TREE_LEVEL = 6

# What a hop between two hosts takes on top of one inside: about the latency of InfiniBand through a switch.
_BETWEEN_DOMAINS_S = 3e-6


def compute_seconds(hardware: Hardware, flops: float) -> float:
    return flops / hardware.flops_per_s


def memory_seconds(hardware: Hardware, touched_bytes: Amount) -> Amount:
    return touched_bytes / hardware.memory_bytes_per_s


def kernel_seconds(hardware: Hardware, compute_s: float, touched_bytes: float) -> float:
    """On a `chip` this is a roofline: the longer of the arithmetic and the traffic hides the other."""
    memory_s = memory_seconds(hardware, touched_bytes)
    chip = hardware.chip
    if chip is None:
        return compute_s + memory_s
    return chip.launch_s + max(compute_s, memory_s) + chip.serial_share * min(compute_s, memory_s)


def contention_seconds(hardware: Hardware, kernel_s: float, link_busy_s: float) -> float:
    """How much longer a kernel takes, if collectives run beside it for the next `link_busy_s`."""
    share = hardware.chip.contention if hardware.chip else 0.0
    return share * min(kernel_s / (1 - share), max(link_busy_s, 0.0))


def received_bytes(kind: str, operand_bytes: float, members: int) -> float:
    """The bytes into one of the `members` of a group, where each brings an operand of `operand_bytes`."""
    if kind == "permute":
        return operand_bytes
    if kind == "all_gather":
        return operand_bytes * (members - 1)
    rounds = 2 if kind == "all_reduce" else 1
    return operand_bytes * (members - 1) / members * rounds


def transposes(hardware: Hardware, shape: Sequence[int], along: np.ndarray) -> np.ndarray:
    """How often a collective has an array copied. The last dimension of `along` says along which of its own it works.

    XLA:GPU can lay out an array so that its last dimension leads, since matmuls take either order. TPUs need no copies.
    """
    long = [dim for dim, size in enumerate(shape) if size > 1]
    if not long or (hardware.network and hardware.network.torus_dims):
        return np.zeros(along.shape[:-1], int)
    if not hardware.chip:
        return np.minimum(along[..., long[0] + 1 :].sum(axis=-1), 2)
    along_inner = along[..., long[0] + 1 : long[-1]].any(axis=-1)
    along_several = along[..., long].sum(axis=-1) > 1
    return (along_inner | along_several).astype(int)


def transpose_seconds(hardware: Hardware, copied_bytes: Amount) -> Amount:
    return memory_seconds(hardware, (_TRANSPOSE_PASSES_ON_CHIP if hardware.chip else _TRANSPOSE_PASSES) * copied_bytes)


class Link(NamedTuple):
    """What one kind of collective gets from the connections of one group. `bytes_per_s` counts the bytes received.

    For its first `2 * ramp_s` on the wire, a collective runs at half that rate.
    """

    bytes_per_s: float
    latency_s: float
    ramp_s: float = 0.0

    def wire_seconds(self, received: Amount) -> Amount:
        return received / self.bytes_per_s

    def seconds(self, received: float, hidden_s: float = 0.0) -> float:
        """One collective. Compute beside it may hide `hidden_s` of its time on the wire."""
        wire_s = received / self.bytes_per_s
        return self.latency_s + max(wire_s + min(wire_s, self.ramp_s) - hidden_s, 0)


@lru_cache(maxsize=1 << 14)
def link_over(hardware: Hardware, axes: Axes, kind: str = "all_gather") -> Link:
    """The latency and the rate of a collective over `axes`. Without a `network`, it is a ring on its slowest link."""
    if hardware.network is None:
        return Link(min([bandwidth(hardware, axis) for axis in axes]), hardware.latency_s)
    return _link_in_network(hardware, hardware.network, axes, kind)


def best_link(hardware: Hardware, axes: Axes) -> Link:
    """No collective over some of `axes` is quicker than on this link."""
    rates = [bandwidth(hardware, axis) for axis in axes]
    fastest = tuple(axis for axis, rate in zip(axes, rates, strict=True) if rate == max(rates))
    rate = max(link_over(hardware, fastest).bytes_per_s, link_over(hardware, axes).bytes_per_s)
    return Link(rate, hardware.latency_s)


def bandwidth(hardware: Hardware, axis: Axis) -> float:
    """That of the slowest link along `axis`. It tells slow axes from fast ones."""
    rates = hardware.bytes_per_s
    if isinstance(rates, tuple):
        inside_host, between_hosts = rates
        return inside_host if topology.members_in_domain(hardware, (axis,)) == axis.size else between_hosts
    if not isinstance(rates, Mapping):
        return rates
    if axis.name not in rates:
        raise ShardingError(f'Hardware\'s bytes_per_s has no figure for mesh axis "{axis.name}". Add one.')
    return rates[axis.name]


def parts_inside_hosts(hardware: Hardware, mesh: Mesh) -> Axes:
    """For each axis that spans hosts, the part of it that stays inside one, if there is such a part."""
    return tuple(part for axis in mesh.axes for part in topology.parts_in_domain(hardware, axis) if part != axis)


def collective_seconds(hardware: Hardware, transfer: Transfer, flops_beside: float = 0.0) -> float:
    """One run. With one stream, only a windowed matmul can hide a transfer: behind its `flops_beside`."""
    received = received_bytes(transfer.kind, transfer.operand_bytes, transfer.members)
    hidden_s = compute_seconds(hardware, flops_beside) if hardware.overlap else 0.0
    return link_over(hardware, transfer.axes, transfer.kind).seconds(received, hidden_s)


class _Level(NamedTuple):
    """A collective's part on the links of one level."""

    bytes_per_s: float
    hops: float


def _link_in_network(hardware: Hardware, network: Network, axes: Axes, kind: str) -> Link:
    members = count(axes)
    if isinstance(hardware.bytes_per_s, tuple):
        inside, between = hardware.bytes_per_s
        near = topology.members_in_domain(hardware, axes)
    else:
        inside = between = min([bandwidth(hardware, axis) for axis in axes])
        near = members
    if network.torus_dims:
        level = _on_torus(kind, inside, topology.torus_lines(hardware, network, axes))
    else:
        level = _through_switch(kind, inside, members)
    rate = level.bytes_per_s
    latency_s = hardware.latency_s + level.hops * network.hop_s
    if kind in ("all_to_all", "permute"):
        latency_s += network.exchange_s
    if near < members:
        rate = _rate_across_domains(kind, members, near, rate, between, in_stages=network.torus_dims > 0)
        latency_s += _hops(kind, members // near) * _BETWEEN_DOMAINS_S
    return Link(rate, latency_s, network.ramp_s)


def _hops(kind: str, members: int) -> float:
    """The steps that follow one another in a collective of little data, where any device can reach any other."""
    if kind == "permute":
        return 1
    if kind == "all_reduce":  # round a ring twice, or up and down a tree
        return min(2 * (members - 1), _HOPS_PER_TREE_LEVEL * math.log2(members))
    return (members - 1) / 2 if kind == "all_to_all" else members - 1


def _through_switch(kind: str, rate: float, members: int) -> _Level:
    """A device also copies its own share, which is why small groups get less of the link's rate."""
    received_share = 1 if kind == "permute" else (members - 1) / (members - 1 + _OWN_SHARE)
    return _Level(rate * received_share, _hops(kind, members))


def _on_torus(kind: str, rate: float, lines: Sequence[topology.TorusLine]) -> _Level:
    """A group uses the links of all the sides that it spans, and both directions of a side that wraps round."""
    if not lines:
        return _Level(rate, 0)
    if kind == "permute":
        spacing = min([line.spacing for line in lines])
        return _Level(rate / spacing, spacing)
    rates = [rate * (1 + line.wraps) / line.spacing for line in lines]
    hops = sum([line.spacing * (line.members // 2 if line.wraps else line.members - 1) for line in lines])
    if kind != "all_to_all":
        return _Level(sum(rates), hops * (2 if kind == "all_reduce" else 1))
    # A quarter of all that a line holds crosses its middle in each direction.
    s_per_byte_held = max([line.members / 4 / line_rate for line, line_rate in zip(lines, rates, strict=True)])
    return _Level(received_bytes(kind, 1, math.prod([line.members for line in lines])) / s_per_byte_held, hops)


def _rate_across_domains(kind: str, members: int, near: int, inside: float, between: float, in_stages: bool) -> float:
    """`near` members lie in each domain. `between` is the rate of one device's own card."""
    if kind == "permute":
        return between
    share_inside = (near - 1) / (members - 1)
    if kind == "all_to_all":
        return 1 / max(share_inside / inside, (1 - share_inside) / between)
    if not in_stages:  # Rings enter each host through the cards of all their members there.
        return min(inside, near * between)
    domains = members // near
    return 1 / (share_inside * domains / inside + (domains - 1) / (members - 1) / between)
