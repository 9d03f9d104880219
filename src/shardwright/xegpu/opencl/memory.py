"""Loads, stores and atomic updates in C.

Every access is tested against its buffer's bounds, unless the ranges of its indices show that it cannot fail. One that
fails is skipped, and sets the variable `failed`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op, Type
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import require
from shardwright.mlir.dialects.memref import strides_of
from shardwright.mlir.dialects.vector import combiner_op
from shardwright.xegpu.accesses import moved_type
from shardwright.xegpu.descriptors import bit_width, is_shared
from shardwright.xegpu.opencl.addresses import Address, addresses_of
from shardwright.xegpu.opencl.scalars import c_type, expression
from shardwright.xegpu.opencl.terms import Term, term_array
from shardwright.xegpu.opencl.values import Buffer, Symbolic
from shardwright.xegpu.opencl.writer import CodeWriter

# Narrow floats are stored in other types than they are computed in.
_STORED_TYPES = {"f16": "half", "bf16": "ushort"}
_LOADS = {"f16": "load_f16({pointer}, {index})", "bf16": "from_bf16({pointer}[{index}])"}
_STORES = {"f16": "store_f16({pointer}, {index}, {x});", "bf16": "{pointer}[{index}] = to_bf16({x});"}
_ATOMIC_WORDS = {32: "int", 64: "long"}


class _Guarded(NamedTuple):
    pointer: str  # to the start of the buffer's array, in the type that is stored
    position: Term  # in that array
    allowed: Term | None  # whether to access the element, if that is in doubt


class MemoryWriter:
    """It takes buffers that are not among the `mutable` never to change, so any lane may read them at any time."""

    def __init__(self, code: CodeWriter, mutable: Collection[str]) -> None:
        self._code = code
        self._mutable = mutable
        self._needs_barrier = False
        self.written: set[str] = set()  # the buffers that turned out to change
        self.faults: list[Op] = []  # the ops that may go out of bounds; `failed` counts them from 1
        # For a term that reads a buffer which never changes, how to read what it is in a given lane.
        self.rereaders: dict[Term, Callable[[int], str]] = {}

    def allocate(self, type: Type) -> Buffer:
        require(DYNAMIC not in type.shape, "OpenCL needs its size to be static.")
        size = type.size * numpy_type(type.dtype).itemsize
        space = "__local" if is_shared(type) else "__private"
        name = self._code.fresh_name()
        self._code.declare(f"{space} long {name}[{size // 8 + 1}];")  # Longs are aligned for any type.
        return Buffer(name, space, size, type.shape, strides_of(type.shape))

    def synchronize_lanes(self) -> None:
        """Lanes go in step, so after an access to a buffer that changes, each must see what the others did."""
        if self._needs_barrier and not self._code.lanes_may_diverge:
            self._code.line("sub_group_barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
            self._needs_barrier = False

    def emit_access(self, op: Op, operands: Sequence[Symbolic]) -> list[np.ndarray]:
        """Write a load, a store or an atomic update, and return its results."""
        addresses = addresses_of(self._code, op, operands, self._code.lane)
        if op.name == "xegpu.atomic_rmw":
            _, _, updates = operands
            terms = [self._update(op, address, x) for address, x in zip(addresses, updates.flat, strict=True)]
        elif not op.results:
            for address, x in zip(addresses, operands[0].flat, strict=True):
                self._store(op, address, x)
            return []
        elif self._can_read_later(op, addresses):
            terms = self._load_later(op, operands, addresses)
        else:
            terms = self._load_now(op, addresses)
        return [term_array(terms, op.result.shape)]

    def _can_read_later(self, op: Op, addresses: Sequence[Address]) -> bool:
        if op.name != "xegpu.load_nd" or addresses[0].buffer.name in self._mutable:
            return False
        return not any(address.wanted or _fault_tests(address, op.result.dtype) for address in addresses)

    def _load_now(self, op: Op, addresses: Sequence[Address]) -> list[Term]:
        terms = []
        for address in addresses:
            # A gather's mask may differ between lanes, and so may what each keeps in a buffer of its own.
            varies = address.index.varies or op.name == "xegpu.load" or address.buffer.space == "__private"
            terms.append(self._code.let(op.result.dtype, self._load(op, address), varies))
        return terms

    def _load_later(self, op: Op, operands: Sequence[Symbolic], addresses: Sequence[Address]) -> list[Term]:
        """Each element is read where it is used."""
        terms = [Term(self._load(op, address), varies=True) for address in addresses]
        first_lanes = addresses_of(self._code, op, operands, Term.of(0))
        if not first_lanes[0].index.varies:  # Every lane then knows the addresses of the others.
            by_lane = [addresses_of(self._code, op, operands, Term.of(lane)) for lane in range(self._code.lanes)]
            for term, in_each_lane in zip(terms, zip(*by_lane, strict=True), strict=True):
                self.rereaders[term] = partial(self._load_as_lane, op, in_each_lane)
        return terms

    def _load_as_lane(self, op: Op, addresses: Sequence[Address], lane: int) -> str:
        return self._load(op, addresses[lane])

    def _guard(self, op: Op, address: Address) -> _Guarded:
        """Write the tests of an access. They have no branches, which would slow the compiler."""
        code = self._code
        dtype = moved_type(op).dtype
        buffer = address.buffer
        stored = _STORED_TYPES.get(dtype) or c_type(dtype)
        conditions = list(address.wanted)
        if tests := _fault_tests(address, dtype):
            if op not in self.faults:
                self.faults.append(op)
            inside = code.all_of(tests)
            is_fault = code.all_of([*address.wanted, f"!{inside}"])
            code.line(f"failed = {is_fault} ? {self.faults.index(op) + 1} : failed;")
            conditions.append(inside.text)
        if buffer.name in self._mutable:
            self._needs_barrier = True
        allowed = code.all_of(conditions) if conditions else None
        return _Guarded(f"(({buffer.space} {stored} *){buffer.name})", _array_index(address, dtype), allowed)

    def _load(self, op: Op, address: Address) -> str:
        """An expression for the element. One that is not allowed reads the array's first, and gives zero."""
        dtype = op.result.dtype
        format = _LOADS.get(dtype, "{pointer}[{index}]")
        pointer, index, allowed = self._guard(op, address)
        if not allowed:
            return format.format(pointer=pointer, index=index)
        loaded = self._code.let(dtype, format.format(pointer=pointer, index=f"{allowed} * {index}"))
        return f"({allowed} ? {loaded} : 0)"

    def _store(self, op: Op, address: Address, x: Term) -> None:
        format = _STORES.get(moved_type(op).dtype, "{pointer}[{index}] = {x};")
        pointer, index, allowed = self._guard(op, address)
        statement = format.format(pointer=pointer, index=index, x=x)
        self._code.line(f"if ({allowed}) {statement}" if allowed else statement)
        self.written.add(address.buffer.name)

    def _update(self, op: Op, address: Address, x: Term) -> Term:
        """An atomic update, by compare and exchange. Returns what was there before."""
        code = self._code
        dtype = op.result.dtype
        word = _ATOMIC_WORDS.get(bit_width(dtype))
        require(word, f"OpenCL has no atomics for {dtype}. Use 32 or 64 bits.")
        space = address.buffer.space
        old = code.let(dtype, "0")
        new = x.text if op.attr("kind") == "assign" else expression(combiner_op(op.attr("kind"), dtype), [old, x])
        pointer, index, allowed = self._guard(op, address)
        code.line(f"volatile {space} {word} *{old}_at = ({space} {word} *)({pointer} + {index});")
        with code.block(f"while ({allowed or 1})", divergent=True):
            code.line(f"{word} old = *{old}_at;")
            code.line(f"{old} = as_{c_type(dtype)}(old);")
            code.line(f"if (atom_cmpxchg({old}_at, old, as_{word}({new})) == old) break;")
        self.written.add(address.buffer.name)
        return old


def _array_index(address: Address, dtype: str) -> Term:
    return address.index + address.buffer.offset // numpy_type(dtype).itemsize


def _fault_tests(address: Address, dtype: str) -> list[str]:
    """The tests that an element lies inside its memref's shape, and inside its array."""
    length = address.buffer.bytes // numpy_type(dtype).itemsize
    return [*address.inside, *_array_index(address, dtype).bounds_tests(length)]
