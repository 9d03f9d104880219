"""Merge all-reduces, fold queries of the grid, and drop collectives that move nothing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import everything
from shardwright.mlir.asm.literals import INDEX, make_constant
from shardwright.mlir.dialects.control import symbols
from shardwright.mlir.dialects.shard import COLLECTIVES

# The ops through which an all-reduce of each kind can be pulled.
_COMMUTING = {
    "sum": "arith.addf arith.addi arith.subf arith.subi tosa.add tosa.sub",
    "product": "arith.mulf arith.muli",
    "max": "arith.maximumf arith.maxsi",
    "min": "arith.minimumf arith.minsi",
    "bitwise_and": "arith.andi",
    "bitwise_or": "arith.ori",
    "bitwise_xor": "arith.xori",
}


def simplified(module: Op) -> Op:
    return _Simplifier(module).op(module, {})


class _Simplifier:
    def __init__(self, module: Op) -> None:
        ops = list(everything(module))
        self.uses = Counter(v for op in ops for v in (*op.operands, *(v for r in op.regions for v in r.returns)))
        self.names: dict[Value, Value] = {}

    def op(self, op: Op, named: Mapping[str, Op]) -> Op:
        named = {**named, **symbols(op)} if op.name == "builtin.module" else named
        return op.with_regions(self.region(region, named) for region in op.regions) if op.regions else op

    def region(self, region: Region, named: Mapping[str, Op]) -> Region:
        ops: dict[Op, None] = {}
        reduces: dict[Value, Op] = {}  # all-reduces of this region that have one user
        for op in region.ops:
            op = self.op(op.with_operands(self.names.get(v, v) for v in op.operands), named)
            shape = named[op.attr("grid")].attr("shape") if op.name.startswith("shard.") and op.attr("grid") else ()
            if op.name in COLLECTIVES and _moves_nothing(op, shape):
                self.names[op.result] = x = op.operands[0]
                self.uses[x] += self.uses[op.result] - 1
                reduces.pop(x, None) if self.uses[x] > 1 else None
                continue
            gone, made = _merged(op, reduces) or ((), _folded(op, shape))
            for old in gone:
                del ops[old]
            ops.update(dict.fromkeys(made))
            op = made[-1]
            if op.name == "shard.all_reduce" and self.uses[op.result] == 1 and op.result.type == op.operands[0].type:
                reduces |= {op.result: op} if op.result.type.kind == "tensor" else {}
        return Region(region.args, tuple(ops), tuple(self.names.get(v, v) for v in region.returns))


def _moves_nothing(op: Op, shape: tuple[int | None, ...]) -> bool:
    if op.name in ("shard.send", "shard.recv", "shard.shift") or op.result.type != op.operands[0].type:
        return False
    if op.name == "shard.update_halo":
        return all(size == 0 for size in op.attr("static_halo_sizes", ()))
    return op.result.type.kind == "tensor" and math.prod(shape[axis] or 0 for axis in op.attr("grid_axes", ())) == 1


def _folded(op: Op, shape: tuple[int | None, ...]) -> list[Op]:
    if op.name not in ("shard.grid_shape", "shard.process_multi_index"):
        return [op]
    ops, rest = [], {}
    for axis, result in zip(op.attr("axes") or range(len(shape)), op.results, strict=True):
        known = shape[axis] if op.name == "shard.grid_shape" else 0 if shape[axis] == 1 else None
        if known is None:
            rest[axis] = result
        else:
            ops.append(Op("arith.constant", (), (result,), (("value", make_constant(known, INDEX)),), (), op.location))
    left = Op(op.name, (), tuple(rest.values()), op.attrs_with(axes=tuple(rest)), (), op.location)
    return ops + [left] * bool(rest) if ops else [op]


def _merged(op: Op, reduces: Mapping[Value, Op]) -> tuple[list[Op], list[Op]] | None:
    """The all-reduces that `op` takes, and what stands for them and it."""
    found = [reduces[v] for v in op.operands if v in reduces]
    if not found or len(found) != len(op.operands):
        return None
    first, kind, axes = found[0], found[0].attr("reduction", "sum"), found[0].attr("grid_axes", ())
    sources = tuple(inner.operands[0] for inner in found)
    if op.name in _COMMUTING.get(kind, "").split():
        if len({(o.attr("grid"), o.attr("reduction", "sum"), frozenset(o.attr("grid_axes", ()))) for o in found}) > 1:
            return None
        part = Value(op.result.type)
        local = Op(op.name, sources, (part,), op.attrs_with(overflowFlags=None), (), op.location)
        return found, [local, Op(first.name, (part,), op.results, first.attrs, (), op.location)]
    if op.attr("grid") != first.attr("grid") or kind not in _COMMUTING:
        return None
    own = op.attr("grid_axes", ())
    if op.name == first.name and op.attr("reduction", "sum") == kind and set(own).isdisjoint(axes):
        if op.result.type == first.result.type:
            return found, [Op(op.name, sources, op.results, op.attrs_with(grid_axes=axes + own), (), op.location)]
    elif op.name == "shard.all_slice" and set(own) == set(axes):
        attrs = first.attrs_with(grid_axes=own, scatter_axis=op.attr("slice_axis"))
        return found, [Op("shard.reduce_scatter", sources, op.results, attrs, (), op.location)]
    return None
