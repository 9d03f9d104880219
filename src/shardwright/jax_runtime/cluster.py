"""Each process of a cluster plans alone. Before a program runs, they compare what they reached.

Different programs would hang or mix up their collectives, so they compare through the store of `jax.distributed`.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter

import jax

from shardwright.core.errors import ShardingError
from shardwright.jax_runtime import private

_TIMEOUT_MS = 600_000  # Another process may still be planning.
# How many comparisons each set of processes has made. Each needs keys of its own in the store.
_comparisons: Counter[tuple[int, ...]] = Counter()


def check_same_plan(devices: jax.sharding.Mesh, name: str, text: str) -> None:
    """Wait for the other processes of `devices`, and raise unless all have the same `text`, source lines apart."""
    store = private.distributed_store()
    if store is None or private.only_compiles(devices.devices.flat[0]):
        return  # The other hosts exist only in a description, and this process compiles for them all.
    processes = tuple(sorted({device.process_index for device in devices.devices.flat}))
    if len(processes) == 1:
        return
    _comparisons[processes] += 1
    folder = f"shardwright/{_digest(repr(processes))}/{_comparisons[processes]}"
    me = jax.process_index()
    mine = _digest(re.sub(r" loc\(.*", "", text))
    store.key_value_set(f"{folder}/{me}", mine)
    try:
        store.wait_at_barrier(folder, _TIMEOUT_MS, list(processes))
    except jax.errors.JaxRuntimeError as error:
        raise ShardingError(
            f"Process {me} is about to run {name}, but not every process of its mesh got there. Check that none has "
            "stopped, and that all call the same functions in the same order."
        ) from error
    differing = [int(key.rpartition("/")[2]) for key, digest in store.key_value_dir_get(folder) if digest != mine]
    if differing:
        raise ShardingError(
            f"Process {me} and process {min(differing)} reached different plans for {name}. Give all the same code, "
            "shapes, shardings, hardware and versions of Shardwright and JAX; or save one plan and load it everywhere."
        )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
