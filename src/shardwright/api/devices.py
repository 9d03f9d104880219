"""Ask real devices what they are: their kind, how much memory JAX has on them, and which of them share fast links."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.target import Hardware
from shardwright.core.target.presets import GPU_MEMORY_FRACTION, PRESETS

_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def fitted_preset(name: str, devices: np.ndarray | None) -> Hardware:
    """The preset, as the allocator's settings and `devices` have it. They are a mesh's, and of the preset's kind."""
    hardware = Hardware.preset(name)
    if hardware.memory_bytes and PRESETS[name].platform == "cuda":
        hardware = replace(hardware, memory_bytes=hardware.memory_bytes * (_memory_fraction() / GPU_MEMORY_FRACTION))
    if devices is None or hardware.network is None:
        return hardware
    hardware = replace(hardware, memory_bytes=_memory_limit(list(devices.flat)) or hardware.memory_bytes)
    domains = _domains_of(list(devices.flat), hardware)
    if domains is None:
        return hardware
    runs = _runs_inside_domains(np.array(domains), devices.shape)
    are_consecutive = all(stride == 1 for stride, _ in runs)
    return replace(
        hardware,
        devices_per_host=math.prod([size for _, size in runs]),
        network=hardware.network and replace(hardware.network, inside=() if are_consecutive else tuple(runs)),
    )


def _memory_fraction() -> float:
    for variable in _FRACTION_VARIABLES:
        if text := os.environ.get(variable):
            refusal = ShardingError(f'{variable} is "{text}". Give a number above 0, such as 0.9, or unset it.')
            try:
                fraction = float(text)
            except ValueError:
                raise refusal from None
            if not 0 < fraction < math.inf:
                raise refusal
            return fraction
    return GPU_MEMORY_FRACTION


def _memory_limit(devices: Sequence[jax.Device]) -> float | None:
    """What the allocator has on the first of them that this process can ask."""
    local = next((device for device in devices if device.process_index == device.client.process_index()), None)
    try:
        return local and (local.memory_stats() or {}).get("bytes_limit")
    except jax.errors.JaxRuntimeError:  # The devices of a topology exist only to compile for, and have no allocator.
        return None


def _domains_of(devices: Sequence[jax.Device], hardware: Hardware) -> list[int] | None:
    """For each device, a number that it shares with those on its fast links. None if the devices do not tell."""
    slices = [getattr(device, "slice_index", 0) for device in devices]
    if devices[0].platform == "tpu" or max(Counter(slices).values()) <= (hardware.devices_per_host or 1):
        return slices
    # The slice is more than NVLink can join. A process is then taken for a host, unless each GPU has its own.
    processes = [device.process_index for device in devices]
    return processes if len(set(processes)) < len(devices) else None


def _runs_inside_domains(domains: np.ndarray, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """The stride and the size of each run of a mesh's positions along which the domain never changes.

    >>> _runs_inside_domains(np.arange(16) // 8, (4, 4)), _runs_inside_domains(np.arange(16) % 2, (8, 2))
    ([(1, 8)], [(2, 8)])
    """
    runs: list[tuple[int, int]] = []
    stride = 1
    for left in reversed(shape):
        while left > 1:
            sizes = [size for size in range(2, left + 1) if left % size == 0]
            staying = [size for size in sizes if not np.ptp(domains.reshape(-1, size, stride), axis=1).any()]
            size = max(staying, default=sizes[0])
            if staying and runs and math.prod(runs[-1]) == stride:
                runs[-1] = (runs[-1][0], runs[-1][1] * size)
            elif staying:
                runs.append((stride, size))
            stride *= size
            left //= size
    return runs
