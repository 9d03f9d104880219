"""Which dimensions of a vector op's operands and result correspond, as a `Rule` says it for tensors.

Dimensions that one loop indexes are cut alike. A dimension that no loop indexes must be whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shardwright.core.ir import Op
from shardwright.core.rules import Index, Loop, Rule, parallel, unsplit
from shardwright.mlir.dialects.scalars import is_scalar_op
from shardwright.xegpu.kernel import reduction_dims
from shardwright.xegpu.levels import Shape


def is_pointwise(op: Op) -> bool:
    return bool(op.operands) and (is_scalar_op(op.name) or op.name == "vector.fma")


def vector_rule(op: Op) -> Rule:
    make_rule = _elementwise if is_pointwise(op) else _RULES.get(op.name)
    if not make_rule or not op.operands or len(op.results) != 1:
        return unsplit(op)
    return make_rule(op, parallel(op.result.shape))


def has_loops(rule: Rule) -> bool:
    return any(any(indices) for indices in (*rule.results, *rule.operands))


def _rule(op: Op, first: Sequence[Index], result: Sequence[Index]) -> Rule:
    """The operands after the first are scalars, or are indexed as the result is."""
    others = [result if operand.rank else [] for operand in op.operands[1:]]
    return Rule([first, *others], [result])


def _trailing(shape: Shape, loops: Sequence[Loop]) -> list[Index]:
    """Match `shape` with the last of the loops. A dimension of another size than its loop gets none."""
    candidates = [*[None] * len(shape), *loops][len(loops) :]
    return [loop if loop and loop.size == size else None for loop, size in zip(candidates, shape, strict=True)]


def _elementwise(op: Op, loops: Sequence[Loop]) -> Rule:
    return _rule(op, _trailing(op.operands[0].shape, loops), loops)


def _transpose(op: Op, loops: Sequence[Loop]) -> Rule:
    permutation = op.attr("permutation")
    return _rule(op, [loops[permutation.index(d)] for d in range(len(loops))], loops)


def _reduction(op: Op, loops: Sequence[Loop]) -> Rule:
    kept = iter(loops)
    dims = reduction_dims(op)
    indices = [Loop(size, op.attr("kind")) if d in dims else next(kept) for d, size in enumerate(op.operands[0].shape)]
    return _rule(op, indices, loops)


def _shape_cast(op: Op, loops: Sequence[Loop]) -> Rule:
    """Only one that adds or removes dimensions of size 1 can be split."""
    shape = op.operands[0].shape
    long_loops = [loop for loop in loops if loop.size > 1]
    if [size for size in shape if size > 1] != [loop.size for loop in long_loops]:
        return unsplit(op)
    kept = iter(long_loops)
    return _rule(op, [next(kept) if size > 1 else None for size in shape], loops)


def _extract_or_insert(op: Op, loops: Sequence[Loop]) -> Rule:
    """Only the dimensions that the part has in full can be split."""
    first = _trailing(op.operands[0].shape, loops)
    return _rule(op, first, [loop if loop in first else None for loop in loops])


# Each gets the op, and a loop for each dimension of its result.
_RULES: dict[str, Callable[[Op, Sequence[Loop]], Rule]] = {
    "vector.broadcast": _elementwise,
    "vector.splat": _elementwise,
    "xegpu.convert_layout": _elementwise,
    "vector.transpose": _transpose,
    "vector.multi_reduction": _reduction,
    "vector.reduction": _reduction,
    "vector.shape_cast": _shape_cast,
    "vector.extract": _extract_or_insert,
    "vector.insert": _extract_or_insert,
    "vector.extract_strided_slice": _extract_or_insert,
    "vector.insert_strided_slice": _extract_or_insert,
}
