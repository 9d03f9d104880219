"""The memref dialect's spelling."""

from __future__ import annotations

from shardwright.asm.literals import INDEX
from shardwright.asm.syntax import define
from shardwright.dialects.tensor import verify_indices, verify_sizes
from shardwright.ir import Type

define(
    "memref",
    "alloc alloca",
    "~( %sizes* ) {} : T(=)",
    more="$alignment:i64",
    segments="sizes symbols",
    verify=verify_sizes,
)
define("memref", "dealloc", "%x {} : T(x)", results=0)
define("memref", "cast", "%x {} : T(x) to T(=)")
define("memref", "copy", "%x , %into {} : T(x) to T(into)", results=0)
define("memref", "dim", "{} %x , %dim : T(x)", infer=lambda _: [INDEX])
define("memref", "extract_aligned_pointer_as_index", "%x : T(x) -> T(=) {}")
define("memref", "store", "%x , %tensor ~[ %indices* ] {} : T(tensor)", results=0, verify=verify_indices)
define(
    "memref",
    "load",
    "%tensor ~[ %indices* ] {} : T(tensor)",
    infer=lambda op: [Type.scalar(op.operands[0].dtype)],
    verify=verify_indices,
)
