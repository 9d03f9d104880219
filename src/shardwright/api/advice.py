"""Which promises cost most: lift each of the likeliest, and plan again.

A promise is a sharding constraint in the program, or the shardings given for a group of arguments or results.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

from shardwright.api.planned import DoesNotFit, Planned, plan_job
from shardwright.core.ir import Op, Source
from shardwright.core.ir.program import drop_constraints
from shardwright.core.job import Job
from shardwright.core.partitioner.cause import cause_of
from shardwright.core.passes import Debugging
from shardwright.core.planner.boundary import Boundary, tie_by_type
from shardwright.core.sharding import Constraint, Sharding
from shardwright.core.system.collector import without_collection
from shardwright.report.facts import Advice
from shardwright.report.layers import layer_pattern
from shardwright.report.names import file_and_line

_TRIED = 3  # of constraints, and of groups of arguments or results
_WORTH = 0.01  # the least share of the modelled time that is worth a change


class _Group(NamedTuple):
    """The arguments, or the results, whose names have one `pattern`."""

    is_result: bool
    pattern: str


_Promise = Source | _Group  # A constraint is known by its line.


def advise(planned: Planned, shardings_of: Callable[[Planned], tuple[object, object]]) -> list[Advice]:
    """The greatest saving first. `shardings_of` gives a plan's in and out shardings as users see them."""
    by_text = {}
    for promise in _suspects(planned):
        try:
            with without_collection():
                other = plan_job(_without(promise, planned), planned.settings, planned.caller)
        except DoesNotFit:
            continue
        line = promise if isinstance(promise, Source) else None
        text = (
            _describe_changes(planned, other)
            if line is None
            else f"drop the sharding constraint at {file_and_line(line)}"
        )
        seconds = planned.cost.seconds - other.cost.seconds
        if text and seconds > _WORTH * planned.cost.seconds:
            by_text[text] = Advice(text, seconds, planned.cost.bytes - other.cost.bytes, line, *shardings_of(other))
    return sorted(by_text.values(), key=lambda advice: -advice.seconds)


def _line(op: Op) -> Source:
    return op.location()._replace(scope="")


def _suspects(planned: Planned) -> list[_Promise]:
    """Promises are blamed for the exposed time of collectives that they stand at an end of. Bytes break ties."""
    promises, sizes = _promises(planned)
    blame: dict[_Promise, float] = defaultdict(float)
    for event, _ in planned.compilation.timeline.collectives:
        cause = cause_of(event.op)
        if cause.reshard:
            origin = planned.reasons.origin(cause.reshard.value)
            for end in (cause.op or cause.reshard.position, origin):
                if end in promises:
                    blame[promises[end]] += event.seconds
    ranked = sorted(sizes, key=lambda promise: (-blame[promise], -sizes[promise]))
    constraints = [promise for promise in ranked if isinstance(promise, Source)]
    groups = [promise for promise in ranked if isinstance(promise, _Group)]
    return [*constraints[:_TRIED], *groups[:_TRIED]]


def _promises(planned: Planned) -> tuple[dict[Hashable, _Promise], dict[_Promise, float]]:
    """The promise on each constraint op, value and position of a result that has one; and the bytes under each."""
    job = planned.compilation.job
    body = job.program.body
    promises: dict[Hashable, _Promise] = {}
    sizes: dict[_Promise, float] = defaultdict(float)
    for op in body.walk():
        if op.attr("constraint"):
            promises[op] = promises[op.result] = _line(op)
            sizes[_line(op)] += op.result.type.bytes
    for name, constraint, arg in zip(planned.caller.arguments, job.boundary.arguments, body.args, strict=True):
        if len(constraint.open) < arg.rank:
            promises[arg] = _Group(False, layer_pattern(name))
            sizes[promises[arg]] += arg.type.bytes
    for r, (name, constraint) in enumerate(zip(planned.caller.results, job.boundary.results, strict=True)):
        if len(constraint.open) < body.returns[r].rank:
            promises[r] = _Group(True, layer_pattern(name))
            sizes[promises[r]] += body.returns[r].type.bytes
    return promises, sizes


def _without(promise: _Promise, planned: Planned) -> Job:
    job = planned.job_as_written
    job = replace(job, options=replace(job.options, debugging=Debugging(verify=job.options.debugging.verify)))
    if isinstance(promise, _Group):
        return replace(job, boundary=_freed_boundary(promise, planned))
    body = drop_constraints(job.program.body, keep=lambda op: _line(op) != promise)
    return replace(job, program=job.program.with_body(body))


def _freed_boundary(group: _Group, planned: Planned) -> Boundary:
    """An argument and the result that is its next value change together, or a loop would reshard between steps."""
    job = planned.compilation.job
    body = job.program.body
    names = planned.caller.results if group.is_result else planned.caller.arguments
    members = {i for i, name in enumerate(names) if layer_pattern(name) == group.pattern}
    pairs = {i: r for i, r in _next_values(planned).items() if (r if group.is_result else i) in members}
    arguments = list(job.boundary.arguments)
    results = list(job.boundary.results)
    for i in pairs.keys() if group.is_result else members:
        arguments[i] = Constraint.free(planned.settings.mesh, body.args[i].rank)
    for r in members if group.is_result else pairs.values():
        results[r] = Constraint.free(planned.settings.mesh, body.returns[r].rank)
    return replace(job.boundary, arguments=arguments, results=results, alike=pairs)


def _next_values(planned: Planned) -> dict[int, int]:
    """Arguments, each with the result that replaces it, or that looks as if it did by its type, sharding and name."""
    job = planned.compilation.job
    boundary = job.boundary
    replaced = planned.compilation.graph.residence.replaced
    pairs = {}
    for i, r in tie_by_type(job.program.body, boundary, range(len(boundary.arguments))).pairs.items():
        is_alike = boundary.arguments[i] == boundary.results[r]
        if (
            is_alike
            and r not in replaced.values()
            and _same_path(planned.caller.arguments[i], planned.caller.results[r])
        ):
            pairs[i] = r
    return pairs | dict(replaced)


def _same_path(argument: str, result: str) -> bool:
    """Whether an argument lies in a tree, at a place that the result's name ends in."""
    path = re.search(r"[\[.].*", argument, re.DOTALL)
    return path is not None and result.endswith(path[0])


def _describe_changes(planned: Planned, other: Planned) -> str:
    """Those on the boundary, for the arguments and results whose promises were lifted."""
    old = planned.compilation.job.boundary
    new = other.compilation.job.boundary
    rows = zip(
        [*planned.caller.arguments, *planned.caller.results],
        [*old.arguments, *old.results],
        [*new.arguments, *new.results],
        planned.ins + planned.outs,
        other.ins + other.outs,
        strict=True,
    )
    changes: dict[tuple[Sharding, Sharding], list[str]] = defaultdict(list)
    for name, old_promise, new_promise, old_port, new_port in rows:
        if old_promise != new_promise and old_port != new_port:
            changes[old_port.sharding, new_port.sharding].append(name)
    return "; ".join(
        f"give {_list_names(names)} {_as_spec(after)} in place of {_as_spec(before)}"
        for (before, after), names in changes.items()
    )


def _list_names(names: list[str]) -> str:
    if len(names) <= 2:
        return " and ".join(names)
    return f"{' and '.join(dict.fromkeys(map(layer_pattern, names)))} ({len(names)} arrays)"


def _as_spec(sharding: Sharding) -> str:
    """As the user would write it: a PartitionSpec if one can say it, and else our own notation."""
    if sharding.partial or any(axis.size < axis.full for axis in sharding.axes):
        return f'"{sharding}"'
    return "P" + repr(tuple(sharding.to_spec())).replace("'", '"').replace(",)", ")")
