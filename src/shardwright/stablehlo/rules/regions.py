"""What the scalar region of a reduction, a scatter or a sort computes."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Region, Value
from shardwright.stablehlo.builder import COMBINERS, StableHloBuilder
from shardwright.stablehlo.rules.elementwise import ELEMENTWISE

_REDUCTIONS = {f"stablehlo.{name}": reduction for reduction, name in COMBINERS.items()}
_PICKING = {f"stablehlo.{name}" for name in ("compare", "select", "and", "or", "not", "maximum", "minimum")}
_ARGMAX_OPS = 9


def reduction_of(region: Region, values: Sequence[Value]) -> str | None:
    """The name of a reduction that collectives have, such as "sum", if the region combines all of `values` by it."""
    producers = {op.results[0]: op for op in region.ops if op.results}
    n = len(region.returns)
    reductions = set()
    for i, (returned, value) in enumerate(zip(region.returns, values, strict=True)):
        op = producers.get(returned)
        if not op or set(op.operands) != {region.args[i], region.args[n + i]} or returned.dtype != value.dtype:
            return None
        reductions.add(_REDUCTIONS.get(op.name))
    return reductions.pop() if len(reductions) == 1 else None


def only_picks(region: Region) -> bool:
    """Whether the region chooses between its arguments, as argmax does, so that a repeated element changes nothing."""
    return all(op.name in _PICKING for op in region.ops)


def is_argmax(region: Region) -> bool:
    """Whether it is the region of JAX's argmax or argmin: the better value wins, a NaN, or the lower index."""
    if len(region.args) != 4 or len(region.ops) != _ARGMAX_OPS or not only_picks(region):
        return False
    terms = dict(zip(region.args, "xiyj", strict=True))
    for op in region.ops:
        name = op.attr("comparison_direction", op.name).rstrip(">").split()[-1].removeprefix("stablehlo.")
        terms[op.result] = f"{name}({', '.join(terms[value] for value in op.operands)})"
    found = [terms[value] for value in region.returns]
    wins = [f"or({better}(x, y), NE(x, x))" for better in ("GT", "LT")]
    return any(found == [f"select({win}, x, y)", f"select(or({win}, and(EQ(x, y), LT(i, j))), i, j)"] for win in wins)


def is_elementwise(region: Region) -> bool:
    """Whether the region has only constants and elementwise ops on scalars, so that `apply` can run it on tensors."""
    if any(value.rank for op in region.ops for value in op.results):
        return False
    return all(op.name in ELEMENTWISE or op.name == "stablehlo.constant" for op in region.ops)


def apply_elementwise(b: StableHloBuilder, region: Region, args: Sequence[Value]) -> list[Value]:
    """Run a region that `is_elementwise` on every element of `args`."""
    tensors = dict(zip(region.args, args, strict=True))
    shape = args[0].shape
    for op in region.ops:
        if op.operands:
            operands = [tensors[value] for value in op.operands]
            (result,) = b.emit(op.name, operands, [op.result.type.with_shape(shape)], op.attrs)
        else:
            result = b.broadcast(b.literal(op.attr("value")), shape, ())
        tensors[op.result] = result
    return [tensors[value] for value in region.returns]
