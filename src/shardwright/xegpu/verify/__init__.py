"""Check that a module's XeGPU ops are valid: by the rules of LLVM 22, or by the older ones of the era of sg_map.

Each op has a check, which gets the op and whether the older rules hold, and raises `Invalid`. `hardware` adds what
only a given chip refuses.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from shardwright.core.ir import Op, Type
from shardwright.core.ir.program import walk_all
from shardwright.mlir.asm.literals import format_type
from shardwright.mlir.asm.places import errors_at, require
from shardwright.xegpu import chips
from shardwright.xegpu.descriptors import TENSOR_DESC, parse_descriptor
from shardwright.xegpu.kernel import RESULT_LAYOUT, defined_values
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.verify import blocks, matrices, scattered, vectors
from shardwright.xegpu.verify.hardware import check_for_chip
from shardwright.xegpu.verify.types import check_descriptor_type


def verify(module: Op, chip: str | None = None, older: bool = False) -> None:
    """Raise a `ShardingError` at the first invalid op.

    Without a `chip`, each gpu.module's own target counts. The `older` rules also hold if the module has an sg_map or
    transposes a gather.
    """
    ops = list(walk_all(module))
    older = older or any(map(_is_older_form, ops))
    targets = _targets(ops)
    checked_types: set[Type] = set()
    for op in ops:
        descriptor_types = [value.type for value in defined_values(op) if value.type.kind == TENSOR_DESC]
        if not (descriptor_types or _mentions_xegpu(op)):
            continue
        with errors_at(op):
            for type in descriptor_types:
                if type not in checked_types:
                    check_descriptor_type(parse_descriptor(type), older)
                    checked_types.add(type)
            _check_attributes(op)
            _check_cache_hints(op)
            if op.name in _CHECKS:
                _CHECKS[op.name](op, older)
            if target := chip or targets.get(op):
                check_for_chip(op, target)


def _is_older_form(op: Op) -> bool:
    if op.name in ("xegpu.load", "xegpu.store") and op.attr("transpose"):
        return True
    return any("sg_map" in value.type.form for value in op.results + op.operands)


def _mentions_xegpu(op: Op) -> bool:
    return op.name.startswith("xegpu.") or any("#xegpu." in str(attribute) for _, attribute in op.attrs)


def _targets(ops: Sequence[Op]) -> dict[Op, str | None]:
    """For each op inside a gpu.module, the chip of the innermost one."""
    targets: dict[Op, str | None] = {}
    for op in ops:
        if op.name == "gpu.module":
            targets.update(dict.fromkeys(walk_all(op), chips.target_of(op)))
    return targets


def _check_attributes(op: Op) -> None:
    """Those that any op may have, which the parser leaves as text."""
    for key, text in op.attrs:
        if not isinstance(text, str):
            continue
        if text.startswith(("#xegpu.layout", "#xegpu.slice")):
            layout = Layout.parse(text)
            if key == RESULT_LAYOUT and op.results and op.results[0].type.kind == "vector":
                require(layout.rank <= op.results[0].rank, f"{key} has rank {layout.rank}, more than its result.")
        elif found := re.fullmatch(r"#xegpu.range<\[(-?\d+), (-?\d+)\]>", text):
            require(int(found[1]) < int(found[2]), f"the range in {key} is empty. End it after its start.")


def _check_cache_hints(op: Op) -> None:
    directed = ("write_back", "write_through") if "store" in op.name else ("streaming", "read_invalidate")
    for key in ("l1_hint", "l2_hint", "l3_hint"):
        hint = op.attr(key)
        require(
            hint in (None, "cached", "uncached", *directed),
            f"{key} is {hint}. In this direction, use cached, uncached, {' or '.join(directed)}.",
        )


def _check_named_barrier(op: Op, older: bool) -> None:
    given = [format_type(value.type) for value in op.operands + op.results]
    wanted = ["i8", "i8", "!xegpu.nbarrier"][-len(given) :]
    require(given == wanted, f"its types must be {', '.join(wanted)}.")


_CHECKS: dict[str, Callable[[Op, bool], None]] = {
    "xegpu.create_nd_tdesc": blocks.check_create,
    "xegpu.update_nd_offset": blocks.check_update,
    "xegpu.prefetch_nd": blocks.check_prefetch,
    "xegpu.load_nd": blocks.check_access,
    "xegpu.store_nd": blocks.check_access,
    "xegpu.create_tdesc": scattered.check_create_or_update,
    "xegpu.update_offset": scattered.check_create_or_update,
    "xegpu.prefetch": scattered.check_prefetch,
    "xegpu.load": scattered.check_access,
    "xegpu.store": scattered.check_access,
    "xegpu.atomic_rmw": scattered.check_atomic,
    "xegpu.create_mem_desc": matrices.check_create,
    "xegpu.load_matrix": matrices.check_access,
    "xegpu.store_matrix": matrices.check_access,
    "xegpu.dpas": vectors.check_dpas,
    "xegpu.convert_layout": vectors.check_convert_layout,
    "xegpu.init_nbarrier": _check_named_barrier,
    "xegpu.nbarrier_arrive": _check_named_barrier,
    "xegpu.nbarrier_wait": _check_named_barrier,
}
