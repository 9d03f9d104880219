"""What is known of a plan, as plain values. They are what users see, and what a plan file keeps.

A file keeps most of them as lists, so the order of their fields must not change.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwright.core.ir import Source


@dataclass(frozen=True)
class Cost:
    """What one call of a plan costs the busiest device, by Shardwright's model of the hardware.

    Attributes:
        seconds: the time of the call.
        bytes: what the device receives from others.
        flops: its floating-point operations.
        peak_memory: the most bytes that it holds at once.
        gap: the share of its cost by which the search may have missed the best plan, by the solver's lower bound. It is
            None after propagation.
        transfer_seconds: the whole time of all collectives, hidden behind compute or not.
        exposed_seconds: the part of that which the call waits for. The rest of `seconds` is compute.
    """

    seconds: float
    bytes: float
    flops: float
    peak_memory: float
    gap: float | None
    transfer_seconds: float = 0.0
    exposed_seconds: float = 0.0


@dataclass(frozen=True)
class Collective:
    """One communication among devices in a plan.

    Attributes:
        kind: such as "all_gather", "all_reduce" or "permute".
        axes: the mesh axes along which devices communicate.
        bytes: what the busiest device receives, over all trips.
        seconds: its whole modelled time, over all trips.
        trips: how often it runs in one call. That is more than once inside a loop.
        source: the line of your code that it serves.
        reason: why it is there, as a sentence. A figure in it is for one trip.
        exposed_seconds: the part of `seconds` that the call waits for. The rest is hidden behind compute.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: float
    seconds: float
    trips: int
    source: Source
    reason: str
    exposed_seconds: float = 0.0


@dataclass(frozen=True)
class Fallback:
    """An op that cannot be split. Every device gathers its operands and runs all of it.

    Attributes:
        op: its name. `sw.register_rule` can give a rule to a custom call.
        source: the line of your code that it comes from.
        reason: that it has no rule, or what a kernel said when it refused to be split.
    """

    op: str
    source: Source
    reason: str = "has no sharding rule"

    def __str__(self) -> str:
        return f"{self.source}: {self.op} {self.reason}, so every device gathers its operands and runs all of it"


@dataclass(frozen=True)
class Rewrite:
    """What was done to one line of your code so that the program fits its memory limit. `Plan.rewrites` has these.

    The figures compare the program before and after, as if all its values and work were spread evenly over the devices.

    Attributes:
        source: the line.
        recomputed: whether some of its values are computed again instead of kept. Your own checkpoints do not count.
        blocks: in how many blocks it runs, or 1. Loops inside one another multiply.
        bytes: how much less of its values a device holds at the peak. It is negative if there is more of them.
        seconds: the modelled time of compute that this adds.
    """

    source: Source
    recomputed: bool
    blocks: int
    bytes: float
    seconds: float


@dataclass(frozen=True)
class Pipeline:
    """A loop over layers whose trips are split over an axis of the mesh. `Plan.pipelines` has these.

    Attributes:
        source: the line of the loop, or of the first op of its layers.
        axis, stages: the name of that axis, and its size.
        layers: the trips of the loop.
        microbatches: into how many the batch is cut.
        rounds: how often the layers are dealt round the stages. Each microbatch goes round as often.
        lag: by how many ticks each stage follows the one before. With 2, transfers run beside compute.
        is_backward: whether it goes from the last layer to the first.
        bubble: the share of its time in which a stage has nothing to do. The plan's modelled time includes that.
    """

    source: Source
    axis: str
    stages: int
    layers: int
    microbatches: int
    rounds: int
    lag: int
    is_backward: bool
    bubble: float


@dataclass(frozen=True)
class Advice:
    """One change that made a plan quicker when it was planned again. `Plan.advice` returns these.

    Attributes:
        text: the change, in words.
        seconds: the modelled time that it saves.
        bytes: how much less each device receives.
        source: the line of the sharding constraint to drop. If it is None, plan with the shardings below.
        in_shardings, out_shardings: those of the quicker plan.
    """

    text: str
    seconds: float
    bytes: float
    source: Source | None
    in_shardings: Any = field(repr=False)
    out_shardings: Any = field(repr=False)


class Held(NamedTuple):
    """A value that is alive at the memory peak, or the like values of repeated layers."""

    bytes: float
    what: str


class Tensor(NamedTuple):
    """A tensor with its sharding, or with those before and after a reshard. Types and shardings are their text."""

    name: str
    type: str
    shardings: list[str]


class MemoryPoint(NamedTuple):
    """The most bytes held in one stretch of the program, and the line of the op at which they are."""

    bytes: float
    file: str
    line: int


class SourceLine(NamedTuple):
    file: str
    line: int
    text: str
    seconds: float  # of compute


class Label(NamedTuple):
    """What a kernel or a collective is called, and the line that it serves."""

    name: str
    source: Source


class Loop(NamedTuple):
    """A loop whose trips start `period_s` apart. `start_s` is in the first trip of the loops around it."""

    start_s: float
    period_s: float
    trips: int
    outer: int  # the position of the loop around it, which is an earlier one, or -1


class Slice(NamedTuple):
    """The first run of a kernel or of a transfer."""

    start_s: float
    seconds: float
    loop: int  # the position of the innermost loop around it, or -1
    label: int
    collective: int  # the position of the collective that it is part of, or -1


class Streams(NamedTuple):
    """When the device computes, and when its link is busy. Slices refer to labels and loops by their positions."""

    labels: list[Label]
    loops: list[Loop]
    kernels: list[Slice]
    transfers: list[Slice]


class Details(NamedTuple):
    """What the HTML page shows, beyond the collectives themselves."""

    alive: list[Held]
    tensors: list[Tensor]
    moved: list[int]  # for each collective, the position of its tensor in `tensors`, or -1
    times: list[float]  # for each collective, its share of the way along `curve`
    curve: list[MemoryPoint]
    lines: list[SourceLine]
    line_tensors: list[list[int]]  # for each line, the positions in `tensors` of those that it makes or is given
