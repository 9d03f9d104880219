"""Say, in the user's terms, why the partitioner wrote a collective.

A collective is part of a reshard, which takes a value from one sharding to another, or of an op's own local program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from shardwright.core.compilation import Compilation
from shardwright.core.cost.timeline import estimate
from shardwright.core.fit.seeds import RING
from shardwright.core.ir import Op, Source, Value
from shardwright.core.ir.collectives import TRANSFERS
from shardwright.core.ir.loops import INDEPENDENT
from shardwright.core.ir.manual import FROM_MANUAL, SUMMED_AT, TO_MANUAL
from shardwright.core.partitioner.cause import Cause, Purpose, Reshard
from shardwright.core.reshard.route import find_route
from shardwright.core.rules import Option, Window, loops_of
from shardwright.core.rules.local import local_program
from shardwright.core.rules.options import closest_option
from shardwright.core.sharding import Axes, Sharding
from shardwright.report.explain import NO_STRATEGY
from shardwright.report.lineage import Lineage
from shardwright.report.names import BoundaryNames, axes_text, file_and_line, op_title
from shardwright.report.scopes import direction, user_scope
from shardwright.report.units import format_bytes
from shardwright.report.unsplittable import Blame


def _dimension_name(d: int, rank: int) -> str:
    if rank == 1:
        return "its elements"
    if rank == 2:
        return "its columns" if d else "its rows"
    return f"dimension {d}"


def _describe_dimension(sharding: Sharding, d: int) -> str:
    axes = sharding.dims[d]
    state = f"split over {axes_text(axes)}" if axes else "whole"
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
        parts.append(f"as a partial {sharding.reduction} over {axes_text(sharding.partial)}")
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


def _describe_place(source: Source, said: str = "") -> str:
    scope = user_scope(source.scope)
    words = [f"at {file_and_line(source)}"] if source.file else []
    if scope and f"`{scope}`" not in said:
        words.append(f"in `{scope}`")
    return " ".join(words)


def _overlap(first: Axes, second: Axes) -> bool:
    return any(one.clashes(other) for one in first for other in second)


class _Exchanged(NamedTuple):
    """An operand of which an op's own local program sends parts along some dimensions."""

    value: Value
    sharding: Sharding
    dims: list[int]
    is_halo: bool


class Reasons:
    """Names, lines and sentences for the values and the collectives of one compilation."""

    def __init__(self, compilation: Compilation, names: BoundaryNames) -> None:
        self._graph = compilation.graph
        self._decisions = compilation.decisions
        self._machine = compilation.job.options.machine
        self._builder = compilation.job.dialect.builder(self._machine)
        self._names = names
        self._lineage = Lineage(self._graph, names)
        self._blame = Blame(self._graph, self._decisions)
        self._fallbacks = set(self._graph.fallbacks)
        self._sources: dict[Op, Source] = {}
        self._value_names: dict[Value, str] = {}
        self._alternatives: dict[Hashable, str] = {}

    def origin(self, value: Value) -> Value:
        """The value that this one only relabels."""
        origin, _ = self._lineage.origin(value)
        return origin

    def short_name(self, value: Value) -> str:
        """The argument or the op that the value comes from."""
        origin = self.origin(value)
        if origin in self._lineage.arguments:
            return self._lineage.arguments[origin]
        op = self._lineage.producer(origin)
        if self._lineage.is_carry(origin):
            return f"the carry of {self.describe_op(op, 'loop')}"
        return f"the result of {self.describe_op(op)}"

    def name(self, value: Value) -> str:
        """Such as `w (transposed, f32[8,4])`."""
        if value not in self._value_names:
            _, steps = self._lineage.origin(value)
            notes = filter(None, [*steps, str(value.type), self._parameter_note(value)])
            self._value_names[value] = f"{self.short_name(value)} ({', '.join(notes)})"
        return self._value_names[value]

    def describe_op(self, op: Op, title: str = "", said: str = "") -> str:
        """Such as "the backward matmul at model.py:12 in `layers_3/mlp`". A scope that was just `said` is left out."""
        source = self.source_of(op)
        words = ["the", direction(source.scope), title or op_title(op), _describe_place(source, said)]
        return " ".join(filter(None, words))

    def source_of(self, op: Op) -> Source:
        if op not in self._sources:
            self._sources[op] = op.location()
        return self._sources[op]

    def source(self, cause: Cause) -> Source:
        """The line of the op that uses the value, or else the line that made it. For a store, the other way round."""
        reshard = cause.reshard
        if cause.inner and not reshard and cause().file:
            return cause()
        if reshard and (written := self._written_sum(reshard)):
            return written
        producers = []
        if reshard and reshard.value not in self._lineage.arguments:
            producers = [self._lineage.producer(value) for value in (reshard.value, self.origin(reshard.value))]
        is_store = reshard and reshard.purpose is Purpose.STORE
        for op in [*producers, cause.op] if is_store else [cause.op, *producers]:
            if op and self.source_of(op).file:
                return self.source_of(op)
        return self._names.home

    def _written_sum(self, reshard: Reshard) -> Source | None:
        """Where the user wrote the sum that this reshard finishes, at the end of a `shard_map`."""
        op = self._graph.producer(reshard.value).op
        lines = op.attr(SUMMED_AT, ()) if reshard.source.partial else ()
        return dict(zip(op.results, lines, strict=False)).get(reshard.value)

    def explain(self, cause: Cause, axes: Axes) -> str:
        """Why the collective over `axes` with this cause is there. Its figures are for one run."""
        if cause.reshard:
            reason = self._explain_reshard(cause.reshard, cause.op)
            reason += self._describe_missing_strategy(cause.reshard)
            if written := self._written_sum(cause.reshard):
                reason = f"the sum is written {_describe_place(written)}: {reason}"
        else:
            assert cause.op
            reason = self._explain_local(cause.op, axes, cause())
        if cause.half is not None:
            reason = f"For one of two halves of the batch, which take turns. Of the whole: {reason}"
        if cause.merged > 1:
            return f"{cause.merged} small ones travel as one. Of the largest: {reason}"
        return reason

    def subject(self, cause: Cause, axes: Axes) -> tuple[Value, list[Sharding]] | None:
        """The value that a collective is about, with its sharding; or with two, if it is resharded."""
        if cause.reshard:
            return cause.reshard.value, [cause.reshard.source, cause.reshard.destination]
        op = cause.op
        if op is None or op not in self._decisions.options:
            return None
        option = self._decisions.options[op]
        exchanged = _find_exchanged(op, option, axes)
        if exchanged and exchanged.value in self._decisions.shardings:
            return exchanged.value, [exchanged.sharding]
        for value, sharding in zip(op.operands + op.results, option.shardings, strict=True):
            if value in self._decisions.shardings and _overlap(sharding.axes, axes):
                return value, [sharding]
        return None

    def _parameter_note(self, value: Value) -> str:
        """What ties a computed value to a path in the user's trees."""
        origin = self.origin(value)
        if origin in self._lineage.arguments:
            return ""
        op = self._lineage.producer(origin)
        if parameter := self._lineage.parameter_in(origin):
            return f"from {parameter}"
        is_gradient = direction(self.source_of(op).scope) == "backward"
        if is_gradient and (result := self._lineage.result_reached_by(value)):
            return f"for {result}"
        if self._lineage.is_carry(origin):
            first = op.operands[0]
            name = self._lineage.arguments.get(first) or self._lineage.parameter_in(first)
            return f"at first {name}" if name else ""
        parameter = self._lineage.parameter_read_by(op)
        return f"made with {parameter}" if parameter else ""

    def _describe_user(self, op: Op, value: Value) -> str:
        """The op, and the parameter to which it applies `value`, unless the value's own name has a path."""
        has_path = self._lineage.parameter_in(value) or self._parameter_note(value)
        parameter = "" if has_path else self._lineage.parameter_read_by(op)
        return self.describe_op(op, said=self.name(value)) + (f" (with {parameter})" if parameter else "")

    def _describe_start(self, reshard: Reshard) -> str:
        if reshard.source != self._decisions.shardings[reshard.value]:
            verb = "is held"
        elif reshard.value in self._lineage.arguments:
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
        user = self._describe_user(op, reshard.value) if op else self._names.results[reshard.position]
        if reshard.is_shared:
            return f"{start}; a copy {end} serves its users, {user} first"
        change = _describe_change(reshard.source, reshard.destination)
        if op is None:
            return f"{start}, and it leaves as {user}, which has {change}"
        if reshard.purpose is Purpose.RETURN or op not in self._decisions.options:
            return f"{start}, and {user} passes it on with {change}"
        if op in self._fallbacks:
            why = self._decisions.options[op].rule.fallback or "has no sharding rule"
            return f"{start}, and {user} {why}, so it needs {change}"
        if op.attr("constraint") or op.name in ("sdy.manual_computation", TO_MANUAL):
            return f"{start}, and {user} asks for {change}"
        key = id(self._decisions.options[op]), reshard.position, reshard.source  # Repeated layers share an option.
        if key not in self._alternatives:
            self._alternatives[key] = self._describe_alternative(op, reshard.position, reshard.source)
        return f"{start}, and {user} needs {change}{self._alternatives[key]}"

    def _describe_missing_strategy(self, reshard: Reshard) -> str:
        """A last clause, which `explain` repeats by itself."""
        found = self._blame.find(reshard) if reshard.purpose is not Purpose.STORE else None
        if not found:
            return ""
        dimension = _dimension_name(found.dim, found.operand.rank)
        split = f"{found.operand.type} with {dimension} split over {axes_text(found.axes)}"
        return f"; {self.describe_op(found.op)} {NO_STRATEGY} {split}"

    def _describe_alternative(self, op: Op, position: int, source: Sharding) -> str:
        """A clause on what it would take to run `op` on one operand as it is, with all around it unchanged."""
        if source.partial or op.name == FROM_MANUAL:
            return ""
        chosen = self._decisions.options[op]
        rule = chosen.rule
        # The rule was made for the first op of this kind.
        representative = self._graph.producer(op.results[0]).kind.op if op.results else op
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

    def _explain_local(self, op: Op, axes: Axes, source: Source) -> str:
        """`source` is that of the collective itself, which may lie in a region of `op`."""
        option = self._decisions.options.get(op)
        the_op = self.describe_op(op)
        if op.attr(INDEPENDENT):
            return f"the body of {the_op} communicates, so its devices must agree on when their rows are done"
        if option is None or op.name == "sdy.manual_computation" or op.attr("sw.hosted"):
            place = _describe_place(source)
            if place == _describe_place(self.source_of(op)):
                return f"it is written in {the_op}"
            return f"it is written {place}, inside {self.describe_op(op, said=place)}"
        if op.name == "sw.reorder":
            return (
                f"{op.attr('role')} {op.attr('position')} has its tiles on the devices in another order than the mesh"
            )
        if op.name == "sw.pass_on":
            return f"each stage of {the_op} passes a microbatch to its neighbour"
        if op.attr(TRANSFERS):
            return f"it is written {_describe_place(source)}"
        if op.attr(RING):
            return f"{the_op} passes each tile on to the next device, so that none holds them all"
        if option.rule.overlaps:
            return f"{the_op} runs as a {option.rule.strategy}, to hide the transfer behind its compute"
        if exchanged := _find_exchanged(op, option, axes):
            value = exchanged.value
            name = self.name(value) if value in self._decisions.shardings else f"a constant ({value.type})"
            splits = " and ".join(_describe_dimension(exchanged.sharding, d) for d in exchanged.dims)
            need = "needs elements from beyond each tile" if exchanged.is_halo else "works along it"
            need = option.rule.sends or need
            return f"{name} has {splits}, and {self.describe_op(op, said=name)} {need}"
        result = _describe_sharding(option.results[0]) if option.results else "once"
        return f"{the_op} gives its result {result}, and its devices must exchange parts of it to agree"


def _find_exchanged(op: Op, option: Option, axes: Axes) -> _Exchanged | None:
    """The first operand that `axes` split along a dimension on which the op needs other devices' elements."""
    moving = {loop for loop, placed in option.axes.items() if placed and loop.moves}
    for value, indices, sharding in zip(op.operands, option.rule.operands, option.operands, strict=True):
        dims = [d for d, split in enumerate(sharding.dims) if _overlap(split, axes)]
        dims = [d for d in dims if not moving.isdisjoint(loops_of(indices[d]))]
        if dims:
            return _Exchanged(value, sharding, dims, isinstance(indices[dims[0]], Window))
    return None
