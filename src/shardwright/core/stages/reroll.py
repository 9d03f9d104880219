"""Raise repeated layers that were written as a Python loop to a scan, so that they can be staged.

The ops of such a loop repeat with a period, and each takes its operands from the same places: from its own trip, from
the trip before (a carry), from outside and always the same (an invariant), or from outside and each time another
(stacked, as weights are). What later ops need of the trips is stacked too. A backward pass is such a loop of its own,
which reads the forward one's stacks from the end.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from shardwright.core.fit.ops import OpFacts, bytes_of, copy_of, in_order, producers_in
from shardwright.core.ir import Op, Region, Type, Value, traits
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import TRIPS
from shardwright.core.stages.builder import StageBuilder

_INDEX = Type((), "i32")

# A layer may have the same matmul so many times. Periods are sought among the distances of the costliest few.
_MOST_IN_A_LAYER = 16
_OPS_TRIED = 4
_MOST_LOOPS = 4  # forward and backward, of an encoder and a decoder
_NEGLIGIBLE = 0.03  # of the time of the program

Column = tuple[Value, ...]  # what stands in one place, in each trip


class _Kind(NamedTuple):
    """Of the ops that differ only in the values that they read."""

    number: int
    seconds: float


@dataclass
class _Repeat:
    """Ops that repeat. `carries` has for each column of values that enter a trip the one that the trip makes for it."""

    trips: list[Sequence[Op]]
    carries: dict[Column, Column] = field(default_factory=dict)
    inputs: list[Column] = field(default_factory=list)
    invariants: list[Value] = field(default_factory=list)
    operands: list[list[Column]] = field(default_factory=list)  # of each op, with what its regions capture


def reroll(region: Region, least_trips: int, facts: OpFacts, builder: StageBuilder) -> Region:
    """With a scan for each long run of repeated layers. The region itself, if there is none."""
    merged, ops = _with_constants_merged(region)
    kinds = _kinds_of(ops, facts)
    repeats = list(_find_repeats(ops, kinds, least_trips, facts))
    if not repeats:
        return region
    # What all layers share, such as a mask, was computed in the first of them. Without that, it is like the others.
    producers = producers_in(merged)
    shared = {producers[value] for value in repeats[0].invariants if value in producers}
    shared.update(in_order(shared, lambda op: [producers[value] for value in op.inputs if value in producers]))
    again = list(_find_repeats([op for op in ops if op not in shared], kinds, least_trips, facts))
    repeats = max(repeats, again, key=lambda found: sum(len(repeat.trips) for repeat in found))
    for first, second in combinations(range(len(repeats)), 2):
        repeats[first], repeats[second] = _over_the_same_layers(repeats[first], repeats[second])
    return _Reroller(merged, repeats, builder).write()


def _with_constants_merged(region: Region) -> tuple[Region, list[Op]]:
    """The region with one of each value that is made of constants alone, and its ops that make other values."""
    first_of: dict[Hashable, Op] = {}
    names: dict[Value, Value] = {}
    for op in region.ops:
        is_pure = not (op.has_effects or op.regions or op.name in traits.NONDETERMINISTIC)
        if is_pure and all(operand in names for operand in op.operands):
            first = first_of.setdefault((op.signature(), *(names[operand] for operand in op.operands)), op)
            names.update(zip(op.results, first.results, strict=True))
    merged = region.renamed(names)
    return merged, [op for op in merged.ops if not op.results or op.results[0] not in names]


def _over_the_same_layers(forward: _Repeat, backward: _Repeat) -> tuple[_Repeat, _Repeat]:
    """A first or a last layer may differ from the others in one pass only. It is then left out of both."""
    trip_of = {value: number for number, trip in enumerate(forward.trips) for op in trip for value in op.results}
    trip_of.update(
        {value: number for column in (*forward.inputs, *forward.carries) for number, value in enumerate(column)}
    )
    links = [
        [(trip_of[value], own) for own, value in enumerate(column) if value in trip_of] for column in backward.inputs
    ]
    linked = max(links, key=len)
    if len(linked) < 2 or len(linked) == len(forward.trips) == len(backward.trips):
        return forward, backward
    forward_trips, backward_trips = zip(*linked, strict=True)
    shorter_forward = _as_repeat(forward.trips[min(forward_trips) : max(forward_trips) + 1])
    shorter_backward = _as_repeat(backward.trips[min(backward_trips) : max(backward_trips) + 1])
    return shorter_forward or forward, shorter_backward or backward


def _find_repeats(
    ops: Sequence[Op], kind_of: Mapping[Op, _Kind], least_trips: int, facts: OpFacts
) -> Iterator[_Repeat]:
    """In the order of the program."""
    kinds = np.array([kind_of[op].number for op in ops], int)
    seconds = np.array([kind_of[op].seconds for op in ops])
    least_s = _NEGLIGIBLE * seconds.sum()
    found: dict[int, _Repeat] = {}
    for _ in range(_MOST_LOOPS):
        runs = sorted(
            _periodic_runs(kinds, seconds, least_trips),
            key=lambda run: (-seconds[run.start : run.stop].sum(), run.step),
        )
        long_runs = [run for run in runs[:_MOST_IN_A_LAYER] if seconds[run.start : run.stop].sum() > least_s]
        repeats = (_best_phase(ops, run, facts) for run in long_runs)
        repeat = next(filter(None, repeats), None)
        if repeat is None:
            break
        start = ops.index(repeat.trips[0][0])
        taken = slice(start, start + len(repeat.trips) * len(repeat.trips[0]))
        kinds[taken] = -1 - np.arange(len(ops))[taken]
        seconds[taken] = 0
        found[start] = repeat
    return (found[start] for start in sorted(found))


def _kinds_of(ops: Sequence[Op], facts: OpFacts) -> dict[Op, _Kind]:
    by_look: dict[Hashable, _Kind] = {}
    kinds = {}
    for op in ops:
        look = _look_of(op)
        kind = by_look.get(look)
        if kind is None:
            kind = by_look[look] = _Kind(len(by_look), facts.seconds(op))
        kinds[op] = kind
    return kinds


def _look_of(op: Op) -> Hashable:
    """Its signature, whatever values it reads."""
    if not op.regions:
        return op.name, op.attrs, len(op.operands), *[value.type for value in op.operands + op.results]
    places = {value: _placeholder(position, value.type) for position, value in enumerate(op.inputs)}
    op = op.with_operands(_placeholder(0, value.type) for value in op.operands)
    return op.map_control_flow(lambda inner: inner.renamed(places)).signature()


@lru_cache(maxsize=1 << 12)
def _placeholder(position: int, type: Type) -> Value:
    return Value(type)


class _Run(NamedTuple):
    """The ops from `start` to `stop` repeat with the period `step`."""

    start: int
    stop: int
    step: int


def _periodic_runs(kinds: np.ndarray, seconds: np.ndarray, least_trips: int) -> Iterator[_Run]:
    by_kind = np.bincount(np.maximum(kinds, 0), seconds, minlength=1)
    periods = set()
    for kind in np.argsort(-by_kind)[:_OPS_TRIED]:
        places = np.flatnonzero(kinds == kind)
        for apart in range(1, min(_MOST_IN_A_LAYER + 1, len(places))):
            distances, counts = np.unique(places[apart:] - places[:-apart], return_counts=True)
            periods.update(distances[counts >= max(least_trips - 2, 1)].tolist())
    for period in sorted(periods):
        is_same = np.concatenate([[False], kinds[:-period] == kinds[period:], [False]])
        for start, stop in np.flatnonzero(np.diff(is_same)).reshape(-1, 2).tolist():
            if (stop - start) // period + 1 >= least_trips and seconds[start:stop].any():
                yield _Run(start, stop + period, period)


def _best_phase(ops: Sequence[Op], run: _Run, facts: OpFacts) -> _Repeat | None:
    """The ops around the layers may look like a part of one. So trips are counted from both ends of the run."""
    spare = (run.stop - run.start) % run.step
    repeats = []
    for start in dict.fromkeys([run.start, run.start + spare]):
        trips: list[Sequence[Op]] = [ops[i : i + run.step] for i in range(start, run.stop - run.step + 1, run.step)]
        if all(op.name == "sw.barrier" or facts.can_repeat(op) for op in trips[0]):
            repeats.append(_as_repeat(trips))
    return min(filter(None, repeats), key=lambda found: bytes_of(carry[0] for carry in found.carries), default=None)


def _as_repeat(trips: list[Sequence[Op]]) -> _Repeat | None:
    """None unless the trips are wired alike, hand something on, and take something of their own."""
    if len(trips) < 2:
        return None
    made = [column for ops in zip(*trips, strict=True) for column in zip(*(op.results for op in ops), strict=True)]
    by_first = {column[0]: column for column in made}
    inside = {value for column in made for value in column}
    repeat = _Repeat(trips)
    for ops in zip(*trips, strict=True):
        repeat.operands.append(list(zip(*(op.inputs for op in ops), strict=True)))
    for column in dict.fromkeys(column for columns in repeat.operands for column in columns):
        earlier = by_first.get(column[1])
        if by_first.get(column[0]) == column or _is_one_number(column):
            continue
        if earlier and column[1:] == earlier[:-1] and column[0] not in inside:
            repeat.carries[column] = earlier
        elif not inside.isdisjoint(column):
            return None
        elif len(set(column)) == 1:
            repeat.invariants.append(column[0])
        else:
            repeat.inputs.append(column)
    return repeat if repeat.carries and repeat.inputs else None


def _is_one_number(column: Column) -> bool:
    """The text tells 0.0 from -0.0."""
    return column[0].known is not None and len({repr(value.known) for value in column}) == 1


class _Reroller:
    def __init__(self, region: Region, repeats: Sequence[_Repeat], builder: StageBuilder) -> None:
        self._region = region
        self._repeats = repeats
        self._b = builder.nested()
        self._stacks: dict[Column, Value] = {}

    def write(self) -> Region:
        """Each scan stands for its ops. Those that lay among them are then put in order."""
        region = self._region
        for number, repeat in enumerate(self._repeats):
            self._write_scan(repeat, self._repeats[number + 1 :])
        members = {op for repeat in self._repeats for trip in repeat.trips for op in trip}
        own = [op for op in region.ops if op not in members]
        producers = producers_in(region.with_ops([*own, *self._b.ops]))
        roots = [*own, *(producers[value] for value in region.returns if value in producers)]
        ordered = in_order(roots, lambda op: [producers[value] for value in op.inputs if value in producers])
        return without_dead_ops(region.with_ops(ordered))

    def _write_scan(self, repeat: _Repeat, later: Sequence[_Repeat]) -> None:
        b = self._b
        b.location = repeat.trips[0][0].location
        trips = len(repeat.trips)
        descends = any(column[::-1] in self._stacks for column in repeat.inputs)
        inner = b.nested()
        counter = Value(_INDEX)
        backwards = inner.combine(counter, inner.full(-1, _INDEX), "product")
        index = inner.combine(backwards, inner.full(trips - 1, _INDEX), "sum") if descends else counter

        names = {column: Value(column[0].type) for column in repeat.carries}
        carries = list(names.values())
        for column in repeat.inputs:
            stack = self._stack_of(column[::-1] if descends else column)
            names[column] = inner.read_slice(b.op("sw.copy", (stack,), stack.type), index)
        for ops, operands in zip(zip(*repeat.trips, strict=True), repeat.operands, strict=True):
            inputs = [self._operand(inner, column, names) for column in operands]
            own = len(ops[0].operands)
            copy = copy_of(ops[0], dict(zip(ops[0].inputs[own:], inputs[own:], strict=True)))
            inner.ops.append(copy.with_operands(inputs[:own]))
            names.update(zip(zip(*(op.results for op in ops), strict=True), inner.ops[-1].results, strict=True))

        stacked = self._needed_columns(repeat, later)
        stacks = [Value(column[0].type.with_shape((trips, *column[0].shape))) for column in stacked]
        written = [
            inner.write_slice(stack, names[column], index) for stack, column in zip(stacks, stacked, strict=True)
        ]
        following = [names[column] for column in repeat.carries.values()]
        body = Region((counter, *carries, *stacks), tuple(inner.ops), (*following, *written))
        inits = [column[0] for column in repeat.carries] + [b.full(0, stack.type) for stack in stacks]
        bounds = [b.full(bound, _INDEX) for bound in (0, trips, 1)]
        results = b.emit("sw.scan", (*bounds, *inits), [x.type for x in inits], ((TRIPS, trips),), [body])

        defined = {column[-1]: result for column, result in zip(repeat.carries.values(), results, strict=False)}
        for column, stack in zip(stacked, results[len(carries) :], strict=True):
            in_the_stack = column[::-1] if descends else column
            self._stacks[in_the_stack] = stack
            for i, value in enumerate(in_the_stack):
                if value not in defined and value not in inits:
                    defined[value] = b.reshape(b.slices(stack, 0, range(i, i + 1)), value.shape)
        b.ops += [Op("sw.copy", (new,), (value,), (), (), b.location) for value, new in defined.items()]

    def _operand(self, inner: StageBuilder, column: Column, names: dict[Column, Value]) -> Value:
        first = column[0]
        return (
            inner.full(first.known, first.type)
            if first.known is not None and _is_one_number(column)
            else names.get(column, first)
        )

    def _stack_of(self, column: Column) -> Value:
        b = self._b
        if column not in self._stacks:
            self._stacks[column] = b.concatenate([b.reshape(value, (1, *value.shape)) for value in column], 0)
        return self._stacks[column]

    def _needed_columns(self, repeat: _Repeat, later: Sequence[_Repeat]) -> list[Column]:
        """Those that a later scan reads, and then as many as hold all else that is needed."""
        made = [c for ops in zip(*repeat.trips, strict=True) for c in zip(*(op.results for op in ops), strict=True)]
        read = {either for other in later for column in other.inputs for either in (column, column[::-1])}
        stacked = [column for column in (*repeat.carries, *made) if column in read]
        members = {op for trip in repeat.trips for op in trip}
        needed = {value for op in self._region.ops if op not in members for value in op.inputs}
        needed.update(self._region.returns)
        needed.difference_update(*stacked, (column[-1] for column in repeat.carries.values()))
        return stacked + [column for column in made if not needed.isdisjoint(column)]
