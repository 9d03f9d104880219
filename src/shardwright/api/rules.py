"""Rules for users' own custom calls and kernels."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, overload

import jax

from shardwright.api.agreement import difference
from shardwright.api.boundary import MeshLike, PyTree
from shardwright.api.jit import jit
from shardwright.api.plan import Plan
from shardwright.api.planned import Planned
from shardwright.core.compile import Driver
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op
from shardwright.core.planner.decisions import Assignment
from shardwright.core.rules import Option
from shardwright.core.rules.options import all_options
from shardwright.jax_runtime.registered import with_rule
from shardwright.stablehlo.rules import notation
from shardwright.stablehlo.rules.custom import USER_RULES
from shardwright.stablehlo.rules.opaque import call_target

_PALLAS = re.compile(r"tpu_custom_call|mosaic_gpu.*|.*\.triton")


@overload
def register_rule(target: str, rule: str, *, reduce: Iterable[str] = (), whole: Iterable[str] = ()) -> None: ...


@overload
def register_rule(
    target: Callable[..., PyTree], rule: str, *, reduce: Iterable[str] = (), whole: Iterable[str] = ()
) -> Callable[..., PyTree]: ...


def register_rule(
    target: str | Callable[..., PyTree], rule: str, *, reduce: Iterable[str] = (), whole: Iterable[str] = ()
) -> Callable[..., PyTree] | None:
    """Say along which dimensions an op that Shardwright cannot see into may be split.

    Args:
        target: the name of a custom call that takes its shapes from its buffers, as those of `jax.ffi` do. Or a
            function of arrays, such as one that calls a Pallas kernel: then use the returned function in its place.
        rule: a term for each operand and result, as in "b i k, k j -> b i j". "(a b)" is one dimension of two factors,
            and "..." any number of dimensions. A factor can be split if every result and some operand has it.
        reduce: the factors that the op sums over. Splitting one leaves a partial sum.
        whole: factors that must not be split.
    """
    factors = notation.parse(rule, reduce, whole)
    if callable(target):
        return with_rule(target, factors)
    if _PALLAS.fullmatch(target):
        raise ShardingError(f'"{target}" runs a kernel that is compiled for one shape. Register the function instead.')
    USER_RULES[target] = factors
    return None


def check_rule(function: Callable[..., PyTree], *args: Any, mesh: MeshLike, tolerance: float | None = None) -> int:
    """Test the rules that `register_rule` gave to the custom calls in `function`.

    It runs `function(*args)` once for every way in which a rule lets its call be split over `mesh`, and returns how
    many ways there were. One that gives other values than a single device raises a `ShardingError`. `tolerance` is as
    in `check`.
    """
    planned = jit(function, mesh=mesh, method="propagate", strict=True).plan(*args)._planned
    settings = planned.settings
    driver = Driver(planned.compilation.job)
    usual = driver.assign().options
    expected = jax.tree.leaves(jax.jit(function)(*args))

    def error_with(position: int, option: Option) -> float:
        options = list(usual)
        options[position] = option
        forced = Planned(driver.finish(Assignment(options)), settings, planned.caller)
        results = Plan(forced, planned.caller).run(*jax.tree.leaves(args))
        return max(difference(got, want, tolerance) or 0 for got, want in zip(results, expected, strict=True))

    count = 0
    for position, site in enumerate(driver.graph.sites):
        if site.op.name != "stablehlo.custom_call":
            continue
        for option in all_options(site.kind.op, site.kind.rules[0], settings.mesh, settings.mesh.axes):
            count += 1
            if error := error_with(position, option):
                raise _wrong_rule(site.op, option, error)
    if not count:
        raise ShardingError("The function has no custom call with a rule. Call what register_rule returned.")
    return count


def _wrong_rule(op: Op, option: Option, error: float) -> ShardingError:
    operands = " and ".join(f'"{sharding}"' for sharding in option.operands)
    results = " and ".join(f'"{sharding}"' for sharding in option.results)
    return ShardingError(
        f"{op.location()}: the rule of {call_target(op)} lets it take {operands} and give {results}, but then a result "
        f"is off by {error:.2g} of its largest value. Keep that factor whole."
    )
