"""Where the values of a program for one device come from and go to, as far as that helps to name them."""

from __future__ import annotations

import re
from functools import cached_property

from shardwright.core.ir import Op, Value, traits
from shardwright.core.ir.loops import READS_SLICE, SCANNED, Scan
from shardwright.core.planner.graph import Graph
from shardwright.report.names import BoundaryNames

# The ops whose result only shows the elements of their operand in another way, each with a word for that way.
_RELABELLINGS = {
    "transpose": "transposed",
    "reshape": "reshaped",
    "convert": "converted",
    "broadcast_in_dim": "broadcast",
}
# An optimizer takes a gradient to a result through fewer ops in a row than this.
_MAX_UPDATE_OPS = 32
_PATH = re.compile(r"[\[.]")


class Lineage:
    """A *parameter* is an argument that is a leaf of a tree, so that its name has a path."""

    def __init__(self, graph: Graph, names: BoundaryNames) -> None:
        self._graph = graph
        self.arguments = dict(zip(graph.body.args, names.arguments, strict=True))
        self._results = dict(zip(graph.body.returns, names.results, strict=True))
        outputs = [output for op in graph.body.walk() if op.name == "sw.scan" for output in Scan.of(op).outputs]
        self._stacked_from = {output.carry.result: output.slice for output in outputs}

    def producer(self, value: Value) -> Op:
        return self._graph.producer(value).op

    def is_carry(self, value: Value) -> bool:
        """Whether a loop hands it from trip to trip. Its producer then takes the first value, and the next."""
        return self._graph.definitions[value].site in self._graph.carry_sites

    def origin(self, value: Value) -> tuple[Value, list[str]]:
        """The value that this one only relabels, and what was done to it since."""
        steps: list[str] = []
        while value not in self.arguments:
            inner, how = self._relabelled(value)
            if inner is None or inner not in self._graph.definitions:
                break
            value = inner
            if how:
                steps.insert(0, how)
        return value, list(dict.fromkeys(steps))

    def parameter_in(self, value: Value) -> str:
        """The parameter that the value is, perhaps quantized, sliced or constrained. "" if it is none."""
        return self._parameters.get(value, "")

    def parameter_read_by(self, op: Op) -> str:
        """The largest one among the operands of `op`, or ""."""
        operands = [value for value in op.operands if value in self._parameters]
        return self._parameters[max(operands, key=self._own_size)] if operands else ""

    def result_reached_by(self, value: Value) -> str:
        """A result to which the value leads element by element, as a gradient does to its weight, or ""."""
        return self._reached_results.get(value, "")

    def _relabelled(self, value: Value) -> tuple[Value | None, str]:
        """The value whose elements this one shows, if there is one, and a word for how."""
        if value in self._stacked_from:
            return self._stacked_from[value], "stacked"
        op = self.producer(value)
        if op.attr(SCANNED) == READS_SLICE:
            return op.operands[0], "sliced"
        if op.name in ("sw.copy", "sw.place") and len(op.operands) == 1 and not op.attr("constraint"):
            return op.operands[0], ""
        how = _RELABELLINGS.get(op.name.removeprefix("stablehlo."))
        return (op.operands[0], how) if how else (None, "")

    def _own_size(self, value: Value) -> int:
        """Its elements before any broadcast, by which a weight is told from its scale."""
        origin, _ = self.origin(value)
        return origin.type.size

    @cached_property
    def _parameters(self) -> dict[Value, str]:
        found = {value: name for value, name in self.arguments.items() if value.rank and _PATH.search(name)}
        for site in self._graph.sites:
            op = site.op
            if not (_keeps_elements(op) or op.name in traits.REDUCES) or found.keys().isdisjoint(op.operands):
                continue
            arrays = [value for value in op.operands if value in self._graph.definitions and self._own_size(value) > 1]
            if arrays and all(value in found for value in arrays):
                name = found[max(arrays, key=self._own_size)]
                found.update({result: name for result in op.results if result not in self.arguments})
        return found

    @cached_property
    def _reached_results(self) -> dict[Value, str]:
        found: dict[Value, str] = {}
        # A gradient leads to its weight and to the optimizer's state, and the weight has the shorter path.
        for result, name in sorted(self._results.items(), key=lambda item: len(item[1])):
            latest = {result}
            for _ in range(_MAX_UPDATE_OPS):
                latest = {value for value in latest if value not in found}
                found.update(dict.fromkeys(latest, name))
                latest = {operand for value in latest for operand in self._elementwise_operands(value)}
        return found

    def _elementwise_operands(self, value: Value) -> list[Value]:
        if value in self._stacked_from:
            return [self._stacked_from[value]]
        if value not in self._graph.definitions or value in self.arguments:
            return []
        op = self.producer(value)
        size = value.type.size
        return [operand for operand in op.operands if operand.type.size == size] if _keeps_elements(op) else []


def _keeps_elements(op: Op) -> bool:
    """Whether each element of its result comes from one element of each operand."""
    if op.name in traits.ELEMENTWISE or op.name in traits.COPIES_ELEMENTS:
        return op.name != "stablehlo.gather"  # What a lookup gives is an activation.
    return op.name == "sw.place" or op.attr(SCANNED) == READS_SLICE
