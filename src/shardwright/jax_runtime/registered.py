"""A function that `register_rule` gave a rule, as one JAX primitive. `vmap` and `grad` derive rules from that one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from shardwright.core.errors import ShardingError
from shardwright.stablehlo.rules.notation import Factors

PyTree = Any

_OPAQUE_PRIMITIVES = {"pallas_call", "ffi_call"}


def with_rule(function: Callable[..., PyTree], factors: Factors) -> Callable[..., PyTree]:
    """`function` as one op, which the planner splits as `factors` allow."""

    @wraps(function)
    def call(*arrays: jax.Array) -> PyTree:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
        if len(traced.in_avals) != len(arrays) or any(isinstance(c, jax.core.Tracer) for c in traced.consts):
            raise ShardingError(
                f"{name_of(function)} has a rule, so pass it each traced array as an argument of its own."
            )
        flops = _estimated_flops(traced.jaxpr) or None
        bound = partial(kernel_p.bind, function=function, factors=factors, results=tuple(traced.out_avals), flops=flops)
        if _has_backward_kernel(traced.jaxpr):
            bound = _with_backward_rule(bound, function, factors)
        return jax.tree.structure(shapes).unflatten(bound(*arrays))

    return call


def name_of(function: object) -> str:
    if isinstance(function, _Pullback):
        return f"the gradient of {name_of(function.function)}"
    if isinstance(function, _Mapped | partial):
        return name_of(function.func if isinstance(function, partial) else function.function)
    return getattr(function, "__name__", "the function")


def call_flat(*arrays: jax.Array, function: Callable[..., PyTree], **_: object) -> list[jax.Array]:
    return jax.tree.leaves(function(*arrays))


def _equations(jaxpr: Jaxpr, trips: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Those of a function and of all that it calls, each with how often it runs."""
    for equation in jaxpr.eqns:
        yield equation, trips
        inner_trips = trips * equation.params["length"] if equation.primitive.name == "scan" else trips
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner, inner_trips)


def _estimated_flops(jaxpr: Jaxpr) -> float:
    """The sum of what its Pallas kernels state in their `cost_estimate`."""
    estimates = [(equation.params.get("cost_estimate"), trips) for equation, trips in _equations(jaxpr)]
    return float(sum(estimate.flops * trips for estimate, trips in estimates if estimate))


# Under `grad`.


def _has_backward_kernel(jaxpr: Jaxpr) -> bool:
    """Whether it is a kernel under a `custom_vjp`. Any other function is differentiated as if it had no rule."""
    names = {equation.primitive.name for equation, _ in _equations(jaxpr)}
    return "custom_vjp_call" in names and not names.isdisjoint(_OPAQUE_PRIMITIVES)


def _with_backward_rule(bound: Callable[..., Any], function: Callable[..., PyTree], factors: Factors) -> Any:
    """Nothing says how residuals are split. So only the operands are saved, and the pullback makes the rest again."""

    def backward(arrays: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> tuple[jax.Array | None, ...]:
        wanted = _inexact(arrays)
        given = _inexact(cotangents)

        pullback = _Pullback(function, wanted, given)
        transposed = _transposed(factors.expanded(map(np.ndim, [*arrays, *cotangents])), wanted, given)
        gradients = with_rule(pullback, transposed)(*arrays, *(cotangents[i] for i in given))
        by_position = dict(zip(wanted, gradients, strict=True))
        return tuple(map(by_position.get, range(len(arrays))))

    differentiable = jax.custom_vjp(lambda *arrays: bound(*arrays))
    differentiable.defvjp(lambda *arrays: (bound(*arrays), arrays), backward)
    return differentiable


@dataclass(frozen=True)
class _Pullback:
    """From the operands and the cotangents of the results `given` to the gradients of the operands `wanted`.

    It is a value and not a closure, so that the layers of a model share one kernel.
    """

    function: Callable[..., PyTree]
    wanted: tuple[int, ...]
    given: tuple[int, ...]

    def __call__(self, *tiles: jax.Array) -> list[jax.Array]:
        operands = len(tiles) - len(self.given)
        results, pull = jax.vjp(partial(call_flat, function=self.function), *tiles[:operands])
        known = dict(zip(self.given, tiles[operands:], strict=True))
        gradients = pull(
            [known[i] if i in known else np.zeros(x.shape, jax.dtypes.float0) for i, x in enumerate(results)]
        )
        return [gradients[i] for i in self.wanted]


def _inexact(arrays: Sequence[jax.Array]) -> tuple[int, ...]:
    return tuple(i for i, array in enumerate(arrays) if jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact))


def _transposed(factors: Factors, wanted: Sequence[int], given: Sequence[int]) -> Factors:
    """The rule of a `_Pullback`. It splits what the function splits, and sums over what an operand lacks."""
    splittable = frozenset(factors.splittable())
    return replace(
        factors,
        operands=factors.operands + tuple(factors.results[i] for i in given),
        results=tuple(factors.operands[i] for i in wanted),
        summed=splittable,
        whole=frozenset(factors.names()) - splittable,
    )


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: Any) -> PyTree:
    return jax.jvp(partial(call_flat, **params), tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


# Under `vmap`.


@dataclass(frozen=True)
class _Mapped:
    function: Callable[..., PyTree]
    in_axes: tuple[int | None, ...]

    def __call__(self, *tiles: jax.Array) -> PyTree:
        return jax.vmap(self.function, self.in_axes)(*tiles)


def _batch(
    arrays: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    function: Callable[..., PyTree],
    factors: Factors,
    **_: object,
) -> tuple[list[jax.Array], list[int]]:
    """The mapped dimension comes first, and is a new factor."""
    factor = ((f"mapped {len(factors.names())}",),)
    operands = tuple(term if dim is None else factor + term for term, dim in zip(factors.operands, dims, strict=False))
    mapped_factors = replace(factors, operands=operands, results=tuple(factor + term for term in factors.results))
    mapped = _Mapped(function, tuple(None if dim is None else 0 for dim in dims))
    leading = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(arrays, dims, strict=True)]
    results = jax.tree.leaves(with_rule(mapped, mapped_factors)(*leading))
    return results, [0] * len(results)


# Anywhere but in our own lowering, the primitive is only a call of its function.
kernel_p = Primitive("shardwright_kernel")
kernel_p.multiple_results = True
kernel_p.def_impl(call_flat)
kernel_p.def_abstract_eval(lambda *_, results, **params: results)
mlir.register_lowering(kernel_p, mlir.lower_fun(call_flat))
ad.primitive_jvps[kernel_p] = _jvp
batching.primitive_batchers[kernel_p] = _batch
