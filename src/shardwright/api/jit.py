"""`sw.jit`: trace a function, plan it, and run the plan."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import NamedSharding

from shardwright.api.boundary import PyTreeDef, constraint_of, path_text, spread
from shardwright.api.call import Call
from shardwright.api.parameters import Chosen, Parameters
from shardwright.api.pipeline import Caller
from shardwright.api.plan import Plan
from shardwright.api.settings import Settings
from shardwright.api.transforms import bind
from shardwright.errors import ShardingError
from shardwright.hardware import Hardware
from shardwright.ir import Type
from shardwright.runtime import private
from shardwright.runtime.embed import is_key
from shardwright.runtime.trace import shape_of
from shardwright.runtime.uneven import UnevenArray
from shardwright.sharding import Mesh, Sharding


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
) -> Any:
    """As `jax.jit`, but Shardwright partitions the function, and XLA only compiles what each device runs.

    Args:
        mesh: a `jax.sharding.Mesh`, or a dict of axis sizes, which runs on the first of `jax.devices()`. By
            default that of a `NamedSharding` among the shardings, of `jax.set_mesh`, or of an argument.
        in_shardings: a pytree prefix of the positional arguments that are not static. Its leaves are `PartitionSpec`,
            `NamedSharding`, `sw.Sharding` (or its text) or `sw.AUTO`. Where it is None, and for keyword arguments, an
            array that lies on the mesh keeps its sharding, and the planner chooses the rest.
        out_shardings: the same for the result. None leaves it to the planner.
        hardware: a `Hardware` or a preset's name. By default, the preset for the mesh's devices.
        platform: what to lower for. By default that of the mesh's devices, or else of the preset.
        memory_limit: the bytes that a device may hold, or text such as "70GiB". By default the hardware's memory;
            `math.inf` lifts it.
        method: "search", or "propagate", which may name its order of sweeps, as in "propagate:backward-forward".
        strict: whether an op without a rule is an error, and not only a warning.
        cache: a folder that keeps plans for later processes. By default $SHARDWRIGHT_CACHE, if that is set.
    """
    settings = Settings(mesh, hardware, platform, memory_limit, method, strict, cache)

    def wrap(fun: Callable[..., Any]) -> Jitted:
        if not callable(fun):
            raise ShardingError(f"jit takes a function, not a {type(fun).__name__}. For StableHLO, use sw.partition.")
        static = Chosen.of(fun, "static", static_argnums, static_argnames)
        donate = Chosen.of(fun, "donate", donate_argnums, donate_argnames)
        return Jitted(Parameters(fun, static, donate), settings, in_shardings, out_shardings)

    return wrap if fun is None else wrap(fun)


def _is_uneven(value: Any) -> bool:
    return type(value) is UnevenArray


def planned(step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan, Callable[..., Any], list[Any]]:
    """The plan of a call; and the user's function on flat arguments, with those arguments."""
    if isinstance(step, functools.partial):
        return planned(step.func, step.args + args, step.keywords | kwargs)
    if not isinstance(step, Jitted):
        raise ShardingError(f"Give what sw.jit returned, not a {type(step).__name__}.")
    call, leaves = step._call(args, kwargs)
    return call.plan, call.original, leaves


class _Method(functools.partial[Any]):
    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        return self.func.plan(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]


class Jitted:
    """A function that plans once for each signature of its arguments."""

    def __init__(self, parameters: Parameters, settings: Settings, in_shardings: Any, out_shardings: Any) -> None:
        functools.update_wrapper(self, parameters.fun, updated=())
        self._parameters, self._split, self._settings = parameters, parameters.split, settings
        self._in_shardings, self._out_shardings = in_shardings, out_shardings
        self._calls: dict[Hashable, Call] = {}
        self._shortcuts: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arrays or `ShapeDtypeStruct`s. Nothing is compiled or run."""
        return self._call(args, kwargs)[0].plan

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As `jax.jit(...).lower`. It needs no devices, unless the result is to be compiled."""
        call, _ = self._call(args, kwargs)
        (dynamic, _), plan, extra = self._split(args, kwargs), call.plan, len(call.constants)
        runner = plan._runner_on(call.settings.shown_mesh)
        if runner.odd_ins:
            raise ShardingError(
                "JAX cannot lower for an uneven or partial argument. Call the function, or run its plan."
            )

        def run(*args: Any, **kwargs: Any) -> Any:
            return call.out_tree.unflatten(call.run([*call.constants, *jax.tree.leaves((args, kwargs))], runner))

        tree: PyTreeDef = jax.tree.structure(dynamic)
        shardings = runner.in_shardings[len(runner.ins) - tree.num_leaves :]
        args, kwargs = tree.unflatten(s.update(sharding=n) for s, n in zip(call.shapes[extra:], shardings, strict=True))
        numbers, named = tree.unflatten(i + extra in call.donated for i in range(tree.num_leaves))
        donated: dict[str, Any] = {
            "donate_argnums": [i for i, flags in enumerate(numbers) if any(jax.tree.leaves(flags))],
            "donate_argnames": [name for name, flags in named.items() if any(jax.tree.leaves(flags))],
        }
        run.__name__, outs = call.original.__name__, call.out_tree.unflatten(runner.out_shardings)
        return (
            jax.jit(run, out_shardings=outs, **donated)
            .trace(*args, **kwargs)
            .lower(lowering_platforms=(plan.platform,))
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dynamic, static = self._split(args, kwargs)
        leaves, tree = jax.tree_util.tree_flatten(dynamic)
        context = None if self._settings.given_mesh else jax.sharding.get_abstract_mesh()
        try:
            # Arrays that JAX made share their types and shardings, so most calls end here.
            key: Hashable = (
                tree,
                static,
                context,
                private.trace_settings(),
                *[(x.aval, x.sharding, x.committed) for x in leaves],
            )
            shortcut = self._shortcuts.get(key)
        except (AttributeError, TypeError, jax.errors.ConcretizationTypeError):
            key = shortcut = None
        if shortcut:
            return shortcut(leaves)
        call, arrays = self._call(args, kwargs)
        arrays = [*call.constants, *arrays]
        if private.is_tracing() and call.is_plain and not any(map(_is_uneven, arrays)):
            return call.out_tree.unflatten(bind(call, arrays))
        runner, unflatten = call.plan._runner, call.out_tree.unflatten
        direct = key and not (call.keys or call.plan._caller.constants or runner.odd_ins or any(map(is_key, leaves)))
        if direct and all(a is b for a, b in zip(runner.place(leaves), leaves, strict=True)):
            self._shortcuts[key] = lambda leaves: unflatten(runner.run(leaves))
        return unflatten(call.run(arrays))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, list[Any]]:
        dynamic, static = self._split(args, kwargs)
        for where, kind, value in static:
            try:
                hash(value)
            except TypeError:
                raise ShardingError(
                    f"Static argument {where} is a {kind.__name__}, which has no hash. Pass a tuple, say."
                ) from None
        tree: PyTreeDef
        leaves, tree = jax.tree_util.tree_flatten(dynamic, _is_uneven)
        shapes = []
        for i, leaf in enumerate(leaves):
            try:
                shapes.append(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if _is_uneven(leaf) else shape_of(leaf))
            except (TypeError, OverflowError):
                path = jax.tree_util.tree_leaves_with_path(dynamic, _is_uneven)[i][0]
                where = path_text("kwargs" if path[0].idx else "args", path[1:])
                raise ShardingError(
                    f"{where} is a {type(leaf).__name__}, not an array. Pass an array, or mark it static."
                ) from None
        positional, named = tree.children()
        entries = spread(self._in_shardings, positional, "in_shardings") + spread(None, named, "kwargs")
        mesh = self._settings.given_mesh or self._mesh(leaves)
        entries = [(_kept(leaf, mesh), *e[1:]) if e[0] is None else e for e, leaf in zip(entries, leaves, strict=True)]
        signature = [(s.shape, s.dtype, s.weak_type, e[0]) for s, e in zip(shapes, entries, strict=True)]
        key = (tree, static, *signature, private.trace_settings(), None if self._settings.given_mesh else mesh)
        if (call := self._calls.get(key)) is None:
            settings = self._settings if self._settings.given_mesh else replace(self._settings, given_mesh=mesh)
            (names, donated), flat = self._parameters.leaves(tree, static), self._parameters.flat(tree, static)
            caller = Caller(names, (), (), lambda xs: tree.unflatten(xs)[0], home=self._parameters.home)
            call = Call(flat, shapes, entries, self._out_shardings, settings, caller, donated)
            if not any(isinstance(constant, jax.core.Tracer) for constant in call.constants):
                self._calls[key] = call
        return call, leaves

    def _mesh(self, leaves: list[Any]) -> Any:
        given = jax.tree.leaves([self._in_shardings, self._out_shardings])
        meshes = [s.mesh for s in given if isinstance(s, NamedSharding | Sharding)] + [private.context_mesh()]
        arrays = [x for x in leaves if not isinstance(x, jax.core.Tracer)]
        meshes += [
            x.sharding.mesh for x in arrays if isinstance(getattr(x, "sharding", None), NamedSharding | Sharding)
        ]
        meshes.append(jax.sharding.get_abstract_mesh())
        if not (found := [mesh for mesh in meshes if not getattr(mesh, "empty", False)]):
            raise ShardingError('sw.jit has no mesh. Give one, as in mesh={"data": 8}, or call it under jax.set_mesh.')
        return found[0]


def _kept(leaf: Any, mesh: Any) -> Any:
    """The sharding of an argument that lies on the mesh already."""
    traced = isinstance(leaf, jax.core.Tracer)
    sharding = jax.typeof(leaf).sharding if traced else getattr(leaf, "sharding", None)
    if not (_is_uneven(leaf) or isinstance(sharding, NamedSharding)):
        return None
    if not (sharding.mesh.explicit_axes if traced else getattr(leaf, "committed", True)):  # type: ignore[union-attr]
        return None
    try:
        constraint_of(sharding, "", (), Type(leaf.shape, "f32"), Mesh.of(mesh))
    except ShardingError:
        return None
    return sharding
