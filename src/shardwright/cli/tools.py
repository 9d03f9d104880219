"""The commands that take no program. Each imports its code when it runs, so `solve` does not wait for JAX."""

from __future__ import annotations

from typing import Annotated

import typer

from shardwright.cli import options


def demo(
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Training steps.")] = 6, json: options.Json = False
) -> None:
    """Train a small Llama on 8 CPU devices, compare its traffic with XLA's, and fit a model into less memory."""
    from shardwright.cli.demo import run_demo

    run_demo(steps, as_json=json)


def solve(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="The contest's JSON, also gzipped; - for standard input.")
    ],
    seconds: Annotated[float, typer.Option(min=0, help="How long to take in all, reading included.")] = 30,
    json: options.Json = False,
) -> None:
    """Solve a problem of the ASPLOS 2025 contest on intra-operator parallelism, and print the chosen strategies."""
    from shardwright.cli.solve import run

    answer = run(file, seconds)
    if json:
        options.print_json(answer)
    else:
        print(answer["strategies"])


def calibrate(
    mesh: Annotated[str | None, typer.Option(help="Axes and sizes. By default one axis, x, of all devices.")] = None,
    output: Annotated[str, typer.Option("--output", "-o", help="Where to write; - for standard output.")] = "-",
    cluster: Annotated[bool, typer.Option(help="Join the job's other processes first, as under Slurm.")] = False,
) -> None:
    """Measure compute, memory and each axis's links, and write a file that --hardware and hardware= take."""
    from shardwright.cli.calibrate import write_hardware_file

    write_hardware_file(output, mesh, cluster)
