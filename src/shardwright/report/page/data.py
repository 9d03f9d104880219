"""All that the page shows, as JSON. Sums and words are made here, so the page agrees with `explain`.

A *figure* is a number with its text. Records refer to each other by their positions in these lists:

    collectives   a row for the like collectives of repeated layers   -> line, tensor, tilings
    lines         of source, with their times                         -> tensors
    tensors       one for each name                                   -> tilings
    tilings       how a shape lies under a sharding: see `tilings.py`
    memory.curve  the moments of the program                          -> line
    timeline      the two streams: see `timeline.py`                  -> line, collective
    rewrites, pipelines                                               -> line
    advice                                                            -> line
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shardwright.core.sharding import Axes, Mesh, Sharding, count
from shardwright.core.sharding.html import describe_group, offset_along
from shardwright.core.stages.schedule import Schedule
from shardwright.report.explain import NO_ADVICE, OTHER_LINES, describe_advice, describe_rewrites
from shardwright.report.facts import Advice, Collective, Cost, Details, Fallback, Held, Pipeline, Rewrite, Streams
from shardwright.report.layers import CollectiveGroup, group_by_layer
from shardwright.report.names import brief_mesh
from shardwright.report.page.tilings import Json, TensorList
from shardwright.report.page.timeline import encode_streams
from shardwright.report.pipelines import describe_pipeline
from shardwright.report.units import format_bytes, format_count, format_seconds

_MAX_DRAWN_DEVICES = 64
_MAX_DRAWN_STAGES = 32
_GROUP_WIDTH = 32  # characters
# A limit further above the peak than this would flatten the curve, and is only named.
_MAX_DRAWN_LIMIT = 2
_NOT_ADVISED = "Not looked for, since that plans again. Call plan.advice() first. A plan from a file cannot give any."
_NO_STREAMS = "The plan's file is from an earlier release, which kept no timeline."
_NO_TIME = "The step takes no time."


class TradeoffPoint(NamedTuple):
    """The same program under another memory limit."""

    cost: Cost
    rewrites: Sequence[Rewrite]


class Contents(NamedTuple):
    heading: Sequence[str]
    mesh: Mesh
    cost: Cost
    memory_limit: float | None
    collectives: Sequence[Collective]
    fallbacks: Sequence[Fallback]
    details: Details
    streams: Streams | None  # None for an old file
    advice: Sequence[Advice] | None  # None if none was looked for
    rewrites: Sequence[Rewrite]
    pipelines: Sequence[Pipeline]
    tradeoff: Sequence[TradeoffPoint]  # empty unless it was asked for


def encode(contents: Contents) -> Json:
    return _Encoder(contents).encode()


def _figure(value: float, format: Callable[[float], str]) -> Json:
    return {"value": value, "text": format(value)}


def _traffic(collectives: Sequence[Collective]) -> Json:
    """The columns of figures in the table of collectives."""
    return {
        "exposed": _figure(sum(collective.exposed_seconds for collective in collectives), format_seconds),
        "time": _figure(sum(collective.seconds for collective in collectives), format_seconds),
        "bytes": _figure(sum(collective.bytes for collective in collectives), format_bytes),
        "count": _figure(sum(collective.trips for collective in collectives), "{:,}".format),
    }


class _Encoder:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._mesh = contents.mesh
        self._details = contents.details
        self._tensors = TensorList(contents.details.tensors, contents.mesh)
        self._line_numbers = {(line.file, line.line): i for i, line in enumerate(contents.details.lines)}
        files = [line.file for line in contents.details.lines]
        files += [collective.source.file for collective in contents.collectives]
        self._file_names = _short_names(files)

    def encode(self) -> Json:
        contents = self._contents
        title, *totals = contents.heading
        groups = group_by_layer(contents.collectives)
        return {
            "title": title,
            "totals": totals,
            "fallbacks": list(dict.fromkeys(map(str, contents.fallbacks))),
            "advice": self._advice(),
            "mesh": self._grid(),
            "collectives": list(map(self._collective, groups)),
            "traffic": _traffic(contents.collectives),
            "lines": self._lines(),
            "compute": _figure(sum(line.seconds for line in self._details.lines), format_seconds),
            "hidden": _figure(contents.cost.transfer_seconds - contents.cost.exposed_seconds, format_seconds),
            "step": _figure(contents.cost.seconds, format_seconds),
            **self._timeline(groups),
            "tensors": self._tensors.tensors,
            "tilings": self._tensors.tilings,
            "memory": self._memory(),
            "rewrites": list(map(self._rewrite, contents.rewrites)),
            "pipelines": list(map(self._pipeline, contents.pipelines)),
            "tradeoff": self._tradeoff() if contents.tradeoff else None,
        }

    def _place(self, file: str, line: int) -> Json:
        at = f"{self._file_names.get(file, file)}:{line}" if file else "no line"
        return {"at": at, "line": self._line_numbers.get((file, line))}

    def _timeline(self, groups: Sequence[CollectiveGroup]) -> Json:
        streams = self._contents.streams
        step_s = self._contents.cost.seconds
        if streams is None or not step_s:
            return {"timeline": None, "noTimeline": _NO_STREAMS if streams is None else _NO_TIME}
        rows = {position: row for row, group in enumerate(groups) for position in group.positions}
        return {"timeline": encode_streams(streams, step_s, self._line_numbers, rows)}

    def _advice(self) -> list[Json]:
        advice = self._contents.advice
        if not advice:
            return [{"text": _NOT_ADVISED if advice is None else NO_ADVICE, "line": None}]
        return [
            {"text": describe_advice(item), "line": self._line_numbers.get(item.source[:2]) if item.source else None}
            for item in advice
        ]

    def _grid(self) -> Json:
        mesh = self._mesh
        is_drawn = mesh.size <= _MAX_DRAWN_DEVICES
        brief = brief_mesh(mesh)
        return {
            "axes": [{"name": name, "size": size} for name, size in zip(brief.names, brief.sizes, strict=True)],
            "devices": list(mesh.device_ids or range(mesh.size)) if is_drawn else [],
            "text": format_count(mesh.size, "device"),
        }

    def _collective(self, group: CollectiveGroup) -> Json:
        total = group.total
        tensor, tilings = self._tensors.find(self._details.moved[group.positions[0]])
        return {
            **_traffic([total]),
            **self._place(total.source.file, total.source.line),
            "kind": total.kind,
            "over": "*".join(total.axes),
            "reason": total.reason,
            "group": self._group(total),
            "tensor": tensor,
            "tilings": tilings,
            "moments": sorted({self._moment(self._details.times[i]) for i in group.positions}),
        }

    def _moment(self, share: float) -> int:
        """The point of the curve that lies this far along it."""
        points = len(self._details.curve)
        return min(round(share * points), points - 1)

    def _group(self, collective: Collective) -> Json:
        """The devices that communicate with the first."""
        mesh = self._mesh
        axes = _parse_axes(collective.axes, mesh)
        members = count(axes)
        text = f"The {collective.kind} runs among {members:,} devices: {describe_group(mesh, 0, axes, _GROUP_WIDTH)}"
        if members < mesh.size:
            text += f", and likewise in {format_count(mesh.size // members - 1, 'other group')}"
        is_drawn = mesh.size <= _MAX_DRAWN_DEVICES
        return {
            "axes": [axis.name for axis in axes],
            "positions": [offset_along(axes, member) for member in range(members)] if is_drawn else [],
            "text": f"{text}.",
        }

    def _lines(self) -> list[Json]:
        moving: dict[tuple[str, int], float] = defaultdict(float)
        for collective in self._contents.collectives:
            moving[collective.source.file, collective.source.line] += collective.exposed_seconds
        lines = []
        for line, tensors in zip(self._details.lines, self._details.line_tensors, strict=True):
            key = line.file, line.line
            lines.append(
                {
                    "at": self._place(*key)["at"],
                    "file": self._file_names[line.file] or "Ops without a line",
                    "number": line.line or "",
                    "text": line.text,
                    "collectives": _figure(moving[key], format_seconds) if key in moving else None,
                    "compute": _figure(line.seconds, format_seconds) if line.seconds else None,
                    "tensors": self._tensors.largest_first(tensors),
                }
            )
        return lines

    def _rewrite(self, rewrite: Rewrite) -> Json:
        how = describe_rewrites([rewrite])
        place = self._place(rewrite.source.file, rewrite.source.line) if how else {"at": OTHER_LINES, "line": None}
        return {
            "bytes": _figure(rewrite.bytes, format_bytes),
            "time": _figure(rewrite.seconds, format_seconds),
            "how": how,
            **place,
        }

    def _pipeline(self, pipeline: Pipeline) -> Json:
        """`starts` has the first busy tick of each stage that is drawn."""
        axis = self._mesh.axis(pipeline.axis)
        schedule = Schedule(axis, pipeline.layers, pipeline.microbatches, pipeline.rounds, pipeline.lag)
        starts = range(0, schedule.delay + 1, schedule.lag)[:: -1 if pipeline.is_backward else 1]
        work = schedule.work()
        return {
            "title": "Backward" if pipeline.is_backward else "Forward",
            "text": describe_pipeline(pipeline),
            "undrawn": f" The first {_MAX_DRAWN_STAGES} stages are drawn." if len(starts) > _MAX_DRAWN_STAGES else "",
            "ticks": schedule.ticks,
            "starts": list(starts[:_MAX_DRAWN_STAGES]),
            "microbatches": (
                pipeline.microbatches - 1 - work.microbatch if pipeline.is_backward else work.microbatch
            ).tolist(),
            "rounds": work.round.tolist(),
            "roundCount": pipeline.rounds,
            **self._place(pipeline.source.file, pipeline.source.line),
        }

    def _tradeoff(self) -> Json:
        contents = self._contents
        costs = [contents.cost, *(point.cost for point in contents.tradeoff)]
        nanoseconds = _ticks(1e9 * max(cost.seconds for cost in costs))
        return {
            "points": [
                _point(cost, describe_rewrites(rewrites) or "as written") for cost, rewrites in contents.tradeoff
            ],
            "own": _point(contents.cost, "this plan, in the ring"),
            "memoryScale": [_figure(tick, format_bytes) for tick in _ticks(max(cost.peak_memory for cost in costs))],
            "timeScale": [_figure(tick / 1e9, format_seconds) for tick in nanoseconds],
        }

    def _memory(self) -> Json:
        peak = self._contents.cost.peak_memory
        limit = self._contents.memory_limit
        drawn_limit = limit if limit and limit <= _MAX_DRAWN_LIMIT * peak else None
        curve = self._details.curve
        alive = list(self._details.alive)
        unlisted = peak - sum(held.bytes for held in alive)
        if abs(unlisted) >= 1:
            alive.append(Held(unlisted, "the remainder, which the plan's file does not list"))
        return {
            "peak": _figure(peak, format_bytes),
            "peakMoment": max(range(len(curve)), key=lambda moment: curve[moment].bytes, default=None),
            "limit": _figure(drawn_limit, format_bytes) if drawn_limit else None,
            "scale": [_figure(tick, format_bytes) for tick in _ticks(max(peak, drawn_limit or 0))],
            "curve": [{"bytes": _figure(held, format_bytes), **self._place(file, line)} for held, file, line in curve],
            "alive": [{"bytes": _figure(held.bytes, format_bytes), "what": held.what} for held in alive],
        }


def _point(cost: Cost, how: str) -> Json:
    return {
        "memory": _figure(cost.peak_memory, format_bytes),
        "time": _figure(cost.seconds, format_seconds),
        "how": how,
    }


def _ticks(highest: float) -> list[float]:
    """Round numbers from 0 to `highest` or just past it.

    >>> _ticks(43.4)
    [0, 20, 40, 60]
    """
    power = 10 ** math.floor(math.log10(max(highest / 4, 1)))
    step = next(factor * power for factor in (1, 2, 5, 10) if 4 * factor * power >= highest)
    return [i * step for i in range(max(math.ceil(highest / step), 1) + 1)]


def _short_names(files: Iterable[str]) -> dict[str, str]:
    """For each file, as much of the end of its path as tells it from the others.

    >>> _short_names(["/a/layers/mlp.py", "/a/kernels/mlp.py", "/a/train.py"]).values()
    dict_values(['layers/mlp.py', 'kernels/mlp.py', 'train.py'])
    """
    endings = {}
    for file in dict.fromkeys(files):
        parts = re.split(r"[/\\]", file)
        endings[file] = ["/".join(parts[-length:]) for length in range(1, len(parts) + 1)]
    uses = Counter(ending for own in endings.values() for ending in own)
    return {file: next((ending for ending in own if uses[ending] == 1), file) for file, own in endings.items()}


def _parse_axes(names: Sequence[str], mesh: Mesh) -> Axes:
    """Each is the bare name of an axis, or a sub-axis in the notation of shardings."""
    axes: Axes = ()
    for name in names:
        axes += (mesh.axis(name),) if name in mesh.names else Sharding.parse(name, mesh).dims[0]
    return axes
