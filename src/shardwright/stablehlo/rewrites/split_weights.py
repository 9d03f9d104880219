"""Split a fused projection's weights in place of its result.

`jnp.split(x @ w, 3)` cuts the result where its tiles do not end, so activations would move. Three products with a third
of `w` each move only weights. That is done where the weights are the smaller.
"""

from __future__ import annotations

from functools import cache, cached_property

from shardwright.core.ir import Op, Region, Value
from shardwright.core.rules import rules_for
from shardwright.core.sharding.view import Line, View
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rewrites.compose_views import is_view, users_in
from shardwright.stablehlo.rules.elementwise import ELEMENTWISE
from shardwright.stablehlo.rules.views import emit_view, view_of

# How many elementwise ops, such as the addition of a bias, may lie between the matmul and the split.
_MAX_OPS_BETWEEN = 3
# Each part becomes a matmul of its own, and many small ones are slower than one large.
_MAX_PARTS = 8


def split_weights(region: Region) -> Region:
    region = region.with_ops([op.map_control_flow(split_weights) if op.regions else op for op in region.ops])
    splitter = _Splitter(region)
    b = StableHloBuilder()
    for op in region.ops:
        dim = splitter.dim_to_split(op.operands[0]) if is_view(op) else None
        if dim is None:
            b.ops.append(op)
        else:
            splitter.emit_part(b, op.operands[0], dim, view_of(op, 0).lines[dim])
            b.ops[-1] = b.ops[-1].with_results(op.results)
    return region.with_ops(b.ops)


class _Splitter:
    """Its tables are made on first use, since most regions have no split matmul."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._operand_dims_along = cache(_operand_dims_along)  # Each part of a split asks the same.

    @cached_property
    def _users(self) -> dict[Value, list[Op]]:
        return users_in(self._region)

    @cached_property
    def _producers(self) -> dict[Value, Op]:
        return {value: op for op in self._region.ops for value in op.results}

    def dim_to_split(self, value: Value) -> int | None:
        """The dimension along which `value` is better computed in parts, if there is one."""
        dim = _shared_out_dim(value, self._users[value])
        if dim is not None and self._comes_from_small_weights(value, dim, _MAX_OPS_BETWEEN):
            return dim
        return None

    def _comes_from_small_weights(self, value: Value, dim: int, ops_between: int) -> bool:
        """Whether it is the result of a matmul whose operands along `dim` are smaller than that result."""
        op = self._producers.get(value)
        if op is None:
            return False
        if op.name == "stablehlo.dot_general":
            weights = sum(op.operands[position].type.size for position in self._operand_dims_along(op, dim))
            return weights < value.type.size
        if op.name not in ELEMENTWISE or not ops_between:
            return False
        full = [operand for operand in op.operands if operand.rank and not self._is_broadcast(operand)]
        if len(full) != 1 or len(self._users[full[0]]) != 1:
            return False
        return self._comes_from_small_weights(full[0], dim, ops_between - 1)

    def _is_broadcast(self, value: Value) -> bool:
        return value in self._producers and self._producers[value].name == "stablehlo.broadcast_in_dim"

    def emit_part(self, b: StableHloBuilder, value: Value, dim: int, line: Line) -> Value:
        """Compute only the part of `value` that `line` shows along `dim`."""
        op = self._producers[value]
        operands = list(op.operands)
        for position, operand_dim in self._operand_dims_along(op, dim).items():
            operand = operands[position]
            if op.name in ELEMENTWISE:
                operands[position] = self.emit_part(b, operand, operand_dim, line)
            else:
                b.location = op.location
                operands[position] = emit_view(b, operand, View.whole(operand.shape).with_line(operand_dim, line))
        b.location = op.location
        return b.emit(op.name, operands, [value.type.with_dim(dim, line.size)], op.attrs)[0]


def _shared_out_dim(value: Value, users: list[Op]) -> int | None:
    """The dimension, if `users` are a few views that share `value` out along one."""
    if not 1 < len(users) <= _MAX_PARTS or not all(map(is_view, users)):
        return None
    views = [view_of(user, 0) for user in users]
    if any(part.has_gaps for part in views) or sum(user.result.type.size for user in users) > value.type.size:
        return None
    cut = {dim for part in views for dim, line in enumerate(part.lines) if not line.is_identity(value.shape[dim])}
    return cut.pop() if len(cut) == 1 else None


def _operand_dims_along(op: Op, dim: int) -> dict[int, int]:
    """By the operand's position, its dimension that runs along the dimension `dim` of the result."""
    rule = rules_for(op)[0]
    loop = rule.results[0][dim]
    dims = {}
    for position, indices in enumerate(rule.operands):
        for operand_dim, index in enumerate(indices):
            if index is loop:
                dims[position] = operand_dim
    return dims
