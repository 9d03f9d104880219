"""Ops across the lanes of a subgroup.

dpas is shuffles and multiply-adds. Where A was loaded from a buffer that never changes, each lane reads it from there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.types import is_float
from shardwright.mlir.asm.places import require
from shardwright.xegpu.lane_groups import clusters_of, dpas_a_table
from shardwright.xegpu.opencl.scalars import c_type, rounded
from shardwright.xegpu.opencl.terms import Term, as_term, scalar_array, term_array
from shardwright.xegpu.opencl.vectors import emit_combination
from shardwright.xegpu.opencl.writer import CodeWriter

ACROSS_LANES = ("xegpu.dpas", "gpu.shuffle", "gpu.subgroup_reduce")
_SHUFFLE_PREFIXES = {"xor": "lane ^", "up": "lane -", "down": "lane +", "idx": ""}


class AcrossLanesWriter:
    """`rereaders` says of some terms how to read from memory what they are in a given lane."""

    def __init__(self, code: CodeWriter, rereaders: Mapping[Term, Callable[[int], str]]) -> None:
        self._code = code
        self._rereaders = rereaders
        self._turns: dict[Term, int] = {}  # how long the chain of multiply-adds is that leads to a sum

    def emit(self, op: Op, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        require(not self._code.lanes_may_diverge, "only some lanes get here. It needs all.")
        if op.name == "xegpu.dpas":
            return [self._dpas(op, *operands)]
        if op.name == "gpu.shuffle":
            return self._shuffle(op, *operands)
        return [self._subgroup_reduce(op, *operands)]

    def _dpas(self, op: Op, a: np.ndarray, b: np.ndarray, accumulator: np.ndarray | None = None) -> np.ndarray:
        """Each lane has one column of B and of the result, and needs all of A."""
        dtype = op.result.dtype
        rows = op.result.type.size
        depth = b.size
        table = dpas_a_table(rows, depth, self._code.lanes, a.size)
        lanes, slots = np.divmod(np.argsort(table.ravel()).reshape(rows, depth), a.size)
        sums = [Term("0")] * rows if accumulator is None else list(accumulator.flat)
        for k, i in np.ndindex(depth, rows):
            sums[i] = self._multiply_add(dtype, a.item(slots[i, k]), int(lanes[i, k]), b.item(k), sums[i])
        return term_array([self._round(total, dtype) for total in sums], op.result.shape)

    def _multiply_add(self, dtype: str, x: Term, lane: int, y: Term, total: Term) -> Term:
        """`total`, plus the product of the `x` of that lane and this lane's `y`."""
        reread = self._rereaders.get(x)
        theirs = reread(lane) if reread else f"sub_group_broadcast({x}, {lane})"
        type = c_type(dtype)
        if is_float(dtype):
            text = f"fma(({type}){theirs}, ({type}){y}, ({type}){total})"
        else:
            text = f"{total} + ({type}){theirs} * {y}"
        turn = 1 + max(self._turns.get(term, 0) for term in (total, x, y))
        result = self._code.let_in_turn(turn, dtype, text)
        self._turns[result] = turn
        return result

    def _round(self, x: Term, dtype: str) -> Term:
        text = rounded(x.text, dtype)
        return x if text == x.text else self._code.let(dtype, text)

    def _from_lane(self, x: np.ndarray, dtype: str, lane: Term | str) -> np.ndarray:
        elements = [self._code.let(dtype, f"sub_group_shuffle({element}, (uint)({lane}))") for element in x.flat]
        return term_array(elements, x.shape)

    def _shuffle(self, op: Op, x: np.ndarray, offset: np.ndarray, width: np.ndarray) -> list[np.ndarray]:
        code = self._code
        other = code.let("index", f"{_SHUFFLE_PREFIXES[op.attr('mode')]} {as_term(offset)}")
        valid = code.let("i1", f"{other} >= 0 && {other} < {as_term(width)} && {other} < {code.lanes}")
        return [self._from_lane(x, op.operands[0].dtype, f"{valid} ? {other} : lane"), scalar_array(valid)]

    def _subgroup_reduce(self, op: Op, x: np.ndarray) -> np.ndarray:
        dtype = op.result.dtype
        members = clusters_of(op, self._code.lanes).members(self._code.lane)
        return emit_combination(self._code, op.attr("op"), dtype, (self._from_lane(x, dtype, lane) for lane in members))
