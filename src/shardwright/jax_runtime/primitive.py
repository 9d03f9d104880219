"""The JAX primitive that stands for a per-device module. Its operands and results are tiles.

Its lowering copies the module's functions into the module that JAX is building, and calls the main one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Type
from shardwright.core.ir.types import DTYPES
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import space_of
from shardwright.jax_runtime.callbacks import lower_callbacks
from shardwright.jax_runtime.cluster import check_same_plan
from shardwright.jax_runtime.convention import Convention, Holding


@dataclass(frozen=True, eq=False, repr=False)
class EmbeddedModule:
    """The primitive's parameter. JAX's caches hold it, so it must not lead back to the plan or its function."""

    name: str
    text: str
    platform: str
    devices: jax.sharding.Mesh | AbstractMesh
    shardings: list[str]  # of the arguments and results, for processes to compare
    result_tiles: list[Type]
    convention: Convention

    def __repr__(self) -> str:
        return self.name


def _abstract_eval(*tiles: object, module: EmbeddedModule) -> tuple[list[jax.core.ShapedArray], set[object]]:
    convention = module.convention
    avals = []
    for i, tile in enumerate(module.result_tiles):
        space = space_of(convention.outs.get(i, Holding()).memory)
        is_weak = i in convention.weak
        avals.append(jax.core.ShapedArray(tile.shape, DTYPES[tile.dtype], weak_type=is_weak, memory_space=space))
    return avals, private.callback_effects() if convention.has_effects else set()


def _lower(ctx: mlir.LoweringRuleContext, *tiles: ir.Value, module: EmbeddedModule) -> Sequence[ir.Value]:
    outer = ctx.module_context
    _check_can_run(module, outer.platforms)
    if "lapack_" in module.text:
        private.load_lapack()
    if isinstance(module.devices, jax.sharding.Mesh):
        check_same_plan(module.devices, module.name, f"{module.shardings}\n{module.text}")
    first_new = len(outer.module.body.operations)
    inner = ir.Module.parse(module.text)
    main = mlir.merge_mlir_modules(outer.module, module.name, inner, dst_symtab=outer.symbol_table)
    if module.convention.callbacks:
        functions = [view.operation for view in outer.module.body.operations][first_new:]
        lower_callbacks(ctx, functions, module.convention.callbacks)
    return func.CallOp(outer.symbol_table[main].type.results, main, list(tiles)).results


def _check_can_run(module: EmbeddedModule, platforms: Sequence[str]) -> None:
    if len(platforms) > 1:
        raise ShardingError(f"A plan is for one platform, not for {', '.join(platforms)}. Export each on its own.")
    (platform,) = platforms
    if platform != module.platform:
        raise ShardingError(
            f"The plan was made for {module.platform}, and some ops are lowered differently for {platform}. "
            f'Plan again with platform="{platform}".'
        )
    if any(f"{start}CustomSPMDPartitioning" in module.text for start in '@"'):
        raise ShardingError(
            "The module calls a custom_partitioning function, whose body is in Python. Give sw.jit the function."
        )


def _refuse_transformation(*args: object, **params: object) -> NoReturn:
    raise ShardingError(
        "A plan that is run directly or exported, or whose boundary is uneven or partial, cannot be differentiated, "
        "mapped or checked. Put grad, vmap or checkify inside the function that sw.jit gets."
    )


per_device_p = Primitive("shardwright")
per_device_p.multiple_results = True
per_device_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(per_device_p, _lower)
ad.primitive_jvps[per_device_p] = _refuse_transformation
batching.primitive_batchers[per_device_p] = _refuse_transformation
private.on_checkify(per_device_p, _refuse_transformation)
private.keep_weakly_in_caches(EmbeddedModule)
