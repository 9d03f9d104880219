"""Write ops one after another. Each dialect adds methods for its own ops."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, MutableMapping, Sequence
from typing import Self

from shardwright.core.ir.attributes import Attrs
from shardwright.core.ir.program import Location, Op, Origin, Region, Source, Value
from shardwright.core.ir.types import Type


class Builder:
    """`ops` are those written so far. Each new one gets `location`."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.location: Location = Source
        self._made: MutableMapping[Hashable, Value] = {}

    def nested(self) -> Self:
        """An empty builder of the same kind, for a region inside this one."""
        inner = copy.copy(self)
        inner.ops = []
        inner._made = {}
        return inner

    def region(self, types: Iterable[Type], body: Callable[..., Iterable[Value]]) -> Region:
        """A region with arguments of `types`. `body` gets a builder and those arguments, and gives what it returns."""
        inner = self.nested()
        args = tuple(map(Value, types))
        returns = tuple(body(inner, *args))
        return Region(args, tuple(inner.ops), returns)

    def emit(
        self,
        name: str,
        operands: Iterable[Value],
        types: Iterable[Type],
        attrs: Attrs = (),
        regions: Iterable[Region] = (),
    ) -> tuple[Value, ...]:
        """Append an op with results of `types`, and give them."""
        results = tuple(map(Value, types))
        self.ops.append(Op(name, tuple(operands), results, attrs, tuple(regions), self.location))
        return results

    def op(self, name: str, operands: Iterable[Value], type: Type, **attrs: object) -> Value:
        """Append an op with one result."""
        return self.emit(name, operands, (type,), tuple(attrs.items()))[0]

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What `make` gave when this builder first saw `key`."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def place(self, x: Value, memory: str) -> Value:
        """A copy in another kind of memory."""
        return self.op("sw.place", (x,), x.type, memory=memory)

    def barrier(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return self.emit("sw.barrier", values, [value.type for value in values])

    def inline(self, region: Region, args: Sequence[Value], names: dict[Value, Value] | None = None) -> list[Value]:
        """Append a copy of a region's ops, and give what it returns. `names` stand in for what it captures."""
        names = {} if names is None else names
        names.update(zip(region.args, args, strict=True))
        around = self.location
        for op in region.ops:
            self.location = around.within(op.location) if isinstance(around, Origin) else around
            operands = tuple([names[value] for value in op.operands])
            if op.name == "sw.copy":
                results = operands
            else:
                regions = [self._copy_region(inner, names) for inner in op.regions]
                results = self.emit(op.name, operands, [value.type for value in op.results], op.attrs, regions)
            names.update(zip(op.results, results, strict=True))
        self.location = around
        return [names[value] for value in region.returns]

    def _copy_region(self, region: Region, names: dict[Value, Value]) -> Region:
        return self.region([arg.type for arg in region.args], lambda b, *args: b.inline(region, args, names))
