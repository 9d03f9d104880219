"""Which promises cost most: lift each of the likeliest, and plan again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardwright.api.boundary import tied
from shardwright.api.draft import Draft, cause_of
from shardwright.core.compile import DoesNotFit, Job
from shardwright.core.ir import Op, Source
from shardwright.core.ir.program import with_constraints
from shardwright.core.sharding import Constraint, Sharding
from shardwright.core.system.collector import without_collection
from shardwright.report.facts import Advice, pattern
from shardwright.report.reasons import place

_TRIED = 3  # of constraints, and of groups of arguments or results
_WORTH = 0.01  # the least share of the modelled time that is worth a change

Promise = tuple[str, Any]  # "constraint" and a line, or "argument" or "result" and a pattern of names


def advise(draft: Draft, shown: Callable[[Draft], tuple[Any, Any]]) -> list[Advice]:
    """`shown` gives a draft's shardings as users see them."""
    found = []
    for kind, key in _suspects(draft):
        with without_collection():
            job = _lifted(draft.job, kind, key)
            try:
                other = job.plan()
            except DoesNotFit:
                continue
        seconds, bytes = draft.cost.seconds - other.cost.seconds, draft.cost.bytes - other.cost.bytes
        text = f"drop the sharding constraint at {place(key)}" if kind == "constraint" else _changes(draft, other)
        if text and seconds > _WORTH * draft.cost.seconds:
            found.append(Advice(text, seconds, bytes, key if kind == "constraint" else None, *shown(other)))
    return sorted({advice.text: advice for advice in found}.values(), key=lambda advice: -advice.seconds)


def _line(op: Op) -> Source:
    return op.location()._replace(scope="")


def _suspects(draft: Draft) -> Iterator[Promise]:
    """Promises are blamed for the collectives that they stand at either end of. The size of a value breaks ties."""
    job, reasons, caller = draft.job, draft.reasons, draft.job.caller
    blame: dict[Promise, float] = defaultdict(float)
    makers: dict[Any, Promise] = {}
    for op in job.program.body.walk():
        if op.attr("constraint"):
            makers[op] = makers[op.result] = "constraint", _line(op)
            blame[makers[op]] += op.result.type.bytes * 1e-30
    sides = ("argument", caller.arguments, job.ins, draft.ins), ("result", caller.results, job.outs, draft.outs)
    for side, names, promises, ports in sides:
        for i, (name, promise, (type, _)) in enumerate(zip(names, promises, ports, strict=True)):
            if len(promise.open) < type.rank:
                key = makers[job.program.body.args[i] if side == "argument" else i] = side, pattern(name)
                blame[key] += type.bytes * 1e-30
    for work in draft.work:
        if work.kind and (cause := cause_of(work.op)).value:
            for end in (cause.op or cause.position, reasons.origin(cause.value)[0]):
                if end in makers:
                    blame[makers[end]] += work.seconds(job.settings.hardware)
    ranked = sorted(blame, key=lambda promise: -blame[promise])
    for inner in (True, False):
        yield from [promise for promise in ranked if (promise[0] == "constraint") == inner][:_TRIED]


def _lifted(job: Job, kind: str, key: Any) -> Job:
    if kind == "constraint":
        program = replace(job.program, body=with_constraints(job.program.body, lambda op: _line(op) != key))
        return Job(program, job.ins, job.outs, job.donated, job.settings, job.caller)
    ins, outs, body, mesh = list(job.ins), list(job.outs), job.program.body, job.settings.mesh
    # An argument and the result that looks like its next value change together, or a loop would reshard between steps.
    pairs = tied(ins, outs, [v.type for v in body.args], [v.type for v in body.returns], range(len(ins))).ties
    pairs = {
        i: r for i, r in pairs.items() if ins[i] == outs[r] and _path(job.caller.arguments[i], job.caller.results[r])
    }
    pairs = {i: r for i, r in pairs.items() if r not in job.graph.replaced.values()} | job.graph.replaced
    names = job.caller.arguments if kind == "argument" else job.caller.results
    picked = {i for i, name in enumerate(names) if pattern(name) == key}
    pairs = {i: r for i, r in pairs.items() if (i if kind == "argument" else r) in picked}
    for i in {*pairs, *(picked if kind == "argument" else ())}:
        ins[i] = Constraint.free(mesh, body.args[i].rank)
    for r in {*pairs.values(), *(picked if kind == "result" else ())}:
        outs[r] = Constraint.free(mesh, body.returns[r].rank)
    return Job(job.program, ins, outs, job.donated, job.settings, job.caller, pairs)


def _path(argument: str, result: str) -> bool:
    """Whether an argument lies in a tree, at a place that the result's name ends in."""
    path = argument[min((i for i, c in enumerate(argument) if c in "[."), default=len(argument)) :]
    return bool(path) and result.endswith(path)


def _spec(sharding: Sharding) -> str:
    if sharding.partial or any(axis.size < axis.full for axis in sharding.axes):
        return f'"{sharding}"'
    return "P" + repr(tuple(sharding.to_spec())).replace("'", '"').replace(",)", ")")


def _changes(draft: Draft, other: Draft) -> str:
    job, names = other.job, [*draft.job.caller.arguments, *draft.job.caller.results]
    promises = zip([*draft.job.ins, *draft.job.outs], [*job.ins, *job.outs], strict=True)
    groups: dict[tuple[Sharding, Sharding], list[str]] = defaultdict(list)
    for name, (was, now), (_, old), (_, new) in zip(
        names, promises, draft.ins + draft.outs, other.ins + other.outs, strict=True
    ):
        if was != now and old != new:
            groups[old, new].append(name)
    parts = []
    for (old, new), changed in groups.items():
        shown = changed if len(changed) <= 2 else list(dict.fromkeys(map(pattern, changed)))
        count = f" ({len(changed)} arrays)" * (len(changed) > 2)
        parts.append(f"give {' and '.join(shown)}{count} {_spec(new)} in place of {_spec(old)}")
    return "; ".join(parts)
