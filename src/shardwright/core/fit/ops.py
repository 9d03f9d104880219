"""What both rewrites need to know of ops, and to do with them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

from shardwright.core.cost import prices
from shardwright.core.cost.arithmetic import arithmetic_seconds
from shardwright.core.ir import Location, Op, Region, Source, Value, traits
from shardwright.core.ir.loops import TRIPS
from shardwright.core.ir.manual import MANUAL, PORTS
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.rules import Rule, rules_for
from shardwright.core.target import Hardware

# JAX's name for the scope of what a checkpoint computes again. Reports and profiles know it.
RECOMPUTED_SCOPE = "rematted_computation"

# Barriers and placements are the user's word on what is kept where.
_NEVER_REPEATED = {"sw.barrier", "sw.place", "sw.while", "sw.case", MANUAL, *PORTS}

# An op that fuses into its users is taken to pass this share of its result through memory.
_FUSED_WRITES = 0.05


class OpFacts:
    """Rules and prices, each worked out once for a signature."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._rules: dict[Hashable, Rule | None] = {}
        self._seconds: dict[Hashable, float] = {}

    def rule(self, op: Op) -> Rule | None:
        signature = op.signature()
        if signature not in self._rules:
            self._rules[signature] = next(iter(rules_for(op)), None)
        return self._rules[signature]

    def seconds(self, op: Op) -> float:
        """Roughly, on one device."""
        if op.name in CONTROL_FLOW:
            return op.attr(TRIPS, 1) * sum(self.seconds_of(region.ops) for region in op.regions)
        signature = op.signature()
        if signature not in self._seconds:
            self._seconds[signature] = self._price(op)
        return self._seconds[signature]

    def seconds_of(self, ops: Iterable[Op]) -> float:
        return sum(map(self.seconds, ops))

    def _price(self, op: Op) -> float:
        rule = self.rule(op)
        written = bytes_of(op.operands[1:2] if op.name in traits.UPDATES_IN_PLACE else op.results)
        if op.name in traits.FUSES_INTO_USERS or op.name in ("sw.copy", "sw.barrier"):
            return prices.memory_seconds(self.hardware, _FUSED_WRITES * written)
        if not rule:
            return prices.memory_seconds(self.hardware, written)
        read = sum(min(share, 1) * value.type.bytes for share, value in zip(rule.reads, op.operands, strict=False))
        arithmetic_s = arithmetic_seconds(self.hardware, op, rule, rule.flops, [value.type for value in op.operands])
        return arithmetic_s + prices.memory_seconds(self.hardware, read + written)

    def can_repeat(self, op: Op) -> bool:
        """Whether running it again gives the same, at a price that is known."""
        if op.name in _NEVER_REPEATED or op.name in traits.NONDETERMINISTIC or op.has_effects:
            return False
        if op.name == "sw.scan":
            inner = [other for other in op.regions[0].ops if other.name != "sw.barrier"]
            return op.attr(TRIPS) is not None and all(map(self.can_repeat, inner))
        rule = self.rule(op)
        return rule is not None and not rule.pinned and all(value.type.is_tensor for value in op.results)


def bytes_of(values: Iterable[Value]) -> float:
    return sum(value.type.bytes for value in values)


def producers_in(region: Region) -> dict[Value, Op]:
    return {value: op for op in region.ops for value in op.results}


def users_in(region: Region) -> dict[Value, list[Op]]:
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in region.ops:
        for value in dict.fromkeys(op.inputs):
            users[value].append(op)
    return users


def in_order(roots: Iterable[Op], needs: Callable[[Op], Iterable[Op]]) -> list[Op]:
    """`roots` and all that they need, each after what it needs."""
    ordered: dict[Op, None] = {}
    stack = list(roots)[::-1]
    while stack:
        missing = [op for op in needs(stack[-1]) if op not in ordered]
        if missing:
            stack += reversed(missing)
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def copy_of(op: Op, names: dict[Value, Value], location: Callable[[Location], Location] | None = None) -> Op:
    """A copy with values of its own. `names` has what stands for each value, and gets the new ones."""
    operands = tuple(names.get(value, value) for value in op.operands)
    regions = op.regions
    if op.name in CONTROL_FLOW:
        regions = tuple(_copy_of_region(region, names, location) for region in regions)
    results = _define(op.results, names)
    return Op(op.name, operands, results, op.attrs, regions, location(op.location) if location else op.location)


def _copy_of_region(
    region: Region, names: dict[Value, Value], location: Callable[[Location], Location] | None
) -> Region:
    args = _define(region.args, names)
    ops = tuple(copy_of(op, names, location) for op in region.ops)
    return Region(args, ops, tuple(names.get(value, value) for value in region.returns))


def _define(values: Sequence[Value], names: dict[Value, Value]) -> tuple[Value, ...]:
    fresh = tuple(Value(value.type, value.known) for value in values)
    names.update(zip(values, fresh, strict=True))
    return fresh


def as_recomputed(location: Location) -> Location:
    return partial(_in_recomputed_scope, location)


def _in_recomputed_scope(location: Location) -> Source:
    source = location()
    if RECOMPUTED_SCOPE in source.scope:
        return source
    around, _, primitive = source.scope.rpartition("/")
    return source._replace(scope="/".join(filter(None, [around, RECOMPUTED_SCOPE, primitive])))
