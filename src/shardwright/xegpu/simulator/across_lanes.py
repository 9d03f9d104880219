"""The ops for which all lanes of a subgroup come together. Each gets every lane's operands, and gives their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.types import is_float
from shardwright.mlir.asm.literals import numpy_type
from shardwright.xegpu.lane_groups import clusters_of, dpas_a_table
from shardwright.xegpu.simulator.values import combine

ByLane = Sequence[Sequence[np.ndarray]]


def _multiply(a: np.ndarray, b: np.ndarray, accumulators: Sequence[np.ndarray], dtype: str) -> np.ndarray:
    """Sums are taken in a wide type, and rounded once."""
    wide = "i8"
    if is_float(dtype):
        wide = "f8" if dtype == "f64" else "f4"
    total = a.astype(wide) @ b.astype(wide)
    for accumulator in accumulators:
        total = total + accumulator.astype(wide)
    return total.astype(numpy_type(dtype))


def _unpack(b: np.ndarray) -> np.ndarray:
    return b if b.ndim == 2 else b.swapaxes(1, 2).reshape(-1, b.shape[1])


def _dpas(op: Op, operands: ByLane) -> ByLane:
    result = op.result
    lanes = len(operands)
    has_whole_matrices = result.rank == 2 and (lanes == 1 or result.shape[1] > 1)
    if has_whole_matrices:
        return [[_multiply(a, _unpack(b), accumulators, result.dtype)] for a, b, *accumulators in operands]

    # Each lane has one column of B and of the result, and its share of A.
    a_shares, b_columns, *accumulators = map(_stack_flat, zip(*operands, strict=True))
    rows = result.type.size
    depth = b_columns.shape[1]
    a = np.empty(rows * depth, a_shares.dtype)
    a[dpas_a_table(rows, depth, lanes, a_shares.shape[1])] = a_shares
    product = _multiply(a.reshape(rows, depth), b_columns.T, [columns.T for columns in accumulators], result.dtype)
    return [[column.reshape(result.shape)] for column in product.T]


def _stack_flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack([np.ravel(array) for array in arrays])


def _shuffle(op: Op, operands: ByLane) -> ByLane:
    values = [x for x, _, _ in operands]
    results = []
    for lane, (x, offset, width) in enumerate(operands):
        step = int(offset)
        other = {"xor": lane ^ step, "up": lane - step, "down": lane + step, "idx": step}[op.attr("mode")]
        valid = 0 <= other < min(int(width), len(values))
        results.append([values[other] if valid else x, np.asarray(valid)])
    return results


def _subgroup_reduce(op: Op, operands: ByLane) -> ByLane:
    values = [x for (x,) in operands]
    clusters = clusters_of(op, len(values))
    step = partial(combine, op.attr("op"), op.result.dtype)
    return [[reduce(step, [values[other] for other in clusters.members(lane)])] for lane in range(len(values))]


ACROSS_LANES: dict[str, Callable[[Op, ByLane], ByLane]] = {
    "xegpu.dpas": _dpas,
    "gpu.shuffle": _shuffle,
    "gpu.subgroup_reduce": _subgroup_reduce,
}
