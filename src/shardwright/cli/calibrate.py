"""`shardwright calibrate`: measure the devices that are here, and write a hardware file."""

from __future__ import annotations

import jax

from shardwright.api.settings import Settings
from shardwright.cli.planning import request_cpu_devices
from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Mesh
from shardwright.core.system import files
from shardwright.core.system.progress import progress
from shardwright.core.target.hardware_file import encode_hardware
from shardwright.jax_runtime.calibrate import calibrate


def write_hardware_file(path: str, mesh_text: str | None, in_cluster: bool) -> None:
    """In a cluster every process measures, and the first writes."""
    mesh = Mesh.parse(mesh_text) if mesh_text else None
    if in_cluster:
        _join_cluster()
    elif mesh:
        request_cpu_devices(mesh.size)
    devices = Settings(mesh or {"x": jax.device_count()}).devices
    with progress("Measuring") as on_progress:
        hardware = calibrate(devices, on_progress)
    if jax.process_index() == 0:
        files.write(path, encode_hardware(hardware, devices.devices.flat[0].device_kind))


def _join_cluster() -> None:
    try:
        jax.distributed.initialize()
    except (ValueError, RuntimeError) as error:
        raise ShardingError(f"Cannot join a cluster: {error} Run under a launcher that JAX knows.") from None
