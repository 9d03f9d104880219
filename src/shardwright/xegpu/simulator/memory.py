"""A kernel's memory as the simulator sees it, with a record of who read and wrote what."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import Invalid, need
from shardwright.mlir.dialects.memref import strides_of

_NONE, _SEVERAL = -1, -2


class Visitor(NamedTuple):
    """`epoch` counts the barriers that its workgroup has passed."""

    workgroup: int
    subgroup: int
    epoch: int


@dataclass(eq=False)
class Memory:
    name: str
    bytes: np.ndarray
    visitors: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)  # by the verb and an element's size


class Pointer(NamedTuple):
    """An address, or a memref if it has a `shape`. The offset counts bytes, and so does `base`, where the memref's own
    offset is 0."""

    memory: Memory
    offset: int = 0
    shape: Sequence[int] = ()
    strides: Sequence[int] = ()
    base: int = 0

    @staticmethod
    def to(name: str, array: np.ndarray) -> Pointer:
        return Pointer(Memory(name, array.reshape(-1).view(np.uint8)), 0, array.shape, strides_of(array.shape))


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


def read(accesses: Mapping[str, Access], dtype: str, visitor: Visitor | None) -> list[np.ndarray]:
    """What the lanes of one subgroup read at once, by their names. What is not wanted reads as zero."""
    rows, touched = [], defaultdict(list)
    for who, access in accesses.items():
        elements, indices, wanted = _resolved(access, dtype, who, "reads")
        rows.append(found := np.zeros(len(wanted), elements.dtype))
        found[wanted] = elements[indices]
        touched[access.pointer.memory].append(indices)
    for memory, parts in touched.items():
        _visit(memory, np.concatenate(parts), numpy_type(dtype).itemsize, "reads", visitor)
    return rows


def write(accesses: Mapping[str, tuple[Access, np.ndarray]], dtype: str, visitor: Visitor | None) -> None:
    """As `read`. Atomic updates have no `visitor`."""
    touched: dict[Memory, dict[int, str]] = defaultdict(dict)
    for who, (access, values) in accesses.items():
        elements, indices, wanted = _resolved(access, dtype, who, "writes")
        elements[indices], seen = np.ravel(values)[wanted], touched[memory := access.pointer.memory]
        for index in indices.tolist():
            if index in seen:
                raise Invalid(
                    f"two owners write element {index} of {memory.name}: {seen[index]}, and {who}. Let only one."
                )
            seen[index] = who
    for memory, seen in touched.items():
        _visit(memory, np.array(list(seen), int), numpy_type(dtype).itemsize, "writes", visitor)


def _name(workgroup: int, subgroup: int) -> str:
    if workgroup == _SEVERAL:
        return "another workgroup"
    return f"{'another subgroup' if subgroup == _SEVERAL else f'subgroup {subgroup}'} of workgroup {workgroup}"


def _visit(memory: Memory, indices: np.ndarray, size: int, verb: str, visitor: Visitor | None) -> None:
    """Note an access, unless it races with an earlier one."""
    if not visitor:
        return
    for earlier in ("writes", "reads")[: 1 + (verb == "writes")]:
        if (earlier, size) not in memory.visitors:
            continue
        workgroup, subgroup, epoch = memory.visitors[earlier, size][indices].T
        beside = (subgroup != visitor.subgroup) & (epoch == visitor.epoch)
        for i in np.flatnonzero((workgroup != _NONE) & ((workgroup != visitor.workgroup) | beside)):
            what, rival = f"element {indices[i]} of {memory.name}", _name(workgroup[i], subgroup[i])
            if earlier == verb:
                raise Invalid(f"two owners write {what}: {rival}, and {_name(*visitor[:2])}. Let only one.")
            raise Invalid(
                f"{_name(*visitor[:2])} {verb} {what}, which {rival} {earlier} with nothing to order the two. "
                + ("Put a barrier between them." if workgroup[i] == visitor.workgroup else "Use two buffers.")
            )
    if (verb, size) not in memory.visitors:
        memory.visitors[verb, size] = np.full((len(memory.bytes) // size, 3), _NONE, np.int32)
    workgroup, subgroup, epoch = (records := memory.visitors[verb, size])[indices].T
    records[indices] = visitor
    records[indices[(workgroup != _NONE) & (workgroup != visitor.workgroup)], 0] = _SEVERAL
    records[indices[(workgroup != _NONE) & (subgroup != visitor.subgroup) & (epoch == visitor.epoch)], 1] = _SEVERAL
