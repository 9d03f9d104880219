"""Write a function's chosen options down as annotations, from which partitioning finds the same options again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.partitioner.partition import rebuild_option
from shardwright.core.planner.decisions import Decisions
from shardwright.core.planner.graph import Graph
from shardwright.core.rules import Option
from shardwright.core.sharding import Sharding
from shardwright.mlir.shard.builder import GridBuilder
from shardwright.mlir.shard.function import AnnotatedFunction
from shardwright.mlir.shard.grid_sharding import GridSharding
from shardwright.mlir.shard.lift import restore_regions
from shardwright.mlir.shard.notes import ANNOTATION, FOR_USERS


def annotate_function(function: AnnotatedFunction, graph: Graph, decisions: Decisions) -> Op:
    """Return the `func.func` with an annotation where each tensor arises, and another where it is used."""
    body = _Annotator(graph, decisions).write_region(function.new_builder(), function.body, decisions.results)
    return function.op.with_regions([restore_regions(body)])


class _Annotator:
    """Copies a lifted body. The user's annotations stay as they are, and none is added that repeats one."""

    def __init__(self, graph: Graph, decisions: Decisions) -> None:
        self._decisions = decisions
        self._written: dict[Value, Value] = {}
        self._user_annotations: dict[Value, Op] = {}  # the one that gives each value
        self._annotated_by_user: set[Value] = set()  # the values of which the user has said how they arise
        self._wanted: dict[Value, dict[Sharding, None]] = defaultdict(dict)  # by its users, as an ordered set
        # A constant is made again for each sharding in which it is wanted.
        self._constant_options: dict[Value, dict[Sharding, Option]] = defaultdict(dict)
        self._written_constants: dict[tuple[Value, Sharding], Value] = {}

        for site in graph.sites:
            self._note_uses(site.op, decisions.options[site.op])
            self._note_user_annotation(site.op)
        for value, (op, rule) in reversed(decisions.constants.items()):
            for sharding in self._wanted[value]:
                option = rebuild_option(op, rule, sharding)
                self._constant_options[value][sharding] = option
                self._note_uses(op, option)

    def _note_uses(self, op: Op, option: Option) -> None:
        for value, sharding in zip(op.operands, option.operands, strict=True):
            self._wanted[value][sharding.reduced()] = None

    def _note_user_annotation(self, op: Op) -> None:
        if op.name == "sw.halos":
            self._user_annotations[op.result] = self._user_annotations.get(op.operands[0], op)
        elif op.attr(ANNOTATION):
            self._user_annotations[op.result] = op
            if not op.attr(FOR_USERS):
                self._annotated_by_user.update(op.operands)

    def write_region(self, b: GridBuilder, region: Region, result_shardings: Sequence[Sharding]) -> Region:
        args = tuple(Value(arg.type) for arg in region.args)
        self._define(b, region.args, args)
        for op in region.ops:
            b.location = op.location
            if op.name == "sw.halos":
                self._written[op.result] = self._written[op.operands[0]]
            elif annotation := op.attr(ANNOTATION):
                x = self._look_up(op.operands[0], op.attr("constraint").sharding)
                self._written[op.result] = _emit_annotation(b, x, annotation, op.attr(FOR_USERS))
            elif op.name in CONTROL_FLOW:
                self._write_control_flow(b, op)
            elif option := self._decisions.options.get(op):
                self._define(b, op.results, self._write_op(b, op, option))
            else:
                self._write_constant(b, op)
        returned = zip(region.returns, result_shardings, strict=False)
        returns = tuple(self._use(b, value, sharding, is_returned=True) for value, sharding in returned)
        return Region(args, tuple(b.ops), returns)

    def _write_op(self, b: GridBuilder, op: Op, option: Option) -> Sequence[Value]:
        operands = self._use_operands(b, op, option.operands)
        return b.emit(op.name, operands, [value.type for value in op.results], op.attrs, op.regions)

    def _write_control_flow(self, b: GridBuilder, op: Op) -> None:
        operands = self._use_operands(b, op, self._decisions.operand_shardings(op))
        regions = [
            self.write_region(b.nested(), region, self._decisions.return_shardings(op, region)) for region in op.regions
        ]
        results = b.emit(op.name, operands, [value.type for value in op.results], op.attrs, regions)
        self._define(b, op.results, results)

    def _write_constant(self, b: GridBuilder, op: Op) -> None:
        for sharding, option in self._constant_options[op.result].items():
            (x,) = self._write_op(b, op, option)
            if op.result not in self._annotated_by_user:
                x = _emit_annotation(b, x, option.results[0], for_users=False)
            self._written_constants[op.result, sharding] = x

    def _define(self, b: GridBuilder, values: Sequence[Value], written: Sequence[Value]) -> None:
        """Let each of `written` stand for one of `values`, and say in which sharding it arises."""
        for value, x in zip(values, written, strict=True):
            if value not in self._annotated_by_user:
                x = _emit_annotation(b, x, self._first_sharding(value), for_users=False)
            self._written[value] = x

    def _first_sharding(self, value: Value) -> Sharding:
        """The dialect cannot say that a value is partial, so of such a one return what it is first reduced to."""
        sharding = self._decisions.shardings[value]
        if not sharding.partial:
            return sharding
        tree = self._decisions.trees.get(value) or dict.fromkeys(self._wanted[value], sharding)
        return next((target for target, source in tree.items() if source == sharding), sharding)

    def _look_up(self, value: Value, sharding: Sharding) -> Value:
        return self._written.get(value) or self._written_constants[value, sharding.reduced()]

    def _use_operands(self, b: GridBuilder, op: Op, shardings: Sequence[Sharding]) -> list[Value]:
        return [self._use(b, value, sharding) for value, sharding in zip(op.operands, shardings, strict=True)]

    def _use(self, b: GridBuilder, value: Value, sharding: Sharding, is_returned: bool = False) -> Value:
        """Return what stands for `value`, annotated for a user that wants it in `sharding`."""
        x = self._look_up(value, sharding)
        own = self._user_annotations.get(value)
        if own and (is_returned or own.attr(FOR_USERS)):
            promised = own.attr("constraint").sharding
            if promised in (sharding, sharding.reduced()):
                return x
        return _emit_annotation(b, x, sharding, for_users=True)


def _emit_annotation(b: GridBuilder, x: Value, sharding: GridSharding | Sharding, for_users: bool) -> Value:
    if x.type.kind != "tensor":
        return x
    if isinstance(sharding, Sharding):
        sharding = b.grid_sharding(sharding.reduced(), x.shape)
    sharding_value = b.sharding_value(sharding)
    return b.emit_value("shard.shard", x.type, x=x, sharding=sharding_value, annotate_for_users=for_users or None)
