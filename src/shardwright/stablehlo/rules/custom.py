"""Ops whose insides are not ours to see: linear algebra, custom calls and `shard_map` regions."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Protocol

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.types import identity
from shardwright.core.rules import Loop, Option, Pinned, Rule, parallel, rule, unsplit
from shardwright.stablehlo.device import OWNER, DeviceBuilder, Local
from shardwright.stablehlo.rules.notation import Factors, from_sdy

CALLBACK = "shardwright.callback."
LAST_TURN = "shardwright.last_turn"  # raises if a callback has

traits.declare([f"stablehlo.{name}" for name in ("infeed", "outfeed", "send", "recv")], [traits.HAS_EFFECTS])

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


def target_of(op: Op) -> str:
    return op.attr("call_target_name")[1:-1]


def _traced_again(op: Op, kernel: Kernel) -> Rule:
    operands, results = (kernel.factors or from_sdy(op.attr("sdy.sharding_rule"))).indices(op, kernel.name, True)
    regions: dict[Hashable, Region] = {}

    def review(option: Option) -> Option | None:
        if found := kernel.on_tiles(option):
            regions[found[0].operands, found[0].results] = found[1]
        return found and found[0]

    def run(local: Local) -> Sequence[Value]:
        return local.b.inline(regions[local.option.operands, local.option.results], local.tiles)

    flops = float(max((v.type.size for v in op.operands), default=0))
    return Rule(operands, results, run, flops=flops, reads=[1] * len(operands), review=review)


def _on_the_first_device(local: Local) -> Sequence[Value]:
    """A host callback runs once, on whole values. The other devices are sent what it returns, and its turn."""
    b, op, axes = local.b, local.op, local.b.mesh.axes

    def run(b: DeviceBuilder, first: bool) -> Sequence[Value]:
        if first:
            return b.emit(op.name, local.tiles, local.types, op.attrs)
        return [b.full(0, type) for type in local.types]

    results = b.by_tile(axes, [tile == 0 for tile in range(b.mesh.size)], run)
    return [b.all_reduce(result, axes, OWNER) for result in results]


def _on_clean_tiles(local: Local) -> Sequence[Value]:
    """Foreign code may trip over what padding holds, so it gets zeros."""
    tiles = []
    for tile, value, sharding in zip(local.tiles, local.op.operands, local.option.operands, strict=True):
        for dim, axes in enumerate(sharding.dims):
            tile = local.b.mask_padding(tile, dim, axes, value.shape[dim], identity("sum", tile.dtype) or 0)
        tiles.append(tile)
    return local.emit(tiles, **{"sdy.sharding_rule": None})


def _batched(op: Op, rank: int) -> Rule:
    loops = parallel(op.operands[0].shape[:rank])
    lead = tuple(loop.size for loop in loops)
    if any(v.shape[:rank] != lead for v in op.results):
        loops = []

    def indices(values: Sequence[Value]) -> list[list[Loop | None]]:
        return [[*loops, *[None] * v.rank][: v.rank] if v.shape[:rank] == lead else [None] * v.rank for v in values]

    x = op.operands[0]
    flops = x.type.size * float(min(x.shape[rank:], default=0))
    return Rule(indices(op.operands), indices(op.results), _on_clean_tiles, flops=flops, reads=[1] * len(op.operands))


@rule("stablehlo.cholesky")
def cholesky(op: Op) -> Rule:
    """Batch dimensions, for nothing."""
    return _batched(op, op.result.rank - 2)


@rule("stablehlo.triangular_solve")
def triangular_solve(op: Op) -> Rule:
    """Batch dimensions and the right-hand sides, for nothing."""
    a, y = op.operands[0], op.result
    batch = parallel(y.shape[:-2])
    sides = [*batch, None, Loop(y.shape[-1])] if op.attr("left_side") else [*batch, Loop(y.shape[-2]), None]
    return Rule([[*batch, None, None], sides], [sides], flops=y.type.size * float(a.shape[-1]), reads=(1, 1))


@rule("stablehlo.custom_call", traits=[traits.OWN_KERNEL])
def custom_call(op: Op) -> list[Rule]:
    """As its registered rule or its `sdy.sharding_rule` says; linear algebra calls along their batch dimensions."""
    if target_of(op).startswith(CALLBACK):
        return [replace(unsplit(op), local=_on_the_first_device)]
    if target_of(op) == LAST_TURN:
        return [unsplit(op)]
    if kernel := op.attr("sw.hosted"):
        return [_traced_again(op, kernel)]
    target = target_of(op)
    if target in _ON_ANY_TILES and len({v.shape for v in op.operands}) == 1 and not op.results:
        return [Rule([parallel(op.operands[0].shape)] * len(op.operands), [])]
    batch = re.search(r'num_batch_dims = "(\d+)"', op.attr("mhlo.frontend_attributes", ""))
    if op.attr("has_side_effect") or not all(v.type.is_tensor for v in op.operands + op.results):
        return []
    if target not in USER_RULES and op.operands:
        if batch or _ON_MATRICES.fullmatch(target):
            return [_batched(op, int(batch[1]) if batch else op.operands[0].rank - 2)]
        if _ON_ELEMENTS.fullmatch(target):
            return [_batched(op, op.operands[0].rank)]
    written = op.attr("sdy.sharding_rule")
    if not (factors := USER_RULES.get(target) or (written and from_sdy(written))):
        return []
    operands, results = factors.indices(op, f'the custom call "{target}"')
    flops = float(max((v.type.size for v in op.operands), default=0))
    return [Rule(operands, results, _on_clean_tiles, flops=flops, reads=[1] * len(operands))]


@rule("sdy.manual_computation")
def manual(op: Op) -> Rule:
    """As its specs say: the region is per-device already, and passes through."""
    operands, results = ([[None] * v.rank for v in values] for values in (op.operands, op.results))
    pinned = Pinned(op.attr("in_shardings"), op.attr("out_shardings"))
    return Rule(operands, results, lambda local: local.b.inline(local.op.regions[0], local.tiles), pinned=pinned)
