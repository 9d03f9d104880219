"""Run a kernel in NumPy. The lanes of a subgroup go in step from one access to the next, each with its own values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.program import everything
from shardwright.mlir.asm.places import at, need, refusal
from shardwright.mlir.interpret.thread import Request
from shardwright.xegpu.descriptors import value_of
from shardwright.xegpu.kernel import Launch, argument_types
from shardwright.xegpu.levels import native
from shardwright.xegpu.simulator import memory
from shardwright.xegpu.simulator.memory import Access, Pointer, Visitor
from shardwright.xegpu.simulator.thread import ACROSS_LANES, KernelThread, combined, product


def simulate(
    kernel: Op, functions: Mapping[str, Op], arrays: Sequence[np.ndarray], launch: Launch, width: int = 16
) -> list[np.ndarray]:
    """The kernel's buffers afterwards, and then whatever it returns."""
    types, arrays, returned = argument_types(kernel), [np.array(x, order="C") for x in arrays], list[Any]()
    buffers = {i: x for i, (x, type) in enumerate(zip(arrays, types, strict=True)) if type.kind in ("memref", "*")}
    args = [Pointer.to(f"argument {i}", x) if i in buffers else x for i, x in enumerate(arrays)]
    order = {
        op: i for i, op in enumerate(op for function in {kernel, *functions.values()} for op in everything(function))
    }
    # With a fence and an atomic, a kernel can order its accesses in ways that the simulator does not follow.
    watched = not {"xegpu.fence", "xegpu.atomic_rmw"} <= {op.name for op in order}
    watched &= math.prod(launch.workgroups) * launch.subgroups > 1
    with np.errstate(all="ignore"):
        for number, place in enumerate(np.ndindex(*launch.workgroups)):
            shared: dict[Any, Pointer] = {}
            places = ((place, s, lane) for s in range(launch.subgroups) for lane in range(launch.lanes))
            threads = [KernelThread(functions, launch, own, shared, width) for own in places]
            own = [threads[0].allocate(v, v.type) for v in kernel.regions[0].args[len(args) :]]
            returned = _Workgroup(number, threads, order, watched).run(kernel, args + own)
    return [*buffers.values(), *(np.asarray(x) for x in returned if not isinstance(x, tuple))]


class _Workgroup:
    def __init__(self, number: int, threads: Sequence[KernelThread], order: Mapping[Op, int], watched: bool) -> None:
        self.watched = watched  # whether reads count in races
        self.number, self.threads, self.order, self.launch = number, threads, order, threads[0].launch
        self.waiting: dict[int, Request] = {}
        self.returned: list[Any] = []
        self.epoch = 0
        self.arrivals: Counter[int] = Counter()  # at each named barrier
        self.tickets: dict[tuple[int, int], int] = {}  # how many arrivals a subgroup waits for there

    def advance(self, i: int, answer: Any) -> None:
        try:
            self.waiting[i] = self.programs[i].send(answer)
        except StopIteration as end:
            self.waiting.pop(i, None)
            self.returned = end.value if i == 0 else self.returned

    def run(self, kernel: Op, args: Sequence[Any]) -> list[Any]:
        self.programs = [thread.region(kernel.regions[0], args) for thread in self.threads]
        for i in range(len(self.threads)):
            self.advance(i, None)
        while self.waiting:
            if sum(self.proceed(subgroup) for subgroup in range(self.launch.subgroups)):
                continue
            ops = {op for op, _ in self.waiting.values()}
            if len(ops) > 1 or len(self.waiting) < len(self.threads) or next(iter(ops)).name != "gpu.barrier":
                i = min(self.waiting)
                message = f"{self.threads[i].name} waits here for others that never come. Let all of them reach it."
                raise refusal(self.waiting[i][0], message)
            self.epoch += 1
            for i in list(self.waiting):
                self.advance(i, [])
        return self.returned

    def proceed(self, subgroup: int) -> int:
        """Run a subgroup until it must wait, and count its steps. Of lanes that have parted, the last go first."""
        lanes, steps = range(subgroup * self.launch.lanes, (subgroup + 1) * self.launch.lanes), 0
        while ops := {self.waiting[i][0] for i in lanes if i in self.waiting}:
            op = min(ops, key=lambda op: (op.name == "gpu.barrier", self.order[op]))
            given = {i: self.waiting[i][1] for i in lanes if self.waiting.get(i, (None,))[0] is op}
            with at(op):
                if (answers := self.answers(op, subgroup, given)) is None:
                    break
            for i, answer in zip(given, answers, strict=True):
                self.advance(i, answer)
            steps += 1
        return steps

    def answers(self, op: Op, subgroup: int, given: Mapping[int, Sequence[Any]]) -> Sequence[Sequence[Any]] | None:
        rows, nothing = list(given.values()), [list[Any]()] * len(given)
        if op.name == "gpu.barrier":
            return None
        if op.name == "xegpu.nbarrier_arrive":
            (number, members), self.epoch = rows[0][0], self.epoch + 1
            need(members > 0, "its barrier has no members. Give it some.")
            self.tickets[subgroup, number] = (self.arrivals[number] // members + 1) * members
            self.arrivals[number] += 1
            return nothing
        if op.name == "xegpu.nbarrier_wait":
            number, members = rows[0][0]
            return nothing if self.arrivals[number] >= self.tickets.get((subgroup, number), members) else None
        if op.name in ACROSS_LANES:
            need(
                len(rows) == self.launch.lanes, f"only {len(rows)} of {self.launch.lanes} lanes get here. It needs all."
            )
            return {"xegpu.dpas": _dpas, "gpu.shuffle": _shuffle}.get(op.name, _reduce)(op, rows)
        type = value_of(op)
        accesses = {self.threads[i].name: (self.threads[i].access(op, xs), xs) for i, xs in given.items()}
        if op.name == "xegpu.atomic_rmw":
            return [[_atomic(op, who, access, xs[2])] for who, (access, xs) in accesses.items()]
        visitor = Visitor(self.number, subgroup, self.epoch)
        if op.results:
            reads = {who: access for who, (access, _) in accesses.items()}
            return [[x.reshape(type.shape)] for x in memory.read(reads, type.dtype, visitor if self.watched else None)]
        memory.write({who: (access, xs[0]) for who, (access, xs) in accesses.items()}, type.dtype, visitor)
        return nothing


def _atomic(op: Op, who: str, access: Access, values: np.ndarray) -> np.ndarray:
    dtype, old = op.result.dtype, np.zeros_like(values, order="C")
    for slot in np.flatnonzero(np.broadcast_to(access.wanted, access.indices.shape)):
        one = Access(access.pointer, access.indices.flat[slot])
        old.flat[slot] = before = memory.read({who: one}, dtype, None)[0][0]
        memory.write({who: (one, combined(op.attr("kind"), dtype, before, values.flat[slot]))}, dtype, None)
    return old


def _dpas(op: Op, rows: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
    result, lanes = op.result, len(rows)
    if result.rank == 2 and (lanes == 1 or result.shape[1] > 1):
        return [
            [product(a, b if b.ndim == 2 else b.swapaxes(1, 2).reshape(-1, b.shape[1]), acc, result.dtype)]
            for a, b, *acc in rows
        ]
    a, b, *acc = (np.stack([np.ravel(x) for x in column]) for column in zip(*rows, strict=True))
    m, k = result.type.size, b.shape[1]
    level = native((m, k), lanes)
    need(level and a.size == m * k, f"{lanes} lanes with {a.shape[1]} elements each do not hold an A of {m}x{k}.")
    assert level
    whole = np.empty(m * k, a.dtype)
    whole[level.table()] = a
    return [
        [column.reshape(result.shape)]
        for column in product(whole.reshape(m, k), b.T, [x.T for x in acc], result.dtype).T
    ]


def _shuffle(op: Op, rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    found = []
    for lane, (x, offset, width) in enumerate(rows):
        other = {"xor": lane ^ int(offset), "up": lane - int(offset), "down": lane + int(offset)}.get(
            op.attr("mode"), int(offset)
        )
        valid = 0 <= other < min(int(width), len(rows))
        found.append([rows[other][0] if valid else x, np.bool_(valid)])
    return found


def _reduce(op: Op, rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    size, stride = op.attr("cluster_size", len(rows)), op.attr("cluster_stride", 1)
    need(size > 0 < stride and len(rows) % (size * stride) == 0, f"its clusters do not divide {len(rows)} lanes.")
    firsts = (lane - lane // stride % size * stride for lane in range(len(rows)))
    combine = partial(combined, op.attr("op"), op.result.dtype)
    return [[reduce(combine, (rows[first + i * stride][0] for i in range(size)))] for first in firsts]
