"""The geometry of TOSA's convolutions and pools, which their verifier, their rules and the interpreter share.

The input and the result have a batch, then the spatial dimensions, and then the channels. A *tap* is one position of
the kernel along a spatial dimension.
"""

from __future__ import annotations

from typing import NamedTuple

from shardwright.core.ir import Op
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.places import require
from shardwright.mlir.asm.syntax import Scope
from shardwright.mlir.dialects.checks import expect_shape

DEPTHWISE = "tosa.depthwise_conv2d"
TRANSPOSED = "tosa.transpose_conv2d"
CONVOLUTIONS = ("tosa.conv2d", "tosa.conv3d", DEPTHWISE, TRANSPOSED)
POOLS = ("tosa.avg_pool2d", "tosa.max_pool2d")


class Sliding(NamedTuple):
    """A window that moves along the input, once that is padded by `low` and `high`.

    >>> Sliding(taps=3, stride=2, dilation=1, low=1, high=1).inputs_for(range(2, 4), inputs=11)
    range(2, 9)
    """

    taps: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, inputs: int) -> int:
        return (self.low + inputs + self.high - self.reach) // self.stride + 1

    def first_output(self, first_input: int) -> int:
        """Which output of the whole the op gives first, if it runs on the inputs from `first_input` on."""
        return first_input // self.stride

    def inputs_for(self, outputs: range, inputs: int) -> range:
        """A stretch of the inputs from which the op, with its own padding, gives these outputs among others.

        It is long enough that they see padding only where the whole has some.
        """
        first = outputs.start - _ceil_div(self.low, self.stride)
        first = _clamp(first, 0, min((inputs - 1) // self.stride, self.outputs(inputs) - 1))
        last = outputs.stop - 1 + _ceil_div(self.high, self.stride)
        start = first * self.stride
        stop = last * self.stride + self.reach - self.low - self.high
        return range(start, min(max(stop, start + self.fewest_inputs()), inputs))

    def fewest_inputs(self) -> int:
        """The shortest input that the op takes."""
        for_one_output = self.reach - self.low - self.high
        return for_one_output if for_one_output > 0 else (for_one_output - 1) % self.stride + 1


class Spreading(NamedTuple):
    """Each input adds to a window of the result, which then grows by `low` and `high`. The methods are `Sliding`'s."""

    taps: int
    stride: int
    low: int
    high: int

    def outputs(self, inputs: int) -> int:
        return self.low + (inputs - 1) * self.stride + self.taps + self.high

    def first_output(self, first_input: int) -> int:
        return first_input * self.stride

    def inputs_for(self, outputs: range, inputs: int) -> range:
        first_to_add = _ceil_div(outputs.start - self.low - self.taps + 1, self.stride)
        last_to_add = (outputs.stop - 1 - self.low) // self.stride
        first_to_cover = outputs.start // self.stride
        last_to_cover = _ceil_div(outputs.stop - self.outputs(1), self.stride)
        first = _clamp(min(first_to_add, first_to_cover), 0, inputs - 1)
        last = _clamp(max(last_to_add, last_to_cover), first, inputs - 1)
        return range(first, last + 1)

    def fewest_inputs(self) -> int:
        return 1 + max(_ceil_div(1 - self.outputs(1), self.stride), 0)


def _ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def _clamp(x: int, lowest: int, highest: int) -> int:
    return max(lowest, min(x, highest))


def _taps_of(op: Op) -> tuple[int, ...]:
    if op.name in POOLS:
        return op.attr("kernel", ())
    weights = op.operands[1].shape
    return weights[:-2] if op.name == DEPTHWISE else weights[1:-1]


def _padding_key(op: Op) -> str:
    return "out_pad" if op.name == TRANSPOSED else "pad"


def windows_of(op: Op, taps: tuple[int, ...] = ()) -> list[Sliding | Spreading]:
    """Return one for each spatial dimension. `taps` is the kernel's shape, for weights whose type does not say it."""
    taps = taps or _taps_of(op)
    strides = op.attr("stride")
    padding = op.attr(_padding_key(op))
    lows = padding[::2]
    highs = padding[1::2]
    if op.name == TRANSPOSED:
        return list(map(Spreading, taps, strides, lows, highs))
    return list(map(Sliding, taps, strides, op.attr("dilation", (1,) * len(taps)), lows, highs))


def verify_windows(op: Op, _: Scope) -> None:
    is_pool = op.name in POOLS
    spatial_rank = 3 if op.name == "tosa.conv3d" else 2
    rank = spatial_rank + 2
    ranks = [rank] if is_pool else [rank, rank, 1]
    has_ranks = [x.rank for x in op.operands[: len(ranks)]] == ranks
    require(has_ranks and op.result.rank == rank, f"it needs operands of the ranks {ranks}, and gives rank {rank}.")
    steps = ["stride", "kernel"] if is_pool else ["stride"] if op.name == TRANSPOSED else ["stride", "dilation"]
    for key in steps:
        entries = op.attr(key, ())
        require(len(entries) == spatial_rank and min(entries) > 0, f"its {key} needs {spatial_rank} positive entries.")
    padding = op.attr(_padding_key(op), ())
    require(len(padding) == 2 * spatial_rank, f"its {_padding_key(op)} needs {2 * spatial_rank} entries.")
    require(op.name == TRANSPOSED or min(padding) >= 0, "its padding is negative. Use tosa.slice for that.")

    batch, *space, channels = op.operands[0].shape
    outputs = [
        None if DYNAMIC in (size, window.taps) else window.outputs(size)
        for size, window in zip(space, windows_of(op), strict=True)
    ]
    out_channels = channels if is_pool else _verify_weights(op)
    expect_shape(op.result, [batch, *outputs, out_channels], "from the operands and the window")


def _verify_weights(op: Op) -> int:
    """Return how many channels the convolution gives."""
    x, weights, bias = op.operands[:3]
    expected: list[int | None] = [None] * weights.rank
    if op.name == DEPTHWISE:
        expected[-2] = x.shape[-1]
        out_channels = weights.shape[-2] * weights.shape[-1]
    else:
        expected[-1] = x.shape[-1]
        out_channels = weights.shape[0]
    expect_shape(weights, expected, "from the input's channels")
    if bias.shape != (1,):
        expect_shape(bias, [out_channels], "from the weights")
    return out_channels
