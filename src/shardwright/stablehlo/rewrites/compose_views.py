"""Compose chains of views, and let the ops that read a view absorb it, so that elements move once.

An op that has absorbed a view reads the view's source instead, and has the view in its attribute `sw.views`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.sharding.view import MAX_RUNS, Line, View
from shardwright.stablehlo.marks import marks_of
from shardwright.stablehlo.rules.convolution import dimension_numbers_of
from shardwright.stablehlo.rules.views import VIEWS, view_of

_WINDOWED = {"stablehlo.convolution", "stablehlo.reduce_window", "stablehlo.select_and_scatter"}
# The operand whose view an op can absorb. A concatenation can absorb that of each.
_ABSORBING_OPERAND = {
    "sw.view": 0,
    "stablehlo.dynamic_slice": 0,
    "stablehlo.dynamic_update_slice": 1,
    **dict.fromkeys(_WINDOWED, 0),
}

# How many views may lie between the parts of a concatenation and their common source. A roll has one, and padding that
# wraps or reflects a few. Without a bound, each concatenation in a long chain would go through all before it.
_MAX_DISTANCE = 16


def compose_views(region: Region) -> Region:
    ops = [op.map_control_flow(compose_views) if op.regions else op for op in region.ops]
    ops, views = concatenations_to_views(ops)
    region = region.with_ops(ops)
    return _absorb_views(without_dead_ops(region)) if views else region


def is_view(op: Op) -> bool:
    """One with marks does not count: it must stay an op of its own to keep them."""
    return op.name == "sw.view" and len(op.results) == 1 and not marks_of(op)


def users_in(region: Region) -> dict[Value, list[Op]]:
    """The users of each value. A use as a result, or from inside a loop or a branch, is listed too."""
    users = defaultdict(list)
    for op in (*region.ops, Op("return", region.returns, ())):
        for value in op.inputs if op.regions else op.operands:
            users[value].append(op)
    return users


def _absorb_views(region: Region) -> Region:
    users = users_in(region)
    views: dict[Value, Op] = {}
    pool_gradients: dict[Value, Op] = {}
    ops = []
    for op in region.ops:
        if not views.keys().isdisjoint(op.operands):
            for position, operand in enumerate(op.operands):
                if operand in views and _is_worth_absorbing(users[operand]):
                    op = _absorb(op, position, views[operand]) or op
        if op.name == "stablehlo.select_and_scatter":
            pool_gradients[op.result] = op
        elif is_view(op):
            (source,) = op.operands
            crop = view_of(op, 0).corner if source in pool_gradients and len(users[source]) == 1 else None
            if crop is None:
                views[op.result] = op
            else:  # This is the one view that its producer absorbs, and not its user.
                op = pool_gradients[source].with_attrs({"sw.crop": crop}).with_results(op.results)
        ops.append(op)
    return region.with_ops(ops)


def _is_worth_absorbing(users: list[Op]) -> bool:
    """Each of several users would move the elements again. Those with windows exchange halos in any case."""
    return len(users) == 1 or all(user.name in _WINDOWED for user in users)


def _absorb(op: Op, position: int, producer: Op) -> Op | None:
    """`op`, reading the operand at `position` straight from the source of the view that produces it."""
    if op.name != "stablehlo.concatenate" and _ABSORBING_OPERAND.get(op.name) != position:
        return None
    (source,) = producer.operands
    composed = view_of(op, position).after(view_of(producer, 0))
    if composed is None or not _has_few_runs(composed) or not _rule_can_read(op, composed, source):
        return None
    views = list(op.attr(VIEWS) or [None] * len(op.operands))
    views[position] = composed
    operands = list(op.operands)
    operands[position] = source
    return op.with_operands(operands).with_attrs({VIEWS: tuple(views)})


def _has_few_runs(view: View) -> bool:
    return all(len(line.runs) <= MAX_RUNS for line in view.lines)


def _rule_can_read(op: Op, view: View, source: Value) -> bool:
    """Whether the rule of `op` can take this view of `source` as part of its own windows and padding."""
    if op.name == "stablehlo.convolution":
        input_dims, _, _ = dimension_numbers_of(op)
        changed = {dim for dim, line in enumerate(view.lines) if not line.is_identity(source.shape[dim])}
        return not view.fill and changed <= set(input_dims.spatial)
    if op.name == "stablehlo.reduce_window":
        extents = zip(op.attr("window_dimensions"), view.shape, strict=True)
        spans_a_dim = any(extent == size > 1 for extent, size in extents)
        init = op.operands[-1].known
        return len(op.results) == 1 and not spans_a_dim and view.fill in (None, init)
    return True


def concatenations_to_views(ops: Iterable[Op]) -> tuple[list[Op], dict[Value, Op]]:
    """The ops, with each concatenation that is a view written as one; and all views, by their results."""
    rewritten = []
    views: dict[Value, Op] = {}
    for op in ops:
        if op.name == "stablehlo.concatenate" and not marks_of(op):
            op = _concatenation_as_view(op, views) or op
        if is_view(op):
            views[op.result] = op
        rewritten.append(op)
    return rewritten, views


def _concatenation_as_view(op: Op, views: dict[Value, Op]) -> Op | None:
    """A concatenation of views of one tensor, and of constants, as one view: a roll, or padding that wraps round."""
    found = _common_source([operand for operand in op.operands if operand.known is None], views)
    if found is None:
        return None
    source, parts = found
    fills = {operand.known for operand in op.operands} | {part.fill for part in parts.values()}
    fills.discard(None)
    if len(fills) > 1:
        return None
    dim = op.attr("dimension")
    first = next(iter(parts.values()))
    runs = []
    offset = 0
    for operand in op.operands:
        if operand in parts:
            part = parts[operand]
            if part.with_line(dim, first.lines[dim]).lines != first.lines:
                return None  # The parts differ in another dimension too.
            runs += [run.shifted(at=offset) for run in part.lines[dim].runs]
        offset += operand.shape[dim]
    joined = View(first.lines, fills.pop() if fills else None).with_line(dim, Line.make(offset, runs))
    if not _has_few_runs(joined):
        return None
    return Op("sw.view", (source,), op.results, ((VIEWS, (joined,)),), (), op.location)


def _common_source(values: list[Value], views: dict[Value, Op]) -> tuple[Value, dict[Value, View]] | None:
    """The nearest tensor of which all `values` are views, and each as a view of it."""
    if not values:
        return None
    chains = {value: _sources_of(value, views) for value in values}
    source = next((source for source in chains[values[0]] if all(source in chain for chain in chains.values())), None)
    if source is None:
        return None
    parts = {}
    for value in chains:
        part = _as_view_of(value, source, views)
        if part is None:
            return None
        parts[value] = part
    return source, parts


def _sources_of(value: Value, views: dict[Value, Op]) -> list[Value]:
    """The nearest tensors of which `value` is a view. The first is `value` itself."""
    chain = [value]
    while chain[-1] in views and len(chain) <= _MAX_DISTANCE:
        chain += views[chain[-1]].operands
    return chain


def _as_view_of(value: Value, source: Value, views: dict[Value, Op]) -> View | None:
    """The views between the two as one, if that is a simple one."""
    composed = View.whole(value.shape)
    while value is not source:
        further = composed.after(view_of(views[value], 0))
        if further is None or not _has_few_runs(further):
            return None
        composed = further
        (value,) = views[value].operands
    return composed
