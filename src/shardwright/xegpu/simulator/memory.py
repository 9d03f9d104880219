"""A kernel's memory as the simulator sees it, with a record of who read and wrote what, in order to find races."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import Invalid, require
from shardwright.mlir.dialects.memref import strides_of

# In a record, in place of the number of a workgroup or a subgroup.
_NOBODY = -1
_SEVERAL = -2


class Visitor(NamedTuple):
    """A subgroup that accesses memory. Its accesses race with those of other workgroups, or of the same epoch."""

    workgroup: int
    subgroup: int
    epoch: int  # how many barriers its workgroup has passed

    def __str__(self) -> str:
        if self.workgroup == _SEVERAL:
            return "another workgroup"
        subgroup = "another subgroup" if self.subgroup == _SEVERAL else f"subgroup {self.subgroup}"
        return f"{subgroup} of workgroup {self.workgroup}"


@dataclass(eq=False)
class Memory:
    name: str
    bytes: np.ndarray
    # By "reads" or "writes" and the size of an element: for each element, a row with its last `Visitor`.
    records: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)


class Pointer(NamedTuple):
    """An address, or a memref if it has a `shape`."""

    memory: Memory
    offset: int = 0  # in bytes
    shape: Sequence[int] = ()
    strides: Sequence[int] = ()
    base: int = 0  # the byte at which the memref's own offset would be 0

    @staticmethod
    def to(name: str, array: np.ndarray) -> Pointer:
        memory = Memory(name, array.reshape(-1).view(np.uint8))
        return Pointer(memory, 0, array.shape, strides_of(array.shape))


class Access(NamedTuple):
    """One thread's part of a load or a store."""

    thread: str  # its name, for messages
    pointer: Pointer
    indices: np.ndarray  # of each element, from the pointer
    wanted: np.ndarray | bool = True  # False where an element is masked off
    outside: np.ndarray | bool = False  # where it lies outside the buffer's shape, which is an error if it is wanted


class _Resolved(NamedTuple):
    elements: np.ndarray  # all of the memory, in the access's type
    indices: np.ndarray  # of the wanted elements, in that
    wanted: np.ndarray  # flat


def _resolve(access: Access, dtype: np.dtype, verb: str) -> _Resolved:
    memory = access.pointer.memory
    size = dtype.itemsize
    require(access.pointer.offset % size == 0, f"its address is not a multiple of {size}. Align it.")
    elements = memory.bytes[: len(memory.bytes) // size * size].view(dtype)
    indices = np.ravel(access.indices) + access.pointer.offset // size
    wanted = np.broadcast_to(access.wanted, np.shape(access.indices)).ravel()
    stray = wanted & (np.ravel(access.outside) | (indices < 0) | (indices >= len(elements)))
    if stray.any():
        raise Invalid(
            f"{access.thread} {verb} out of bounds, at element {indices[stray][0]} of {memory.name}, "
            f"which has {len(elements)}. Mask it, or turn boundary_check on."
        )
    return _Resolved(elements, indices[wanted], wanted)


def read(accesses: Sequence[Access], dtype: str, visitor: Visitor | None) -> list[np.ndarray]:
    """What the lanes of one subgroup read at once, flat. What is not wanted reads as zero.

    An access without a `visitor` races with nothing.
    """
    type = numpy_type(dtype)
    rows = []
    touched: defaultdict[Memory, list[np.ndarray]] = defaultdict(list)
    for access in accesses:
        elements, indices, wanted = _resolve(access, type, "reads")
        row = np.zeros(len(wanted), type)
        row[wanted] = elements[indices]
        rows.append(row)
        touched[access.pointer.memory].append(indices)
    if visitor:
        for memory, by_lane in touched.items():
            _visit(memory, np.concatenate(by_lane), type.itemsize, "reads", visitor)
    return rows


def write(accesses: Sequence[Access], values: Sequence[np.ndarray], dtype: str, visitor: Visitor | None) -> None:
    """As `read`. No two of the lanes may write the same element."""
    type = numpy_type(dtype)
    writers: defaultdict[Memory, dict[int, str]] = defaultdict(dict)
    for access, row in zip(accesses, values, strict=True):
        elements, indices, wanted = _resolve(access, type, "writes")
        elements[indices] = np.ravel(row)[wanted]
        memory = access.pointer.memory
        writer_of = writers[memory]
        for index in indices.tolist():
            if index in writer_of:
                raise _two_writers(f"element {index} of {memory.name}", writer_of[index], access.thread)
            writer_of[index] = access.thread
    if visitor:
        for memory, writer_of in writers.items():
            _visit(memory, np.array(list(writer_of), int), type.itemsize, "writes", visitor)


def _two_writers(element: str, first: object, second: object) -> Invalid:
    return Invalid(f"two owners write {element}: {first}, and {second}. Let only one.")


def _visit(memory: Memory, indices: np.ndarray, size: int, verb: str, visitor: Visitor) -> None:
    """Record an access, unless it races with an earlier one."""
    for earlier_verb in ("writes", "reads") if verb == "writes" else ("writes",):
        if (earlier_verb, size) in memory.records:
            _check_race(memory, indices, size, verb, earlier_verb, visitor)
    if (verb, size) not in memory.records:
        memory.records[verb, size] = np.full((len(memory.bytes) // size, len(visitor)), _NOBODY, np.int32)
    records = memory.records[verb, size]
    other_workgroup, other_subgroup = _unordered(records[indices], visitor)
    records[indices] = visitor
    workgroups, subgroups, _ = records.T
    workgroups[indices[other_workgroup]] = _SEVERAL
    subgroups[indices[other_subgroup]] = _SEVERAL


def _unordered(records: np.ndarray, visitor: Visitor) -> tuple[np.ndarray, np.ndarray]:
    """Which of the records are by another workgroup, and which by another subgroup in the visitor's epoch."""
    workgroups, subgroups, epochs = records.T
    visited = workgroups != _NOBODY
    other_workgroup = visited & (workgroups != visitor.workgroup)
    other_subgroup = visited & (subgroups != visitor.subgroup) & (epochs == visitor.epoch)
    return other_workgroup, other_subgroup


def _check_race(memory: Memory, indices: np.ndarray, size: int, verb: str, earlier_verb: str, visitor: Visitor) -> None:
    records = memory.records[earlier_verb, size][indices]
    races = np.flatnonzero(np.logical_or(*_unordered(records, visitor)))
    if not races.size:
        return
    element = f"element {indices[races[0]]} of {memory.name}"
    rival = Visitor(*records[races[0]].tolist())
    if verb == earlier_verb:
        raise _two_writers(element, rival, visitor)
    remedy = "Put a barrier between them." if rival.workgroup == visitor.workgroup else "Use two buffers."
    raise Invalid(f"{visitor} {verb} {element}, which {rival} {earlier_verb} with nothing to order the two. {remedy}")
