"""`shardwright reshard`: the collectives between two shardings of a tensor, and what they cost."""

from __future__ import annotations

from typing import Annotated, NamedTuple

import typer

from shardwright.api.boundary import constraint_of
from shardwright.cli import options
from shardwright.core.cost.timeline import estimate
from shardwright.core.ir import Region, Type, Value
from shardwright.core.sharding import Mesh
from shardwright.core.target import Machine
from shardwright.core.target.hardware_file import find_hardware
from shardwright.report.tables import table
from shardwright.report.units import format_bytes, format_seconds
from shardwright.stablehlo.dialect import STABLEHLO
from shardwright.stablehlo.targets import GPU


class _Row(NamedTuple):
    """One collective. The names are the keys that --json prints."""

    kind: str
    axes: list[str]
    operand: str
    bytes: float  # that a device receives


def reshard(
    tensor: Annotated[str, typer.Argument(help='An element type and a shape, such as "f32[1024,512]".')],
    mesh: Annotated[str, typer.Option(help="Axes and sizes, such as x=4,y=2.")],
    source: Annotated[str, typer.Option("--from", help='A sharding, such as "x,_" or "x,_; sum y".')],
    target: Annotated[str, typer.Option("--to", help='A sharding, such as "_,x*y".')],
    hardware: options.HardwareFlag = "h100",
    json: options.Json = False,
) -> None:
    """Show the cheapest collectives between two shardings of a tensor."""
    type = Type.parse(tensor)
    machine = Machine(Mesh.parse(mesh), find_hardware(hardware), GPU)
    old = constraint_of(source, "--from", (), type, machine.mesh).sharding
    new = constraint_of(target, "--to", (), type, machine.mesh).sharding

    b = STABLEHLO.builder(machine)
    old_tile = Value(type.with_shape(old.tile_shape(type.shape)))
    new_tile = b.reshard(old_tile, type, old, new)
    collectives = estimate(Region((old_tile,), tuple(b.ops), (new_tile,)), machine.hardware).collectives
    rows = [
        _Row(transfer.kind, list(map(str, transfer.axes)), str(event.op.operands[0].type), event.received_bytes)
        for event, transfer in collectives
    ]
    received = sum(row.bytes for row in rows)
    seconds = sum(event.seconds for event, _ in collectives)

    if json:
        options.print_json({"steps": [row._asdict() for row in rows], "bytes": received, "seconds": seconds})
        return
    out = options.console()
    out.print(f'{type} from "{old}" (tiles of {old_tile.type}) to "{new}" (tiles of {new_tile.type})')
    if not rows:
        out.print("Nothing moves.")
        return
    cells = [(row.kind, "*".join(row.axes), row.operand, format_bytes(row.bytes)) for row in rows]
    out.print(table(["step", "over", "operand", "bytes>"], cells))
    out.print(f"Each device receives {format_bytes(received)}. Modelled on {hardware}: {format_seconds(seconds)}.")
