"""Run a per-device module in JAX: as the lowering of one primitive, under a `shard_map` over all axes.

XLA compiles and runs it, and has nothing left to partition.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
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

from shardwright.errors import ShardingError
from shardwright.ir import Type
from shardwright.ir.types import DTYPES, identity
from shardwright.runtime import private
from shardwright.runtime.callbacks import Callback, attach
from shardwright.runtime.cluster import agree
from shardwright.runtime.uneven import UnevenArray
from shardwright.sharding import Axes, Mesh, Sharding, count, cut_axes

_per_device = Primitive("shardwright")
_per_device.multiple_results = True


@_per_device.def_effectful_abstract_eval
def _tiles(*_: Any, runner: Runner) -> tuple[list[Any], set[Any]]:
    tiles = [
        jax.core.ShapedArray(v.shape, DTYPES[v.dtype], weak_type=i in runner.weak) for i, v in enumerate(runner.results)
    ]
    return tiles, private.callback_effects() if runner.callbacks else set()


def _refuse(*_: Any, **__: Any) -> Any:
    raise ShardingError(
        "A plan that is run directly, or whose boundary is uneven or partial, cannot be differentiated or mapped. "
        "Put grad or vmap inside the function that sw.jit gets."
    )


ad.primitive_jvps[_per_device] = batching.primitive_batchers[_per_device] = _refuse


def _lower(ctx: mlir.LoweringRuleContext, *tiles: ir.Value, runner: Runner) -> Sequence[ir.Value]:
    outer = ctx.module_context
    if tuple(outer.platforms) != (runner.platform,):
        raise ShardingError(
            f"The plan was made for {runner.platform}, and some ops are lowered differently for {outer.platforms[0]}. "
            f'Plan again with platform="{outer.platforms[0]}".'
        )
    text = runner.text()
    if re.search('[@"]CustomSPMDPartitioning', text):
        raise ShardingError(
            "The module calls a custom_partitioning function, whose body is in Python. Give sw.jit the function."
        )
    if "lapack_" in text:
        private.load_lapack()
    if isinstance(runner.devices, jax.sharding.Mesh):
        agree(runner.devices, runner.name, f"{[str(s) for _, s in runner.ins + runner.outs]}\n{text}")
    name = mlir.merge_mlir_modules(outer.module, runner.name, ir.Module.parse(text), dst_symtab=outer.symbol_table)
    if runner.callbacks:
        attach(ctx, outer.symbol_table[name].operation, runner.callbacks)
    return func.CallOp(outer.symbol_table[name].type.results, name, list(tiles)).results


mlir.register_lowering(_per_device, _lower)

Port = tuple[Type, Sharding]


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def raw(arrays: Iterable[Any]) -> list[Any]:
    """Random keys as the integers that a program sees."""
    return [jax.random.key_data(x) if is_key(x) else x for x in arrays]


def put(array: Any, sharding: NamedSharding) -> jax.Array:
    """What is no `jax.Array`, every process has all of."""
    if isinstance(array, jax.Array):
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(np.shape(array), sharding, np.asarray(array).__getitem__)


def is_plain(type: Type, sharding: Sharding) -> bool:
    """Whether a `jax.Array` can hold it."""
    return not sharding.partial and sharding.is_even(type.shape)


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
        callbacks: Sequence[Callback] = (),
        weak: Collection[int] = (),
    ) -> None:
        self.callbacks, self.weak = callbacks, weak
        self.name, self.text, self.platform, self.donated, mesh = name, text, platform, tuple(donated), Mesh.of(devices)
        self.args, self.results = ([t.with_shape(s.tile_shape(t.shape)) for t, s in ports] for ports in (ins, outs))
        # XLA replicates an empty array whatever it is asked, and JAX then cannot read it.
        self.ins, self.outs = ins, outs = [
            [(t, s if t.size else Sharding.replicated(mesh, t.rank)) for t, s in ports] for ports in (ins, outs)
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
        self.in_shardings, self.out_shardings = ([self._named(s) for _, s in ports] for ports in (ins, outs))
        self.odd_ins, self.odd_outs = (
            [i for i, port in enumerate(ports) if not is_plain(*port)] for ports in (ins, outs)
        )

    def _named(self, sharding: Sharding) -> NamedSharding:
        def entry(axes: Axes) -> tuple[str, ...] | None:
            return tuple(a.name if a.size == a.full else str(a) for a in cut_axes(axes, self.parts) or ()) or None

        entries = [entry(axes) for axes in ((sharding.partial,) if sharding.partial else ()) + sharding.dims]
        while entries and entries[-1] is None:
            entries.pop()
        return NamedSharding(self.devices, PartitionSpec(*entries))

    def _body(self, *tiles: jax.Array) -> tuple[jax.Array, ...]:
        given, args = iter(tiles), self.args
        operands = [next(given).reshape(v.shape) if v.size else jnp.zeros(v.shape, DTYPES[v.dtype]) for v in args]
        results = _per_device.bind(*operands, runner=self)
        return tuple(
            tile[None] if sharding.partial else tile if type.size else tile.reshape(type.shape)
            for tile, (type, sharding) in zip(results, self.outs, strict=True)
        )

    def _mapped(self, *arrays: Any) -> tuple[jax.Array, ...]:
        ins, outs = (tuple(s.spec for s in shardings) for shardings in (self.in_shardings, self.out_shardings))
        if self.explicit:
            arrays = tuple(map(jax.sharding.reshard, arrays, self.in_shardings))
        # XLA cannot compile a `shard_map` that has only empty operands, so those are made inside.
        ins, arrays = (tuple(x for x, (t, _) in zip(xs, self.ins, strict=True) if t.size) for xs in (ins, arrays))
        return jax.shard_map(self._body, mesh=self.devices, in_specs=ins, out_specs=outs, check_vma=False)(*arrays)

    @cached_property
    def jitted(self) -> Any:
        def run(*arrays: Any) -> tuple[jax.Array, ...]:
            return self._mapped(*arrays)

        run.__name__ = self.name.removeprefix("jit_")
        shardings = {"in_shardings": tuple(self.in_shardings), "out_shardings": tuple(self.out_shardings)}
        return jax.jit(run, **shardings, donate_argnums=self.donated)  # type: ignore[call-overload]

    def place(self, arrays: Sequence[Any]) -> list[Any]:
        """Pad what is uneven, and move what is committed to another sharding. Neither is part of the plan."""
        placed = []
        for array, (type, sharding), named in zip(arrays, self.ins, self.in_shardings, strict=True):
            if isinstance(array, UnevenArray) and array.sharding == sharding:
                array = array.data
            elif isinstance(array, UnevenArray) or not is_plain(type, sharding):
                array = _padded(array, type, sharding)
            concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
            astray = concrete and array.committed and array.sharding != named
            placed.append(
                put(array, named) if astray or (self.spans_processes and not isinstance(array, jax.Array)) else array
            )
        return placed

    def run(self, placed: Sequence[Any], traced: bool = False) -> Sequence[Any]:
        results = self._mapped(*placed) if traced else self.jitted(*placed)
        if self.odd_outs:
            results = list(results)
            for i in self.odd_outs:
                results[i] = UnevenArray(results[i], self.outs[i][0].shape, self.outs[i][1])
        return results


def _padded(array: Any, type: Type, sharding: Sharding) -> Any:
    """An array as the `data` of an `UnevenArray`."""
    if isinstance(array, UnevenArray):
        array = np.asarray(array) if array.sharding.partial else array.data[tuple(map(slice, type.shape))]
    xp: Any = jnp if isinstance(array, jax.Array) else np
    array = xp.asarray(array, DTYPES[type.dtype])
    if type.shape:
        array = xp.pad(
            array,
            [(0, padded - size) for padded, size in zip(sharding.padded_shape(type.shape), type.shape, strict=True)],
        )
    if sharding.partial:
        rest = xp.full_like(array, identity(sharding.reduction, type.dtype))
        array = xp.stack([array, *[rest] * (count(sharding.partial) - 1)])
    return array
