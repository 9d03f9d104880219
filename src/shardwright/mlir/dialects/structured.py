"""Every linalg op as the generic one that it stands for: a nest of loops, a map for each operand, and a scalar body.

The verifier, the interpreter and the sharding rules all read this form, so none of them knows the ops by name.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from xdsl.ir.affine import AffineDimExpr

from shardwright.core.ir import Attrs, Op, Region, Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.places import Invalid, require
from shardwright.mlir.asm.syntax import OUTS, SYNTAX
from shardwright.mlir.dialects.named_linalg import IndexingMap, named_body, named_indexing, parse_maps, projection

# So many of an op's last operands, and of its regions' last arguments, stand for values from around it.
CAPTURES = "sw.captures"


class Structure(NamedTuple):
    """What a linalg op computes."""

    maps: tuple[IndexingMap, ...]  # for each operand
    reductions: tuple[bool, ...]  # for each loop, whether it is one
    body: Region  # takes an element of each operand, then any captures, and gives the new element of each output
    outs: int  # how many of the last operands are outputs

    @property
    def ins(self) -> int:
        """How many operands come before the outputs."""
        return len(self.maps) - self.outs

    def sizes(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        """Return the number of trips of each loop, on operands of these shapes."""
        trips: dict[int, int] = {}
        for map, shape in zip(self.maps, shapes, strict=False):
            for expr, size in zip(map, shape, strict=True):
                if not isinstance(expr, AffineDimExpr):
                    continue
                loop = expr.position
                known = trips.get(loop, DYNAMIC)
                if known != size and DYNAMIC not in (known, size):
                    raise Invalid(f"loop d{loop} has {known} trips in one operand and {size} in another.")
                trips[loop] = size if known == DYNAMIC else known
        require(
            len(trips) == len(self.reductions), "a loop indexes no dimension alone, so it has no size. Make it do so."
        )
        return [trips[loop] for loop in range(len(trips))]


def structure_of(op: Op) -> Structure:
    """Return the loops, maps and body of a linalg op."""
    own_operands = op.operands[: len(op.operands) - op.attr(CAPTURES, 0)]
    types = tuple([operand.type for operand in own_operands])
    outs = op.attr(OUTS, 0)
    require(0 < outs <= len(types), "it has no outs. Give it one.")
    if op.name not in ("linalg.generic", "linalg.reduce", "linalg.map"):
        return _named_structure(op.name, op.attrs, types)

    require(len(op.regions) == 1, "it needs one region.")
    (body,) = op.regions
    if op.name == "linalg.generic":
        reductions = tuple(kind == "reduction" for kind in op.attr("iterator_types"))
        return Structure(parse_maps(op.attr("indexing_maps"), len(reductions)), reductions, body, outs)
    if op.name == "linalg.reduce":
        return _reduce_structure(types, op.attr("dimensions", ()), body, outs)
    if len(body.args) < len(op.operands):  # Before LLVM 22, the body of linalg.map did not get the output.
        args = list(body.args)
        args.insert(len(types) - 1, Value(Type.scalar(types[-1].dtype)))
        body = Region(tuple(args), body.ops, body.returns)
    return _reduce_structure(types, (), body, outs)


def _reduce_structure(types: Sequence[Type], dims: Sequence[int], body: Region, outs: int) -> Structure:
    """The inputs have every loop as a dimension, and the outputs all but `dims`."""
    loops = range(types[0].rank)
    require(all(dim in loops for dim in dims), f"its dimensions must lie between 0 and {len(loops) - 1}.")
    input_map = projection(loops)
    output_map = projection(loop for loop in loops if loop not in dims)
    maps = (input_map,) * (len(types) - outs) + (output_map,) * outs
    return Structure(maps, tuple(loop in dims for loop in loops), body, outs)


@lru_cache(maxsize=4096)
def _named_structure(op_name: str, attrs: Attrs, types: tuple[Type, ...]) -> Structure:
    name = op_name.removeprefix("linalg.")
    # Any other attribute is the user's own text, even if another op declares one of that name.
    declared = {key: value for key, value in attrs if key in SYNTAX[op_name].kinds}
    indexing = named_indexing(name, declared, types)
    output_map = indexing.maps[-1]
    reductions = tuple(AffineDimExpr(loop) not in output_map for loop in range(indexing.loop_count))
    return Structure(indexing.maps, reductions, named_body(name, declared, types), outs=1)


class Accumulation(NamedTuple):
    """How a body updates an output: its new element is `combiner` of the old one and `term`."""

    combiner: Op
    term: Value


def find_accumulations(structure: Structure) -> list[Accumulation] | None:
    """Return how each output accumulates, or None if the body does anything else with an old or a new element."""
    body = structure.body
    defining_ops = {result: op for op in body.ops for result in op.results}
    uses: Counter[Value] = Counter()
    for op in body.ops:
        uses.update(op.operands)
        for region in op.regions:
            uses.update(region.captures())

    accumulations = []
    for old, new in zip(body.args[structure.ins :], body.returns, strict=False):
        combiner = defining_ops.get(new)
        if not combiner or len(combiner.operands) != 2 or old not in combiner.operands:
            return None
        if uses[old] > 1 or uses[new]:
            return None
        left, right = combiner.operands
        accumulations.append(Accumulation(combiner, right if left is old else left))
    return accumulations
