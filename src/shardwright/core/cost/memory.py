"""The bytes that a program holds at each op, if its ops run in order. This is the memory half of the timeline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwright.core.cost.host_memory import values_on_host
from shardwright.core.cost.kernels import KernelCosts
from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.ir.loops import Carry, body_of, carries_of
from shardwright.core.ir.program import CONTROL_FLOW, LOOPS

# A value that would keep more buffers alive than this is taken to be stored. It keeps a long chain of fused ops linear.
_MAX_FUSED_BUFFERS = 64


@dataclass(frozen=True)
class Residence:
    """Where a program's arguments lie, by their positions."""

    replaced: Mapping[int, int] = field(default_factory=dict)  # a donated argument, and the result that takes its place
    on_host: Collection[int] = ()


class _Context(NamedTuple):
    host: Collection[Value]  # They need no buffer on the device.
    is_asynchronous: bool
    scratch_bytes: Callable[[Op], float] | None = None


class LiveBuffer(NamedTuple):
    value: Value
    op: Op | None  # the op that wrote it, or None for an argument


class MemoryProfile(NamedTuple):
    peak: float
    curve: list[float]  # the bytes held at each op of the region, with those inside it
    alive: list[LiveBuffer]  # at the peak
    overhead: float = 0.0  # what the peak has besides those: an op's scratch, and gaps between buffers


def memory_profile(body: Region, residence: Residence, kernels: KernelCosts) -> MemoryProfile:
    """Arguments are held throughout, and what lies on the host takes no room.

    On two streams, each collective holds its operand until its result is first used.
    """
    host = values_on_host(body, residence.on_host)
    arguments = [arg for arg in body.args if arg not in host]
    in_donated = {body.returns[r] for i, r in residence.replaced.items() if body.args[i] not in host}
    chip = kernels.hardware.chip
    context = _Context(host, kernels.hardware.streams > 1, kernels.scratch_bytes if chip else None)
    profile = _profile(body, arguments, in_donated, context)
    return _with_gaps(profile, sum([arg.type.bytes for arg in arguments]), chip.fragmentation) if chip else profile


def _with_gaps(profile: MemoryProfile, argument_bytes: float, fragmentation: float) -> MemoryProfile:
    """All but the arguments lie in one heap, at offsets that are fixed beforehand and do not fill it."""

    def gaps(held: float) -> int:
        return round(fragmentation * (held - argument_bytes))

    at_peak = gaps(profile.peak)
    curve = [held + gaps(held) for held in profile.curve]
    return MemoryProfile(profile.peak + at_peak, curve, profile.alive, profile.overhead + at_peak)


def fusing_ops() -> set[str]:
    """The names of the ops that can compute their operands as they go."""
    return traits.ELEMENTWISE | traits.FUSES_INTO_USERS | traits.FUSES_OPERANDS


def fused_values(region: Region, on_accelerator: bool = False) -> set[Value]:
    """The values that hold nothing: they are another's buffer, or are computed again inside each of their users."""
    fusing = fusing_ops()
    uses: Counter[Value] = Counter()
    stored = set(region.returns)
    for op in reversed(region.ops):
        inputs = op.inputs
        uses.update(set(inputs))
        if op.name not in fusing or (op.name in traits.ALIASES_OPERAND and op.result in stored):
            stored.update(inputs)
    fused: set[Value] = set()
    for op in region.ops:
        if op.name in traits.ALIASES_OPERAND:
            fused.update(op.results)
        elif op.name in traits.FUSES_INTO_USERS:
            fused.update([value for value in op.results if value not in stored])
        elif op.name in traits.ELEMENTWISE:
            is_repeated = on_accelerator and _widens(op)
            fused.update([value for value in op.results if value not in stored and (is_repeated or uses[value] == 1)])
    return fused


def _widens(op: Op) -> bool:
    """Each user reads the narrow array faster than it would the wide one."""
    return len(op.operands) == 1 and op.operands[0].type.bytes < op.results[0].type.bytes


class _Lifetimes(NamedTuple):
    """For each value with a buffer of its own, the positions of the op that writes it and the last that reads it."""

    first: dict[Value, int]
    last: dict[Value, int]
    buffers: dict[Value, Collection[Value]]  # for any value, those that reading it reads


def copied_carries(loop: Op) -> list[Carry]:
    """Those whose next value is written before the last read of the present one, so that both need a buffer."""
    carries = carries_of(loop)
    first, last, buffers = _lifetimes(body_of(loop), (), _Context((), False), [carry.argument for carry in carries])

    def is_copied(carry: Carry) -> bool:
        written = [first[buffer] for buffer in buffers.get(carry.next, ()) if buffer in first]
        return bool(written) and max(written) < last.get(carry.argument, 0)

    return list(filter(is_copied, carries))


def _lifetimes(
    region: Region, in_place: Collection[Value], context: _Context, followed: Collection[Value] = ()
) -> _Lifetimes:
    """Values that are written `in_place` of others need no buffer here. The `followed` arguments get a last read."""
    in_flight: dict[Value, Collection[Value]] = {}  # what each collective reads, by its result
    fused = fused_values(region, on_accelerator=context.is_asynchronous)
    buffers: dict[Value, Collection[Value]] = {value: (value,) for value in followed}
    first: dict[Value, int] = {}
    last: dict[Value, int] = {}
    for position, op in enumerate(region.ops):
        read = {buffer: position for value in op.inputs for buffer in buffers.get(value, ())}
        last.update(read)
        if in_flight:
            last.update({buffer: position for value in op.inputs for buffer in in_flight.pop(value, ())})
        if context.is_asynchronous and transfers_of(op):
            in_flight.update(dict.fromkeys(op.results, read))
        for i, value in enumerate(op.results):
            if op.name in ("sw.barrier", "sw.copy"):
                buffers[value] = buffers.get(op.operands[i], ())
            elif value in in_place or value in context.host:
                buffers[value] = ()
            elif value in fused and len(read) < _MAX_FUSED_BUFFERS:
                buffers[value] = read
            else:
                buffers[value] = (value,)
                first[value] = last[value] = position
    for value in region.returns:
        last.update(dict.fromkeys(buffers.get(value, ()), len(region.ops)))
    return _Lifetimes(first, last, buffers)


def _profile(
    region: Region, arguments: Sequence[Value], in_place: Collection[Value], context: _Context
) -> MemoryProfile:
    first, last, _ = _lifetimes(region, in_place, context)
    allocated = [0.0] * (len(region.ops) + 1)
    freed = [0.0] * (len(region.ops) + 1)
    for value, position in first.items():
        allocated[position] += value.type.bytes
        freed[last[value]] += value.type.bytes
    scratch = _scratch_by_position(region, context.scratch_bytes) if context.scratch_bytes else {}
    reuses_operands = fusing_ops() | traits.UPDATES_IN_PLACE | LOOPS
    live = sum(value.type.bytes for value in arguments)
    curve = []
    inside: dict[int, MemoryProfile] = {}
    for position, op in enumerate(region.ops):
        growth = allocated[position] - freed[position]
        during = max(growth, 0) if op.name in reuses_operands else allocated[position]
        if op.name in CONTROL_FLOW:
            inside[position] = _largest_region(op, context)
            during += inside[position].peak
        curve.append(live + during + scratch.get(position, 0))
        live += growth
    at_peak = max(range(len(curve)), key=curve.__getitem__, default=0)
    alive = [LiveBuffer(value, None) for value in arguments]
    held = [value for value, start in first.items() if start <= at_peak <= last[value]]
    if held and region.ops[at_peak].name in reuses_operands:  # Its operands and its results share their buffers.
        ends = last if allocated[at_peak] >= freed[at_peak] else first
        held = [value for value in held if ends[value] != at_peak]
    alive += [LiveBuffer(value, region.ops[first[value]]) for value in held]
    inner = inside.get(at_peak, MemoryProfile(0, [], []))
    return MemoryProfile(max(curve, default=live), curve, alive + inner.alive, inner.overhead + scratch.get(at_peak, 0))


def _scratch_by_position(region: Region, scratch_bytes: Callable[[Op], float]) -> dict[int, float]:
    """A collective's scratch counts again at a loop that reads its result, whose buffers XLA fills to hide it."""
    scratch: dict[int, float] = {}
    by_result: dict[Value, float] = {}
    for position, op in enumerate(region.ops):
        if op.name in LOOPS:
            scratch[position] = sum([by_result.pop(value, 0) for value in op.inputs])
        elif op.name == "sw.barrier" or op.name in traits.ALIASES_OPERAND:
            pairs = zip(op.operands, op.results, strict=False)
            by_result.update({result: by_result[operand] for operand, result in pairs if operand in by_result})
        elif size := scratch_bytes(op):
            scratch[position] = size
            if transfers_of(op):
                by_result[op.results[0]] = size
    return scratch


def _largest_region(op: Op, context: _Context) -> MemoryProfile:
    """A region writes what it returns into the buffers of the op's results."""
    profiles = [_profile(region, (), set(region.returns), context) for region in op.regions]
    largest = max(profiles, key=lambda profile: profile.peak)
    if op.name not in LOOPS or not context.is_asynchronous:
        return largest
    copies = [LiveBuffer(carry.result, op) for carry in copied_carries(op) if carry.result not in context.host]
    return largest._replace(
        peak=largest.peak + sum(copy.value.type.bytes for copy in copies), alive=largest.alive + copies
    )
