"""Schedule a kernel's threads.

Workgroups run one after another. Each subgroup runs until it must wait at a barrier. Its lanes go in step from one
access to the next, each with its own values.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.program import walk_all
from shardwright.mlir.asm.places import error_at, errors_at, require
from shardwright.xegpu.accesses import moved_type
from shardwright.xegpu.kernel import Launch, argument_types, is_buffer
from shardwright.xegpu.simulator import memory
from shardwright.xegpu.simulator.across_lanes import ACROSS_LANES
from shardwright.xegpu.simulator.addresses import resolve_access
from shardwright.xegpu.simulator.memory import Access, Pointer, Visitor
from shardwright.xegpu.simulator.thread import KernelThread
from shardwright.xegpu.simulator.values import LiveDescriptor, NamedBarrier, Runtime, ThreadId, combine


class _Simulation(NamedTuple):
    """What all workgroups share."""

    kernel: Op
    functions: Mapping[str, Op]
    launch: Launch
    subgroup_size: int  # the hardware's, also where one thread stands for all lanes
    positions: Mapping[Op, int]  # of each op in the text
    reads_can_race: bool


class _Wait(NamedTuple):
    """The op at which a thread has stopped."""

    op: Op
    operands: Sequence[Runtime]


def simulate(
    kernel: Op, functions: Mapping[str, Op], arrays: Sequence[np.ndarray], launch: Launch, subgroup_size: int
) -> list[np.ndarray]:
    """Run a kernel on copies of `arrays`. Return its buffers, and then whatever it returns."""
    args: list[Runtime] = []
    buffers = []
    for i, (array, type) in enumerate(zip(arrays, argument_types(kernel), strict=True)):
        copy = np.array(array, order="C")
        if is_buffer(type):
            buffers.append(copy)
        args.append(Pointer.to(f"argument {i}", copy) if is_buffer(type) else copy)

    ops = [op for function in {kernel, *functions.values()} for op in walk_all(function)]
    # With a fence and an atomic, a kernel can order its accesses in ways that the simulator does not follow.
    orders_itself = {"xegpu.fence", "xegpu.atomic_rmw"} <= {op.name for op in ops}
    has_rivals = math.prod(launch.workgroups) * launch.subgroups > 1
    positions = {op: i for i, op in enumerate(ops)}
    simulation = _Simulation(kernel, functions, launch, subgroup_size, positions, has_rivals and not orders_itself)

    returned: list[Runtime] = []
    with np.errstate(all="ignore"):
        for number, workgroup in enumerate(np.ndindex(*launch.workgroups)):
            returned = _Workgroup(simulation, number, workgroup, args).run()
    return buffers + [np.array(x) for x in returned if not isinstance(x, Pointer | LiveDescriptor | NamedBarrier)]


class _Workgroup:
    """Threads are known by their index. The lanes of a subgroup are adjacent."""

    def __init__(self, simulation: _Simulation, number: int, id: tuple[int, ...], args: Sequence[Runtime]) -> None:
        self._simulation = simulation
        self._launch = launch = simulation.launch
        self._number = number
        shared: dict[Hashable, Pointer] = {}
        self._threads = [
            KernelThread(simulation.functions, launch, simulation.subgroup_size, ThreadId(id, subgroup, lane), shared)
            for subgroup, lane in np.ndindex(launch.subgroups, launch.lanes)
        ]
        (body,) = simulation.kernel.regions
        own_buffers = [self._threads[0].allocate(arg, arg.type) for arg in body.args[len(args) :]]
        self._programs = [thread.run_region(body, [*args, *own_buffers]) for thread in self._threads]

        self._waiting: dict[int, _Wait] = {}  # for each thread that has not finished
        self._returned: list[Runtime] = []
        self._epoch = 0  # how many barriers it has passed
        self._arrivals: Counter[int] = Counter()  # at each named barrier, so far
        self._awaited: dict[tuple[int, int], int] = {}  # by subgroup and named barrier, the arrivals that release it

    def run(self) -> list[Runtime]:
        """What the first thread returns."""
        for i in range(len(self._threads)):
            self._resume(i, None)
        while self._waiting:
            progress = [self._run_subgroup(subgroup) for subgroup in range(self._launch.subgroups)]
            if not any(progress):
                self._pass_barrier()
        return self._returned

    def _resume(self, i: int, results: Runtime) -> None:
        """Give a thread the results of its op, or None at first, and run it until it waits again."""
        try:
            self._waiting[i] = _Wait(*self._programs[i].send(results))
        except StopIteration as end:
            self._waiting.pop(i, None)
            if i == 0:
                self._returned = end.value

    def _pass_barrier(self) -> None:
        """No subgroup can go on alone, so all threads must be at one gpu.barrier."""
        first = min(self._waiting)
        op = self._waiting[first].op
        arrived = [i for i, wait in self._waiting.items() if wait.op is op]
        if op.name != "gpu.barrier" or len(arrived) < len(self._threads):
            name = self._threads[first].name
            raise error_at(op, f"{name} waits here for others that never come. Let all of them reach it.")
        self._epoch += 1
        for i in arrived:
            self._resume(i, [])

    def _run_subgroup(self, subgroup: int) -> bool:
        """Run a subgroup until it must wait for others, and say whether it got anywhere."""
        lanes = range(subgroup * self._launch.lanes, (subgroup + 1) * self._launch.lanes)
        progressed = False
        while waits := {i: self._waiting[i] for i in lanes if i in self._waiting}:
            op = min({wait.op for wait in waits.values()}, key=self._urgency)
            operands = {i: wait.operands for i, wait in waits.items() if wait.op is op}
            with errors_at(op):
                results = self._execute(op, subgroup, operands)
            if results is None:
                break
            for i, own_results in zip(operands, results, strict=True):
                self._resume(i, own_results)
            progressed = True
        return progressed

    def _urgency(self, op: Op) -> tuple[bool, int]:
        """Of lanes that have parted, those that are behind go first, and those at a barrier last."""
        return op.name == "gpu.barrier", self._simulation.positions[op]

    def _execute(
        self, op: Op, subgroup: int, operands: Mapping[int, Sequence[Runtime]]
    ) -> Sequence[Sequence[Runtime]] | None:
        """From the operands of the threads that are at `op` to their results, or to None if they must wait."""
        by_lane = list(operands.values())
        if op.name == "gpu.barrier":
            return None
        if op.name in ("xegpu.nbarrier_arrive", "xegpu.nbarrier_wait"):
            (barrier,) = by_lane[0]
            if op.name == "xegpu.nbarrier_arrive":
                self._arrive(subgroup, barrier)
            elif not self._is_released(subgroup, barrier):
                return None
            return [[] for _ in by_lane]
        if op.name in ACROSS_LANES:
            lanes = self._launch.lanes
            require(len(by_lane) == lanes, f"only {len(by_lane)} of {lanes} lanes get here. It needs all.")
            return ACROSS_LANES[op.name](op, by_lane)
        return self._access_memory(op, subgroup, operands)

    def _arrive(self, subgroup: int, barrier: NamedBarrier) -> None:
        require(barrier.members > 0, "its barrier has no members. Give it some.")
        self._epoch += 1
        completed_rounds = self._arrivals[barrier.number] // barrier.members
        self._awaited[subgroup, barrier.number] = (completed_rounds + 1) * barrier.members
        self._arrivals[barrier.number] += 1

    def _is_released(self, subgroup: int, barrier: NamedBarrier) -> bool:
        return self._arrivals[barrier.number] >= self._awaited.get((subgroup, barrier.number), barrier.members)

    def _access_memory(self, op: Op, subgroup: int, operands: Mapping[int, Sequence[Runtime]]) -> list[list[Runtime]]:
        accesses = []
        for i, own in operands.items():
            thread = self._threads[i]
            accesses.append(resolve_access(op, own, thread.name, thread.id.lane, self._launch.lanes))
        if op.name == "xegpu.atomic_rmw":
            updates = [update for _, _, update in operands.values()]
            return [[_update_atomically(op, *pair)] for pair in zip(accesses, updates, strict=True)]
        moved = moved_type(op)
        visitor = Visitor(self._number, subgroup, self._epoch)
        if op.results:
            rows = memory.read(accesses, moved.dtype, visitor if self._simulation.reads_can_race else None)
            return [[row.reshape(moved.shape)] for row in rows]
        memory.write(accesses, [stored for stored, *_ in operands.values()], moved.dtype, visitor)
        return [[] for _ in accesses]


def _update_atomically(op: Op, access: Access, updates: np.ndarray) -> np.ndarray:
    """One element after another, since several may have the same address. Returns what each found there."""
    dtype = op.result.dtype
    found = np.zeros_like(updates, order="C")
    for slot in np.flatnonzero(np.broadcast_to(access.wanted, access.indices.shape)):
        one = [Access(access.thread, access.pointer, access.indices.flat[slot])]
        ((old,),) = memory.read(one, dtype, None)
        found.flat[slot] = old
        memory.write(one, [combine(op.attr("kind"), dtype, old, updates.flat[slot])], dtype, None)
    return found
