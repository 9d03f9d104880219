"""XLA's own formats: HLO text, and the `mhlo.sharding` attributes of a StableHLO module.

>>> (sharding,) = parse_shardings("{devices=[2,1]<=[2]}")
>>> print(to_constraint(sharding, Mesh.parse("x=2"), rank=2).sharding)
x, _
"""

from __future__ import annotations

import math
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Constraint, Mesh, Sharding
from shardwright.core.sharding.orders import in_any_order
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, to_record
from shardwright.stablehlo.hlo_sharding.meshes import grid_axes, mesh_for, to_mesh_sharding
from shardwright.stablehlo.hlo_sharding.normalize import without_names
from shardwright.stablehlo.hlo_sharding.record import ShardingRecord

# It runs in a process of its own, since XLA aborts on some mistakes. These are private names of jaxlib.
_CONVERT = """
import sys
from jaxlib import _hlo, _jax
try:
    module = _hlo.hlo_module_from_text(sys.stdin.buffer.read().decode())
    sys.stdout.buffer.write(_jax.mlir.hlo_to_stablehlo(module.as_serialized_hlo_module_proto()))
except RuntimeError as error:
    sys.exit(str(error))
"""
# An instruction's sharding, whose braces nest at most four deep.
_SHARDING = re.compile(r"\bsharding=(\{(?:[^{}\n]++|\{(?:[^{}\n]++|\{(?:[^{}\n]++|\{[^{}\n]*\})*\})*\})*\})")
_SYNTAX_ERROR = re.compile(r"was parsing (?P<place>\d+:\d+): error: (?P<cause>.*)\n(?P<line>.*)")


def is_hlo(text: str) -> bool:
    return bool(re.match(r"(?:\s|//[^\n]*)*+(?:HloModule|ENTRY)\b", text))


def to_stablehlo(text: str, name: str) -> bytes:
    """HLO text as StableHLO bytecode. `name` stands for it in messages."""
    _check_shardings(text, name)
    process = subprocess.run([sys.executable, "-P", "-c", _CONVERT], input=text.encode(), capture_output=True)
    if not process.returncode:
        return process.stdout
    stderr = process.stderr.decode(errors="replace").strip()
    if error := _SYNTAX_ERROR.search(stderr):
        message = f"{name}:{error['place']}: {error['cause']}\n    {error['line'].strip():.160}"
    else:
        first_line, _, _ = stderr.partition("\n")
        message = f"{name}: {first_line:.300}"
    raise ShardingError(f"{message}\nGive HLO text as XLA prints it, before it is partitioned.")


def _check_shardings(text: str, name: str) -> None:
    for found in _SHARDING.finditer(text):
        try:
            HloSharding.parse(found[1])
        except ShardingError as error:
            line = text.count("\n", 0, found.start()) + 1
            raise ShardingError(f"{name}:{line}: {error}") from None


def parse_shardings(text: str) -> tuple[HloSharding, ...]:
    """The sharding of a tensor, or those of a tuple's elements. An empty text gives the unknown sharding."""
    sharding = HloSharding.parse(text) if text else HloSharding("unknown")
    return sharding.elements if sharding.kind == "tuple" else (sharding,)


def is_manual(sharding: HloSharding) -> bool:
    return without_names(to_record(sharding)).is_manual


def infer_mesh(module_text: str) -> Mesh | None:
    """A mesh that fits the `mhlo.sharding` attributes in the text of a module."""
    records: Counter[ShardingRecord] = Counter()
    for escaped, uses in Counter(re.findall(r'mhlo\.sharding = "([^"]*)"', module_text)).items():
        text = re.sub(r"\\(22|27|5C)", lambda code: chr(int(code[1], 16)), escaped)
        for sharding in parse_shardings(text):
            records[to_record(sharding)] += uses
    return mesh_for(records)


def to_constraint(
    sharding: HloSharding, mesh: Mesh, rank: int, open_dims: frozenset[int] = frozenset(), by_ids: bool = False
) -> Constraint | None:
    """A tensor for one device is put on all. Device numbers are positions in the mesh, or else its `device_ids`;
    with `by_ids`, only those.

    A manual sharding gives a constraint on the mesh as it is seen there.
    """
    record = to_record(sharding)
    unnamed = without_names(record)
    if unnamed.kind == "unknown":
        return None
    if unnamed.kind == "manual":
        return Constraint(Sharding.replicated(mesh.with_manual(frozenset(axis.name for axis in mesh.axes)), rank))
    if unnamed.kind != "tiled":
        plain = ShardingRecord("replicated") if unnamed.kind == "maximal" else unnamed
        return Constraint(replace(to_mesh_sharding(plain, replace(mesh, device_ids=None), rank), mesh=mesh), open_dims)
    unnamed.check_rank(rank)
    constraint = _from_grid(unnamed, mesh, by_ids)
    return constraint if constraint.order else replace(constraint, open=open_dims | record.open_dims)


def _from_grid(sharding: ShardingRecord, mesh: Mesh, by_ids: bool) -> Constraint:
    positions = mesh if by_ids else replace(mesh, device_ids=None)
    numberings = [
        each for each in (positions, mesh) if set(sharding.devices) == set(each.device_ids or range(mesh.size))
    ]
    if not numberings:
        raise ShardingError(f"{sharding} does not list the {mesh.size} devices of the mesh {mesh}. Give one that fits.")
    axes = next(filter(None, (grid_axes(sharding, numbering) for numbering in numberings)), None)
    subgroups = dict(zip(sharding.distinct_subgroups, (axes or [])[sharding.rank :], strict=False))
    manual = subgroups.get("manual", ())
    if "manual" in sharding.subgroups and (not manual or any(axis.size != axis.full for axis in manual)):
        raise ShardingError(
            f"the manual subgroups of {sharding} lie along no whole axes of the mesh {mesh}. Give a mesh that has "
            "axes for them, or none."
        )
    if axes is not None:
        seen = mesh.with_manual(frozenset(axis.name for axis in manual))
        return Constraint(Sharding(seen, tuple(axes[: sharding.rank]), subgroups.get("unreduced", ())))
    distinct = sharding.tiles[: sharding.rank + len(sharding.distinct_subgroups)]
    copies = mesh.size // math.prod(distinct)
    places = {device: place for place, device in enumerate(sharding.devices)}
    tiles = np.array([places[device] // copies for device in numberings[0].device_ids or range(mesh.size)])
    return in_any_order(mesh, distinct[: sharding.rank], tiles, math.prod(distinct[sharding.rank :]))
