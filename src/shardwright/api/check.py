"""Run a plan beside the function on one device, and find the first op at which they part."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.api.agreement import difference
from shardwright.api.first_difference import first_difference
from shardwright.api.jit import planned
from shardwright.api.plan import Plan
from shardwright.core.errors import ShardingError
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import raw
from shardwright.jax_runtime.embed import Runner
from shardwright.jax_runtime.uneven import value_of
from shardwright.report.names import title


def check(step: Any, /, *args: Any, tolerance: float | None = None, **kwargs: Any) -> None:
    """Raise a `ShardingError` unless every replica of every result is what the function gives on one device.

    Errors count against each array's largest value. The default `tolerance` is the square root of the element type's
    precision, and integers must be equal. Donated arguments are not consumed.
    """
    plan, flat, leaves = planned(step, args, kwargs)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise ShardingError("check runs the function, so it needs arrays and not their shapes.")
    leaves = list(map(value_of, leaves))
    arrays = raw([*plan._caller.constants, *leaves])
    body, devices = plan._body, plan._settings.devices
    text = partial(body.text, False)
    runner = Runner("checked", text, devices, plan.platform, body.ins, body.outs, (), plan._caller.convention)
    got = runner.run(runner.place(arrays))
    for name, ours, theirs in zip(plan._caller.results, got, _unsplit(plan, flat, leaves), strict=True):
        if error := difference(ours, theirs, tolerance):
            first = first_difference(plan._planned, arrays, tolerance)
            cause = "No single op differs by that much, so the error builds up over many."
            if first:
                where = f"the {title(first.op)} at {first.op.location()}"
                cause = f"The first op that differs is {where}, by {first.error:.2g}."
            raise ShardingError(
                f"{name} differs from the result on one device by {error:.2g} of its largest value. {cause} "
                "If sums in another order can explain that, raise `tolerance`; if the op has your own rule, test it "
                "with sw.check_rule; otherwise please report it."
            )


def _unsplit(plan: Plan, flat: Callable[..., Any], leaves: list[Any]) -> list[Any]:
    """A function that names the mesh must run on it. Without its constraints, every device then does all the work."""
    mesh, ops = plan._settings.devices, plan._planned.compilation.job.program.body.walk()
    alone = not any(op.attr("constraint") or op.name == "sdy.manual_computation" for op in ops)
    alone = alone and not mesh.explicit_axes  # Those stay in an array's type, also on one device.
    where = mesh.local_devices[0] if alone else NamedSharding(mesh, PartitionSpec())
    with jax.set_mesh(None if alone else mesh):
        leaves = jax.device_put(leaves, where)
        traced = jax.jit(lambda *leaves: raw(jax.tree.leaves(flat(*leaves)))).trace(*leaves)
        return private.lower(traced, plan.platform, private.without_constraints()).compile()(*leaves)
