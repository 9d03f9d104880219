"""What the passes on kernels share: a walk in which each value becomes several, and loops carry them all."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any, Self

from shardwright.asm.builder import OpBuilder
from shardwright.asm.places import at, need
from shardwright.dialects.scalars import is_scalar_op
from shardwright.ir import Op, Region, Type, Value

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

    def other(self, b: KernelBuilder, op: Op) -> None:
        raise NotImplementedError

    def carried(self, b: KernelBuilder, value: Value, like: Value) -> list[Value]:
        """The parts of `value`, as `like` has them."""
        return self.parts[value]

    def bind(self, value: Value, parts: Sequence[Value]) -> None:
        self.parts[value] = list(parts)

    def one(self, value: Value) -> Value:
        return self.parts[value][0]

    def function(self, function: Op, **attrs: object) -> Op:
        b, (body,) = KernelBuilder(), function.regions
        b.location = function.location
        args = self.enter(b, body.args)
        self.block(b, body)
        with at(function):
            returns = tuple(self.whole(b, value) for value in body.returns)
        signature = function.attr("function_type")
        signature = signature._replace(inputs=tuple(v.type for v in args[: len(signature.inputs)]))
        made = pruned(Region(args, tuple(b.ops), returns), set())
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
                need(
                    not op.regions or op.name in ("scf.for", "scf.if"),
                    "its regions cannot be distributed. Use scf.for or scf.if.",
                )
                need(
                    not op.attr("sg_id_range"),
                    "a range of subgroups cannot be distributed. Test gpu.subgroup_id instead.",
                )
                getattr(self, op.name.replace(".", "_"), self.other)(b, op)

    def _spread(self, values: Sequence[Value], counts: Sequence[Sequence[Value]], made: Iterable[Value]) -> None:
        rest = iter(made)
        for value, parts in zip(values, counts, strict=True):
            self.bind(value, [next(rest) for _ in parts])

    def scf_for(self, b: KernelBuilder, op: Op) -> None:
        (body,), bounds = op.regions, list(map(self.one, op.operands[:3]))
        inits = [self.carried(b, init, arg) for init, arg in zip(op.operands[3:], body.args[1:], strict=True)]
        flat = [part for parts in inits for part in parts]

        def trip(inner: KernelBuilder, counter: Value, *args: Value) -> list[Value]:
            self.parts[body.args[0]] = [counter]
            self._spread(body.args[1:], inits, args)
            self.block(inner, body)
            return [
                x
                for value, arg in zip(body.returns, body.args[1:], strict=True)
                for x in self.carried(inner, value, arg)
            ]

        region = b.region([v.type for v in (bounds[0], *flat)], trip)
        for result, last in zip(op.results, body.args[1:], strict=True):
            self.alike(result, last)
        self._spread(op.results, inits, b.emit(op.name, bounds + flat, [v.type for v in flat], _plain(op), [region]))

    def scf_if(self, b: KernelBuilder, op: Op) -> None:
        counts: list[list[Value]] = []

        def branch(inner: KernelBuilder, region: Region) -> list[Value]:
            self.block(inner, region)
            counts[:] = [
                self.carried(inner, value, result) for value, result in zip(region.returns, op.results, strict=True)
            ]
            return [part for parts in counts for part in parts]

        regions = [b.region((), lambda inner, region=region: branch(inner, region)) for region in op.regions]
        made = b.emit(op.name, [self.one(op.operands[0])], [v.type for v in regions[0].returns], _plain(op), regions)
        self._spread(op.results, counts, made)

    def alike(self, result: Value, carry: Value) -> None:
        """A loop's result is as its carry was."""


def _plain(op: Op) -> tuple[tuple[str, object], ...]:
    return tuple((key, value) for key, value in op.attrs if not key.startswith("layout_"))


def pruned(region: Region, live: set[Value]) -> Region:
    """Without the ops that have no effect and whose results are not used."""
    ops = []
    live.update(region.returns)
    for op in reversed(region.ops):
        if (
            not (is_scalar_op(op.name) or op.name.startswith(_PURE))
            or not op.results
            or not live.isdisjoint(op.results)
        ):
            ops.append(op.with_regions(pruned(inner, live) for inner in op.regions) if op.regions else op)
            live.update(op.operands)
    return Region(region.args, tuple(reversed(ops)), region.returns)
