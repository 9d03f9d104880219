"""Why the partitioner wrote an op. A cause stands where the op's location would, and gives that when it is called."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from shardwright.core.ir import Location, Op, Source, Value
from shardwright.core.ir.program import Origin
from shardwright.core.sharding import Sharding


class Purpose(Enum):
    OPERAND = "operand"  # the op takes the value
    RETURN = "return"  # a region of the op returns it; or, without an op, the program does
    STORE = "store"  # it is put away after the op, to wait for its next use


class Reshard(NamedTuple):
    """A value of the one-device program on its way from one sharding to another."""

    value: Value
    source: Sharding
    destination: Sharding
    purpose: Purpose
    position: int  # among the operands, or among what is returned
    is_shared: bool  # whether the destination serves other users too
    tile: Value  # under `source`, in the device's memory


@dataclass(slots=True, eq=False)
class Cause(Origin):
    """Part of the local program of `op`; or, with a `reshard`, part of that, on the way to `op`."""

    op: Op | None
    reshard: Reshard | None = None
    merged: int = 1  # how many small collectives it stands for. The other fields are the largest one's
    inner: Location | None = None  # where the user wrote the op, if it is copied from a region of `op`
    half: int | None = None  # which half of the batch it is for, if the two take turns

    def within(self, inner: Location) -> Location:
        return replace(self, inner=inner)

    def __call__(self) -> Source:
        outer = self.op.location() if self.op else Source()
        if not self.inner:
            return outer
        inner = self.inner()
        line = inner if inner.file else outer
        scopes = [inner.scope] if inner.scope.startswith(outer.scope) else [outer.scope, inner.scope]
        return Source(line.file, line.line, "/".join(filter(None, scopes)))


def cause_of(op: Op) -> Cause:
    """Every op of a per-device program has one."""
    assert isinstance(op.location, Cause)
    return op.location
