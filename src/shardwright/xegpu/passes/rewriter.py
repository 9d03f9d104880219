"""What the passes on kernels share: a walk in which each value becomes several, and loops carry them all."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import everything
from shardwright.mlir.asm.builder import OpBuilder
from shardwright.mlir.asm.places import at, need
from shardwright.mlir.dialects.scalars import is_scalar_op
from shardwright.mlir.dialects.scf import SCF

_PURE = ("vector.", "xegpu.create_", "xegpu.load", "xegpu.convert_layout", "gpu.lane_id", "gpu.subgroup_id")


class KernelBuilder(OpBuilder):
    def nested(self) -> Self:
        inner = super().nested()
        inner._made = ChainMap({}, self._made)
        return inner

    def again(self, op: Op, operands: Iterable[Value], types: Iterable[Type] = (), /, **attrs: Any) -> Sequence[Value]:
        return self.emit(op.name, operands, types or [v.type for v in op.results], op.attrs_with(**attrs), op.regions)


class Rewriter:
    """A method such as `xegpu_dpas` rewrites that op, and `other` the rest."""

    def __init__(self) -> None:
        self.parts: dict[Value, list[Value]] = {}
        self.counts: dict[Value, int] = {}  # of the parts in which regions hand a value on
        self.makers: dict[Value, Op] = {}
        self.unused: set[Value] = set()

    def other(self, b: KernelBuilder, op: Op) -> None:
        raise NotImplementedError

    def carried(self, b: KernelBuilder, value: Value, like: Value) -> list[Value]:
        """The parts of `value`, as `like` has them."""
        return self.parts[value]

    def bind(self, value: Value, like: Value, parts: Sequence[Value]) -> None:
        """The inverse of `carried`."""
        self.parts[value] = list(parts)

    def one(self, value: Value) -> Value:
        return self.parts[value][0]

    def function(self, function: Op, **attrs: object) -> Op:
        b, (body,) = KernelBuilder(), function.regions
        b.location = function.location
        ops = list(everything(function))
        self.makers = {v: op for op in ops for v in op.results}
        self.unused = self.makers.keys() - {
            v for op in ops for v in (*op.operands, *(v for r in op.regions for v in r.returns))
        }
        args = self.enter(b, body.args)
        self.block(b, body)
        with at(function):
            returns = tuple(self.whole(b, value) for value in body.returns)
        signature = function.attr("function_type")
        signature = signature._replace(inputs=tuple(v.type for v in args[: len(signature.inputs)]))
        # What the author left unused stays, and what only the rewriting did goes.
        kept = {part for value in self.unused for part in self.parts.get(value, ())}
        made = without_dead_ops(Region(args, tuple(b.ops), returns), kept, _has_effects)
        return Op(
            function.name, (), (), function.attrs_with(function_type=signature, **attrs), (made,), function.location
        )

    def enter(self, b: KernelBuilder, args: Sequence[Value]) -> tuple[Value, ...]:
        self.parts.update((arg, [arg]) for arg in args)
        return tuple(args)

    def whole(self, b: KernelBuilder, value: Value) -> Value:
        return self.one(value)

    def block(self, b: KernelBuilder, region: Region) -> None:
        for op in region.ops:
            b.location = op.location
            with at(op):
                need(not op.regions or op.name in SCF, f"its regions cannot be distributed. Use {', '.join(SCF)}.")
                getattr(self, op.name.replace(".", "_"), self.other)(b, op)

    def handed(self, b: KernelBuilder, values: Sequence[Value], likes: Sequence[Value]) -> list[Value]:
        """The parts of `values` in one row, each as its counterpart has them."""
        rows = [self.carried(b, value, like) for value, like in zip(values, likes, strict=True)]
        self.counts.update(zip(likes, map(len, rows), strict=True))
        return [part for row in rows for part in row]

    def received(self, values: Sequence[Value], likes: Sequence[Value], parts: Iterable[Value]) -> None:
        """The inverse of `handed`."""
        rest = iter(parts)
        for value, like in zip(values, likes, strict=True):
            self.bind(value, like, [next(rest) for _ in range(self.counts[like])])

    def scf_for(self, b: KernelBuilder, op: Op) -> None:
        (body,), bounds = op.regions, list(map(self.one, op.operands[:3]))
        inits = self.handed(b, op.operands[3:], carries := body.args[1:])

        def trip(inner: KernelBuilder, counter: Value, *args: Value) -> list[Value]:
            self.parts[body.args[0]] = [counter]
            self.received(carries, carries, args)
            self.block(inner, body)
            return self.handed(inner, body.returns, carries)

        region = b.region([v.type for v in (bounds[0], *inits)], trip)
        made = b.emit(op.name, bounds + inits, [v.type for v in inits], _plain(op), [region])
        self.received(op.results, carries, made)

    def scf_while(self, b: KernelBuilder, op: Op) -> None:
        test, body = op.regions
        inits = self.handed(b, op.operands, test.args)

        def tested(inner: KernelBuilder, *args: Value) -> list[Value]:
            self.received(test.args, test.args, args)
            self.block(inner, test)
            return [self.one(test.returns[0]), *self.handed(inner, test.returns[1:], body.args)]

        def trip(inner: KernelBuilder, *args: Value) -> list[Value]:
            self.received(body.args, body.args, args)
            self.block(inner, body)
            return self.handed(inner, body.returns, test.args)

        first = b.region([v.type for v in inits], tested)
        types = [v.type for v in first.returns[1:]]
        self.received(op.results, body.args, b.emit(op.name, inits, types, _plain(op), [first, b.region(types, trip)]))

    def scf_if(self, b: KernelBuilder, op: Op) -> None:
        regions = [b.region((), partial(self.branch, op, region)) for region in op.regions]
        made = b.emit(op.name, [self.one(op.operands[0])], [v.type for v in regions[0].returns], _plain(op), regions)
        self.received(op.results, op.results, made)

    def branch(self, op: Op, region: Region, b: KernelBuilder) -> list[Value]:
        self.block(b, region)
        return self.handed(b, region.returns, op.results)


def _plain(op: Op) -> tuple[tuple[str, object], ...]:
    return tuple((key, value) for key, value in op.attrs if not key.startswith("layout_"))


def _has_effects(op: Op) -> bool:
    return not (op.results and (is_scalar_op(op.name) or op.name.startswith(_PURE)))
