"""A hardware file: JSON with a format version, and the fields of `Hardware`."""

from __future__ import annotations

import json
import os
from dataclasses import asdict

from shardwright.core.errors import ShardingError
from shardwright.core.system import files
from shardwright.core.target.hardware import PRESETS, Hardware

VERSION = 1


def dumped(hardware: Hardware, device: str) -> bytes:
    return (json.dumps({"version": VERSION, "device": device, "hardware": asdict(hardware)}, indent=2) + "\n").encode()


def hardware_of(name: str | os.PathLike[str]) -> Hardware:
    """A preset, or else a file."""
    if isinstance(name, str) and (name in PRESETS or not (os.path.exists(name) or name.endswith(".json"))):
        return Hardware.preset(name)
    try:
        found = json.loads(files.read(os.fspath(name)))
        if found["version"] > VERSION:
            raise ShardingError(f"{name} is from a newer Shardwright. Upgrade, or run shardwright calibrate again.")
        try:
            return Hardware.of(found["hardware"])
        except ShardingError as error:
            raise ShardingError(f"{name}: {error}") from None
    except ShardingError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ShardingError(f"{name} is no hardware file ({error}). Write one with shardwright calibrate.") from None
