"""Merge all-reduces, turn queries of the grid into constants, and drop collectives that move nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import walk_all
from shardwright.mlir.asm.literals import INDEX, make_constant
from shardwright.mlir.dialects.control import symbols
from shardwright.mlir.dialects.shard import COLLECTIVES

GridShape = Sequence[int | None]

# The ops through which an all-reduce of each kind can be pulled.
_COMMUTING = {
    "sum": ("arith.addf", "arith.addi", "arith.subf", "arith.subi", "tosa.add", "tosa.sub"),
    "product": ("arith.mulf", "arith.muli"),
    "max": ("arith.maximumf", "arith.maxsi"),
    "min": ("arith.minimumf", "arith.minsi"),
    "bitwise_and": ("arith.andi",),
    "bitwise_or": ("arith.ori",),
    "bitwise_xor": ("arith.xori",),
}


def simplify_module(module: Op) -> Op:
    return _Simplifier(module).simplify_regions(module, {})


class _Simplifier:
    def __init__(self, module: Op) -> None:
        self._replacements: dict[Value, Value] = {}
        self._use_counts: Counter[Value] = Counter()
        for op in walk_all(module):
            self._use_counts.update(op.operands)
            for region in op.regions:
                self._use_counts.update(region.returns)

    def simplify_regions(self, op: Op, visible: Mapping[str, Op]) -> Op:
        """`visible` has the symbols of the modules around `op`."""
        if not op.regions:
            return op
        if op.name == "builtin.module":
            visible = {**visible, **symbols(op)}
        return op.with_regions(self._simplify_region(region, visible) for region in op.regions)

    def _simplify_region(self, region: Region, visible: Mapping[str, Op]) -> Region:
        ops: dict[Op, None] = {}  # an ordered set, as a merged all-reduce leaves it again
        mergeable: dict[Value, Op] = {}  # the all-reduces of this region that have one user
        for op in region.ops:
            op = self.simplify_regions(op.with_operands(self._replace(op.operands)), visible)
            grid = _grid_shape(op, visible)
            if op.name in COLLECTIVES and _moves_nothing(op, grid):
                x = op.operands[0]
                self._replacements[op.result] = x
                self._use_counts[x] += self._use_counts[op.result] - 1
                if self._use_counts[x] > 1:
                    mergeable.pop(x, None)
                continue
            new_ops = _merge_with_all_reduces(op, mergeable)
            if new_ops:
                for operand in op.operands:
                    del ops[mergeable[operand]]
            else:
                new_ops = _evaluate_query(op, grid)
            ops.update(dict.fromkeys(new_ops))
            last = new_ops[-1]
            if last.name == "shard.all_reduce" and self._use_counts[last.result] == 1 and _keeps_tensor_type(last):
                mergeable[last.result] = last
        return Region(region.args, tuple(ops), self._replace(region.returns))

    def _replace(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple([self._replacements.get(value, value) for value in values])


def _grid_shape(op: Op, visible: Mapping[str, Op]) -> GridShape:
    if op.name.startswith("shard.") and op.attr("grid"):
        return visible[op.attr("grid")].attr("shape")
    return ()


def _keeps_tensor_type(op: Op) -> bool:
    return op.result.type == op.operands[0].type and op.result.type.kind == "tensor"


def _moves_nothing(op: Op, grid: GridShape) -> bool:
    if op.name in ("shard.send", "shard.recv", "shard.shift"):
        return False
    if op.name == "shard.update_halo":
        has_no_halos = all(size == 0 for size in op.attr("static_halo_sizes", ()))
        return has_no_halos and op.result.type == op.operands[0].type
    return _keeps_tensor_type(op) and all(grid[axis] == 1 for axis in _axes(op))


def _evaluate_query(op: Op, grid: GridShape) -> list[Op]:
    """Return constants for what is known of a query of the grid, and a query for the rest. Any other op stays."""
    if op.name not in ("shard.grid_shape", "shard.process_multi_index"):
        return [op]
    ops = []
    unknown = {}
    for axis, result in zip(op.attr("axes") or range(len(grid)), op.results, strict=True):
        known = grid[axis]
        if op.name == "shard.process_multi_index":
            known = 0 if grid[axis] == 1 else None
        if known is None:
            unknown[axis] = result
        else:
            ops.append(Op("arith.constant", (), (result,), (("value", make_constant(known, INDEX)),), (), op.location))
    if not ops:
        return [op]
    if unknown:
        ops.append(op.with_results(unknown.values()).with_attrs({"axes": tuple(unknown)}))
    return ops


def _axes(collective: Op) -> tuple[int, ...]:
    return collective.attr("grid_axes", ())


def _reduction(collective: Op) -> str:
    return collective.attr("reduction", "sum")


def _merge_with_all_reduces(op: Op, mergeable: Mapping[Value, Op]) -> list[Op]:
    """Return the ops that stand for `op` and for the all-reduces that give all its operands, or none."""
    if not op.operands or not all(operand in mergeable for operand in op.operands):
        return []
    all_reduces = [mergeable[operand] for operand in op.operands]
    first = all_reduces[0]
    if _reduction(first) not in _COMMUTING:
        return []
    if op.name in _COMMUTING[_reduction(first)]:
        return _reduce_afterwards(op, all_reduces)
    if op.attr("grid") != first.attr("grid"):
        return []
    if op.name == "shard.all_slice" and set(_axes(op)) == set(_axes(first)):
        attrs = first.attrs_with(grid_axes=_axes(op), scatter_axis=op.attr("slice_axis"))
        return [Op("shard.reduce_scatter", first.operands, op.results, attrs, (), op.location)]
    is_alike = op.name == first.name and _reduction(op) == _reduction(first) and _keeps_tensor_type(op)
    if is_alike and set(_axes(op)).isdisjoint(_axes(first)):
        return [op.with_operands(first.operands).with_attrs({"grid_axes": _axes(first) + _axes(op)})]
    return []


def _reduce_afterwards(op: Op, all_reduces: Sequence[Op]) -> list[Op]:
    """Run `op` on the terms, and reduce once, if the all-reduces are alike."""
    kinds = {(each.attr("grid"), _reduction(each), frozenset(_axes(each))) for each in all_reduces}
    if len(kinds) > 1:
        return []
    terms = tuple(each.operands[0] for each in all_reduces)
    partial = Value(op.result.type)
    # The terms may overflow where their totals do not.
    on_terms = Op(op.name, terms, (partial,), op.attrs_with(overflowFlags=None), (), op.location)
    return [on_terms, Op("shard.all_reduce", (partial,), op.results, all_reduces[0].attrs, (), op.location)]
