"""Convolution."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from shardwright.core.ir import Dense, Op, Value, traits
from shardwright.core.rules import Index, Loop, Rule, Window, rule
from shardwright.core.sharding import count
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.rules.views import VIEWS, view_of
from shardwright.stablehlo.targets import Workaround


class Layout(NamedTuple):
    """Where a tensor has its batch (or output feature), its feature (or input feature) and its spatial dimensions."""

    major: int
    feature: int
    spatial: list[int]


def layouts(op: Op) -> list[Layout]:
    """Those of the input, the kernel and the result."""
    found = []
    for text in re.findall(r"\[(.*?)\]", op.attr("dimension_numbers")):
        labels = text.replace(" ", "").split(",")
        major, feature = "bf" if "b" in labels else "oi"
        found.append(
            Layout(labels.index(major), labels.index(feature), [labels.index(str(i)) for i in range(len(labels) - 2)])
        )
    return found


def padding_of(op: Op, rank: int) -> list[list[int]]:
    return op.attr("padding").array().tolist() if op.attr("padding") and rank else [[0, 0]] * rank


@rule("stablehlo.convolution", traits=[traits.OWN_KERNEL])
def convolution(op: Op) -> Rule:
    """Batch, output features and groups, for nothing; space, for halos. Input features and the kernel's extent leave
    a partial sum."""
    (x, w), y, seen = op.operands, op.result, view_of(op, 0)
    lhs, rhs, out = layouts(op)
    rank, features, batches = len(lhs.spatial), op.attr("feature_group_count"), op.attr("batch_group_count")
    strides, holes, gaps = (op.attr(name) or (1,) * rank for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
    group, batch = Loop(features * batches), Loop(y.shape[out.major])
    inner, outer = Loop(w.shape[rhs.feature], "sum", even=features > 1), Loop(w.shape[rhs.major] // group.size)
    input: list[Index] = [None] * x.rank
    kernel: list[Index] = [None] * x.rank
    result: list[Index] = [None] * x.rank
    input[lhs.major], result[out.major] = (group, batch) if batches > 1 else batch, batch
    input[lhs.feature], kernel[rhs.feature] = (group, inner) if features > 1 else inner, inner
    kernel[rhs.major] = result[out.feature] = (group, outer)
    taps, windows = [], []
    for i, (low, high) in enumerate(padding_of(op, rank)):
        line = seen.lines[lhs.spatial[i]]
        taps.append(Loop(w.shape[rhs.spatial[i]], "sum", moves=True))
        result[out.spatial[i]] = steps = Loop(y.shape[out.spatial[i]], moves=True)
        windows.append(Window(((steps, strides[i]), (taps[i], gaps[i])), line, low, high, holes[i], fill=0))
        input[lhs.spatial[i]], kernel[rhs.spatial[i]] = windows[i], taps[i]

    def convolve(local: Local) -> Sequence[Value]:
        padding = [local.padding[window] for window in windows]

        def with_taps(b: DeviceBuilder, real: tuple[int, ...]) -> Sequence[Value]:
            """The kernel's padding is cut off, not zeroed: it would meet real inputs, which may be infinite."""
            if 0 in real:
                return [b.full(0, local.types[0])]
            tile, filter = local.tiles
            edges = []
            for (low, high, step), at, dim, size, gap in zip(
                padding, lhs.spatial, rhs.spatial, real, gaps, strict=True
            ):
                high -= (filter.shape[dim] - size) * gap
                front = back = 0
                if b.target.needs(Workaround.NO_NEGATIVE_CONVOLUTION_PADDING):
                    front, back = (max(-(edge // step), 0) for edge in (low, high))
                if front + back >= tile.shape[at]:
                    return [b.full(0, local.types[0])]
                tile, filter = b.slice(tile, at, front, tile.shape[at] - back), b.slice(filter, dim, 0, size)
                edges.append((low + front * step, high + back * step))
            # Joining the halos makes a copy anyway, so padding it costs nothing more.
            pads_first = b.target.needs(Workaround.PAD_BEFORE_FILTER_GRADIENT) and any(map(local.axes, windows))
            for i, at in enumerate(lhs.spatial if pads_first else ()):
                if padding[i].dilation == 1 and real[i] > local.types[0].shape[out.spatial[i]]:
                    tile, edges[i] = b.pad(tile, at, *edges[i]), (0, 0)
            numbers = op.attr("dimension_numbers")
            if max(real, default=1) == 1 and b.target.needs(Workaround.POINTWISE_CONVOLUTION_ORDER):
                order = dict(zip((*out[:2], *out.spatial), (*lhs[:2], *lhs.spatial), strict=True))
                first, _, last = re.findall(r"\[.*?\]", numbers)
                tile, numbers = b.transpose(tile, [order[d] for d in range(x.rank)]), numbers.replace(first, last, 1)
            attrs = op.attrs_with(
                dimension_numbers=numbers,
                padding=Dense.ints(edges) if rank else None,
                lhs_dilation=tuple(p.dilation for p in padding),
                feature_group_count=local.size(group) if features > 1 else 1,
                batch_group_count=local.size(group) if batches > 1 else 1,
                **{VIEWS: None},
            )
            return b.emit(op.name, (tile, filter), local.types, attrs)

        sizes = [
            [min(max(loop.size - t * local.size(loop), 0), local.size(loop)) for t in range(count(local.axes(loop)))]
            for loop in taps
        ]
        return local.b.by_tile(local.axes(tuple(taps)), list(product(*sizes)), with_taps)

    flops = 2.0 * y.type.size * math.prod(w.shape) / max(w.shape[rhs.major], 1)
    return Rule([input, kernel], [result], convolve, masked=(0, 1), flops=flops, reads=(1, 1))
