"""Find the loops whose rows finish one by one, and give them the form that `core.ir.loops` calls independent.

Under `vmap` a `while` runs as long as any row is active, and its body ends by keeping what the other rows had:

    while any(is_active(carries)):
        carries = select(is_active(carries), step(carries), carries)

Here `is_active(carries)` becomes a carry of its own, so that the test and the selects read the very same flags.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from shardwright.core.fit.ops import copy_of, producers_in
from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.collectives import TRANSFERS
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import INDEPENDENT
from shardwright.core.ir.manual import MANUAL
from shardwright.core.ir.program import CONTROL_FLOW, walk_all
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rules.regions import reduction_of

# Each element of their result is one of their operand's.
_SPREADING = {"stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.transpose", "sw.copy"}
# What a user wrote for tiles may wait for other devices.
_MANUAL = {MANUAL, "sdy.manual_computation"}


def find_independent_loops(region: Region) -> Region:
    ops: list[Op] = []
    for op in region.ops:
        if op.regions:
            op = op.map_control_flow(find_independent_loops)
        ops += _as_independent(op) if op.name == "sw.while" else [op]
    return region.with_ops(ops)


def _as_independent(loop: Op) -> list[Op]:
    """The ops that replace it. That is the loop itself, unless it is shown to leave finished rows alone."""
    condition, body = loop.regions
    test = producers_in(condition).get(condition.returns[0])
    if not test or not _is_any(test) or not all(map(_may_run_less_often, walk_all(loop))):
        return [loop]
    flags = test.operands[0]
    numbers = _number_equal_values(loop.regions)
    in_body = {value for op in body.ops for value in op.results if numbers[value] == numbers.get(flags)}
    if not _keeps_finished_rows(body, in_body):
        return [loop]

    find_flags = without_dead_ops(Region(condition.args, condition.ops, (flags,)))
    before, first_flags = _applied(find_flags, loop.operands)
    active = Value(flags.type)
    body = body.renamed(dict.fromkeys(in_body, active))
    after, next_flags = _applied(find_flags, body.returns)
    body = Region((*body.args, active), (*body.ops, *after), (*body.returns, next_flags))

    def any_is_active(b: StableHloBuilder, *carries: Value) -> Sequence[Value]:
        b.location = test.location
        return b.reduce([carries[-1]], [b.full(False, test.result.type)], range(flags.rank), test.regions[0])

    condition = StableHloBuilder().region([arg.type for arg in body.args], any_is_active)
    loop = loop.with_operands([*loop.operands, first_flags]).with_results([*loop.results, Value(flags.type)])
    return [*before, loop.with_regions([condition, body]).with_attrs({INDEPENDENT: True})]


def _is_any(op: Op) -> bool:
    if op.name != "stablehlo.reduce" or len(op.results) != 1:
        return False
    flags, init = op.operands
    return flags.rank > 0 and init.known == 0 and reduction_of(op.regions[0], [flags]) == "or"


def _may_run_less_often(op: Op) -> bool:
    has_effects = op.name in traits.HAS_EFFECTS or op.attr("has_side_effect")
    return not (has_effects or op.name in traits.NONDETERMINISTIC or op.name in _MANUAL or op.attr(TRANSFERS))


def _number_equal_values(regions: Sequence[Region]) -> dict[Value, int]:
    """Values get one number if the same ops make them from the same arguments. Those from outside get none."""
    numbers: dict[Value, int] = {}
    by_key: dict[Hashable, int] = {}

    def define(values: Sequence[Value], key: Hashable) -> None:
        for position, value in enumerate(values):
            numbers[value] = by_key.setdefault((key, position), len(by_key))

    def number_region(region: Region, place: Hashable) -> Hashable:
        define(region.args, place)
        for op in region.ops:
            operands = tuple(numbers.get(value, value) for value in op.operands)
            key: Hashable = op.with_regions(()).signature(), operands
            if op.name in CONTROL_FLOW:
                # Its arguments stand for other values on each trip, so they are numbered by where they are.
                start = by_key.setdefault(key, len(by_key))
                key = key, *(number_region(inner, (place, start, i)) for i, inner in enumerate(op.regions))
            elif op.regions:
                key = op.signature(), operands
            define(op.results, key)
        return tuple(numbers.get(value, value) for value in region.returns)

    for region in regions:
        number_region(region, "carry")
    return numbers


def _keeps_finished_rows(body: Region, flags: set[Value]) -> bool:
    """Whether every carry is handed on as it came, but where one of `flags` is true."""
    producers = producers_in(body)
    for argument, following in zip(body.args, body.returns, strict=True):
        select = producers.get(_copied_from(following, producers))
        if not select or select.name != "stablehlo.select":
            return False
        mask, _, otherwise = select.operands
        while mask not in flags and mask in producers and producers[mask].name in _SPREADING:
            mask = _source_of(mask, producers[mask])
        if mask not in flags or _copied_from(otherwise, producers) is not argument:
            return False
    return True


def _copied_from(value: Value, producers: Mapping[Value, Op]) -> Value:
    while value in producers and producers[value].name == "sw.copy":
        value = _source_of(value, producers[value])
    return value


def _source_of(result: Value, op: Op) -> Value:
    return op.operands[op.results.index(result)]


def _applied(function: Region, args: Sequence[Value]) -> tuple[list[Op], Value]:
    """A copy of its ops that takes `args`, and the one value that it gives."""
    names = dict(zip(function.args, args, strict=True))
    ops = [copy_of(op, names) for op in function.ops]
    return ops, names.get(function.returns[0], function.returns[0])
