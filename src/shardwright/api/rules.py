"""Rules for users' own custom calls and kernels."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import jax

from shardwright.api.agreement import difference
from shardwright.api.jit import jit
from shardwright.api.plan import Plan
from shardwright.api.planned import Planned
from shardwright.core.compile import Driver
from shardwright.core.errors import ShardingError
from shardwright.core.planner.decisions import Assignment
from shardwright.core.rules.options import all_options
from shardwright.jax_runtime.kernels import with_rule
from shardwright.stablehlo.rules import notation
from shardwright.stablehlo.rules.custom import USER_RULES, target_of

_PALLAS = re.compile(r"tpu_custom_call|mosaic_gpu.*|.*\.triton")


def register_rule(
    target: str | Callable[..., Any], rule: str, *, reduce: Iterable[str] = (), whole: Iterable[str] = ()
) -> Any:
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


def check_rule(function: Callable[..., Any], *args: Any, mesh: Any, tolerance: float | None = None) -> int:
    """Run `function` under every option of each custom call in it, and compare with one device.

    Returns the number of options that were run. One that gives other values raises a `ShardingError`.
    """
    planned = jit(function, mesh=mesh, method="propagate", strict=True).plan(*args)._planned
    driver = Driver(planned.compilation.job)
    usual = driver.assign().options
    want = jax.tree.leaves(jax.jit(function)(*args))
    count = 0
    for s, site in enumerate(driver.graph.sites):
        if site.op.name != "stablehlo.custom_call":
            continue
        for option in all_options(site.kind.op, site.kind.rules[0], planned.settings.mesh, planned.settings.mesh.axes):
            count += 1
            forced = driver.finish(Assignment([*usual[:s], option, *usual[s + 1 :]]))
            got = Plan(Planned(forced, planned.settings, planned.caller), planned.caller).run(*jax.tree.leaves(args))
            if error := max(difference(*pair, tolerance) or 0 for pair in zip(got, want, strict=True)):
                operands, results = (" and ".join(f'"{s}"' for s in side) for side in option[2:])
                raise ShardingError(
                    f"{site.op.location()}: the rule of {target_of(site.op)} lets it take {operands} and give "
                    f"{results}, but then a result is off by {error:.2g} of its largest value. Keep that factor whole."
                )
    if not count:
        raise ShardingError("The function has no custom call with a rule. Call what register_rule returned.")
    return count
