"""cuDNN's attention and `scaled_matmul` are lowered as for one device, and their custom calls have rules of ours.

JAX's own `custom_partitioning` of them is passed over: it leaves lengths, statistics and scales as it finds them.

*Packed* attention has several segments in each sequence. Before the call, JAX closes the gaps between the segments of
the whole batch, which would tie all devices together. So that step and the call are one kernel, traced for each tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from shardwright.jax_runtime import private
from shardwright.jax_runtime.registered import with_rule
from shardwright.stablehlo.rules.notation import Factors, parse

# Positions among the operands of both passes.
_BIAS = 3
_QUERY_LENGTHS = 4
_QUERY_OFFSETS = 6
_STATISTICS = 10


def cudnn_rules() -> list[private.LoweringOverride]:
    rules: list[private.LoweringOverride] = []
    for primitive in private.scaled_primitives():
        rules.append((primitive, mlir.lower_fun(primitive.impl)))
    for primitive in private.attention_primitives():
        rules.append((primitive, partial(_lower_attention, primitive)))
    return rules


def _lower_attention(
    primitive: Primitive, ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any
) -> Sequence[ir.Value]:
    shapes = [operand.type.shape for operand in operands]
    is_packed = len(shapes[_QUERY_OFFSETS]) == 2 and shapes[_QUERY_OFFSETS][1] > 2
    stays_whole = params["dropout_rate"] or params.get("score_mod")
    if not is_packed or stays_whole or private.is_per_device(ctx):
        return mlir.lower_fun(primitive.impl)(ctx, *operands, **params)

    def packed_attention(*arrays: jax.Array) -> list[jax.Array]:
        return _with_statistics_by_slot(primitive, arrays, params)

    factors = _packed_rule(shapes, len(ctx.avals_out), private.has_heads_second(params["layout"]))
    return mlir.lower_fun(with_rule(packed_attention, factors))(ctx, *operands)


def _with_statistics_by_slot(primitive: Primitive, arrays: Sequence[jax.Array], params: dict[str, Any]) -> list[Any]:
    """cuDNN has a row of statistics for each segment of its tile, without gaps. But the two passes may be split
    differently, so between them a segment's row is that of its slot in the lengths."""
    is_used = arrays[_QUERY_LENGTHS].ravel() >= 0
    operands = list(arrays)
    is_backward = len(operands) > _STATISTICS
    if is_backward:
        slots = jnp.argsort(~is_used, stable=True)
        operands[_STATISTICS] = operands[_STATISTICS][slots]
    results = list(primitive.impl(*operands, **params))
    if not is_backward and len(results) > 1:
        rows = jnp.maximum(jnp.cumsum(is_used) - 1, 0)
        results[1] = jnp.where(is_used[:, None, None], results[1][rows], 0)
    return results


def _packed_rule(shapes: Sequence[Sequence[int]], results: int, heads_second: bool) -> Factors:
    """It splits the batch `b` and the keys' heads `n`. A bias that lacks one has a gradient that is summed over it."""

    def laid_out(sequence: str, heads: str, width: str) -> str:
        return f"b {heads} {sequence} {width}" if heads_second else f"b {sequence} {heads} {width}"

    query = laid_out("t", "(n g)", "d")
    key = laid_out("s", "n", "d")
    value = laid_out("s", "n", "e")
    output = laid_out("t", "(n g)", "e")
    statistics = "(b m) (n g) t"
    bias = "unused"
    if len(shapes[_BIAS]) == 4:
        batch, heads = shapes[_BIAS][:2]
        bias = f"{'b' if batch > 1 else 'one_b'} {'(n g)' if heads > 1 else 'one_n'} t s"
    operands = [query, key, value, bias, "b m", "b m", "b bounds", "b bounds", "unused", "unused"]
    outputs = [output, statistics]
    if len(shapes) > _STATISTICS:
        operands += [statistics, output, output]
        outputs = [query, key, value, bias]
    factors = parse(f"{', '.join(operands)} -> {', '.join(outputs[:results])}")
    split = frozenset({"b", "n"})
    return Factors(factors.operands, factors.results, summed=split, whole=frozenset(factors.names()) - split)
