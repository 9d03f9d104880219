"""The pipelines of a plan, and words for them."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Region
from shardwright.core.stages.schedule import DESCENDS, STAGES, Schedule
from shardwright.report.facts import Pipeline
from shardwright.report.names import file_and_line
from shardwright.report.units import format_count


def find_pipelines(body: Region) -> list[Pipeline]:
    """`body` is the program for one device, as it was planned."""
    pipelines = []
    for op in body.walk():
        schedule: Schedule | None = op.attr(STAGES)
        if schedule and op.name == "sw.scan":
            pipelines.append(
                Pipeline(
                    source=op.location(),
                    axis=schedule.axis.name,
                    stages=schedule.stages,
                    layers=schedule.layers,
                    microbatches=schedule.microbatches,
                    rounds=schedule.rounds,
                    lag=schedule.lag,
                    is_backward=op.attr(DESCENDS),
                    bubble=schedule.bubble,
                )
            )
    return pipelines


def describe_stages(pipelines: Sequence[Pipeline]) -> str:
    """Such as "4 stages over x". Empty without a pipeline."""
    return ", ".join(dict.fromkeys(f"{pipeline.stages:,} stages over {pipeline.axis}" for pipeline in pipelines))


def describe_pipeline(pipeline: Pipeline) -> str:
    dealt = f", dealt round {pipeline.rounds} times" if pipeline.rounds > 1 else ""
    microbatches = "1 microbatch" if pipeline.microbatches == 1 else f"{pipeline.microbatches:,} microbatches"
    return (
        f"{format_count(pipeline.layers, 'layer')} in {describe_stages([pipeline])}{dealt}, with {microbatches}. "
        f"The bubble takes {pipeline.bubble:.1%} of its time."
    )


def pipeline_totals(pipelines: Sequence[Pipeline]) -> list[str]:
    """A line for each. A backward pass shares that of its forward pass."""
    places: dict[str, str] = {}
    for pipeline in pipelines:
        places.setdefault(describe_pipeline(pipeline), file_and_line(pipeline.source))
    return [f"Pipeline at {place}: {text}" for text, place in places.items()]
