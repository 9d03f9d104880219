"""Turn a JAX function into a StableHLO module for one device."""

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
from shardwright.jax_runtime.callbacks import Callbacks
from shardwright.jax_runtime.context import tracing_on
from shardwright.jax_runtime.kernels import Kernels
from shardwright.jax_runtime.unreduced import with_partial_values
from shardwright.stablehlo.reader.module import Module, read

# Larger closed-over arrays become arguments, so that they are sharded and stay out of the program's text.
_INLINE_BYTES = 1 << 16
_RETYPED = "shardwright_retyped"  # the name scope of a `reshard` that only satisfies JAX's types
_ON_SHARDINGS = re.compile(r"shard|mesh|replicated|reduced|explicit|\d@[\w(]", re.IGNORECASE)


class Argument(NamedTuple):
    """What a function is traced with. `spec` is part of its type only on explicit axes."""

    shape: jax.ShapeDtypeStruct
    spec: PartitionSpec = PartitionSpec()
    memory: str = DEVICE
    is_ref: bool = False

    def abstract(self, mesh: AbstractMesh) -> Any:
        shape = self.shape
        if mesh.explicit_axes or self.memory != DEVICE:
            spec = self.spec if mesh.explicit_axes else PartitionSpec()
            shape = shape.update(sharding=NamedSharding(mesh, spec, memory_kind=self.memory))
        return jax.ref.AbstractRef(private.aval_of(shape)) if self.is_ref else shape


class Staged(NamedTuple):
    """`function` takes `constants`, then the arguments, and returns a flat list. `results` is a tree of shapes.

    `refs` are the positions of the inputs that stand for refs. After its results, `function` gives their last values.
    """

    function: Callable[..., list[Any]]
    traced: jax.stages.Traced
    constants: list[Any]
    results: Any
    mesh: AbstractMesh
    refs: list[int]

    @property
    def is_typed(self) -> bool:
        """Whether JAX has given each value a sharding as part of its type."""
        return bool(self.mesh.explicit_axes)


def automatic(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))


def stage(function: Callable[..., Any], arguments: Sequence[Argument], mesh: AbstractMesh, typed_first: bool) -> Staged:
    """`function` takes flat arguments. It is traced with `mesh` in context, so that it can name the axes.

    Explicit axes make shardings part of types, and a function for one device need not satisfy their rules. So they can
    also count as automatic. The other way is tried only if JAX itself objects to a sharding.
    """
    if not mesh.explicit_axes:
        return _stage(function, arguments, mesh)
    objections: list[Exception] = []

    def watched(*values: Any) -> Any:
        try:
            return function(*values)
        except Exception as error:
            if _is_objection(error):
                objections.append(error)
            raise

    watched.__name__ = function.__name__
    for attempt, way in enumerate((mesh, automatic(mesh)) if typed_first else (automatic(mesh), mesh)):
        try:
            return _stage(watched, arguments, way)
        except Exception:
            if len(objections) <= attempt:
                raise
    raise objections[0 if typed_first else 1]


def _is_objection(error: Exception) -> bool:
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    by_jax = Path(frame.f_code.co_filename).is_relative_to(Path(jax.__file__).parent)
    return by_jax and bool(_ON_SHARDINGS.search(f"{type(error).__name__} {error}"))


def _stage(function: Callable[..., Any], arguments: Sequence[Argument], mesh: AbstractMesh) -> Staged:
    with tracing_on(mesh):
        traced = jax.jit(function, keep_unused=True).trace(*(argument.abstract(mesh) for argument in arguments))
        closed, results, constants = traced.jaxpr, traced.out_info, private.closed_over_tracers(traced)
        opens = bool(constants) or _are_arguments(closed.consts)
        count = len(closed.consts) if opens else 0
        constants = [*map(snapshot, closed.consts), *constants] if opens else []
        inputs = [*map(_as_argument, constants), *arguments]
        refs = [i for i, argument in enumerate(inputs) if argument.is_ref]
        jaxpr, kept = closed.jaxpr, () if opens else closed.consts
        avals = [variable.aval for variable in jaxpr.constvars[:count] + jaxpr.invars]

        def opened(*values: Any) -> list[Any]:
            given = [jax.new_ref(x) if i in refs else retyped(x, avals[i]) for i, x in enumerate(values)]
            results = jax.core.eval_jaxpr(jaxpr, given[:count] if opens else kept, *given[count:])
            return [*results, *(jax.ref.freeze(given[i]) for i in refs)]

        opened.__name__ = function.__name__
        if opens or refs:
            shapes = [argument._replace(is_ref=False).abstract(mesh) for argument in inputs]
            traced = jax.jit(opened, keep_unused=True).trace(*shapes)
    return Staged(opened, traced, constants, results, mesh, refs)


def _are_arguments(constants: Collection[Any]) -> bool:
    if any(isinstance(constant, jax.Ref) or memory_of(constant) != DEVICE for constant in constants):
        return True
    return sum(getattr(constant, "nbytes", 0) for constant in constants) > _INLINE_BYTES


def _as_argument(constant: Any) -> Argument:
    aval = jax.typeof(constant)
    return Argument(shape_of(constant), aval.sharding.spec, memory_of(constant), isinstance(constant, jax.Ref))


def snapshot(constant: Any) -> Any:
    """A closed-over NumPy array keeps the value that it had when the function was traced."""
    if isinstance(constant, jax.Array | jax.Ref):
        return constant
    return np.array(constant, shape_of(constant).dtype)


def retyped(x: Any, aval: Any) -> Any:
    """`x` with the memory and the sharding that are part of the type `aval`. The sharding is no promise."""
    if jax.typeof(x).memory_space != aval.memory_space:
        x = jax.device_put(x, aval.memory_space)
    if not aval.sharding.mesh.explicit_axes or jax.typeof(x).sharding.spec == aval.sharding.spec:
        return x
    with jax.named_scope(_RETYPED):
        return jax.sharding.reshard(x, aval.sharding)


def lower(
    staged: Staged, mesh: Mesh, platform: str, rules: Sequence[tuple[Any, Any]]
) -> tuple[Module, list[Any], list[Any]]:
    """The module; the constants that it takes ahead of `staged.constants`; and its host callbacks."""
    kernels = Kernels(staged.mesh, platform)
    callbacks = Callbacks(kernels.found)
    with tracing_on(staged.mesh):
        rules = (*kernels.rules, *callbacks.rules, private.transfer_rule(), private.refusal_of_inspection(), *rules)
        lowered = private.lower(staged.traced, platform, rules)
    if private.host_callbacks(lowered):
        raise ShardingError(
            "The function has a kind of host callback that cannot be partitioned, such as buffer_callback or call_tf. "
            "Use jax.pure_callback, io_callback or jax.debug.callback."
        )
    module = read(lowered.compiler_ir("stablehlo"), mesh, staged.function.__name__, kernels.found)
    main, functions = module.functions[module.main], dict(module.functions)
    # Ordered effects bring tokens. We keep callbacks in order ourselves.
    tokens = sum(not arg.type.is_tensor for arg in main.args)
    made = tuple(Op("stablehlo.create_token", (), (arg,)) for arg in main.args[:tokens])
    functions[module.main] = Region(main.args[tokens:], made + main.ops, main.returns[tokens:])
    if staged.is_typed:
        functions = {name: drop_constraints(body, _is_asked_for) for name, body in functions.items()}
        jaxpr = staged.traced.jaxpr
        functions[module.main] = with_partial_values(functions[module.main], jaxpr.in_avals, jaxpr.out_avals, mesh)
    hoisted = list(map(snapshot, private.hoisted_constants(lowered)))
    return module._replace(functions=functions), hoisted, callbacks.found


def _is_asked_for(op: Op) -> bool:
    """Under explicit axes JAX constrains every result. Only what the user asked for is a promise."""
    scope = op.location().scope
    return scope.endswith(("reshard", "sharding_constraint", "device_put")) and _RETYPED not in scope


def shape_of(value: Any) -> jax.ShapeDtypeStruct:
    """Of a ref, that of its contents."""
    aval = value if isinstance(value, jax.ShapeDtypeStruct | jax.core.ShapedArray) else jax.typeof(value)
    dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(aval.shape, dtype, weak_type=aval.weak_type)
