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
from shardwright.mlir.shard.layout import Layout
from shardwright.mlir.shard.lift import FOR_USERS, LAYOUT, restored


def annotated(function: AnnotatedFunction, graph: Graph, decisions: Decisions) -> Op:
    body = _Annotator(graph, decisions).region(function.builder(), function.body, decisions.results)
    return function.function.with_regions([restored(body)])


class _Annotator:
    def __init__(self, graph: Graph, decisions: Decisions) -> None:
        self.decisions = decisions
        self.names: dict[Value | tuple[Value, Sharding], Value] = {}
        self.said: dict[Value, Op] = {}  # the annotation that gives each value, if the user wrote one
        self.produced: set[Value] = set()
        # A constant is made again for each sharding in which it is wanted.
        self.wanted: dict[Value, dict[Sharding, None]] = defaultdict(dict)
        self.copies: dict[Value, dict[Sharding, Option]] = defaultdict(dict)
        for op, *_ in graph.sites:
            for value, sharding in zip(op.operands, self.decisions.options[op].operands, strict=True):
                self.wanted[value][sharding.reduced()] = None
            if op.attr(LAYOUT):
                self.produced.update(() if op.attr(FOR_USERS) else op.operands)
            if op.attr(LAYOUT) or op.name == "sw.halos":
                self.said[op.result] = self.said.get(op.operands[0], op) if op.name == "sw.halos" else op
        for value, (op, rule) in reversed(self.decisions.constants.items()):
            for sharding in self.wanted[value]:
                self.copies[value][sharding] = option = rebuild_option(op, rule, sharding)
                for operand, own in zip(op.operands, option.operands, strict=True):
                    self.wanted[operand][own.reduced()] = None

    def tag(self, b: GridBuilder, x: Value, layout: Layout | Sharding, for_users: bool) -> Value:
        if x.type.kind != "tensor":
            return x
        layout = b.layout(layout.reduced(), x.shape) if isinstance(layout, Sharding) else layout
        return b.emit_value("shard.shard", x.type, x=x, sharding=b.sharding(layout), **{FOR_USERS: for_users or None})

    def use(self, b: GridBuilder, value: Value, sharding: Sharding, returned: bool = False) -> Value:
        x, said = self.names.get(value) or self.names[value, sharding.reduced()], self.said.get(value)
        enough = (
            said
            and (returned or said.attr(FOR_USERS))
            and said.attr("constraint").sharding in (sharding, sharding.reduced())
        )
        return x if enough else self.tag(b, x, sharding, True)

    def define(self, b: GridBuilder, values: Sequence[Value], made: Sequence[Value]) -> None:
        for value, x in zip(values, made, strict=True):
            sharding = self.decisions.shardings[value]
            if sharding.partial:  # The dialect cannot say that, so say what it is first reduced to.
                tree = self.decisions.trees.get(value) or dict.fromkeys(self.wanted[value], sharding)
                sharding = next((target for target, source in tree.items() if source == sharding), sharding)
            self.names[value] = x if value in self.produced else self.tag(b, x, sharding, False)

    def region(self, b: GridBuilder, region: Region, wanted: Sequence[Sharding]) -> Region:
        args = tuple(Value(arg.type) for arg in region.args)
        self.define(b, region.args, args)
        for op in region.ops:
            b.location = op.location
            if op.name == "sw.halos":
                self.names[op.result] = self.names[op.operands[0]]
            elif layout := op.attr(LAYOUT):
                x = (
                    self.names.get(op.operands[0])
                    or self.names[op.operands[0], op.attr("constraint").sharding.reduced()]
                )
                self.names[op.result] = self.tag(b, x, layout, op.attr(FOR_USERS))
            elif op.name in CONTROL_FLOW:
                self.control(b, op)
            elif option := self.decisions.options.get(op):
                self.define(b, op.results, self.again(b, op, option))
            else:
                for sharding, option in self.copies[op.result].items():
                    (x,) = self.again(b, op, option)
                    own = op.result in self.produced
                    self.names[op.result, sharding] = x if own else self.tag(b, x, option.results[0], False)
        returns = tuple(self.use(b, v, s, True) for v, s in zip(region.returns, wanted, strict=False))
        return Region(args, tuple(b.ops), returns)

    def again(self, b: GridBuilder, op: Op, option: Option) -> Sequence[Value]:
        operands = [self.use(b, v, s) for v, s in zip(op.operands, option.operands, strict=True)]
        return b.emit(op.name, operands, [v.type for v in op.results], op.attrs, op.regions)

    def control(self, b: GridBuilder, op: Op) -> None:
        wanted = self.decisions.operand_shardings(op)
        operands = [self.use(b, value, sharding) for value, sharding in zip(op.operands, wanted, strict=True)]
        regions = [
            self.region(b.nested(), region, self.decisions.return_shardings(op, region)) for region in op.regions
        ]
        b.location = op.location
        self.define(b, op.results, b.emit(op.name, operands, [v.type for v in op.results], op.attrs, regions))
