"""The optional attributes of ops that slide a window: convolutions, pools and their gradients."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Op


def padding_of(op: Op, rank: int) -> list[list[int]]:
    """The low and the high padding of each of the `rank` dimensions that the window slides along."""
    padding = op.attr("padding")
    return padding.array().tolist() if padding and rank else [[0, 0]] * rank


def steps_of(op: Op, attribute: str, rank: int) -> Sequence[int]:
    """Strides or dilations, which are all 1 if the attribute is left out."""
    return op.attr(attribute) or (1,) * rank
