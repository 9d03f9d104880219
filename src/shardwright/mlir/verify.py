"""Check a module that one of our own passes has written."""

from __future__ import annotations

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Program, Region
from shardwright.core.ir.verify import InvalidProgram, verify
from shardwright.mlir.dialects import verify_module


def verify_after_pass(module: Op) -> None:
    """It is in SSA form, and passes the verifiers that input must pass."""
    verify(Program(Region((), (module,), ())))
    try:
        verify_module(module)
    except ShardingError as error:
        raise InvalidProgram(str(error)) from None
