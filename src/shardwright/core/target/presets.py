"""The machines that have names. docs/cost.md gives the source of every figure, and docs/accuracy.md their errors.

Rates are those that large kernels and collectives sustain, and not the peaks of a data sheet.
"""

from __future__ import annotations

from typing import Any, NamedTuple

# The share of a GPU's memory that JAX's allocator takes, unless it is told otherwise.
GPU_MEMORY_FRACTION = 0.75

# What is taken to be sustained of a nominal rate, where nobody has published a measurement of it alone.
_SUSTAINED = 0.9

# NCCL takes up to 32 of a GPU's 132 processors while a collective runs.
_NCCL_SHARE = 0.25

# XLA:GPU's heap is up to so much larger than what is alive in it, in compiled training steps.
_HEAP_GAPS = 0.05


class Preset(NamedTuple):
    fields: dict[str, Any]  # for `Hardware.of`
    platform: str  # what programs are lowered for, unless there are devices that say otherwise
    device_kinds: tuple[str, ...] = ()  # words by which JAX's `device_kind` names it


_AMPERE = {
    "launch_s": 5e-6,
    "serial_share": 0.75,
    "contention": _NCCL_SHARE,
    "workspace_bytes": 4 * 2**20,
    "fragmentation": _HEAP_GAPS,
    "rates": {"i8": 2, "tf32": 1 / 2, "f32": 1 / 16, "f64": 1 / 16},
}
_HOPPER = {
    "launch_s": 3.2e-6,
    "contention": _NCCL_SHARE,
    "workspace_bytes": 32 * 2**20,
    "fragmentation": _HEAP_GAPS,
    "rates": {"f8": 2, "i8": 2, "tf32": 1 / 2, "f32": 1 / 15, "f64": 1 / 15},
}
_BLACKWELL = {
    "launch_s": 3.2e-6,
    "contention": _NCCL_SHARE,
    "workspace_bytes": 32 * 2**20,
    "fragmentation": _HEAP_GAPS,
    "rates": {"f4": 4, "f8": 2, "i8": 2, "tf32": 1 / 2, "f32": 1 / 30, "f64": 1 / 60},
}

_A100 = {
    "flops_per_s": 280e12,
    "memory_bytes_per_s": 1.62e12,
    "memory_bytes": GPU_MEMORY_FRACTION * 85.1e9,
    "bytes_per_s": (230e9, _SUSTAINED * 25e9),
    "devices_per_host": 8,
    "latency_s": 10.7e-6,
    "streams": 2,
    "chip": _AMPERE,
    "network": {"hop_s": 0.8e-6, "ramp_s": 36e-6},
}

_H100 = {
    "flops_per_s": 680e12,
    "memory_bytes_per_s": 2.85e12,
    "memory_bytes": GPU_MEMORY_FRACTION * 85.0e9,
    "bytes_per_s": (370e9, _SUSTAINED * 50e9),
    "devices_per_host": 8,
    "latency_s": 16e-6,
    "streams": 2,
    "chip": _HOPPER,
    "network": {"hop_s": 1.3e-6, "ramp_s": 13e-6, "exchange_s": 10e-6},
}

_H200 = {
    "flops_per_s": 680e12,
    "memory_bytes_per_s": 4.1e12,
    "memory_bytes": GPU_MEMORY_FRACTION * 150.1e9,
    "bytes_per_s": (370e9, _SUSTAINED * 50e9),
    "devices_per_host": 8,
    "latency_s": 5.7e-6,
    "streams": 2,
    "chip": _HOPPER,
    "network": {"hop_s": 0.8e-6, "ramp_s": 13e-6},
}

_B200 = {
    "flops_per_s": 1600e12,
    "memory_bytes_per_s": 6.5e12,
    "memory_bytes": GPU_MEMORY_FRACTION * 191.5e9,
    "bytes_per_s": (650e9, _SUSTAINED * 50e9),
    "devices_per_host": 8,
    "latency_s": 28e-6,
    "streams": 2,
    "chip": _BLACKWELL,
    "network": {"hop_s": 1.2e-6, "ramp_s": 12e-6},
}

_GB200 = {
    "flops_per_s": 1750e12,
    "memory_bytes_per_s": 6.8e12,
    "memory_bytes": GPU_MEMORY_FRACTION * 197.6e9,
    "bytes_per_s": (730e9, _SUSTAINED * 50e9),
    "devices_per_host": 72,
    "latency_s": 12e-6,
    "streams": 2,
    "chip": _BLACKWELL,
    "network": {"hop_s": 1.3e-6, "ramp_s": 35e-6},
}


def _tpu(
    *,
    flops_per_s: float,
    memory_bytes: float,
    memory_bytes_per_s: float,
    links: tuple[float, float],
    pod: int,
    torus_dims: int,
    matmul_share: float = 0.77,
    tile: int = 128,
    int8_rate: float = 2,
) -> dict[str, Any]:
    """From nominal figures. `links` has the rate of one link of the torus, and a chip's rate between slices.

    `matmul_share` is what the matmuls of a training step sustain of the nominal rate.
    """
    return {
        "flops_per_s": matmul_share * flops_per_s,
        "memory_bytes_per_s": _SUSTAINED * memory_bytes_per_s,
        "memory_bytes": memory_bytes,
        "bytes_per_s": links,
        "devices_per_host": pod,
        "latency_s": 5e-6,
        "overlap": True,
        "streams": 2,
        # f32 is rounded to bf16 by default, and takes six passes at the highest precision.
        "chip": {"launch_s": 1e-6, "rates": {"i8": int8_rate, "f32": 1 / 6}, "tile": tile, "fuses_matmuls": True},
        "network": {"hop_s": 1e-6, "torus_dims": torus_dims, "wraps_from": 4 if torus_dims == 3 else 16},
    }


_V4 = _tpu(
    flops_per_s=275e12,
    memory_bytes=33.0e9,
    memory_bytes_per_s=1.23e12,
    links=(45e9, 6.25e9),
    pod=16 * 16 * 16,
    torus_dims=3,
    int8_rate=1,
)

_V5E = _tpu(
    flops_per_s=197e12,
    memory_bytes=16.9e9,
    memory_bytes_per_s=0.82e12,
    links=(45e9, 3.125e9),
    pod=16 * 16,
    torus_dims=2,
)

_V5P = _tpu(
    flops_per_s=459e12,
    memory_bytes=102.8e9,
    memory_bytes_per_s=2.77e12,
    links=(90e9, 6.25e9),
    pod=16 * 20 * 28,
    torus_dims=3,
)

_V6E = _tpu(
    flops_per_s=920e12,
    memory_bytes=33.5e9,
    memory_bytes_per_s=1.64e12,
    links=(90e9, 12.5e9),
    pod=16 * 16,
    torus_dims=2,
    matmul_share=0.54,
    tile=256,
)

_CPU = {"flops_per_s": 11e9, "bytes_per_s": 1.1e9, "latency_s": 0.26e-3, "memory_bytes_per_s": 3.3e9}

PRESETS = {
    "a100": Preset(_A100, "cuda", ("A100", "A800")),
    "h100": Preset(_H100, "cuda", ("H100", "H800")),
    "h200": Preset(_H200, "cuda", ("H200",)),
    "b200": Preset(_B200, "cuda", ("B200",)),
    "gb200": Preset(_GB200, "cuda", ("GB200",)),
    "tpu-v4": Preset(_V4, "tpu", ("v4",)),
    "tpu-v5e": Preset(_V5E, "tpu", ("v5e", "v5 lite")),
    "tpu-v5p": Preset(_V5P, "tpu", ("v5p", "v5")),
    "tpu-v6e": Preset(_V6E, "tpu", ("v6e", "v6 lite")),
    "cpu": Preset(_CPU, "cpu"),
}

# For an accelerator that has no preset of its own.
_DEFAULT_PRESETS = {"cpu": "cpu", "tpu": "tpu-v5p"}
_DEFAULT_GPU = "h100"


def preset_for(platform: str, device_kind: str = "") -> str:
    """The name of the preset that is nearest to such devices.

    >>> preset_for("cuda", "NVIDIA GB200"), preset_for("tpu", "TPU v5 lite"), preset_for("cuda", "Tesla T4")
    ('gb200', 'tpu-v5e', 'h100')
    """
    matches = [
        (len(word), name)
        for name, preset in PRESETS.items()
        for word in preset.device_kinds
        if preset.platform == platform and word in device_kind
    ]
    return max(matches)[1] if matches else _DEFAULT_PRESETS.get(platform, _DEFAULT_GPU)
