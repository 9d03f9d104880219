"""Split a fused projection's weights in place of its result.

`jnp.split(x @ w, 3)` cuts the result where its tiles do not end, so activations would move. Three products with a third
of `w` each move only weights. That is done where the weights are the smaller.
"""

from __future__ import annotations

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.rules import rules_for
from shardwright.core.sharding.view import Line, View
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rewrites.compose_views import is_view, users_in
from shardwright.stablehlo.rules.elementwise import ELEMENTWISE
from shardwright.stablehlo.rules.views import view, view_of

# How far the product may lie behind the split, as behind a bias.
_DEPTH = 3


def split_weights(region: Region) -> Region:
    ops = [op.with_regions(map(split_weights, op.regions)) if op.name in CONTROL_FLOW else op for op in region.ops]
    b, users, makers = StableHloBuilder(), users_in(region), {value: op for op in ops for value in op.results}

    def indexed(op: Op, dim: int) -> list[tuple[int, int]]:
        """The operands, and their dimensions, that run along a dimension of the result."""
        rule = rules_for(op)[0]
        return [
            (i, d)
            for i, tensor in enumerate(rule.operands)
            for d, index in enumerate(tensor)
            if index is rule.results[0][dim]
        ]

    def is_product(value: Value, dim: int, depth: int) -> bool:
        op = makers.get(value)
        if op and op.name == "stablehlo.dot_general":
            return sum(op.operands[i].type.size for i, _ in indexed(op, dim)) < value.type.size
        if not op or op.name not in ELEMENTWISE or not depth:
            return False
        full = [
            v for v in op.operands if v.rank and (v not in makers or makers[v].name != "stablehlo.broadcast_in_dim")
        ]
        return len(full) == 1 and len(users[full[0]]) == 1 and is_product(full[0], dim, depth - 1)

    def part(value: Value, dim: int, line: Line) -> Value:
        op, along = makers[value], dict(indexed(makers[value], dim))
        operands = [
            v
            if i not in along
            else part(v, along[i], line)
            if op.name in ELEMENTWISE
            else view(b, v, View.whole(v.shape).with_line(along[i], line))
            for i, v in enumerate(op.operands)
        ]
        b.location = op.location
        return b.emit(op.name, operands, [value.type.with_dim(dim, line.size)], op.attrs)[0]

    for op in ops:
        dim = _split_dim(op.operands[0], users[op.operands[0]]) if is_view(op) and op.operands[0] in makers else None
        if dim is not None and is_product(op.operands[0], dim, _DEPTH):
            part(op.operands[0], dim, view_of(op, 0).lines[dim])
            last = b.ops.pop()
            op = Op(last.name, last.operands, op.results, last.attrs, (), last.location)
        b.ops.append(op)
    return Region(region.args, tuple(b.ops), region.returns)


def _split_dim(value: Value, users: list[Op]) -> int | None:
    """The dimension, if `users` are a few views that share `value` out along one."""
    if not 1 < len(users) <= 8 or not all(is_view(op) and not view_of(op, 0).has_gaps for op in users):
        return None
    dims = {d for op in users for d, line in enumerate(view_of(op, 0).lines) if not line.is_identity(value.shape[d])}
    return dims.pop() if len(dims) == 1 and sum(op.result.type.size for op in users) <= value.type.size else None
