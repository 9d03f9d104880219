"""The `shardwright` command. It prints a refusal as one message, and exits with 1.

Only the module of the command that is called is imported, so one that needs no JAX does not wait for it.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, NamedTuple

import typer

from shardwright.cli.options import print_diagnostic
from shardwright.core.errors import ShardingError
from shardwright.core.internal import describe_internal_error


class _Command(NamedTuple):
    # It has a function of the command's name. It may have `NOTES` for the help, and a class `Command` to parse flags.
    module: str
    example: str


_COMMANDS = {
    "demo": _Command("tools", "--steps 10"),
    "partition": _Command("programs", 'model.mlir --mesh data=2,model=4 --in "data,_" --in "_,model" -o out.mlir'),
    "explain": _Command("programs", 'model.mlir --mesh data=2,model=4 --in "data,_" --html plan.html'),
    "search": _Command("programs", "step.mlir --devices 64 --donate 0 --memory-limit 70GiB"),
    "reshard": _Command("reshard", '"f32[1024,512]" --mesh x=4,y=2 --from "x,y" --to "y,x"'),
    "calibrate": _Command("tools", "--mesh data=2,model=4 -o machine.json"),
    "solve": _Command("tools", "asplos-2025-iopddl-G.json.gz --seconds 30"),
    "opt": _Command("opt", "model.mlir --sharding-propagation --shard-partition -o out.mlir"),
    "layout": _Command("layout", '"lane_layout = [2, 8], lane_data = [1, 2]" --shape 4x16 --svg lanes.svg'),
    "run": _Command("run", "out.mlir --inputs in.npz --output out.npz"),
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
    called = sys.argv[1] if len(sys.argv) > 1 else ""
    for name in [called] if called in _COMMANDS else _COMMANDS:
        _register(app, name)
    try:
        app()
    except ShardingError as error:
        print_diagnostic("error", error)
        sys.exit(1)
    except Exception as error:
        print_diagnostic("error", f"{describe_internal_error(error)} Please report it, with the input.")
        sys.exit(1)


def _register(app: typer.Typer, name: str) -> None:
    command = _COMMANDS[name]
    module = import_module(f"shardwright.cli.{command.module}")
    notes = getattr(module, "NOTES", "")
    epilog = f"{notes}Example: shardwright {name} {command.example}"
    app.command(cls=getattr(module, "Command", None), epilog=epilog)(getattr(module, name))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shardwright {version('shardwright')}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")


def _root(_: Annotated[bool, _VERSION] = False) -> None:
    pass
