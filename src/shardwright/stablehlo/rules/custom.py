"""Ops whose insides are not ours to see: linear algebra, custom calls and `shard_map` regions."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Protocol

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.types import identity
from shardwright.core.rules import Index, Option, Pinned, Rule, parallel, rule, unsplit
from shardwright.stablehlo.device import OWNER, DeviceBuilder, Local
from shardwright.stablehlo.rules.notation import Factors, from_sdy

CALLBACK = "shardwright.callback."  # starts the call target of every host callback
LAST_TURN = "shardwright.last_turn"  # the call that follows all callbacks, and raises if one of them has

# These have no rule, so every device runs them whole.
traits.declare(["stablehlo.infeed", "stablehlo.outfeed", "stablehlo.send", "stablehlo.recv"], [traits.HAS_EFFECTS])

# Rules that users gave for their own call targets.
USER_RULES: dict[str, Factors] = {}

# Calls on stacks of matrices that say nothing of their batch dimensions, as those of the TPU platform.
_ON_MATRICES = re.compile(r"Qr|Eigh|EighTpu|LuDecomposition|ProductOfElementaryHouseholderReflectors|Cholesky")
_ON_ELEMENTS = re.compile(r"(cu|hip)_threefry2x32(_ffi)?|mhlo\.(erf|tan)")
# They compute nothing: one keeps its operand alive, and the other orders the ops that make its two.
_ON_ANY_TILES = ("dce_sink", "control_dep")


class Kernel(Protocol):
    """A Python function behind a custom call. It is traced again for its tiles."""

    name: str
    factors: Factors | None  # None leaves it to the call's `sdy.sharding_rule`

    def on_tiles(self, option: Option) -> tuple[Option, Region] | None:
        """The option as the function wants it, and its local program. None if it cannot run on such tiles."""


def call_target(op: Op) -> str:
    """The name that a custom call calls, without its quotes."""
    return op.attr("call_target_name")[1:-1]


@rule("stablehlo.custom_call", traits=[traits.OWN_KERNEL])
def custom_call(op: Op) -> list[Rule]:
    """As its registered rule or its `sdy.sharding_rule` says; linear algebra calls along their batch dimensions."""
    target = call_target(op)
    if target.startswith(CALLBACK):
        return [replace(unsplit(op), local=_emit_on_first_device)]
    if target == LAST_TURN:
        return [unsplit(op)]
    if kernel := op.attr("sw.hosted"):
        return [_kernel_rule(op, kernel)]
    if target in _ON_ANY_TILES and len({x.shape for x in op.operands}) == 1 and not op.results:
        return [Rule([parallel(op.operands[0].shape)] * len(op.operands), [])]
    if op.attr("has_side_effect") or not all(value.type.is_tensor for value in op.operands + op.results):
        return []
    if target in USER_RULES:
        return [_written_rule(op, USER_RULES[target])]
    batch_rank = _batch_rank(op)
    if batch_rank is not None:
        return [_batched_rule(op, batch_rank)]
    if text := op.attr("sdy.sharding_rule"):
        return [_written_rule(op, from_sdy(text))]
    return []


def _batch_rank(op: Op) -> int | None:
    """How many leading dimensions a custom call is known to treat as a batch."""
    if not op.operands:
        return None
    if stated := re.search(r'num_batch_dims = "(\d+)"', op.attr("mhlo.frontend_attributes", "")):
        return int(stated[1])
    if _ON_MATRICES.fullmatch(call_target(op)):
        return op.operands[0].rank - 2
    if _ON_ELEMENTS.fullmatch(call_target(op)):
        return op.operands[0].rank
    return None


def _guess_flops(op: Op) -> float:
    """Of code that we cannot see: one operation for each element of its largest operand."""
    return float(max((x.type.size for x in op.operands), default=0))


def _written_rule(op: Op, factors: Factors) -> Rule:
    operands, results = factors.indices(op, f'the custom call "{call_target(op)}"')
    return Rule(operands, results, _emit_with_zeroed_padding, flops=_guess_flops(op), reads=[1] * len(operands))


def _kernel_rule(op: Op, kernel: Kernel) -> Rule:
    """The kernel is traced when an option is reviewed, and that trace is the option's local program."""
    factors = kernel.factors or from_sdy(op.attr("sdy.sharding_rule"))
    operands, results = factors.indices(op, kernel.name, opaque=True)
    traces: dict[Hashable, Region] = {}

    def review(option: Option) -> Option | None:
        traced = kernel.on_tiles(option)
        if not traced:
            return None
        option, region = traced
        traces[option.shardings] = region
        return option

    def emit(local: Local) -> Sequence[Value]:
        return local.b.inline(traces[local.option.shardings], local.tiles)

    return Rule(operands, results, emit, flops=_guess_flops(op), reads=[1] * len(operands), review=review)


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


def _emit_on_first_device(local: Local) -> Sequence[Value]:
    """A host callback runs once, on whole values. The other devices are sent what it returns, and its turn."""
    b = local.b

    def call_or_skip(b: DeviceBuilder, is_first: bool) -> Sequence[Value]:
        if is_first:
            return b.emit(local.op.name, local.tiles, local.types, local.op.attrs)
        return [b.full(0, type) for type in local.types]

    results = b.by_tile(b.mesh.axes, [tile == 0 for tile in range(b.mesh.size)], call_or_skip)
    return [b.all_reduce(result, b.mesh.axes, OWNER) for result in results]


def _emit_with_zeroed_padding(local: Local) -> Sequence[Value]:
    """Foreign code may trip over what padding holds, so it gets zeros."""
    tiles = []
    for tile, value, sharding in zip(local.tiles, local.op.operands, local.option.operands, strict=True):
        for dim, axes in enumerate(sharding.dims):
            tile = local.b.mask_padding(tile, dim, axes, value.shape[dim], identity("sum", tile.dtype) or 0)
        tiles.append(tile)
    return local.emit(tiles, **{"sdy.sharding_rule": None})


@rule("stablehlo.cholesky")
def cholesky(op: Op) -> Rule:
    """Batch dimensions, for nothing."""
    return _batched_rule(op, op.result.rank - 2)


@rule("stablehlo.triangular_solve")
def triangular_solve(op: Op) -> Rule:
    """Batch dimensions and the right-hand sides, for nothing."""
    *batch, rows, columns = parallel(op.result.shape)
    sides = [*batch, None, columns] if op.attr("left_side") else [*batch, rows, None]
    flops = op.result.type.size * float(op.operands[0].shape[-1])
    return Rule([[*batch, None, None], sides], [sides], flops=flops, reads=(1, 1))


@rule("sdy.manual_computation")
def manual_computation(op: Op) -> Rule:
    """As its specs say: the region is per-device already, and passes through."""
    operands = [[None] * value.rank for value in op.operands]
    results = [[None] * value.rank for value in op.results]
    pinned = Pinned(op.attr("in_shardings"), op.attr("out_shardings"))
    return Rule(operands, results, lambda local: local.b.inline(local.op.regions[0], local.tiles), pinned=pinned)
