"""Functions that bring their own sharding rule: those of `register_rule`, and of JAX's `custom_partitioning`.

A kernel is compiled for the shapes that it was traced with. So it enters the module as a custom call that refers back
to the Python function, and that is traced again for the tiles of each option.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Region
from shardwright.core.ir.types import DTYPES
from shardwright.core.rules import Option
from shardwright.core.sharding import Mesh, Sharding
from shardwright.jax_runtime import private
from shardwright.stablehlo.reader.functions import attach_hosted
from shardwright.stablehlo.reader.module import read
from shardwright.stablehlo.rewrites.inline import inline
from shardwright.stablehlo.rewrites.scans import raise_scans
from shardwright.stablehlo.rules.notation import Factors

PyTree = Any


def with_rule(function: Callable[..., PyTree], factors: Factors) -> Callable[..., PyTree]:
    """`function` as one op, which the planner splits as `factors` allow."""

    @wraps(function)
    def call(*arrays: jax.Array) -> PyTree:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
        if len(jaxpr.in_avals) != len(arrays) or any(isinstance(c, jax.core.Tracer) for c in jaxpr.consts):
            raise ShardingError(
                f"{_name_of(function)} has a rule, so pass it each traced array as an argument of its own."
            )
        results = _kernel_p.bind(*arrays, function=function, factors=factors, results=tuple(jaxpr.out_avals))
        return jax.tree.structure(shapes).unflatten(results)

    return call


def _name_of(function: object) -> str:
    return getattr(function, "__name__", "the function")


def _call_flat(*arrays: jax.Array, function: Callable[..., PyTree], **_: object) -> list[jax.Array]:
    return jax.tree.leaves(function(*arrays))


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: Any) -> PyTree:
    return jax.jvp(partial(_call_flat, **params), tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(arrays: Sequence[jax.Array], dims: Sequence[int | None], **params: Any) -> tuple[list[jax.Array], list[int]]:
    results = jax.vmap(partial(_call_flat, **params), tuple(dims))(*arrays)
    return results, [0] * len(results)


# Anywhere but in our own lowering, and under `grad` and `vmap`, the primitive is only a call of its function.
_kernel_p = Primitive("shardwright_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_call_flat)
_kernel_p.def_abstract_eval(lambda *_, results, **params: results)
mlir.register_lowering(_kernel_p, mlir.lower_fun(_call_flat))
ad.primitive_jvps[_kernel_p] = _jvp
batching.primitive_batchers[_kernel_p] = _batch


class KernelLowering:
    """Lowering `rules` that put a custom call in the place of each kernel, unless that is inside a `shard_map`.

    The kernels are added to `hosted`: the Python objects that the module's custom calls refer to.
    """

    def __init__(self, mesh: AbstractMesh, platform: str, hosted: list[object]) -> None:
        self._mesh = mesh
        self._platform = platform
        self._hosted = hosted
        self.rules = [(_kernel_p, self._lower_registered), (private.custom_partitioning_p(), self._lower_custom)]

    def _lower_registered(
        self, ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any
    ) -> Sequence[ir.Value]:
        if private.is_per_device(ctx):
            return mlir.lower_fun(_call_flat)(ctx, *operands, **params)
        kernel = _Kernel(self._mesh, self._platform, ctx, params["function"], params["factors"])
        return self._emit_custom_call(ctx, operands, kernel).results

    def _lower_custom(self, ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
        if params["sharding_rule"] is None or private.is_per_device(ctx):
            return mlir.lower_fun(jaxpr_as_fun(params["call"]))(ctx, *operands)
        op = self._emit_custom_call(ctx, operands, _CustomPartitioningKernel(self._mesh, self._platform, ctx, params))
        op.attributes["sdy.sharding_rule"] = private.sharding_rule(params, self._mesh, op)
        return op.results

    def _emit_custom_call(
        self, ctx: mlir.LoweringRuleContext, operands: Sequence[ir.Value], kernel: _Kernel
    ) -> ir.Operation:
        types = [private.ir_type(ctx, aval) for aval in ctx.avals_out]
        op = stablehlo.CustomCallOp(types, list(operands), call_target_name=ir.StringAttr.get(kernel.name))
        attach_hosted(op, kernel, self._hosted)
        return op


class _Kernel:
    """One call of a function with a rule. It is what `stablehlo.rules.custom` knows as a `Kernel`."""

    def __init__(
        self,
        mesh: AbstractMesh,
        platform: str,
        ctx: mlir.LoweringRuleContext,
        function: Callable[..., PyTree],
        factors: Factors | None,
    ) -> None:
        self.name = _name_of(function)
        self.factors = factors
        self._mesh = mesh
        self._platform = platform
        self._function = function
        self._in_avals: list[ShapedArray] = list(ctx.avals_in)  # type: ignore[arg-type]
        self._out_avals: list[ShapedArray] = list(ctx.avals_out)  # type: ignore[arg-type]
        self._regions: dict[object, Region] = {}  # by the function and its tiles

    def on_tiles(self, option: Option) -> tuple[Option, Region] | None:
        """The option as the function wants it, and its local program. None if it cannot run on such tiles."""
        is_split = bool(option.placement.axes)
        try:
            wanted, function = self._negotiate(option)
            if is_split and wanted.operands != option.operands:
                return None
            return wanted, self._local_program(function, wanted)
        except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
            # Kernels refuse shapes in all these ways. One that refuses its own shapes is at fault.
            if is_split:
                return None
            raise ShardingError(f"{self.name} cannot be traced for a device of the mesh: {error}") from error

    def _negotiate(self, option: Option) -> tuple[Option, Callable[..., PyTree]]:
        """The shardings that the kernel wants when it is offered `option`, and what it runs on their tiles."""
        return option, self._function

    def _local_program(self, function: Callable[..., PyTree], option: Option) -> Region:
        operands = _tile_shapes(self._in_avals, option.operands)
        results = _tile_shapes(self._out_avals, option.results)
        if (function, operands) not in self._regions:
            self._regions[function, operands] = self._trace(function, operands)
        region = self._regions[function, operands]
        if tuple(jax.ShapeDtypeStruct(value.shape, DTYPES[value.dtype]) for value in region.returns) != results:
            types = ", ".join(str(value.type) for value in region.returns)
            raise ShardingError(f"it returns {types}, which its rule does not give. Correct the rule.")
        return region

    def _trace(self, function: Callable[..., PyTree], tiles: Sequence[jax.ShapeDtypeStruct]) -> Region:
        """Under a `shard_map` that splits nothing, so that the function may use collectives."""
        whole = PartitionSpec()
        flat = partial(_call_flat, function=function)
        per_device = jax.shard_map(flat, mesh=self._mesh, in_specs=whole, out_specs=whole, check_vma=False)
        with jax.sharding.use_abstract_mesh(self._mesh):
            lowered = jax.jit(per_device, keep_unused=True).trace(*tiles).lower(lowering_platforms=(self._platform,))
        module = read(lowered.compiler_ir("stablehlo"), Mesh.of(self._mesh), self.name)
        return raise_scans(inline(module.program, per_device=True).body)


class _CustomPartitioningKernel(_Kernel):
    """Its function is the `partition` callback, which says how it wants its operands, and what to run on them."""

    def __init__(
        self, mesh: AbstractMesh, platform: str, ctx: mlir.LoweringRuleContext, params: dict[str, Any]
    ) -> None:
        super().__init__(mesh, platform, ctx, params["partition"], None)
        self.name = "a custom_partitioning function"
        self._static_args = params["static_args"]
        self._in_tree = params["in_tree"]
        self._out_tree = params["out_tree"]

    def _negotiate(self, option: Option) -> tuple[Option, Callable[..., PyTree]]:
        ins = self._in_tree.unflatten(list(map(self._describe, self._in_avals, option.operands)))
        outs = self._out_tree.unflatten(list(map(self._describe, self._out_avals, option.results)))
        _, function, out_shardings, in_shardings = self._function(*self._static_args, self._mesh, ins, outs)
        if isinstance(in_shardings, list | tuple):  # The callback may give either for the other.
            in_shardings = type(ins)(in_shardings)
        wanted = option._replace(
            operands=self._read_shardings(in_shardings, self._in_tree, self._in_avals),
            results=self._read_shardings(out_shardings, self._out_tree, self._out_avals),
        )
        return wanted, lambda *tiles: function(*self._in_tree.unflatten(tiles))

    def _describe(self, aval: ShapedArray, sharding: Sharding) -> jax.ShapeDtypeStruct:
        """What the callback is told of one array. The spec has an entry for every dimension."""
        entries = list(sharding.reduced().to_spec())
        entries += [None] * (aval.ndim - len(entries))
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=NamedSharding(self._mesh, PartitionSpec(*entries)))

    def _read_shardings(self, prefix: PyTree, tree: PyTreeDef, avals: Sequence[ShapedArray]) -> tuple[Sharding, ...]:
        mesh = Mesh.of(self._mesh)
        leaves = jax.tree.leaves(jax.tree.broadcast(prefix, tree.unflatten(avals)))
        shardings = []
        for named, aval in zip(leaves, avals, strict=True):
            # A spec may be longer than its array's rank, as those of cuDNN's attention are.
            spec = PartitionSpec(*named.spec[: aval.ndim])
            shardings.append(Sharding.from_spec(spec, mesh).with_rank(aval.ndim))
        return tuple(shardings)


def _tile_shapes(avals: Sequence[ShapedArray], shardings: Sequence[Sharding]) -> tuple[jax.ShapeDtypeStruct, ...]:
    pairs = zip(avals, shardings, strict=True)
    return tuple(jax.ShapeDtypeStruct(sharding.tile_shape(aval.shape), aval.dtype) for aval, sharding in pairs)
