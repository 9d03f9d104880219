"""The `shardwright` command. It prints a refusal as one message, and exits with 1."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from shardwright.cli.options import tell
from shardwright.core.errors import ShardingError

# The module of each command, and an example. Only the one that is called is imported.
_COMMANDS = {
    "demo": ("tools", "--steps 10"),
    "partition": ("programs", 'model.mlir --mesh data=2,model=4 --in "data,_" --in "_,model" -o out.mlir'),
    "explain": ("programs", 'model.mlir --mesh data=2,model=4 --in "data,_" --html plan.html'),
    "search": ("programs", "step.mlir --devices 64 --donate 0 --memory-limit 70GiB"),
    "reshard": ("tools", '"f32[1024,512]" --mesh x=4,y=2 --from "x,y" --to "y,x"'),
    "calibrate": ("tools", "--mesh data=2,model=4 -o machine.json"),
    "solve": ("tools", "asplos-2025-iopddl-G.json.gz --seconds 30"),
    "opt": ("opt", "model.mlir --sharding-propagation --shard-partition -o out.mlir"),
    "layout": ("layout", '"lane_layout = [2, 8], lane_data = [1, 2]" --shape 4x16 --svg lanes.svg'),
    "run": ("run", "out.mlir --inputs in.npz --output out.npz"),
}


def run() -> None:
    app = typer.Typer(
        help="Turn a tensor program written for one device into the program that each device of a mesh runs.",
        epilog="Example: shardwright demo",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_root)
    for name in [name for name in sys.argv[1:2] if name in _COMMANDS] or _COMMANDS:
        module, example = import_module(f"shardwright.cli.{_COMMANDS[name][0]}"), _COMMANDS[name][1]
        epilog = f"{getattr(module, 'NOTES', '')}Example: shardwright {name} {example}"
        app.command(cls=getattr(module, "Command", None), epilog=epilog)(getattr(module, name))
    try:
        app()
    except ShardingError as error:
        tell("error", error)
        sys.exit(1)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"shardwright {version('shardwright')}")
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    pass
