"""The ops by which the stages of a pipeline differ, and talk. They stand in its manual region."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardwright.core.ir import Op, Table, Value, traits
from shardwright.core.rules import Rule, rule
from shardwright.core.rules.indices import parallel
from shardwright.stablehlo.device import Local


@rule("sw.stage")
def stage(op: Op) -> Rule:
    """The number of this device's stage in a pipeline, for nothing."""
    return Rule([], [[]], lambda local: [local.b.axis_index((local.op.attr("axis"),))])


@rule("sw.pass_on", traits=[traits.COPIES_ELEMENTS])
def pass_on(op: Op) -> Rule:
    """Every dimension: each device sends its tile to its neighbour in the next stage of a pipeline."""
    loops = parallel(op.result.shape)
    return Rule([loops], [loops], _emit_permute, writes=0)


def _emit_permute(local: Local) -> Sequence[Value]:
    op = local.op
    pairs = Table(_neighbours, (op.attr("axis").size, op.attr("step"), op.attr("wraps")))
    return [local.b.permute(local.tiles[0], (op.attr("axis"),), pairs)]


def _neighbours(stages: int, step: int, wraps: bool) -> np.ndarray:
    senders = np.arange(stages)
    receivers = senders + step
    pairs = np.stack([senders, receivers % stages], 1)
    return pairs if wraps else pairs[(receivers >= 0) & (receivers < stages)]
