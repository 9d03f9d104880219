"""The frame of a plan file: a header that every version keeps, and compressed parts. See docs/plan-files.md."""

from __future__ import annotations

import hashlib
import struct
import zlib
from collections.abc import Sequence

from shardwright.core.errors import ShardingError
from shardwright.core.system.files import MAX_BYTES

MAGIC, VERSION = b"\x89SWPLAN\n", 1
_HEADER = struct.Struct("<8sIQ32s")  # magic, version, the length of what follows, and its SHA-256
_PART = struct.Struct("<QQ")  # its length as stored, and once it is decompressed


def pack(parts: Sequence[bytes]) -> bytes:
    if (size := sum(map(len, parts))) > MAX_BYTES:
        raise ShardingError(
            f"The plan takes {size:,} bytes; the limit is {MAX_BYTES:,}. Pass large arrays as arguments."
        )
    stored = [zlib.compress(part, 1) for part in parts]
    body = b"".join(_PART.pack(len(small), len(part)) + small for small, part in zip(stored, parts, strict=True))
    return _HEADER.pack(MAGIC, VERSION, len(body), hashlib.sha256(body).digest()) + body


def unpack(content: bytes, name: str) -> list[bytes]:
    if not content.startswith(MAGIC[: len(content)]):
        raise ShardingError(f"{name} is not a plan file. Give one that plan.save wrote.")
    if len(content) < _HEADER.size:
        raise ShardingError(f"{name} is cut short: it has only {len(content)} bytes. Copy or save it again.")
    (_, version, length, checksum), body = _HEADER.unpack_from(content), content[_HEADER.size :]
    if version > VERSION:
        raise ShardingError(
            f"{name} is from a newer Shardwright: its format is version {version}, and this one reads up to {VERSION}. "
            "Upgrade Shardwright."
        )
    if len(body) < length:
        raise ShardingError(f"{name} is cut short: {length - len(body):,} bytes are missing. Copy or save it again.")
    if not version or len(body) > length or hashlib.sha256(body).digest() != checksum:
        raise ShardingError(f"{name} has been altered: its checksum does not match. Copy or save it again.")
    parts, at, room = [], 0, MAX_BYTES
    while at < length:
        stored, size = _PART.unpack_from(body, at)
        if (room := room - size) < 0:
            raise ShardingError(f"{name} unpacks to more than {MAX_BYTES:,} bytes. Save it again.")
        at += _PART.size + stored
        parts.append(zlib.decompressobj().decompress(body[at - stored : at], size + 1))
    return parts
