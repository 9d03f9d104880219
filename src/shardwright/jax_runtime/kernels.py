"""Functions that bring their own sharding rule: those of `register_rule`, and of JAX's `custom_partitioning`.

A kernel is compiled for the shapes that it was traced with. So it enters the module as a custom call that refers back
to the Python function, and that is traced again. Options are many, so a trace serves all whose tiles have one shape.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Region
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.ir.types import DTYPES
from shardwright.core.rules import Option
from shardwright.core.sharding import Mesh, Sharding
from shardwright.core.sharding.sharding import without_axes
from shardwright.jax_runtime import private
from shardwright.jax_runtime.registered import PyTree, call_flat, kernel_p, name_of
from shardwright.stablehlo.lowering.hoist_callees import with_callees
from shardwright.stablehlo.reader.functions import attach_hosted
from shardwright.stablehlo.reader.module import read
from shardwright.stablehlo.rewrites.inline import inline
from shardwright.stablehlo.rewrites.scans import raise_scans
from shardwright.stablehlo.rules.kernel import Kernel, Refusal
from shardwright.stablehlo.rules.notation import Factors

Tiles = tuple[jax.ShapeDtypeStruct, ...]

_REFUSAL_LENGTH = 300  # characters of a kernel's own message


class KernelLowering:
    """Lowering `rules` that put a custom call in the place of each kernel, unless no axis is left to split it.

    The kernels are added to `hosted`: the Python objects that the module's custom calls refer to.
    """

    def __init__(self, mesh: AbstractMesh, platform: str, hosted: list[object]) -> None:
        self._mesh = mesh
        self._platform = platform
        self._hosted = hosted
        self._kernels: dict[object, Kernel] = {}  # Equal calls share one, or each layer would be traced anew.
        self.rules: list[private.LoweringOverride] = [
            (kernel_p, self._lower_registered),
            (private.custom_partitioning_p(), self._lower_custom),
        ]

    def _lower_registered(
        self, ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any
    ) -> Sequence[ir.Value]:
        if private.is_per_device(ctx):
            return mlir.lower_fun(call_flat)(ctx, *operands, **params)
        kernel = _Registered(self._tracer(ctx), params["function"], params["factors"], params["flops"])
        key = params["function"], repr(params["factors"]), tuple(operand.type for operand in operands)
        return self._emit_custom_call(ctx, operands, kernel, key).results

    def _lower_custom(self, ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
        if params["sharding_rule"] is None or private.is_per_device(ctx):
            return _lower_unsplit(ctx, *operands, **params)
        kernel = _CustomPartitioning(self._tracer(ctx), params)
        op = self._emit_custom_call(ctx, operands, kernel, _identity(params))
        op.attributes["sdy.sharding_rule"] = private.sharding_rule(params, self._mesh, op)
        return op.results

    def _tracer(self, ctx: mlir.LoweringRuleContext) -> _TileTracer:
        ins, outs = cast(tuple[Sequence[ShapedArray], ...], (ctx.avals_in, ctx.avals_out))
        return _TileTracer(self._mesh, private.manual_axes(ctx), self._platform, list(ins), list(outs))

    def _emit_custom_call(
        self, ctx: mlir.LoweringRuleContext, operands: Sequence[ir.Value], kernel: Kernel, key: object
    ) -> ir.Operation:
        """An earlier kernel with the same `key` is used instead."""
        kernel = self._kernels.setdefault((key, kernel.mesh), kernel)
        types = [private.ir_type(ctx, aval) for aval in ctx.avals_out]
        op = stablehlo.CustomCallOp(types, list(operands), call_target_name=ir.StringAttr.get(kernel.name))
        attach_hosted(op, kernel, self._hosted)
        return op


def _lower_unsplit(ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    """A `custom_partitioning` function as it runs on one device."""
    return mlir.lower_fun(jaxpr_as_fun(params["call"]))(ctx, *operands)


def _identity(params: dict[str, Any]) -> object:
    """Equal for two calls of a `custom_partitioning` function that do the same."""
    static = tuple((type(arg), arg) for arg in params["static_args"])
    callbacks = params["partition"], id(params["sharding_rule"])
    key = callbacks, static, params["in_tree"], params["out_tree"], str(params["call"])
    try:
        hash(key)
    except TypeError:
        return object()
    return key


@dataclass(frozen=True)
class _TileTracer:
    """Traces functions for the tiles of one call's operands. `manual` are the axes of the `shard_map`s around it."""

    mesh: AbstractMesh
    manual: frozenset[str]
    platform: str
    ins: list[ShapedArray]
    outs: list[ShapedArray]

    @property
    def free_mesh(self) -> Mesh:
        return Mesh.of(self.mesh).with_manual(self.manual)

    def on(self, mesh: Mesh) -> _TileTracer:
        return replace(self, mesh=AbstractMesh(mesh.sizes, mesh.names, (AxisType.Auto,) * len(mesh.names)))

    def tiles(self, option: Option) -> Tiles:
        """Those of the operands, and then of the results."""
        pairs = zip(self.ins + self.outs, option.shardings, strict=True)
        return tuple(jax.ShapeDtypeStruct(sharding.tile_shape(aval.shape), aval.dtype) for aval, sharding in pairs)

    def trace(self, function: Callable[..., PyTree], option: Option) -> Region:
        """Under a `shard_map` that splits nothing, so that the function may use collectives."""
        tiles = self.tiles(option)
        whole = PartitionSpec()
        flat = partial(call_flat, function=function)
        per_device = jax.shard_map(flat, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False)
        region = self._read(per_device, tiles[: len(self.ins)])
        returned = tuple(jax.ShapeDtypeStruct(value.shape, DTYPES[value.dtype]) for value in region.returns)
        if returned != tiles[len(self.ins) :]:
            types = ", ".join(str(value.type) for value in region.returns)
            raise Refusal(f"it returns {types}, which its rule does not give")
        return region

    def trace_whole(self, jaxpr: Any) -> Region:
        """A closed jaxpr, on whole operands and with the mesh that it was traced with."""
        function = jaxpr_as_fun(jaxpr)
        if self.manual:
            whole = PartitionSpec()
            function = jax.shard_map(function, in_specs=whole, out_specs=whole, axis_names=self.manual, check_vma=False)
        return self._read(function, list(map(_typed_shape, jaxpr.in_avals)))

    def _read(self, function: Callable[..., PyTree], shapes: Sequence[jax.ShapeDtypeStruct]) -> Region:
        rules: list[private.LoweringOverride] = [(private.custom_partitioning_p(), _lower_unsplit)]
        try:
            with jax.sharding.use_abstract_mesh(self.mesh):
                lowered = private.lower(jax.jit(function, keep_unused=True).trace(*shapes), self.platform, rules)
        except Exception as error:  # Kernels refuse shapes with exceptions of every kind.
            raise _refusal(error) from error
        module = read(lowered.compiler_ir("stablehlo"), Mesh.of(self.mesh), name_of(function))
        program = inline(module.program, per_device=True)
        return with_callees(raise_scans(program.body), dict(program.functions))


def _typed_shape(aval: ShapedArray) -> jax.ShapeDtypeStruct:
    """On explicit axes, the sharding is part of the type."""
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _refusal(error: Exception) -> Refusal:
    message = " ".join(str(error).split())[:_REFUSAL_LENGTH]
    return Refusal(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def _untraceable(name: str, refusal: Refusal) -> ShardingError:
    return ShardingError(f"{name} cannot be traced for a device of the mesh: {refusal}. Correct it, or its rule.")


class _Registered(Kernel):
    """It runs one function on all tiles, so only their shapes matter."""

    def __init__(
        self, tracer: _TileTracer, function: Callable[..., PyTree], factors: Factors, flops: float | None
    ) -> None:
        super().__init__(name_of(function), tracer.free_mesh, factors, flops)
        self._tracer = tracer
        self._function = function
        self._programs: dict[Tiles, Region] = {}
        self._refusals: dict[Tiles, str] = {}

    def on(self, mesh: Mesh) -> Kernel:
        assert self.factors
        return _Registered(self._tracer.on(mesh), self._function, self.factors, self.flops)

    def review(self, option: Option) -> Option:
        tiles = self._tracer.tiles(option)
        if tiles not in self._programs and tiles not in self._refusals:
            try:
                self._programs[tiles] = self._tracer.trace(self._function, option)
            except Refusal as refusal:
                if not option.placement.axes:
                    raise _untraceable(self.name, refusal) from refusal.__cause__
                self._refusals[tiles] = str(refusal)
        if tiles in self._refusals:
            raise Refusal(self._refusals[tiles])
        return option

    def local_program(self, option: Option) -> Region:
        return self._programs[self._tracer.tiles(option)]


class _CustomPartitioning(Kernel):
    """Its `partition` callback says how it wants its operands, and what to run on them.

    That may name axes. So a trace for like tiles only tells whether an option can run, and its program is traced when
    it is first needed.
    """

    negotiates = True

    def __init__(self, tracer: _TileTracer, params: dict[str, Any], home: _TileTracer | None = None) -> None:
        """`home` is for the mesh on which the function was first traced, if that is another."""
        name = params["call"].jaxpr.debug_info.func_name
        super().__init__(name, tracer.free_mesh, None, None)
        self._tracer = tracer
        self._home = home or tracer
        self._params = params
        self._partition = partial(params["partition"], *params["static_args"], tracer.mesh)
        self._in_tree: PyTreeDef = params["in_tree"]
        self._out_tree: PyTreeDef = params["out_tree"]
        self._functions: dict[tuple[Sharding, ...], Callable[..., PyTree]] = {}
        self._programs: dict[tuple[Sharding, ...], Region] = {}
        self._verdicts: dict[Hashable, str | None] = {}  # why tiles were refused, by their shapes and crossed axes

    def on(self, mesh: Mesh) -> Kernel:
        return _CustomPartitioning(self._tracer.on(mesh), self._params, self._home)

    def review(self, option: Option) -> Option:
        try:
            wanted, function = self._negotiate(option)
            self._check_can_run(wanted, function)
        except Refusal:
            if option.placement.axes:
                raise
            return option
        self._functions.setdefault(wanted.shardings, function)
        return wanted

    def local_program(self, option: Option) -> Region:
        """If the callback refuses even whole operands, they go to the function itself."""
        shardings = option.shardings
        try:
            if shardings not in self._functions:
                return self._home.trace_whole(self._params["call"])
            return self._programs.get(shardings) or self._tracer.trace(self._functions[shardings], option)
        except Refusal as refusal:
            raise _untraceable(self.name, refusal) from refusal.__cause__

    def _negotiate(self, option: Option) -> tuple[Option, Callable[..., PyTree]]:
        """The shardings that the callback wants when it is offered `option`, and what it runs on their tiles."""
        tracer = self._tracer
        try:
            ins = self._in_tree.unflatten(list(map(self._describe, tracer.ins, option.operands)))
            outs = self._out_tree.unflatten(list(map(self._describe, tracer.outs, option.results)))
            _, function, out_shardings, in_shardings = self._partition(ins, outs)
            mesh = option.shardings[0].mesh
            wanted = option._replace(
                operands=_read_shardings(in_shardings, self._in_tree, tracer.ins, mesh),
                results=_read_shardings(out_shardings, self._out_tree, tracer.outs, mesh),
            )
        except Exception as error:
            raise _refusal(error) from error
        if not _axis_names(wanted.shardings) >= {axis.name for axis in option.placement.axes}:
            raise Refusal("its partition callback asks for whole operands")
        for aval, sharding in zip(tracer.ins + tracer.outs, wanted.shardings, strict=True):
            if not sharding.is_even(aval.shape):
                raise Refusal(f'its partition callback asks for "{sharding}", which does not divide {aval.shape}')
        return wanted, lambda *tiles: function(*self._in_tree.unflatten(tiles))

    def _check_can_run(self, wanted: Option, function: Callable[..., PyTree]) -> None:
        crossed = _crossed_axes(wanted)
        key = self._tracer.tiles(wanted), crossed
        if key not in self._verdicts:
            try:
                program = self._tracer.trace(function, wanted)
                _check_communicates(program, crossed)
            except Refusal as refusal:
                self._verdicts[key] = str(refusal)
            else:
                self._verdicts[key] = None
                self._functions[wanted.shardings] = function
                self._programs[wanted.shardings] = program
        if verdict := self._verdicts[key]:
            raise Refusal(verdict)

    def _describe(self, aval: ShapedArray, sharding: Sharding) -> jax.ShapeDtypeStruct:
        """What the callback is told of one array. The spec has an entry for every dimension."""
        entries = list(sharding.reduced().to_spec())
        entries += [None] * (aval.ndim - len(entries))
        named = NamedSharding(self._tracer.mesh, PartitionSpec(*entries))
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=named)


def _read_shardings(prefix: PyTree, tree: PyTreeDef, avals: Sequence[ShapedArray], mesh: Mesh) -> tuple[Sharding, ...]:
    full = tree.unflatten(avals)
    if type(prefix) in (list, tuple) and type(full) in (list, tuple):  # The callback may give either for the other.
        prefix = type(full)(prefix)
    shardings = []
    for named, aval in zip(jax.tree.leaves(jax.tree.broadcast(prefix, full)), avals, strict=True):
        spec = PartitionSpec(*named.spec[: aval.ndim])  # JAX lets a spec be longer than its array's rank.
        shardings.append(without_axes(Sharding.from_spec(spec, mesh), mesh.manual).with_rank(aval.ndim))
    return tuple(shardings)


def _axis_names(shardings: Sequence[Sharding]) -> set[str]:
    return {axis.name for sharding in shardings for axis in sharding.axes}


def _crossed_axes(option: Option) -> frozenset[str]:
    """Those that split an operand, but not every result. A reduction that the rule declares is taken on trust."""
    reduced = {axis.name for loop, axes in option.axes.items() if loop.reduction for axis in axes}
    split = _axis_names(option.operands) - reduced
    return frozenset(name for sharding in option.results for name in split - _axis_names([sharding]))


def _check_communicates(program: Region, crossed: frozenset[str]) -> None:
    """Many callbacks agree to whatever they are offered, and rely on never being offered what needs a collective."""
    spanned = {axis.name for op in program.walk() for transfer in transfers_of(op) for axis in transfer.axes}
    if lacking := crossed - spanned:
        raise Refusal(f"it would split an operand over {min(lacking)} but not a result, without any collective")
