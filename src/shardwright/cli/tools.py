"""The commands that need no program."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Annotated

import typer

from shardwright.api.boundary import constraint_of
from shardwright.api.settings import Settings
from shardwright.cli import options as flags
from shardwright.cli import planned
from shardwright.cli.options import console, print_json
from shardwright.core.cost.timeline import estimate
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Region, Type, Value
from shardwright.core.sharding import Mesh
from shardwright.core.system import files
from shardwright.core.system.progress import progress
from shardwright.core.target import Machine
from shardwright.core.target.hardware_file import encode_hardware, find_hardware
from shardwright.report.tables import table
from shardwright.report.units import duration, size
from shardwright.stablehlo.dialect import STABLEHLO
from shardwright.stablehlo.targets import GPU


def demo(
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Training steps.")] = 6, json: flags.Json = False
) -> None:
    """Train a small Llama on 8 CPU devices, and compare its traffic with XLA's."""
    from shardwright.cli.demo import AXES, MODEL, Demo

    run, out, losses = Demo(), console(stderr=json), []
    out.print(f"A Llama of {MODEL.layers} layers on 8 CPU devices ({Mesh.of(AXES)}), annotated only on its boundary.\n")
    out.print("step  Shardwright  one device", style="bold")
    for step, (loss, expected) in enumerate(run.losses(steps), 1):
        out.print(f"{step:4} {loss:12.5f} {expected:11.5f}")
        losses.append({"shardwright": loss, "one_device": expected})
    both = run.comparison()
    out.print(f"\nOne step on one device of the mesh, read off the two compiled programs:\n\n{both}")
    out.print(f"\nShardwright moves {both.shardwright.bytes / both.xla.bytes:.2f} of XLA's bytes.")
    if json:
        print_json({"losses": losses, **asdict(both)})
    if not all(math.isclose(*pair.values(), rel_tol=1e-2, abs_tol=1e-3) for pair in losses):
        raise ShardingError(
            "The losses differ from those on one device. That is a fault in Shardwright: please report it."
        )


def reshard(
    tensor: Annotated[str, typer.Argument(help='An element type and a shape, such as "f32[1024,512]".')],
    mesh: Annotated[str, typer.Option(help="Axes and sizes, such as x=4,y=2.")],
    source: Annotated[str, typer.Option("--from", help='A sharding, such as "x,_" or "x,_; sum y".')],
    target: Annotated[str, typer.Option("--to", help='A sharding, such as "_,x*y".')],
    hardware: flags.HardwareFlag = "h100",
    json: flags.Json = False,
) -> None:
    """Show the cheapest collectives between two shardings of a tensor."""
    type = Type.parse(tensor)
    b = STABLEHLO.builder(Machine(Mesh.parse(mesh), find_hardware(hardware), GPU))
    old, new = (
        constraint_of(text, flag, (), type, b.mesh).sharding for flag, text in (("--from", source), ("--to", target))
    )
    tile = Value(type.with_shape(old.tile_shape(type.shape)))
    last = b.reshard(tile, type, old, new)
    steps = estimate(Region((tile,), tuple(b.ops), (last,)), b.machine.hardware).collectives
    rows = [(t.kind, list(map(str, t.axes)), str(e.op.operands[0].type), e.received_bytes) for e, t in steps]
    total = sum(event.received_bytes for event, _ in steps)
    seconds = sum(event.seconds for event, _ in steps)
    if json:
        print_json(
            {
                "steps": [dict(zip(("kind", "axes", "operand", "bytes"), row, strict=True)) for row in rows],
                "bytes": total,
                "seconds": seconds,
            }
        )
        return
    out = console()
    out.print(f'{type} from "{old}" (tiles of {tile.type}) to "{new}" (tiles of {last.type})')
    if rows:
        out.print(
            table(["step", "over", "operand", "bytes>"], [(k, "*".join(axes), t, size(n)) for k, axes, t, n in rows])
        )
    out.print(
        f"Each device receives {size(total)}. Modelled on {hardware}: {duration(seconds)}."
        if rows
        else "Nothing moves."
    )


def solve(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="The contest's JSON, also gzipped; - for standard input.")
    ],
    seconds: Annotated[float, typer.Option(min=0, help="How long to take in all, reading included.")] = 30,
    json: flags.Json = False,
) -> None:
    """Solve a problem of the ASPLOS 2025 contest on intra-operator parallelism, and print the chosen strategies."""
    from shardwright.cli.solve import run

    answer = run(file, seconds)
    print_json(answer) if json else print(answer["strategies"])


def calibrate(
    mesh: Annotated[str | None, typer.Option(help="Axes and sizes. By default one axis, x, of all devices.")] = None,
    output: Annotated[str, typer.Option("--output", "-o", help="Where to write; - for standard output.")] = "-",
    cluster: Annotated[bool, typer.Option(help="Join the job's other processes first, as under Slurm.")] = False,
) -> None:
    """Measure compute, memory and each axis's links, and write a file that --hardware and hardware= take."""
    import jax

    from shardwright.jax_runtime.calibrate import calibrate as measure

    wanted = Mesh.parse(mesh) if mesh else None
    if cluster:
        try:
            jax.distributed.initialize()
        except (ValueError, RuntimeError) as error:
            raise ShardingError(f"Cannot join a cluster: {error} Run under a launcher that JAX knows.") from None
    elif wanted:
        planned.make_devices(wanted.size)
    devices = Settings(wanted or {"x": jax.device_count()}).devices
    with progress("Measuring") as say:
        found = measure(devices, say)
    if jax.process_index() == 0:
        files.write(output, encode_hardware(found, devices.devices.flat[0].device_kind))
