"""A call as a JAX primitive. `grad`, `vmap` and `checkify` transform its function, which is then partitioned."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.api.boundary import AUTO, spec_of, type_spec
from shardwright.api.call import NESTED, Call, Given, Later, memory_said
from shardwright.api.caller import Caller
from shardwright.api.nested import constrained
from shardwright.core.sharding import Constraint
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import memory_of, space_of
from shardwright.jax_runtime.convention import Holding
from shardwright.jax_runtime.trace import retyped, shape_of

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
    """The plan's sharding, as part of a type."""
    shape, reduced = (call.shapes, call.results)[side][position].shape, call.holdings[side][position].reduced
    spec = type_spec(Later(call, side, position).sharding(), shape, call.settings.abstract_mesh, reduced=reduced)
    return NamedSharding(call.settings.devices if side == 0 else call.settings.abstract_mesh, spec)


def _results(*_: Any, call: Call, anchor: Any) -> tuple[list[Any], set[Any]]:
    avals = [
        jax.core.ShapedArray(s.shape, s.dtype, weak_type=s.weak_type, memory_space=space_of(holding.memory))
        for s, holding in zip(call.results, call.holdings[1], strict=True)
    ]
    if call.is_explicit:
        avals = [aval.update(sharding=_named(call, 1, i)) for i, aval in enumerate(avals)]
    return avals, private.outer_effects(call.staged.traced)


def _inside_another(*arrays: Any, call: Call, anchor: Any) -> list[Any]:
    """For a call that was traced outside, as that of a pullback may be."""
    kept = partial(constrained, settings=call.settings)
    return list(map(kept, call.staged.function(*map(kept, arrays, call.promises(0))), call.promises(1)))


def _derive(
    call: Call, how: str, function: Callable[..., Any], arrays: Sequence[Any], ins: Sequence[Any], outs: Any, names: Any
) -> Call:
    function.__name__ = f"{how}_{call.staged.function.__name__}"
    given = [
        Given(shape_of(array), (sharding, "in_shardings", ()), Holding(memory_said(sharding) or memory_of(array)))
        for array, sharding in zip(arrays, ins, strict=True)
    ]
    caller = Caller(names, (), home=call.caller.home)
    return Call(function, given, outs, call.settings, caller, typed_first=call.staged.is_typed)


def _derived(call: Call, key: Hashable, make: Callable[[], Any]) -> Any:
    """A transformation may run rules of the user's, so it depends on the context as a trace does."""
    key = key, private.trace_context()
    if key not in call.derived:
        call.derived[key] = make()
    return call.derived[key]


def _apply(call: Call, arrays: Sequence[Any]) -> list[Any]:
    return bind(call, [*call.constants, *arrays])


def _given(call: Call, side: int) -> list[Any]:
    """Under explicit axes, the types of a call's results have settled what its promises left open."""
    return [Later(call, side, i) if call.is_explicit else entry[0] for i, entry in enumerate(call.entries[side])]


def _linearized(call: Call, moving: tuple[int, ...]) -> tuple[Call, list[int], Call, list[int]]:
    """The call that also gives residuals; for each residual its place among that call's arguments and results; the call
    from residuals and tangents to tangents; and the results that have tangents."""
    smooth = [i for i, shape in enumerate(call.results) if jnp.issubdtype(shape.dtype, jnp.inexact)]
    trees, places, types = list[Any](), list[int](), list[Any]()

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
        types[:] = [*map(jax.typeof, residuals), *(jax.typeof(arrays[i]).to_tangent_aval() for i in moving)]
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
        inputs = list(map(retyped, arrays, types))
        return trees[0].unflatten(inputs[: len(places)])(*inputs[len(places) :])

    shapes, outs = [*call.shapes, *first.results], [ports[len(own) + i] for i in smooth]
    second = _derive(call, "linear", linear, [shapes[i] for i in (*places, *moving)], ins, outs, titles)
    return first, places, second, smooth


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], call: Call, anchor: Any) -> tuple[list[Any], list[Any]]:
    moving = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    first, places, second, smooth = _derived(call, ("jvp", moving), partial(_linearized, call, moving))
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
        types = [call.staged.traced.jaxpr.out_avals[i].to_ct_aval() for i in used]
        return list(jax.linear_transpose(of_linear, *shapes)(list(map(retyped, values[len(fixed) :], types))))

    def transposed() -> Call:
        ins, outs, names = *([entry[0] for entry in side] for side in call.entries), call.caller.arguments
        given = [ins[i] for i in fixed] + [outs[i] for i in used]
        shapes = [call.shapes[i] for i in fixed] + [call.results[i] for i in used]
        titles = [names[i] for i in fixed] + [f"the cotangent of {call.caller.results[i]}" for i in used]
        return _derive(call, "backward", backward, shapes, given, [ins[i] for i in linear], titles)

    derived = _derived(call, ("transpose", linear, used), transposed)
    pulled = _apply(derived, [*(arrays[i] for i in fixed), *(cotangents[i] for i in used)])
    return [dict(zip(linear, pulled, strict=True)).get(i) for i in range(len(arrays))]


def _batched(arrays: Sequence[Any], dims: Sequence[int | None], call: Call, anchor: Any) -> tuple[list[Any], list[int]]:
    """The planner may split the new dimension."""

    def wider(promise: Constraint, dim: int | None) -> Any:
        spec = spec_of(promise, AUTO)
        return PartitionSpec(*(spec if dim is None else [*spec[:dim], AUTO, *spec[dim:]]))

    def mapped(*values: Any) -> list[Any]:
        return jax.vmap(call.staged.function, tuple(dims))(*values)

    def derive() -> Call:
        ins, outs = list(map(wider, call.promises(0), dims)), [wider(promise, 0) for promise in call.promises(1)]
        return _derive(call, "mapped", mapped, arrays, ins, outs, call.caller.arguments)

    return _apply(_derived(call, ("vmap", *dims, *map(jnp.shape, arrays)), derive), arrays), [0] * len(call.results)


def _checked(add_checks: Callable[..., Any], key: Hashable, error: Any, *arrays: Any, call: Call, anchor: Any) -> Any:
    """The error so far goes in beside the arguments, and comes out beside the results."""
    so_far, tree = jax.tree.flatten(error)

    def checked(*values: Any) -> Any:
        jaxpr, count = call.staged.traced.jaxpr, len(so_far)
        operands = map(retyped, values[count:], jaxpr.in_avals)
        return add_checks(jaxpr, tree.unflatten(values[:count]), *operands)

    def derive() -> Call:
        ins = [PartitionSpec()] * len(so_far) + _given(call, 0)
        titles = ["the error so far"] * len(so_far) + list(call.caller.arguments)
        return _derive(call, "checked", checked, [*so_far, *arrays], ins, (PartitionSpec(), _given(call, 1)), titles)

    derived = _derived(call, ("checkify", key, tree, *map(shape_of, so_far)), derive)
    return derived.out_tree.unflatten(_apply(derived, [*so_far, *arrays]))


def _run(*arrays: Any, call: Call, anchor: Any) -> list[Any]:
    return call.run(arrays, donates=not call.donated)


def _inside_jax_jit(*arrays: Any, call: Call, anchor: Any) -> list[Any]:
    if call.settings.compiler_options:
        raise call.settings.nested_options(call.original.__name__)
    return _run(*arrays, call=call, anchor=anchor)


_call.def_impl(_run)
_call.def_effectful_abstract_eval(_results)
mlir.register_lowering(_call, mlir.lower_fun(_inside_jax_jit))
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
batching.primitive_batchers[_call] = _batched
private.on_checkify(_call, _checked)
NESTED.append((_call, mlir.lower_fun(_inside_another)))
