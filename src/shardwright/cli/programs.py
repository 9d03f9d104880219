"""The commands that plan a StableHLO file."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console

from shardwright.api.beside_xla import BothTraffics, beside_xla
from shardwright.api.container import MAGIC
from shardwright.api.plan import Plan
from shardwright.api.unconstrained import UnconstrainedPlan
from shardwright.cli import options
from shardwright.cli.options import console, name_of, print_json
from shardwright.cli.planning import PlanFlags, plan_content, plan_file, rank_file, summarize
from shardwright.core.errors import ShardingError
from shardwright.core.system import files
from shardwright.report.explain import describe_rewrites, is_partly_hidden, rewrite_totals
from shardwright.report.pipelines import pipeline_totals
from shardwright.report.tables import printable, table
from shardwright.report.units import format_bytes, format_seconds
from shardwright.stablehlo.reader.parse import bytecode


def partition(
    file: options.File,
    mesh: options.MeshFlag = None,
    ins: options.Ins = None,
    outs: options.Outs = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="Where to write. A name in .mlirbc gets bytecode, one in .plan a plan."),
    ] = None,
    donate: options.Donate = None,
    hardware: options.HardwareFlag = "h100",
    limit: options.Limit = None,
    recompute: options.Recompute = True,
    blocks: options.Blocks = True,
    stages: options.Stages = True,
    method: options.Method = "search",
    strict: options.Strict = False,
    keep_constraints: options.KeepConstraints = True,
    with_xla: Annotated[
        bool, typer.Option("--beside-xla", help="Also print what a device receives under XLA's own partitioner.")
    ] = False,
    trace: options.Trace = None,
    dump_to: options.DumpTo = None,
    json: options.Json = False,
) -> None:
    """Write the program that each device runs. Without -o it goes to standard output."""
    to_file = output not in (None, "-")
    _check_trace_has_output(trace, is_taken=json or not to_file)
    flags = PlanFlags(
        mesh=mesh,
        ins=ins,
        outs=outs,
        donate=donate,
        hardware=hardware,
        method=method,
        strict=strict,
        keep_constraints=keep_constraints,
        memory_limit=limit,
        recompute=recompute,
        blocks=blocks,
        stages=stages,
        dump_to=dump_to,
    )
    content = files.read(file)
    name = name_of(file)
    if with_xla and content.startswith(MAGIC):
        raise ShardingError(f"{name} is a saved plan, and --beside-xla needs the module that it was made of.")
    plan = plan_content(content, name, flags)
    both = beside_xla(plan, content, name, own_ins=not ins, own_outs=not outs) if with_xla else None
    if trace:
        plan.save_trace(trace)
    if to_file or not json:
        _write_program(plan, output or "-")
    if json:
        compared = {"beside_xla": {who: traffic._asdict() for who, traffic in both._asdict().items()}} if both else {}
        print_json(summarize(plan) | compared | ({} if to_file else {"stablehlo": plan.stablehlo()}))
        return
    out = console(stderr=not to_file or trace == "-")
    _print_traffic(out, plan, hardware)
    if both:
        out.print(_beside_xla_table(both))


def _beside_xla_table(both: BothTraffics) -> str:
    rows = []
    for name, traffic in (("Shardwright", both.shardwright), ("XLA", both.xla)):
        kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(traffic.collectives.items()))
        rows.append((name, format_bytes(traffic.bytes), kinds or "none"))
    return table(["compiled for CPUs", "receives>", "collectives"], rows)


def _check_trace_has_output(trace: str | None, is_taken: bool) -> None:
    if trace == "-" and is_taken:
        raise ShardingError("--trace - needs standard output, and so does the command's other output. Name a file.")


def _write_program(plan: Plan, path: str) -> None:
    if path.endswith(".plan"):
        plan.save(path)
    elif path.endswith(".mlirbc"):
        files.write(path, bytecode(plan.stablehlo()))
    else:
        files.write(path, plan.stablehlo().encode())


def _print_traffic(out: Console, plan: Plan, hardware: str) -> None:
    groups = defaultdict(list)
    for collective in plan.collectives:
        groups[collective.kind, "*".join(collective.axes)].append(collective)
    rows = []
    for (kind, axes), group in groups.items():
        trips = sum(collective.trips for collective in group)
        received = sum(collective.bytes for collective in group)
        rows.append((kind, axes, trips, format_bytes(received)))
    if rows:
        out.print(table(["collective", "over", "count>", "bytes>"], rows))
    cost = plan.cost
    out.print(
        f"Each of {plan.mesh.size} devices receives {format_bytes(cost.bytes)}. "
        f"Modelled on {hardware}: {format_seconds(cost.seconds)}, {format_bytes(cost.peak_memory)} held."
    )
    if is_partly_hidden(cost.transfer_seconds, cost.exposed_seconds):
        exposed = format_seconds(cost.exposed_seconds)
        out.print(f"Collectives take {format_seconds(cost.transfer_seconds)}, of which {exposed} is exposed.")
    for line in pipeline_totals(plan.pipelines) + rewrite_totals(plan.rewrites):
        out.print(printable(line))
    if isinstance(plan, UnconstrainedPlan):
        for line in plan._describe_constraints():
            out.print(printable(line))


def search(
    file: options.File,
    devices: Annotated[
        list[int], typer.Option(min=1, help="How many devices the mesh has. Repeat it to find the fewest that fit.")
    ],
    donate: options.Donate = None,
    hardware: options.HardwareFlag = "h100",
    limit: options.Limit = None,
    recompute: options.Recompute = True,
    blocks: options.Blocks = True,
    stages: options.Stages = True,
    keep_constraints: options.KeepConstraints = False,
    json: options.Json = False,
) -> None:
    """Plan on several shapes of mesh, and rank them by modelled time."""
    flags = PlanFlags(
        donate=donate,
        memory_limit=limit,
        recompute=recompute,
        blocks=blocks,
        stages=stages,
        keep_constraints=keep_constraints,
    )
    ranking = rank_file(file, devices, hardware, flags)
    if json:
        print_json([summarize(plan) for plan in ranking])
    else:
        console().print(repr(ranking))


def explain(
    file: Annotated[str, typer.Argument(metavar="FILE", help="StableHLO, or a saved plan; - for standard input.")],
    mesh: options.MeshFlag = None,
    ins: options.Ins = None,
    outs: options.Outs = None,
    donate: options.Donate = None,
    hardware: options.HardwareFlag = "h100",
    limit: options.Limit = None,
    recompute: options.Recompute = True,
    blocks: options.Blocks = True,
    stages: options.Stages = True,
    method: options.Method = "search",
    rows: Annotated[int, typer.Option(min=1, help="How many of the costliest collectives to show.")] = 5,
    advice: Annotated[bool, typer.Option(help="Plan again to find the changes that save most.")] = True,
    html: Annotated[str | None, typer.Option(help="Also write a report to this file.")] = None,
    tradeoff: Annotated[bool, typer.Option("--tradeoff", help="Plan again to show step time against memory.")] = False,
    keep_constraints: options.KeepConstraints = True,
    trace: options.Trace = None,
    dump_to: options.DumpTo = None,
    json: options.Json = False,
) -> None:
    """Say what a plan costs, why each collective is there, and what would save most."""
    _check_trace_has_output(trace, is_taken=json or html == "-")
    flags = PlanFlags(
        mesh=mesh,
        ins=ins,
        outs=outs,
        donate=donate,
        hardware=hardware,
        method=method,
        keep_constraints=keep_constraints,
        memory_limit=limit,
        recompute=recompute,
        blocks=blocks,
        stages=stages,
        dump_to=dump_to,
    )
    plan = plan_file(file, flags)
    if trace:
        plan.save_trace(trace)
    curve = plan.tradeoff() if tradeoff else []
    if html:
        plan.report(html, advice=None if advice else False)
    if json:
        changes = plan.advice() if advice and plan._can_plan_again else []
        savings = [{"text": change.text, "seconds": change.seconds, "bytes": change.bytes} for change in changes]
        summary = summarize(plan) | {"advice": savings}
        if tradeoff:
            summary["tradeoff"] = [asdict(point.cost) for point in curve]
        print_json(summary)
    elif "-" not in (html, trace):
        console().print(str(plan.explain(rows=rows, advice=advice)))
        if tradeoff:
            console().print(f"\nStep time against memory\n{_tradeoff_table(curve)}")


def _tradeoff_table(plans: list[Plan]) -> str:
    rows = []
    for plan in plans:
        how = describe_rewrites(plan.rewrites) or "as written"
        rows.append((format_bytes(plan.cost.peak_memory), format_seconds(plan.cost.seconds), how))
    return table(["peak memory>", "modelled time>", "how"], rows)
