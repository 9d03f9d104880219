"""Pairs of scans: a *forward* one that stacks values, and a *backward* one that reads the stacks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from shardwright.core.fit.builder import FitBuilder
from shardwright.core.fit.ops import producers_in, users_in
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import BOUNDS, READS_SLICE, SCANNED, TRIPS, Scan, StackedOutput, body_of


class Residual(NamedTuple):
    """A stack that only the backward scan reads."""

    output: StackedOutput
    reads: list[Op]


class Pair(NamedTuple):
    """
    Attributes:
        indices: the values of the forward body that equal the index at which it writes.
        backward_index: the one at which the backward body reads.
    """

    forward: Op
    backward: Op
    residuals: list[Residual]
    indices: list[Value]
    backward_index: Value


def rewrite_pairs(region: Region, rewrite: Callable[[Region, Pair], Region], b: FitBuilder) -> Region:
    """`rewrite` gets each pair, at any depth, with the region that it lies in. It keeps the other scans' results."""
    region = region.with_ops(op.map_control_flow(lambda inner: rewrite_pairs(inner, rewrite, b)) for op in region.ops)
    for results in [set(op.results) for op in region.ops if op.name == "sw.scan" and op.attr(TRIPS)]:
        forward = next((op for op in region.ops if op.name == "sw.scan" and not results.isdisjoint(op.results)), None)
        if forward and (pair := find_pair(region, forward, b)):
            region = rewrite(region, pair)
    return region


def replace_pair(region: Region, pair: Pair, forward: list[Op], backward: list[Op]) -> Region:
    """With other ops in the place of each scan, and without the copies by which the residuals entered the second."""
    dropped = {residual.output.carry.result for residual in pair.residuals}
    ops = []
    for op in region.ops:
        if op is pair.forward or op is pair.backward:
            ops += forward if op is pair.forward else backward
        elif dropped.isdisjoint(op.operands):
            ops.append(op)
        else:
            dropped.update(op.results)
    return without_dead_ops(region.with_ops(ops))


def find_pair(region: Region, forward: Op, b: FitBuilder) -> Pair | None:
    """With the first scan that reads residuals. They are written in one order, and read in one."""
    users = users_in(region)
    writes = producers_in(body_of(forward))
    found: list[tuple[Op, Residual, Value]] = []
    for output in Scan.of(forward).outputs:
        stack, reader = _only_reader(output.carry.result, users, region)
        if reader and stack.shape == (forward.attr(TRIPS), *output.slice.shape[1:]):
            reads = [op for op in body_of(reader).ops if stack in op.inputs]
            reads_slices = all(op.attr(SCANNED) == READS_SLICE and op.result.type == output.slice.type for op in reads)
            if (
                reads
                and reads_slices
                and stack not in body_of(reader).returns
                and _are_plain(reads, writes[output.carry.next])
            ):
                found.append((reader, Residual(output, reads), writes[output.carry.next].operands[2]))
    if not found:
        return None
    backward, first, first_index = found[0]
    writing = _equal_to(first_index, indices_by_trip(forward, b), forward.attr(TRIPS), covers=True)
    reading = _equal_to(first.reads[0].operands[1], indices_by_trip(backward, b), forward.attr(TRIPS), covers=False)
    residuals = [
        residual
        for reader, residual, index in found
        if reader is backward and index in writing and all(op.operands[1] in reading for op in residual.reads)
    ]
    return Pair(forward, backward, residuals, writing, reading[0]) if residuals else None


def _are_plain(reads: list[Op], write: Op) -> bool:
    """Whether none of them sees its array through a view."""
    return not any(op.attr("sw.views") for op in (*reads, write))


def _equal_to(index: Value, indices: dict[Value, np.ndarray], slices: int, covers: bool) -> list[Value]:
    """The values that equal `index` in every trip. Empty unless that lies in the stack, and if it must, `covers` it."""
    own = indices.get(index)
    if own is None or own.min() < 0 or own.max() >= slices or (covers and len(np.unique(own)) < slices):
        return []
    return [value for value, other in indices.items() if value.type == index.type and np.array_equal(other, own)]


def _only_reader(stack: Value, users: dict[Value, list[Op]], region: Region) -> tuple[Value, Op | None]:
    """The stack as it enters a scan, and that scan, if nothing else has a use for it."""
    while len(users[stack]) == 1 and stack not in region.returns:
        (user,) = users[stack]
        if user.name == "sw.scan" and stack not in user.operands and user.attr(TRIPS):
            return stack, user
        if user.name != "sw.copy" or user.attrs:
            break
        stack = user.result
    return stack, None


def indices_by_trip(
    scan: Op, b: FitBuilder, given: Mapping[Value, np.ndarray] | None = None
) -> dict[Value, np.ndarray]:
    """What each scalar that the counter decides is in each trip. That may be `given` for some carries."""
    start, _, step = (value.known for value in scan.operands[:BOUNDS])
    if start is None or step is None:
        return {}
    body = body_of(scan)
    indices = {body.args[0]: int(start) + int(step) * np.arange(scan.attr(TRIPS)), **(given or {})}
    for op in body.ops:
        if op.name == "sw.barrier":  # Recomputation may start at an index.
            pairs = zip(op.operands, op.results, strict=True)
            indices.update({result: indices[operand] for operand, result in pairs if operand in indices})
        elif not indices.keys().isdisjoint(op.operands) and (found := b.evaluate(op, indices)) is not None:
            indices[op.result] = found
    return indices
