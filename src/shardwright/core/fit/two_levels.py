"""Cut a long pair of scans into two levels, so that recomputation can keep a carry only for each *run* of trips.

Each scan becomes an outer one over runs, and an inner one over the trips of a run. With runs of about the square root
of the trips, what is stacked shrinks by half that root, for one more forward pass.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.fit.builder import FitBuilder
from shardwright.core.fit.ops import producers_in
from shardwright.core.fit.scan_pairs import Pair, indices_by_trip, replace_pair, rewrite_pairs
from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import BOUNDS, TRIPS, Scan, StackedOutput, body_of, carries_of

_MIN_RUN = 3  # and the fewest runs. With fewer, hardly anything is saved


class _Runs(NamedTuple):
    """How a scan's trips are cut, and whether they go through its stacks from the end."""

    runs: int
    length: int
    descends: bool


def in_two_levels(region: Region, b: FitBuilder) -> Region:
    def rewrite(around: Region, pair: Pair) -> Region:
        trips = pair.forward.attr(TRIPS)
        lengths = [length for length in range(_MIN_RUN, trips // _MIN_RUN + 1) if trips % length == 0]
        written = indices_by_trip(pair.forward, b)[pair.indices[0]]
        read = indices_by_trip(pair.backward, b)[pair.backward_index]
        descends = bool(written[0])
        if not lengths or not np.array_equal(written, np.arange(trips)[:: -1 if descends else 1]):
            return around
        if not np.array_equal(read, written[::-1]):
            return around
        length = min(lengths, key=lambda length: abs(length - math.sqrt(trips)))
        forward = b.nested()
        stacks = _add_forward(forward, pair, _Runs(trips // length, length, descends))
        backward = b.nested()
        _add_backward(backward, pair, _Runs(trips // length, length, not descends), stacks)
        return replace_pair(around, pair, forward.ops, backward.ops)

    return rewrite_pairs(region, rewrite, b)


class _Nest:
    """The builders and the counters of the two loops that take the place of `scan`."""

    def __init__(self, b: FitBuilder, scan: Op, runs: _Runs) -> None:
        b.location = scan.location
        self.b = b
        self.outer = b.nested()
        self.inner = b.nested()
        self._scan = scan
        self._runs = runs
        self._type = body_of(scan).args[0].type
        self._run = Value(self._type)
        self._trip = Value(self._type)
        start, _, step = (int(bound.known or 0) for bound in scan.operands[:BOUNDS])
        first = _affine(self.inner, self._run, step * runs.length, start)
        self.counter = self.inner.combine(first, _affine(self.inner, self._trip, step, 0), "sum")
        self.run_index = _affine(self.outer, self._run, -1, runs.runs - 1) if runs.descends else self._run
        self.trip_index = _affine(self.inner, self._trip, -1, runs.length - 1) if runs.descends else self._trip

    def close_inner(self, args: Sequence[Value], inits: Sequence[Value], nexts: Sequence[Value]) -> Sequence[Value]:
        body = Region((self._trip, *args), tuple(self.inner.ops), tuple(nexts))
        body = without_dead_ops(body.renamed({body_of(self._scan).args[0]: self.counter}))
        return self._emit(self.outer, self._runs.length, inits, body, [Value(init.type) for init in inits])

    def close_outer(
        self, args: Sequence[Value], inits: Sequence[Value], nexts: Sequence[Value], results: Sequence[Value]
    ) -> None:
        self._emit(
            self.b, self._runs.runs, inits, Region((self._run, *args), tuple(self.outer.ops), tuple(nexts)), results
        )

    def _emit(
        self, b: FitBuilder, trips: int, inits: Sequence[Value], body: Region, results: Sequence[Value]
    ) -> Sequence[Value]:
        bounds = [b.full(bound, self._type) for bound in (0, trips, 1)]
        attrs = self._scan.attrs_with(**{TRIPS: trips})
        b.ops.append(Op("sw.scan", (*bounds, *inits), tuple(results), attrs, (body,), b.location))
        return results


def _affine(b: FitBuilder, x: Value, scale: int, offset: int) -> Value:
    return b.combine(b.combine(x, b.full(scale, x.type), "product"), b.full(offset, x.type), "sum")


def _add_forward(b: FitBuilder, pair: Pair, runs: _Runs) -> dict[Value, Value]:
    """Each run stacks its own slices, and the outer loop stacks those. Gives the new stack for each old one."""
    scan = pair.forward
    body = body_of(scan)
    writes = producers_in(body)
    outputs = [output for output in Scan.of(scan).outputs if _fills_its_stack(output, writes[output.carry.next], pair)]
    stacked = {output.carry for output in outputs}
    carries = [carry for carry in carries_of(scan) if carry not in stacked]
    nest = _Nest(b, scan, runs)

    nest.inner.ops += body.ops
    own = [Value(_stack_type(output, runs.length)) for output in outputs]
    slices = [nest.inner.reshape(output.slice, output.slice.shape[1:]) for output in outputs]
    written = [nest.inner.write_slice(*both, nest.trip_index) for both in zip(own, slices, strict=True)]
    entering = [Value(carry.argument.type) for carry in carries]
    results = nest.close_inner(
        [*(carry.argument for carry in carries), *own],
        [*entering, *(nest.outer.full(0, stack.type) for stack in own)],
        [*(carry.next for carry in carries), *written],
    )

    stacks = [Value(_stack_type(output, runs.runs, runs.length)) for output in outputs]
    of_one_run = results[len(carries) :]
    written = [nest.outer.write_slice(*both, nest.run_index) for both in zip(stacks, of_one_run, strict=True)]
    finished = {output.carry.result: Value(stack.type) for output, stack in zip(outputs, stacks, strict=True)}
    nest.close_outer(
        [*entering, *stacks],
        [*(carry.init for carry in carries), *(b.full(0, stack.type) for stack in stacks)],
        [*results[: len(carries)], *written],
        [*(carry.result for carry in carries), *finished.values()],
    )
    for old, new in finished.items():
        b.reshape(new, old.shape)
        b.ops[-1] = b.ops[-1].with_results([old])
    return finished


def _fills_its_stack(output: StackedOutput, write: Op, pair: Pair) -> bool:
    has_all_slices = output.carry.result.shape == (pair.forward.attr(TRIPS), *output.slice.shape[1:])
    return has_all_slices and write.operands[2] in pair.indices and not write.attr("sw.views")


def _stack_type(output: StackedOutput, *sizes: int) -> Type:
    return output.slice.type.with_shape((*sizes, *output.slice.shape[1:]))


def _add_backward(b: FitBuilder, pair: Pair, runs: _Runs, stacks: dict[Value, Value]) -> None:
    scan = pair.backward
    carries = carries_of(scan)
    nest = _Nest(b, scan, runs)
    reads = {read for residual in pair.residuals for read in residual.reads}
    slices = {}
    for residual in pair.residuals:
        stack = stacks[residual.output.carry.result]
        of_one_run = nest.outer.read_slice(b.op("sw.copy", (stack,), stack.type), nest.run_index)
        piece = nest.inner.read_slice(nest.outer.op("sw.copy", (of_one_run,), of_one_run.type), nest.trip_index)
        slices.update({read.result: nest.inner.reshape(piece, read.result.shape) for read in residual.reads})
    body = body_of(scan)
    body = body.with_ops(op for op in body.ops if op not in reads).renamed(slices)
    nest.inner.ops += body.ops
    entering = [Value(carry.argument.type) for carry in carries]
    results = nest.close_inner(body.args[1:], entering, body.returns)
    nest.close_outer(entering, [carry.init for carry in carries], results, scan.results)
