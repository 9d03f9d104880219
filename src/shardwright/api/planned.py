"""The API's one call of the driver, and what comes of it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from shardwright.api.caller import Caller
from shardwright.api.settings import Settings
from shardwright.core.compilation import Compilation, OverLimit
from shardwright.core.compile import Observer
from shardwright.core.errors import FallbackWarning, ShardingError
from shardwright.core.ir import Op
from shardwright.core.job import Job
from shardwright.core.system.progress import progress
from shardwright.core.with_stages import compile_with_stages
from shardwright.report.analysis import Analysis, fallback_of
from shardwright.report.explain import held_rows
from shardwright.report.facts import Fallback
from shardwright.report.tables import printable
from shardwright.report.units import format_bytes
from shardwright.stablehlo.write import write


class Planned(Analysis):
    """A plan that was made in this process. `Stored` is one that was read from a file, and shows the same."""

    def __init__(self, compilation: Compilation, settings: Settings, caller: Caller) -> None:
        super().__init__(compilation, caller.names)
        self.compilation = compilation
        self.settings = settings
        self.caller = caller
        self.name = compilation.program.name
        self.ins = compilation.arguments
        self.outs = compilation.results
        self.donated = list(compilation.job.boundary.donated)

    @property
    def job_as_written(self) -> Job:
        return self.compilation.job.as_written

    def text(self, alone: bool) -> str:
        """The per-device module. One that stands `alone` records its mesh and its shardings."""
        return write(self.compilation.lowered, self.settings.mesh, (self.ins, self.outs) if alone else None)

    @cached_property
    def unused(self) -> list[int]:
        """The arguments that the program never reads."""
        body = self.compilation.program.body
        read = set(replace(body, args=()).captures())
        return [i for i, arg in enumerate(body.args) if arg not in read]


class DoesNotFit(ShardingError):
    """No plan was found that keeps to the memory limit. The message lists what takes the room.

    Attributes:
        peak: the bytes that a device would hold at most, under the plan that came closest.
    """

    def __init__(self, message: str, peak: float) -> None:
        super().__init__(message)
        self.peak = peak

    def __reduce__(self) -> tuple[object, ...]:
        return DoesNotFit, (str(self), self.peak)


def _does_not_fit(closest: Planned) -> DoesNotFit:
    peak = closest.compilation.peak_memory
    limit = closest.settings.options.memory_limit or 0
    rows = "\n".join(held_rows(closest.alive, 6))
    return DoesNotFit(
        f"No plan was found that fits in {format_bytes(limit)} a device. "
        f"The least peak found is {format_bytes(peak)}, and the largest values alive at that point are:\n\n{rows}\n\n"
        f"{_describe_rewrites(closest)}\n"
        "Raise memory_limit, add devices, leave more shardings to sw.AUTO, or donate arguments.",
        peak,
    )


def _describe_rewrites(closest: Planned) -> str:
    job = closest.compilation.job
    tiles = enumerate(closest.compilation.program.body.args)
    argument_bytes = sum(tile.type.bytes for i, tile in tiles if i not in job.boundary.host_arguments)
    if argument_bytes >= (job.options.memory_limit or 0):
        return f"The arguments alone take {format_bytes(argument_bytes)}, so recomputation and blocks cannot help."
    allowed = job.options.allowed
    if all(allowed):
        return "Recomputation and loops over blocks were tried."
    if allowed.recompute:
        return "Recomputation was tried. Loops over blocks are turned off: leave out blocks=False to try them too."
    if allowed.blocks:
        return "Loops over blocks were tried. Recomputation is turned off: leave out recompute=False to try it too."
    return "Recomputation and loops over blocks are turned off: leave out recompute=False and blocks=False to try them."


def plan_job(job: Job, settings: Settings, caller: Caller, warns: bool = False) -> Planned:
    """`warns` is for a program's first plan: its fallbacks are then warned of, or refused."""
    name = job.program.name
    with progress(f"Planning {printable(name)} on {printable(settings.mesh)}") as show_progress:
        try:
            compilation = compile_with_stages(job, _Observer(show_progress, name, settings.strict if warns else None))
        except OverLimit as error:
            raise _does_not_fit(Planned(error.closest, settings, caller)) from None
    planned = Planned(compilation, settings, caller)
    if job.options.debugging.dump_to:
        text = planned.text(alone=True)  # The lowerings dump themselves on the way.
        compilation.recorder.dump("write.mlir", lambda: text)
    return planned


def announce_fallbacks(fallbacks: Iterable[Fallback], program: str, strict: bool) -> None:
    for fallback in dict.fromkeys(fallbacks):
        if strict:
            raise ShardingError(f"{fallback}. Give it a rule with sw.register_rule, or plan without strict.")
        warnings.warn_explicit(str(fallback), FallbackWarning, fallback.source.file or program, fallback.source.line)


class _Observer(Observer):
    """With None for `strict`, nothing is said of fallbacks."""

    def __init__(self, show_progress: Callable[[str], None], program: str, strict: bool | None) -> None:
        self._show_progress = show_progress
        self._program = program
        self._strict = strict

    def on_progress(self, doing: str) -> None:
        self._show_progress(doing)

    def on_fallbacks(self, ops: Sequence[Op]) -> None:
        if self._strict is not None:
            announce_fallbacks(map(fallback_of, ops), self._program, self._strict)
