"""What is known of a plan, as plain values. They are what users see, and what a plan file keeps."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwright.core.ir import Source


@dataclass(frozen=True)
class Cost:
    """One call on the busiest device. `seconds` and `peak_memory` are modelled; `bytes` are those that it receives.

    `gap` is the share of its cost by which the search may have missed the best plan, by the solver's lower bound. It is
    None after propagation.
    """

    seconds: float
    bytes: float
    flops: float
    peak_memory: float
    gap: float | None


@dataclass(frozen=True)
class Collective:
    """`bytes` and the modelled `seconds` are those of the busiest device, over all `trips`."""

    kind: str
    axes: tuple[str, ...]
    bytes: float
    seconds: float
    trips: int
    source: Source
    reason: str


@dataclass(frozen=True)
class Fallback:
    """An op without a rule. Every device gathers its operands and runs all of it."""

    op: str
    source: Source

    def __str__(self) -> str:
        return f"{self.source}: {self.op} has no sharding rule, so every device gathers its operands and runs all of it"


@dataclass(frozen=True)
class Advice:
    """One change, with the modelled `seconds` and the `bytes` that planning again saved.

    To follow it, drop the constraint at `source`; or, if that is None, plan with these shardings.
    """

    text: str
    seconds: float
    bytes: float
    source: Source | None
    in_shardings: Any = field(repr=False)
    out_shardings: Any = field(repr=False)


class Held(NamedTuple):
    bytes: float
    what: str


class Tensor(NamedTuple):
    """A tensor, and the shardings that it has in turn. Types and shardings are their text."""

    name: str
    type: str
    shardings: list[str]


class Details(NamedTuple):
    """`moved` and `times` have an entry for each collective: its tensor or -1, and its share of the way along `curve`.

    `curve` has points of bytes, file and line. `lines` has a file, a line, its text and its seconds of compute.
    """

    alive: list[Held]
    tensors: list[Tensor]
    moved: list[int]
    times: list[float]
    curve: list[tuple[float, str, int]]
    lines: list[tuple[str, int, str, float]]


def pattern(text: str) -> str:
    """What the names of repeated layers share.

    >>> pattern('w["layers"][3]["up"] (f32[8]) and w["layer_12"].bias')
    'w["layers"][*]["up"] (f32[8]) and w["layer_*"].bias'
    """
    return re.sub(r"(?<=\[)(?<![a-z]\d\[)(?<![a-z]\d\d\[)\d+(?=\])|(?<=[_.\"])\d+(?=[\".])", "*", text)


def folded(collectives: list[Collective]) -> list[list[int]]:
    """The collectives that differ only in their layer, as lists of positions, the costliest first."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for i, c in enumerate(collectives):
        groups.setdefault((c.kind, c.axes, c.source[:2], pattern(c.reason)), []).append(i)
    return sorted(groups.values(), key=lambda group: -sum(collectives[i].seconds for i in group))
