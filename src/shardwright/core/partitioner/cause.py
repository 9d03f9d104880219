"""Why the partitioner wrote an op. It stands where the op's location would, and gives that when called."""

from __future__ import annotations

from dataclasses import dataclass, replace

from shardwright.core.ir import Location, Op, Source, Value
from shardwright.core.ir.program import Origin
from shardwright.core.sharding import Sharding


@dataclass(slots=True, eq=False)
class Cause(Origin):
    """Part of the local program of `op`; or, with a `value`, its reshard from `source` to `target` on the way to `op`.

    `role` says what `op` does with it: "operand", "return" (from a region of `op`, or as result `position` if that
    is None), or "store" (the value is put away after `op`). A `shared` target serves other users too.
    """

    op: Op | None
    role: str = "local"
    position: int = 0
    value: Value | None = None
    source: Sharding | None = None
    target: Sharding | None = None
    shared: bool = False
    merged: int = 1  # how many small collectives it stands for. The other fields are the largest one's
    inner: Location | None = None  # where the user wrote the op, if it comes from a region of `op`

    def within(self, inner: Location) -> Location:
        return replace(self, inner=inner)

    def __call__(self) -> Source:
        outer = self.op.location() if self.op else Source()
        if not self.inner:
            return outer
        inner = self.inner()
        file, line, _ = inner if inner.file else outer
        scopes = [inner.scope] if inner.scope.startswith(outer.scope) else [outer.scope, inner.scope]
        return Source(file, line, "/".join(filter(None, scopes)))
