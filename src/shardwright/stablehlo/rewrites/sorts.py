"""Take from sorts what would be sent for nothing, if they ran among devices.

An argsort is a sort with one more operand, its *positions*, which only counts along the sorted dimension.

- `x[argsort(x)]`, as in `jnp.unique`, is the sort's own result, and needs no gather.
- An operand goes if it is not compared and its result is not used.
- Positions that are left are marked. A sort among devices needs them to keep ties in order, and then sends no others.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.types import index_dtype
from shardwright.stablehlo.rules.indexing import Indexing
from shardwright.stablehlo.rules.sort import POSITIONS

Producers = Mapping[Value, Op]

# Where they keep the size of a vector, which may have further dimensions of size 1, these keep its order too.
_KEEP_ORDER = {f"stablehlo.{name}" for name in ("reshape", "transpose", "broadcast_in_dim", "slice")}


def simplify_sorts(region: Region) -> Region:
    if not any(op.name == "stablehlo.sort" for op in region.walk()):
        return region
    producers = {result: op for op in region.walk() for result in op.results}
    region = without_dead_ops(_without_gathers_by_argsort(region, producers))
    return without_dead_ops(_with_leaner_sorts(region, producers))


def _without_gathers_by_argsort(region: Region, producers: Producers) -> Region:
    ops = []
    for op in region.ops:
        if op.name == "stablehlo.gather" and (found := _already_sorted(op, producers)):
            op = Op("stablehlo.reshape", (found,), op.results, (), (), op.location)
        ops.append(op.map_control_flow(lambda inner: _without_gathers_by_argsort(inner, producers)))
    return region.with_ops(ops)


def _already_sorted(gather: Op, producers: Producers) -> Value | None:
    """The result of a sort that has the elements of this gather."""
    dims = Indexing(gather)
    size = dims.operand.type.size
    picks_elements = len(dims.indexed) == 1 and dims.operand.shape[dims.indexed[0]] == size and set(dims.sizes) == {1}
    if not picks_elements or dims.batching:
        return None
    order = _vector_behind(_before_wrapping(_vector_behind(dims.indices, producers), producers), producers)
    sort = producers.get(order)
    if not sort or sort.name != "stablehlo.sort" or not _is_vector(order):
        return None
    if not _holds_positions(sort, sort.results.index(order), producers):
        return None
    source = _vector_behind(dims.operand, producers)
    pairs = zip(sort.operands, sort.results, strict=True)
    return next((result for operand, result in pairs if _vector_behind(operand, producers) is source), None)


def _is_vector(value: Value) -> bool:
    return value.type.size in value.shape


def _vector_behind(value: Value, producers: Producers) -> Value:
    """The earliest value that has the same elements in the same order, if `value` is a vector."""
    while (op := producers.get(value)) and _is_vector(value):
        reverses_nothing = op.name == "stablehlo.reverse" and all(value.shape[d] == 1 for d in op.attr("dimensions"))
        if not (op.name in _KEEP_ORDER or reverses_nothing) or op.operands[0].type.size != value.type.size:
            break
        value = op.operands[0]
    return value


def _before_wrapping(index: Value, producers: Producers) -> Value:
    """The `i` of `select(i < 0, ..., i)`, which is how JAX lets an index count from the end. No position is below 0."""
    select = producers.get(index)
    if not select or select.name != "stablehlo.select":
        return index
    condition, _, unwrapped = select.operands
    compare = producers.get(condition)
    if not compare or compare.name != "stablehlo.compare" or not compare.attr("comparison_direction").endswith(" LT>"):
        return index
    return unwrapped if compare.operands[0] is unwrapped and compare.operands[1].known == 0 else index


def _holds_positions(sort: Op, number: int, producers: Producers) -> bool:
    """Whether that operand does, in a type with room for the positions of padding too."""
    value = sort.operands[number]
    iota = producers.get(value)
    dim = sort.attr("dimension", -1) % value.rank
    if not iota or iota.name != "stablehlo.iota" or iota.attr("iota_dimension") != dim:
        return False
    return value.dtype in (index_dtype(value.shape[dim]), "i64") and (value.shape[dim] > 1 or value.type.size == 1)


def _with_leaner_sorts(region: Region, producers: Producers) -> Region:
    used = _used_by(region.ops, region.returns)
    ops = []
    for op in region.ops:
        if op.name == "stablehlo.sort":
            op = _without_idle_operands(op, used)
            positions = (number for number in range(len(op.operands)) if _holds_positions(op, number, producers))
            op = op.with_attrs({POSITIONS: next(positions, None)})
        ops.append(op.map_control_flow(lambda inner: _with_leaner_sorts(inner, producers)))
    return region.with_ops(ops)


def _without_idle_operands(sort: Op, used: set[Value]) -> Op:
    """Only from a stable sort: how any other orders its ties may depend on them."""
    (less,) = sort.regions
    if not sort.attr("is_stable") or used.isdisjoint(sort.results):
        return sort
    compared = _used_by(less.ops, less.returns)
    sides = [less.args[2 * number : 2 * number + 2] for number in range(len(sort.operands))]
    kept = [
        number for number, result in enumerate(sort.results) if result in used or compared.intersection(sides[number])
    ]
    less = Region(tuple(arg for number in kept for arg in sides[number]), less.ops, less.returns)
    sort = sort.with_operands(sort.operands[number] for number in kept).with_regions([less])
    return sort.with_results(sort.results[number] for number in kept)


def _used_by(ops: Iterable[Op], returns: Iterable[Value]) -> set[Value]:
    return {*returns, *(value for op in ops for value in op.inputs)}
