"""What one device receives in a program that XLA has compiled, whoever partitioned it."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import jax

from shardwright.core.cost.prices import received_bytes

_KINDS = {name.replace("_", "-"): name for name in ("all_gather", "all_reduce", "reduce_scatter", "all_to_all")}
_KINDS["collective-permute"] = "permute"
_INSTRUCTION = re.compile(r" +(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<code>[a-z][a-z-]*)\((?P<rest>.*)")
# With fusion on, the text would not show that an all-reduce is only sliced.
_OPTIONS = {"xla_disable_hlo_passes": "fusion,cpu-all-reduce-combiner"}


class Traffic(NamedTuple):
    bytes: float
    collectives: Counter[str]


def traffic(lowered: jax.stages.Lowered, devices: int) -> Traffic:
    """Loops count once a trip where XLA knows the count, and a conditional as its costliest branch."""
    text = lowered.compile(_OPTIONS).as_text() or ""  # type: ignore[arg-type]
    bodies = {
        "" if entry else name: list(filter(None, map(_INSTRUCTION.match, body.splitlines())))
        for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    }
    found = list(_collectives("", bodies, devices))
    counts: Counter[str] = Counter()
    for kind, _, trips in found:
        counts[kind] += trips
    return Traffic(sum(size * trips for _, size, trips in found), counts)


def memory(compiled: jax.stages.Compiled) -> int:
    """The bytes that XLA reserves on one device."""
    held = compiled.memory_analysis()
    assert held
    return held.argument_size_in_bytes + held.output_size_in_bytes + held.temp_size_in_bytes - held.alias_size_in_bytes


def _bytes(type: str) -> float:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", type)
    return sum(math.prod(map(int, re.findall(r"\d+", dims))) * int(bits or 8) / 8 for bits, dims in arrays)


def _members(rest: str, devices: int) -> int:
    if found := re.search(r"replica_groups=(?:\{\{([\d,]+)\}|\[\d+,(\d+)\])", rest):
        return int(found[2]) if found[2] else len(found[1].split(","))
    if found := re.search(r"replica_groups=mesh\[(.*?)\][^{]*\{(.*?)\}", rest):
        sizes = dict(re.findall(r"'(.*?)'=(\d+)", found[1]))
        return math.prod(int(part or sizes[name]) for name, part in re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", found[2]))
    return devices


def _collectives(name: str, bodies: dict[str, list[re.Match[str]]], devices: int) -> Iterator[tuple[str, float, int]]:
    users = defaultdict(list)
    for line in bodies[name]:
        for operand in re.findall(r"%([\w.-]+)", line["rest"].partition(")")[0]):
            users[operand].append(line)

    def share_read(line: re.Match[str]) -> float:
        """The largest part of a result that any user reads."""
        shares = []
        for user in users[line["name"]]:
            code = user["name"].removeprefix("wrapped_").replace("_", "-") if user["code"] == "fusion" else user["code"]
            if code.startswith(("bitcast", "copy", "reshape", "transpose", "convert")):
                shares.append(share_read(user))
            else:
                shares.append(
                    _bytes(user["type"]) / max(_bytes(line["type"]), 1) if code.startswith("dynamic-slice") else 1
                )
        return max(shares, default=1)

    for line in bodies[name]:
        code, rest = line["code"].removesuffix("-start"), line["rest"].partition("metadata=")[0]
        if code in _KINDS:
            kind, n, size = _KINDS[code], _members(rest, devices), _bytes(line["type"])
            size = size / n if kind == "all_gather" else size * n if kind == "reduce_scatter" else size
            moved = received_bytes(kind, size, n)
            if kind == "all_reduce":
                # XLA's GPU and TPU back ends do not gather the part that is sliced off. Count the CPU's as theirs.
                moved -= size * (1 - max(share_read(line), 1 / n))
            if moved:
                yield kind, moved, 1
        elif code in ("while", "call", "conditional", "fusion"):
            called = [list(_collectives(c, bodies, devices)) for c in re.findall(r"%([\w.-]+)", rest) if c in bodies]
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', line["rest"])
            for kind, size, times in max(called, key=lambda found: sum(size * times for _, size, times in found)):
                yield kind, size, times * (int(trips[1]) if trips else 1)
