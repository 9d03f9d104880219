"""What computing, touching memory and communicating cost on a machine.

Collectives are priced as on a ring: a latency, plus the bytes that the busiest device receives.

>>> received_bytes("all_gather", tile_bytes=100, devices=4)
300
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from shardwright.core.errors import ShardingError, suggestion
from shardwright.core.sharding import Axes


def received_bytes(kind: str, tile_bytes: float, devices: int) -> float:
    """Bytes into one of the `devices` of a group, where each brings an operand of `tile_bytes`."""
    if kind == "permute":
        return tile_bytes
    if kind == "all_gather":
        return tile_bytes * (devices - 1)
    return tile_bytes * (devices - 1) / devices * (2 if kind == "all_reduce" else 1)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The figures of one device.

    `bytes_per_s` is the one-way link bandwidth: a number, a dict with a number for each mesh axis, or a pair
    (inside a host, between hosts) together with `devices_per_host`. Hosts hold consecutive positions of the mesh.
    `overlap` says that transfers can run during compute, which makes windowed matmuls pay.
    """

    flops_per_s: float
    bytes_per_s: float | Mapping[str, float] | tuple[float, float]
    latency_s: float
    memory_bytes_per_s: float = 3e12
    memory_bytes: float | None = None
    devices_per_host: int | None = None
    overlap: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.bytes_per_s, tuple) and (len(self.bytes_per_s) != 2 or not self.devices_per_host):
            raise ShardingError("A tuple for bytes_per_s is (inside a host, between hosts), with devices_per_host.")
        figures = [(name, getattr(self, name)) for name in ("flops_per_s", "memory_bytes_per_s", "latency_s")]
        figures += [(n, getattr(self, n)) for n in ("memory_bytes", "devices_per_host") if getattr(self, n) is not None]
        for name, figure in figures + [("bytes_per_s", link) for link in self._links]:
            zero_allowed = name == "latency_s"
            is_number = isinstance(figure, Real) and not isinstance(figure, bool)
            if not is_number or not (0 < float(figure) < math.inf or (zero_allowed and figure == 0)):
                least = "0 or more" if zero_allowed else "more than 0"
                raise ShardingError(f"Hardware's {name} is {figure!r}. Give a finite number of {least}.")
        if self.devices_per_host and self.devices_per_host % 1:
            raise ShardingError(f"Hardware's devices_per_host is {self.devices_per_host!r}. Give a whole number.")
        if self.overlap not in (True, False, None):
            raise ShardingError(f"Hardware's overlap is {self.overlap!r}. Give true or false, without quotes.")

    def __hash__(self) -> int:
        return hash((self.flops_per_s, self.latency_s, frozenset(self._links)))

    @staticmethod
    def of(fields: Mapping[str, Any]) -> Hardware:
        """From its fields as JSON has them, with a list for a pair."""
        return Hardware(**{name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()})  # type: ignore[arg-type]

    @staticmethod
    def preset(name: str) -> Hardware:
        if name not in PRESETS:
            raise ShardingError(
                f'There is no hardware preset "{name}". Use {", ".join(PRESETS)} or a Hardware.'
                + suggestion(str(name), PRESETS)
            )
        return PRESETS[name][0]

    @property
    def _links(self) -> tuple[float, ...]:
        links = self.bytes_per_s
        return tuple(links.values()) if isinstance(links, Mapping) else links if isinstance(links, tuple) else (links,)


class GridHardware(Hardware):
    """A machine that is programmed in MLIR's Shard dialect. Its collectives take whole axes, and none permutes."""


def link_bytes_per_s(hardware: Hardware, axes: Axes) -> float:
    """The bandwidth of a ring over `axes`, which is that of its slowest link."""
    links = hardware.bytes_per_s
    if isinstance(links, tuple):
        return min(links[(hardware.devices_per_host or 1) % (axis.stride * axis.size) != 0] for axis in axes)
    if not isinstance(links, Mapping):
        return links
    for axis in axes:
        if axis.name not in links:
            raise ShardingError(f'Hardware\'s bytes_per_s has no figure for mesh axis "{axis.name}". Add one.')
    return min(links[axis.name] for axis in axes)


# Each with the platform that programs are lowered for. docs/cost.md gives the source of every figure.
PRESETS: dict[str, tuple[Hardware, str]] = {
    "h100": (
        Hardware(
            flops_per_s=990e12,
            bytes_per_s=(450e9, 50e9),
            latency_s=10e-6,
            memory_bytes_per_s=3.35e12,
            memory_bytes=80e9,
            devices_per_host=8,
        ),
        "cuda",
    ),
    "tpu-v5e": (
        Hardware(
            flops_per_s=197e12,
            bytes_per_s=45e9,
            latency_s=5e-6,
            memory_bytes_per_s=0.81e12,
            memory_bytes=16e9,
            overlap=True,
        ),
        "tpu",
    ),
    "tpu-v5p": (
        Hardware(
            flops_per_s=459e12,
            bytes_per_s=90e9,
            latency_s=5e-6,
            memory_bytes_per_s=2.8e12,
            memory_bytes=96e9,
            overlap=True,
        ),
        "tpu",
    ),
    "cpu": (Hardware(flops_per_s=11e9, bytes_per_s=1.1e9, latency_s=0.26e-3, memory_bytes_per_s=3.3e9), "cpu"),
}
