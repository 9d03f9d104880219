"""Protobuf's classes for XLA's OpSharding and the messages in it, built from a table so that no code is generated.

Only the fields' numbers and types must be XLA's. Their names are our own, except in `Metadata`, whose text shows them.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from shardwright.core.errors import ShardingError

Message = Any  # Its class is made at run time.


class _Field(NamedTuple):
    number: int
    name: str
    type: str  # one of protobuf's, or another message
    is_repeated: bool = False


_MESSAGES = {
    "Sharding": [
        _Field(1, "kind", "int32"),
        _Field(3, "tiles", "int64", is_repeated=True),
        _Field(4, "devices", "int64", is_repeated=True),
        _Field(5, "elements", "Sharding", is_repeated=True),
        _Field(6, "last_dim_replicates", "bool"),
        _Field(7, "metadata", "bytes", is_repeated=True),
        _Field(8, "subgroups", "int32", is_repeated=True),
        _Field(9, "iota_sizes", "int64", is_repeated=True),
        _Field(10, "iota_order", "int32", is_repeated=True),
        _Field(11, "is_shard_group", "bool"),
        _Field(12, "shard_group_id", "int64"),
        _Field(13, "shard_group_kind", "int32"),
        _Field(14, "named", "Named"),
    ],
    "Named": [
        _Field(2, "mesh", "Mesh"),
        _Field(3, "dims", "Dim", is_repeated=True),
        _Field(4, "replicated", "AxisRef", is_repeated=True),
        _Field(5, "unreduced", "AxisRef", is_repeated=True),
        _Field(6, "metadata", "bytes", is_repeated=True),
        _Field(7, "manual", "AxisRef", is_repeated=True),
    ],
    "Mesh": [
        _Field(1, "axes", "Axis", is_repeated=True),
        _Field(2, "devices", "int64", is_repeated=True),
        _Field(3, "iota", "Iota"),
    ],
    "Axis": [_Field(1, "name", "string"), _Field(2, "size", "int64")],
    "Iota": [_Field(1, "sizes", "int64", is_repeated=True), _Field(2, "order", "int32", is_repeated=True)],
    "Dim": [_Field(1, "axes", "AxisRef", is_repeated=True), _Field(2, "is_closed", "bool")],
    "AxisRef": [_Field(1, "index", "int64"), _Field(2, "sub_axis", "SubAxis")],
    "SubAxis": [_Field(1, "pre", "int64"), _Field(2, "size", "int64")],
    "Metadata": [
        _Field(1, "op_type", "string"),
        _Field(2, "op_name", "string"),
        _Field(3, "source_file", "string"),
        _Field(4, "source_line", "int32"),
        _Field(12, "deduplicated_name", "string"),
        _Field(15, "stack_frame_id", "int32"),
        _Field(16, "scheduling_name", "string"),
        _Field(17, "source_end_line", "int32"),
        _Field(18, "source_column", "int32"),
        _Field(19, "source_end_column", "int32"),
    ],
}


@cache
def message_classes() -> dict[str, type[Message]]:
    """The class of each message, by name."""
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        file.message_type.add(name=name, field=map(_describe, fields))
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


def serialise_metadata(fields: str) -> bytes:
    """An OpMetadata message, from protobuf's text for it, such as `op_name: "dot" source_line: 3`."""
    try:
        return text_format.Parse(fields, message_classes()["Metadata"]()).SerializeToString()
    except (text_format.ParseError, ValueError) as error:
        raise ShardingError(f"its metadata is not valid: {error!s:.200}") from None


def _describe(field: _Field) -> descriptor_pb2.FieldDescriptorProto:
    label = "LABEL_REPEATED" if field.is_repeated else "LABEL_OPTIONAL"
    type = {"type_name": f".{field.type}"} if field.type in _MESSAGES else {"type": f"TYPE_{field.type.upper()}"}
    return descriptor_pb2.FieldDescriptorProto(name=field.name, number=field.number, label=label, **type)
