"""Keep a workgroup's accesses in their order when its subgroups go their own ways.

Two accesses to a buffer, one of them a write, need a barrier between them unless every element that both touch has
the same one owner in both. Owners repeat along a dimension, so offsets need only agree up to that period.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import everything
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.literals import array
from shardwright.mlir.asm.syntax import SYNTAX, group, mixed
from shardwright.xegpu.descriptors import TENSOR_DESC, order_of
from shardwright.xegpu.kernel import ACCESSES, moved_value, origin_of, source_of
from shardwright.xegpu.levels import Level

# An index: the factor of each unknown, and the constant under None. A loop's op stands for the number of its trip.
Sum = dict[Value | Op | None, int]


class Touch(NamedTuple):
    """Equal `owners` give each element to the same subgroup, while the `unknowns` stay as they are. A `buffer` or
    `owners` of None may be any."""

    buffer: Value | None
    writes: bool
    owners: Hashable = None
    unknowns: frozenset[Value | Op | None] = frozenset()

    def conflicts(self, other: Touch) -> bool:
        meet = self.buffer is other.buffer or None in (self.buffer, other.buffer)
        return meet and (self.writes or other.writes) and (self.owners is None or self.owners != other.owners)


def ordered(kernel: Op, level_of: Callable[[Op, Value], Level]) -> Op:
    """The kernel, in plain form, with those barriers. `level_of` says how an access cuts its vector."""
    ordering = _Ordering(kernel, level_of)
    ordering.scan(kernel.regions[0], set())
    return ordering.with_barriers(kernel)


def _joined(*groups: Iterable[Touch]) -> set[Touch]:
    """At most one read and one write a buffer: nothing agrees with two that differ."""
    found: dict[tuple[Value | None, bool], Touch] = {}
    for touch in chain(*groups):
        key = touch.buffer, touch.writes
        found[key] = touch if found.get(key, touch) == touch else Touch(*key)
    return set(found.values())


def _added(*terms: tuple[int, Sum]) -> Sum:
    total: Counter[Value | Op | None] = Counter()
    for factor, own in terms:
        total.update({key: factor * n for key, n in own.items()})
    return {key: n for key, n in total.items() if n}


class _Ordering:
    def __init__(self, kernel: Op, level_of: Callable[[Op, Value], Level]) -> None:
        self.level_of, self.args, self.waiting = level_of, kernel.regions[0].args, set[Op]()
        self.makers = {result: op for op in everything(kernel) for result in op.results}
        self.sums: dict[Value, Sum] = {}
        for op in everything(kernel):
            self.learn(op)
        self.touches = {op: self.touch(op) for op in everything(kernel) if op.name in ACCESSES}

    def sum(self, index: Extent) -> Sum:
        return {None: index} if isinstance(index, int) else self.sums.get(index, {index: 1})

    def learn(self, op: Op) -> None:
        if op.name == "scf.for":
            (body,), (low, _, step, *inits) = op.regions, op.operands
            steps: list[Extent | None] = [step, *map(self.step, body.args[1:], body.returns)]
            for arg, first, own in zip(body.args, (low, *inits), steps, strict=True):
                if own is not None and self.sum(own).keys() <= {None}:
                    self.sums[arg] = _added((1, self.sum(first)), (self.sum(own).get(None, 0), {op: 1}))
        elif len(op.results) != 1 or op.result.dtype != "index" or op.result.type.kind:
            return
        elif op.name == "arith.constant":
            self.sums[op.result] = self.sum(int(array(op.attr("value"))))
        elif op.name in ("arith.addi", "arith.subi"):
            x, y = map(self.sum, op.operands)
            self.sums[op.result] = _added((1, x), (1 if op.name == "arith.addi" else -1, y))
        elif op.name == "arith.muli":
            x, y = sorted(map(self.sum, op.operands), key=lambda own: own.keys() <= {None})
            self.sums |= {op.result: _added((y.get(None, 0), x))} if y.keys() <= {None} else {}

    def step(self, carry: Value, next: Value) -> Extent | None:
        """What a trip adds to a carry, if that is all that it does."""
        op = self.makers.get(next)
        if op and op.name == "arith.addi" and op.operands[0] is carry and not carry.type.kind:
            added = self.makers.get(op.operands[1])
            return int(array(added.attr("value"))) if added and added.name == "arith.constant" else op.operands[1]
        return 0 if next is carry else None

    def touch(self, op: Op) -> Touch:
        groups, value = SYNTAX[op.name].groups, moved_value(op)
        source, writes = source_of(op), "load" not in op.name
        buffer = origin_of(source, self.makers)
        known = buffer in self.args or (buffer in self.makers and "alloc" in self.makers[buffer].name)
        touch = Touch(buffer if known else None, writes)
        if op.name == "xegpu.atomic_rmw":
            return touch._replace(owners=None if op.attr("kind") == "assign" else op.attr("kind"))
        assert value
        level = self.level_of(op, value)
        cuts = [(d, cut) for d, cut in zip(order_of(op, value.rank), level.cuts, strict=True) if not cut.is_whole]
        if "source" not in groups or not cuts:  # The first writes it, and all read it.
            return touch._replace(owners="first" if writes else None)
        if level.sharers() and not writes:
            return touch
        if "offsets" in groups:
            same = (source, *group(op, "offsets"), *group(op, "mask"))
            owners = (same, value.shape, tuple(cuts)) if value.shape == same[1].shape else None
            return touch._replace(owners=owners, unknowns=frozenset(same))
        maker = self.makers.get(source) if source.type.kind == TENSOR_DESC else None
        view = maker.operands if maker else (source,)
        offsets, unknowns, dims = mixed(op, "const_offsets")[-value.rank :], set[Value | Op | None](view), set()
        for d, cut in cuts:
            start = {key: n % cut.unit for key, n in self.sum(offsets[d]).items() if n % cut.unit}
            dims.add((d - value.rank, cut.axis, cut.data, cut.unit, frozenset(start.items())))
            unknowns.update(start)
        return Touch(touch.buffer, writes, (view, maker and maker.attrs, frozenset(dims)), frozenset(unknowns))

    def scan(self, region: Region, since: set[Touch]) -> set[Touch]:
        """From what has been touched since the last barrier before the region, to the same after it."""
        for op in region.ops:
            if touch := self.touches.get(op):
                if op in self.waiting or any(map(touch.conflicts, since)):
                    self.waiting.add(op)
                    since = set()
                since = _joined(since, [touch])
            elif op.name == "gpu.barrier":
                since = set()
            elif op.name == "scf.if":
                branches = [self.scan(inner, since) for inner in op.regions]
                since = _joined(*branches, *[since] * (len(branches) == 1))
            elif op.regions:
                since = self.loop(op, since)
        return since

    def loop(self, op: Op, before: set[Touch]) -> set[Touch]:
        inside = list(everything(op))
        own = {v for inner in inside for v in (inner, *inner.results, *(a for r in inner.regions for a in r.args))}
        earlier = (self.touches[inner] for inner in self.unguarded(op) if inner in self.touches)
        after = since = _joined(before, (t if t.unknowns.isdisjoint(own) else Touch(*t[:2]) for t in earlier))
        for region in op.regions:
            after = _joined(after, since := self.scan(region, since))
        return after

    def unguarded(self, loop: Op) -> list[Op]:
        """The ops that no barrier parts from the next trip."""
        ops = [op for region in loop.regions for op in region.ops]
        last = max((i for i, op in enumerate(ops) if op.name == "gpu.barrier"), default=0)
        return [inner for op in ops[last:] for inner in everything(op)]

    def with_barriers(self, op: Op) -> Op:
        def region(old: Region) -> Region:
            ops = []
            for inner in old.ops:
                ops += [Op("gpu.barrier", (), (), (), (), inner.location)] * (inner in self.waiting)
                ops.append(self.with_barriers(inner))
            return Region(old.args, tuple(ops), old.returns)

        return op.with_regions(map(region, op.regions)) if op.regions else op
