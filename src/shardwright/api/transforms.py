"""A call as a JAX primitive. `grad`, `jvp` and `vmap` transform its function, and the result is partitioned in turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.api.boundary import AUTO
from shardwright.api.call import NESTED, Call, Later
from shardwright.api.pipeline import Caller
from shardwright.runtime import private
from shardwright.runtime.trace import shape_of
from shardwright.sharding import Constraint

_call = Primitive("shardwright_call")
_call.multiple_results = True


def bind(call: Call, arrays: Sequence[Any]) -> list[Any]:
    if call.is_explicit:  # Types must match those of the cotangents, which come back in the plan's shardings.
        arrays = [jax.sharding.reshard(x, _named(call, 0, i)) for i, x in enumerate(arrays)]
    if "anchor" not in call.derived:
        # An outer `jax.jit` finds its devices by looking for shardings in every jaxpr, those among parameters too.
        mesh = call.settings.shown_mesh
        whole: Any = NamedSharding(mesh, PartitionSpec()) if isinstance(mesh, jax.sharding.Mesh) else None
        call.derived["anchor"] = jax.make_jaxpr(jax.jit(lambda: 0, out_shardings=whole))().jaxpr
    return _call.bind(*arrays, call=call, anchor=call.derived["anchor"])


def _named(call: Call, side: int, position: int) -> NamedSharding:
    return Later(call, side, position).sharding().to_named(call.settings.devices)


def _results(*_: Any, call: Call, anchor: Any) -> tuple[list[Any], set[Any]]:
    avals = [jax.core.ShapedArray(s.shape, s.dtype, weak_type=s.weak_type) for s in call.results]
    if call.is_explicit:
        mesh = call.settings.abstract_mesh
        specs = [tuple(_named(call, 1, i).spec) for i in range(len(avals))]
        padded = [PartitionSpec(*spec, *[None] * (a.ndim - len(spec))) for a, spec in zip(avals, specs, strict=True)]
        avals = [a.update(sharding=NamedSharding(mesh, spec)) for a, spec in zip(avals, padded, strict=True)]
    return avals, private.callback_effects() if private.calls_back(call.staged.traced) else set()


def _spec(promise: Constraint, free: Any) -> list[Any]:
    dims = enumerate(promise.sharding.dims)
    return [free if d in promise.open else tuple(axis.name for axis in axes) or None for d, axes in dims]


def _inside_another(*arrays: Any, call: Call, anchor: Any) -> list[Any]:
    """The outer planner sees through it. Its boundary is still a promise."""
    mesh = jax.sharding.get_abstract_mesh()

    def kept(x: Any, promise: Constraint) -> Any:
        sayable = all(axis.size == axis.full for axis in promise.sharding.axes) and len(promise.open) < x.ndim
        if not sayable or mesh.shape_tuple != call.settings.abstract_mesh.shape_tuple or not mesh.are_all_axes_auto:
            return x
        return jax.lax.with_sharding_constraint(x, PartitionSpec(*_spec(promise, PartitionSpec.UNCONSTRAINED)))

    return list(map(kept, call.staged.function(*map(kept, arrays, call.promises(0))), call.promises(1)))


def _derive(
    call: Call, how: str, function: Callable[..., Any], arrays: Sequence[Any], ins: Sequence[Any], outs: Any, names: Any
) -> Call:
    function.__name__ = f"{how}_{call.staged.function.__name__}"
    entries = [(given, "in_shardings", ()) for given in ins]
    return Call(
        function, list(map(shape_of, arrays)), entries, outs, call.settings, Caller(names, (), home=call.caller.home)
    )


def _apply(call: Call, arrays: Sequence[Any]) -> list[Any]:
    return bind(call, [*call.constants, *arrays])


def _given(call: Call, side: int) -> list[Any]:
    """Under explicit axes, the types of a call's results have settled what its promises left open."""
    return [Later(call, side, i) if call.is_explicit else entry[0] for i, entry in enumerate(call.entries[side])]


def _linearized(call: Call, moving: tuple[int, ...]) -> tuple[Call, list[int], Call, list[int]]:
    """The call that also gives residuals; for each residual its place among that call's arguments and results; the call
    from residuals and tangents to tangents; and the results that have tangents."""
    smooth = [i for i, shape in enumerate(call.results) if jnp.issubdtype(shape.dtype, jnp.inexact)]
    trees, places = list[Any](), list[int]()

    def forward(*arrays: Any) -> tuple[list[Any], list[Any]]:
        def of_moving(*values: Any) -> tuple[list[Any], list[Any]]:
            changed = dict(zip(moving, values, strict=True))
            results = call.staged.function(*(changed.get(i, x) for i, x in enumerate(arrays)))
            return [results[i] for i in smooth], results

        _, linear, results = jax.linearize(of_moving, *(arrays[i] for i in moving), has_aux=True)
        residuals, tree = jax.tree.flatten(linear)
        known = {id(x): i for i, x in enumerate((*arrays, *results))}  # These are not handed out a second time.
        fresh = [x for x in residuals if id(x) not in known]
        known |= {id(x): i for i, x in enumerate(fresh, len(arrays) + len(results))}
        trees[:], places[:] = [tree], [known[id(x)] for x in residuals]
        return results, fresh

    first = _derive(
        call, "forward", forward, call.shapes, _given(call, 0), (_given(call, 1), AUTO), call.caller.arguments
    )
    own = [Later(first, 0, len(first.constants) + i) for i in range(len(call.shapes))]
    ports = own + [Later(first, 1, i) for i in range(len(first.results))]
    names = [*call.caller.arguments, *call.caller.results, *["a residual"] * len(first.results)]
    ins = [ports[i] for i in (*places, *moving)]
    titles = [names[i] for i in places] + [f"the tangent of {names[i]}" for i in moving]

    def linear(*arrays: Any) -> list[Any]:
        return trees[0].unflatten(arrays[: len(places)])(*arrays[len(places) :])

    shapes, outs = [*call.shapes, *first.results], [ports[len(own) + i] for i in smooth]
    second = _derive(call, "linear", linear, [shapes[i] for i in (*places, *moving)], ins, outs, titles)
    return first, places, second, smooth


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], call: Call, anchor: Any) -> tuple[list[Any], list[Any]]:
    moving = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    if ("jvp", moving) not in call.derived:
        call.derived["jvp", moving] = _linearized(call, moving)
    first, places, second, smooth = call.derived["jvp", moving]
    values = [*primals, *_apply(first, primals)]
    pushed = dict(
        zip(smooth, _apply(second, [*(values[i] for i in places), *(tangents[i] for i in moving)]), strict=True)
    )
    results = values[len(primals) :][: len(call.results)]
    return results, [
        pushed[i] if i in pushed else ad.Zero(jax.typeof(x).to_tangent_aval()) for i, x in enumerate(results)
    ]


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: Call, anchor: Any) -> list[Any]:
    linear = tuple(i for i, x in enumerate(arrays) if ad.is_undefined_primal(x))
    used = tuple(i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero))
    fixed = [i for i in range(len(arrays)) if i not in linear]

    def backward(*values: Any) -> Any:
        def of_linear(*unknown: Any) -> list[Any]:
            every = dict(zip((*linear, *fixed), (*unknown, *values), strict=False))
            results = call.staged.function(*(every[i] for i in range(len(every))))
            return [results[i] for i in used]

        shapes = [call.staged.traced.jaxpr.in_avals[i - len(call.shapes)] for i in linear]
        return list(jax.linear_transpose(of_linear, *shapes)(list(values[len(fixed) :])))

    if (key := ("transpose", linear, used)) not in call.derived:
        ins, outs, names = *([entry[0] for entry in side] for side in call.entries), call.caller.arguments
        given = [ins[i] for i in fixed] + [outs[i] for i in used]
        shapes = [call.shapes[i] for i in fixed] + [call.results[i] for i in used]
        titles = [names[i] for i in fixed] + [f"the cotangent of {call.caller.results[i]}" for i in used]
        call.derived[key] = _derive(call, "backward", backward, shapes, given, [ins[i] for i in linear], titles)
    pulled = _apply(call.derived[key], [*(arrays[i] for i in fixed), *(cotangents[i] for i in used)])
    return [dict(zip(linear, pulled, strict=True)).get(i) for i in range(len(arrays))]


def _batched(arrays: Sequence[Any], dims: Sequence[int | None], call: Call, anchor: Any) -> tuple[list[Any], list[int]]:
    """The planner may split the new dimension."""

    def wider(promise: Constraint, dim: int | None) -> Any:
        spec = _spec(promise, AUTO)
        return PartitionSpec(*(spec if dim is None else [*spec[:dim], AUTO, *spec[dim:]]))

    def mapped(*values: Any) -> list[Any]:
        return jax.vmap(call.staged.function, tuple(dims))(*values)

    if (key := ("vmap", *dims, *map(jnp.shape, arrays))) not in call.derived:
        ins, outs = list(map(wider, call.promises(0), dims)), [wider(promise, 0) for promise in call.promises(1)]
        call.derived[key] = _derive(call, "mapped", mapped, arrays, ins, outs, call.caller.arguments)
    return _apply(call.derived[key], arrays), [0] * len(call.results)


def _run(*arrays: Any, call: Call, anchor: Any) -> list[Any]:
    return call.run(arrays, donates=not call.donated)


_call.def_impl(_run)
_call.def_effectful_abstract_eval(_results)
mlir.register_lowering(_call, mlir.lower_fun(_run))
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
batching.primitive_batchers[_call] = _batched
NESTED.append((_call, mlir.lower_fun(_inside_another)))
