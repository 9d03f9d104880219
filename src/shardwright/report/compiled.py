"""What one device receives and holds in a program that XLA has compiled, whoever partitioned it.

The traffic is read off the program's HLO text.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from shardwright.core.cost.prices import received_bytes
from shardwright.jax_runtime.compile_apart import LEGIBLE_TRAFFIC

_KINDS = {
    "all-gather": "all_gather",
    "all-reduce": "all_reduce",
    "reduce-scatter": "reduce_scatter",
    "all-to-all": "all_to_all",
    "collective-permute": "permute",
}
_CALLING = ("while", "call", "conditional", "fusion", "async")
_RELABELLING = ("bitcast", "copy", "reshape", "transpose", "convert")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r" +(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z][a-z-]*)\((?P<rest>.*)")
_NAME = re.compile(r"%([\w.-]+)")
_ENTRY = ""  # in place of the entry computation's name


class Traffic(NamedTuple):
    bytes: float
    collectives: Counter[str]


class _Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    rest: str  # its operands and attributes

    @property
    def without_metadata(self) -> str:
        """`rest` up to where the user's own names may appear."""
        return self.rest.partition("metadata=")[0]


class _Transfer(NamedTuple):
    kind: str
    bytes: float  # received on each trip
    trips: int


def read_traffic(lowered: jax.stages.Lowered, devices: int) -> Traffic:
    return traffic_in(lowered.compile(LEGIBLE_TRAFFIC).as_text() or "", devices)  # type: ignore[arg-type]


def traffic_in(text: str, devices: int) -> Traffic:
    """Loops count once a trip where XLA knows the count, and a conditional as its costliest branch."""
    computations = {}
    for is_entry, name, body in _COMPUTATION.findall(text):
        matches = map(_INSTRUCTION.match, body.splitlines())
        computations[_ENTRY if is_entry else name] = [_Instruction(**match.groupdict()) for match in matches if match]
    transfers = list(_transfers(_ENTRY, computations, devices))
    counts: Counter[str] = Counter()
    for transfer in transfers:
        counts[transfer.kind] += transfer.trips
    return Traffic(_total_bytes(transfers), counts)


def reserved_bytes(compiled: jax.stages.Compiled) -> int:
    """The bytes that XLA reserves on one device."""
    held = compiled.memory_analysis()
    assert held
    return held.argument_size_in_bytes + held.output_size_in_bytes + held.temp_size_in_bytes - held.alias_size_in_bytes


def _total_bytes(transfers: Sequence[_Transfer]) -> float:
    return sum(transfer.bytes * transfer.trips for transfer in transfers)


def _transfers(name: str, computations: Mapping[str, list[_Instruction]], devices: int) -> Iterator[_Transfer]:
    """Those of one computation, and of all that it calls."""
    users = defaultdict(list)
    for instruction in computations[name]:
        operands, _, _ = instruction.rest.partition(")")
        for operand in _NAME.findall(operands):
            users[operand].append(instruction)
    for instruction in computations[name]:
        opcode = instruction.opcode.removesuffix("-start")
        if opcode in _KINDS:
            received = _received(_KINDS[opcode], instruction, users, devices)
            if received:
                yield _Transfer(_KINDS[opcode], received, trips=1)
        elif opcode in _CALLING:
            callees = [callee for callee in _NAME.findall(instruction.without_metadata) if callee in computations]
            costliest = max((list(_transfers(callee, computations, devices)) for callee in callees), key=_total_bytes)
            known = re.search(r'known_trip_count":\{"n":"(\d+)', instruction.rest)
            trips = int(known[1]) if known else 1
            for transfer in costliest:
                yield transfer._replace(trips=transfer.trips * trips)


def _received(kind: str, collective: _Instruction, users: Mapping[str, list[_Instruction]], devices: int) -> float:
    members = _group_size(collective.without_metadata, devices)
    operand_bytes = _type_bytes(_result_type(collective, users))
    if kind == "all_gather":
        operand_bytes /= members
    elif kind == "reduce_scatter":
        operand_bytes *= members
    received = received_bytes(kind, operand_bytes, members)
    if kind == "all_reduce":
        # XLA's GPU and TPU back ends do not gather the part that is sliced off. Count the CPU's as theirs.
        received -= operand_bytes * (1 - max(_share_read(collective, users), 1 / members))
    return received


def _result_type(instruction: _Instruction, users: Mapping[str, list[_Instruction]]) -> str:
    """An asynchronous op's own type has its operands and its state too. That of the op which ends it has not."""
    if instruction.opcode.endswith(("-start", "-update")):
        for user in users.get(instruction.name, ()):
            if user.opcode.endswith(("-update", "-done")):
                return _result_type(user, users)
    return instruction.type


def _share_read(instruction: _Instruction, users: Mapping[str, list[_Instruction]]) -> float:
    """The largest part of a result that any user reads."""
    shares = []
    for user in users.get(instruction.name, ()):
        # A fusion of one instruction is named after it.
        opcode = user.name.removeprefix("wrapped_").replace("_", "-") if user.opcode == "fusion" else user.opcode
        if opcode.startswith(_RELABELLING):
            shares.append(_share_read(user, users))
        elif opcode.startswith("dynamic-slice"):
            shares.append(_type_bytes(user.type) / max(_type_bytes(instruction.type), 1))
        else:
            shares.append(1)
    return max(shares, default=1)


def _type_bytes(type: str) -> float:
    """
    >>> _type_bytes("(f32[2,3]{1,0}, pred[4]{0})")
    28.0
    """
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", type)
    return sum(math.prod(map(int, re.findall(r"\d+", dims))) * int(bits or 8) / 8 for bits, dims in arrays)


def _group_size(attributes: str, devices: int) -> int:
    """XLA writes replica groups in three ways: as lists, as an iota, and as axes or sub-axes of a mesh.

    >>> spellings = ["{{0,1},{2,3}}", "[2,2]<=[4]", "mesh['x'=2,'y'=2] {'y'}", "mesh['x'=4] {'x':(1)2}"]
    >>> [_group_size(f"replica_groups={groups}", 4) for groups in spellings]
    [2, 2, 2, 2]
    """
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return len(listed[1].split(","))
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(iota[1])
    if on_mesh := re.search(r"replica_groups=mesh\[(?P<mesh>.*?)\][^{]*\{(?P<axes>.*?)\}", attributes):
        sizes = dict(re.findall(r"'(.*?)'=(\d+)", on_mesh["mesh"]))
        axes = re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", on_mesh["axes"])
        return math.prod(int(sub_axis_size or sizes[name]) for name, sub_axis_size in axes)
    return devices
