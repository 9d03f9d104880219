"""Compile a module for CPU devices in a process of its own, since XLA aborts on some, and give its HLO text."""

from __future__ import annotations

import os
import subprocess
import sys

import jax
import numpy as np
from jax.extend.backend import get_compile_options

from shardwright.core.errors import ShardingError

# XLA's options for a program whose traffic is read off its text. Fused, it would not show that an all-reduce is sliced.
LEGIBLE_TRAFFIC = {"xla_disable_hlo_passes": "fusion,cpu-all-reduce-combiner"}


def compiled_text(module: str, devices: int, whose: str) -> str:
    """`whose` names the module in a message."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-P", "-m", __name__]
    process = subprocess.run(command, input=module.encode(), capture_output=True, env=environment)
    if process.returncode:
        lines = process.stderr.decode(errors="replace").strip().splitlines() or ["it gave no reason"]
        cause = next((line for line in lines if "Check failed" in line), lines[-1])
        raise ShardingError(f"XLA cannot compile {whose} for {devices} CPU devices: {cause:.300}")
    return process.stdout.decode()


def compile_here(module: str) -> str:
    """For all devices."""
    devices = jax.devices()
    options = get_compile_options(1, len(devices), np.arange(len(devices)).reshape(1, -1))
    options.env_option_overrides = list(LEGIBLE_TRAFFIC.items())
    options.executable_build_options.use_spmd_partitioning = True
    options.executable_build_options.use_shardy_partitioner = "#sdy." in module or "sdy.mesh" in module
    return devices[0].client.compile_and_load(module, devices, options).hlo_modules()[0].to_string()


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(compile_here(sys.stdin.buffer.read().decode()).encode())
    except RuntimeError as error:
        sys.exit(str(error).partition("\n")[0])
