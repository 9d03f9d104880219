"""Run a per-device module in JAX: as the lowering of one primitive, under a `shard_map` over all axes.

XLA compiles and runs it, and has nothing left to partition.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Type
from shardwright.core.ir.program import DEVICE
from shardwright.core.ir.types import DTYPES
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Axes, Mesh, Sharding, cut_axes
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import has_sharding, put, space_of
from shardwright.jax_runtime.context import on_mesh
from shardwright.jax_runtime.convention import Convention, Holding
from shardwright.jax_runtime.primitive import EmbeddedModule, per_device_p
from shardwright.jax_runtime.uneven import UnevenArray, is_uneven, pad_to_tiles, value_of
from shardwright.jax_runtime.xla_options import in_this_xla


def is_plain(type: Type, sharding: Sharding) -> bool:
    """Whether a `jax.Array` can hold it."""
    return not sharding.partial and sharding.is_even(type.shape)


def named_sharding_of(port: Port, holding: Holding, mesh: jax.sharding.Mesh | AbstractMesh) -> NamedSharding | None:
    """The port's sharding on a JAX mesh, if a `jax.Array` there can have it."""
    type, sharding = port
    if _needs_uneven_array(type, sharding, holding) or any(axis.size < axis.full for axis in sharding.axes):
        return None
    named = sharding.to_named(mesh)
    return named if holding.memory == DEVICE else named.with_memory_kind(holding.memory)


def _needs_uneven_array(type: Type, sharding: Sharding, holding: Holding) -> bool:
    return not (is_plain(type, sharding) or holding.unreduced)


class DeviceProgram(NamedTuple):
    """A per-device StableHLO module, and all that JAX must know to call it."""

    name: str
    text: Callable[[], str]  # It is written only when the program is first traced.
    platform: str
    ins: Sequence[Port]
    outs: Sequence[Port]
    donated: Sequence[int] = ()
    convention: Convention = Convention()
    unused: Collection[int] = ()  # These arguments are not passed on, unless they are donated.


@dataclass(frozen=True, slots=True)
class _Slot:
    """One argument or result, as it crosses between JAX and the program."""

    type: Type  # of the whole tensor
    sharding: Sharding
    tile: Type  # what the program takes or gives
    holding: Holding
    named: NamedSharding  # of the `jax.Array` that crosses
    is_uneven: bool  # whether that array is the `data` of an `UnevenArray`


class Runner:
    """Calls a per-device program on whole arrays. On an abstract mesh of `devices` it can only be lowered."""

    def __init__(self, program: DeviceProgram, devices: jax.sharding.Mesh | AbstractMesh) -> None:
        self._program = program
        self._spans_processes = isinstance(devices, jax.sharding.Mesh) and devices.is_multi_process
        self._only_compiles = isinstance(devices, jax.sharding.Mesh) and private.only_compiles(devices.devices.flat[0])

        mesh = _BoundaryMesh(devices, [*program.ins, *program.outs])
        self.devices: Any = mesh.devices  # concrete, if the caller's are
        self._ins = mesh.slots(program.ins, program.convention.ins)
        self._outs = mesh.slots(program.outs, program.convention.outs)
        self.ins = [Port(slot.type, slot.sharding) for slot in self._ins]
        self.in_shardings = [slot.named for slot in self._ins]
        self.out_shardings = [slot.named for slot in self._outs]
        self.uneven_ins = [i for i, slot in enumerate(self._ins) if slot.is_uneven]
        self.uneven_outs = [i for i, slot in enumerate(self._outs) if slot.is_uneven]

        # XLA cannot compile a `shard_map` that has only empty operands, so those are made inside it too.
        dropped = set(program.unused) - set(program.donated)
        self._passed = [i for i, slot in enumerate(self._ins) if slot.type.size and i not in dropped]

    def place(self, arrays: Sequence[object]) -> list[Any]:
        """Pad what is uneven, and move what is committed to another sharding. Neither is part of the plan."""
        if self._only_compiles and not private.is_tracing():
            raise ShardingError(
                f"{self._program.name} cannot run: its mesh is a topology that was only described. Lower, compile or "
                "plan it; or give a mesh of jax.devices()."
            )
        return [self._place_one(array, i) for i, array in enumerate(arrays)]

    def run(self, placed: Sequence[object], traced: bool = False) -> Sequence[Any]:
        """Run on what `place` gave. With `traced`, it is part of the caller's trace, and donates nothing."""
        with on_mesh(self.devices):
            results = self._on_arrays(*placed) if traced else self.jitted(*placed)
        if self.uneven_outs:
            results = list(results)
            for i in self.uneven_outs:
                results[i] = UnevenArray(results[i], self._outs[i].type.shape, self._outs[i].sharding)
        return results

    @property
    def jit_options(self) -> dict[str, Any]:
        convention = self._program.convention
        return {"keep_unused": convention.keep_unused, "compiler_options": in_this_xla(convention.compiler_options)}

    @cached_property
    def jitted(self) -> Any:
        """The program under `jax.jit`. For an `UnevenArray` it takes or gives the `data`."""

        def run(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            return self._on_arrays(*arrays)

        run.__name__ = self._program.name.removeprefix("jit_")
        return jax.jit(
            run,
            in_shardings=tuple(self.in_shardings),
            out_shardings=tuple(self.out_shardings),
            donate_argnums=tuple(self._program.donated),
            **self.jit_options,
        )

    def _place_one(self, given: object, i: int) -> object:
        slot = self._ins[i]
        array = _to_data(given, slot) if slot.is_uneven else value_of(given)
        if isinstance(array, jax.core.Tracer) or self._only_compiles:  # Described devices can hold nothing.
            return array
        # `jax.jit` itself moves an array that is committed to no device, but only to where it puts things by default.
        jit_can_move = i not in self._program.convention.ins
        if isinstance(array, jax.Array):
            stays = has_sharding(array, slot.named) or (jit_can_move and not array.committed)
        else:
            stays = jit_can_move and not self._spans_processes
        if stays:
            return array
        with on_mesh(self.devices):
            return put(array, slot.named)

    def _on_arrays(self, *arrays: Any) -> tuple[jax.Array, ...]:
        in_specs = tuple(self._ins[i].named.spec for i in self._passed)
        out_specs = tuple(slot.named.spec for slot in self._outs)
        operands = [self._retype(arrays[i], self._ins[i]) for i in self._passed]
        call = jax.shard_map(self._on_tiles, mesh=self.devices, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return call(*operands)

    def _retype(self, array: jax.Array, slot: _Slot) -> jax.Array:
        """Inside a trace, an argument's memory and its explicit axes are part of its type."""
        space = space_of(slot.holding.memory)
        if jax.typeof(array).memory_space != space:
            array = jax.device_put(array, space)
        explicit = self.devices.explicit_axes
        if not explicit:
            return array
        entries = []
        for entry in slot.named.spec.partitions:
            names = (entry,) if isinstance(entry, str) else entry or ()
            entries.append(tuple(name for name in names if name in explicit) or None)
        return jax.sharding.reshard(array, NamedSharding(self.devices, slot.named.spec.update(partitions=entries)))

    def _on_tiles(self, *tiles: jax.Array) -> tuple[jax.Array, ...]:
        passed = dict(zip(self._passed, tiles, strict=True))
        operands = []
        for i, slot in enumerate(self._ins):
            if i in passed:
                operands.append(passed[i].reshape(slot.tile.shape))
            else:
                operands.append(jnp.zeros(slot.tile.shape, DTYPES[slot.tile.dtype]))
        results = per_device_p.bind(*operands, module=self._module)
        for i, slot in enumerate(self._outs):
            if slot.sharding.partial and not slot.holding.unreduced:
                results[i] = results[i][None]  # one of the terms
            elif not slot.type.size:
                results[i] = results[i].reshape(slot.type.shape)
        return tuple(results)

    @cached_property
    def _module(self) -> EmbeddedModule:
        return EmbeddedModule(
            name=self._program.name,
            text=self._program.text(),
            platform=self._program.platform,
            devices=self.devices,
            shardings=[str(slot.sharding) for slot in self._ins + self._outs],
            result_tiles=[slot.tile for slot in self._outs],
            convention=self._program.convention,
        )


def _to_data(array: Any, slot: _Slot) -> object:
    """Any array as the `data` of an `UnevenArray` with the slot's sharding."""
    if is_uneven(array) and array.sharding == slot.sharding:
        return array.data
    value = value_of(array)
    if not isinstance(value, jax.Array):
        value = np.asarray(value, DTYPES[slot.type.dtype])
    return pad_to_tiles(value, slot.type.shape, slot.sharding)


class _BoundaryMesh:
    """The JAX mesh on which a boundary lies. JAX has no sub-axes, so each that the boundary uses becomes an axis."""

    def __init__(self, devices: jax.sharding.Mesh | AbstractMesh, ports: Sequence[Port]) -> None:
        for type, _ in ports:
            if not type.is_tensor:
                raise ShardingError(f"JAX cannot pass a {type} in or out. Make and drop it inside the program.")
        self._mesh = Mesh.of(devices)
        used = {axis for type, sharding in ports if type.size for axis in sharding.axes}
        parts = cut_axes(map(self._mesh.axis, self._mesh.names), used)
        if parts is None:
            raise ShardingError("The boundary cuts one axis into sub-axes in two ways that do not nest. Use only one.")
        self._parts = parts
        self.devices = devices
        if any(part.size < part.full for part in parts):
            grid = devices.devices.reshape([part.size for part in parts])
            self.devices = jax.sharding.Mesh(grid, tuple(map(str, parts)))

    def slots(self, ports: Sequence[Port], holdings: Mapping[int, Holding]) -> list[_Slot]:
        slots = []
        for i, (type, sharding) in enumerate(ports):
            holding = holdings.get(i, Holding())
            tile = type.with_shape(sharding.tile_shape(type.shape))
            if not type.size:  # XLA replicates an empty array whatever it is asked, and JAX then cannot read it.
                sharding = Sharding.replicated(self._mesh, type.rank)
            named = self._to_named(sharding, holding)
            slots.append(_Slot(type, sharding, tile, holding, named, _needs_uneven_array(type, sharding, holding)))
        return slots

    def _to_named(self, sharding: Sharding, holding: Holding) -> NamedSharding:
        entries = [self._axis_names(axes) or None for axes in sharding.dims]
        terms = self._axis_names(sharding.partial)
        if terms and not holding.unreduced:  # The terms of an `UnevenArray` lie along a leading dimension.
            entries.insert(0, terms)
        while entries and entries[-1] is None:
            entries.pop()
        unreduced = frozenset(terms if holding.unreduced else ())
        reduced = holding.reduced - {axis.name for axis in sharding.axes}
        spec = PartitionSpec(*entries, unreduced=unreduced, reduced=reduced)
        return NamedSharding(self.devices, spec, memory_kind=None if holding.memory == DEVICE else holding.memory)

    def _axis_names(self, axes: Axes) -> tuple[str, ...]:
        parts = cut_axes(axes, self._parts) or ()
        return tuple(part.name if part.size == part.full else str(part) for part in parts)
