"""XLA's own formats: HLO text, and the `mhlo.sharding` attributes of a StableHLO module.

>>> (sharding,) = parse_shardings("{devices=[2,1]<=[2]}")
>>> print(to_constraint(sharding, Mesh.parse("x=2"), rank=2).sharding)
x, _
"""

from __future__ import annotations

import re
import subprocess
import sys
from dataclasses import replace

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Constraint, Mesh
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, to_record
from shardwright.stablehlo.hlo_sharding.meshes import mesh_for, to_mesh_sharding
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


def infer_mesh(module_text: str) -> Mesh | None:
    """A mesh that fits the `mhlo.sharding` attributes in the text of a module."""
    records: list[ShardingRecord] = []
    for escaped in dict.fromkeys(re.findall(r'mhlo\.sharding = "([^"]*)"', module_text)):
        text = re.sub(r"\\(22|27|5C)", lambda code: chr(int(code[1], 16)), escaped)
        records += map(to_record, parse_shardings(text))
    return mesh_for(records)


def to_constraint(
    sharding: HloSharding, mesh: Mesh, rank: int, open_dims: frozenset[int] = frozenset()
) -> Constraint | None:
    """A tensor for one device is put on all. Device numbers are positions in the mesh, or else its `device_ids`."""
    record = to_record(sharding)
    unnamed = without_names(record)
    if unnamed.kind == "unknown":
        return None
    if "manual" in (unnamed.kind, *unnamed.subgroups):
        raise ShardingError(f"{sharding} belongs to a shard_map. Export that with jax_use_shardy_partitioner on.")
    if unnamed.kind == "maximal":
        unnamed = ShardingRecord("replicated")
    try:
        by_position = to_mesh_sharding(unnamed, replace(mesh, device_ids=None), rank)
        ours = replace(by_position, mesh=mesh)
    except ShardingError:
        ours = to_mesh_sharding(unnamed, mesh, rank)
    return Constraint(ours, open_dims | record.open_dims)
