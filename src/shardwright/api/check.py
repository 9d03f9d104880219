"""Run a plan beside the function on one device, and find the first op at which they part."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.api.agreement import difference
from shardwright.api.jit import planned
from shardwright.api.plan import Plan
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Program, Region, Value
from shardwright.core.partitioner.partition import partition
from shardwright.core.planner.decisions import Choices, Picks, choices
from shardwright.core.rules.options import Option, option
from shardwright.core.rules.rule import unsplit
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import raw
from shardwright.jax_runtime.convention import Convention
from shardwright.jax_runtime.embed import Runner
from shardwright.jax_runtime.uneven import value_of
from shardwright.report.names import title
from shardwright.stablehlo.write import write

# How many bytes of intermediate values one run hands out.
_PROBED = 1 << 28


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
    got = _run(plan, lambda: plan._body.text(False), plan._body.ins, plan._body.outs, arrays)
    for name, ours, theirs in zip(plan._caller.results, got, _unsplit(plan, flat, leaves), strict=True):
        if error := difference(ours, theirs, tolerance):
            found = _first(
                plan,
                choices(plan._draft.job.graph, Picks(plan._draft.picks.options), plan._settings.hardware),
                (),
                plan._draft.job.program.body.ops,
                arrays,
                tolerance,
            )
            cause = "No single op differs by that much, so the error builds up over many."
            if found:
                cause = (
                    f"The first op that differs is the {title(found[0])} at {found[0].location()}, by {found[1]:.2g}."
                )
            raise ShardingError(
                f"{name} differs from the result on one device by {error:.2g} of its largest value. {cause} "
                "If sums in another order can explain that, raise `tolerance`; if the op has your own rule, test it "
                "with sw.check_rule; otherwise please report it."
            )


def _unsplit(plan: Plan, flat: Callable[..., Any], leaves: list[Any]) -> list[Any]:
    """A function that names the mesh must run on it. Without its constraints, every device then does all the work."""
    mesh, ops = plan._settings.devices, plan._draft.job.program.body.walk()
    alone = not any(op.attr("constraint") or op.name == "sdy.manual_computation" for op in ops)
    alone = alone and not mesh.explicit_axes  # Those stay in an array's type, also on one device.
    where = mesh.local_devices[0] if alone else NamedSharding(mesh, PartitionSpec())
    with jax.set_mesh(None if alone else mesh):
        leaves = jax.device_put(leaves, where)
        traced = jax.jit(lambda *leaves: raw(jax.tree.leaves(flat(*leaves)))).trace(*leaves)
        return private.lower(traced, plan.platform, private.without_constraints()).compile()(*leaves)


def _run(plan: Plan, text: Callable[[], str], ins: Any, outs: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    own = plan._caller.convention
    convention = own if outs is plan._body.outs else Convention(own.ins, callbacks=own.callbacks)
    runner = Runner("checked", text, plan._settings.devices, plan.platform, ins, outs, (), convention)
    return runner.run(runner.place(arrays))


def _first(
    plan: Plan, chosen: Choices, before: tuple[Op, ...], ops: Sequence[Op], arrays: list[Any], tolerance: float | None
) -> tuple[Op, float] | None:
    """Among `ops`, which run after `before`. The reference is the same program with nothing split."""
    job, body = plan._draft.job, plan._draft.job.program.body
    whole = [
        option(s.kind.op, r, plan.mesh, ((),) * (len(r.loops) + 1)) for s in job.graph.sites for r in s.kind.rules[:1]
    ]
    variants = chosen, choices(job.graph, Picks([o for o in whole if o]), plan._settings.hardware)

    def probe(variant: Choices, ops: Sequence[Op], values: list[Value]) -> Sequence[Any]:
        entering = {
            op: Option(unsplit(op), (), *[(variant.made[op.result],)] * 2) for op in before if op.attr("sw.entering")
        }
        variant = variant._replace(
            options=variant.options | entering, results=[variant.made[v].reduced() for v in values]
        )
        program = Program(Region(body.args, (*before, *ops), tuple(values)), "probe", job.program.functions)
        ins, outs = [(v.type, variant.made[v]) for v in body.args], zip(values, variant.results, strict=True)
        local = partition(program, variant, plan.mesh, plan._settings.hardware)
        return _run(plan, lambda: write(local, plan.mesh), ins, [(v.type, s) for v, s in outs], arrays)

    for batch in _batches(
        [(i, v) for i, op in enumerate(ops) for v in op.results if v in chosen.made and v.type.is_tensor]
    ):
        runs = [probe(variant, ops[: batch[-1][0] + 1], [v for _, v in batch]) for variant in variants]
        for (i, _), ours, theirs in zip(batch, *runs, strict=True):
            if error := difference(ours, theirs, tolerance):
                op, inner = ops[i], None
                if op.name == "stablehlo.while":  # Look at its first trip.
                    trip = op.regions[1]
                    starts = zip(op.operands, trip.args, strict=True)
                    entry = [Op("stablehlo.reshape", (v,), (arg,), (("sw.entering", True),)) for v, arg in starts]
                    inner = _first(plan, chosen, (*before, *ops[:i], *entry), trip.ops, arrays, tolerance)
                return inner or (op, error)
    return None


def _batches(values: list[tuple[int, Value]]) -> Iterator[list[tuple[int, Value]]]:
    batch, size = [], 0.0
    for i, value in values:
        batch.append((i, value))
        if (size := size + value.type.bytes) > _PROBED or len(batch) == 256:
            yield batch
            batch, size = [], 0.0
    if batch:
        yield batch
