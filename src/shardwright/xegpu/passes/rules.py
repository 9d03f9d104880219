"""Which dimensions of a vector op's operands and result correspond, as a `Rule` says it for tensors."""

from __future__ import annotations

from shardwright.core.ir import Op
from shardwright.core.rules.rule import Index, Loop, Rule, parallel, unsplit
from shardwright.mlir.dialects.scalars import is_scalar_op


def is_pointwise(op: Op) -> bool:
    return bool(op.operands) and (is_scalar_op(op.name) or op.name == "vector.fma")


def rule_of(op: Op) -> Rule:
    """A dimension that no loop indexes must be whole."""
    if not op.operands or len(op.results) != 1:
        return unsplit(op)
    name, x, result = op.name.removeprefix("vector."), op.operands[0], op.result
    loops: list[Index] = list(parallel(result.shape))
    rest: list[list[Index]] = [loops if v.rank else [] for v in op.operands[1:]]

    def aligned(shape: tuple[int, ...]) -> list[Index]:
        """The last dimensions, where they have the result's size."""
        own = [*[None] * len(shape), *loops][len(loops) :]
        return [
            loop if isinstance(loop, Loop) and loop.size == size else None
            for loop, size in zip(own, shape, strict=True)
        ]

    if is_pointwise(op) or name in ("broadcast", "splat") or op.name == "xegpu.convert_layout":
        return Rule([aligned(x.shape), *rest], [loops])
    if name == "transpose":
        return Rule([[loops[op.attr("permutation").index(d)] for d in range(x.rank)]], [loops])
    if name in ("multi_reduction", "reduction"):
        kept, dims = iter(loops), op.attr("reduction_dims", (0,))
        return Rule(
            [[Loop(n, op.attr("kind")) if d in dims else next(kept) for d, n in enumerate(x.shape)], *rest], [loops]
        )
    if name == "shape_cast" and [n for n in x.shape if n > 1] == [n for n in result.shape if n > 1]:
        kept = (loop for loop, n in zip(loops, result.shape, strict=True) if n > 1)
        return Rule([[next(kept) if n > 1 else None for n in x.shape]], [loops])
    if name in ("extract", "insert", "extract_strided_slice", "insert_strided_slice"):
        shared = [loop if loop in aligned(x.shape) else None for loop in loops]
        return Rule([aligned(x.shape), *(shared if v.rank else [] for v in op.operands[1:])], [shared])
    return unsplit(op)
