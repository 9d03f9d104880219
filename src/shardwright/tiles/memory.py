"""A kernel's memory as the simulator sees it, with a record of who wrote what."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardwright.asm.literals import numpy_type
from shardwright.asm.places import Invalid, need


class Writer(NamedTuple):
    """`epoch` counts the barriers that its workgroup has passed."""

    workgroup: int
    subgroup: int
    epoch: int


@dataclass(eq=False)
class Memory:
    name: str
    bytes: np.ndarray
    writers: dict[int, np.ndarray] = field(default_factory=dict)  # by the size of an element


@dataclass(frozen=True)
class Pointer:
    """An address, or a memref if it has a `shape`. The offset counts bytes."""

    memory: Memory
    offset: int = 0
    shape: tuple[int, ...] = ()

    @staticmethod
    def to(name: str, array: np.ndarray) -> Pointer:
        return Pointer(Memory(name, array.reshape(-1).view(np.uint8)), 0, array.shape)


class Access(NamedTuple):
    """One lane's part of a load or a store: the index of each element, and which are wanted. Those that lie `outside`
    the buffer's shape are errors."""

    pointer: Pointer
    indices: np.ndarray
    wanted: Any = True
    outside: Any = False


def _resolved(access: Access, dtype: str, who: str, verb: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    memory, type = access.pointer.memory, numpy_type(dtype)
    need(access.pointer.offset % type.itemsize == 0, f"its address is not a multiple of {type.itemsize}. Align it.")
    elements = memory.bytes[: len(memory.bytes) // type.itemsize * type.itemsize].view(type)
    indices = np.ravel(access.indices) + access.pointer.offset // type.itemsize
    wanted = np.broadcast_to(access.wanted, np.shape(access.indices)).ravel()
    if (stray := wanted & (np.ravel(access.outside) | (indices < 0) | (indices >= len(elements)))).any():
        raise Invalid(
            f"{who} {verb} out of bounds, at element {indices[stray][0]} of {memory.name}, which has {len(elements)}. "
            "Mask it, or turn boundary_check on."
        )
    return elements, indices[wanted], wanted


def read(access: Access, dtype: str, who: str) -> np.ndarray:
    """What is not wanted reads as zero."""
    elements, indices, wanted = _resolved(access, dtype, who, "reads")
    found = np.zeros(len(wanted), elements.dtype)
    found[wanted] = elements[indices]
    return found


def write(accesses: dict[str, tuple[Access, np.ndarray]], dtype: str, writer: Writer | None) -> None:
    """What the lanes of one subgroup write at once, by their names. Atomic updates have no `writer`."""
    seen: dict[tuple[Memory, int], str] = {}
    for who, (access, values) in accesses.items():
        elements, indices, wanted = _resolved(access, dtype, who, "writes")
        memory, elements[indices] = access.pointer.memory, np.ravel(values)[wanted]
        if not writer:
            continue
        if elements.itemsize not in memory.writers:
            memory.writers[elements.itemsize] = np.full((len(elements), 3), -1, np.int32)
        records = memory.writers[elements.itemsize]
        group, subgroup, epoch = records[indices].T
        racing = (group >= 0) & (
            (group != writer.workgroup) | ((subgroup != writer.subgroup) & (epoch == writer.epoch))
        )
        rivals = [
            (i, f"subgroup {s} of workgroup {g}")
            for i, g, s in zip(indices[racing], group[racing], subgroup[racing], strict=True)
        ]
        for index in indices.tolist():
            rivals += [(index, seen[memory, index])] if (memory, index) in seen else []
            seen[memory, index] = who
        for index, rival in rivals:
            raise Invalid(f"two owners write element {index} of {memory.name}: {rival}, and {who}. Let only one.")
        records[indices] = writer
