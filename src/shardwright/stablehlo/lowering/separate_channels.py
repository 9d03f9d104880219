"""Give the collectives of each loop and branch a channel of their own.

On the CPU, loops that do not need each other may run at the same time, and take turns differently on each device.
Devices meet by the kind of a collective and its channel, so with one channel those of two loops could meet.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from shardwright.core.ir import Op, Region
from shardwright.core.ir.collectives import COLLECTIVES
from shardwright.stablehlo.write import CHANNEL

# JAX numbers the channels to the host from 2 on.
_FIRST_CHANNEL = 1 << 20


def separate_channels(region: Region) -> Region:
    channels = count(_FIRST_CHANNEL)
    return region.with_ops(_with_channels_inside(op, channels) for op in region.ops)


def _with_channels_inside(op: Op, channels: Iterator[int]) -> Op:
    def on_one_channel(region: Region) -> Region:
        channel = next(channels)
        return region.with_ops(
            inner.with_attrs({CHANNEL: channel})
            if inner.name in COLLECTIVES
            else _with_channels_inside(inner, channels)
            for inner in region.ops
        )

    return op.map_control_flow(on_one_channel)
