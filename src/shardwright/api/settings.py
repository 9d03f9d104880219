"""The arguments that `jit` and `partition` share, checked and with their defaults filled in."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from shardwright.core.errors import ShardingError, suggestion
from shardwright.core.planner.propagate import TRAVERSALS
from shardwright.core.sharding import Mesh
from shardwright.core.target.hardware import PRESETS, Hardware, link_bytes_per_s
from shardwright.core.target.hardware_file import hardware_of
from shardwright.report.units import parse_size

METHODS = ("search", "propagate", *(f"propagate:{traversal}" for traversal in TRAVERSALS))
MAX_AXES = 6
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def bytes_of(given: Any, name: str = "memory_limit", zero: bool = False) -> float:
    number = parse_size(given) if isinstance(given, str) else given
    if isinstance(number, bool) or not isinstance(number, Real) or not (float(number) > 0 or (zero and number == 0)):
        raise ShardingError(f'{name} is {given!r}. Give a positive number of bytes, or text such as "70GiB".')
    return float(number)


@dataclass(frozen=True)
class Settings:
    """The fields are as the user gave them. No back end is started before a property needs one."""

    given_mesh: Any
    given_hardware: Hardware | str | None
    given_platform: str | None
    memory_limit: Any
    method: str
    strict: bool
    cache: str | os.PathLike[str] | None = None
    keep_unused: bool = False
    compiler_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ShardingError(
                f'method is "{self.method}". Use one of {", ".join(METHODS)}.{suggestion(str(self.method), METHODS)}'
            )
        if self.given_platform not in (None, *PLATFORMS):
            raise ShardingError(f'platform is "{self.given_platform}". Use one of {", ".join(PLATFORMS)}.')
        if self.memory_limit is not None:
            bytes_of(self.memory_limit)
        if not isinstance(self.given_hardware, Hardware | str | os.PathLike | None):
            raise ShardingError(
                f"hardware is {self.given_hardware!r}. Give a sw.Hardware, or one of {', '.join(PRESETS)}."
            )
        if not isinstance(self.compiler_options, Mapping | None):
            raise ShardingError(f"compiler_options is {self.compiler_options!r}. Give a dict of XLA's options.")
        if self.given_mesh is None:  # It is found at each call.
            return
        if len(axes := self.mesh.axes) > MAX_AXES:
            raise ShardingError(f"The mesh has {len(axes)} axes of size 2 or more. Merge some, to at most {MAX_AXES}.")
        if self.given_hardware is not None and axes:
            link_bytes_per_s(self.hardware, axes)

    def nested_options(self, name: str) -> ShardingError:
        return ShardingError(
            f"{name} has the compiler_options {', '.join(self.compiler_options or ())}, but is called inside another "
            "jit, and XLA compiles the two as one. Give the options to the outer one."
        )

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh.of(self.given_mesh)

    @cached_property
    def _device(self) -> Any:
        """One of the devices that a plan would run on."""
        return self.given_mesh.devices.flat[0] if isinstance(self.given_mesh, jax.sharding.Mesh) else jax.devices()[0]

    @cached_property
    def hardware(self) -> Hardware:
        if isinstance(self.given_hardware, Hardware):
            return self.given_hardware
        if self.given_hardware is not None:
            return hardware_of(self.given_hardware)
        if self.platform == "tpu":
            kind = "" if self.given_platform else self._device.device_kind
            return Hardware.preset("tpu-v5e" if "lite" in kind or kind.endswith("e") else "tpu-v5p")
        return Hardware.preset("cpu" if self.platform == "cpu" else "h100")

    @cached_property
    def limit(self) -> float | None:
        limit = self.hardware.memory_bytes if self.memory_limit is None else bytes_of(self.memory_limit)
        return None if limit == math.inf else limit

    @cached_property
    def platform(self) -> str:
        if self.given_platform:
            return self.given_platform
        if (
            isinstance(self.given_hardware, str)
            and self.given_hardware in PRESETS
            and not isinstance(self.given_mesh, jax.sharding.Mesh)
        ):
            return PRESETS[self.given_hardware][1]
        device = self._device
        return (
            device.platform
            if device.platform != "gpu"
            else "rocm"
            if "rocm" in device.client.platform_version
            else "cuda"
        )

    @cached_property
    def abstract_mesh(self) -> AbstractMesh:
        if isinstance(self.given_mesh, jax.sharding.Mesh | AbstractMesh):
            return self.given_mesh.abstract_mesh
        return AbstractMesh(self.mesh.sizes, self.mesh.names, (AxisType.Auto,) * len(self.mesh.names))

    @cached_property
    def devices(self) -> jax.sharding.Mesh:
        """The mesh to run on."""
        if isinstance(self.given_mesh, jax.sharding.Mesh):
            return self.given_mesh
        mesh, found = self.mesh, jax.devices()
        by_id = {device.id: device for device in found}
        if len(found) < mesh.size or not by_id.keys() >= set(mesh.device_ids or ()):
            raise ShardingError(
                f"The mesh {mesh} needs {mesh.size} devices, and JAX has {len(found)}. Use a smaller mesh; or, to "
                f'try it on the CPU, call jax.config.update("jax_num_cpu_devices", {mesh.size}) before using JAX.'
            )
        chosen = [by_id[i] for i in mesh.device_ids] if mesh.device_ids else found[: mesh.size]
        return jax.sharding.Mesh(np.array(chosen).reshape(mesh.sizes), mesh.names)

    @cached_property
    def shown_mesh(self) -> jax.sharding.Mesh | AbstractMesh:
        """The mesh of the shardings that a plan shows: with devices, if there are any to run it on."""
        try:
            here = self._device.platform
            return (
                self.devices
                if (here == "gpu" and self.platform in ("cuda", "rocm")) or here == self.platform
                else self.abstract_mesh
            )
        except ShardingError:
            return self.abstract_mesh
