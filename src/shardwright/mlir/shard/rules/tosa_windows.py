"""TOSA's convolutions and pools.

Their padding is an attribute, and so the same on all devices. Each device therefore runs the op as it is on a stretch
of the input that is a little longer than its tile needs, and drops the outputs that saw padding where the whole has
none. That keeps zero points, and the divisors of an average at the edges.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from shardwright.core.ir import Op, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.rules import Index, Loop, Rule, rule
from shardwright.core.rules.indices import Joined
from shardwright.core.sharding import Axes
from shardwright.mlir.dialects.tosa_windows import CONVOLUTIONS, DEPTHWISE, POOLS, Sliding, Spreading, windows_of
from shardwright.mlir.shard.builder import GridBuilder
from shardwright.mlir.shard.grid_sharding import tile_lengths
from shardwright.mlir.shard.movement import fetch_spans, recut
from shardwright.mlir.shard.rules.common import Local, others_whole

_BIAS = 2  # its place among the operands


class _SpatialDim(NamedTuple):
    dim: int
    inputs: int
    outputs: Loop
    window: Sliding | Spreading


class _Space:
    """The spatial dimensions of one op. A dynamic one stays whole."""

    def __init__(self, op: Op) -> None:
        self._dims = []
        for dim, window in enumerate(windows_of(op), 1):
            inputs = op.operands[0].shape[dim]
            outputs = op.result.shape[dim]
            loop = Loop(outputs, whole=DYNAMIC in (inputs, outputs, window.taps), moves=True)
            self._dims.append(_SpatialDim(dim, inputs, loop, window))
        self.of_input: list[Index] = [Joined((spatial.outputs,)) for spatial in self._dims]
        self.of_result: list[Index] = [spatial.outputs for spatial in self._dims]
        self.taps = math.prod(spatial.window.taps for spatial in self._dims)

    def emit(self, local: Local) -> Sequence[Value]:
        b = local.b
        (type,) = local.types
        shares = [_Share(b, spatial, axes) for spatial in self._dims if (axes := local.axes(spatial.outputs))]
        for share in shares:
            local.tiles[0] = share.fetch_inputs(local.tiles[0])
            type = type.with_dim(share.dim, b.common_size(share.outputs_given()))
        (result,) = local.emit(None, [type])
        for share in shares:
            result = share.crop(result)
        return [b.cast(result, local.types[0])]


class _Share:
    """What each device does along one spatial dimension that is split."""

    def __init__(self, b: GridBuilder, spatial: _SpatialDim, axes: Axes) -> None:
        self.dim = spatial.dim
        self._b = b
        self._axes = axes
        self._window = window = spatial.window
        self._input_cuts = b.cuts(spatial.inputs, axes)
        self._wanted = [range(*ends) for ends in pairwise(b.cuts(spatial.outputs.size, axes))]
        self._spans = [window.inputs_for(own, spatial.inputs) if own else range(0) for own in self._wanted]
        # A device without outputs runs the op too, on zeros.
        self._lengths = [len(span) or window.fewest_inputs() for span in self._spans]

    def fetch_inputs(self, tile: Value) -> Value:
        b = self._b
        fetched = fetch_spans(b, tile, self.dim, self._axes, self._input_cuts, self._spans)
        missing = [length - len(span) for length, span in zip(self._lengths, self._spans, strict=True)]
        if not b.grids:  # It is only priced, as on the device with the most.
            return fetched
        return b.pad_dim(fetched, self.dim, 0, b.by_device(self._axes, missing), b.common_size(self._lengths))

    def outputs_given(self) -> list[int]:
        return list(map(self._window.outputs, self._lengths))

    def crop(self, result: Value) -> Value:
        b = self._b
        sizes = list(map(len, self._wanted))
        if sizes == self.outputs_given():
            return result
        pairs = zip(self._wanted, self._spans, strict=True)
        offsets = [own.start - self._window.first_output(span.start) if own else 0 for own, span in pairs]
        return b.slice_dim(result, self.dim, b.by_device(self._axes, offsets), b.by_device(self._axes, sizes))


@rule(*POOLS)
def pool(op: Op) -> Rule:
    """Batch and channels, for nothing; space, for halos or else a gather."""
    space = _Space(op)
    batch = Loop(op.result.shape[0])
    channels = Loop(op.result.shape[-1])
    operands = others_whole(op, [batch, *space.of_input, channels])
    return Rule(operands, [[batch, *space.of_result, channels]], space.emit, reads=(math.sqrt(space.taps),))


@rule(*(name for name in CONVOLUTIONS if name != DEPTHWISE))
def convolution(op: Op) -> Rule:
    """Batch and output channels, for nothing; space, for halos or else a gather. Input channels leave a partial sum."""
    space = _Space(op)
    batch = Loop(op.result.shape[0])
    in_channels = Loop(op.operands[0].shape[-1], "sum")
    out_channels = Loop(op.result.shape[-1])
    weights = [out_channels, *[None] * len(space.of_input), in_channels]
    return Rule(
        others_whole(op, [batch, *space.of_input, in_channels], weights, _bias_indices(op, out_channels)),
        [[batch, *space.of_result, out_channels]],
        space.emit,
        once=(_BIAS,),
        flops=2.0 * op.result.type.size * space.taps * in_channels.size,
        reads=(1, 1),
    )


@rule(DEPTHWISE)
def depthwise_convolution(op: Op) -> Rule:
    """Batch and input channels, for nothing; space, for halos or else a gather."""
    space = _Space(op)
    batch = Loop(op.result.shape[0])
    *_, size, multiplier = op.operands[1].shape
    out_size = op.result.shape[-1]
    is_dynamic = DYNAMIC in (size, multiplier, out_size)
    channels = Loop(size, whole=multiplier > 1 and is_dynamic, moves=multiplier > 1)
    out_channels = Joined((channels,))
    bias = _bias_indices(op, out_channels)

    def emit(local: Local) -> Sequence[Value]:
        """Each input channel gives several, so a device's may not be those of its tile of the result."""
        b = local.b
        axes = local.axes(channels)
        if multiplier == 1 or not axes:
            return space.emit(local)
        own_cuts = tuple(cut * multiplier for cut in b.cuts(size, axes))
        tile_cuts = b.cuts(out_size, axes)
        if bias[0]:
            local.tiles[_BIAS] = recut(b, local.tiles[_BIAS], 0, axes, tile_cuts, own_cuts)
        last = op.result.rank - 1
        local.types[0] = local.types[0].with_dim(last, b.common_size(tile_lengths(own_cuts)))
        (result,) = space.emit(local)
        return [recut(b, result, last, axes, own_cuts, tile_cuts)]

    return Rule(
        others_whole(op, [batch, *space.of_input, channels], [None, None, channels, None], bias),
        [[batch, *space.of_result, out_channels]],
        emit,
        flops=2.0 * op.result.type.size * space.taps,
        reads=(1, 1),
    )


def _bias_indices(op: Op, out_channels: Index) -> list[Index]:
    """A bias of one element is broadcast."""
    return [None if op.operands[_BIAS].shape == (1,) else out_channels]
