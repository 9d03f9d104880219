"""What the ops of a per-device program cost on the device itself: their flops, and their traffic through memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from shardwright.core.cost import prices
from shardwright.core.ir import Op, Region
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.rules import Rule, rules_for
from shardwright.core.target import Hardware

# An op without a rule is taken to be cheap, and to be fused with a neighbour as often as not.
_UNKNOWN_WRITES = 0.5


class Kernel(NamedTuple):
    """One run of an op. It takes the sum of the two times."""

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


class KernelCosts:
    """Those who estimate many programs for one machine can share one of these, as a cache."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._by_signature: dict[Hashable, Kernel] = {}

    def of_region(self, region: Region) -> dict[Op, Kernel]:
        """For each op directly in `region` that takes any time there. A collective has the copies that it needs."""
        kernels = {}
        for op in region.ops:
            if transfers_of(op):
                kernels[op] = Kernel(0, 0, prices.memory_seconds(self.hardware, _transposed_bytes(op)))
            elif op.operands and op.results and op.name not in CONTROL_FLOW:
                kernels[op] = self._of_op(op)
        return kernels

    def _of_op(self, op: Op) -> Kernel:
        signature = op.signature()
        if signature not in self._by_signature:
            flops, touched = _work_of(op)
            compute_s = prices.compute_seconds(self.hardware, flops)
            self._by_signature[signature] = Kernel(flops, compute_s, prices.memory_seconds(self.hardware, touched))
        return self._by_signature[signature]


def _work_of(op: Op) -> tuple[float, float]:
    """Its flops, and its bytes through memory."""
    result_bytes = [value.type.bytes for value in op.results]
    rules = rules_for(op)
    if not rules:
        return 0, _UNKNOWN_WRITES * sum(result_bytes)
    operand_bytes = [value.type.bytes for value in op.operands]
    return rules[0].flops, touched_bytes(rules[0], operand_bytes, result_bytes)


def _transposed_bytes(collective: Op) -> float:
    """The memory traffic of the copies that bring the dimensions of a collective to the front."""
    larger = max(collective.operands + collective.results, key=lambda value: value.type.size)
    dims = {collective.attr(name, 0) for name in ("dim", "split", "concat")}
    copies = sum(math.prod(larger.shape[:dim]) > 1 for dim in dims)
    return prices.TRANSPOSE_PASSES * larger.type.bytes * copies
