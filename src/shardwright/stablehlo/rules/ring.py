"""Windowed matmuls: a ring of permutes, each of which runs beside a part of the product.

Such a strategy stands for an all-gather before a matmul, or a reduce-scatter after it. It moves as much, in more steps,
and so pays only where transfers overlap with compute.

One of the three tensors *travels* round the ring. The ring's axes split a loop that this tensor lacks, so the plain
rule would have it whole, or partial, along them. Here they also cut one of its dimensions into *pieces*.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Table, Type, Value
from shardwright.core.ir.collectives import OVERLAPS
from shardwright.core.ir.types import bits, is_float
from shardwright.core.rules import Loop, Rule
from shardwright.core.sharding import count
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.indexing import signed_index

MAX_STEPS = 16  # The ring is unrolled.

# Positions in a `Contraction`.
_LEFT, _RIGHT, _RESULT = range(3)


class Contraction(NamedTuple):
    """The loop of each dimension of a matmul's three tensors."""

    left: list[Loop]
    right: list[Loop]
    result: list[Loop]


def ring_rules(loops: Contraction, flops: float) -> Iterator[Rule]:
    """A rule for each tensor that could travel, each loop that it lacks, and each of its dimensions but the batch."""
    even = {loop: replace(loop, even=True) for loop in loops.left + loops.right}
    batch = set(loops.left).intersection(loops.right, loops.result)
    for traveller, own in enumerate(loops):
        lacking = [loop for loop in even if loop not in own and loop.size > 1]
        cuttable = [loop for loop in own if loop not in batch and loop.size > 1]
        for split in lacking:
            for cut in cuttable:
                yield _Ring(loops, traveller, split, cut, flops).rule(even)


class _Ring:
    """The ring's axes are on the loop `split`. The tensor at `traveller` is in pieces along the loop `cut`."""

    def __init__(self, loops: Contraction, traveller: int, split: Loop, cut: Loop, flops: float) -> None:
        self.loops = loops
        self.traveller = traveller
        self.split = split
        self.cut = cut
        self.flops = flops
        self.ring = Loop(split.size, even=True, moves=True)  # takes the place of `split`

    def rule(self, even: dict[Loop, Loop]) -> Rule:
        """`even` has a loop to take the place of each of the others. Nothing here is masked, so none may be padded."""
        new_loops = even | {self.split: self.ring, self.cut: Loop(self.cut.size, whole=True)}
        tensors = [[new_loops[loop] for loop in tensor] for tensor in self.loops]
        tensors[self.traveller][self._cut_dim(self.traveller)] = self.ring
        left, right, result = tensors
        if self.traveller == _RESULT:
            strategy = "windowed reduce-scatter"
            emit = self.emit_reduce_scatter
        else:
            strategy = "windowed all-gather"
            emit = self.emit_all_gather
        return Rule(
            [left, right], [result], emit, strategy, flops=self.flops, reads=(1, 1), allows=self.allows, overlaps=True
        )

    def allows(self, counts: dict[Loop, int]) -> bool:
        steps = counts.get(self.ring, 1)
        return 1 < steps <= MAX_STEPS and self.cut.size % steps == 0

    def emit_all_gather(self, local: Local) -> Sequence[Value]:
        """An operand goes round. Each piece of it gives a term of the result, or a block of it."""
        b = local.b
        (type,) = local.types
        steps = count(local.axes(self.ring))
        other = _RIGHT if self.traveller == _LEFT else _LEFT
        piece = local.tiles[self.traveller]
        size = piece.shape[self._cut_dim(self.traveller)]
        total = b.full(0, type)
        for step in range(steps):
            operands = list(local.tiles)
            operands[self.traveller] = piece
            start = self._piece_start(local, step, size)
            if step + 1 < steps:
                piece = self._receive_from_next(local, piece)
            if self.cut.reduction:
                operands[other] = b.window(operands[other], self._cut_dim(other), start, size)
                (term,) = local.emit(operands, [_accumulator_type(type)])
                total = _accumulate(local, total, term) if step else term
            else:
                dim = self._cut_dim(_RESULT)
                (block,) = local.emit(operands, [type.with_dim(dim, size)])
                total = b.dynamic_update(total, block, {dim: start})
        return [b.convert(total, type.dtype)]

    def emit_reduce_scatter(self, local: Local) -> Sequence[Value]:
        """Each block of the result goes round, collecting every device's term, and ends at its owner."""
        b = local.b
        (type,) = local.types
        sliced = _LEFT if self.cut in self.loops.left else _RIGHT
        size = type.shape[self._cut_dim(_RESULT)]

        def term_at(step: int) -> Value:
            operands = list(local.tiles)
            start = self._piece_start(local, step + 1, size)
            operands[sliced] = b.window(operands[sliced], self._cut_dim(sliced), start, size)
            return local.emit(operands, [_accumulator_type(type)])[0]

        total = term_at(0)
        for step in range(1, count(local.axes(self.ring))):
            arrived = self._receive_from_next(local, total)
            total = _accumulate(local, arrived, term_at(step))
        return [b.convert(total, type.dtype)]

    def _cut_dim(self, tensor: int) -> int:
        return self.loops[tensor].index(self.cut)

    def _piece_start(self, local: Local, distance: int, size: int) -> Value:
        """Where the piece starts that belongs to the device `distance` places further round."""
        b = local.b
        axes = local.axes(self.ring)
        piece = b.binary("remainder", b.add(b.axis_index(axes), distance), count(axes))
        return b.multiply(signed_index(b, piece, size * count(axes)), size)

    def _receive_from_next(self, local: Local, x: Value) -> Value:
        axes = local.axes(self.ring)
        steps = count(axes)
        flops_of_one_step = self.flops / local.option.devices / steps
        return local.b.permute(x, axes, Table(_ring_pairs, (steps,)), **{OVERLAPS: flops_of_one_step})


def _ring_pairs(devices: int) -> np.ndarray:
    senders = np.arange(devices)
    return np.stack([senders, (senders - 1) % devices], axis=1)


def _accumulator_type(type: Type) -> Type:
    """A plain matmul adds narrow floats in f32 and rounds once, so a ring must not round at every step."""
    return type.with_dtype("f32") if is_float(type.dtype) and bits(type.dtype) < 32 else type


def _accumulate(local: Local, total: Value, term: Value) -> Value:
    return local.b.binary("or" if total.dtype == "i1" else "add", total, term)
