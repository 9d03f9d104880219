"""A call as a JAX primitive, so that `grad`, `vmap` and `checkify` can be applied to what `sw.jit` returns.

No rule transforms a per-device program. Each transforms the call's one-device function, and binds the outcome as a
*derived* call with a plan of its own. A derived call is made once, and is kept by the call that it came from.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.api.boundary import AUTO, Entry, PyTree, PyTreeDef, spec_entries, type_spec
from shardwright.api.call import NESTED_LOWERINGS, Call
from shardwright.api.caller import Caller
from shardwright.api.nested import constrain
from shardwright.api.signature import Deferred, Leaf, requested_memory
from shardwright.core.sharding import Constraint, Sharding
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import memory_of, space_of
from shardwright.jax_runtime.convention import Holding
from shardwright.jax_runtime.trace import retype, shape_of

T = TypeVar("T")

call_p = Primitive("shardwright_call")
call_p.multiple_results = True


def bind(call: Call, arrays: Sequence[Array]) -> list[Array]:
    """Apply the primitive to all of the call's arguments, its constants first."""
    if call.is_explicit:  # Types must match those of the cotangents, which come back in the plan's shardings.
        specs = [_planned_spec(call, leaf, call.argument_sharding(i)) for i, leaf in enumerate(call.arguments)]
        shardings = [NamedSharding(call.settings.devices, spec) for spec in specs]
        arrays = list(map(jax.sharding.reshard, arrays, shardings))
    return call_p.bind(*arrays, call=call, anchor=_anchor(call))


def _anchor(call: Call) -> Jaxpr:
    """A jaxpr that only names the mesh. No rule reads it.

    An outer `jax.jit` finds its devices by looking for shardings in every jaxpr, those among parameters too.
    """
    if "anchor" not in call.derived:
        mesh = call.settings.shown_mesh
        whole: PyTree = NamedSharding(mesh, PartitionSpec()) if isinstance(mesh, jax.sharding.Mesh) else None
        call.derived["anchor"] = jax.make_jaxpr(jax.jit(lambda: 0, out_shardings=whole))().jaxpr
    return call.derived["anchor"]


def _planned_spec(call: Call, leaf: Leaf, sharding: Sharding) -> PartitionSpec:
    """The sharding that the plan gives to a leaf, as part of a type."""
    return type_spec(sharding, leaf.shape.shape, call.settings.abstract_mesh, reduced=leaf.holding.reduced)


# Evaluation and lowering


def _evaluate(*arrays: Array, call: Call, anchor: Jaxpr) -> list[Array]:
    """Under a transformation, no argument is consumed."""
    return call.run(arrays, inline=bool(call.donated))


def _abstract_eval(*_: object, call: Call, anchor: Jaxpr) -> tuple[list[jax.core.ShapedArray], object]:
    avals = []
    for i, leaf in enumerate(call.results):
        shape = leaf.shape
        space = space_of(leaf.holding.memory)
        aval = jax.core.ShapedArray(shape.shape, shape.dtype, weak_type=shape.weak_type, memory_space=space)
        if call.is_explicit:
            spec = _planned_spec(call, leaf, call.result_sharding(i))
            aval = aval.update(sharding=NamedSharding(call.settings.abstract_mesh, spec))
        avals.append(aval)
    return avals, private.outer_effects(call.staged.traced)


def _inside_jax_jit(*arrays: Array, call: Call, anchor: Jaxpr) -> list[Array]:
    call.refuse_compiler_options()
    return _evaluate(*arrays, call=call, anchor=anchor)


def _inside_sw_jit(*arrays: Array, call: Call, anchor: Jaxpr) -> list[Array]:
    """For a call that was traced outside, as that of a pullback may be. The outer planner sees through it."""
    keep_promise = partial(constrain, settings=call.settings)
    results = call.staged.function(*map(keep_promise, arrays, call.promises(call.arguments)))
    return list(map(keep_promise, results, call.promises(call.results)))


# Derived calls


class _Operand(NamedTuple):
    """An argument of a derived call."""

    like: object  # an array or a shape
    sharding: object  # as it would stand in `in_shardings`, or a `Deferred`
    name: str

    def renamed(self, prefix: str) -> _Operand:
        return self._replace(name=f"{prefix} {self.name}")


def _derive(
    call: Call, prefix: str, function: Callable[..., PyTree], operands: Sequence[_Operand], out_shardings: PyTree
) -> Call:
    function.__name__ = f"{prefix}_{call.staged.function.__name__}"
    leaves = []
    for like, sharding, _ in operands:
        holding = Holding(requested_memory(sharding) or memory_of(like))
        leaves.append(Leaf(shape_of(like), Entry(sharding, "in_shardings"), holding))
    caller = Caller([operand.name for operand in operands], (), home=call.caller.home)
    return Call(function, leaves, out_shardings, call.settings, caller, typed_first=call.staged.is_typed)


def _cached(call: Call, key: Hashable, make: Callable[[], T]) -> T:
    """A transformation may run rules of the user's, so it depends on the context as a trace does."""
    key = key, private.trace_context()
    if key not in call.derived:
        call.derived[key] = make()
    return call.derived[key]


def _apply(derived: Call, arrays: Sequence[Array]) -> list[Array]:
    return bind(derived, [*derived.constants, *arrays])


def _pick(items: Sequence[T], positions: Sequence[int]) -> list[T]:
    return [items[i] for i in positions]


def _as_given(leaves: Sequence[Leaf]) -> list[object]:
    return [leaf.entry.given for leaf in leaves]


def _as_planned(leaves: Sequence[Leaf], sharding_at: Callable[[int], Sharding]) -> list[object]:
    return [Deferred(partial(sharding_at, i), leaf.holding.memory) for i, leaf in enumerate(leaves)]


def _inherited_shardings(call: Call) -> tuple[list[object], list[object]]:
    """The in and out shardings for a derived call that stands in for `call`.

    Under explicit axes, the types of a call's results have settled what its promises left open.
    """
    if call.is_explicit:
        return _as_planned(call.arguments, call.argument_sharding), _as_planned(call.results, call.result_sharding)
    return _as_given(call.arguments), _as_given(call.results)


def _operands(leaves: Sequence[Leaf], shardings: Sequence[object], names: Sequence[str]) -> list[_Operand]:
    return list(map(_Operand, [leaf.shape for leaf in leaves], shardings, names))


# Differentiation


class _Linearization(NamedTuple):
    """A call's JVP as two calls, so that reverse mode need only transpose the second."""

    forward: Call  # from the arguments to the results, and then the residuals that are neither
    linear: Call  # from the residuals, and then the arguments' tangents, to the results' tangents
    residuals: list[int]  # the position of each among the arguments of the call and the results of `forward`
    differentiable: list[int]  # the results that have tangents


class _TracedResiduals(NamedTuple):
    """What tracing the forward call finds out."""

    tree: PyTreeDef  # of the linear function that `jax.linearize` gives. Its leaves are the residuals
    positions: list[int]  # as `_Linearization.residuals`
    types: list[jax.core.ShapedArray]  # of the residuals, and then of the tangents


def _derive_forward(call: Call, perturbed: Sequence[int], differentiable: list[int]) -> tuple[Call, _TracedResiduals]:
    traces: list[_TracedResiduals] = []

    def forward(*arrays: Array) -> tuple[list[Array], list[Array]]:
        def of_perturbed(*values: Array) -> tuple[list[Array], list[Array]]:
            changed = dict(zip(perturbed, values, strict=True))
            results = call.staged.function(*(changed.get(i, x) for i, x in enumerate(arrays)))
            return _pick(results, differentiable), results

        _, linear, results = jax.linearize(of_perturbed, *_pick(arrays, perturbed), has_aux=True)
        residuals, tree = jax.tree.flatten(linear)
        # A residual that is an argument or a result is not handed out a second time.
        known = {id(x) for x in (*arrays, *results)}
        fresh = [x for x in residuals if id(x) not in known]
        position_of = {id(x): i for i, x in enumerate((*arrays, *results, *fresh))}
        types = [jax.typeof(x) for x in residuals] + [jax.typeof(arrays[i]).to_tangent_aval() for i in perturbed]
        traces.append(_TracedResiduals(tree, [position_of[id(x)] for x in residuals], types))
        return results, fresh

    ins, outs = _inherited_shardings(call)
    derived = _derive(call, "forward", forward, _operands(call.arguments, ins, call.caller.arguments), (outs, AUTO))
    return derived, traces[-1]  # On explicit axes a first attempt at tracing may have been given up.


def _linearize(call: Call, perturbed: Sequence[int]) -> _Linearization:
    """`perturbed` are the arguments whose tangents are not zero."""
    differentiable = [i for i, shape in enumerate(call.result_shapes) if jnp.issubdtype(shape.dtype, jnp.inexact)]
    forward, residuals = _derive_forward(call, perturbed, differentiable)

    def linear(*arrays: Array) -> list[Array]:
        inputs = list(map(retype, arrays, residuals.types))
        count = len(residuals.positions)
        return residuals.tree.unflatten(inputs[:count])(*inputs[count:])

    # A residual lies as the forward plan leaves it, and a tangent lies as its primal does.
    ins = _as_planned(forward.arguments, forward.argument_sharding)[len(forward.constants) :]
    outs = _as_planned(forward.results, forward.result_sharding)
    result_names = [*call.caller.results, *["a residual"] * (len(forward.results) - len(call.results))]
    primals = _operands(call.arguments, ins, call.caller.arguments) + _operands(forward.results, outs, result_names)
    operands = _pick(primals, residuals.positions) + [primals[i].renamed("the tangent of") for i in perturbed]
    derived = _derive(call, "linear", linear, operands, _pick(outs, differentiable))
    return _Linearization(forward, derived, residuals.positions, differentiable)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], call: Call, anchor: Jaxpr
) -> tuple[list[Array], list[Array | ad.Zero]]:
    perturbed = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    parts = _cached(call, ("jvp", perturbed), partial(_linearize, call, perturbed))
    outputs = _apply(parts.forward, primals)
    residuals = _pick([*primals, *outputs], parts.residuals)
    pushed = _apply(parts.linear, residuals + _pick(tangents, perturbed))
    results = outputs[: len(call.results)]
    nonzero = dict(zip(parts.differentiable, pushed, strict=True))
    return results, [
        nonzero[i] if i in nonzero else ad.Zero(jax.typeof(x).to_tangent_aval()) for i, x in enumerate(results)
    ]


def _derive_backward(call: Call, linear: Sequence[int], fixed: Sequence[int], used: Sequence[int]) -> Call:
    """From the `fixed` arguments and the cotangents of the `used` results to those of the `linear` arguments."""
    jaxpr = call.staged.traced.jaxpr

    def backward(*values: Array) -> list[Array]:
        known = dict(zip(fixed, values, strict=False))

        def of_linear(*unknown: Array) -> list[Array]:
            arguments = known | dict(zip(linear, unknown, strict=True))
            return _pick(call.staged.function(*(arguments[i] for i in range(len(arguments)))), used)

        linear_types = [jaxpr.in_avals[i - len(call.arguments)] for i in linear]
        cotangent_types = [jaxpr.out_avals[i].to_ct_aval() for i in used]
        pull_back = jax.linear_transpose(of_linear, *linear_types)
        return list(pull_back(list(map(retype, values[len(fixed) :], cotangent_types))))

    # A cotangent lies as its primal was promised to.
    arguments = _operands(call.arguments, _as_given(call.arguments), call.caller.arguments)
    results = _operands(call.results, _as_given(call.results), call.caller.results)
    operands = _pick(arguments, fixed) + [results[i].renamed("the cotangent of") for i in used]
    return _derive(call, "backward", backward, operands, [arguments[i].sharding for i in linear])


def _transpose(cotangents: Sequence[Array], *arrays: Array, call: Call, anchor: Jaxpr) -> list[Array | None]:
    linear = tuple(i for i, x in enumerate(arrays) if ad.is_undefined_primal(x))
    fixed = tuple(i for i, x in enumerate(arrays) if not ad.is_undefined_primal(x))
    used = tuple(i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero))
    backward = _cached(call, ("transpose", linear, used), partial(_derive_backward, call, linear, fixed, used))
    pulled = dict(zip(linear, _apply(backward, _pick(arrays, fixed) + _pick(cotangents, used)), strict=True))
    return [pulled.get(i) for i in range(len(arrays))]


# vmap and checkify


def _batched_spec(promise: Constraint, dim: int | None) -> PartitionSpec:
    """The planner may split the new dimension."""
    entries = spec_entries(promise, AUTO)
    if dim is not None:
        entries.insert(dim, AUTO)
    return PartitionSpec(*entries)


def _batch(
    arrays: Sequence[Array], dims: Sequence[int | None], call: Call, anchor: Jaxpr
) -> tuple[list[Array], list[int]]:
    def mapped(*values: Array) -> list[Array]:
        return jax.vmap(call.staged.function, tuple(dims))(*values)

    def derive() -> Call:
        ins = list(map(_batched_spec, call.promises(call.arguments), dims))
        outs = [_batched_spec(promise, 0) for promise in call.promises(call.results)]
        return _derive(call, "mapped", mapped, list(map(_Operand, arrays, ins, call.caller.arguments)), outs)

    derived = _cached(call, ("vmap", *dims, *map(jnp.shape, arrays)), derive)
    return _apply(derived, arrays), [0] * len(call.results)


def _checkify(
    add_checks: Callable[..., PyTree], key: Hashable, error: PyTree, *arrays: Array, call: Call, anchor: Jaxpr
) -> PyTree:
    """The error so far goes in before the arguments, and comes out before the results. It is never split."""
    error_leaves, error_tree = jax.tree.flatten(error)
    count = len(error_leaves)

    def checked(*values: Array) -> PyTree:
        jaxpr = call.staged.traced.jaxpr
        return add_checks(jaxpr, error_tree.unflatten(values[:count]), *map(retype, values[count:], jaxpr.in_avals))

    def derive() -> Call:
        ins, outs = _inherited_shardings(call)
        operands = [_Operand(leaf, PartitionSpec(), "the error so far") for leaf in error_leaves]
        operands += map(_Operand, arrays, ins, call.caller.arguments)
        return _derive(call, "checked", checked, operands, (PartitionSpec(), outs))

    derived = _cached(call, ("checkify", key, error_tree, *map(shape_of, error_leaves)), derive)
    return derived.out_tree.unflatten(_apply(derived, [*error_leaves, *arrays]))


call_p.def_impl(_evaluate)
call_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(call_p, mlir.lower_fun(_inside_jax_jit))
NESTED_LOWERINGS.append((call_p, mlir.lower_fun(_inside_sw_jit)))
ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
batching.primitive_batchers[call_p] = _batch
private.on_checkify(call_p, _checkify)
