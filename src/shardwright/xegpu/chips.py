"""What Intel's GPUs can do, beyond what the dialect's verifier asks."""

from __future__ import annotations

import re

from shardwright.core.ir import Op
from shardwright.mlir.asm.literals import spell
from shardwright.mlir.asm.places import need
from shardwright.xegpu.descriptors import TENSOR_DESC, descriptor, descriptor_of, lanes_of, value_of, width
from shardwright.xegpu.layout import Layout

LANES = {"pvc": 16, "bmg": 16, "arc": 8}
ROWS = 8  # the most that one dpas has


def of(module: Op) -> str | None:
    """The chip that a gpu.module targets, if it is one that we know."""
    found = re.search(r'chip = "(\w+)"', module.attr("targets", ""))
    return found[1] if found and found[1] in LANES else None


def depth(dtype: str) -> int:
    """The K of one dpas."""
    return min(256 // width(dtype), 64)


def check(op: Op, chip: str | None) -> None:
    if not chip:
        return
    lanes, own = LANES[chip], descriptor_of(op)
    layouts = [descriptor(v.type).layout for v in op.results + op.operands if v.type.kind == TENSOR_DESC]
    for layout in layouts + [value for _, value in op.attrs if isinstance(value, Layout)]:
        if layout and layout.lane_layout:
            need(layout.lanes == lanes, f"the layout has {layout.lanes} lanes, and a subgroup of {chip} has {lanes}.")
    if own and op.name in ("xegpu.load_nd", "xegpu.store_nd"):
        value, bits, n = value_of(op), width(own.dtype), lanes_of(op, own)
        need(n in (1, lanes), f"{spell(value)} is the part of one of {n} lanes, and a subgroup of {chip} has {lanes}.")
        need(not (op.attr("packed") and op.attr("transpose")), f"{chip} cannot both pack and transpose. Drop one.")
        need(
            bits >= 32 or op.attr("transpose") in (None, (0, 1)), f"{chip} transposes only elements of 32 and 64 bits."
        )
        if op.attr("packed"):
            fits = bits < 32 and (value.rank == 1 or value.shape[-1] * bits == 32)
            need(fits, f"{chip} packs smaller elements into 32 bits, and {spell(value)} does not.")
    if op.name == "xegpu.dpas":
        _check_dpas(op, chip, lanes)


def _check_dpas(op: Op, chip: str, lanes: int) -> None:
    (a, b), result, k = op.operands[:2], op.result, depth(op.operands[0].dtype)
    table = f"{chip} multiplies up to {ROWS}x{k} by {k}x{lanes} in {a.dtype}"
    if result.rank == 1 or result.shape[1] == 1:
        fits = result.type.size <= ROWS and b.type.size == k and a.type.size * lanes == result.type.size * k
        need(
            fits, f"{table}. Lanes with {spell(a.type)}, {spell(b.type)} and {spell(result.type)} are no part of that."
        )
        return
    blocks = [layout.inst_data if (layout := op.attr(key)) else () for key in ("layout_a", "layout_cd")]
    (m, n), inner = (blocks[1] or result.shape)[-2:], (blocks[0] or a.shape)[-1]
    fits = (m <= ROWS or m % ROWS == 0) and n % lanes == inner % k == 0
    need(fits, f"{table}, and {m}x{inner} by {inner}x{n} cannot be made of such steps.")
