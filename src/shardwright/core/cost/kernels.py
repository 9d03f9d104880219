"""What the ops of a per-device program cost on the device itself: their flops, and their traffic through memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.cost import prices
from shardwright.core.cost.arithmetic import arithmetic_seconds
from shardwright.core.cost.fusion import traffic_of
from shardwright.core.ir import Op, Region, traits
from shardwright.core.ir.collectives import COLLECTIVES, transfers_of
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.rules import Rule, rules_for
from shardwright.core.target import Hardware
from shardwright.core.target.hardware import Chip

# An op without a rule is taken to be cheap, and to be fused with a neighbour as often as not.
_UNKNOWN_WRITES = 0.5


class Kernel(NamedTuple):
    """One run of an op. It takes the sum of the two times, so `memory_s` has only what the arithmetic does not hide."""

    flops: float
    compute_s: float
    memory_s: float

    @property
    def seconds(self) -> float:
        return self.compute_s + self.memory_s


def touched_bytes(rule: Rule, operand_bytes: Sequence[float], result_bytes: Sequence[float]) -> float:
    """What an op moves through memory, given the sizes of its tiles."""
    read = sum([share * size for share, size in zip(rule.reads, operand_bytes, strict=False)])
    return read + rule.writes * sum(result_bytes)


class _Work(NamedTuple):
    """What an op's rule says of it."""

    flops: float
    compute_s: float
    touched_bytes: float
    stated_bytes: float = 0.0
    target_bytes: float = 0.0  # the part of `touched_bytes` that makes the target of an update in place


class KernelCosts:
    """Those who estimate many programs for one machine can share one of these, as a cache."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._by_signature: dict[Hashable, _Work] = {}

    def of_region(self, region: Region) -> dict[Op, Kernel]:
        """For each op directly in `region` that takes any time there. A collective has the copies that it needs."""
        chip = self.hardware.chip
        kernels = self._fused(region, chip) if chip else self._op_by_op(region)
        for op in region.ops:
            if transfers_of(op):
                kernels[op] = Kernel(0, 0, prices.transpose_seconds(self.hardware, self._transposed_bytes(op)))
        return kernels

    def scratch_bytes(self, op: Op) -> float:
        """What an op holds only while it runs: a matmul's workspace, or the transposed copy that a collective needs."""
        if op.name in traits.CONVERTS_OPERANDS and self.hardware.chip:
            return self.hardware.chip.workspace_bytes
        return self._transposed_bytes(op, is_stack_copied=True) if op.name in COLLECTIVES else 0.0

    def _op_by_op(self, region: Region) -> dict[Op, Kernel]:
        kernels = {}
        for op in region.ops:
            if op.operands and op.results and op.name not in CONTROL_FLOW and not transfers_of(op):
                work = self._work_of(op)
                is_target_made = work.target_bytes and op.operands[0] in region.args
                touched = work.touched_bytes - work.target_bytes if is_target_made else work.touched_bytes
                kernels[op] = Kernel(work.flops, work.compute_s, prices.memory_seconds(self.hardware, touched))
        return kernels

    def _fused(self, region: Region, chip: Chip) -> dict[Op, Kernel]:
        kernels = {}
        for op, traffic in traffic_of(region, chip.fuses_matmuls).items():
            if traffic.launches:
                kernels[op] = self._launched(op, traffic.bytes)
            else:
                kernels[op] = Kernel(0, 0, prices.memory_seconds(self.hardware, traffic.bytes))
        return kernels

    def _launched(self, op: Op, touched: float) -> Kernel:
        if op.name in traits.ELEMENTWISE or op.name in traits.COPIES_ELEMENTS or op.name in traits.REDUCES:
            return Kernel(0, 0, prices.kernel_seconds(self.hardware, 0, touched))
        work = self._work_of(op)
        if op.name not in traits.CONVERTS_OPERANDS:  # A sort, say, passes over its operands many times.
            touched = work.stated_bytes or max(touched, work.touched_bytes - work.target_bytes)
        seconds = prices.kernel_seconds(self.hardware, work.compute_s, touched)
        return Kernel(work.flops, work.compute_s, seconds - work.compute_s)

    def _work_of(self, op: Op) -> _Work:
        signature = op.signature()
        work = self._by_signature.get(signature)
        if work is None:
            work = self._by_signature[signature] = self._work_by_rule(op)
        return work

    def _work_by_rule(self, op: Op) -> _Work:
        result_bytes = [value.type.bytes for value in op.results]
        rules = rules_for(op)
        if not rules:
            return _Work(0, 0.0, _UNKNOWN_WRITES * sum(result_bytes))
        rule = rules[0]
        operands = [value.type for value in op.operands]
        compute_s = arithmetic_seconds(self.hardware, op, rule, rule.flops, operands)
        touched = touched_bytes(rule, [type.bytes for type in operands], result_bytes)
        target_bytes = rule.writes * sum(result_bytes) if op.name in traits.UPDATES_IN_PLACE else 0.0
        return _Work(rule.flops, compute_s, touched, rule.stated_bytes, target_bytes)

    def _transposed_bytes(self, collective: Op, is_stack_copied: bool = False) -> float:
        """What is copied to bring the dimensions of a collective to the front.

        The last one can be laid out first instead. In a stack of matrices, a loop or a batched matmul may undo that.
        """
        larger = max(collective.operands + collective.results, key=lambda value: value.type.size)
        dims = {collective.attr(name) for name in ("dim", "split", "concat")}
        if dims <= {0, None}:
            return 0
        along = np.array([dim in dims for dim in range(larger.rank)])
        if is_stack_copied and along[-1] and sum([size > 1 for size in larger.shape]) > 2:
            along[1:] = True
        return larger.type.bytes * int(prices.transposes(self.hardware, larger.shape, along))
