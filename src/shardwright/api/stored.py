"""A plan as the bytes of a file, and back."""

from __future__ import annotations

import json
import math
import struct
import zlib
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass
from typing import Any

import jax
import numpy as np

from shardwright.api import container
from shardwright.api.caller import Caller
from shardwright.api.planned import Planned
from shardwright.api.settings import Settings
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Source, Type
from shardwright.core.ir.types import DTYPES
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Mesh, Sharding
from shardwright.core.target.hardware import Hardware
from shardwright.jax_runtime.arrays import raw
from shardwright.jax_runtime.convention import Convention, Holding
from shardwright.jax_runtime.portable import portable
from shardwright.report.facts import Collective, Cost, Details, Fallback, Held, Tensor
from shardwright.stablehlo.reader.parse import parse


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
    artifact: bytes
    unused: list[int]

    @property
    def alive(self) -> list[Held]:
        return self.details.alive

    def text(self, alone: bool) -> str:
        return str(parse(self.artifact, self.name).operation.get_asm(enable_debug_info=True))


def _shape(tree: Any) -> Any:
    """A pytree as JSON. A leaf is its number. Classes cannot be kept, so other nodes become tuples."""
    if tree is None or isinstance(tree, int):
        return tree
    if isinstance(tree, dict) and all(type(key) in (str, int) for key in tree):
        return {"dict": [[key, _shape(value)] for key, value in tree.items()]}
    children = jax.tree.leaves(tree, is_leaf=lambda x: x is not tree)
    return {"list" if isinstance(tree, list) else "tuple": list(map(_shape, children))}


def _tree(shape: Any) -> Callable[[list[Any]], Any]:
    def filled(node: Any, leaves: list[Any]) -> Any:
        if not isinstance(node, dict):
            return None if node is None else leaves[node]
        if "dict" in node:
            return {key: filled(value, leaves) for key, value in node["dict"]}
        return (list if "list" in node else tuple)(filled(child, leaves) for child in next(iter(node.values())))

    return lambda leaves: filled(shape, leaves)


def packed(body: Planned | Stored, caller: Caller, for_older: bool = True) -> bytes:
    settings, text, count = body.settings, body.text(True), len(body.ins) - len(caller.constants)
    convention = caller.convention
    if convention.callbacks:
        raise ShardingError(
            "The plan has a host callback, such as jax.debug.print, which lives in this process. Drop it."
        )
    if any(isinstance(constant, jax.core.Tracer) for constant in caller.constants):
        raise ShardingError("The function closes over a traced value. Plan and save it outside any transformation.")
    if any(isinstance(constant, jax.Ref) for constant in caller.constants):
        raise ShardingError("The function closes over a ref, which lives in this process. Pass the ref as an argument.")
    facts = {
        "name": body.name,
        "mesh": str(settings.mesh),
        "platform": settings.platform,
        "hardware": asdict(settings.options.machine.hardware),
        "memory_limit": settings.options.memory_limit,
        "method": settings.method,
        "arguments": [[name, *type[:2], str(s)] for name, (type, s) in zip(caller.arguments, body.ins, strict=True)],
        "results": [[name, *type[:2], str(s)] for name, (type, s) in zip(caller.results, body.outs, strict=True)],
        "trees": [_shape(caller.in_tree(list(range(count)))), _shape(caller.out_tree(list(range(len(body.outs)))))],
        "donated": body.donated,
        "unused": [] if convention.keep_unused else body.unused,
        "memory_kinds": [[[i, held.memory] for i, held in side.items()] for side in (convention.ins, convention.outs)],
        "compiler_options": dict(convention.compiler_options),
        "cost": asdict(body.cost),
        "collectives": list(map(astuple, body.collectives)),
        "fallbacks": list(map(astuple, body.fallbacks)),
        "details": body.details,
    }
    constants = [np.asarray(constant).tobytes() for constant in raw(caller.constants)]
    return container.pack([json.dumps(facts, default=float).encode(), portable(text, for_older), *constants])


def unpacked(content: bytes, name: str, devices: Any = None) -> tuple[Stored, Caller]:
    try:
        head, artifact, *arrays = container.unpack(content, name)
        facts = json.loads(head)
        mesh = Mesh.parse(facts["mesh"])
        if devices is not None and ((given := Mesh.of(devices)).names, given.sizes) != (mesh.names, mesh.sizes):
            raise ShardingError(
                f"{name} is a plan for {mesh.size} devices as {Mesh(mesh.names, mesh.sizes)}, and the mesh has "
                f"{given.size} as {Mesh(given.names, given.sizes)}. Give a mesh with the plan's axes, or plan again."
            )
        return _from_facts(facts, mesh if devices is None else devices, artifact, arrays)
    except ShardingError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError, struct.error, zlib.error) as error:
        raise ShardingError(f"{name} has been altered: its parts do not fit together. Save it again.") from error


def _hardware(fields: dict[str, Any]) -> Hardware:
    """A file may hold any value for `overlap`, and its plan was made for that value's truth."""
    return Hardware.of(fields | {"overlap": bool(fields["overlap"])})


def _from_facts(facts: dict[str, Any], mesh: Any, artifact: bytes, arrays: list[bytes]) -> tuple[Stored, Caller]:
    limit, hardware = facts["memory_limit"] or math.inf, _hardware(facts["hardware"])
    settings = Settings(mesh, hardware, facts["platform"], limit, facts["method"])
    ins, outs = (
        [Port(Type(tuple(shape), dtype), Sharding.parse(text, settings.mesh)) for _, shape, dtype, text in facts[side]]
        for side in ("arguments", "results")
    )
    alive, tensors, *rest = facts["details"]
    body = Stored(
        facts["name"],
        settings,
        ins,
        outs,
        facts["donated"],
        Cost(**facts["cost"]),
        [Collective(k, tuple(axes), b, s, n, Source(*at), why) for k, axes, b, s, n, at, why in facts["collectives"]],
        [Fallback(op, Source(*at)) for op, at in facts["fallbacks"]],
        Details([Held(*row) for row in alive], [Tensor(*row) for row in tensors], *rest),
        artifact,
        facts.get("unused", []),
    )
    constants = [np.frombuffer(a, DTYPES[t.dtype]).reshape(t.shape) for a, (t, _) in zip(arrays, ins, strict=False)]
    arguments, results = ([row[0] for row in facts[side]] for side in ("arguments", "results"))
    held_in, held_out = ({i: Holding(memory) for i, memory in side} for side in facts.get("memory_kinds", [[], []]))
    convention = Convention(held_in, held_out, compiler_options=facts.get("compiler_options", {}))
    in_tree, out_tree = map(_tree, facts["trees"])
    return body, Caller(arguments, results, constants, in_tree, out_tree, convention=convention)
