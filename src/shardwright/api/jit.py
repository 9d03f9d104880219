"""`sw.jit`: trace a function, plan it, and run the plan."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from shardwright.api import ahead, arguments
from shardwright.api.boundary import Entry, PyTreeDef, spread
from shardwright.api.call import Call
from shardwright.api.caller import Caller
from shardwright.api.nested import nested
from shardwright.api.parameters import Chosen, Parameters
from shardwright.api.plan import Plan
from shardwright.api.settings import Settings
from shardwright.api.transforms import bind
from shardwright.core.errors import ShardingError
from shardwright.core.target.hardware import Hardware
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import is_ordinary
from shardwright.jax_runtime.context import inside_jit
from shardwright.jax_runtime.uneven import flattened_quickly, is_uneven, value_of


def jit(
    fun: Callable[..., Any] | None = None,
    *,
    mesh: Any = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
    hardware: Hardware | str | None = None,
    platform: str | None = None,
    memory_limit: float | str | None = None,
    method: str = "search",
    strict: bool = False,
    cache: str | os.PathLike[str] | None = None,
    dump_to: str | os.PathLike[str] | None = None,
    keep_unused: bool = False,
    inline: Any = False,
    compiler_options: Mapping[str, Any] | None = None,
    device: Any = None,
    backend: str | None = None,
) -> Any:
    """As `jax.jit`, but Shardwright partitions the function, and XLA only compiles what each device runs.

    Args:
        mesh: a `jax.sharding.Mesh`, or a dict of axis sizes, which runs on the first of `jax.devices()`. By
            default that of a `NamedSharding` among the shardings, of `jax.set_mesh`, or of an argument.
        in_shardings: a pytree prefix of the positional arguments that are not static. Its leaves are `PartitionSpec`,
            `NamedSharding`, `sw.Sharding` (or its text) or `sw.AUTO`. Where it is None, and for keyword arguments, an
            array that lies on the mesh keeps its sharding, and the planner chooses the rest.
        out_shardings: the same for the result. None leaves it to the planner, or on explicit axes to the result's type.
        hardware: a `Hardware` or a preset's name. By default, the preset for the mesh's devices.
        platform: what to lower for. By default that of the mesh's devices, or else of the preset.
        memory_limit: the bytes that a device may hold, or text such as "70GiB". By default the hardware's memory;
            `math.inf` lifts it.
        method: "search", or "propagate", which may name its order of sweeps, as in "propagate:backward-forward".
        strict: whether an op without a rule is an error, and not only a warning.
        cache: a folder that keeps plans for later processes. By default $SHARDWRIGHT_CACHE, if that is set.
        dump_to: a folder that gets the program after each pass. By default $SHARDWRIGHT_DUMP_TO, if that is set.
        inline: taken, and without effect: an outer `sw.jit` always sees through the call, and a `jax.jit` never does.
        device, backend: refused. The mesh says where the function runs.
    """
    if device is not None or backend is not None:
        name = "backend" if device is None else "device"
        raise ShardingError(f"sw.jit takes no {name}. Give a mesh of the devices to run on.")
    settings = Settings(
        mesh, hardware, platform, memory_limit, method, strict, cache, dump_to, keep_unused, compiler_options
    )

    def wrap(fun: Callable[..., Any]) -> Jitted:
        if not callable(fun):
            raise ShardingError(f"jit takes a function, not a {type(fun).__name__}. For StableHLO, use sw.partition.")
        static = Chosen.of(fun, "static", static_argnums, static_argnames)
        donate = Chosen.of(fun, "donate", donate_argnums, donate_argnames)
        return Jitted(Parameters(fun, static, donate), settings, in_shardings, out_shardings)

    return wrap if fun is None else wrap(fun)


def planned(step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan, Callable[..., Any], list[Any]]:
    """The plan of a call; and the user's function on flat arguments, with those arguments."""
    if isinstance(step, functools.partial):
        return planned(step.func, step.args + args, step.keywords | kwargs)
    if not isinstance(step, Jitted):
        raise ShardingError(f"Give what sw.jit returned, not a {type(step).__name__}.")
    call, leaves = step._call(args, kwargs)
    if call.staged.refs:
        raise ShardingError("The function writes to refs, so it cannot be run twice. Pass and return their values.")
    return call.plan, call.original, leaves


class _Method(functools.partial[Any]):
    """A `Jitted` that is bound to an instance."""

    def __getattr__(self, name: str) -> Any:
        if name in ("plan", "lower", "trace", "eval_shape"):
            return functools.partial(getattr(self.func, name), *self.args)
        if name == "clear_cache":
            return getattr(self.func, name)
        raise AttributeError(name)


class _Cache:
    """What one function has traced. `jax.clear_caches` empties it, and it is pickled empty."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, Call] = {}
        self.nested: dict[Hashable, Callable[..., Any]] = {}
        self.settings: dict[Hashable, Settings] = {}  # for each mesh that was found at a call
        self.shortcuts: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}
        self.tracing = threading.RLock()
        private.clear_with_caches(self)

    def cache_clear(self) -> None:
        for made in (self.calls, self.nested, self.settings, self.shortcuts):
            made.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()


class Jitted:
    """A function that plans once for each signature of its arguments."""

    def __init__(self, parameters: Parameters, settings: Settings, in_shardings: Any, out_shardings: Any) -> None:
        functools.update_wrapper(self, parameters.fun, updated=())
        self._parameters, self._split, self._settings = parameters, parameters.split, settings
        self._in_shardings, self._out_shardings = in_shardings, out_shardings
        self._cache = _Cache()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __deepcopy__(self, memo: Any) -> Jitted:
        """As for any function."""
        return self

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arrays or `ShapeDtypeStruct`s. Nothing is compiled or run."""
        return self._call(args, kwargs)[0].plan

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As `jax.jit(...).trace`. It plans, and its jaxpr is that of the plan: one `shard_map`."""
        return ahead.traced(self._call(args, kwargs)[0], self._split(args, kwargs)[0])

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As `jax.jit(...).lower`. It needs no devices, unless the result is to be compiled."""
        call, _ = self._call(args, kwargs)
        return ahead.traced(call, self._split(args, kwargs)[0]).lower(lowering_platforms=(call.plan.platform,))

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes of the result. Nothing is planned."""
        return ahead.result_shapes(self._call(args, kwargs)[0])

    def clear_cache(self) -> None:
        """Forget what was traced, planned and compiled. The cache on disk stays."""
        self._cache.cache_clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dynamic, static = self._split(args, kwargs)
        leaves, tree = flattened_quickly(dynamic)
        try:
            # Arrays that JAX made share their types and shardings, so most calls end here.
            key: Hashable = tree, static, private.trace_context(), *[(x.aval, x.sharding, x.committed) for x in leaves]
            shortcut = self._cache.shortcuts.get(key)
        except (AttributeError, TypeError, jax.errors.ConcretizationTypeError):
            key = shortcut = None
        if shortcut and not private.is_tracing():
            return shortcut(leaves)
        if inside_jit.value and private.is_tracing():
            return self._inside_another(dynamic, static)
        call, given = self._call(args, kwargs)
        arrays = [*call.constants, *given]
        if private.is_tracing() and call.is_plain:
            values = [x[...] if isinstance(x, jax.Ref) else value_of(x) for x in arrays]
            return call.finish(arrays, bind(call, values))
        if private.is_tracing() and call.settings.compiler_options:
            raise call.settings.nested_options(call.original.__name__)
        if key and not private.is_tracing() and not call.staged.refs:
            self._cache.shortcuts[key] = _shortcut(call, leaves)
        return call.finish(arrays, call.run(arrays))

    def _inside_another(self, dynamic: Any, static: tuple[Any, ...]) -> Any:
        leaves, tree = self._flattened(dynamic, static)
        arguments.shapes_of(dynamic, leaves)  # It refuses what is no array.
        mesh = self._mesh(leaves)
        key = tree, static, _mesh_key(mesh, self._settings)
        if key not in self._cache.nested:
            flat, ins = self._parameters.flat(tree, static), self._entries(tree)
            self._cache.nested[key] = nested(flat, ins, self._out_shardings, self._settings_on(mesh))
        return self._cache.nested[key](*map(value_of, leaves))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, list[Any]]:
        dynamic, static = self._split(args, kwargs)
        leaves, tree = self._flattened(dynamic, static)
        shapes, entries, mesh = arguments.shapes_of(dynamic, leaves), self._entries(tree), self._mesh(leaves)
        settings = self._settings_on(mesh)
        given = [arguments.given(*leaf, settings) for leaf in zip(leaves, shapes, entries, strict=True)]
        is_typed = bool(settings.abstract_mesh.explicit_axes) and arguments.is_typed(leaves)
        context = private.trace_context(), _mesh_key(mesh, self._settings), is_typed
        key = tree, static, context, *[argument.key for argument in given]
        if call := self._cache.calls.get(key):
            return call, leaves
        with self._cache.tracing:
            if (call := self._cache.calls.get(key)) is None:
                names, donated = self._parameters.leaves(tree, static)
                caller = Caller(names, (), (), lambda xs: tree.unflatten(xs)[0], home=self._parameters.home)
                flat = self._parameters.flat(tree, static)
                call = Call(flat, given, self._out_shardings, settings, caller, donated, is_typed)
                if not any(isinstance(constant, jax.core.Tracer) for constant in call.constants):
                    self._cache.calls[key] = call
        return call, leaves

    def _flattened(self, dynamic: Any, static: tuple[Any, ...]) -> tuple[list[Any], PyTreeDef]:
        for where, kind, value in static:
            try:
                hash(value)
            except TypeError:
                raise ShardingError(
                    f"Static argument {where} is a {kind.__name__}, which has no hash. Pass a tuple, say."
                ) from None
        return jax.tree_util.tree_flatten(dynamic, is_uneven)

    def _entries(self, tree: PyTreeDef) -> list[Entry]:
        positional, named = tree.children()
        return spread(self._in_shardings, positional, "in_shardings") + spread(None, named, "kwargs")

    def _mesh(self, leaves: list[Any]) -> Any:
        return arguments.mesh_for(self._settings, [self._in_shardings, self._out_shardings], leaves)

    def _settings_on(self, mesh: Any) -> Settings:
        if mesh is self._settings.given_mesh:
            return self._settings
        if mesh not in self._cache.settings:
            self._cache.settings[mesh] = replace(self._settings, given_mesh=mesh)
        return self._cache.settings[mesh]


def _mesh_key(mesh: Any, settings: Settings) -> Hashable:
    """A mesh that was given may be a dict."""
    return None if mesh is settings.given_mesh else mesh


def _shortcut(call: Call, leaves: list[Any]) -> Callable[[Sequence[Any]], Any]:
    """The same call again: on arrays like `leaves`, and in the same context."""
    runner, unflatten = call.plan._runner, call.out_tree.unflatten
    is_as_compiled = (
        not (call.plan._caller.constants or runner.odd_ins or runner.odd_outs)
        and all(map(is_ordinary, [*leaves, *call.results]))
        and all(placed is leaf for placed, leaf in zip(runner.place(leaves), leaves, strict=True))
        and (jax.sharding.get_abstract_mesh().empty or private.context_mesh() == runner.devices)
    )
    if is_as_compiled:
        return lambda leaves: unflatten(runner.jitted(*leaves))
    return lambda leaves: unflatten(call.run([*call.constants, *leaves]))
