"""HloSharding to and from XLA's OpSharding message."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Axis, Mesh
from shardwright.stablehlo.hlo_sharding.digits import devices_of, iota_of
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, checked
from shardwright.stablehlo.hlo_sharding.named import ROLES, Named

_KINDS = ("replicated", "maximal", "tuple", "tiled", "manual", "unknown", "unreduced")
_GROUPS = ("shard_as", "shard_like")
# Each field's number, name and type. A star marks a list.
_MESSAGES = {
    "Sharding": """1 kind int32, 3 tiles int64*, 4 devices int64*, 5 elements Sharding*, 6 copies bool,
        7 metadata bytes*, 8 subgroups int32*, 9 sizes int64*, 10 order int32*, 11 grouped bool,
        12 group int64, 13 how int32, 14 named Named""",
    "Named": "2 mesh Mesh, 3 dims Dim*, 4 replicated Ref*, 5 unreduced Ref*, 6 metadata bytes*, 7 manual Ref*",
    "Mesh": "1 axes Axis*, 2 devices int64*, 3 iota Iota",
    "Axis": "1 name string, 2 size int64",
    "Iota": "1 sizes int64*, 2 order int32*",
    "Dim": "1 axes Ref*, 2 closed bool",
    "Ref": "1 index int64, 2 part Part",
    "Part": "1 pre int64, 2 size int64",
    "Metadata": """1 op_type string, 2 op_name string, 3 source_file string, 4 source_line int32,
        12 deduplicated_name string, 15 stack_frame_id int32, 16 scheduling_name string, 17 source_end_line int32,
        18 source_column int32, 19 source_end_column int32""",
}


@cache
def _classes() -> dict[str, Any]:
    file, kinds = (
        descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto3"),
        descriptor_pb2.FieldDescriptorProto,
    )
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for number, field, type in map(str.split, fields.split(",")):
            label, type = kinds.LABEL_REPEATED if type[-1] == "*" else kinds.LABEL_OPTIONAL, type.rstrip("*")
            kind = {"type_name": f".{type}"} if type in _MESSAGES else {"type": f"TYPE_{type.upper()}"}
            described.field.add(name=field, number=int(number), label=label, **kind)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


def metadata_of(fields: str) -> bytes:
    try:
        return text_format.Parse(fields, _classes()["Metadata"]()).SerializeToString()
    except (text_format.ParseError, ValueError) as error:
        raise ShardingError(f"its metadata is not valid: {error!s:.200}") from None


def encoded(sharding: HloSharding) -> bytes:
    return _classes()["Sharding"](**_fields(sharding)).SerializeToString()


def _fields(s: HloSharding) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if s.shard_group:
        fields = {"grouped": True, "group": s.shard_group[1], "how": _GROUPS.index(s.shard_group[0])}
    if s._named:
        return fields | {"named": _named_fields(s._named) | {"metadata": s.metadata}}
    iota, copies = s.kind == "tiled" and s._compact and iota_of(s.devices), s.subgroups == ("replicated",)
    fields |= {"sizes": iota[0], "order": iota[1]} if iota else {"devices": s.devices}
    fields |= {"copies": True} if copies else {"subgroups": map(_KINDS.index, s.subgroups)}
    return fields | {
        "kind": _KINDS.index(s.kind),
        "tiles": s.tiles,
        "metadata": s.metadata,
        "elements": map(_fields, s.elements),
    }


def _named_fields(named: Named) -> dict[str, Any]:
    def references(axes: Axes) -> list[dict[str, Any]]:
        parts = [{"pre": a.pre, "size": a.size} if a.size < a.full else None for a in axes]
        return [{"index": mesh.names.index(a.name), "part": part} for a, part in zip(axes, parts, strict=True)]

    mesh, ids = named.mesh, named.mesh.device_ids if named.device is None else (named.device,)
    iota = ids and named.compact and iota_of(ids)
    own: dict[str, Any] = {"iota": {"sizes": iota[0], "order": iota[1]}} if iota else {"devices": ids}
    return {
        "mesh": own | {"axes": [{"name": n, "size": size} for n, size in zip(mesh.names, mesh.sizes, strict=True)]},
        "dims": [{"axes": references(axes), "closed": d not in named.open} for d, axes in enumerate(named.dims)],
        **dict(zip(ROLES, map(references, named.roles), strict=True)),
    }


def decoded(serialised: bytes) -> HloSharding:
    try:
        return _sharding(_classes()["Sharding"].FromString(serialised))
    except ShardingError as error:
        raise ShardingError(f"The OpSharding is not valid: {error}") from None
    except (message.DecodeError, TypeError):
        raise ShardingError("These are not the bytes of an OpSharding. Give proto.SerializeToString().") from None


def _pick(names: tuple[str, ...], number: int, what: str) -> str:
    if not 0 <= number < len(names):
        raise ShardingError(f"{what} is {number}. Use 0 to {len(names) - 1}.")
    return names[number]


def _sharding(m: Any) -> HloSharding:
    kind, group = _pick(_KINDS, m.kind, "its type"), (_pick(_GROUPS, m.how, "its group's type"), m.group)
    if m.HasField("named"):
        found = HloSharding("named", _named=_named(m.named))
    elif kind == "tuple":
        parts = [
            leaf for own in map(_sharding, m.elements) for leaf in (own.elements if own.kind == "tuple" else [own])
        ]
        found = HloSharding(kind, elements=tuple(parts))
    elif kind == "tiled":
        if m.devices and m.sizes:
            raise ShardingError("it has both a list and a range of devices. Keep one.")
        subgroups = [_pick(_KINDS, n, "a subgroup's type") for n in m.subgroups] + ["replicated"] * m.copies
        devices = list(m.devices) or devices_of(list(m.sizes), list(m.order))
        found = checked(list(m.tiles), devices, subgroups, not m.devices)
    elif kind == "maximal" and (len(m.devices) != 1 or m.devices[0] < 0):
        raise ShardingError("a maximal sharding needs one device.")
    else:
        found = HloSharding(kind, devices=tuple(m.devices) if kind == "maximal" else ())
    return replace(found, metadata=(*m.metadata, *m.named.metadata), shard_group=group if m.grouped else None)


def _named(m: Any) -> Named:
    def axis(reference: Any) -> Axis:
        whole = mesh.axis(_pick(mesh.names, reference.index, "an axis's number"))
        return Named.part(whole, reference.part.pre, reference.part.size) if reference.HasField("part") else whole

    if not m.mesh.axes and len(m.mesh.devices) == 1:
        return Named(Mesh((), ()), device=m.mesh.devices[0])
    compact = m.mesh.HasField("iota")
    ids = devices_of(list(m.mesh.iota.sizes), list(m.mesh.iota.order)) if compact else tuple(m.mesh.devices) or None
    mesh = Mesh(tuple(a.name for a in m.mesh.axes), tuple(a.size for a in m.mesh.axes), ids)
    dims, roles = (
        (tuple(map(axis, refs)) for refs in side) for side in ([d.axes for d in m.dims], [getattr(m, r) for r in ROLES])
    )
    return Named(
        mesh, tuple(dims), frozenset(d for d, own in enumerate(m.dims) if not own.closed), tuple(roles), None, compact
    )
