"""`sw.jit`: trace a function, plan it, and run the plan."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict, Unpack, overload

import jax

from shardwright.api import ahead, arguments
from shardwright.api.boundary import Entry, MeshLike, PyTree, PyTreeDef, broadcast_prefix
from shardwright.api.call import Call
from shardwright.api.caller import Caller
from shardwright.api.nested import with_boundary_constraints
from shardwright.api.parameters import Dynamic, Parameters, Selection, Static
from shardwright.api.plan import Plan
from shardwright.api.planning import Request
from shardwright.api.settings import Settings
from shardwright.api.signature import Leaf, is_on
from shardwright.api.transforms import bind
from shardwright.core.errors import ShardingError
from shardwright.core.system.collector import with_rare_collection
from shardwright.core.target.hardware import Hardware
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import is_ordinary
from shardwright.jax_runtime.context import inside_jit
from shardwright.jax_runtime.uneven import flatten_without_values, is_uneven, value_of

# From the leaves of the arguments to the result, for a call that has been made before.
_Shortcut = Callable[[Sequence[jax.Array]], PyTree]


class _JitOptions(TypedDict, total=False):
    """The keyword arguments that `jit` accepts, for its overloads."""

    mesh: MeshLike | None
    in_shardings: PyTree
    out_shardings: PyTree
    static_argnums: int | Iterable[int]
    static_argnames: str | Iterable[str]
    donate_argnums: int | Iterable[int]
    donate_argnames: str | Iterable[str]
    hardware: Hardware | str | None
    platform: str | None
    memory_limit: float | str | None
    recompute: bool
    blocks: bool
    stages: bool
    method: str
    strict: bool
    keep_constraints: bool
    cache: str | os.PathLike[str] | None
    dump_to: str | os.PathLike[str] | None
    keep_unused: bool
    inline: object
    compiler_options: Mapping[str, object] | None


@overload
def jit(fun: Callable[..., PyTree], **options: Unpack[_JitOptions]) -> Jitted: ...


@overload
def jit(fun: None = None, **options: Unpack[_JitOptions]) -> Callable[[Callable[..., PyTree]], Jitted]: ...


def jit(
    fun: Callable[..., PyTree] | None = None,
    *,
    mesh: MeshLike | None = None,
    in_shardings: PyTree = None,
    out_shardings: PyTree = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
    hardware: Hardware | str | None = None,
    platform: str | None = None,
    memory_limit: float | str | None = None,
    recompute: bool = True,
    blocks: bool = True,
    stages: bool = True,
    method: str = "search",
    strict: bool = False,
    keep_constraints: bool = True,
    cache: str | os.PathLike[str] | None = None,
    dump_to: str | os.PathLike[str] | None = None,
    keep_unused: bool = False,
    inline: object = False,
    compiler_options: Mapping[str, object] | None = None,
    device: object = None,
    backend: str | None = None,
) -> Jitted | Callable[[Callable[..., PyTree]], Jitted]:
    """As `jax.jit`, but Shardwright partitions the function, and XLA only compiles what each device runs.

    Write `fun` for one device. The `Jitted` that comes back is called in the same way, and runs on all devices of the
    mesh. Without `fun`, the result is a decorator.

    Args:
        mesh: a `jax.sharding.Mesh`, or a dict of axis sizes, which runs on the first of `jax.devices()`. By
            default that of a `NamedSharding` among the shardings, of `jax.set_mesh`, or of an argument.
        in_shardings: a pytree prefix of the positional arguments that are not static. Its leaves are `PartitionSpec`,
            `NamedSharding`, `sw.Sharding` (or its text) or `sw.AUTO`. Where it is None, and for keyword arguments, an
            array that lies on the mesh keeps its sharding, and the planner chooses the rest.
        out_shardings: the same for the result. None leaves it to the planner, or on explicit axes to the result's type.
        static_argnums, static_argnames, donate_argnums, donate_argnames: as in `jax.jit`.
        hardware: a `Hardware` or a preset's name. By default, the preset for the mesh's devices.
        platform: what to lower for. By default that of the mesh's devices, or else of the preset.
        memory_limit: the bytes that a device may hold, or text such as "70GiB". By default the hardware's memory;
            `math.inf` lifts it.
        recompute: whether values may be computed again instead of kept, if the function does not fit as it is written.
        blocks: whether parts of it may run in blocks: as microbatches, to fit, or as two halves that hide transfers.
        stages: whether a loop over layers may run as a pipeline along an axis of the mesh, where that is quicker.
        method: "search", or "propagate", which may name its order of sweeps, as in "propagate:backward-forward".
        strict: whether an op without a rule is an error, and not only a warning.
        keep_constraints: whether the sharding constraints inside `fun` hold. If not, they may name the axes of any
            mesh, and the plan is an `UnconstrainedPlan`, which says what they would cost.
        cache: a folder that keeps plans for later processes. By default $SHARDWRIGHT_CACHE, if that is set.
        dump_to: a folder that gets the program after each pass. By default $SHARDWRIGHT_DUMP_TO, if that is set.
        keep_unused, compiler_options: as in `jax.jit`.
        inline: taken, and without effect: an outer `sw.jit` always sees through the call, and a `jax.jit` never does.
        device, backend: refused. The mesh says where the function runs.
    """
    if device is not None or backend is not None:
        name = "backend" if device is None else "device"
        raise ShardingError(f"sw.jit takes no {name}. Give a mesh of the devices to run on.")
    settings = Settings(
        mesh,
        hardware,
        platform,
        memory_limit,
        method,
        strict,
        cache,
        dump_to,
        keep_unused=keep_unused,
        compiler_options=compiler_options,
        keep_constraints=keep_constraints,
        recompute=recompute,
        blocks=blocks,
        stages=stages,
    )

    def wrap(fun: Callable[..., PyTree]) -> Jitted:
        if not callable(fun):
            raise ShardingError(f"jit takes a function, not a {type(fun).__name__}. For StableHLO, use sw.partition.")
        static = Selection.of(fun, "static", static_argnums, static_argnames)
        donate = Selection.of(fun, "donate", donate_argnums, donate_argnames)
        return Jitted(Parameters(fun, static, donate), settings, in_shardings, out_shardings)

    return wrap if fun is None else wrap(fun)


class Jitted:
    """What `sw.jit` returns. Call it as you would call the function.

    The first call with arguments of new shapes, types or shardings traces, plans and compiles. Later ones only run.
    `jax.grad`, `jax.vmap` and `checkify` can be applied to it, and it can be called inside `jax.jit` or `sw.jit`.
    """

    def __init__(self, parameters: Parameters, settings: Settings, in_shardings: PyTree, out_shardings: PyTree) -> None:
        functools.update_wrapper(self, parameters.fun, updated=())
        self._parameters = parameters
        self._split = parameters.split
        self._settings = settings
        self._in_shardings = in_shardings
        self._out_shardings = out_shardings
        self._cache = _Cache()

    def __get__(self, instance: object, owner: type | None = None) -> Jitted | _Method:
        return self if instance is None else _Method(self, instance)

    def __deepcopy__(self, memo: object) -> Jitted:
        """As for any function."""
        return self

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arrays or `ShapeDtypeStruct`s. Nothing is compiled or run."""
        call, _ = self._find_call(*self._split(args, kwargs))
        return call.plan

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As `jax.jit(...).trace`. It plans, and its jaxpr is that of the plan: one `shard_map`."""
        dynamic, static = self._split(args, kwargs)
        call, _ = self._find_call(dynamic, static)
        return ahead.trace_plan(call, dynamic)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As `jax.jit(...).lower`. It needs no devices, unless the result is to be compiled."""
        dynamic, static = self._split(args, kwargs)
        call, _ = self._find_call(dynamic, static)
        return ahead.trace_plan(call, dynamic).lower(lowering_platforms=(call.plan.platform,))

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> PyTree:
        """The result, with a `ShapeDtypeStruct` for each array. Nothing is planned."""
        call, _ = self._find_call(*self._split(args, kwargs))
        return ahead.result_shapes(call)

    def clear_cache(self) -> None:
        """Forget what was traced, planned and compiled. The cache on disk stays."""
        self._cache.cache_clear()

    def __call__(self, *args: Any, **kwargs: Any) -> PyTree:
        """Run the function on the mesh."""
        # Up to the shortcut, this is all that a repeated call costs beyond one of `jax.jit`. Add nothing to it.
        dynamic, static = self._split(args, kwargs)
        leaves, tree = flatten_without_values(dynamic)
        try:
            # Arrays that JAX made share their types and shardings, so most calls end here.
            key: Hashable = tree, static, private.trace_context(), *[(x.aval, x.sharding, x.committed) for x in leaves]
            shortcut = self._cache.shortcuts.get(key)
        except (AttributeError, TypeError, jax.errors.ConcretizationTypeError):
            key = shortcut = None
        if shortcut and not private.is_tracing():
            return shortcut(leaves)

        if private.is_tracing():
            return self._call_inside_sw_jit(dynamic, static) if inside_jit.value else self._call_traced(dynamic, static)
        call, given = self._find_call(dynamic, static)
        if key and not call.staged.refs:
            self._cache.shortcuts[key] = _make_shortcut(call, leaves)
        arrays = [*call.constants, *given]
        return call.finish(arrays, call.run(arrays))

    def _call_traced(self, dynamic: Dynamic, static: Static) -> PyTree:
        """Under one of JAX's transformations. Only a plain boundary can be that of a primitive."""
        call, given = self._find_call(dynamic, static)
        arrays = [*call.constants, *given]
        if call.is_plain:
            values = [x[...] if isinstance(x, jax.Ref) else value_of(x) for x in arrays]
            return call.finish(arrays, bind(call, values))
        call.refuse_compiler_options()
        return call.finish(arrays, call.run(arrays))

    def _call_inside_sw_jit(self, dynamic: Dynamic, static: Static) -> PyTree:
        arguments.check_hashable(static)
        leaves, tree = jax.tree_util.tree_flatten(dynamic, is_uneven)
        arguments.checked_shapes(dynamic, leaves)
        settings, mesh_key = self._settings_for(leaves)
        key = tree, static, mesh_key
        if key not in self._cache.nested:
            flat = self._parameters.flat_function(tree, static)
            self._cache.nested[key] = with_boundary_constraints(
                flat, self._entries(tree), self._out_shardings, settings
            )
        return self._cache.nested[key](*map(value_of, leaves))

    def _find_call(self, dynamic: Dynamic, static: Static) -> tuple[Call, list[Any]]:
        """The call for these arguments, which is traced if it is new; and their leaves."""
        arguments.check_hashable(static)
        leaves, tree = jax.tree_util.tree_flatten(dynamic, is_uneven)
        shapes = arguments.checked_shapes(dynamic, leaves)
        entries = self._entries(tree)
        settings, mesh_key = self._settings_for(leaves)
        given = [arguments.describe(*leaf, settings) for leaf in zip(leaves, shapes, entries, strict=True)]
        is_typed = bool(settings.abstract_mesh.explicit_axes) and arguments.caller_is_typed(leaves)
        key = tree, static, private.trace_context(), mesh_key, is_typed, *[leaf.key for leaf in given]
        if call := self._cache.calls.get(key):
            return call, leaves
        with self._cache.tracing, with_rare_collection():
            call = self._cache.calls.get(key) or self._trace_call(tree, static, given, settings, is_typed)
            # A tracer that the function closed over is of no use after its own trace.
            if not any(isinstance(constant, jax.core.Tracer) for constant in call.constants):
                self._cache.calls[key] = call
        return call, leaves

    def _trace_call(
        self, tree: PyTreeDef, static: Static, given: list[Leaf], settings: Settings, is_typed: bool
    ) -> Call:
        def positional_arguments(leaves: list[object]) -> PyTree:
            args, _ = tree.unflatten(leaves)
            return args

        names, donated = self._parameters.describe_leaves(tree, static)
        caller = Caller(names, results=(), in_tree=positional_arguments, home=self._parameters.home)
        flat = self._parameters.flat_function(tree, static)
        return Call(flat, given, self._out_shardings, settings, caller, donated, is_typed)

    def _entries(self, tree: PyTreeDef) -> list[Entry]:
        args, kwargs = tree.children()
        return broadcast_prefix(self._in_shardings, args, "in_shardings") + broadcast_prefix(None, kwargs, "kwargs")

    def _settings_for(self, leaves: Sequence[object]) -> tuple[Settings, Hashable]:
        """The settings on the mesh of a call, and a key for that mesh."""
        mesh = arguments.find_mesh(self._settings, [self._in_shardings, self._out_shardings], leaves)
        if mesh is self._settings.given_mesh:
            return self._settings, None  # It may be a dict, which has no hash.
        if mesh not in self._cache.settings:
            self._cache.settings[mesh] = replace(self._settings, given_mesh=mesh)
        return self._cache.settings[mesh], mesh


class _Method(functools.partial[PyTree]):
    """A `Jitted` that is bound to an instance."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in ("plan", "lower", "trace", "eval_shape"):
            return functools.partial(getattr(self.func, name), *self.args)
        if name == "clear_cache":
            return getattr(self.func, name)
        raise AttributeError(name)


class _Cache:
    """What one function has traced. `jax.clear_caches` empties it, and it is pickled empty."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, Call] = {}
        self.nested: dict[Hashable, Callable[..., PyTree]] = {}  # for calls inside another `sw.jit`
        self.settings: dict[Hashable, Settings] = {}  # for each mesh that was found at a call
        self.shortcuts: dict[Hashable, _Shortcut] = {}
        self.tracing = threading.RLock()
        private.clear_with_caches(self)

    def cache_clear(self) -> None:
        for table in (self.calls, self.nested, self.settings, self.shortcuts):
            table.clear()

    def __reduce__(self) -> tuple[object, ...]:
        return _Cache, ()


def _make_shortcut(call: Call, leaves: list[jax.Array]) -> _Shortcut:
    """The same call again: on arrays like `leaves`, and in the same context."""
    runner = call.plan._runner
    unflatten = call.out_tree.unflatten
    needs_no_conversion = (
        not (call.plan._caller.constants or runner.uneven_ins or runner.uneven_outs)
        and all(map(is_ordinary, [*leaves, *call.result_shapes]))
        and all(placed is leaf for placed, leaf in zip(runner.place(leaves), leaves, strict=True))
        and (jax.sharding.get_abstract_mesh().empty or private.context_mesh() == runner.devices)
    )
    if needs_no_conversion:
        return lambda leaves: unflatten(runner.jitted(*leaves))
    return lambda leaves: unflatten(call.run([*call.constants, *leaves]))


def request_for(step: Jitted, args: tuple[PyTree, ...]) -> Request:
    """Trace and lower a call, but plan nothing."""
    call, _ = step._find_call(*step._split(args, {}))
    return call.request()


class PlannedCall(NamedTuple):
    """All that it takes to run a call both with and without its plan."""

    plan: Plan
    function: Callable[..., PyTree]  # the user's, on flat arguments
    leaves: list[Any]  # those arguments

    @property
    def has_only_arrays(self) -> bool:
        return not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self.leaves)


def plan_call(step: object, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PlannedCall:
    """`step` is a `Jitted`, which may be bound as a method or by `functools.partial`."""
    if isinstance(step, functools.partial):
        return plan_call(step.func, step.args + args, step.keywords | kwargs)
    if not isinstance(step, Jitted):
        raise ShardingError(f"Give what sw.jit returned, not a {type(step).__name__}.")
    call, leaves = step._find_call(*step._split(args, kwargs))
    if call.staged.refs:
        raise ShardingError("The function writes to refs, so it cannot be run twice. Pass and return their values.")
    if not is_on(call.settings, call.staged):
        raise ShardingError(
            f"The function's constraints are for another mesh than {call.settings.mesh}, so JAX cannot run it there "
            "beside the plan. Give sw.jit a mesh with their axes."
        )
    return PlannedCall(call.plan, call.function, leaves)
