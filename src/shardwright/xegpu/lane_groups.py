"""Which lanes work together in a dpas and in a gpu.subgroup_reduce. Both back ends follow this.

>>> Clusters(size=2, stride=4).members(5)
[1, 5]
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op
from shardwright.mlir.asm.places import Invalid, require
from shardwright.xegpu.levels import IndexLike, hardware_level


class Clusters(NamedTuple):
    """Groups of `size` lanes that lie `stride` apart."""

    size: int
    stride: int

    def members(self, lane: IndexLike) -> list[IndexLike]:
        """The lanes in the cluster of `lane`."""
        first = lane - lane // self.stride % self.size * self.stride
        return [first + i * self.stride for i in range(self.size)]


def clusters_of(op: Op, lanes: int) -> Clusters:
    size = op.attr("cluster_size", lanes)
    stride = op.attr("cluster_stride", 1)
    require(size > 0 and stride > 0 and lanes % (size * stride) == 0, f"its clusters do not divide {lanes} lanes.")
    return Clusters(size, stride)


def dpas_a_table(rows: int, depth: int, lanes: int, share: int) -> np.ndarray:
    """For each lane, the row-major numbers of its elements of a dpas's A, of which it must have `share`."""
    level = hardware_level((rows, depth), lanes)
    if not level or share * lanes != rows * depth:
        raise Invalid(f"{lanes} lanes with {share} elements each do not hold an A of {rows}x{depth}.")
    return level.table()
