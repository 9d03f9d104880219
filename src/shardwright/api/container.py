"""The frame of a plan file: a header that every version keeps, and compressed parts. See docs/plan-files.md.

>>> unpack(pack([b"facts", b"program"]), "step.plan")
[b'facts', b'program']
"""

from __future__ import annotations

import hashlib
import struct
import zlib
from collections.abc import Sequence

from shardwright.core.errors import ShardingError
from shardwright.core.system.files import MAX_BYTES

MAGIC = b"\x89SWPLAN\n"
VERSION = 1
_HEADER = struct.Struct("<8sIQ32s")  # magic, version, the length of the body that follows, and its SHA-256
_PART_HEADER = struct.Struct("<QQ")  # a part's length as stored, and once it is decompressed


def pack(parts: Sequence[bytes]) -> bytes:
    """The content of a file that holds `parts`."""
    size = sum(map(len, parts))
    if size > MAX_BYTES:
        raise ShardingError(
            f"The plan takes {size:,} bytes; the limit is {MAX_BYTES:,}. Pass large arrays as arguments."
        )
    body = b"".join(map(_pack_part, parts))
    return _HEADER.pack(MAGIC, VERSION, len(body), hashlib.sha256(body).digest()) + body


def unpack(content: bytes, name: str) -> list[bytes]:
    """The parts in the content of a file. Errors call the file `name`."""
    body = _verified_body(content, name)
    parts = []
    position = 0
    total_size = 0
    while position < len(body):
        stored_size, size = _PART_HEADER.unpack_from(body, position)
        total_size += size
        if total_size > MAX_BYTES:
            raise ShardingError(f"{name} unpacks to more than {MAX_BYTES:,} bytes. Save it again.")
        start = position + _PART_HEADER.size
        position = start + stored_size
        # A part may lie about its size, so the output is limited. To zlib, a limit of 0 would mean none.
        parts.append(zlib.decompressobj().decompress(body[start:position], size + 1))
    return parts


def _pack_part(part: bytes) -> bytes:
    stored = zlib.compress(part, zlib.Z_BEST_SPEED)
    return _PART_HEADER.pack(len(stored), len(part)) + stored


def _verified_body(content: bytes, name: str) -> bytes:
    """What follows the header, if the header vouches for it."""
    if not content.startswith(MAGIC[: len(content)]):
        raise ShardingError(f"{name} is not a plan file. Give one that plan.save wrote.")
    if len(content) < _HEADER.size:
        raise ShardingError(f"{name} is cut short: it has only {len(content)} bytes. Copy or save it again.")
    _, version, length, checksum = _HEADER.unpack_from(content)
    body = content[_HEADER.size :]
    if version > VERSION:
        raise ShardingError(
            f"{name} is from a newer Shardwright: its format is version {version}, and this one reads up to {VERSION}. "
            "Upgrade Shardwright."
        )
    if len(body) < length:
        raise ShardingError(f"{name} is cut short: {length - len(body):,} bytes are missing. Copy or save it again.")
    if version == 0 or len(body) > length or hashlib.sha256(body).digest() != checksum:
        raise ShardingError(f"{name} has been altered: its checksum does not match. Copy or save it again.")
    return body
