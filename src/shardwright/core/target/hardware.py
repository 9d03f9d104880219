"""The figures of a machine. `core.cost.prices` turns them into seconds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from shardwright.core.errors import ShardingError, suggestion


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The figures of one device, by which plans are priced.

    `bytes_per_s` is the one-way link bandwidth: a number, a dict with a number for each mesh axis, or a pair
    (inside a host, between hosts) together with `devices_per_host`. Hosts hold consecutive positions of the mesh.
    `overlap` says that transfers can run during compute, which makes windowed matmuls pay.
    With `streams=2`, all collectives run beside the kernels, and cost only what those wait for them.
    """

    flops_per_s: float
    bytes_per_s: float | Mapping[str, float] | tuple[float, float]
    latency_s: float
    memory_bytes_per_s: float = 3e12
    memory_bytes: float | None = None
    devices_per_host: int | None = None
    overlap: bool = False
    streams: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.bytes_per_s, tuple) and (len(self.bytes_per_s) != 2 or not self.devices_per_host):
            raise ShardingError("A tuple for bytes_per_s is (inside a host, between hosts), with devices_per_host.")
        _check_figure("flops_per_s", self.flops_per_s)
        _check_figure("memory_bytes_per_s", self.memory_bytes_per_s)
        _check_figure("latency_s", self.latency_s, may_be_zero=True)
        if self.memory_bytes is not None:
            _check_figure("memory_bytes", self.memory_bytes)
        if self.devices_per_host is not None:
            _check_figure("devices_per_host", self.devices_per_host)
        for rate in self._link_rates:
            _check_figure("bytes_per_s", rate)
        if self.devices_per_host and self.devices_per_host % 1:
            raise ShardingError(f"Hardware's devices_per_host is {self.devices_per_host!r}. Give a whole number.")
        if self.overlap not in (True, False, None):
            raise ShardingError(f"Hardware's overlap is {self.overlap!r}. Give true or false, without quotes.")

    def __hash__(self) -> int:
        return hash((self.flops_per_s, self.latency_s, frozenset(self._link_rates)))

    @staticmethod
    def of(fields: Mapping[str, Any]) -> Hardware:
        """From its fields as JSON has them, with a list for a pair."""
        arguments: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
        return Hardware(**arguments)

    @staticmethod
    def preset(name: str) -> Hardware:
        """One of the machines that docs/cost.md lists, such as "h100"."""
        if name not in PRESETS:
            raise ShardingError(
                f'There is no hardware preset "{name}". Use {", ".join(PRESETS)} or a Hardware.'
                + suggestion(str(name), PRESETS)
            )
        return PRESETS[name].hardware

    @property
    def _link_rates(self) -> tuple[float, ...]:
        if isinstance(self.bytes_per_s, Mapping):
            return tuple(self.bytes_per_s.values())
        return self.bytes_per_s if isinstance(self.bytes_per_s, tuple) else (self.bytes_per_s,)


def _check_figure(name: str, figure: object, may_be_zero: bool = False) -> None:
    if isinstance(figure, Real) and not isinstance(figure, bool):
        number = float(figure)
        if 0 < number < math.inf or (may_be_zero and number == 0):
            return
    least = "0 or more" if may_be_zero else "more than 0"
    raise ShardingError(f"Hardware's {name} is {figure!r}. Give a finite number of {least}.")


class Preset(NamedTuple):
    hardware: Hardware
    platform: str  # what programs are lowered for, unless there are devices that say otherwise


# docs/cost.md gives the source of every figure.
PRESETS = {
    "h100": Preset(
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
    "tpu-v5e": Preset(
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
    "tpu-v5p": Preset(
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
    "cpu": Preset(Hardware(flops_per_s=11e9, bytes_per_s=1.1e9, latency_s=0.26e-3, memory_bytes_per_s=3.3e9), "cpu"),
}
