"""Run a per-device module in JAX: as the lowering of one primitive, under a `shard_map` over all axes.

XLA compiles and runs it, and has nothing left to partition.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Type
from shardwright.core.ir.program import DEVICE
from shardwright.core.ir.types import DTYPES
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Axes, Mesh, Sharding, cut_axes
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import lies_as, put, space_of
from shardwright.jax_runtime.callbacks import attach
from shardwright.jax_runtime.cluster import agree
from shardwright.jax_runtime.context import on_mesh
from shardwright.jax_runtime.convention import Convention, Holding
from shardwright.jax_runtime.uneven import UnevenArray, is_uneven, padded, value_of

_per_device = Primitive("shardwright")
_per_device.multiple_results = True


@dataclass(frozen=True, eq=False, repr=False)
class _Module:
    """The primitive's parameter. JAX's caches hold it, so it must not lead back to the plan or its function."""

    name: str
    text: str
    platform: str
    devices: Any
    shardings: list[str]
    results: list[Type]
    convention: Convention

    def __repr__(self) -> str:
        return self.name


private.keep_weakly_in_caches(_Module)


@_per_device.def_effectful_abstract_eval
def _tiles(*_: Any, module: _Module) -> tuple[list[Any], set[Any]]:
    convention, tiles = module.convention, []
    for i, type in enumerate(module.results):
        space = space_of(convention.outs.get(i, Holding()).memory)
        tiles.append(
            jax.core.ShapedArray(type.shape, DTYPES[type.dtype], weak_type=i in convention.weak, memory_space=space)
        )
    return tiles, private.callback_effects() if convention.has_effects else set()


def _refuse(*_: Any, **__: Any) -> Any:
    raise ShardingError(
        "A plan that is run directly or exported, or whose boundary is uneven or partial, cannot be differentiated, "
        "mapped or checked. Put grad, vmap or checkify inside the function that sw.jit gets."
    )


ad.primitive_jvps[_per_device] = batching.primitive_batchers[_per_device] = _refuse
private.on_checkify(_per_device, _refuse)


def _lower(ctx: mlir.LoweringRuleContext, *tiles: ir.Value, module: _Module) -> Sequence[ir.Value]:
    outer = ctx.module_context
    if len(outer.platforms) > 1:
        raise ShardingError(
            f"A plan is for one platform, not for {', '.join(outer.platforms)}. Export each on its own."
        )
    if tuple(outer.platforms) != (module.platform,):
        raise ShardingError(
            f"The plan was made for {module.platform}, and some ops are lowered differently for {outer.platforms[0]}. "
            f'Plan again with platform="{outer.platforms[0]}".'
        )
    text = module.text
    if re.search('[@"]CustomSPMDPartitioning', text):
        raise ShardingError(
            "The module calls a custom_partitioning function, whose body is in Python. Give sw.jit the function."
        )
    if "lapack_" in text:
        private.load_lapack()
    if isinstance(module.devices, jax.sharding.Mesh):
        agree(module.devices, module.name, f"{module.shardings}\n{text}")
    earlier = len(outer.module.body.operations)
    name = mlir.merge_mlir_modules(outer.module, module.name, ir.Module.parse(text), dst_symtab=outer.symbol_table)
    if callbacks := module.convention.callbacks:
        attach(ctx, [function.operation for function in list(outer.module.body.operations)[earlier:]], callbacks)
    return func.CallOp(outer.symbol_table[name].type.results, name, list(tiles)).results


mlir.register_lowering(_per_device, _lower)


def is_plain(type: Type, sharding: Sharding) -> bool:
    """Whether a `jax.Array` can hold it."""
    return not sharding.partial and sharding.is_even(type.shape)


def as_named(port: Port, holding: Holding, mesh: Any) -> NamedSharding | None:
    """The port's sharding on a JAX mesh, if a `jax.Array` there can have it."""
    type, sharding = port
    if not (holding.unreduced or is_plain(type, sharding)) or any(axis.size < axis.full for axis in sharding.axes):
        return None
    named = sharding.to_named(mesh)
    return named if holding.memory == DEVICE else named.with_memory_kind(holding.memory)


class Runner:
    """Calls a per-device program on whole arrays. On an abstract mesh of `devices` it can only be lowered."""

    def __init__(
        self,
        name: str,
        text: Callable[[], str],
        devices: Any,
        platform: str,
        ins: list[Port],
        outs: list[Port],
        donated: Sequence[int],
        convention: Convention = Convention(),  # noqa: B008
        unused: Collection[int] = (),
    ) -> None:
        """The `unused` arguments are not passed on, unless they are donated."""
        self.convention, self.unused = convention, set(unused) - set(donated)
        self.name, self.text, self.platform, self.donated, mesh = name, text, platform, tuple(donated), Mesh.of(devices)
        self.args, self.results = ([t.with_shape(s.tile_shape(t.shape)) for t, s in ports] for ports in (ins, outs))
        # XLA replicates an empty array whatever it is asked, and JAX then cannot read it.
        self.ins, self.outs = ins, outs = [
            [Port(t, s if t.size else Sharding.replicated(mesh, t.rank)) for t, s in ports] for ports in (ins, outs)
        ]
        for type, _ in ins + outs:
            if not type.is_tensor:
                raise ShardingError(f"JAX cannot pass a {type} in or out. Make and drop it inside the program.")
        used = {axis for _, sharding in ins + outs for axis in sharding.axes}
        parts = cut_axes(map(mesh.axis, mesh.names), used)
        if parts is None:
            raise ShardingError("The boundary cuts one axis into sub-axes in two ways that do not nest. Use only one.")
        self.parts, self.devices = parts, devices
        if any(part.size < part.full for part in parts):  # JAX has no sub-axes, so it gets a finer mesh.
            names = tuple(str(part) for part in parts)
            self.devices = jax.sharding.Mesh(devices.devices.reshape([part.size for part in parts]), names)
        self.spans_processes = isinstance(devices, jax.sharding.Mesh) and devices.is_multi_process
        self.explicit = AxisType.Explicit in self.devices.axis_types
        self.in_holdings = [convention.ins.get(i, Holding()) for i in range(len(ins))]
        self.out_holdings = [convention.outs.get(i, Holding()) for i in range(len(outs))]
        self.in_shardings = list(map(self._named, ins, self.in_holdings))
        self.out_shardings = list(map(self._named, outs, self.out_holdings))
        self.odd_ins = _odd(ins, self.in_holdings)
        self.odd_outs = _odd(outs, self.out_holdings)
        # XLA cannot compile a `shard_map` that has only empty operands, so those are made inside too.
        self.passed = [i for i, (type, _) in enumerate(ins) if type.size and i not in self.unused]

    def _named(self, port: Port, holding: Holding) -> NamedSharding:
        """The terms of an `UnevenArray` lie along a leading dimension."""

        def entry(axes: Axes) -> tuple[str, ...] | None:
            return tuple(a.name if a.size == a.full else str(a) for a in cut_axes(axes, self.parts) or ()) or None

        sharding = port[1]
        terms = entry(sharding.partial) or ()
        entries = [terms] if terms and not holding.unreduced else []
        entries += map(entry, sharding.dims)  # type: ignore[arg-type]
        while entries and entries[-1] is None:
            entries.pop()
        reduced = holding.reduced - {axis.name for axis in sharding.axes}
        spec = PartitionSpec(*entries, unreduced=frozenset(terms if holding.unreduced else ()), reduced=reduced)
        return NamedSharding(self.devices, spec, memory_kind=None if holding.memory == DEVICE else holding.memory)

    @cached_property
    def _module(self) -> _Module:
        shardings = [str(sharding) for _, sharding in self.ins + self.outs]
        return _Module(self.name, self.text(), self.platform, self.devices, shardings, self.results, self.convention)

    def _body(self, *tiles: jax.Array) -> tuple[jax.Array, ...]:
        given = dict(zip(self.passed, tiles, strict=True))
        operands = [
            given[i].reshape(type.shape) if i in given else jnp.zeros(type.shape, DTYPES[type.dtype])
            for i, type in enumerate(self.args)
        ]
        results = _per_device.bind(*operands, module=self._module)
        for i, (type, sharding) in enumerate(self.outs):
            if sharding.partial and not self.out_holdings[i].unreduced:
                results[i] = results[i][None]
            elif not type.size:
                results[i] = results[i].reshape(type.shape)
        return tuple(results)

    def _mapped(self, *arrays: Any) -> tuple[jax.Array, ...]:
        ins = tuple(self.in_shardings[i].spec for i in self.passed)
        outs = tuple(sharding.spec for sharding in self.out_shardings)
        operands = [self._as_typed(arrays[i], i) for i in self.passed]
        return jax.shard_map(self._body, mesh=self.devices, in_specs=ins, out_specs=outs, check_vma=False)(*operands)

    def _as_typed(self, array: Any, i: int) -> Any:
        """Inside a trace, an argument's memory and its explicit axes are part of its type."""
        space = space_of(self.in_holdings[i].memory)
        if jax.typeof(array).memory_space != space:
            array = jax.device_put(array, space)
        if self.explicit:
            spec, names = self.in_shardings[i].spec, self.devices.explicit_axes
            entries = [(entry,) if isinstance(entry, str) else entry or () for entry in spec.partitions]
            explicit = [tuple(name for name in entry if name in names) or None for entry in entries]
            array = jax.sharding.reshard(array, NamedSharding(self.devices, spec.update(partitions=explicit)))
        return array

    @property
    def jit_options(self) -> dict[str, Any]:
        return {"keep_unused": self.convention.keep_unused, "compiler_options": dict(self.convention.compiler_options)}

    @cached_property
    def jitted(self) -> Any:
        def run(*arrays: Any) -> tuple[jax.Array, ...]:
            return self._mapped(*arrays)

        run.__name__ = self.name.removeprefix("jit_")
        shardings = {"in_shardings": tuple(self.in_shardings), "out_shardings": tuple(self.out_shardings)}
        return jax.jit(run, **shardings, donate_argnums=self.donated, **self.jit_options)  # type: ignore[call-overload]

    def place(self, arrays: Sequence[Any]) -> list[Any]:
        """Pad what is uneven, and move what is committed to another sharding. Neither is part of the plan."""
        return [self._placed(array, i) for i, array in enumerate(arrays)]

    def _placed(self, array: Any, i: int) -> Any:
        (type, sharding), named, is_usual = self.ins[i], self.in_shardings[i], i not in self.convention.ins
        is_odd = i in self.odd_ins
        if is_odd and is_uneven(array) and array.sharding == sharding:
            array = array.data
        elif is_odd:
            array = value_of(array)
            array = array if isinstance(array, jax.Array) else np.asarray(array, DTYPES[type.dtype])
            array = padded(array, type.shape, sharding)
        else:
            array = value_of(array)
        if isinstance(array, jax.core.Tracer):
            return array
        if isinstance(array, jax.Array):
            stays = lies_as(array, named) or (not array.committed and is_usual)
        else:
            stays = not self.spans_processes and is_usual
        if stays:
            return array
        with on_mesh(self.devices):
            return put(array, named)

    def run(self, placed: Sequence[Any], traced: bool = False) -> Sequence[Any]:
        with on_mesh(self.devices):
            results = self._mapped(*placed) if traced else self.jitted(*placed)
        if self.odd_outs:
            results = list(results)
            for i in self.odd_outs:
                results[i] = UnevenArray(results[i], self.outs[i][0].shape, self.outs[i][1])
        return results


def _odd(ports: Sequence[Port], holdings: Sequence[Holding]) -> set[int]:
    """Those that are `UnevenArray`s."""
    return {i for i, port in enumerate(ports) if not (is_plain(*port) or holdings[i].unreduced)}
