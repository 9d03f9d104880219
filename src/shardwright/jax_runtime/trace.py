"""Turn a JAX function into a StableHLO module for one device, in two steps.

`stage` traces it, and makes a pure function of it: refs and large closed-over arrays become arguments. `lower` has JAX
lower that, and reads the module.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Region
from shardwright.core.ir.program import DEVICE, drop_constraints
from shardwright.core.sharding import Mesh
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import memory_of
from shardwright.jax_runtime.callbacks import Callback, CallbackLowering
from shardwright.jax_runtime.context import tracing_on
from shardwright.jax_runtime.cudnn import cudnn_rules
from shardwright.jax_runtime.kernels import KernelLowering
from shardwright.jax_runtime.registered import PyTree
from shardwright.jax_runtime.unreduced import with_partial_values
from shardwright.stablehlo.reader.module import Module, read

# Larger closed-over arrays become arguments, so that they are sharded and stay out of the program's text.
_MAX_INLINE_BYTES = 1 << 16
_RETYPED = "shardwright_retyped"  # the name scope of a `reshard` that only satisfies JAX's types
_ABOUT_SHARDINGS = re.compile(r"shard|mesh|replicated|reduced|explicit|\d@[\w(]", re.IGNORECASE)


class Argument(NamedTuple):
    """What a function is traced with. `spec` is part of its type only on explicit axes."""

    shape: jax.ShapeDtypeStruct
    spec: PartitionSpec = PartitionSpec()
    memory: str = DEVICE
    is_ref: bool = False

    def abstract(self, mesh: AbstractMesh) -> object:
        """What `jax.jit(...).trace` takes for it."""
        shape = self.shape
        if mesh.explicit_axes or self.memory != DEVICE:
            spec = self.spec if mesh.explicit_axes else PartitionSpec()
            shape = shape.update(sharding=NamedSharding(mesh, spec, memory_kind=self.memory))
        return jax.ref.AbstractRef(private.aval_of(shape)) if self.is_ref else shape


class Staged(NamedTuple):
    """A traced function. Its inputs are `constants`, and then its own arguments."""

    function: Callable[..., list[Any]]  # from the inputs to a flat list: the results, then the last value of each ref
    traced: jax.stages.Traced  # of `function`
    constants: list[Any]  # closed-over arrays, tracers and refs
    results: PyTree  # of shapes
    mesh: AbstractMesh  # with the types of axes under which tracing succeeded
    refs: list[int]  # the positions of the inputs that stand for refs

    @property
    def is_typed(self) -> bool:
        """Whether JAX has given each value a sharding as part of its type."""
        return bool(self.mesh.explicit_axes)


class LoweredFunction(NamedTuple):
    module: Module
    hoisted: list[Any]  # the constants that it takes ahead of those of its `Staged`
    callbacks: list[Callback]


def with_auto_axes(mesh: AbstractMesh) -> AbstractMesh:
    """The mesh with every axis automatic."""
    return mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))


def shape_of(value: object) -> jax.ShapeDtypeStruct:
    """The shape and the element type that JAX gives a value. Of a ref, those of its contents."""
    aval = value if isinstance(value, jax.ShapeDtypeStruct | jax.core.ShapedArray) else jax.typeof(value)
    dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(aval.shape, dtype, weak_type=aval.weak_type)


def retype(x: Any, aval: Any) -> Any:
    """`x` with the memory and the sharding that are part of the type `aval`. The sharding is no promise."""
    if jax.typeof(x).memory_space != aval.memory_space:
        x = jax.device_put(x, aval.memory_space)
    if not aval.sharding.mesh.explicit_axes or jax.typeof(x).sharding.spec == aval.sharding.spec:
        return x
    with jax.named_scope(_RETYPED):
        return jax.sharding.reshard(x, aval.sharding)


def stage(
    function: Callable[..., PyTree], arguments: Sequence[Argument], mesh: AbstractMesh, typed_first: bool
) -> Staged:
    """`function` takes flat arguments. It is traced with `mesh` in context, so that it can name the axes.

    Explicit axes make shardings part of types, and a function for one device need not satisfy their rules. So they can
    also count as automatic, and `typed_first` says which way comes first. The other is tried only if JAX itself objects
    to a sharding. If it objects to both, the user sees its objection to the mesh as it was given.
    """
    if not mesh.explicit_axes:
        return _stage_on(mesh, function, arguments)
    objections: list[Exception] = []

    def watched(*values: object) -> PyTree:
        # Further out, JAX has taken its own frames off the traceback.
        try:
            return function(*values)
        except Exception as error:
            if _is_sharding_objection(error):
                objections.append(error)
            raise

    watched.__name__ = function.__name__
    attempts = [mesh, with_auto_axes(mesh)] if typed_first else [with_auto_axes(mesh), mesh]
    for attempt in attempts:
        earlier = len(objections)
        try:
            return _stage_on(attempt, watched, arguments)
        except Exception:
            if len(objections) == earlier:
                raise
    raise objections[attempts.index(mesh)]


def _is_sharding_objection(error: Exception) -> bool:
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    is_from_jax = Path(frame.f_code.co_filename).is_relative_to(Path(jax.__file__).parent)
    return is_from_jax and bool(_ABOUT_SHARDINGS.search(f"{type(error).__name__} {error}"))


def _stage_on(mesh: AbstractMesh, function: Callable[..., PyTree], arguments: Sequence[Argument]) -> Staged:
    with tracing_on(mesh):
        traced = _trace(function, arguments, mesh)
        results = traced.out_info
        tracers = private.closed_over_tracers(traced)
        constants = []
        if tracers or _must_be_arguments(traced.jaxpr.consts):
            constants = [*map(_snapshot, traced.jaxpr.consts), *tracers]
        inputs = [*map(_to_argument, constants), *arguments]
        refs = [i for i, argument in enumerate(inputs) if argument.is_ref]
        pure = _to_pure_function(traced.jaxpr, refs, takes_consts=bool(constants))
        pure.__name__ = function.__name__
        if constants or refs:
            traced = _trace(pure, [argument._replace(is_ref=False) for argument in inputs], mesh)
    return Staged(pure, traced, constants, results, mesh, refs)


def _trace(function: Callable[..., PyTree], arguments: Sequence[Argument], mesh: AbstractMesh) -> jax.stages.Traced:
    return jax.jit(function, keep_unused=True).trace(*(argument.abstract(mesh) for argument in arguments))


def _to_pure_function(closed: Any, refs: Sequence[int], takes_consts: bool) -> Callable[..., list[Any]]:
    """A closed jaxpr as a function that takes the first value of each ref, and gives its last after the results."""
    jaxpr = closed.jaxpr
    kept = () if takes_consts else closed.consts
    count = len(closed.consts) if takes_consts else 0
    avals = [variable.aval for variable in jaxpr.constvars[:count] + jaxpr.invars]

    def pure(*values: Any) -> list[Any]:
        inputs = [jax.new_ref(x) if i in refs else retype(x, avals[i]) for i, x in enumerate(values)]
        results = jax.core.eval_jaxpr(jaxpr, inputs[:count] if takes_consts else kept, *inputs[count:])
        return [*results, *(jax.ref.freeze(inputs[i]) for i in refs)]

    return pure


def _must_be_arguments(constants: Collection[object]) -> bool:
    if any(isinstance(constant, jax.Ref) or memory_of(constant) != DEVICE for constant in constants):
        return True
    return sum(getattr(constant, "nbytes", 0) for constant in constants) > _MAX_INLINE_BYTES


def _to_argument(constant: object) -> Argument:
    spec = jax.typeof(constant).sharding.spec
    return Argument(shape_of(constant), spec, memory_of(constant), isinstance(constant, jax.Ref))


def _snapshot(constant: object) -> object:
    """A closed-over NumPy array keeps the value that it had when the function was traced."""
    if isinstance(constant, jax.Array | jax.Ref):
        return constant
    return np.array(constant, shape_of(constant).dtype)


def lower(staged: Staged, mesh: Mesh, platform: str, rules: Sequence[private.LoweringOverride]) -> LoweredFunction:
    """Lower for `platform`, with the caller's `rules` beside our own, and read the module."""
    hosted: list[object] = []
    kernels = KernelLowering(staged.mesh, platform, hosted)
    callbacks = CallbackLowering(hosted)
    own: list[private.LoweringOverride] = [*kernels.rules, *cudnn_rules(), *callbacks.rules]
    own += [private.transfer_rule(), private.inspection_rule()]
    with tracing_on(staged.mesh):
        lowered = private.lower(staged.traced, platform, [*own, *rules])
    if private.host_callbacks(lowered):
        raise ShardingError(
            "The function has a kind of host callback that cannot be partitioned, such as buffer_callback or call_tf. "
            "Use jax.pure_callback, io_callback or jax.debug.callback."
        )
    module = read(lowered.compiler_ir("stablehlo"), mesh, staged.function.__name__, hosted)
    functions = dict(module.functions)
    functions[module.main] = _without_tokens(functions[module.main])
    if staged.is_typed:
        functions = {name: drop_constraints(body, _is_asked_for) for name, body in functions.items()}
        jaxpr = staged.traced.jaxpr
        functions[module.main] = with_partial_values(functions[module.main], jaxpr.in_avals, jaxpr.out_avals, mesh)
    hoisted = list(map(_snapshot, private.hoisted_constants(lowered)))
    return LoweredFunction(module._replace(functions=functions), hoisted, callbacks.callbacks)


def _without_tokens(main: Region) -> Region:
    """Ordered effects put tokens ahead of the arguments and the results. We keep callbacks in order ourselves."""
    count = sum(not arg.type.is_tensor for arg in main.args)
    creations = tuple(Op("stablehlo.create_token", (), (token,)) for token in main.args[:count])
    return Region(main.args[count:], creations + main.ops, main.returns[count:])


def _is_asked_for(constraint: Op) -> bool:
    """Under explicit axes JAX constrains every result. Only what the user asked for is a promise."""
    scope = constraint.location().scope
    return scope.endswith(("reshard", "sharding_constraint", "device_put")) and _RETYPED not in scope
