"""An HloSharding's record to and from the bytes of XLA's OpSharding message. `messages.py` has the fields.

>>> print(decode(encode(ShardingRecord("maximal", devices=(3,)))))
{maximal device=3}
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from google.protobuf.message import DecodeError

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Axis, Mesh
from shardwright.stablehlo.hlo_sharding.iota import Iota
from shardwright.stablehlo.hlo_sharding.messages import Message, message_classes
from shardwright.stablehlo.hlo_sharding.named import NamedForm, sub_axis
from shardwright.stablehlo.hlo_sharding.normalize import from_tiles
from shardwright.stablehlo.hlo_sharding.record import ShardingRecord

# XLA's enums, in the order of their numbers. That of the kinds also numbers the subgroups.
_KINDS = ("replicated", "maximal", "tuple", "tiled", "manual", "unknown", "unreduced")
_SHARD_GROUP_KINDS = ("shard_as", "shard_like")

_Fields = dict[str, object]  # Protobuf takes these in place of a message.


def encode(sharding: ShardingRecord) -> bytes:
    return message_classes()["Sharding"](**_encode_sharding(sharding)).SerializeToString()


def _encode_sharding(sharding: ShardingRecord) -> _Fields:
    fields: _Fields = {}
    if sharding.shard_group:
        kind, number = sharding.shard_group
        fields.update(is_shard_group=True, shard_group_id=number, shard_group_kind=_SHARD_GROUP_KINDS.index(kind))
    if sharding.named:
        fields["named"] = _encode_named(sharding.named) | {"metadata": sharding.metadata}
        return fields
    fields["kind"] = _KINDS.index(sharding.kind)
    fields["tiles"] = sharding.tiles
    fields["metadata"] = sharding.metadata
    fields["elements"] = [_encode_sharding(element) for element in sharding.elements]
    if iota := sharding.iota:
        fields.update(iota_sizes=iota.sizes, iota_order=iota.order)
    else:
        fields["devices"] = sharding.devices
    if sharding.subgroups == ("replicated",):
        fields["last_dim_replicates"] = True
    else:
        fields["subgroups"] = [_KINDS.index(kind) for kind in sharding.subgroups]
    return fields


def _encode_named(named: NamedForm) -> _Fields:
    fields: _Fields = {"mesh": _encode_mesh(named)}
    fields["dims"] = [
        {"axes": _encode_axes(axes, named.mesh), "is_closed": dim not in named.open_dims}
        for dim, axes in enumerate(named.dims)
    ]
    for role, axes in named.axes_by_role.items():
        fields[role] = _encode_axes(axes, named.mesh)
    return fields


def _encode_mesh(named: NamedForm) -> _Fields:
    if named.device is not None:
        return {"devices": [named.device]}
    mesh = named.mesh
    axes = [{"name": name, "size": size} for name, size in zip(mesh.names, mesh.sizes, strict=True)]
    if iota := named.iota:
        return {"axes": axes, "iota": {"sizes": iota.sizes, "order": iota.order}}
    return {"axes": axes, "devices": mesh.device_ids}


def _encode_axes(axes: Axes, mesh: Mesh) -> list[_Fields]:
    references = []
    for axis in axes:
        reference: _Fields = {"index": mesh.names.index(axis.name)}
        if axis.size < axis.full:
            reference["sub_axis"] = {"pre": axis.pre, "size": axis.size}
        references.append(reference)
    return references


def decode(serialised: bytes) -> ShardingRecord:
    try:
        return _decode_sharding(message_classes()["Sharding"].FromString(serialised))
    except ShardingError as error:
        raise ShardingError(f"The OpSharding is not valid: {error}") from None
    except (DecodeError, TypeError):
        raise ShardingError("These are not the bytes of an OpSharding. Give proto.SerializeToString().") from None


def _decode_sharding(message: Message) -> ShardingRecord:
    kind = _name_of(message.kind, _KINDS, "its type")
    group_kind = _name_of(message.shard_group_kind, _SHARD_GROUP_KINDS, "its group's type")
    return replace(
        _decode_placement(message, kind),
        metadata=(*message.metadata, *message.named.metadata),
        shard_group=(group_kind, message.shard_group_id) if message.is_shard_group else None,
    )


def _decode_placement(message: Message, kind: str) -> ShardingRecord:
    """All but the metadata and the shard group."""
    if message.HasField("named"):
        return ShardingRecord("named", named=_decode_named(message.named))
    if kind == "tuple":
        leaves = [leaf for element in message.elements for leaf in _decode_sharding(element).leaves]
        return ShardingRecord("tuple", elements=tuple(leaves))
    if kind == "tiled":
        return _decode_tiled(message)
    if kind == "maximal":
        if len(message.devices) != 1 or message.devices[0] < 0:
            raise ShardingError("a maximal sharding needs one device.")
        return ShardingRecord("maximal", devices=tuple(message.devices))
    return ShardingRecord(kind)


def _decode_tiled(message: Message) -> ShardingRecord:
    if message.devices and message.iota_sizes:
        raise ShardingError("it has both a list and a range of devices. Keep one.")
    subgroups = [_name_of(number, _KINDS, "a subgroup's type") for number in message.subgroups]
    if message.last_dim_replicates:
        subgroups.append("replicated")
    devices = tuple(message.devices) or Iota(tuple(message.iota_sizes), tuple(message.iota_order)).devices()
    return from_tiles(tuple(message.tiles), devices, subgroups, as_iota=not message.devices)


def _decode_named(message: Message) -> NamedForm:
    if not message.mesh.axes and len(message.mesh.devices) == 1:
        return NamedForm.on_device(message.mesh.devices[0])
    mesh = _decode_mesh(message.mesh)
    return NamedForm(
        mesh,
        dims=tuple(_decode_axes(dim.axes, mesh) for dim in message.dims),
        open_dims=frozenset(i for i, dim in enumerate(message.dims) if not dim.is_closed),
        replicated=_decode_axes(message.replicated, mesh),
        unreduced=_decode_axes(message.unreduced, mesh),
        manual=_decode_axes(message.manual, mesh),
        as_iota=message.mesh.HasField("iota"),
    )


def _decode_mesh(message: Message) -> Mesh:
    if message.HasField("iota"):
        devices = Iota(tuple(message.iota.sizes), tuple(message.iota.order)).devices()
    else:
        devices = tuple(message.devices)
    names = tuple(axis.name for axis in message.axes)
    sizes = tuple(axis.size for axis in message.axes)
    return Mesh(names, sizes, devices or None)


def _decode_axes(references: Iterable[Message], mesh: Mesh) -> Axes:
    axes: list[Axis] = []
    for reference in references:
        axis = mesh.axis(_name_of(reference.index, mesh.names, "an axis's number"))
        if reference.HasField("sub_axis"):
            axis = sub_axis(axis, reference.sub_axis.pre, reference.sub_axis.size)
        axes.append(axis)
    return tuple(axes)


def _name_of(number: int, names: tuple[str, ...], what: str) -> str:
    """`names[number]`. An error calls the number `what`."""
    if not 0 <= number < len(names):
        raise ShardingError(f"{what} is {number}. Use 0 to {len(names) - 1}.")
    return names[number]
