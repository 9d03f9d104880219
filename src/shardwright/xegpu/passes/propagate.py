"""Spread one level of the layouts through a kernel's rules, backward and forward, from the ops that state theirs.

Where nothing is stated, dpas, stores and loads get the hardware's own layouts, in that order. A value that is left
without one is whole in every owner.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardwright.core.ir import Op, Value
from shardwright.core.ir.program import everything
from shardwright.mlir.dialects.scf import SCF, flows
from shardwright.xegpu import chips
from shardwright.xegpu.descriptors import chunk_of, descriptor_of, width
from shardwright.xegpu.kernel import RESULT, moved_value
from shardwright.xegpu.layout import LEVELS, Layout
from shardwright.xegpu.levels import Shape, native
from shardwright.xegpu.passes.rules import rule_of

BLOCKS = ("xegpu.load_nd", "xegpu.store_nd", "xegpu.prefetch_nd", "xegpu.load_matrix", "xegpu.store_matrix")
GATHERS = ("xegpu.load", "xegpu.store", "xegpu.prefetch", "xegpu.atomic_rmw")
DPAS = ("layout_a", "layout_b", "layout_cd")
# A vector, and what indexes its dimensions. The layouts of the vectors in one tie follow from each other.
Tie = list[tuple[Value, Sequence[Any]]]


class _Packed(NamedTuple):
    """A dimension of one side of a bitcast."""

    size: int


def rearranged(layout: Layout, dims: Sequence[int | None], shape: Shape = ()) -> Layout:
    """Dimension i is the fields' `dims[i]`, or a new one of `shape[i]` that is not split. The rest is sliced away."""
    rank = layout.rank + len(layout.sliced)
    every, new = [*dims, *(d for d in range(rank) if d not in dims)], [i for i, d in enumerate(dims) if d is None]
    if not new and list(dims) == sorted(filter(lambda d: d is not None, dims)):  # type: ignore[type-var]
        return replace(layout, sliced=tuple(every[len(dims) :]))  # type: ignore[arg-type]
    changes: dict[str, Any] = {"sliced": tuple(range(len(dims), len(every)))}
    for name in ("sg_layout", "sg_data", "inst_data", "lane_layout", "lane_data"):
        if old := getattr(layout, name):
            fresh = shape if name in ("sg_data", "inst_data") else (1,) * len(dims)
            changes[name] = [fresh[i] if d is None else old[d] for i, d in enumerate(every)]
    order = [every.index(d) for d in layout.order or reversed(range(rank))] + new
    spread = [
        d for d in order if any(changes.get(name, [1] * len(every))[d] > 1 for name in ("sg_layout", "lane_layout"))
    ]
    return replace(layout, **changes, order=() if spread == sorted(spread, reverse=True) else tuple(order))


def transposed(layout: Layout, order: Sequence[int]) -> Layout:
    return rearranged(layout, [layout.dims[d] for d in order])


def carried(layout: Layout, source: Sequence[Any], target: Sequence[Any], shape: Shape) -> Layout:
    """From one vector of an op to another. A dimension that only the target has takes over one that it lacks."""
    if isinstance(source[-1], _Packed):
        last, old, new = layout.dims[-1], source[-1].size, target[-1].size
        blocks = {name: enumerate(getattr(layout, name)) for _, name in LEVELS.values()}
        scaled: Any = {k: [max(n * new // old, 1) if d == last else n for d, n in own] for k, own in blocks.items()}
        return replace(layout, **scaled)
    dims = [layout.dims[source.index(index)] if index and index in source else None for index in target]
    spare = [d for d in range(layout.rank + len(layout.sliced)) if d not in dims]
    spare = spare[max(len(spare) - dims.count(None), 0) :]
    return rearranged(layout, [d if d is not None or not spare else spare.pop(0) for d in dims], shape)


def stated(op: Op) -> list[tuple[Value, Layout]]:
    """The layouts that an op gives its operands and its result."""
    found: list[tuple[Value, Any]]
    found = [(op.results[0], Layout.parse(op.attr(RESULT)))] if op.attr(RESULT) and op.results else []
    if op.name == "xegpu.dpas":
        pairs = zip((*op.operands[:2], op.result, *op.operands[2:]), map(op.attr, (*DPAS, DPAS[2])), strict=False)
        found = [*pairs, *found]
    elif op.name == "xegpu.convert_layout":
        found = [(op.operands[0], op.attr("input_layout")), (op.result, op.attr("target_layout"))]
    elif op.name in BLOCKS + GATHERS and (value := moved_value(op)):
        own = descriptor_of(op)
        found = [(value, op.attr("layout")), *found, (value, own.layout if own and not op.attr("transpose") else None)]
    return [(value, layout) for value, layout in found if layout and layout.rank == value.rank > 0]


def ties(op: Op, makers: dict[Value, Op]) -> Iterator[Tie]:
    def alike(values: Sequence[Value]) -> Tie:
        loops: list[Any] = [object() for _ in range(max(v.rank for v in values))]
        return [(value, loops[: value.rank]) for value in values]

    if op.name in SCF:
        yield from map(alike, flows(op))
    elif op.name in GATHERS:
        values = [*op.results, *op.operands, *makers.get(op.operands[0], op).operands[1:] * (op.name == GATHERS[3])]
        yield alike([v for v in values if v.type.kind == "vector"] or op.operands[:1])
    elif op.name == "vector.bitcast":
        yield [(value, list(map(_Packed, value.shape))) for value in (op.result, *op.operands)]
    elif op.name == "xegpu.dpas":
        yield alike((op.result, *op.operands[2:]))
    elif op.name != "xegpu.convert_layout" and (rule := rule_of(op)).loops + tuple(filter(None, rule.indices)):
        yield list(zip(op.results + op.operands, (*rule.results, *rule.operands), strict=True))


def _default(value: Value, level: str, lanes: int, role: str) -> Layout | None:
    shape, packing = value.shape, max(32 // (width(value.dtype) or 32), 1)
    if role in DPAS:
        k, rows = chips.depth(value.dtype), math.gcd(shape[0], chips.ROWS) if shape[0] > chips.ROWS else shape[0]
        block: Shape = {"layout_a": (rows, k), "layout_b": (k, lanes), "layout_cd": (rows, lanes)}[role]
    elif role == "chunks":
        block = (*[1] * (len(shape) - 2), lanes, shape[-1])
    else:
        block = (*(math.gcd(n, chips.ROWS) for n in shape[:-1]), min(shape[-1], lanes))
    if any(size % n for size, n in zip(shape, block, strict=True)) or not (
        own := native(block, lanes) or role == "chunks"
    ):
        return None
    if level == "inst":
        return Layout(inst_data=block)
    if role == "chunks":
        return Layout(lane_layout=(*block[:-1], 1), lane_data=(*[1] * (len(shape) - 1), math.gcd(packing, shape[-1])))
    assert not isinstance(own, bool)
    return Layout(
        lane_layout=tuple(c.axis.size for c in own.cuts), lane_data=(packing, 1) if role == "layout_b" else own.block
    )


def defaults(op: Op, level: str, lanes: int) -> list[tuple[Value, Layout]]:
    if op.name == "xegpu.dpas":
        roles = list(zip((*op.operands[:2], op.result), DPAS, strict=True))
    else:
        value = moved_value(op) if op.name in BLOCKS + GATHERS else None
        roles = [(value, "chunks" if op.name in GATHERS and chunk_of(op) > 1 else "")] if value and value.rank else []
    return [(value, layout) for value, role in roles if (layout := _default(value, level, lanes, role))]


def infer(function: Op, level: str, lanes: int | None = None) -> dict[Value, Layout]:
    """With `lanes`, the hardware's layouts fill in."""
    ops = list(everything(function))
    makers = {result: op for op in ops for result in op.results}
    found: dict[Value, Layout] = {}
    tied: dict[Value, list[Tie]] = {}
    for tie in (tie for op in reversed(ops) for tie in ties(op, makers)):
        vectors = [pair for pair in tie if pair[0].type.kind == "vector" and pair[0].rank]
        for value, _ in vectors:
            tied.setdefault(value, []).append(vectors)

    def spread(anchors: Sequence[tuple[Value, Layout]]) -> None:
        pending = [value for value, layout in anchors if value not in found and found.setdefault(value, layout)]
        # What is only broadcast says little about its result, so that step waits for all others.
        late: list[tuple[Value, Layout]] = []
        while pending or late:
            for value in pending:
                for tie in tied.get(value, ()):
                    own = next(indices for other, indices in tie if other is value)
                    for other, indices in (pair for pair in tie if pair[0] not in found):
                        layout = carried(_explicit(found[value], value.shape), own, indices, other.shape)
                        if other.type.size > value.type.size:
                            late.append((other, layout))
                        else:
                            found[other] = layout
                            pending.append(other)
            value, layout = late.pop(0) if late else (pending[0], found[pending[0]])
            pending = [value] if value not in found and found.setdefault(value, layout) else []

    said = [(value not in op.results, value, own) for op in ops for value, own in stated(op) if own.has(level)]
    spread([(value, layout) for _, value, layout in sorted(said, key=lambda row: row[0])])
    for stage in ("dpas", "store", "") if lanes else ():
        for op in (op for op in reversed(ops) if stage in op.name):
            spread(defaults(op, level, lanes or 1))
    return found


def _explicit(layout: Layout, shape: Shape) -> Layout:
    """sg_data by default depends on the shape."""
    if layout.sg_data or not layout.sg_layout:
        return layout
    blocks = dict(zip(layout.dims, layout.level("subgroup", shape).block, strict=True))
    return replace(layout, sg_data=tuple(blocks.get(d, 1) for d in range(len(layout.sg_layout))))


def merged(old: Layout | None, new: Layout | None, level: str) -> Layout | None:
    """`old`, with the fields of one level from `new` if it lacks them."""
    if not old or not new or old.has(level) or (old.sliced, old.rank) != (new.sliced, new.rank):
        return old or new
    order = old.order if old.sg_layout or old.lane_layout else new.order * (level != "inst")
    return replace(old, **{name: getattr(new, name) for name in LEVELS[level] if name}, order=order)
