"""Structured ops, from their indexing maps, iterator types and bodies."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from xdsl.ir.affine import AffineDimExpr, AffineExpr

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.program import walk_all
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.rules import Index, Loop, Rule, Window, rule
from shardwright.core.sharding import Axes
from shardwright.core.sharding.view import Line
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.literals import CONSTANT_TERM, INDEX, linear_coefficients
from shardwright.mlir.dialects.linalg import STRUCTURED
from shardwright.mlir.dialects.structured import Structure, find_accumulations, structure_of
from shardwright.mlir.shard.builder import GridBuilder
from shardwright.mlir.shard.rules.common import Local, others_whole

# The reduction with which a collective does what each combiner does.
_REDUCTIONS = {
    "arith.addf": "sum",
    "arith.addi": "sum",
    "arith.mulf": "product",
    "arith.muli": "product",
    "arith.maximumf": "max",
    "arith.maxsi": "max",
    "arith.minimumf": "min",
    "arith.minsi": "min",
    "arith.andi": "and",
    "arith.ori": "or",
    "arith.xori": "xor",
}
# On one bit, sums wrap around, and true is -1 to a signed comparison.
_REDUCTIONS_OF_I1 = {
    "arith.addi": "xor",
    "arith.muli": "and",
    "arith.andi": "and",
    "arith.ori": "or",
    "arith.xori": "xor",
}
# An element may enter these twice. They serve where no collective does: it knows no sign, and does not skip NaN.
_IDEMPOTENT = {f"arith.{name}" for name in ("maxnumf", "minnumf", "maxui", "minui", "maxsi", "minsi")}


@rule(*sorted(STRUCTURED))
def structured(op: Op) -> list[Rule]:
    """Parallel loops, for nothing or, in a window, for halos. A reduction loop leaves a partial value of the kind that
    the body shows; an unsigned or NaN-skipping extremum gathers one result a device. `linalg.index` stays global."""
    structure = structure_of(op)
    if any(operand.type.kind not in ("tensor", "") for operand in op.operands[: len(structure.maps)]):
        return []
    return [_LoopNest(op, structure).rule()]


class _LoopNest:
    """The loops of one structured op, and how each of them can be split."""

    def __init__(self, op: Op, structure: Structure) -> None:
        self._op = op
        self._structure = structure
        self._shapes = [operand.shape for operand in op.operands[: len(structure.maps)]]
        self._sizes = structure.sizes(self._shapes)
        self._combiners = [accumulation.combiner for accumulation in find_accumulations(structure) or ()]
        reductions = set(map(_reduction_of, self._combiners))
        self._reduction = reductions.pop() if len(reductions) == 1 else None
        is_idempotent = bool(self._combiners) and all(combiner.name in _IDEMPOTENT for combiner in self._combiners)
        self._gathers = is_idempotent and not self._reduction  # each device's result, to combine them itself
        body_ops = (inner for outer in structure.body.ops for inner in walk_all(outer))
        self._counted = {inner.attr("dim") for inner in body_ops if inner.name == "linalg.index"}
        self._loops = self._make_loops()

    def rule(self) -> Rule:
        structure = self._structure
        maps = zip(structure.maps, self._shapes, strict=True)
        indices = [list(map(self._index, exprs, shape)) for exprs, shape in maps]
        reduces = any(structure.reductions)
        return Rule(
            operands=others_whole(self._op, *indices),
            results=indices[structure.ins :],
            local=self._emit,
            once=range(structure.ins, len(indices)),
            flops=float(math.prod(self._sizes) * len(structure.body.ops)) if reduces else 0.0,
            reads=[1] * structure.ins if reduces else (),
        )

    def _make_loops(self) -> list[Loop]:
        whole, windowed = self._restricted_loops()
        output_maps = self._structure.maps[self._structure.ins :]
        can_combine = bool(self._reduction) or self._gathers
        loops = []
        for number, size in enumerate(self._sizes):
            indexes_output = [AffineDimExpr(number) in exprs for exprs in output_maps]
            reduces = self._structure.reductions[number] and can_combine and not any(indexes_output)
            can_split = number not in whole and (reduces or all(indexes_output))
            moves = number in windowed or (reduces and self._gathers)
            loops.append(Loop(size, self._reduction if reduces else None, whole=not can_split, moves=moves))
        return loops

    def _restricted_loops(self) -> tuple[set[int], set[int]]:
        """Return the loops that must stay whole, and those that index an input through a window."""
        # Where a tile of a dynamic loop starts is not known, and `linalg.index` would need that.
        whole = {loop for loop, size in enumerate(self._sizes) if size == DYNAMIC and loop in self._counted}
        windowed: set[int] = set()
        for operand, (exprs, shape) in enumerate(zip(self._structure.maps, self._shapes, strict=True)):
            used = [loop for expr in exprs for loop in expr.used_dims()]
            whole.update(loop for loop in used if used.count(loop) > 1)  # as on a diagonal
            for expr, size in zip(exprs, shape, strict=True):
                if isinstance(expr, AffineDimExpr):
                    continue
                if operand < self._structure.ins and self._window_terms(expr, size):
                    windowed.update(expr.used_dims())
                else:
                    whole.update(expr.used_dims())
        return whole, windowed

    def _window_terms(self, expr: AffineExpr, size: int) -> Mapping[int, int] | None:
        """Return the coefficients of an expression that only moves forward, if all its sizes are static."""
        terms = linear_coefficients(expr)
        if not terms or size == DYNAMIC or any(self._sizes[loop] == DYNAMIC for loop in expr.used_dims()):
            return None
        moves_forward = all(factor > 0 for loop, factor in terms.items() if loop != CONSTANT_TERM)
        return terms if moves_forward and terms.get(CONSTANT_TERM, 0) >= 0 else None

    def _index(self, expr: AffineExpr, size: int) -> Index:
        if isinstance(expr, AffineDimExpr):
            return self._loops[expr.position]
        coefficients = self._window_terms(expr, size)
        if not coefficients or not expr.used_dims():
            return None
        terms = []
        for loop, factor in coefficients.items():
            if loop == CONSTANT_TERM:  # The local op still adds it, so the window must reach that much further.
                terms.append((Loop(factor + 1, whole=True), 1))
            else:
                terms.append((self._loops[loop], factor))
        return Window(tuple(terms), Line.of(range(size)))

    def _emit(self, local: Local) -> Sequence[Value]:
        b = local.b
        op = self._op
        split = {number: axes for number, loop in enumerate(self._loops) if (axes := local.axes(loop))}
        starts = {}
        for number in sorted(self._counted & split.keys()):
            cuts = b.cuts(self._sizes[number], split[number])
            starts[number] = b.by_device(split[number], cuts[:-1])
        regions = [_offset_indices(b, region, starts) for region in op.regions] if starts else op.regions
        results = b.emit(op.name, local.tiles, local.types, op.attrs, regions)
        if op.name == "linalg.fill" and local.tiles[0].dtype == op.result.dtype:
            return [b.mark_known(results[0], local.tiles[0].known)]
        if not self._gathers:
            return results
        output_map = self._structure.maps[-1]
        reduced = sum((axes for number, axes in split.items() if AffineDimExpr(number) not in output_map), ())
        if not reduced:
            return results
        pairs = zip(results, self._combiners, strict=True)
        return [_gather_and_combine(b, result, reduced, combiner) for result, combiner in pairs]


def _reduction_of(combiner: Op) -> str | None:
    table = _REDUCTIONS_OF_I1 if combiner.result.dtype == "i1" else _REDUCTIONS
    return table.get(combiner.name)


def _offset_indices(b: GridBuilder, region: Region, starts: Mapping[int, Extent]) -> Region:
    """Add to each `linalg.index` where this device's part of its loop starts."""
    ops = []
    for op in region.ops:
        if op.name == "linalg.index" and op.attr("dim") in starts:
            own = Value(INDEX)
            ops.append(Op(op.name, (), (own,), op.attrs))
            ops.append(Op("arith.addi", (own, b.constant(starts[op.attr("dim")])), op.results))
        elif op.name in STRUCTURED:  # Its indices are those of its own loops.
            ops.append(op)
        else:
            ops.append(op.with_regions(_offset_indices(b, inner, starts) for inner in op.regions))
    return region.with_ops(ops)


def _binary_body(name: str) -> Callable[..., Value]:
    """Return the body for `GridBuilder.generic` that applies an op to its first two elements."""
    return lambda b, x, y, *_: b.op(name, (x, y), y.type)


def _gather_and_combine(b: GridBuilder, x: Value, axes: Axes, combiner: Op) -> Value:
    """Stack the `x` of all devices along `axes`, and reduce the stack with `combiner`."""
    groups = tuple((0, 1) if dim == 0 else (dim + 1,) for dim in range(x.rank))
    row_type = x.type.with_shape((1, *x.shape))
    extents = [1, *b.extents(x)]
    row = b.emit_value("tensor.expand_shape", row_type, x=x, reassociation=groups, static_output_shape=extents)
    stack = b.collective("all_gather", row, axes, gather_axis=0)
    dims = range(stack.rank)
    return b.generic([stack], x, [dims, dims[1:]], _binary_body(combiner.name))


@rule("linalg.softmax")
def softmax(op: Op) -> list[Rule]:
    """Other dimensions, for nothing; its own for two all-reduces of one number a row."""
    if not op.results:
        return []
    softmax_dim = op.attr("dimension")
    loops = [Loop(size, moves=dim == softmax_dim) for dim, size in enumerate(op.result.shape)]

    def emit(local: Local) -> Sequence[Value]:
        axes = local.axes(loops[softmax_dim])
        if not axes:
            return local.emit()
        x, out = local.tiles
        return [_emit_split_softmax(local.b, x, out, softmax_dim, axes)]

    return [Rule([loops, loops], [loops], emit, reads=(2, 0))]


def _emit_split_softmax(b: GridBuilder, x: Value, out: Value, softmax_dim: int, axes: Axes) -> Value:
    scalar = Type.scalar(out.dtype)
    all_dims = range(x.rank)
    row_dims = [dim for dim in all_dims if dim != softmax_dim]

    def reduce_rows(terms: Value, neutral: float, combiner: str) -> Value:
        init = b.splat(b.constant(neutral, scalar), [b.extents(terms)[dim] for dim in row_dims])
        own = b.generic([terms], init, [all_dims, row_dims], _binary_body(combiner))
        return b.collective("all_reduce", own, axes, _REDUCTIONS[combiner])

    def shifted_exp(inner: GridBuilder, element: Value, maximum: Value, _: Value) -> Value:
        difference = inner.op("arith.subf", (element, maximum), scalar)
        return inner.op("math.exp", (difference,), scalar)

    maps = [all_dims, row_dims, all_dims]
    maxima = reduce_rows(x, -math.inf, "arith.maximumf")
    exponentials = b.generic([x, maxima], out, maps, shifted_exp)
    totals = reduce_rows(exponentials, 0.0, "arith.addf")
    return b.generic([exponentials, totals], out, maps, _binary_body("arith.divf"))
