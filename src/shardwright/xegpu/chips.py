"""Facts about Intel's GPUs."""

from __future__ import annotations

import re

from shardwright.core.ir import Op
from shardwright.xegpu.descriptors import bit_width

LANES = {"pvc": 16, "bmg": 16, "arc": 8}  # of a subgroup
DEFAULT_LANES = 16
DPAS_ROWS = 8  # the most that one dpas has
_DPAS_DEPTH_BITS = 256
_MAX_DPAS_DEPTH = 64


def target_of(module: Op) -> str | None:
    """The chip that a gpu.module targets, if it is one that we know."""
    found = re.search(r'chip = "(\w+)"', module.attr("targets", ""))
    return found[1] if found and found[1] in LANES else None


def subgroup_size(chip: str | None) -> int:
    return LANES.get(chip or "", DEFAULT_LANES)


def dpas_depth(dtype: str) -> int:
    """The K of one dpas, which multiplies an MxK matrix by a KxN one."""
    return min(_DPAS_DEPTH_BITS // bit_width(dtype), _MAX_DPAS_DEPTH)
