"""Compose chains of views, and fold them into the ops that read them, so that elements move once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.sharding.view import MAX_RUNS, Line, Run, View
from shardwright.stablehlo.marks import marks_of
from shardwright.stablehlo.rules.convolution import layouts
from shardwright.stablehlo.rules.views import VIEWS, view_of

_WINDOWED = {"stablehlo.convolution", "stablehlo.reduce_window", "stablehlo.select_and_scatter"}


def is_view(op: Op | None) -> bool:
    """One with marks does not count: it must stay an op of its own to keep them."""
    return op is not None and op.name == "sw.view" and len(op.results) == 1 and not marks_of(op)


def users_in(region: Region) -> dict[Value, list[Op]]:
    """A use as a result, or from inside a loop or a branch, is listed too."""
    users = defaultdict(list)
    for op in (*region.ops, Op("return", region.returns, ())):
        inner = [v for r in op.regions for v in r.captures()] if op.name in CONTROL_FLOW else ()
        for value in (*op.operands, *inner):
            users[value].append(op)
    return users


def with_joined(ops: Iterable[Op]) -> tuple[list[Op], dict[Value, Op]]:
    """The ops, with each concatenation that is a view written as one; and the views, by their results."""
    found, views = list(ops), dict[Value, Op]()
    for i, op in enumerate(found):
        if op.name == "stablehlo.concatenate" and not marks_of(op):
            found[i] = op = _joined(op, views) or op
        if is_view(op):
            views[op.result] = op
    return found, views


def compose_views(region: Region) -> Region:
    ops, views = with_joined(
        op.with_regions(map(compose_views, op.regions)) if op.name in CONTROL_FLOW else op for op in region.ops
    )
    if not views:
        return Region(region.args, tuple(ops), region.returns)
    region = without_dead_ops(Region(region.args, tuple(ops), region.returns))
    users, ops, pools, views = users_in(region), list(region.ops), dict[Value, int](), {}
    for i, op in enumerate(ops):
        for k, operand in enumerate(op.operands):
            if operand in views and (
                len(users[operand]) == 1 or all(user.name in _WINDOWED for user in users[operand])
            ):
                op = _absorbed(op, k, views[operand]) or op
        source = op.operands[0] if is_view(op) else None
        if source in pools and len(users[source]) == 1 and (crop := view_of(op, 0).corner) is not None:
            pool = ops[pools[source]]
            op = Op(
                pool.name, pool.operands, op.results, pool.attrs_with(**{"sw.crop": crop}), pool.regions, pool.location
            )
        elif is_view(op):
            views[op.result] = op
        elif op.name == "stablehlo.select_and_scatter":
            pools[op.result] = i
        ops[i] = op
    return Region(region.args, tuple(ops), region.returns)


def _small(view: View | None) -> View | None:
    return view if view and all(len(line.runs) <= MAX_RUNS for line in view.lines) else None


def _absorbed(op: Op, k: int, maker: Op) -> Op | None:
    """`op`, reading operand `k` straight from the source of the view that makes it."""
    source, name = maker.operands[0], op.name.removeprefix("stablehlo.")
    takes = {"sw.view": 0, "dynamic_slice": 0, "dynamic_update_slice": 1, "concatenate": k}
    if takes.get(name, 0 if op.name in _WINDOWED else None) != k:
        return None
    if not (view := _small(view_of(op, k).after(view_of(maker, 0)))):
        return None
    touched = {d for d, line in enumerate(view.lines) if not line.is_identity(source.shape[d])}
    if name == "convolution" and (view.fill or not touched <= set(layouts(op)[0].spatial)):
        return None
    if name == "reduce_window":
        init, wide = (
            op.operands[-1].known,
            any(e == n > 1 for e, n in zip(op.attr("window_dimensions"), view.shape, strict=True)),
        )
        if len(op.results) > 1 or wide or view.fill not in (None, init):
            return None
    views = list(op.attr(VIEWS) or [None] * len(op.operands))
    views[k] = view
    operands = (*op.operands[:k], source, *op.operands[k + 1 :])
    return Op(op.name, operands, op.results, op.attrs_with(**{VIEWS: tuple(views)}), op.regions, op.location)


def _joined(op: Op, views: dict[Value, Op]) -> Op | None:
    """A concatenation of views of one tensor, and of constants, as one view: a roll, or padding that wraps round."""
    dim, chains = op.attr("dimension"), []
    for operand in op.operands:
        chain = {operand: View.whole(operand.shape)}
        while operand in views and (view := chain[operand].after(view_of(views[operand], 0))):
            operand = views[operand].operands[0]
            chain[operand] = view
        chains.append(chain)
    real = [chain for operand, chain in zip(op.operands, chains, strict=True) if operand.known is None]
    source = next((value for value in (real[0] if real else ()) if all(value in chain for chain in real)), None)
    if source is None:
        return None
    fills = {v.known for v in op.operands} | {chain[source].fill for chain in real}
    first, runs, offset = real[0][source], [], 0
    for operand, chain in zip(op.operands, chains, strict=True):
        if operand.known is None:
            if chain[source].with_line(dim, first.lines[dim]).lines != first.lines:
                return None
            runs += [
                Run(range(at.start + offset, at.stop + offset, at.step), src)
                for at, src in chain[source].lines[dim].runs
            ]
        offset += operand.shape[dim]
    fill, *others = fills - {None} or {None}
    view = _small(View(first.with_line(dim, Line.make(offset, runs)).lines, fill))
    return Op("sw.view", (source,), op.results, ((VIEWS, (view,)),), (), op.location) if view and not others else None
