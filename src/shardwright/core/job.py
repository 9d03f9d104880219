"""What a front end hands to the driver: a program in some dialect, its boundary, and the options."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from shardwright.core.errors import ShardingError, suggestion
from shardwright.core.fit.builder import FitBuilder
from shardwright.core.fit.fitter import Allowed
from shardwright.core.fit.rings.builder import RingBuilder
from shardwright.core.ir import Program
from shardwright.core.passes import Debugging, Pass
from shardwright.core.planner.boundary import Boundary
from shardwright.core.planner.propagate import DEFAULT_TRAVERSAL, TRAVERSALS
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.sharding import Mesh
from shardwright.core.stages.builder import StageBuilder
from shardwright.core.target import Machine, Target

METHODS = ("search", "propagate", *(f"propagate:{traversal}" for traversal in TRAVERSALS))


def check_method(method: object) -> None:
    if method not in METHODS:
        raise ShardingError(f'method is "{method}". Use one of {", ".join(METHODS)}.{suggestion(str(method), METHODS)}')


@dataclass(frozen=True)
class CompileOptions:
    """Every default is filled in, and every name looked up. Nothing below the driver sees what the user typed."""

    machine: Machine
    memory_limit: float | None = None  # bytes a device
    method: str = "search"  # one of METHODS
    debugging: Debugging = Debugging()  # noqa: RUF009
    allowed: Allowed = Allowed()  # noqa: RUF009
    stages: bool = True  # whether a loop over layers may become a pipeline

    @property
    def traversal(self) -> str | None:
        """The order of propagation's sweeps, or None for the search."""
        if self.method == "search":
            return None
        return self.method.partition(":")[2] or DEFAULT_TRAVERSAL


@dataclass(frozen=True)
class Dialect:
    """What the driver needs of a dialect, besides the rules that it has registered.

    Attributes:
        builder: makes the builder of per-device programs.
        rewrites: bring a program for one device into the form that the rules expect.
        lowerings: the passes that make a per-device program ready to be written for a target.
        fit_builder: makes the builder for recomputation and blocks, if the dialect has those.
        stage_builder: likewise for pipelines.
        ring_builder: likewise for rings.
    """

    builder: Callable[[Machine], TileBuilder]
    rewrites: Sequence[Pass] = ()
    lowerings: Callable[[Target], Sequence[Pass]] = lambda target: ()
    fit_builder: Callable[[], FitBuilder] | None = None
    stage_builder: Callable[[], StageBuilder] | None = None
    ring_builder: Callable[[], RingBuilder] | None = None


@dataclass(frozen=True)
class Job:
    """`is_rewritten` says that the dialect's rewrites have run, as when a program is planned a second time.

    If the program was changed so that it fits, `unfitted` is what it was before. If it was then staged,
    `unstaged` is what it was before that. `rival_s` is the time of a plan that is at hand, such as one without
    stages. Little effort goes into a plan that is far slower.
    """

    program: Program
    dialect: Dialect
    boundary: Boundary
    options: CompileOptions
    is_rewritten: bool = False
    unfitted: Program | None = None
    unstaged: Program | None = None
    rival_s: float = math.inf

    @property
    def as_written(self) -> Job:
        """Without what was done to make it fit, and without stages: for planning it again."""
        program = self.unfitted or self.unstaged or self.program
        return replace(self, program=program, unfitted=None, unstaged=None, rival_s=math.inf)

    def block_tiles(self, devices: int) -> TileBuilder:
        """A builder on a mesh with one axis, which stands for the blocks of a loop."""
        machine = Machine(Mesh(("block",), (devices,)), self.options.machine.hardware, Target(name="any"))
        return self.dialect.builder(machine)

    def __post_init__(self) -> None:
        arguments = len(self.boundary.arguments)
        for position in self.boundary.donated:
            if position not in range(arguments):
                raise ShardingError(
                    f"Argument {position} is donated, but the program has {arguments}. Count them from 0."
                )
