"""Each process of a cluster plans alone. Before a program runs, they compare what they reached."""

from __future__ import annotations

import hashlib
import re
from collections import Counter

import jax

from shardwright.core.errors import ShardingError
from shardwright.jax_runtime import private

_WAIT_MS = 600_000
_turns: Counter[tuple[int, ...]] = Counter()


def agree(devices: jax.sharding.Mesh, name: str, text: str) -> None:
    """Through the store of `jax.distributed`, since different programs would hang or mix up their collectives."""
    processes = tuple(sorted({device.process_index for device in devices.devices.flat}))
    if len(processes) == 1:
        return
    _turns[processes] += 1
    client, me = private.cluster(), jax.process_index()
    folder = f"shardwright/{hashlib.sha256(repr(processes).encode()).hexdigest()[:16]}/{_turns[processes]}"
    mine = hashlib.sha256(re.sub(r" loc\(.*", "", text).encode(errors="replace")).hexdigest()[:16]
    client.key_value_set(f"{folder}/{me}", mine)
    try:
        client.wait_at_barrier(folder, _WAIT_MS, list(processes))
    except jax.errors.JaxRuntimeError as error:
        raise ShardingError(
            f"Process {me} is about to run {name}, but not every process of its mesh got there. Check that none has "
            "stopped, and that all call the same functions in the same order."
        ) from error
    theirs = {int(key.rpartition("/")[2]): value for key, value in client.key_value_dir_get(folder)}
    if others := sorted(process for process, value in theirs.items() if value != mine):
        raise ShardingError(
            f"Process {me} and process {others[0]} reached different plans for {name}. Give all the same code, "
            "shapes, shardings, hardware and versions of Shardwright and JAX; or save one plan and load it everywhere."
        )
