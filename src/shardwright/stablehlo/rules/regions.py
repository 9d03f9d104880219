"""What the scalar region of a reduction, a scatter or a sort computes."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Region, Value
from shardwright.stablehlo.builder import COMBINERS, StableHloBuilder
from shardwright.stablehlo.rules.elementwise import ELEMENTWISE

_REDUCTIONS = {f"stablehlo.{name}": reduction for reduction, name in COMBINERS.items()}
_PICKING = {f"stablehlo.{name}" for name in ("compare", "select", "and", "or", "not", "maximum", "minimum")}


def reduction_of(region: Region, values: Sequence[Value]) -> str | None:
    """The reduction, if the region combines each of `values` with its like by the same one that collectives have."""
    makers, n = {op.results[0]: op for op in region.ops if op.results}, len(region.returns)
    kinds = set()
    for i, (returned, value) in enumerate(zip(region.returns, values, strict=True)):
        op = makers.get(returned)
        if not op or set(op.operands) != {region.args[i], region.args[n + i]} or returned.dtype != value.dtype:
            return None
        kinds.add(_REDUCTIONS.get(op.name))
    return kinds.pop() if len(kinds) == 1 else None


def only_picks(region: Region) -> bool:
    """Whether the region chooses between its arguments, as argmax does, so that a repeated element changes nothing."""
    return all(op.name in _PICKING for op in region.ops)


def is_elementwise(region: Region) -> bool:
    scalar = all(not value.rank for op in region.ops for value in op.results)
    return scalar and all(op.name in ELEMENTWISE or op.name == "stablehlo.constant" for op in region.ops)


def apply(b: StableHloBuilder, region: Region, args: Sequence[Value]) -> list[Value]:
    """Run a region that `is_elementwise` on every element of `args`."""
    names, shape = dict(zip(region.args, args, strict=True)), args[0].shape
    for op in region.ops:
        if op.operands:
            (made,) = b.emit(op.name, [names[v] for v in op.operands], [op.result.type.with_shape(shape)], op.attrs)
        else:
            made = b.broadcast(b.literal(op.attr("value")), shape, ())
        names[op.result] = made
    return [names[value] for value in region.returns]
