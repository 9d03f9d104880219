"""Functions that bring their own sharding rule: those of `register_rule`, and of JAX's `custom_partitioning`.

A kernel is compiled for the shapes that it was traced with. So it enters the module as a custom call that refers back
to the Python function, and that is traced again for the tiles of each option.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Region
from shardwright.core.ir.types import DTYPES
from shardwright.core.rules import Option
from shardwright.core.sharding import Mesh, Sharding
from shardwright.jax_runtime import private
from shardwright.stablehlo.reader.module import HOSTED, read
from shardwright.stablehlo.rewrites.inline import inline
from shardwright.stablehlo.rewrites.scans import raise_scans
from shardwright.stablehlo.rules.notation import Factors

# Anywhere but in our own lowering, and under `grad` and `vmap`, the primitive is only a call of its function.
_ruled = Primitive("shardwright_kernel")
_ruled.multiple_results = True


def _call(*arrays: Any, function: Callable[..., Any], **_: Any) -> list[Any]:
    return jax.tree.leaves(function(*arrays))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return jax.jvp(partial(_call, **params), tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batched(arrays: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[list[Any], list[int]]:
    results = jax.vmap(partial(_call, **params), tuple(dims))(*arrays)
    return results, [0] * len(results)


_ruled.def_impl(_call)
_ruled.def_abstract_eval(lambda *_, results, **params: results)
mlir.register_lowering(_ruled, mlir.lower_fun(_call))
ad.primitive_jvps[_ruled] = _jvp
batching.primitive_batchers[_ruled] = _batched


def with_rule(function: Callable[..., Any], factors: Factors) -> Callable[..., Any]:
    @wraps(function)
    def call(*arrays: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
        if len(jaxpr.in_avals) != len(arrays) or any(isinstance(c, jax.core.Tracer) for c in jaxpr.consts):
            raise ShardingError(
                f"{_name(function)} has a rule, so pass it each traced array as an argument of its own."
            )
        results = _ruled.bind(*arrays, function=function, factors=factors, results=tuple(jaxpr.out_avals))
        return jax.tree.structure(shapes).unflatten(results)

    return call


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "the function")


class Kernels:
    """The lowering rules for one module, and the kernels that they met."""

    def __init__(self, mesh: jax.sharding.AbstractMesh, platform: str) -> None:
        self.mesh, self.platform = mesh, platform
        self.found: list[Any] = []
        self.rules = ((_ruled, self._registered), (private.custom_partitioning_p(), self._custom))

    def _stand_in(self, ctx: mlir.LoweringRuleContext, operands: Sequence[ir.Value], kernel: _Kernel) -> ir.Operation:
        types = [private.ir_type(ctx, aval) for aval in ctx.avals_out]
        op = stablehlo.CustomCallOp(types, list(operands), call_target_name=ir.StringAttr.get(kernel.name))
        op.attributes[HOSTED] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(self.found))
        self.found.append(kernel)
        return op

    def _registered(self, ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any) -> Any:
        if private.is_per_device(ctx):
            return mlir.lower_fun(_call)(ctx, *operands, **params)
        return self._stand_in(ctx, operands, _Kernel(self, ctx, params["function"], params["factors"])).results

    def _custom(self, ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any) -> Any:
        if params["sharding_rule"] is None or private.is_per_device(ctx):
            return mlir.lower_fun(jaxpr_as_fun(params["call"]))(ctx, *operands)
        op = self._stand_in(ctx, operands, _Partitioned(self, ctx, params))
        op.attributes["sdy.sharding_rule"] = private.sharding_rule(params, self.mesh, op)
        return op.results


class _Kernel:
    def __init__(
        self, owner: Kernels, ctx: mlir.LoweringRuleContext, function: Callable[..., Any], factors: Factors | None
    ) -> None:
        self.mesh, self.platform, self.function, self.factors = owner.mesh, owner.platform, function, factors
        self.name, self.ins, self.outs = _name(function), list[Any](ctx.avals_in), list[Any](ctx.avals_out)
        self._regions: dict[tuple[Any, ...], Region] = {}

    def on_tiles(self, option: Option) -> tuple[Option, Region] | None:
        try:
            wanted, function = self.wants(option)
            if option.placement.axes and wanted.operands != option.operands:
                return None
            return wanted, self._region(function, wanted)
        except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
            # Kernels refuse shapes in all these ways. One that refuses its own shapes is at fault.
            if option.placement.axes:
                return None
            raise ShardingError(f"{self.name} cannot be traced for a device of the mesh: {error}") from error

    def wants(self, option: Option) -> tuple[Option, Callable[..., Any]]:
        return option, self.function

    def _region(self, function: Callable[..., Any], option: Option) -> Region:
        shapes, results = (
            tuple((s.tile_shape(a.shape), a.dtype) for s, a in zip(shardings, avals, strict=True))
            for shardings, avals in ((option.operands, self.ins), (option.results, self.outs))
        )
        if (function, shapes) not in self._regions:
            whole, flat = PartitionSpec(), partial(_call, function=function)
            mapped = jax.shard_map(flat, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False)
            with jax.sharding.use_abstract_mesh(self.mesh):
                traced = jax.jit(mapped, keep_unused=True).trace(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
                lowered = traced.lower(lowering_platforms=(self.platform,))
            module = read(lowered.compiler_ir("stablehlo"), Mesh.of(self.mesh), self.name)
            self._regions[function, shapes] = raise_scans(inline(module.program, per_device=True).body)
        region = self._regions[function, shapes]
        if [(v.shape, DTYPES[v.dtype]) for v in region.returns] != list(results):
            shown = ", ".join(str(v.type) for v in region.returns)
            raise ShardingError(f"it returns {shown}, which its rule does not give. Correct the rule.")
        return region


class _Partitioned(_Kernel):
    """Its `partition` callback says how it wants its operands, and what to run on them."""

    def __init__(self, owner: Kernels, ctx: mlir.LoweringRuleContext, params: dict[str, Any]) -> None:
        super().__init__(owner, ctx, params["partition"], None)
        self.params, self.name = params, "a custom_partitioning function"

    def wants(self, option: Option) -> tuple[Option, Callable[..., Any]]:
        trees, mesh = (self.params["in_tree"], self.params["out_tree"]), Mesh.of(self.mesh)

        def described(aval: Any, sharding: Sharding) -> jax.ShapeDtypeStruct:
            spec = tuple(sharding.reduced().to_spec())
            named = NamedSharding(self.mesh, PartitionSpec(*spec, *[None] * (aval.ndim - len(spec))))
            return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=named)

        def ours(tree: Any, prefix: Any, avals: Sequence[Any]) -> tuple[Sharding, ...]:
            whole = jax.tree.broadcast(prefix, tree.unflatten(avals))
            # A spec may be longer than its array's rank, as those of cuDNN's attention are.
            pairs = zip(jax.tree.leaves(whole), avals, strict=True)
            return tuple(
                Sharding.from_spec(PartitionSpec(*named.spec[: aval.ndim]), mesh).with_rank(aval.ndim)
                for named, aval in pairs
            )

        ins = trees[0].unflatten(list(map(described, self.ins, option.operands)))
        outs = trees[1].unflatten(list(map(described, self.outs, option.results)))
        _, function, results, operands = self.function(*self.params["static_args"], self.mesh, ins, outs)
        operands = type(ins)(operands) if isinstance(operands, list | tuple) else operands
        wanted = option._replace(
            operands=ours(trees[0], operands, self.ins), results=ours(trees[1], results, self.outs)
        )
        return wanted, lambda *tiles: function(*trees[0].unflatten(tiles))
