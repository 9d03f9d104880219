"""The flags that several commands share, and how commands print."""

from __future__ import annotations

import json
from typing import Annotated, Literal

import typer
from rich.console import Console

from shardwright.core.target.presets import PRESETS
from shardwright.report.tables import printable

_SHARDING = 'such as "data,_" or "auto". Repeat it in order, or start with a position, as in "3=data,_".'

File = Annotated[str, typer.Argument(metavar="FILE", help="StableHLO text or bytecode; - for standard input.")]
MeshFlag = Annotated[
    str | None, typer.Option("--mesh", help="Axes and sizes, such as data=2,model=4. By default the module's.")
]
Ins = Annotated[list[str] | None, typer.Option("--in", "--in-sharding", help=f"An argument's sharding, {_SHARDING}")]
Outs = Annotated[
    list[str] | None, typer.Option("--out", "--out-sharding", help="A result's sharding, written as for --in.")
]
Donate = Annotated[
    list[int] | None, typer.Option("--donate", help="The position of a donated argument. May be repeated.")
]
HardwareFlag = Annotated[
    str, typer.Option("--hardware", help=f"One of {', '.join(PRESETS)}, or a file from calibrate.")
]
Limit = Annotated[
    str | None,
    typer.Option("--memory-limit", help="What a device may hold, such as 70GiB or inf. By default its memory."),
]
Recompute = Annotated[
    bool, typer.Option("--recompute/--no-recompute", help="Whether values may be computed again, to fit the limit.")
]
Blocks = Annotated[
    bool, typer.Option("--blocks/--no-blocks", help="Whether ops may run in blocks, to fit or to hide transfers.")
]
Stages = Annotated[bool, typer.Option("--stages/--no-stages", help="Whether a loop over layers may run as a pipeline.")]
Method = Annotated[str, typer.Option("--method", help="search, propagate, or propagate:ORDER.")]
Strict = Annotated[bool, typer.Option("--strict", help="Refuse an op that has no rule.")]
KeepConstraints = Annotated[
    bool,
    typer.Option(
        "--keep-constraints/--no-keep-constraints",
        help="Whether the sharding constraints inside the program hold. If not, say what they would cost.",
    ),
]
Chip = Annotated[
    Literal["pvc", "bmg", "arc"] | None,
    typer.Option(help="Refuse XeGPU that this chip cannot run. By default the target."),
]
DumpTo = Annotated[str | None, typer.Option("--dump-to", help="A folder that gets the program after each pass.")]
Trace = Annotated[str | None, typer.Option("--trace", help="Also write a trace for Perfetto to this file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def name_of(file: str) -> str:
    return "<stdin>" if file == "-" else file


def print_diagnostic(severity: str, message: object) -> None:
    """Print an error or a warning. It may quote a file, whose control characters must not reach the terminal."""
    lines = f"{severity}: {message}".split("\n")
    console(stderr=True).print("\n".join(map(printable, lines)))
