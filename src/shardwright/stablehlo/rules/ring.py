"""Windowed matmuls: a ring of permutes, each of which runs beside a part of the product.

Such a strategy stands for an all-gather before a matmul, or a reduce-scatter after it. It moves as much, in more steps,
and so pays only where transfers overlap with compute.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from shardwright.core.ir import Type, Value
from shardwright.core.ir.collectives import OVERLAPS
from shardwright.core.ir.types import bits, is_float
from shardwright.core.rules import Index, Loop, Rule
from shardwright.core.sharding import Axes, count
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.indexing import signed

MAX_STEPS = 16  # The ring is unrolled.


def windowed(plain: Rule) -> Iterator[Rule]:
    """The ring's axes split one loop, and also a dimension that the plain rule would keep whole along them."""
    left, right, result = tensors = [
        [loop for loop in t if isinstance(loop, Loop)] for t in (*plain.operands, *plain.results)
    ]
    for k, own in enumerate(tensors):
        others = [loop for loop in dict.fromkeys(left + right) if loop not in own and loop.size > 1]
        for ring, (dim, passed) in ((ring, pair) for ring in others for pair in enumerate(own)):
            if passed.size > 1 and not (passed in left and passed in right and passed in result):
                loops: dict[Loop, Loop] = {loop: replace(loop, even=True) for loop in left + right}
                loops[passed], loops[ring] = Loop(passed.size, whole=True), Loop(ring.size, even=True, moves=True)
                indices: list[list[Index]] = [[loops[loop] for loop in tensor] for tensor in tensors]
                indices[k][dim] = loops[ring]
                places = [tensor.index(passed) if passed in tensor else None for tensor in tensors]
                local = partial(_scattering if k == 2 else partial(_gathering, k), loops[ring], places, plain.flops)
                strategy = "windowed reduce-scatter" if k == 2 else "windowed all-gather"
                allows = partial(_allows, loops[ring], passed.size)
                yield Rule(
                    indices[:2],
                    indices[2:],
                    local,
                    strategy,
                    flops=plain.flops,
                    reads=(1, 1),
                    allows=allows,
                    overlaps=True,
                )


def _allows(ring: Loop, size: int, counts: dict[Loop, int]) -> bool:
    return 1 < counts.get(ring, 1) <= MAX_STEPS and size % counts[ring] == 0


def _shift(local: Local, x: Value, axes: Axes, flops: float) -> Value:
    """Each device gets the tile of the next."""
    n, share = count(axes), flops / local.option.devices / count(axes)
    return local.b.permute(x, axes, [((i + 1) % n, i) for i in range(n)], **{OVERLAPS: share})


def _start(local: Local, axes: Axes, step: int, size: int) -> Value:
    b = local.b
    piece = b.binary("remainder", b.add(b.axis_index(axes), step), count(axes))
    return b.multiply(signed(b, piece, size * count(axes)), size)


def _accumulator(type: Type) -> Type:
    """A plain matmul adds narrow floats in f32 and rounds once, so a ring must not round at every step."""
    return type.with_dtype("f32") if is_float(type.dtype) and bits(type.dtype) < 32 else type


def _gathering(k: int, ring: Loop, places: list[int | None], flops: float, local: Local) -> Sequence[Value]:
    """Operand k goes round. Each piece of it gives a term of the result, or a block of it."""
    b, axes, (type,), tiles = local.b, local.axes(ring), local.types, list(local.tiles)
    size, inner, outer = tiles[k].shape[places[k] or 0], places[1 - k], places[2]
    total = b.full(0, type)
    for step in range(count(axes)):
        operands, start = list(tiles), _start(local, axes, step, size)
        if step + 1 < count(axes):
            tiles[k] = _shift(local, tiles[k], axes, flops)
        if outer is None:
            operands[1 - k] = b.window(operands[1 - k], inner or 0, start, size)
            (term,) = local.emit(operands, [_accumulator(type)])
            total = _plus(local, total, term) if step else term
        else:
            total = b.dynamic_update(total, local.emit(operands, [type.with_dim(outer, size)])[0], {outer: start})
    return [b.convert(total, type.dtype)]


def _scattering(ring: Loop, places: list[int | None], flops: float, local: Local) -> Sequence[Value]:
    """Each block of the result goes round, collecting every device's term, and ends at its owner."""
    b, axes, k = local.b, local.axes(ring), int(places[0] is None)
    type: Type = local.types[0]
    size, total = type.shape[places[2] or 0], None
    for step in range(count(axes)):
        operands, arrived = list(local.tiles), total and _shift(local, total, axes, flops)
        operands[k] = b.window(operands[k], places[k] or 0, _start(local, axes, step + 1, size), size)
        (term,) = local.emit(operands, [_accumulator(type)])
        total = _plus(local, arrived, term) if arrived else term
    assert total
    return [b.convert(total, type.dtype)]


def _plus(local: Local, x: Value, y: Value) -> Value:
    return local.b.binary("or" if x.dtype == "i1" else "add", x, y)
