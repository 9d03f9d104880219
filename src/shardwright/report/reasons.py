"""Say, in the user's terms, why the partitioner wrote a collective.

A collective is part of a reshard, which takes a value from one sharding to another, or of an op's own local program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from shardwright.core.compile import Compilation
from shardwright.core.cost.timeline import estimate
from shardwright.core.ir import Op, Source, Value
from shardwright.core.ir.loops import READS_SLICE, SCANNED, Scan
from shardwright.core.partitioner.cause import Cause, Purpose, Reshard
from shardwright.core.reshard.route import find_route
from shardwright.core.rules import Option, Window, loops_of
from shardwright.core.rules.local import local_program
from shardwright.core.rules.options import closest_option
from shardwright.core.sharding import Axes, Sharding
from shardwright.report.names import BoundaryNames, file_and_line, op_title
from shardwright.report.units import format_bytes

# The ops whose result only shows the elements of their operand in another way, each with a word for that way.
_RELABELLINGS = {
    "transpose": "transposed",
    "reshape": "reshaped",
    "convert": "converted",
    "broadcast_in_dim": "broadcast",
}


def _axes_text(axes: Axes) -> str:
    return "*".join(map(str, axes))


def _dimension_name(d: int, rank: int) -> str:
    if rank == 1:
        return "its elements"
    if rank == 2:
        return "its columns" if d else "its rows"
    return f"dimension {d}"


def _describe_dimension(sharding: Sharding, d: int) -> str:
    axes = sharding.dims[d]
    state = f"split over {_axes_text(axes)}" if axes else "whole"
    return f"{_dimension_name(d, len(sharding.dims))} {state}"


def _describe_sharding(sharding: Sharding) -> str:
    """
    >>> _describe_sharding(Sharding.parse("x, _; sum y", "x=2, y=2"))
    'with its rows split over x and as a partial sum over y'
    """
    parts = []
    splits = [_describe_dimension(sharding, d) for d, axes in enumerate(sharding.dims) if axes]
    if splits:
        parts.append(f"with {', '.join(splits)}")
    if sharding.partial:
        parts.append(f"as a partial {sharding.reduction} over {_axes_text(sharding.partial)}")
    return " and ".join(parts) or "whole"


def _describe_change(source: Sharding, destination: Sharding) -> str:
    """
    >>> _describe_change(Sharding.parse("x, _; sum y", "x=2, y=2"), Sharding.parse("_, _", "x=2, y=2"))
    'the finished sum and its rows whole'
    """
    parts = []
    if not set(source.partial) <= set(destination.partial):
        parts.append(f"the finished {source.reduction}")
    for d, (old, new) in enumerate(zip(source.dims, destination.dims, strict=True)):
        if old != new:
            parts.append(_describe_dimension(destination, d))
    return " and ".join(parts) or f"it {_describe_sharding(destination)}"


class Reasons:
    """Names, lines and sentences for the values and the collectives of one compilation."""

    def __init__(self, compilation: Compilation, names: BoundaryNames) -> None:
        self._graph = compilation.graph
        self._decisions = compilation.decisions
        self._machine = compilation.job.options.machine
        self._builder = compilation.job.dialect.builder(self._machine)
        self._names = names
        self._argument_names = dict(zip(self._graph.body.args, names.arguments, strict=True))
        self._fallbacks = set(self._graph.fallbacks)
        scans = [Scan.of(op) for op in self._graph.body.walk() if op.name == "sw.scan"]
        self._stacked_from = {output.carry.result: output.slice for scan in scans for output in scan.outputs}
        self._sources: dict[Op, Source] = {}
        self._alternatives: dict[Hashable, str] = {}

    def origin(self, value: Value) -> tuple[Value, list[str]]:
        """The value that this one only relabels, and what was done to it since."""
        steps: list[str] = []
        while value not in self._argument_names:
            inner, how = self._relabelled(value)
            if inner is None or inner not in self._graph.definitions:
                break
            value = inner
            if how:
                steps.insert(0, how)
        return value, list(dict.fromkeys(steps))

    def name(self, value: Value) -> str:
        """Such as `w (transposed, f32[8,4])`."""
        origin, steps = self.origin(value)
        name = self._argument_names.get(origin) or f"the result of {self._describe_op(self._producer(origin))}"
        return f"{name} ({', '.join([*steps, str(value.type)])})"

    def source(self, cause: Cause) -> Source:
        """The line of the op that uses the value, or else the line that made it. For a store, the other way round."""
        reshard = cause.reshard
        producers = []
        if reshard and reshard.value not in self._argument_names:
            origin, _ = self.origin(reshard.value)
            producers = [self._producer(reshard.value), self._producer(origin)]
        is_store = reshard and reshard.purpose is Purpose.STORE
        for op in [*producers, cause.op] if is_store else [cause.op, *producers]:
            if op and self._source_of(op).file:
                return self._source_of(op)
        return self._names.home

    def explain(self, cause: Cause) -> str:
        """Why the collective with this cause is there."""
        if cause.reshard:
            reason = self._explain_reshard(cause.reshard, cause.op)
        else:
            assert cause.op
            reason = self._explain_local(cause.op)
        if cause.merged > 1:
            return f"{cause.merged} small ones travel as one. Of the largest: {reason}"
        return reason

    def _producer(self, value: Value) -> Op:
        return self._graph.producer(value).op

    def _source_of(self, op: Op) -> Source:
        if op not in self._sources:
            self._sources[op] = op.location()
        return self._sources[op]

    def _describe_op(self, op: Op) -> str:
        source = self._source_of(op)
        direction = "backward " if "transpose(jvp" in source.scope else ""
        return f"the {direction}{op_title(op)} at {file_and_line(source)}"

    def _relabelled(self, value: Value) -> tuple[Value | None, str]:
        """The value whose elements this one shows, if there is one, and a word for how."""
        if value in self._stacked_from:
            return self._stacked_from[value], "stacked"
        op = self._producer(value)
        if op.attr(SCANNED) == READS_SLICE:
            return op.operands[0], "sliced"
        if op.name == "sw.copy" and len(op.operands) == 1 and not op.attr("constraint"):
            return op.operands[0], ""
        how = _RELABELLINGS.get(op.name.removeprefix("stablehlo."))
        return (op.operands[0], how) if how else (None, "")

    def _describe_start(self, reshard: Reshard) -> str:
        if reshard.source != self._decisions.shardings[reshard.value]:
            verb = "is held"
        elif reshard.value in self._argument_names:
            verb = "arrives"
        else:
            verb = "comes"
        return f"{self.name(reshard.value)} {verb} {_describe_sharding(reshard.source)}"

    def _explain_reshard(self, reshard: Reshard, op: Op | None) -> str:
        """`op` uses the resharded value. It is None for a result of the program."""
        start = self._describe_start(reshard)
        end = _describe_sharding(reshard.destination)
        if reshard.purpose is Purpose.STORE:
            return f"{start}, and to fit the memory limit it waits for its next use {end}"
        user = self._describe_op(op) if op else self._names.results[reshard.position]
        if reshard.is_shared:
            return f"{start}; a copy {end} serves its users, {user} first"
        change = _describe_change(reshard.source, reshard.destination)
        if op is None:
            return f"{start}, and it leaves as {user}, which has {change}"
        if reshard.purpose is Purpose.RETURN or op not in self._decisions.options:
            return f"{start}, and {user} passes it on with {change}"
        if op in self._fallbacks:
            return f"{start}, and {user} has no sharding rule, so it needs {change}"
        if op.attr("constraint") or op.name == "sdy.manual_computation":
            return f"{start}, and {user} asks for {change}"
        key = id(self._decisions.options[op]), reshard.position, reshard.source  # Repeated layers share an option.
        if key not in self._alternatives:
            self._alternatives[key] = self._describe_alternative(op, reshard.position, reshard.source)
        return f"{start}, and {user} needs {change}{self._alternatives[key]}"

    def _describe_alternative(self, op: Op, position: int, source: Sharding) -> str:
        """A clause on what it would take to run `op` on one operand as it is, with all around it unchanged."""
        if source.partial:
            return ""
        chosen = self._decisions.options[op]
        rule = chosen.rule
        representative = (
            self._graph.producer(op.results[0]).kind.op if op.results else op
        )  # which the rule was made for
        hints = [(rule.operands[position], source)]
        hints += zip((*rule.operands, *rule.results), chosen.shardings, strict=True)
        other = closest_option(representative, rule, source.mesh, hints)
        if not other or other.operands[position] != source:
            return ""
        moved = self._reshard_bytes(op, position, chosen, other)
        if other.moves:
            local = local_program(self._builder, representative, other)
            for event, transfer in estimate(local, self._machine.hardware).collectives:
                moved[transfer.kind] += event.received_bytes
        costs = [f"{kind.replace('_', '-')} {format_bytes(amount)}" for kind, amount in sorted(moved.items()) if amount]
        if chosen.devices > other.devices:
            costs.append(f"give each device {chosen.devices / other.devices:.3g} times the work")
        if not costs:
            return ""
        splits_reduction = any(axes and loop.reduction and not chosen.axes[loop] for loop, axes in other.axes.items())
        how = "splitting the contraction" if splits_reduction and rule.flops else "leaving it as it is"
        return f"; {how} instead would {' and '.join(costs)}"

    def _reshard_bytes(self, op: Op, skipped: int, chosen: Option, other: Option) -> dict[str, float]:
        """By kind of collective: what it takes to run `op` under `other`, among values that lie as for `chosen`."""
        reshards = list(zip(op.operands, chosen.operands, other.operands, strict=True))
        del reshards[skipped]
        reshards += zip(op.results, other.results, chosen.results, strict=True)
        moved: dict[str, float] = defaultdict(float)
        for value, old, new in reshards:
            if value in self._decisions.shardings:
                for step in find_route(value.type, old, new, self._machine).steps:
                    moved[step.kind] += step.bytes
        return moved

    def _explain_local(self, op: Op) -> str:
        option = self._decisions.options.get(op)
        the_op = self._describe_op(op)
        if option is None or op.name == "sdy.manual_computation" or op.attr("sw.hosted"):
            return f"it is written in {the_op}"
        if option.rule.overlaps:
            return f"{the_op} runs as a {option.rule.strategy}, to hide the transfer behind its compute"
        for value, indices, sharding in zip(op.operands, option.rule.operands, option.operands, strict=True):
            for d, (index, axes) in enumerate(zip(indices, sharding.dims, strict=True)):
                if axes and any(loop.moves and option.axes.get(loop) for loop in loops_of(index)):
                    name = self.name(value) if value in self._decisions.shardings else f"a constant ({value.type})"
                    need = "needs elements from beyond each tile" if isinstance(index, Window) else "works along it"
                    return f"{name} has {_describe_dimension(sharding, d)}, and {the_op} {need}"
        result = _describe_sharding(option.results[0]) if option.results else "once"
        return f"{the_op} gives its result {result}, and its devices must exchange parts of it to agree"
