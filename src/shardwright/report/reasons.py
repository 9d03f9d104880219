"""Say, in the user's terms, why the partitioner wrote a collective."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable

from shardwright.core.compile import Compilation
from shardwright.core.cost.timeline import estimate
from shardwright.core.ir import Op, Source, Value
from shardwright.core.ir.loops import READS_SLICE, SCANNED, Scan
from shardwright.core.partitioner.cause import Cause, Purpose
from shardwright.core.reshard.route import find_route
from shardwright.core.rules import Option, Window, loops_of
from shardwright.core.rules.local import local_program
from shardwright.core.rules.options import closest_option
from shardwright.core.sharding import Axes, Sharding
from shardwright.report.names import BoundaryNames, title
from shardwright.report.units import size

_ALTERED = {"transpose": "transposed", "reshape": "reshaped", "convert": "converted", "broadcast_in_dim": "broadcast"}


def place(source: Source) -> str:
    return f"{os.path.basename(source.file)}:{source.line}" if source.file else str(source)


def _over(axes: Axes) -> str:
    return "*".join(map(str, axes))


def _dimension(d: int, rank: int) -> str:
    return ("its rows", "its columns")[d] if rank == 2 else "its elements" if rank == 1 else f"dimension {d}"


def lies(sharding: Sharding) -> str:
    """
    >>> lies(Sharding.parse("x, _; sum y", "x=2, y=2"))
    'with its rows split over x and as a partial sum over y'
    """
    rank = len(sharding.dims)
    splits = [f"{_dimension(d, rank)} split over {_over(axes)}" for d, axes in enumerate(sharding.dims) if axes]
    parts = [f"with {', '.join(splits)}"] * bool(splits)
    parts += [f"as a partial {sharding.reduction} over {_over(sharding.partial)}"] * bool(sharding.partial)
    return " and ".join(parts) or "whole"


def _changes(source: Sharding, target: Sharding) -> str:
    parts = [f"the finished {source.reduction}"] * (not set(source.partial) <= set(target.partial))
    for d, (old, new) in enumerate(zip(source.dims, target.dims, strict=True)):
        if old != new:
            parts.append(f"{_dimension(d, len(source.dims))} {f'split over {_over(new)}' if new else 'whole'}")
    return " and ".join(parts) or f"it {lies(target)}"


class Reasons:
    """Call it with the cause of a collective."""

    def __init__(self, compilation: Compilation, names: BoundaryNames) -> None:
        self.graph = compilation.graph
        self.decisions = compilation.decisions
        self.machine = compilation.job.options.machine
        self.builder = compilation.job.dialect.builder(self.machine)
        self.names = dict(zip(self.graph.body.args, names.arguments, strict=True))
        self.results = names.results
        self.home = names.home
        self.fallbacks = set(self.graph.fallbacks)
        scans = [Scan.of(op) for op in self.graph.body.walk() if op.name == "sw.scan"]
        self._slices = {output.carry.result: output.slice for scan in scans for output in scan.outputs}
        self._sources: dict[Op, Source] = {}
        self._instead: dict[Hashable, str] = {}

    def _maker(self, value: Value) -> Op:
        return self.graph.producer(value).op

    def line(self, op: Op) -> Source:
        if op not in self._sources:
            self._sources[op] = op.location()
        return self._sources[op]

    def at(self, op: Op) -> str:
        line = self.line(op)
        return f"the {'backward ' * ('transpose(jvp' in line.scope)}{title(op)} at {place(line)}"

    def origin(self, value: Value) -> tuple[Value, list[str]]:
        """The value that this one only relabels, and what was done to it since."""
        done: list[str] = []
        while value not in self.names:
            inner, how = self._relabelled(value)
            if inner is None or inner not in self.graph.definitions:
                break
            value = inner
            done = [how, *done] if how else done
        return value, list(dict.fromkeys(done))

    def _relabelled(self, value: Value) -> tuple[Value | None, str]:
        """The value whose elements this one shows, if there is one, and a word for how."""
        if value in self._slices:
            return self._slices[value], "stacked"
        op = self._maker(value)
        if op.attr(SCANNED) == READS_SLICE:
            return op.operands[0], "sliced"
        if op.name == "sw.copy" and len(op.operands) == 1 and not op.attr("constraint"):
            return op.operands[0], ""
        how = _ALTERED.get(op.name.removeprefix("stablehlo."))
        return (op.operands[0], how) if how else (None, "")

    def name(self, value: Value) -> str:
        root, done = self.origin(value)
        name = self.names.get(root) or f"the result of {self.at(self._maker(root))}"
        return f"{name} ({', '.join([*done, str(value.type)])})"

    def source(self, cause: Cause) -> Source:
        """The user's line, or else the line that made the value."""
        reshard = cause.reshard
        ops = [cause.op] if cause.op and not (reshard and reshard.purpose is Purpose.STORE) else []
        if reshard and reshard.value not in self.names:
            ops += [self._maker(reshard.value), self._maker(self.origin(reshard.value)[0])]
        return next((found for op in [*ops, cause.op] if op and (found := self.line(op)).file), self.home)

    def __call__(self, cause: Cause) -> str:
        return f"{cause.merged} small ones travel as one. Of the largest: " * (cause.merged > 1) + self._single(cause)

    def _single(self, cause: Cause) -> str:
        op = cause.op
        if cause.reshard is None:
            assert op
            return self._local(op)
        value, source, target, purpose, index, is_shared, _ = cause.reshard
        verb = "is held" if source != self.decisions.shardings[value] else "arrives" if value in self.names else "comes"
        first, changes = f"{self.name(value)} {verb} {lies(source)}", _changes(source, target)
        if purpose is Purpose.STORE:
            return f"{first}, and to fit the memory limit it waits for its next use {lies(target)}"
        user = self.at(op) if op else self.results[index]
        if is_shared:
            return f"{first}; a copy {lies(target)} serves its users, {user} first"
        if op is None:
            return f"{first}, and it leaves as {user}, which has {changes}"
        if purpose is Purpose.RETURN or op not in self.decisions.options:
            return f"{first}, and {user} passes it on with {changes}"
        if op in self.fallbacks:
            return f"{first}, and {user} has no sharding rule, so it needs {changes}"
        if op.attr("constraint") or op.name == "sdy.manual_computation":
            return f"{first}, and {user} asks for {changes}"
        return f"{first}, and {user} needs {changes}{self._otherwise(op, index, source)}"

    def _otherwise(self, op: Op, index: int, source: Sharding) -> str:
        """What it would take to run `op` on the operand as it is, with all around it unchanged."""
        option = self.decisions.options[op]
        if (key := (id(option), index, source)) not in self._instead:
            self._instead[key] = "" if source.partial else self._compared(op, option, index, source)
        return self._instead[key]

    def _compared(self, op: Op, option: Option, index: int, source: Sharding) -> str:
        rule, like = option.rule, self.graph.producer(op.results[0]).kind.op if op.results else op
        hints = zip((*rule.operands, *rule.results), option.operands + option.results, strict=True)
        other = closest_option(like, rule, source.mesh, [(rule.operands[index], source), *hints])
        if not other or other.operands[index] != source:
            return ""
        moved: dict[str, float] = defaultdict(float)
        ends = [*zip(op.operands, option.operands, other.operands, strict=True)]
        ends += zip(op.results, other.results, option.results, strict=True)
        for i, (value, old, new) in enumerate(ends):
            for step in (
                find_route(value.type, old, new, self.machine).steps
                if i != index and value in self.decisions.shardings
                else ()
            ):
                moved[step.kind] += step.bytes
        if other.moves:
            local = local_program(self.builder, like, other)
            for event, transfer in estimate(local, self.machine.hardware).collectives:
                moved[transfer.kind] += event.received_bytes
        costs = [f"{kind.replace('_', '-')} {size(amount)}" for kind, amount in sorted(moved.items()) if amount]
        devices = [option.devices, other.devices]
        costs += [f"give each device {devices[0] / devices[1]:.3g} times the work"] * (devices[0] > devices[1])
        contracts = any(axes and loop.reduction and not option.axes[loop] for loop, axes in other.axes.items())
        how = "splitting the contraction" if contracts and rule.flops else "leaving it as it is"
        return f"; {how} instead would {' and '.join(costs)}" if costs else ""

    def _local(self, op: Op) -> str:
        option = self.decisions.options.get(op)
        if option is None or op.name == "sdy.manual_computation" or op.attr("sw.hosted"):
            return f"it is written in {self.at(op)}"
        if option.rule.overlaps:
            return f"{self.at(op)} runs as a {option.rule.strategy}, to hide the transfer behind its compute"
        for value, tensor, sharding in zip(op.operands, option.rule.operands, option.operands, strict=True):
            for d, (index, axes) in enumerate(zip(tensor, sharding.dims, strict=True)):
                if axes and any(loop.moves and option.axes.get(loop) for loop in loops_of(index)):
                    name = self.name(value) if value in self.decisions.shardings else f"a constant ({value.type})"
                    need = "needs elements from beyond each tile" if isinstance(index, Window) else "works along it"
                    return f"{name} has {_dimension(d, value.rank)} split over {_over(axes)}, and {self.at(op)} {need}"
        made = lies(option.results[0]) if option.results else "once"
        return f"{self.at(op)} gives its result {made}, and its devices must exchange parts of it to agree"
