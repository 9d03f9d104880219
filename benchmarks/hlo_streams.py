"""Model the time of a module that XLA:GPU has scheduled, with kernels on one stream and collectives on another.

Only the prices are Shardwright's. What is fused, copied and combined, and in which order it runs, is read off the HLO.
"""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardwright.core.cost import prices
from shardwright.core.sharding import Mesh

COLLECTIVES = {
    "all-gather": "all_gather",
    "all-reduce": "all_reduce",
    "reduce-scatter": "reduce_scatter",
    "all-to-all": "all_to_all",
    "collective-permute": "permute",
}
LAUNCH_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
LAUNCH_NOTHING |= {"partition-id", "replica-id", "after-all", "add-dependency"}
PLAIN_KERNELS = {"copy", "sort"}
SELECTIONS = {"slice", "dynamic-slice", "gather"}
UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # with the operand that is written into the first

COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
INSTRUCTION = re.compile(r"^ +(ROOT )?%(\S+) = (.+?) ([a-z][a-z0-9-]*)\(([^)\n]*)\)(.*)", re.MULTILINE)
ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Array(NamedTuple):
    dtype: str
    shape: list[int]
    bytes: float


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    results: list[Array]
    operands: list["Instruction"]
    attributes: str
    users: list["Instruction"] = field(default_factory=list)

    @property
    def bytes(self):
        return sum(array.bytes for array in self.results)

    @property
    def operand_bytes(self):
        return sum(operand.bytes for operand in self.operands)

    def find(self, pattern):
        found = re.search(pattern, self.attributes)
        if not found:
            raise ValueError(f"{self.name} has no attribute like {pattern}: {self.attributes[:300]}")
        return found[1]


class Computation(NamedTuple):
    instructions: list[Instruction]
    root: Instruction


class StepTime(NamedTuple):
    seconds: float
    waits: Counter  # for each collective's name, the seconds for which no kernel runs because of it

    @property
    def exposed_seconds(self):
        return self.waits.total()


def integers(text):
    return [int(digits) for digits in re.findall(r"\d+", text)]


def parse_arrays(type):
    arrays = []
    for dtype, bits, sizes in ARRAY.findall(type):
        shape = integers(sizes)
        arrays.append(Array(dtype, shape, math.prod(shape) * int(bits or 8) / 8))
    return arrays


def parse_computation(text):
    by_name = {}
    for is_root, name, type, opcode, arguments, attributes in INSTRUCTION.findall(text):
        operands = [by_name[operand] for operand in re.findall(r"%([\w.-]+)", arguments)]
        by_name[name] = Instruction(name, opcode, parse_arrays(type), operands, attributes)
        for operand in dict.fromkeys(operands):
            operand.users.append(by_name[name])
        if is_root:
            root = by_name[name]
    return Computation(list(by_name.values()), root)


def model_step(hlo, hardware):
    return Module(hlo, hardware).time()


class Module:
    def __init__(self, hlo, hardware):
        self.hardware = hardware
        self.devices = int(re.search(r"num_partitions=(\d+)", hlo)[1])
        self.computations = {}
        for is_entry, name, text in COMPUTATION.findall(hlo):
            self.computations[name] = parse_computation(text)
            if is_entry:
                self.entry = self.computations[name]

    def callee(self, instruction):
        return self.computations[instruction.find(r"(?:calls|body|to_apply)=%([\w.-]+)")]

    def time(self, computation=None):
        """Collectives queue on their stream and slow the kernels beside them. At a `-done`, kernels wait for one."""
        now = 0.0
        links_free = 0.0
        ends = {}
        waits = Counter()
        for instruction in (computation or self.entry).instructions:
            awaited = instruction.operands[0] if instruction.opcode.endswith("-done") else None
            collective = self.collective_in(instruction)
            if collective:
                links_free = max(links_free, now) + self.collective_seconds(collective)
                ends[instruction] = links_free
                if not instruction.opcode.endswith("-start") or '"is_sync":true' in instruction.attributes:
                    awaited = instruction
            if awaited:
                wait = max(ends.get(awaited, now) - now, 0)
                waits[awaited.name] += wait
                now += wait
            elif instruction.opcode in ("while", "call"):
                is_counted = "known_trip_count" in instruction.attributes  # Any other loop counts once.
                trips = int(instruction.find(r'trip_count":\{"n":"(\d+)')) if is_counted else 1
                inner = self.time(self.callee(instruction))
                now += trips * inner.seconds
                waits.update({name: trips * wait for name, wait in inner.waits.items()})
            elif not collective and instruction.opcode not in LAUNCH_NOTHING:
                alone = self.kernel_seconds(instruction)
                now += alone + prices.contention_seconds(self.hardware, alone, links_free - now)
        return StepTime(now, waits)

    def collective_in(self, instruction):
        """The instruction itself, the collective that it wraps, or None."""
        if instruction.opcode in ("async-start", "fusion"):
            return next(filter(self.collective_in, self.callee(instruction).instructions), None)
        return instruction if instruction.opcode.removesuffix("-start") in COLLECTIVES else None

    def collective_seconds(self, collective):
        kind = COLLECTIVES[collective.opcode.removesuffix("-start")]
        per_host = self.hardware.devices_per_host
        if kind == "permute":
            pairs = np.reshape(integers(collective.find(r"source_target_pairs=(\S+)")), (-1, 2))
            group = max(pairs, key=lambda pair: pair[0] // per_host != pair[1] // per_host)
        else:
            group = first_group(collective, self.devices)
        hosts = len({device // per_host for device in group})
        near = len(group) // hosts
        axes = Mesh.parse(f"hosts={hosts}, others={per_host // near}, near={near}").axes
        link = prices.link_over(self.hardware, tuple(axis for axis in axes if axis.name != "others"), kind)
        return link.seconds(prices.received_bytes(kind, collective.operand_bytes, len(group)))

    def kernel_seconds(self, kernel):
        if kernel.opcode == "async-start":  # A kernel on another stream still shares the chip.
            return self.time(self.callee(kernel)).seconds
        if kernel.opcode in ("fusion", "fusion-start"):
            fused = self.callee(kernel)
            parameters = [instruction for instruction in fused.instructions if instruction.opcode == "parameter"]
            touched = sum(map(bytes_read, parameters)) + bytes_written(fused.root)
            return prices.kernel_seconds(self.hardware, sum(map(self.matmul_seconds, fused.instructions)), touched)
        if kernel.opcode == "custom-call" and "AllocateBuffer" in kernel.attributes:
            return 0.0
        if is_cublas(kernel):  # Its last result is scratch space.
            touched = kernel.operand_bytes + kernel.results[0].bytes
            return prices.kernel_seconds(self.hardware, self.matmul_seconds(kernel), touched)
        if kernel.opcode in PLAIN_KERNELS:
            return prices.kernel_seconds(self.hardware, 0, kernel.operand_bytes + kernel.bytes)
        raise ValueError(f"There is no price for {kernel.name}, a {kernel.opcode}: {kernel.attributes[:300]}")

    def matmul_seconds(self, instruction):
        """The time of its arithmetic if it is a matmul, and otherwise none."""
        if is_cublas(instruction):
            contracted = map(int, json.loads(instruction.find(r'"lhs_contracting_dimensions":(\[.*?\])')))
        elif instruction.opcode == "dot":
            contracted = integers(instruction.find(r"lhs_contracting_dims=\{(.*?)\}"))
        else:
            return 0.0
        lhs = instruction.operands[0].results[0]
        flops = 2 * math.prod(instruction.results[0].shape) * math.prod(lhs.shape[dim] for dim in contracted)
        rate = {"bf16": 1, "f32": self.hardware.chip.rates["tf32"]}[lhs.dtype]
        return prices.compute_seconds(self.hardware, flops / rate)


def is_cublas(instruction):
    return 'custom_call_target="__cublas' in instruction.attributes


def bytes_read(value):
    """Inside a fusion. An array that is only sliced is not read whole, and one that is only updated not at all."""
    total = 0.0
    for user in value.users:
        is_subject = user.operands[0] is value
        if user.opcode == "bitcast" and user.users:
            total += bytes_read(user)
        elif user.opcode in SELECTIONS and is_subject:
            total += user.bytes
        elif not (user.opcode in UPDATES and is_subject):
            total += value.bytes
    return min(total, value.bytes)


def bytes_written(root):
    if root.opcode in UPDATES:
        return root.operands[UPDATES[root.opcode]].bytes
    return sum(map(bytes_written, root.operands)) if root.opcode in ("tuple", "bitcast") else root.bytes


def first_group(collective, devices):
    """HLO writes groups as lists, as the rows of a transposed iota, or as axes of a mesh."""
    text = collective.find(r"replica_groups=(.*)")
    if text.startswith("{"):
        return integers(text.partition("}")[0]) or range(devices)
    if text.startswith("["):
        shape, iota = text.split()[0].split("<=")
        return transposed_iota(iota)[: integers(shape)[-1]]
    mesh, iota, axes = re.match(r"mesh\[(.*?)\](?:, device_ids=\((\S+)\))? \{(.*?)\}", text).groups()
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh)}
    order = transposed_iota(iota) if iota else np.arange(devices)
    places = {name: [0] for name in sizes}
    for name, major, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", axes):
        span = sizes[name] // int(major or 1)
        steps = range(0, span, span // int(size or span))
        places[name] = [place + step for place in places[name] for step in steps]
    return order.reshape(tuple(sizes.values()))[np.ix_(*places.values())].ravel()


def transposed_iota(text):
    """The numbers that `[4,8]T(1,0)` stands for."""
    shape, _, permutation = map(integers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(permutation or range(len(shape))).ravel()
