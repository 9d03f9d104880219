"""Turn the lookup of one element in each row, such as a label's logit, into a masked sum, and its gradient into a mask.

Those do not care which part of the row they see.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.types import is_float
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rings.products import Labels, aligned, rename_last
from shardwright.stablehlo.rules.indexing import signed_index
from shardwright.stablehlo.rules.regions import reduction_of
from shardwright.stablehlo.rules.views import VIEWS

# The attribute with an op's dimension numbers, and its fields for the dimension that is indexed and for the batch.
_FIELDS = {
    "stablehlo.gather": (
        "dimension_numbers",
        "start_index_map",
        "operand_batching_dims",
        "start_indices_batching_dims",
    ),
    "stablehlo.scatter": (
        "scatter_dimension_numbers",
        "scatter_dims_to_operand_dims",
        "input_batching_dims",
        "scatter_indices_batching_dims",
    ),
}


class _Lookup(NamedTuple):
    """`dim` is indexed. The `labels` of the indices are the dimensions of the operand."""

    dim: int
    labels: Labels


def mask_lookups(region: Region, is_pairwise: Callable[[Value], bool]) -> Region:
    b = StableHloBuilder()
    for op in region.ops:
        lookup = _as_lookup(op) if op.name in _FIELDS and is_pairwise(op.operands[0]) else None
        b.location = op.location
        if lookup is None:
            b.ops.append(op.map_control_flow(lambda inner: mask_lookups(inner, is_pairwise)))
        elif op.name == "stablehlo.gather":
            rename_last(b, _emit_gather(b, op, lookup), op.result)
        else:
            rename_last(b, _emit_scatter(b, op, lookup), op.result)
    return region.with_ops(b.ops)


def _as_lookup(op: Op) -> _Lookup | None:
    if len(op.results) != 1 or op.attr(VIEWS) or not is_float(op.result.dtype):
        return None
    x, indices, *updates = op.operands
    if updates and reduction_of(op.regions[0], [x]) != "sum":
        return None
    name, *fields = _FIELDS[op.name]
    indexed, batch, batch_of_indices = map(op.attr(name).ints, fields)
    picked = updates[0] if updates else op.result
    if len(indexed) != 1 or not picked.type.size == indices.type.size == x.type.size // x.shape[indexed[0]]:
        return None
    dims = dict(zip(batch_of_indices, batch, strict=True))
    if any(size > 1 and dim not in dims for dim, size in enumerate(indices.shape)):
        return None
    return _Lookup(indexed[0], tuple(dims.get(dim) for dim in range(indices.rank)))


def _is_picked(b: StableHloBuilder, x: Value, indices: Value, lookup: _Lookup) -> Value:
    spread = aligned(b, indices, lookup.labels, tuple(range(x.rank)), x.shape)
    positions = b.op("iota", (), spread.type, iota_dimension=lookup.dim)
    return b.compare(positions, "EQ", spread)


def _emit_gather(b: StableHloBuilder, op: Op, lookup: _Lookup) -> Value:
    x, indices = op.operands
    size = x.shape[lookup.dim]
    clamped = b.clamp(signed_index(b, indices, size), 0, size - 1)
    terms = b.select(_is_picked(b, x, clamped, lookup), x, 0)
    (picked,) = b.reduce([terms], [b.full(0, x.type.with_shape(()))], [lookup.dim], b.combiner("sum", x.dtype))
    labels = tuple(dim if dim in lookup.labels else None for dim in range(x.rank) if dim != lookup.dim)
    return b.reshape(aligned(b, picked, labels, lookup.labels, indices.shape), op.result.shape)


def _emit_scatter(b: StableHloBuilder, op: Op, lookup: _Lookup) -> Value:
    x, indices, updates = op.operands
    is_picked = _is_picked(b, x, signed_index(b, indices, x.shape[lookup.dim]), lookup)
    spread = aligned(b, b.reshape(updates, indices.shape), lookup.labels, tuple(range(x.rank)), x.shape)
    added = b.select(is_picked, spread, 0)
    return added if x.known == 0 else b.add(x, added)
