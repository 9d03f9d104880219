"""A hardware file: JSON with a format version, the device's name, and the fields of `Hardware`."""

from __future__ import annotations

import json
import os

from shardwright.core.errors import ShardingError
from shardwright.core.system import files
from shardwright.core.target.hardware import Hardware, encode_fields
from shardwright.core.target.presets import PRESETS

VERSION = 2  # It adds streams, chip and network. A file without those is written as version 1.


def encode_hardware(hardware: Hardware, device: str) -> bytes:
    first, later = encode_fields(hardware)
    content = {"version": VERSION if later else 1, "device": device, "hardware": first | later}
    return (json.dumps(content, indent=2) + "\n").encode()


def find_hardware(given: Hardware | str | os.PathLike[str]) -> Hardware:
    """`given` itself, the preset of that name, or the contents of that file."""
    if isinstance(given, Hardware):
        return given
    if isinstance(given, str):
        names_a_file = given not in PRESETS and (os.path.exists(given) or given.endswith(".json"))
        if not names_a_file:
            return Hardware.preset(given)
    return _read_hardware(os.fspath(given))


def _read_hardware(path: str) -> Hardware:
    content = files.read(path)
    try:
        fields = json.loads(content)
        if fields["version"] <= VERSION:
            return Hardware.of(fields["hardware"])
    except ShardingError as error:
        raise ShardingError(f"{path}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ShardingError(f"{path} is no hardware file ({error}). Write one with shardwright calibrate.") from None
    raise ShardingError(f"{path} is from a newer Shardwright. Upgrade, or run shardwright calibrate again.")
