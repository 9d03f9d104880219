"""The arguments that `jit`, `partition` and the commands share. Here they become the driver's options, once."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from shardwright.api.devices import fitted_preset
from shardwright.core.cost.prices import link_over
from shardwright.core.errors import ShardingError
from shardwright.core.fit.fitter import Allowed
from shardwright.core.job import CompileOptions, check_method
from shardwright.core.passes import Debugging
from shardwright.core.sharding import Mesh
from shardwright.core.target import Hardware, Machine
from shardwright.core.target.hardware_file import find_hardware
from shardwright.core.target.presets import PRESETS, preset_for
from shardwright.report.units import parse_size
from shardwright.stablehlo.targets import TARGETS

# An op's options grow about sevenfold with each axis.
MAX_AXES = 8

FolderPath = str | os.PathLike[str]


def bytes_of(given: object, name: str = "memory_limit", may_be_zero: bool = False) -> float:
    """From a number, or from text such as "70GiB"."""
    number = parse_size(given) if isinstance(given, str) else given
    if isinstance(number, Real) and not isinstance(number, bool):
        amount = float(number)
        if amount > 0 or (may_be_zero and amount == 0):
            return amount
    raise ShardingError(f'{name} is {given!r}. Give a positive number of bytes, or text such as "70GiB".')


@dataclass(frozen=True)
class Settings:
    """The fields are as the user gave them, and are checked at once. No back end starts before a property needs one."""

    given_mesh: object
    given_hardware: Hardware | str | os.PathLike[str] | None = None
    given_platform: str | None = None
    memory_limit: float | str | None = None
    method: str = "search"
    strict: bool = False
    cache: FolderPath | None = None
    dump_to: FolderPath | None = None
    keep_unused: bool = False
    compiler_options: Mapping[str, object] | None = None
    keep_constraints: bool = True
    recompute: bool = True
    blocks: bool = True
    stages: bool = True

    def __post_init__(self) -> None:
        check_method(self.method)
        if self.given_platform not in (None, *TARGETS):
            raise ShardingError(f'platform is "{self.given_platform}". Use one of {", ".join(TARGETS)}.')
        if self.memory_limit is not None:
            bytes_of(self.memory_limit)
        if not isinstance(self.given_hardware, Hardware | str | os.PathLike | None):
            presets = ", ".join(PRESETS)
            raise ShardingError(f"hardware is {self.given_hardware!r}. Give a sw.Hardware, or one of {presets}.")
        if not isinstance(self.dump_to, str | os.PathLike | None):
            raise ShardingError(f"dump_to is {self.dump_to!r}. Give the path of a folder.")
        if not isinstance(self.compiler_options, Mapping | None):
            raise ShardingError(f"compiler_options is {self.compiler_options!r}. Give a dict of XLA's options.")
        for name in ("keep_constraints", "recompute", "blocks", "stages"):
            if not isinstance(getattr(self, name), bool):
                raise ShardingError(f"{name} is {getattr(self, name)!r}. Give True or False.")
        if self.given_mesh is not None:  # Otherwise it is found at each call.
            self._check_mesh()

    def _check_mesh(self) -> None:
        axes = self.mesh.axes
        if len(axes) > MAX_AXES:
            raise ShardingError(f"The mesh has {len(axes)} axes of size 2 or more. Merge some, to at most {MAX_AXES}.")
        if self.given_hardware is not None and axes:
            link_over(self._hardware, axes)  # It refuses hardware that lacks a figure for an axis.

    @cached_property
    def options(self) -> CompileOptions:
        limit = self._hardware.memory_bytes if self.memory_limit is None else bytes_of(self.memory_limit)
        return CompileOptions(
            machine=Machine(self.mesh, self._hardware, TARGETS[self.platform]),
            memory_limit=None if limit == math.inf else limit,
            method=self.method,
            debugging=Debugging.of(self.dump_to),
            allowed=Allowed(self.recompute, self.blocks),
            stages=self.stages,
        )

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh.of(self.given_mesh)

    @cached_property
    def platform(self) -> str:
        """What JAX lowers for."""
        if self.given_platform:
            return self.given_platform
        has_devices = isinstance(self.given_mesh, jax.sharding.Mesh)
        if not has_devices and isinstance(self.given_hardware, str) and self.given_hardware in PRESETS:
            return PRESETS[self.given_hardware].platform
        return _platform_of(self._device)

    @cached_property
    def _hardware(self) -> Hardware:
        """A preset is fitted to the devices, if they are of its kind. Other hardware is taken as it is given."""
        if self.given_hardware is None:
            asks_devices = self.platform != "cpu" and not self.given_platform
            name = preset_for(self.platform, self._device.device_kind if asks_devices else "")
            return fitted_preset(name, self._device_grid() if asks_devices else None)
        hardware = find_hardware(self.given_hardware)
        equal_presets = (name for name in PRESETS if hardware.network and hardware == Hardware.preset(name))
        if (preset := next(equal_presets, None)) is None:
            return hardware
        has_devices = isinstance(self.given_mesh, jax.sharding.Mesh)
        are_its_own = has_devices and preset_for(_platform_of(self._device), self._device.device_kind) == preset
        return fitted_preset(preset, self._device_grid() if are_its_own else None)

    def _device_grid(self) -> np.ndarray | None:
        """The devices of the mesh, unless it is planned for more than there are."""
        try:
            return self.devices.devices
        except ShardingError:
            return None

    @cached_property
    def _device(self) -> jax.Device:
        """One of the devices that a plan would run on."""
        return self.given_mesh.devices.flat[0] if isinstance(self.given_mesh, jax.sharding.Mesh) else jax.devices()[0]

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
        mesh = self.mesh
        available = jax.devices()
        by_id = {device.id: device for device in available}
        if len(available) < mesh.size or not by_id.keys() >= set(mesh.device_ids or ()):
            raise ShardingError(
                f"The mesh {mesh} needs {mesh.size} devices, and JAX has {len(available)}. Use a smaller mesh; or, to "
                f'try it on the CPU, call jax.config.update("jax_num_cpu_devices", {mesh.size}) before using JAX.'
            )
        chosen = [by_id[i] for i in mesh.device_ids] if mesh.device_ids else available[: mesh.size]
        return jax.sharding.Mesh(np.array(chosen).reshape(mesh.sizes), mesh.names)

    @cached_property
    def shown_mesh(self) -> jax.sharding.Mesh | AbstractMesh:
        """The mesh of the shardings that a plan shows: with devices, if there are any to run it on."""
        here = self._device.platform
        runs_here = here == self.platform or (here == "gpu" and self.platform in ("cuda", "rocm"))
        try:
            return self.devices if runs_here else self.abstract_mesh
        except ShardingError:
            return self.abstract_mesh

    def nested_options(self, name: str) -> ShardingError:
        """The refusal of `compiler_options` for the function `name`, which is called inside another jit."""
        return ShardingError(
            f"{name} has the compiler_options {', '.join(self.compiler_options or ())}, but is called inside another "
            "jit, and XLA compiles the two as one. Give the options to the outer one."
        )


def _platform_of(device: jax.Device) -> str:
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version else "cuda"
