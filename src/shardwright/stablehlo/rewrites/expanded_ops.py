"""Write an op again with some of its dimensions *expanded*: each replaced by its factors, major first.

A *tie* is a set of dimensions of an op's operands and results that can be expanded together, and only together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardwright.core.ir import Op, Struct, Type, Value
from shardwright.core.ir.types import bits
from shardwright.core.rules import Loop, rules_for
from shardwright.core.sharding.view import Line, View
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rules.elementwise import ELEMENTWISE
from shardwright.stablehlo.rules.indexing import Indexing, signed_index
from shardwright.stablehlo.rules.regions import is_argmax, reduction_of
from shardwright.stablehlo.rules.shapes import find_groups
from shardwright.stablehlo.rules.views import VIEWS, emit_view, view_of

Factors = tuple[int, ...]


class OpDim(NamedTuple):
    """A dimension of one of an op's tensors, which are its operands and then its results."""

    tensor: int
    dim: int


Tie = tuple[OpDim, ...]


class Expansion(NamedTuple):
    """The factors of some dimensions of a tensor whose shape is `original`.

    >>> expansion = Expansion((6, 5), {0: (2, 3)})
    >>> expansion.shape, expansion.dims([1, 0])
    ((2, 3, 5), (2, 0, 1))
    """

    original: tuple[int, ...]
    factors: Mapping[int, Factors]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes(self.original)

    def sizes(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """From a size for each original dimension. Those that are expanded are taken whole."""
        return tuple(factor for dim, size in enumerate(sizes) for factor in self.factors.get(dim, (size,)))

    def start(self, dim: int) -> int:
        """Where an original dimension begins among the new ones."""
        return dim + sum(len(factors) - 1 for other, factors in self.factors.items() if other < dim)

    def dims(self, dims: Iterable[int]) -> tuple[int, ...]:
        """The new dimensions that stand for some original ones."""
        return tuple(new for dim in dims for new in range(self.start(dim), self.start(dim + 1)))


def ties_of(op: Op) -> list[Tie]:
    """Empty for an op that cannot be expanded. Most ties are the loops of the op's rule."""
    if op.name == "stablehlo.reshape":
        groups = find_groups(op.operands[0].shape, op.result.shape)
        return [(OpDim(0, *group.old), OpDim(1, *group.new)) for group in groups if not group.is_reshaped]
    if op.name not in _EXPANDERS or op.attr("constraint"):
        return []
    dims_of: dict[Loop, list[OpDim]] = defaultdict(list)
    for tensor, indices in enumerate(rules_for(op)[0].tensors):
        for dim, index in enumerate(indices):
            if isinstance(index, Loop) and not index.whole:
                dims_of[index].append(OpDim(tensor, dim))
    return [tuple(dims) for loop, dims in dims_of.items() if _can_expand(op, loop, dims)]


def _can_expand(op: Op, loop: Loop, dims: Sequence[OpDim]) -> bool:
    """Where an index names a place along the dimension, only to scatter single elements, or to read just one."""
    if op.name == "stablehlo.reduce":
        return not loop.moves or is_argmax(op.regions[0])
    if op.name in ("stablehlo.gather", "stablehlo.scatter"):
        indexing = Indexing(op)
        indexed = [dim for dim in indexing.indexed if OpDim(0, dim) in dims]
        return not indexed or (not indexing.is_gather and indexed[0] in indexing.collapsed)
    if op.name == "stablehlo.dynamic_slice":
        return op.result.type.size == 1 or not (loop.moves or loop.reduction)
    if op.name == "stablehlo.dynamic_update_slice":
        return op.operands[1].shape[dims[0].dim] == loop.size
    return not loop.moves


def expanded(b: StableHloBuilder, op: Op, expansions: Sequence[Expansion]) -> Op:
    """`op` has its new operands and results already, and gets the attributes for them. `b` takes any other ops."""
    return _EXPANDERS[op.name](b, op, expansions) if op.name in _EXPANDERS else op


def emit_expanded_iota(b: StableHloBuilder, iota: Op, expansion: Expansion) -> Value:
    """Its value is a number with a digit along each factor."""
    shape = expansion.shape
    major, *others = expansion.dims([iota.attr("iota_dimension")])
    if not others:
        return b.iota(shape, major, iota.result.dtype)
    dtype = "i32" if iota.result.type.size < 1 << 31 else "i64"
    position = b.iota(shape, major, dtype)
    for dim in others:
        position = b.add(b.multiply(position, shape[dim]), b.iota(shape, dim, dtype))
    return b.convert(position, iota.result.dtype)


def _unchanged(b: StableHloBuilder, op: Op, expansions: Sequence[Expansion]) -> Op:
    return op


def _broadcast(b: StableHloBuilder, op: Op, expansions: Sequence[Expansion]) -> Op:
    operand, result = expansions
    dims: list[int] = []
    for own, dim in enumerate(op.attr("broadcast_dimensions")):
        dims += result.dims([dim]) if own in operand.factors else [result.start(dim)]
    return op.with_attrs({"broadcast_dimensions": tuple(dims)})


def _transpose(b: StableHloBuilder, op: Op, expansions: Sequence[Expansion]) -> Op:
    return op.with_attrs({"permutation": expansions[0].dims(op.attr("permutation"))})


def _reduce(b: StableHloBuilder, op: Op, expansions: Sequence[Expansion]) -> Op:
    dims = op.attr("dimensions")
    is_reordered = not expansions[0].factors.keys().isdisjoint(dims)
    (body,) = op.regions
    if is_reordered and not reduction_of(body, op.operands[: len(op.results)]):

        def lower_index_first(b: StableHloBuilder, *args: Value) -> list[Value]:
            # Of two NaNs an argmax keeps the left one, and tiles of several dimensions do not meet in order.
            left = args[:2]
            right = args[2:]
            is_in_order = b.compare(left[1], "LE", right[1])
            pairs = zip(left + right, right + left, strict=True)
            return b.inline(body, [b.select(is_in_order, *pair) for pair in pairs])

        op = op.with_regions([b.region([arg.type for arg in body.args], lower_index_first)])
    return op.with_attrs({"dimensions": expansions[0].dims(dims)})


def _dot(b: StableHloBuilder, op: Op, expansions: Sequence[Expansion]) -> Op:
    numbers = op.attr("dot_dimension_numbers")
    sides = {"lhs": expansions[0], "rhs": expansions[1]}
    fields = {name: sides[name[:3]].dims(dims) for name, dims in numbers.fields}
    numbers = numbers.changed(**fields)
    x, y = op.operands
    is_inner_product = op.result.rank == len(numbers.ints("lhs_batching_dimensions"))
    # A matmul adds narrower elements up in a wider type.
    keeps_precision = x.dtype == y.dtype == op.result.dtype and bits(x.dtype) >= 32 and not op.attr("algorithm")
    if is_inner_product and keeps_precision:
        return _as_sum_of_products(b, op, numbers)
    return op.with_attrs({"dot_dimension_numbers": numbers})


def _as_sum_of_products(b: StableHloBuilder, dot: Op, numbers: Struct) -> Op:
    """That fuses with what makes the operands. As a matmul they would be stored, and flattened again on each device."""
    x, y = (
        b.transpose(
            operand, numbers.ints(f"{side}_batching_dimensions") + numbers.ints(f"{side}_contracting_dimensions")
        )
        for side, operand in zip(("lhs", "rhs"), dot.operands, strict=True)
    )
    zero = b.full(0, Type((), x.dtype))
    b.reduce([b.multiply(x, y)], [zero], range(dot.result.rank, x.rank), b.combiner("sum", x.dtype))
    return b.ops.pop().with_results(dot.results)


def _concatenate(b: StableHloBuilder, op: Op, expansions: Sequence[Expansion]) -> Op:
    return op.with_attrs({"dimension": expansions[-1].start(op.attr("dimension"))})


def _view(b: StableHloBuilder, op: Op, expansions: Sequence[Expansion]) -> Op:
    seen = view_of(op, 0)
    factors = expansions[0].factors
    lines: list[Line] = []
    for dim, line in enumerate(seen.lines):
        lines += View.whole(factors[dim]).lines if dim in factors else [line]
    return op.with_attrs({VIEWS: (View(tuple(lines), seen.fill),)})


def _with_expanded_starts(b: StableHloBuilder, op: Op, expansion: Expansion) -> Op:
    """A slice that takes a whole dimension starts at 0 there, whatever it is told."""
    rank = len(expansion.original)
    operands = list(op.operands[:-rank])
    for dim, start in enumerate(op.operands[-rank:]):
        operands += [b.full(0, start.type)] * len(expansion.factors[dim]) if dim in expansion.factors else [start]
    return op.with_operands(operands)


def _dynamic_slice(b: StableHloBuilder, op: Op, expansions: Sequence[Expansion]) -> Op:
    operand = expansions[0]
    if op.result.type.size > 1:
        return _with_expanded_starts(b, op, operand).with_attrs({"slice_sizes": op.result.shape})
    x, *starts = op.operands
    digits: list[Value] = []
    for dim, (start, size) in enumerate(zip(starts, operand.original, strict=True)):
        inside = b.clamp(signed_index(b, start, size), 0, size - 1)
        digits += _unravel(b, inside, operand.factors.get(dim, (size,)))
    element = b.dynamic_slice(x, dict(enumerate(digits)), (1,) * x.rank)
    return Op("stablehlo.reshape", (element,), op.results, location=op.location)


def _unravel(b: StableHloBuilder, index: Value, factors: Factors) -> list[Value]:
    """An index for each factor. If `index` is out of range, so is one of those."""
    digits = []
    for factor in reversed(factors[1:]):
        digits.append(b.binary("remainder", index, factor))
        index = b.binary("divide", index, factor)
    return [index, *reversed(digits)]


def _dynamic_update(b: StableHloBuilder, op: Op, expansions: Sequence[Expansion]) -> Op:
    return _with_expanded_starts(b, op, expansions[0])


def _indexing(b: StableHloBuilder, op: Op, expansions: Sequence[Expansion]) -> Op:
    # Its dimension numbers are still those of the original shapes.
    originals = [Value(value.type.with_shape(expansion.original)) for value, expansion in _paired(op, expansions)]
    dims = Indexing(op.with_operands(originals[: len(op.operands)]).with_results(originals[len(op.operands) :]))
    operand = expansions[0]
    indices = expansions[dims.indices_position]
    block = expansions[-1 if dims.is_gather else len(op.operands) - 1]
    attrs = dims.attrs(
        window=block.dims(dims.window),
        collapsed=operand.dims(dims.collapsed),
        batching=operand.dims(dims.batching),
        indices_batching=indices.dims(dims.indices_batching),
        indexed=operand.dims(dims.indexed),
        vector=indices.start(dims.vector_dim),
    )
    if not operand.factors.keys().isdisjoint(dims.indexed):
        operands = list(op.operands)
        vectors = operands[dims.indices_position]
        operands[dims.indices_position] = _unravel_vectors(b, vectors, indices.start(dims.vector_dim), dims, operand)
        op = op.with_operands(operands)
    if dims.is_gather:
        sizes = operand.sizes(op.attr("slice_sizes"))
        batching = operand.dims(dims.batching)
        attrs["slice_sizes"] = tuple(1 if dim in batching else size for dim, size in enumerate(sizes))
    return op.with_attrs(attrs)


def _unravel_vectors(b: StableHloBuilder, indices: Value, vector_dim: int, dims: Indexing, operand: Expansion) -> Value:
    """Index vectors with a component for each of the operand's new dimensions."""
    indices = signed_index(b, indices, max(operand.original))
    if vector_dim == indices.rank:
        indices = b.reshape(indices, (*indices.shape, 1))
    components: list[Value] = []
    for position, dim in enumerate(dims.indexed):
        one = View.whole(indices.shape).with_line(vector_dim, Line.of(range(position, position + 1)))
        components += _unravel(b, emit_view(b, indices, one), operand.factors.get(dim, (operand.original[dim],)))
    return b.concatenate(components, vector_dim)


def _paired(op: Op, expansions: Sequence[Expansion]) -> Iterable[tuple[Value, Expansion]]:
    return zip(op.operands + op.results, expansions, strict=True)


_EXPANDERS: dict[str, Callable[[StableHloBuilder, Op, Sequence[Expansion]], Op]] = {
    **dict.fromkeys([*ELEMENTWISE, "stablehlo.bitcast_convert", "sw.copy", "sw.place"], _unchanged),
    "stablehlo.broadcast_in_dim": _broadcast,
    "stablehlo.transpose": _transpose,
    "stablehlo.reduce": _reduce,
    "stablehlo.dot_general": _dot,
    "stablehlo.concatenate": _concatenate,
    "sw.view": _view,
    "stablehlo.dynamic_slice": _dynamic_slice,
    "stablehlo.dynamic_update_slice": _dynamic_update,
    "stablehlo.gather": _indexing,
    "stablehlo.scatter": _indexing,
}
