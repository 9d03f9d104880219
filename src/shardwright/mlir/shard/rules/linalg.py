"""Structured ops, from their indexing maps, iterator types and bodies."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.ir.affine import AffineDimExpr, AffineExpr

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.program import everything
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.rules import Index, Loop, Rule, Window, rule
from shardwright.core.sharding import Axes
from shardwright.core.sharding.view import Line
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.literals import INDEX, linear_coefficients
from shardwright.mlir.dialects.linalg import STRUCTURED
from shardwright.mlir.dialects.structured import Structure, find_accumulations, structure_of
from shardwright.mlir.shard.builder import GridBuilder
from shardwright.mlir.shard.rules.common import Local, and_whole

_KINDS = {
    **{"arith.addf": "sum", "arith.addi": "sum", "arith.mulf": "product", "arith.muli": "product"},
    **{"arith.maximumf": "max", "arith.maxsi": "max", "arith.minimumf": "min", "arith.minsi": "min"},
    **{"arith.andi": "and", "arith.ori": "or", "arith.xori": "xor"},
}
# No collective reduces as these do: it knows no sign, and does not skip NaN. An element may enter them twice.
_REPEATABLE = {f"arith.{name}" for name in ("maxnumf", "minnumf", "maxui", "minui", "maxsi", "minsi")}


def _kind(combiner: Op) -> str | None:
    if combiner.result.dtype == "i1":
        return {"sum": "xor", "product": "and", "max": None, "min": None}.get(
            kind := _KINDS.get(combiner.name, ""), kind
        )
    return _KINDS.get(combiner.name)


def _used(expr: AffineExpr) -> list[int]:
    return list(expr.used_dims())


def _is_window(expr: AffineExpr, size: int, sizes: Sequence[int]) -> bool:
    terms = linear_coefficients(expr)
    known = DYNAMIC not in (size, *(sizes[d] for d in _used(expr)))
    return bool(terms) and known and all(c > 0 or (d < 0 and c == 0) for d, c in (terms or {}).items())


@rule(*sorted(STRUCTURED))
def structured(op: Op) -> list[Rule]:
    """Parallel loops, for nothing or, in a window, for halos. A reduction loop leaves a partial value of the kind that
    the body shows; an unsigned or NaN-skipping extremum gathers one result a device. `linalg.index` stays global."""
    found = structure_of(op)
    shapes, first = [v.shape for v in op.operands[: len(found.maps)]], len(found.maps) - found.outs
    if any(v.type.kind not in ("tensor", "") for v in op.operands[: len(shapes)]):
        return []
    sizes, combining = found.sizes(shapes), [combiner for combiner, _ in find_accumulations(found) or ()]
    kinds = set(map(_kind, combining))
    kind = kinds.pop() if len(kinds) == 1 else None
    gathers = bool(combining) and not kind and all(combiner.name in _REPEATABLE for combiner in combining)
    counted = {o.attr("dim") for inner in found.body.ops for o in everything(inner) if o.name == "linalg.index"}
    whole, windowed = {d for d in counted if d < len(sizes) and sizes[d] == DYNAMIC}, set[int]()
    for i, (exprs, shape) in enumerate(zip(found.maps, shapes, strict=True)):
        used = [d for expr in exprs for d in _used(expr)]
        whole.update(d for d in used if used.count(d) > 1)
        for expr, size in zip(exprs, shape, strict=True):
            if not isinstance(expr, AffineDimExpr):
                (windowed if i < first and _is_window(expr, size, sizes) else whole).update(_used(expr))
    loops = []
    for d, size in enumerate(sizes):
        written = [AffineDimExpr(d) in exprs for exprs in found.maps[first:]]
        reduces = found.reductions[d] and not any(written) and bool(kind or gathers)
        moves, unsplit = d in windowed or (reduces and gathers), d in whole or not (all(written) or reduces)
        loops.append(Loop(size, kind if reduces else None, whole=unsplit, moves=moves))

    def index(expr: AffineExpr, size: int) -> Index:
        if isinstance(expr, AffineDimExpr):
            return loops[expr.position]
        if not _used(expr) or not _is_window(expr, size, sizes):
            return None
        terms = [
            (loops[d], c) if d >= 0 else (Loop(c + 1, whole=True), 1)
            for d, c in (linear_coefficients(expr) or {}).items()
        ]
        return Window(tuple(terms), Line.of(range(size)))

    def on_tiles(local: Local) -> Sequence[Value]:
        b, split = local.b, {d: axes for d, loop in enumerate(loops) if (axes := local.axes(loop))}
        offsets = {d: b.by_device(split[d], b.cuts(sizes[d], split[d])[:-1]) for d in sorted(counted & split.keys())}
        regions = [_offset(b, region, offsets) for region in op.regions] if offsets else op.regions
        results = b.emit(op.name, local.tiles, local.types, op.attrs, regions)
        if op.name == "linalg.fill" and local.tiles[0].dtype == op.result.dtype:
            return [b.knowing(results[0], local.tiles[0].known)]
        reduced = sum((axes for d, axes in split.items() if AffineDimExpr(d) not in found.maps[-1]), ())
        return (
            [_combined(b, x, reduced, c) for x, c in zip(results, combining, strict=True)]
            if gathers and reduced
            else results
        )

    indices = [list(map(index, exprs, shape)) for exprs, shape in zip(found.maps, shapes, strict=True)]
    return [
        Rule(and_whole(op, *indices), indices[first:], on_tiles, once=range(first, len(shapes)), **_work(found, sizes))
    ]


def _work(found: Structure, sizes: Sequence[int]) -> dict[str, Any]:
    if not any(found.reductions):
        return {}
    return {"flops": float(math.prod(sizes) * len(found.body.ops)), "reads": [1] * (len(found.maps) - found.outs)}


def _offset(b: GridBuilder, region: Region, offsets: Mapping[int, Extent]) -> Region:
    ops = []
    for op in region.ops:
        if op.name == "linalg.index" and op.attr("dim") in offsets:
            own = Value(INDEX)
            ops.append(Op(op.name, (), (own,), op.attrs))
            ops.append(Op("arith.addi", (own, b.constant(offsets[op.attr("dim")])), op.results))
        else:
            ops.append(op if op.name in STRUCTURED else op.with_regions(_offset(b, r, offsets) for r in op.regions))
    return Region(region.args, tuple(ops), region.returns)


def _combined(b: GridBuilder, x: Value, axes: Axes, combiner: Op) -> Value:
    groups = tuple((0, 1) if d == 0 else (d + 1,) for d in range(x.rank))
    fields = {"reassociation": groups, "static_output_shape": [1, *b.extents(x)]}
    row = b.emit_value("tensor.expand_shape", x.type.with_shape((1, *x.shape)), x=x, **fields)
    rows, dims = b.collective("all_gather", row, axes, gather_axis=0), range(x.rank + 1)
    return b.generic([rows], x, [dims, dims[1:]], lambda b, y, z: b.op(combiner.name, (y, z), z.type))


@rule("linalg.softmax")
def softmax(op: Op) -> list[Rule]:
    """Other dimensions, for nothing; its own for two all-reduces of one number a row."""
    if not op.results:
        return []
    dim, scalar = op.attr("dimension"), Type.scalar(op.result.dtype)
    loops = [Loop(size, moves=d == dim) for d, size in enumerate(op.result.shape)]

    def in_steps(local: Local) -> Sequence[Value]:
        b, (x, out), axes, every = local.b, local.tiles, local.axes(loops[dim]), range(len(loops))
        if not axes:
            return local.emit()
        row = [d for d in every if d != dim]

        def reduced(x: Value, start: float, name: str, kind: str) -> Value:
            init = b.repeated(b.constant(start, scalar), [b.extents(x)[d] for d in row])
            part = b.generic([x], init, [every, row], lambda b, y, z: b.op(name, (y, z), scalar))
            return b.collective("all_reduce", part, axes, kind)

        def exponential(b: GridBuilder, y: Value, top: Value, _: Value) -> Value:
            return b.op("math.exp", (b.op("arith.subf", (y, top), scalar),), scalar)

        e = b.generic([x, reduced(x, -math.inf, "arith.maximumf", "max")], out, [every, row, every], exponential)
        total = reduced(e, 0.0, "arith.addf", "sum")
        return [b.generic([e, total], out, [every, row, every], lambda b, y, z, _: b.op("arith.divf", (y, z), scalar))]

    return [Rule([loops, loops], [loops], in_steps, reads=(2, 0))]
