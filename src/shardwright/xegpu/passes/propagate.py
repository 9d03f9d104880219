"""Spread one level of the layouts through a kernel's rules, backward and forward, from the ops that state theirs.

A vector keeps the first layout that reaches it. Where nothing is stated, dpas, stores and loads get the hardware's own
layouts, in that order. A vector that is left without one is whole in every owner.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardwright.core.ir import Op, Value
from shardwright.core.ir.program import walk_all
from shardwright.mlir.dialects.scf import SCF_OPS, linked_values
from shardwright.xegpu.accesses import SCATTERED_OPS
from shardwright.xegpu.kernel import defining_ops
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.passes.anchors import Anchor, default_anchors, stated_anchors
from shardwright.xegpu.passes.rules import has_loops, vector_rule
from shardwright.xegpu.passes.transfer import rescale_last_dim, transfer_layout, with_explicit_sg_data


class _Member(NamedTuple):
    """A vector, and the loop that indexes each of its dimensions."""

    value: Value
    loops: Sequence[object]


class _Tie(NamedTuple):
    """Vectors whose layouts follow from each other."""

    members: Sequence[_Member]
    is_bitcast: bool = False  # They then differ only in their last dimension, and have no loops.

    def derive(self, layout: Layout, source: Value, target: _Member) -> Layout:
        """The layout of `target`, if `source` has `layout`."""
        layout = with_explicit_sg_data(layout, source.shape)
        if self.is_bitcast:
            return rescale_last_dim(layout, source.shape[-1], target.value.shape[-1])
        source_loops = next(member.loops for member in self.members if member.value is source)
        return transfer_layout(layout, source_loops, target.loops, target.value.shape)


def propagate_layouts(function: Op, level: str, lanes: int | None = None) -> dict[Value, Layout]:
    """The layout of each vector that one reaches. With `lanes`, the hardware's layouts fill in."""
    ops = list(walk_all(function))
    propagation = _Propagation(ops, defining_ops(function))

    # What an op says of its result counts more than what its users say.
    on_results: list[Anchor] = []
    on_operands: list[Anchor] = []
    for op in ops:
        for anchor in stated_anchors(op):
            if anchor.layout.has(level):
                anchors = on_results if anchor.value in op.results else on_operands
                anchors.append(anchor)
    propagation.spread(on_results + on_operands)

    if lanes:
        last_first = ops[::-1]
        for op in sorted(last_first, key=_default_priority):
            propagation.spread(default_anchors(op, level, lanes))
    return propagation.layouts


def _default_priority(op: Op) -> int:
    if op.name == "xegpu.dpas":
        return 0
    return 1 if "store" in op.name else 2


class _Propagation:
    def __init__(self, ops: Sequence[Op], definitions: Mapping[Value, Op]) -> None:
        self.layouts: dict[Value, Layout] = {}
        self._ties: defaultdict[Value, list[_Tie]] = defaultdict(list)
        for op in reversed(ops):
            for tie in _ties_of(op, definitions):
                vectors = [member for member in tie.members if member.value.type.kind == "vector" and member.value.rank]
                for member in vectors:
                    self._ties[member.value].append(tie._replace(members=vectors))
        self._pending: deque[Value] = deque()  # have a layout that their ties have not seen
        # What is only broadcast says little about its result, so a step to a larger vector waits for all others.
        self._deferred: deque[Anchor] = deque()

    def spread(self, anchors: Iterable[Anchor]) -> None:
        """Breadth first, from all the anchors at once."""
        for anchor in anchors:
            self._assign(anchor)
        while self._pending or self._deferred:
            if self._pending:
                self._visit(self._pending.popleft())
            else:
                self._assign(self._deferred.popleft())

    def _assign(self, anchor: Anchor) -> None:
        if anchor.value not in self.layouts:
            self.layouts[anchor.value] = anchor.layout
            self._pending.append(anchor.value)

    def _visit(self, value: Value) -> None:
        for tie in self._ties[value]:
            for member in tie.members:
                if member.value in self.layouts:
                    continue
                derived = Anchor(member.value, tie.derive(self.layouts[value], value, member))
                if member.value.type.size > value.type.size:
                    self._deferred.append(derived)
                else:
                    self._assign(derived)


def _ties_of(op: Op, definitions: Mapping[Value, Op]) -> list[_Tie]:
    if op.name in SCF_OPS:
        return [_tie_leading_dims(values) for values in linked_values(op)]
    if op.name in SCATTERED_OPS:
        values = [*op.results, *op.operands]
        if op.name == "xegpu.atomic_rmw" and op.operands[0] in definitions:
            values += definitions[op.operands[0]].operands[1:]  # Its offsets are in its descriptor.
        return [_tie_leading_dims([value for value in values if value.type.kind == "vector"])]
    if op.name == "vector.bitcast":
        return [_Tie([_Member(value, ()) for value in (op.result, *op.operands)], is_bitcast=True)]
    if op.name == "xegpu.dpas":
        return [_tie_leading_dims((op.result, *op.operands[2:]))]
    if op.name == "xegpu.convert_layout":
        return []
    rule = vector_rule(op)
    if not has_loops(rule):
        return []
    return [_Tie(list(map(_Member, op.results + op.operands, (*rule.results, *rule.operands))))]


def _tie_leading_dims(values: Sequence[Value]) -> _Tie:
    """Dimension d of each corresponds to dimension d of the others."""
    rank = max((value.rank for value in values), default=0)
    loops = [object() for _ in range(rank)]
    return _Tie([_Member(value, loops[: value.rank]) for value in values])
