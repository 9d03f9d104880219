"""The commands that plan a StableHLO file."""

from __future__ import annotations

from collections import defaultdict
from typing import Annotated

import typer

from shardwright.api.meshes import rank
from shardwright.cli import options as flags
from shardwright.cli import planned
from shardwright.cli.options import console, print_json
from shardwright.core.system import files
from shardwright.report.tables import table
from shardwright.report.units import duration, size
from shardwright.stablehlo.reader.parse import bytecode


def partition(
    file: flags.File,
    mesh: flags.MeshFlag = None,
    ins: flags.Ins = None,
    outs: flags.Outs = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="Where to write. A name in .mlirbc gets bytecode, one in .plan a plan."),
    ] = None,
    donate: flags.Donate = None,
    hardware: flags.HardwareFlag = "h100",
    limit: flags.Limit = None,
    method: flags.Method = "search",
    strict: flags.Strict = False,
    dump_to: flags.DumpTo = None,
    json: flags.Json = False,
) -> None:
    """Write the program that each device runs. Without -o it goes to standard output."""
    plan = planned.plan_file(file, mesh, ins, outs, donate, hardware, method, strict, limit, dump_to)
    text, to_file = plan.stablehlo(), output not in (None, "-")
    if output and output.endswith(".plan"):
        plan.save(output)
    elif to_file or not json:
        files.write(output or "-", bytecode(text) if output and output.endswith(".mlirbc") else text.encode())
    if json:
        report = planned.summary(plan)
        print_json(report if to_file else report | {"stablehlo": text})
        return
    groups = defaultdict(list)
    for collective in plan.collectives:
        groups[collective.kind, "*".join(collective.axes)].append(collective)
    rows = [(*key, sum(c.trips for c in group), size(sum(c.bytes for c in group))) for key, group in groups.items()]
    out, cost = console(stderr=not to_file), plan.cost
    if rows:
        out.print(table(["collective", "over", "count>", "bytes>"], rows))
    out.print(
        f"Each of {plan.mesh.size} devices receives {size(cost.bytes)}. "
        f"Modelled on {hardware}: {duration(cost.seconds)}, {size(cost.peak_memory)} held."
    )


def search(
    file: flags.File,
    devices: Annotated[int, typer.Option(min=1, help="How many devices the mesh has.")],
    donate: flags.Donate = None,
    hardware: flags.HardwareFlag = "h100",
    limit: flags.Limit = None,
    json: flags.Json = False,
) -> None:
    """Plan on several shapes of mesh, and rank them by modelled time."""
    ranking = rank(
        lambda mesh: planned.plan_file(file, str(mesh), None, None, donate, hardware, "search", False, limit),
        devices,
        hardware,
    )
    print_json([planned.summary(plan) for plan in ranking]) if json else console().print(repr(ranking))


def explain(
    file: Annotated[str, typer.Argument(metavar="FILE", help="StableHLO, or a saved plan; - for standard input.")],
    mesh: flags.MeshFlag = None,
    ins: flags.Ins = None,
    outs: flags.Outs = None,
    donate: flags.Donate = None,
    hardware: flags.HardwareFlag = "h100",
    limit: flags.Limit = None,
    method: flags.Method = "search",
    rows: Annotated[int, typer.Option(min=1, help="How many of the costliest collectives to show.")] = 5,
    advice: Annotated[bool, typer.Option(help="Plan again to find the changes that save most.")] = True,
    html: Annotated[str | None, typer.Option(help="Also write a report to this file.")] = None,
    dump_to: flags.DumpTo = None,
    json: flags.Json = False,
) -> None:
    """Say what a plan costs, why each collective is there, and what would save most."""
    plan = planned.plan_file(file, mesh, ins, outs, donate, hardware, method, False, limit, dump_to)
    if html:
        plan.report(html)
    if json:
        found = plan.advice() if advice and plan._can_plan_again else []
        print_json(
            planned.summary(plan)
            | {"advice": [{"text": a.text, "seconds": a.seconds, "bytes": a.bytes} for a in found]}
        )
    elif html != "-":
        console().print(str(plan.explain(rows=rows, advice=advice)))
