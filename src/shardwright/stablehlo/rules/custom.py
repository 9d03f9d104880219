"""Ops whose insides are not ours to see: linear algebra, custom calls and `shard_map` regions."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from shardwright.core.ir import Op, Value, traits
from shardwright.core.ir.collectives import TRANSFERS
from shardwright.core.rules import Index, Rule, parallel, rule, unsplit
from shardwright.core.sharding import count
from shardwright.stablehlo.device import OWNER, DeviceBuilder, Local
from shardwright.stablehlo.rules.approx_top_k import approx_top_k
from shardwright.stablehlo.rules.attention import ATTENTION, attention
from shardwright.stablehlo.rules.dot import block_scaled_dot
from shardwright.stablehlo.rules.manual import ragged_all_to_all
from shardwright.stablehlo.rules.notation import Factors, from_sdy
from shardwright.stablehlo.rules.opaque import (
    FLOPS,
    ON_DEVICE,
    call_target,
    fallback,
    json_config,
    with_partial_results,
    with_zeroed_padding,
)
from shardwright.stablehlo.rules.qr import GEQRF, is_long, wide_qr
from shardwright.stablehlo.tables import TileKinds

CALLBACK = "shardwright.callback."  # starts the call target of every host callback
LAST_TURN = "shardwright.last_turn"  # the call that follows all callbacks, and raises if one of them has
_TOKEN = "!stablehlo.token"

# Rules that users gave for their own call targets.
USER_RULES: dict[str, Factors] = {}

# Calls on stacks of matrices that say nothing of their batch dimensions, as those of the TPU platform.
_ON_MATRICES = re.compile(
    r"Qr|QrDecompositionBlock|Eigh|EighTpu|LuDecomposition|ProductOfElementaryHouseholderReflectors|Cholesky"
    r"|CompactWyHelper|InvertDiagBlocks(Lower|Upper)Triangular"
)
_ON_ROWS = re.compile(r"TopK")  # if it gives no indices. The reader has made any other a `chlo.top_k`.
_ON_ELEMENTS = re.compile(r"(cu|hip)_threefry2x32(_ffi)?|mhlo\.(erf|tan)|X64(Combine|SplitHigh|SplitLow)")
# They compute nothing: one keeps its operand alive, and the other orders the ops that make its two.
_ON_ANY_TILES = ("dce_sink", "control_dep")


def _on_any_tile(op: Op) -> list[Rule]:
    """For a call that makes or copies one array, without regard to its elements' places."""
    loops = parallel(op.result.shape)
    return [Rule([loops] * len(op.operands), [loops], lambda local: local.emit(**{"sdy.sharding_rule": None}))]


def _partial_reduce(op: Op) -> list[Rule]:
    """The first step of an approximate top-k. It takes arrays and their initial values, and shortens one dimension."""
    config = f"{op.attr('mhlo.backend_config')} {json_config(op)}"
    reduced = re.search(r"reduction_dim\W+(\d+)", config)
    if not reduced:
        return []
    indices: list[Index] = list(parallel(op.operands[0].shape))
    indices[int(reduced[1])] = None
    operands = [indices if x.rank else [] for x in op.operands]
    return [Rule(operands, [indices] * len(op.results), _emit_with_zeroed_padding, reads=[1] * len(operands))]


def _solve_rule(op: Op, is_on_the_left: bool) -> Rule:
    """For a triangular solve. Any operand after the triangle and the right-hand sides is a scalar."""
    *batch, rows, columns = parallel(op.result.shape)
    sides = [*batch, None, columns] if is_on_the_left else [*batch, rows, None]
    flops = op.result.type.size * float(op.operands[0].shape[-1])
    return Rule([[*batch, None, None], sides, *[[]] * len(op.operands[2:])], [sides], flops=flops, reads=(1, 1))


def _blas_solve(op: Op) -> list[Rule]:
    """BLAS names the side of the triangle by a letter's code."""
    side = re.search(r"\bside = (\d+)", str(op.attrs))
    if not side:
        return [_batched_rule(op, op.result.rank - 2)]
    return [replace(_solve_rule(op, chr(int(side[1])) == "L"), local=_emit_with_zeroed_padding)]


# The rules of the calls that JAX itself emits, by patterns for their targets.
_KNOWN_CALLS: dict[str, Callable[[Op], list[Rule]]] = {
    ATTENTION: attention,
    r"__op\$block_scaled_dot": block_scaled_dot,
    "lapack_[sdcz]trsm_ffi": _blas_solve,
    "ApproxTopK": approx_top_k,
    "PartialReduce": _partial_reduce,
    "AllocateBuffer|LayoutConstraint": _on_any_tile,
}


@rule("stablehlo.custom_call", traits=[traits.OWN_KERNEL])
def custom_call(op: Op) -> list[Rule]:
    """As its registered rule or its `sdy.sharding_rule` says. [JAX's own calls](lowering.md) have rules here."""
    target = call_target(op)
    if target.startswith(CALLBACK):
        return [_on_one_device(op, 0)]
    if target == LAST_TURN:
        return [unsplit(op)]
    if target == "ragged_all_to_all" and op.attr(TRANSFERS):
        return [ragged_all_to_all(op)]
    if kernel := op.attr("sw.hosted"):
        return [kernel.rule(op)]
    if target in _ON_ANY_TILES and len({x.shape for x in op.operands}) == 1 and not op.results:
        return [Rule([parallel(op.operands[0].shape)] * len(op.operands), [])]
    if rules := on_its_device(op):
        return rules
    is_pure = not op.attr("has_side_effect") and all(value.type.is_tensor for value in op.operands + op.results)
    if is_pure and (rules := _rules_of_pure_call(op)):
        return rules
    if not op.attr("has_side_effect") and not any(value.rank for value in op.operands + op.results):
        return [unsplit(op)]  # Scalars and tokens leave nothing to split or to gather.
    stated = _stated_cost(op)
    flops = op.attr(FLOPS) or stated.flops
    # The flops of a tile are its share of the whole kernel's. Its bytes shrink alike, if it states the whole's.
    stated_bytes = stated.bytes * flops / stated.flops if stated.flops else stated.bytes
    if not flops and not stated_bytes:
        return []
    return [replace(fallback(op, "has no sharding rule", flops), stated_bytes=stated_bytes)]


def _rules_of_pure_call(op: Op) -> list[Rule]:
    target = call_target(op)
    if target in USER_RULES:
        return [_written_rule(op, USER_RULES[target])]
    for pattern, rules_of in _KNOWN_CALLS.items():
        if re.fullmatch(pattern, target):
            return rules_of(op)
    if GEQRF.fullmatch(target) and is_long(op, results=2) and op.operands[0].shape[-2] < op.operands[0].shape[-1]:
        return [wide_qr(op)]
    batch_rank = _batch_rank(op)
    if batch_rank is not None:
        return [_batched_rule(op, batch_rank)]
    if text := op.attr("sdy.sharding_rule"):
        shapes = [value.shape for value in op.operands + op.results]
        return [_written_rule(op, from_sdy(text).with_common_divisors(shapes))]
    return []


class _StatedCost(NamedTuple):
    flops: float
    bytes: float


def _stated_cost(op: Op) -> _StatedCost:
    """The `cost_estimate` of a Pallas kernel for TPUs, or else zeros."""
    if call_target(op) != "tpu_custom_call" or "cost_estimate" not in op.attr("backend_config", ""):
        return _StatedCost(0.0, 0.0)
    estimate = json_config(op).get("custom_call_config", {}).get("cost_estimate", {})
    return _StatedCost(float(estimate.get("flops", 0)), float(estimate.get("bytes_accessed", 0)))


def _batch_rank(op: Op) -> int | None:
    """How many leading dimensions a custom call is known to treat as a batch."""
    if not op.operands:
        return None
    if stated := re.search(r'num_batch_dims = "(\d+)"', op.attr("mhlo.frontend_attributes", "")):
        return int(stated[1])
    if _ON_MATRICES.fullmatch(call_target(op)):
        return op.operands[0].rank - 2
    if _ON_ROWS.fullmatch(call_target(op)):
        return op.operands[0].rank - 1
    if _ON_ELEMENTS.fullmatch(call_target(op)):
        return op.operands[0].rank
    return None


def _written_rule(op: Op, written: Factors) -> Rule:
    factors = written.fitted(op, f'the custom call "{call_target(op)}"')
    operands, results = factors.indices()
    return Rule(
        operands,
        results,
        _emit_with_zeroed_padding,
        flops=factors.implied_flops(),
        reads=[1] * len(operands),
        review=with_partial_results if factors.summed and len(results) > 1 else None,
    )


def _batched_rule(op: Op, batch_rank: int) -> Rule:
    """Split the first operand's leading dimensions, if every result starts with them too."""
    x = op.operands[0]
    batch_shape = x.shape[:batch_rank]
    is_batched = all(result.shape[:batch_rank] == batch_shape for result in op.results)
    batch = parallel(batch_shape) if is_batched else []

    def indices(value: Value) -> list[Index]:
        leading = batch if value.shape[:batch_rank] == batch_shape else []
        return [*leading, *[None] * (value.rank - len(leading))]

    operands = [indices(value) for value in op.operands]
    results = [indices(value) for value in op.results]
    flops = x.type.size * float(min(x.shape[batch_rank:], default=0))
    return Rule(operands, results, _emit_with_zeroed_padding, flops=flops, reads=[1] * len(operands))


@rule("stablehlo.infeed", "stablehlo.outfeed", "stablehlo.send", "stablehlo.recv", traits=[traits.HAS_EFFECTS])
def on_its_device(op: Op) -> list[Rule]:
    """None. If its sharding names one device, that runs it and sends the results on. Otherwise it is a fallback."""
    position = op.attr(ON_DEVICE)
    has_tuples = any(not value.type.is_tensor and value.dtype != _TOKEN for value in op.results)
    return [] if position is None or has_tuples else [_on_one_device(op, position)]


def _on_one_device(op: Op, position: int) -> Rule:
    """It runs once, on whole values. The other devices are sent what it returns."""

    def run_or_skip(local: Local, b: DeviceBuilder, is_chosen: tuple[bool, ...]) -> Sequence[Value]:
        if all(is_chosen):
            return b.emit(local.op.name, local.tiles, local.types, local.op.attrs)
        return [b.full(0, type) if type.is_tensor else b.op("create_token", (), type) for type in local.types]

    def emit(local: Local) -> Sequence[Value]:
        b = local.b
        axes = b.mesh.axes
        runs = [(False, position), (True, 1), (False, count(axes) - position - 1)]
        results = b.by_tile([TileKinds.in_runs(axes, runs)], partial(run_or_skip, local))
        return [b.all_reduce(result, axes, OWNER) if result.type.is_tensor else result for result in results]

    return replace(unsplit(op), local=emit)


def _emit_with_zeroed_padding(local: Local) -> Sequence[Value]:
    return local.emit(with_zeroed_padding(local), **{"sdy.sharding_rule": None})


@rule("stablehlo.cholesky")
def cholesky(op: Op) -> Rule:
    """Batch dimensions, for nothing."""
    return _batched_rule(op, op.result.rank - 2)


@rule("stablehlo.triangular_solve")
def triangular_solve(op: Op) -> Rule:
    """Batch dimensions and the right-hand sides, for nothing."""
    return _solve_rule(op, op.attr("left_side"))
