"""`reduce_window`, and `select_and_scatter`, which is the gradient of a max-pool."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from shardwright.core.ir import Dense, Op, Value
from shardwright.core.ir.types import identity
from shardwright.core.rules import Index, Loop, Padding, Rule, Window, rule
from shardwright.core.sharding import count
from shardwright.core.sharding.view import Line
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.reshard.exchange import Need, exchange
from shardwright.stablehlo.rules.along import cumulative
from shardwright.stablehlo.rules.convolution import padding_of
from shardwright.stablehlo.rules.regions import reduction_of
from shardwright.stablehlo.rules.views import VIEWS, view_of


@rule("stablehlo.reduce_window")
def reduce_window(op: Op) -> Rule:
    """Every dimension, for halos. A cumulative sum, product or extremum gathers one row a device instead."""
    if found := cumulative(op):
        return found
    n, shape, extents = len(op.results), op.results[0].shape, op.attr("window_dimensions")
    strides, holes, gaps = (
        op.attr(name) or (1,) * len(shape) for name in ("window_strides", "base_dilations", "window_dilations")
    )
    loops: list[Loop] = []
    operands: list[list[Index]] = [[] for _ in range(n)]
    for d, (low, high) in enumerate(padding_of(op, len(shape))):
        lines = [view_of(op, i).lines[d] for i in range(n)]
        plain = (extents[d], strides[d], holes[d], low, high) == (1, 1, 1, 0, 0) and lines[0].is_identity(
            op.operands[0].shape[d]
        )
        # Whether padding and holes count as the initial value is left to the back end, so that must see them itself.
        counted = (low > 0 or high > 0 or holes[d] > 1) and not _is_idempotent(op)
        loops.append(Loop(shape[d], whole=counted, moves=not plain))
        terms = ((loops[d], strides[d]), (Loop(extents[d], whole=True), gaps[d]))
        for i in range(n):
            window = Window(terms, lines[i], low, high, holes[d], fill_operand=n + i)
            operands[i].append(loops[d] if plain else window)

    def pool(local: Local) -> Sequence[Value]:
        padding = [local.padding[i] if isinstance(i, Window) else Padding() for i in operands[0]]
        edges = Dense.ints(p[:2] for p in padding) if padding else None
        return local.emit(padding=edges, base_dilations=tuple(p.dilation for p in padding), **{VIEWS: None})

    return Rule([*operands, *[[]] * n], [loops] * n, pool, reads=[math.sqrt(math.prod(extents))] * n)


def _is_idempotent(op: Op) -> bool:
    """Whether it makes no difference how often the initial values are combined into a window."""
    (body,), inits = op.regions, op.operands[len(op.results) :]
    kind = reduction_of(body, inits)
    return kind not in ("sum", "product", "xor") or all(v.known == identity(kind, v.dtype) for v in inits)


class _Part(NamedTuple):
    """Along one dimension, what a device runs `select_and_scatter` on, and what it keeps of the result."""

    operand: range
    source: range
    padding: tuple[int, int]
    skipped: int


@rule("stablehlo.select_and_scatter")
def select_and_scatter(op: Op) -> Rule:
    """Every dimension, for halos of both operands: a device runs every window that touches its tile.

    The attribute `sw.crop`, if there, gives the start of the block of the result that is wanted.
    """
    x, seen, shape = op.operands[0], view_of(op, 0), op.result.shape
    extents, strides = op.attr("window_dimensions"), op.attr("window_strides") or (1,) * x.rank
    padding, crop = padding_of(op, x.rank), op.attr("sw.crop", (0,) * x.rank)
    plain = [
        (extents[d], strides[d], *padding[d], shape[d]) == (1, 1, 0, 0, x.shape[d])
        and seen.lines[d].is_identity(x.shape[d])
        for d in range(x.rank)
    ]
    loops = [Loop(size, moves=not plain[d]) for d, size in enumerate(shape)]

    def fetch(local: Local, d: int) -> list[_Part]:
        b, axes, tile, tiles = local.b, local.axes(loops[d]), local.size(loops[d]), local.tiles
        (low, high), extent, stride, size, windows = (
            padding[d],
            extents[d],
            strides[d],
            seen.shape[d],
            op.operands[1].shape[d],
        )
        if plain[d] or not axes:
            if not seen.lines[d].is_identity(x.shape[d]):
                tiles[0] = exchange(b, tiles[0], d, (), seen.lines[d], Need(0, size), seen.fill)
            return [_Part(range(tiles[0].shape[d]), range(tiles[1].shape[d]), (low, high), crop[d])] * count(axes)
        starts = [crop[d] + t * tile for t in range(count(axes))]
        touching = [range(-((extent - 1 - s - low) // stride), (s + tile - 1 + low) // stride + 1) for s in starts]
        most = max(1, *map(len, touching))
        firsts = tuple(found.start for found in touching)
        need = Need(0, (most - 1) * stride + extent, tuple(first * stride - low for first in firsts))
        tiles[0] = exchange(b, tiles[0], d, axes, seen.lines[d], need, seen.fill)
        if (known := op.operands[1].known) is None:
            tiles[1] = exchange(b, tiles[1], d, axes, Line.of(range(windows)), Need(0, most, firsts))
        else:
            tiles[1] = b.full(known, tiles[1].type.with_dim(d, most))
        parts = []
        for start, found, base in zip(starts, touching, need.shifts, strict=True):
            first, stop = max(found.start, 0), min(found.stop, windows)
            begin, end = first * stride - low, (stop - 1) * stride - low + extent
            real = range(max(begin, 0), min(end, size))
            held, source = range(real.start - base, real.stop - base), range(first - found.start, stop - found.start)
            part = _Part(held, source, (real.start - begin, end - real.stop), start - real.start)
            parts.append(part if held and source else _Part(range(0), range(0), (0, 0), 0))
        return parts

    def scatter(local: Local) -> Sequence[Value]:
        def run(b: DeviceBuilder, parts: tuple[_Part, ...]) -> Sequence[Value]:
            operand, source, init = local.tiles
            if not all(part.operand for part in parts):
                return [b.full(init, local.types[0])]
            for d, part in enumerate(parts):
                operand = b.slice(operand, d, part.operand.start, part.operand.stop)
                source = b.slice(source, d, part.source.start, part.source.stop)
            edges = Dense.ints(part.padding for part in parts) if parts else None
            attrs = op.attrs_with(padding=edges, **{VIEWS: None, "sw.crop": None})
            (result,) = b.emit(
                op.name, (operand, source, init), [op.result.type.with_shape(operand.shape)], attrs, op.regions
            )
            for d, (part, size) in enumerate(zip(parts, local.types[0].shape, strict=True)):
                result = b.pad(result, d, -part.skipped, size + part.skipped - result.shape[d], fill=init)
            return [result]

        # Padding is never selected, and no value can stand in for it, so each kind of tile gets static code.
        return local.b.by_tile(local.axes(tuple(loops)), list(product(*(fetch(local, d) for d in range(x.rank)))), run)

    return Rule([loops, loops, []], [loops], scatter, reads=(math.prod(extents), 1))
