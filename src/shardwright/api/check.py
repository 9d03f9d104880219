"""`sw.check`: run a plan beside the function on one device, and find the first op at which they part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.api.agreement import difference
from shardwright.api.boundary import PyTree
from shardwright.api.first_difference import first_difference
from shardwright.api.jit import plan_call
from shardwright.api.plan import Plan
from shardwright.api.unconstrained import UnconstrainedPlan
from shardwright.core.errors import ShardingError
from shardwright.core.ir.manual import MANUAL
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import to_tensors
from shardwright.jax_runtime.runner import DeviceProgram, Runner
from shardwright.jax_runtime.uneven import value_of
from shardwright.report.names import op_title


def check(step: Callable[..., PyTree], /, *args: Any, tolerance: float | None = None, **kwargs: Any) -> None:
    """Run `step`, which `sw.jit` returned, on these arguments: once on the mesh, and once with nothing split.

    Raises a `ShardingError` that names the first op to differ, unless every replica of every result is what the
    function gives on one device. Errors count against each array's largest value. The default `tolerance` is the square
    root of the element type's precision, and integers must be equal. Donated arguments are not consumed.
    """
    call = plan_call(step, args, kwargs)
    if not call.has_only_arrays:
        raise ShardingError("check runs the function, so it needs arrays and not their shapes.")
    plan = call.plan
    leaves = list(map(value_of, call.leaves))
    arrays = to_tensors([*plan._caller.constants, *leaves])
    ours = _run_without_donation(plan, arrays)
    theirs = _run_unsplit(plan, call.function, leaves)
    for name, got, want in zip(plan._caller.results, ours, theirs, strict=True):
        if error := difference(got, want, tolerance):
            raise ShardingError(
                f"{name} differs from the result on one device by {error:.2g} of its largest value. "
                f"{_describe_cause(plan, arrays, tolerance)} "
                "If sums in another order can explain that, raise `tolerance`; if the op has your own rule, test it "
                "with sw.check_rule; otherwise please report it."
            )


def _describe_cause(plan: Plan, arrays: Sequence[object], tolerance: float | None) -> str:
    first = first_difference(plan._planned, arrays, tolerance)
    if not first and plan.pipelines:
        return (
            "No single op differs by that much because it is split. The error builds up over many, or comes from the "
            "microbatches of a pipeline: compare a plan with stages=False."
        )
    if not first and plan._planned.compilation.job.unfitted:
        return (
            "No single op differs by that much because it is split. The error builds up over many, or comes from what "
            "was done to fit the memory limit: compare a plan with recompute=False and blocks=False."
        )
    if not first:
        return "No single op differs by that much, so the error builds up over many."
    return f"The first op that differs is the {op_title(first.op)} at {first.op.location()}, by {first.error:.2g}."


def _run_without_donation(plan: Plan, arrays: Sequence[object]) -> Sequence[object]:
    body = plan._body
    text = partial(body.text, alone=False)
    devices = plan._settings.devices
    program = DeviceProgram("checked", text, plan.platform, body.ins, body.outs, convention=plan._caller.convention)
    runner = Runner(program, devices)
    return runner.run(runner.place(arrays))


def _run_unsplit(plan: Plan, function: Callable[..., PyTree], leaves: list[jax.Array]) -> Sequence[object]:
    """A function that names the mesh must run on it. Without its constraints, every device then does all the work."""
    mesh = plan._settings.devices
    ops = plan._planned.job_as_written.program.body.walk()
    names_the_mesh = any(op.attr("constraint") or op.name in ("sdy.manual_computation", MANUAL) for op in ops)
    names_the_mesh |= isinstance(plan, UnconstrainedPlan) and bool(plan.constraints)
    needs_mesh = names_the_mesh or mesh.explicit_axes  # Those stay in an array's type, also on one device.
    where = NamedSharding(mesh, PartitionSpec()) if needs_mesh else mesh.local_devices[0]
    with jax.set_mesh(mesh if needs_mesh else None):
        leaves = jax.device_put(leaves, where)
        traced = jax.jit(lambda *leaves: to_tensors(jax.tree.leaves(function(*leaves)))).trace(*leaves)
        return private.lower(traced, plan.platform, private.without_constraints()).compile()(*leaves)
