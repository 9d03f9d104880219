"""A plan as the bytes of a file, and back.

The file's parts are a head of JSON, the per-device module as portable StableHLO, and each closed-over array. The head
has most records as lists, so the order of their fields is part of the format. What a release adds to a record goes
under a key of its own, which earlier releases pass over.
"""

from __future__ import annotations

import json
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from shardwright.api import container
from shardwright.api.boundary import PyTree
from shardwright.api.caller import Caller
from shardwright.api.planned import Planned
from shardwright.api.settings import Settings
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Source, Type
from shardwright.core.ir.types import DTYPES
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Mesh, Sharding
from shardwright.core.target.hardware import Hardware, encode_fields
from shardwright.jax_runtime.arrays import to_tensors
from shardwright.jax_runtime.convention import Convention, Holding
from shardwright.jax_runtime.portable import serialize_portable
from shardwright.report.facts import (
    Collective,
    Cost,
    Details,
    Fallback,
    Held,
    Label,
    Loop,
    MemoryPoint,
    Pipeline,
    Rewrite,
    Slice,
    SourceLine,
    Streams,
    Tensor,
)
from shardwright.stablehlo.reader.parse import parse, verified
from shardwright.stablehlo.reader.partitioned import without_reorders
from shardwright.stablehlo.write import REORDERS


@dataclass(frozen=True)
class Stored:
    """All that a `Planned` shows, without the program that it came from."""

    name: str
    settings: Settings
    ins: list[Port]
    outs: list[Port]
    donated: list[int]
    cost: Cost
    collectives: list[Collective]
    fallbacks: list[Fallback]
    details: Details
    streams: Streams | None  # The first files had none.
    artifact: bytes  # the per-device module, as portable StableHLO
    unused: list[int]
    rewrites: list[Rewrite]
    pipelines: list[Pipeline]

    @property
    def alive(self) -> list[Held]:
        return self.details.alive

    @property
    def collective_runs(self) -> int:
        return sum(collective.trips for collective in self.collectives)

    def text(self, alone: bool) -> str:
        module = parse(self.artifact, self.name)
        text = str(module.operation.get_asm(enable_debug_info=True))
        if alone or REORDERS not in text:
            return text
        return str(without_reorders(module).operation.get_asm(enable_debug_info=True))


def pack_plan(body: Planned | Stored, caller: Caller, for_older: bool = True) -> bytes:
    """`for_older` is whether older versions of JAX should be able to read the module."""
    text = verified(body.text(alone=True))
    _check_can_be_saved(caller)
    head = json.dumps(_encode_head(body, caller), default=float).encode()
    constants = [np.asarray(constant).tobytes() for constant in to_tensors(caller.constants)]
    return container.pack([head, serialize_portable(text, for_older), *constants])


def _check_can_be_saved(caller: Caller) -> None:
    if caller.convention.callbacks:
        raise ShardingError(
            "The plan has a host callback, such as jax.debug.print, which lives in this process. Drop it."
        )
    if any(isinstance(constant, jax.core.Tracer) for constant in caller.constants):
        raise ShardingError("The function closes over a traced value. Plan and save it outside any transformation.")
    if any(isinstance(constant, jax.Ref) for constant in caller.constants):
        raise ShardingError("The function closes over a ref, which lives in this process. Pass the ref as an argument.")


def _encode_head(body: Planned | Stored, caller: Caller) -> dict[str, object]:
    settings = body.settings
    convention = caller.convention
    in_tree = caller.in_tree(list(range(len(body.ins) - len(caller.constants))))
    out_tree = caller.out_tree(list(range(len(body.outs))))
    *details, line_tensors = body.details  # The first files had no line_tensors, so they have a key of their own.
    hardware, later_hardware = encode_fields(settings.options.machine.hardware)  # Earlier releases read only the first.
    return {
        "name": body.name,
        "mesh": str(settings.mesh),
        "platform": settings.platform,
        "hardware": hardware,
        "later_hardware": later_hardware,
        "memory_limit": settings.options.memory_limit,
        "method": settings.method,
        "arguments": _encode_ports(caller.arguments, body.ins),
        "results": _encode_ports(caller.results, body.outs),
        "trees": [_encode_tree(in_tree), _encode_tree(out_tree)],
        "donated": body.donated,
        "unused": [] if convention.keep_unused else body.unused,
        "memory_kinds": [_encode_memories(convention.ins), _encode_memories(convention.outs)],
        "compiler_options": dict(convention.compiler_options),
        "cost": {name: getattr(body.cost, name) for name in ("seconds", "bytes", "flops", "peak_memory", "gap")},
        "collectives": [(c.kind, c.axes, c.bytes, c.seconds, c.trips, c.source, c.reason) for c in body.collectives],
        "exposed_seconds": [collective.exposed_seconds for collective in body.collectives],
        "streams": body.streams,
        "fallbacks": [(fallback.op, fallback.source) for fallback in body.fallbacks],
        "fallback_reasons": [fallback.reason for fallback in body.fallbacks],
        "details": details,
        "line_tensors": line_tensors,
        "rewrites": [(r.source, r.recomputed, r.blocks, r.bytes, r.seconds) for r in body.rewrites],
        "pipelines": list(map(astuple, body.pipelines)),
    }


def _decode_fallbacks(entries: Sequence[Any], reasons: Sequence[str] | None) -> list[Fallback]:
    """The reasons lie apart, since earlier releases wrote none and read none."""
    pairs = zip(entries, reasons or [Fallback.reason] * len(entries), strict=True)
    return [Fallback(op, Source(*source), reason) for (op, source), reason in pairs]


def _encode_ports(names: Sequence[str], ports: Sequence[Port]) -> list[object]:
    pairs = zip(names, ports, strict=True)
    return [[name, port.type.shape, port.type.dtype, str(port.sharding)] for name, port in pairs]


def _encode_memories(holdings: Mapping[int, Holding]) -> list[object]:
    return [[position, holding.memory] for position, holding in holdings.items()]


def _encode_tree(tree: PyTree) -> object:
    """A leaf is its number. Classes cannot be kept, so nodes other than dicts and lists become tuples."""
    if tree is None or isinstance(tree, int):
        return tree
    if isinstance(tree, dict) and all(type(key) in (str, int) for key in tree):
        return {"dict": [[key, _encode_tree(value)] for key, value in tree.items()]}
    children = jax.tree.leaves(tree, is_leaf=lambda x: x is not tree)
    return {"list" if isinstance(tree, list) else "tuple": list(map(_encode_tree, children))}


def unpack_plan(content: bytes, name: str, devices: object = None) -> tuple[Stored, Caller]:
    """Read the file `name`. `devices` is the mesh to run on, if one is given."""
    try:
        head_json, artifact, *arrays = container.unpack(content, name)
        head = json.loads(head_json)
        mesh = Mesh.parse(head["mesh"])
        if devices is not None:
            _check_same_axes(name, mesh, Mesh.of(devices))
        stored = _decode_plan(head, mesh if devices is None else devices, artifact)
        return stored, _decode_caller(head, stored.ins, arrays)
    except ShardingError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError, struct.error, zlib.error) as error:
        raise ShardingError(f"{name} has been altered: its parts do not fit together. Save it again.") from error


def _check_same_axes(name: str, own: Mesh, given: Mesh) -> None:
    if given.names != own.names or given.sizes != own.sizes:
        raise ShardingError(
            f"{name} is a plan for {own.size} devices as {Mesh(own.names, own.sizes)}, and the mesh has "
            f"{given.size} as {Mesh(given.names, given.sizes)}. Give a mesh with the plan's axes, or plan again."
        )


def _decode_plan(head: dict[str, Any], mesh: object, artifact: bytes) -> Stored:
    # A file may hold any value for `overlap`, and its plan was made for that value's truth.
    overlap = bool(head["hardware"]["overlap"])
    hardware = Hardware.of(head["hardware"] | head.get("later_hardware", {}) | {"overlap": overlap})
    settings = Settings(mesh, hardware, head["platform"], head["memory_limit"] or math.inf, head["method"])
    collectives = _decode_collectives(head)
    return Stored(
        name=head["name"],
        settings=settings,
        ins=_decode_ports(head["arguments"], settings.mesh),
        outs=_decode_ports(head["results"], settings.mesh),
        donated=head["donated"],
        cost=Cost(
            **head["cost"],
            transfer_seconds=sum(collective.seconds for collective in collectives),
            exposed_seconds=sum(collective.exposed_seconds for collective in collectives),
        ),
        collectives=collectives,
        fallbacks=_decode_fallbacks(head["fallbacks"], head.get("fallback_reasons")),
        details=_decode_details(head),
        streams=_decode_streams(*head["streams"]) if head.get("streams") else None,
        artifact=artifact,
        unused=head.get("unused", []),
        rewrites=[Rewrite(Source(*source), *rest) for source, *rest in head.get("rewrites", [])],
        pipelines=[Pipeline(Source(*source), *rest) for source, *rest in head.get("pipelines", [])],
    )


def _decode_collectives(head: dict[str, Any]) -> list[Collective]:
    """In a file without exposed times, all of a collective's time was exposed."""
    collectives = [
        Collective(kind, tuple(axes), received, seconds, trips, Source(*source), reason, exposed_seconds=seconds)
        for kind, axes, received, seconds, trips, source, reason in head["collectives"]
    ]
    if "exposed_seconds" not in head:
        return collectives
    pairs = zip(collectives, head["exposed_seconds"], strict=True)
    return [replace(collective, exposed_seconds=seconds) for collective, seconds in pairs]


def _decode_streams(labels: list[Any], loops: list[Any], kernels: list[Any], transfers: list[Any]) -> Streams:
    return Streams(
        labels=[Label(name, Source(*source)) for name, source in labels],
        loops=[Loop(*row) for row in loops],
        kernels=[Slice(*row) for row in kernels],
        transfers=[Slice(*row) for row in transfers],
    )


def _decode_ports(rows: list[Any], mesh: Mesh) -> list[Port]:
    return [Port(Type(tuple(shape), dtype), Sharding.parse(sharding, mesh)) for _, shape, dtype, sharding in rows]


def _decode_details(head: dict[str, Any]) -> Details:
    alive, tensors, moved, times, curve, lines = head["details"]
    return Details(
        alive=[Held(*row) for row in alive],
        tensors=[Tensor(*row) for row in tensors],
        moved=moved,
        times=times,
        curve=[MemoryPoint(*row) for row in curve],
        lines=[SourceLine(*row) for row in lines],
        line_tensors=head.get("line_tensors", [[] for _ in lines]),
    )


def _decode_caller(head: dict[str, Any], ins: Sequence[Port], arrays: Sequence[bytes]) -> Caller:
    constants = []
    for data, port in zip(arrays, ins, strict=False):
        constants.append(np.frombuffer(data, DTYPES[port.type.dtype]).reshape(port.type.shape))
    in_memories, out_memories = head.get("memory_kinds", [[], []])
    in_tree, out_tree = head["trees"]
    return Caller(
        arguments=[name for name, *_ in head["arguments"]],
        results=[name for name, *_ in head["results"]],
        constants=constants,
        in_tree=partial(_decode_tree, in_tree),
        out_tree=partial(_decode_tree, out_tree),
        convention=Convention(
            ins={position: Holding(memory) for position, memory in in_memories},
            outs={position: Holding(memory) for position, memory in out_memories},
            compiler_options=head.get("compiler_options", {}),
        ),
    )


def _decode_tree(node: int | dict[str, Any] | None, leaves: list[object]) -> PyTree:
    if node is None:
        return None
    if not isinstance(node, dict):
        return leaves[node]
    if "dict" in node:
        return {key: _decode_tree(value, leaves) for key, value in node["dict"]}
    if "list" in node:
        return [_decode_tree(child, leaves) for child in node["list"]]
    return tuple(_decode_tree(child, leaves) for child in node["tuple"])
