"""Which ops XLA fuses into one kernel, and the bytes that each kernel then moves through memory.

A light op, such as an addition or a slice, is computed inside its users if they all can do that. Its result is then
never stored, and it has no kernel. Any other op has one, which reads once what it needs of each stored value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.ir.types import bits

# A value that needs more reads than this is stored. XLA has such a bound too, and it keeps long chains linear here.
_MAX_READS = 64

_GIVE_THEIR_OPERANDS = {"sw.barrier", "sw.copy"}


class Traffic(NamedTuple):
    """What a kernel moves for one op. An op that joins an earlier op's kernel does not `launch` its own."""

    bytes: float
    launches: bool = True


class _Read(NamedTuple):
    """So many `elements` of a stored value. `through` is the last value on the way that picks or reorders them."""

    stored: Value
    elements: int
    through: Value | None = None


_Reads = frozenset[_Read]


@dataclass
class _LoopKernel:
    """A kernel that later ops of its size can still join. It has the elements of `at_hand` in its registers."""

    at_hand: set[Value] = field(default_factory=set)
    reordered: set[_Read] = field(default_factory=set)  # and these, which it reads whole in another order
    unfinished: set[Value] = field(default_factory=set)  # its reductions, which only another kernel can read


def traffic_of(region: Region, fuses_matmuls: bool) -> dict[Op, Traffic]:
    """For each op directly in `region` that has a kernel. Collectives and control flow have none."""
    return _Fusion(region, fuses_matmuls).traffic


def _bytes_of(reads: Iterable[_Read]) -> float:
    elements: dict[Value, int] = defaultdict(int)
    for read in reads:
        elements[read.stored] += read.elements
    return sum([min(count, value.type.size) * bits(value.dtype) / 8 for value, count in elements.items()])


class _Fusion:
    def __init__(self, region: Region, fuses_matmuls: bool) -> None:
        self.traffic: dict[Op, Traffic] = {}
        self._fuses_matmuls = fuses_matmuls
        self._light = traits.ELEMENTWISE | traits.FUSES_INTO_USERS | traits.COPIES_ELEMENTS
        self._light -= traits.UPDATES_IN_PLACE | _GIVE_THEIR_OPERANDS
        self._fusing = self._light | traits.FUSES_OPERANDS
        self._returned = set(region.returns)
        self._users: dict[Value, list[Op]] = defaultdict(list)
        for op in region.ops:
            for value in set(op.inputs):
                self._users[value].append(op)
        self._fused: dict[Value, _Reads] = {}
        self._relabelled: set[Value] = set()  # fused values that are a stored one with its dimensions rearranged
        self._open: dict[int, _LoopKernel] = {}  # by the number of elements that they loop over
        self._matmuls: list[Op] = []
        self._in_matmul: dict[Value, int] = {}  # the values that the kernel of one of those has at hand
        self._products: dict[Value, int] = {}  # their results, where nothing but an addition can join them
        for op in region.ops:
            self._add(op)

    def _add(self, op: Op) -> None:
        if op.name in _GIVE_THEIR_OPERANDS or not op.results:
            return
        if op.name in CONTROL_FLOW or transfers_of(op):
            self._open.clear()
        elif matmul := self._matmul_that_adds(op):
            self.traffic[matmul] = Traffic(self.traffic[matmul].bytes + op.result.type.bytes)
        elif op.name in self._light:
            self._add_light(op)
        elif op.name in traits.UPDATES_IN_PLACE:
            self._add_update(op)
        elif op.name in self._fusing:
            self._add_loop(op, self._reads_of(op.operands), op.operands[0].type.size)
        elif op.operands:
            self._open.clear()
            self.traffic[op] = Traffic(_bytes_of(self._reads_of(op.operands)) + _written(op))
            if op.name in traits.CONVERTS_OPERANDS:
                (self._in_matmul if self._fuses_matmuls else self._products)[op.results[0]] = len(self._matmuls)
                self._matmuls.append(op)

    def _matmul_that_adds(self, op: Op) -> Op | None:
        """cuBLAS adds a stored array to a product as it writes that, if nothing else needs the product."""
        if op.name not in traits.ADDS or any(value in self._fused or value.known is not None for value in op.operands):
            return None
        products = [value for value in op.operands if value in self._products and self._users[value] == [op]]
        last = max([self._products[value] for value in products if value not in self._returned], default=None)
        return None if last is None else self._matmuls[last]

    def _add_light(self, op: Op) -> None:
        if op.name in traits.ALIASES_OPERAND and op.operands[0] not in self._fused:
            if op.operands[0] in self._in_matmul:
                self._in_matmul[op.result] = self._in_matmul[op.operands[0]]
            return
        result = op.results[0]
        reads = self._reads_of(op.operands)
        if op.name not in traits.ELEMENTWISE and op.name not in traits.ALIASES_OPERAND:
            size = sum([value.type.size for value in op.results])
            reads = frozenset([_Read(read.stored, min(read.elements, size), result) for read in reads])
        if self._only_rearranges(op):
            self._relabelled.add(result)
        if len(reads) <= _MAX_READS and all(self._can_fuse(op, value, reads) for value in op.results):
            self._fused.update(dict.fromkeys(op.results, reads))
        else:
            self._add_loop(op, reads, result.type.size)

    def _only_rearranges(self, op: Op) -> bool:
        if len(op.operands) != 1 or op.name not in traits.COPIES_ELEMENTS or op.name not in traits.FUSES_INTO_USERS:
            return False
        (operand,) = op.operands
        if op.name in traits.ALIASES_OPERAND and _long_dims(op.result) < _long_dims(operand):
            return False  # Dimensions that were transposed are not next to each other in memory, and cannot merge.
        is_in_memory = operand not in self._fused or operand in self._relabelled
        return is_in_memory and operand.type.size == op.results[0].type.size

    def _can_fuse(self, op: Op, value: Value, reads: _Reads) -> bool:
        if value in self._returned:
            return False
        if self._in_matmul and len({self._in_matmul.get(read.stored) for read in reads} - {None}) > 1:
            return False  # It ends the later matmul. A sum of many products is then added up as it goes.
        users = self._users[value]
        if not all(user.name in self._fusing or self._reads_as_it_goes(user, value, reads) for user in users):
            return False
        if len(users) <= 1 or op.name not in traits.ELEMENTWISE:
            return True
        # Each user would compute it again. Users that look at its neighbours, as a stencil does, would do so often.
        if sum([user.name in traits.COPIES_ELEMENTS for user in users]) > 1 and len(reads) > 1:
            return False
        return (len(users) - 1) * _bytes_of(reads) < (len(users) + 1) * value.type.bytes

    def _reads_as_it_goes(self, user: Op, value: Value, reads: _Reads) -> bool:
        """A matmul takes its operands transposed, and widens narrow ones, such as quantized weights."""
        if user.name not in traits.CONVERTS_OPERANDS:
            return False
        is_widened = any(read.elements == value.type.size for read in reads) and _bytes_of(reads) < value.type.bytes
        return self._fuses_matmuls or is_widened or value in self._relabelled

    def _add_update(self, op: Op) -> None:
        """It writes only as much as its largest other operand has. A target that is not stored yet is written first."""
        targets = op.operands[: len(op.results)]
        others = op.operands[len(op.results) :]
        touched = _bytes_of(self._reads_of(others)) + max([value.type.bytes for value in others], default=0)
        for target in targets:
            if target in self._fused:
                touched += _bytes_of(self._fused[target]) + target.type.bytes
        if not self._joins_matmul(op, self._reads_of(others), touched):
            self.traffic[op] = Traffic(touched)

    def _joins_matmul(self, op: Op, reads: _Reads, touched: float) -> bool:
        """Make `op` the end of the last matmul whose whole result it reads, if there is one."""
        whole = [read for read in reads if read.stored in self._in_matmul and read.elements == read.stored.type.size]
        if not whole:
            return False
        last = max([self._in_matmul[read.stored] for read in whole])
        at_hand = [read for read in whole if self._in_matmul[read.stored] == last]
        matmul = self._matmuls[last]
        touched -= _bytes_of(at_hand)
        if self._users[matmul.result] == [op] and matmul.result not in self._returned:
            touched -= _written(matmul)
        self.traffic[matmul] = Traffic(self.traffic[matmul].bytes + touched)
        if op.name in traits.ELEMENTWISE:
            self._in_matmul[op.result] = last
        return True

    def _add_loop(self, op: Op, reads: _Reads, size: int) -> None:
        """Loops of one size that share a value become one kernel with several results."""
        if self._in_matmul and self._joins_matmul(op, reads, _bytes_of(reads) + _written(op)):
            return
        kernel = self._open.get(size, _LoopKernel())
        shared = {read for read in reads if read.through is None and read.stored in kernel.at_hand}
        shared |= kernel.reordered & reads
        joins = bool(shared) and not any(read.stored in kernel.unfinished for read in reads)
        if not joins:
            kernel = self._open[size] = _LoopKernel()
        self.traffic[op] = Traffic(_bytes_of(reads - shared if joins else reads) + _written(op), not joins)
        kernel.at_hand.update([read.stored for read in reads if read.through is None])
        kernel.reordered.update([read for read in reads if read.through and read.elements == size])
        (kernel.unfinished if op.name in traits.REDUCES else kernel.at_hand).update(op.results)

    def _reads_of(self, values: Sequence[Value]) -> _Reads:
        reads: set[_Read] = set()
        for value in values:
            if value in self._fused:
                reads |= self._fused[value]
            elif value.known is None:
                reads.add(_Read(value, value.type.size))
        return frozenset(reads)


def _long_dims(value: Value) -> int:
    return sum([size > 1 for size in value.shape])


def _written(op: Op) -> float:
    return sum([value.type.bytes for value in op.results])
