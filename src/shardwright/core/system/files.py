"""Reading and writing files. "-" stands for the standard streams."""

from __future__ import annotations

import io
import os
import sys
import uuid
from contextlib import nullcontext
from pathlib import Path

from shardwright.core.errors import ShardingError
from shardwright.core.system import interrupts

MAX_BYTES = 1 << 31


def read(path: str) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            large = path != "-" and os.path.getsize(path) > MAX_BYTES
            content = b"" if large else file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ShardingError(
            f"Cannot read {path}: {error.strerror}. Give a readable file, or - for standard input."
        ) from None
    if large or len(content) > MAX_BYTES:
        raise ShardingError(f"{path} has more than {MAX_BYTES:,} bytes. Pass large constants as arguments instead.")
    return content


def write(path: str | os.PathLike[str], content: bytes) -> None:
    """A file is written whole or not at all."""
    try:
        if path == "-":
            sys.stdout.buffer.write(content)
        elif os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(content)  # A device or a pipe must not be replaced.
        else:
            _replace(Path(path).resolve(), content)
    except OSError as error:
        raise ShardingError(f"Cannot write {path}: {error.strerror}. Give a file in a writable folder.") from None


def _replace(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    with interrupts.put_off():
        try:
            temporary.write_bytes(content)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def text_of(content: bytes, name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeError:
        raise ShardingError(f"{name} is not UTF-8 text. Save it as that; mlir-opt prints bytecode as text.") from None
