"""Find the first op at which a plan parts from the same program with nothing split.

A *probe* is the program up to some op, with the values made so far as its results.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardwright.api.agreement import difference
from shardwright.api.planned import Planned
from shardwright.core.ir import Op, Program, Region, Value
from shardwright.core.ir.loops import body_of, carries_of
from shardwright.core.ir.program import LOOPS
from shardwright.core.partitioner.partition import partition
from shardwright.core.passes import Debugging, Recorder
from shardwright.core.planner.boundary import Port
from shardwright.core.planner.decisions import Assignment, Decisions, decide
from shardwright.core.rules import Option, Placement, unsplit
from shardwright.core.rules.options import closest_option
from shardwright.jax_runtime.convention import Convention
from shardwright.jax_runtime.runner import DeviceProgram, Runner
from shardwright.stablehlo.write import write

# What one probe hands out at most. XLA takes long to compile a program with many results.
_PROBE_BYTES = 1 << 28
_PROBE_VALUES = 256


class Difference(NamedTuple):
    op: Op
    error: float  # as a share of the largest value


def first_difference(planned: Planned, arrays: Sequence[object], tolerance: float | None) -> Difference | None:
    """None if no single op differs by more than `tolerance`."""
    return _Prober(planned, arrays, tolerance).search((), planned.compilation.job.program.body.ops)


class _Prober:
    def __init__(self, planned: Planned, arrays: Sequence[object], tolerance: float | None) -> None:
        self.planned = planned
        self.arrays = arrays
        self.tolerance = tolerance
        self.job = planned.compilation.job
        graph = planned.compilation.graph
        machine = self.job.options.machine
        whole = [closest_option(site.kind.op, site.kind.rules[0], machine.mesh, []) for site in graph.sites]
        # Without the plan's stores, which would drop the tiles that a probe hands out.
        self.split = decide(graph, Assignment(planned.compilation.assignment.options), machine)
        self.whole = decide(graph, Assignment([option for option in whole if option]), machine)
        self.loop_entries: list[Op] = []

    def search(self, before: tuple[Op, ...], ops: Sequence[Op]) -> Difference | None:
        """Among `ops`, which run after `before`."""
        for batch in self._batches(ops):
            so_far = (*before, *ops[: max(batch.values()) + 1])
            ours = self._probe(self.split, so_far, list(batch))
            theirs = self._probe(self.whole, so_far, list(batch))
            for position, got, want in zip(batch.values(), ours, theirs, strict=True):
                if error := difference(got, want, self.tolerance):
                    op = ops[position]
                    inside = self._search_first_trip((*before, *ops[:position]), op) if op.name in LOOPS else None
                    return inside or Difference(op, error)
        return None

    def _search_first_trip(self, before: tuple[Op, ...], loop: Op) -> Difference | None:
        body = body_of(loop)
        starts = [(carry.init, carry.argument) for carry in carries_of(loop)]
        if loop.name == "sw.scan":
            starts.append((loop.operands[0], body.args[0]))
        entries = [Op("stablehlo.reshape", (init,), (argument,)) for init, argument in starts]
        self.loop_entries += entries
        return self.search((*before, *entries), body.ops)

    def _batches(self, ops: Sequence[Op]) -> Iterator[dict[Value, int]]:
        """The planned tensors, each with the position of its op."""
        batch: dict[Value, int] = {}
        size = 0.0
        for position, op in enumerate(ops):
            for value in op.results:
                if value in self.split.shardings and value.type.is_tensor:
                    batch[value] = position
                    size += value.type.bytes
            if size > _PROBE_BYTES or len(batch) >= _PROBE_VALUES:
                yield batch
                batch = {}
                size = 0.0
        if batch:
            yield batch

    def _probe(self, decisions: Decisions, ops: tuple[Op, ...], values: list[Value]) -> Sequence[object]:
        job = self.job
        machine = job.options.machine
        shardings = decisions.shardings
        options = dict(decisions.options)
        for entry in self.loop_entries:
            same = (shardings[entry.result],)
            options[entry] = Option(unsplit(entry), Placement(()), same, same)
        ins = [Port(arg.type, shardings[arg]) for arg in job.program.body.args]
        outs = [Port(value.type, shardings[value].reduced()) for value in values]
        decisions = replace(decisions, options=options, results=[port.sharding for port in outs])
        program = Program(Region(job.program.body.args, ops, tuple(values)), "probe", job.program.functions)
        local = partition(program, decisions, job.dialect.builder(machine))
        text = write(Recorder(Debugging(), "probe").run(job.dialect.lowerings(machine.target), local), machine.mesh)
        own = self.planned.caller.convention
        settings = self.planned.settings
        convention = Convention(own.ins, callbacks=own.callbacks)
        probe = DeviceProgram("checked", lambda: text, settings.platform, ins, outs, convention=convention)
        runner = Runner(probe, settings.devices)
        return runner.run(runner.place(self.arrays))
