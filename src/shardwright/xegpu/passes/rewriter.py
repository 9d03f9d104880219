"""The walk that all passes on kernels share.

Each old value becomes a list of new ones, its parts: the blocks of a vector, say, or the offsets of a descriptor.
A loop or a branch that passed the value on passes all its parts on.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from shardwright.core.ir import Attrs, Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import walk_all
from shardwright.mlir.asm.places import errors_at, require
from shardwright.mlir.dialects.scalars import is_scalar_op
from shardwright.mlir.dialects.scf import SCF_OPS
from shardwright.xegpu.kernel import defining_ops
from shardwright.xegpu.passes.builder import KernelBuilder

_PURE_PREFIXES = ("vector.", "xegpu.create_", "xegpu.load", "xegpu.convert_layout", "gpu.lane_id", "gpu.subgroup_id")


class Rewriter:
    """A method such as `visit_xegpu_dpas` rewrites that op, and `visit_default` the rest.

    Of the values that stand for one thing in control flow, such as a loop's first carry, its next one and its result,
    one is the model. All are passed in the parts that the model has.
    """

    def __init__(self) -> None:
        self.parts: dict[Value, list[Value]] = {}
        self.definitions: dict[Value, Op] = {}  # in the old function
        self.unused: set[Value] = set()  # in the old function
        self._part_counts: dict[Value, int] = {}  # by model

    def visit_default(self, b: KernelBuilder, op: Op) -> None:
        raise NotImplementedError

    def rewrite_arguments(self, b: KernelBuilder, args: Sequence[Value]) -> tuple[Value, ...]:
        """Give the function's arguments their parts, and return the new arguments."""
        self.replace(args, args)
        return tuple(args)

    def whole(self, b: KernelBuilder, value: Value) -> Value:
        """One new value with all of `value`."""
        return self.single(value)

    def parts_to_pass(self, b: KernelBuilder, value: Value, model: Value) -> list[Value]:
        """The parts of `value`, as `model` has them."""
        return self.parts[value]

    def bind_passed(self, value: Value, model: Value, parts: Sequence[Value]) -> None:
        """The inverse of `parts_to_pass`."""
        self.parts[value] = list(parts)

    def single(self, value: Value) -> Value:
        """The part of a value that has only one."""
        return self.parts[value][0]

    def replace(self, olds: Iterable[Value], news: Iterable[Value]) -> None:
        """Give each old value one part."""
        for old, new in zip(olds, news, strict=True):
            self.parts[old] = [new]

    def rewrite_function(self, function: Op, **attrs: object) -> Op:
        """The new function, which also has `attrs`."""
        (body,) = function.regions
        self.definitions = defining_ops(function)
        self.unused = self.definitions.keys() - _used_values(function)

        b = KernelBuilder()
        b.location = function.location
        args = self.rewrite_arguments(b, body.args)
        self.rewrite_ops(b, body)
        with errors_at(function):
            returns = tuple(self.whole(b, value) for value in body.returns)

        # What the author left unused stays, and what only the rewriting did goes.
        kept = {part for value in self.unused for part in self.parts.get(value, ())}
        region = without_dead_ops(Region(args, tuple(b.ops), returns), kept, _has_effects)
        signature = function.attr("function_type")
        inputs = tuple(arg.type for arg in args[: len(signature.inputs)])
        new_attrs = function.attrs_with(function_type=signature._replace(inputs=inputs), **attrs)
        return Op(function.name, (), (), new_attrs, (region,), function.location)

    def rewrite_ops(self, b: KernelBuilder, region: Region) -> None:
        for op in region.ops:
            b.location = op.location
            visit = getattr(self, f"visit_{op.name.replace('.', '_')}", self.visit_default)
            with errors_at(op):
                require(
                    not op.regions or op.name in SCF_OPS,
                    f"its regions cannot be distributed. Use {', '.join(SCF_OPS)}.",
                )
                visit(b, op)

    def _flatten(self, b: KernelBuilder, values: Sequence[Value], models: Sequence[Value]) -> list[Value]:
        """The parts of all `values` in one list, each as its model has them."""
        flat = []
        for value, model in zip(values, models, strict=True):
            parts = self.parts_to_pass(b, value, model)
            self._part_counts[model] = len(parts)
            flat += parts
        return flat

    def _unflatten(self, values: Sequence[Value], models: Sequence[Value], flat: Iterable[Value]) -> None:
        remaining = iter(flat)
        for value, model in zip(values, models, strict=True):
            self.bind_passed(value, model, [next(remaining) for _ in range(self._part_counts[model])])

    def visit_scf_for(self, b: KernelBuilder, op: Op) -> None:
        (body,) = op.regions
        counter, *carries = body.args
        low, high, step = map(self.single, op.operands[:3])
        inits = self._flatten(b, op.operands[3:], carries)
        types = [init.type for init in inits]

        def emit_body(inner: KernelBuilder, new_counter: Value, *args: Value) -> list[Value]:
            self.parts[counter] = [new_counter]
            self._unflatten(carries, carries, args)
            self.rewrite_ops(inner, body)
            return self._flatten(inner, body.returns, carries)

        region = b.region([low.type, *types], emit_body)
        results = b.emit(op.name, [low, high, step, *inits], types, _without_layouts(op), [region])
        self._unflatten(op.results, carries, results)

    def visit_scf_while(self, b: KernelBuilder, op: Op) -> None:
        test, body = op.regions
        condition, *passed = test.returns
        inits = self._flatten(b, op.operands, test.args)

        def emit_test(inner: KernelBuilder, *args: Value) -> list[Value]:
            self._unflatten(test.args, test.args, args)
            self.rewrite_ops(inner, test)
            return [self.single(condition), *self._flatten(inner, passed, body.args)]

        def emit_body(inner: KernelBuilder, *args: Value) -> list[Value]:
            self._unflatten(body.args, body.args, args)
            self.rewrite_ops(inner, body)
            return self._flatten(inner, body.returns, test.args)

        new_test = b.region([init.type for init in inits], emit_test)
        types = [value.type for value in new_test.returns[1:]]
        new_body = b.region(types, emit_body)
        results = b.emit(op.name, inits, types, _without_layouts(op), [new_test, new_body])
        self._unflatten(op.results, body.args, results)

    def visit_scf_if(self, b: KernelBuilder, op: Op) -> None:
        regions = [b.region((), partial(self.rewrite_branch, op, region)) for region in op.regions]
        types = [value.type for value in regions[0].returns]
        results = b.emit(op.name, [self.single(op.operands[0])], types, _without_layouts(op), regions)
        self._unflatten(op.results, op.results, results)

    def rewrite_branch(self, op: Op, region: Region, b: KernelBuilder) -> list[Value]:
        """Write one region of an scf.if, and return what it yields."""
        self.rewrite_ops(b, region)
        return self._flatten(b, region.returns, op.results)


def _used_values(function: Op) -> set[Value]:
    used: set[Value] = set()
    for op in walk_all(function):
        used.update(op.operands)
        for region in op.regions:
            used.update(region.returns)
    return used


def _without_layouts(op: Op) -> Attrs:
    return tuple((key, value) for key, value in op.attrs if not key.startswith("layout_"))


def _has_effects(op: Op) -> bool:
    is_pure = is_scalar_op(op.name) or op.name.startswith(_PURE_PREFIXES)
    return not (op.results and is_pure)
