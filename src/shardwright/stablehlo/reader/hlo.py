"""XLA's own formats: HLO text, and the `mhlo.sharding` attributes of a StableHLO module."""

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


def is_hlo(text: str) -> bool:
    return bool(re.match(r"(?:\s|//[^\n]*)*+(?:HloModule|ENTRY)\b", text))


def converted(text: str, name: str) -> bytes:
    """HLO text as StableHLO bytecode."""
    for found in re.finditer(
        r"\bsharding=(\{(?:[^{}\n]++|\{(?:[^{}\n]++|\{(?:[^{}\n]++|\{[^{}\n]*\})*\})*\})*\})", text
    ):
        try:
            HloSharding.parse(found[1])
        except ShardingError as error:
            raise ShardingError(f"{name}:{text.count(chr(10), 0, found.start()) + 1}: {error}") from None
    done = subprocess.run([sys.executable, "-P", "-c", _CONVERT], input=text.encode(), capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        syntax = re.search(r"was parsing (\d+:\d+): error: (.*)\n(.*)", said)
        cause = (
            f":{syntax[1]}: {syntax[2]}\n    {syntax[3].strip()[:160]}"
            if syntax
            else f": {said.partition(chr(10))[0][:300]}"
        )
        raise ShardingError(f"{name}{cause}\nGive HLO text as XLA prints it, before it is partitioned.")
    return done.stdout


def leaves(text: str) -> tuple[HloSharding, ...]:
    found = HloSharding.parse(text) if text else HloSharding("unknown")
    return found.elements if found.kind == "tuple" else (found,)


def mesh_in(module: str) -> Mesh | None:
    """One that fits the `mhlo.sharding` attributes in the text of a module."""
    texts = dict.fromkeys(re.findall(r'mhlo\.sharding = "([^"]*)"', module))
    unescaped = [re.sub(r"\\(22|27|5C)", lambda m: chr(int(m[1], 16)), text) for text in texts]
    return mesh_for(to_record(leaf) for text in unescaped for leaf in leaves(text))


def constraint(sharding: HloSharding, mesh: Mesh, rank: int, open: frozenset[int] = frozenset()) -> Constraint | None:
    """A tensor for one device is put on all. Device numbers are positions in the mesh, or else its `device_ids`."""
    record = to_record(sharding)
    own = without_names(record)
    if own.kind == "unknown":
        return None
    if "manual" in (own.kind, *own.subgroups):
        raise ShardingError(f"{sharding} belongs to a shard_map. Export that with jax_use_shardy_partitioner on.")
    own = ShardingRecord("replicated") if own.kind == "maximal" else own
    try:
        found = replace(to_mesh_sharding(own, replace(mesh, device_ids=None), rank), mesh=mesh)
    except ShardingError:
        found = to_mesh_sharding(own, mesh, rank)
    return Constraint(found, open | record.open_dims)
