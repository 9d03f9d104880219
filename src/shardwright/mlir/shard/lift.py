"""Between a function of the Shard dialect and the form that the planners and the partitioner take.

There, an annotation is a constraint, `scf.for` and `scf.if` are the IR's own loop and branch, other regions are closed,
a reshape collapses and expands, and calls of functions without annotations are inlined.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

from shardwright.core.ir import Attrs, Op, Region, Value
from shardwright.core.ir.loops import BOUNDS, TRIPS
from shardwright.core.ir.program import MAX_NESTING, MAX_OPS, everything
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.sharding import Constraint, Mesh
from shardwright.mlir.asm.literals import INDEX, constant_array, make_constant
from shardwright.mlir.asm.places import error_at, errors_at, require
from shardwright.mlir.asm.syntax import mixed_list
from shardwright.mlir.dialects.shard import COLLECTIVES
from shardwright.mlir.dialects.structured import CAPTURES
from shardwright.mlir.shard.layout import Layout
from shardwright.mlir.shard.rules.boundary import PORTS
from shardwright.mlir.shard.rules.tensor import DIM

LAYOUT, FOR_USERS = "sw.layout", "annotate_for_users"
Ports = tuple[tuple[Layout, ...], tuple[Layout, ...]]
_CORE_NAMES = {"scf.for": "sw.scan", "scf.if": "sw.case"}
_SCF_NAMES = {ours: theirs for theirs, ours in _CORE_NAMES.items()}
_PER_DEVICE = {*COLLECTIVES, "shard.process_linear_index", "shard.process_multi_index"}


class Lifter:
    """`ports` has the boundaries of the functions that are partitioned too. `layouts` are those of the annotations."""

    def __init__(self, mesh: Mesh, functions: Mapping[str, Op], ports: Mapping[str, Ports]) -> None:
        self.mesh, self.functions, self.ports = mesh, functions, ports
        self.names: dict[Value, Value] = {}
        self.makers: dict[Value, Op] = {}
        self.layouts: dict[Value, Layout] = {}  # of each sharding value, and of each tensor that is said to have one
        self.inlining: list[str] = []
        self.count = 0
        self._constraints: dict[tuple[Layout, int], Constraint] = {}

    def fresh(self, values: Sequence[Value]) -> tuple[Value, ...]:
        made = tuple([Value(value.type) for value in values])
        self.names.update(zip(values, made, strict=True))
        return made

    def region(self, region: Region) -> Region:
        args, ops = self.fresh(region.args), list[Op]()
        returns = self.block(region, ops)
        return Region(args, tuple(ops), returns)

    def block(self, region: Region, ops: list[Op]) -> tuple[Value, ...]:
        self.count += len(region.ops)
        require(self.count <= MAX_OPS, f"it has more than {MAX_OPS:,} ops with calls inlined. Use loops.")
        for op in region.ops:
            operands = tuple([self.names[v] for v in op.operands])
            if op.name.startswith("shard."):
                with errors_at(op):
                    self.dialect(op, operands, ops)
            elif op.name == "func.call":
                self.call(op, operands, ops)
            elif op.name in _CORE_NAMES:
                ops.append(self.control(op, operands))
            elif op.name == "tensor.dim" and (dim := self.constant(operands[1])) in range(operands[0].rank):
                size = operands[0].shape[dim or 0]
                known = ("arith.constant", (), (("value", make_constant(size, INDEX)),))
                self.emit(op, ops, *(known if size != DYNAMIC else (op.name, operands, ((DIM, dim),))))
            elif op.name in ("tensor.reshape", "tosa.reshape") and _is_static(op):
                self.reshape(op, operands[0], ops)
            elif op.regions:
                self.closed(op, operands, ops)
            else:
                self.emit(op, ops, op.name, operands, op.attrs)
        return tuple([self.names[v] for v in region.returns])

    def emit(
        self,
        op: Op,
        ops: list[Op],
        name: str,
        operands: tuple[Value, ...],
        attrs: Attrs,
        regions: Sequence[Region] = (),
    ) -> Op:
        ops.append(made := Op(name, operands, self.fresh(op.results), attrs, tuple(regions), op.location))
        for result in made.results:
            self.makers[result] = made
        return made

    def constant(self, value: Value | int) -> int | None:
        if isinstance(value, int):
            return value
        maker = self.makers.get(value)
        return int(constant_array(maker.attr("value"))) if maker and maker.name == "arith.constant" else None

    def dialect(self, op: Op, operands: tuple[Value, ...], ops: list[Op]) -> None:
        require(
            op.name not in _PER_DEVICE,
            "this belongs to a function that is partitioned already. Remove it or the annotations.",
        )
        if op.name == "shard.shard":
            x, sharding = operands
            require(
                layout := self.layouts.get(sharding),
                "its sharding is not known before the program runs. Make it static.",
            )
            assert layout
            if (key := (layout, x.rank)) not in self._constraints:
                require(
                    len(layout.split_axes) <= x.rank or not layout.split,
                    "its sharding has too many entries. Drop some.",
                )
                self._constraints[key] = Constraint(layout.sharding(self.mesh, x.rank))
            attrs = ("constraint", self._constraints[key]), (LAYOUT, layout), (FOR_USERS, op.attr(FOR_USERS, False))
            self.layouts[self.emit(op, ops, "sw.copy", (x,), attrs).result] = layout
            if not op.attr(FOR_USERS):
                self.layouts.setdefault(x, layout)
        elif op.name == "shard.get_sharding":
            require(layout := self.layouts.get(operands[0]), "its operand has no sharding yet. Annotate that first.")
            assert layout
            self.layouts[self.emit(op, ops, "shard.sharding", (), layout.attrs()).result] = layout
        else:
            made = self.emit(op, ops, op.name, operands, op.attrs)
            if op.name == "shard.sharding":
                lists: list[Any] = [
                    tuple(map(self.constant, mixed_list(made, f"static_{key}")))
                    for key in ("halo_sizes", "sharded_dims_offsets")
                ]
                if None not in lists[0] + lists[1]:
                    partial = op.attr("partial_axes", ()), op.attr("partial_type", "sum")
                    self.layouts[made.result] = Layout(
                        op.attr("grid"), op.attr("split_axes"), lists[0], lists[1], *partial
                    )

    def reshape(self, op: Op, x: Value, ops: list[Op]) -> None:
        """As a collapse to the coarsest shape that both sides refine, and an expansion."""
        old, new = (list(accumulate(v.shape, mul)) for v in (x, op.result))
        ends = sorted(set(old) & set(new) - {1}) or [1]
        olds, news = (
            tuple(tuple(d for d, n in enumerate(side) if low < n <= high) for low, high in pairwise([0, *ends]))
            for side in (old, new)
        )
        if len(ends) < x.rank:
            middle = Value(x.type.with_shape(high // low for low, high in pairwise([1, *ends])))
            ops.append(Op("tensor.collapse_shape", (x,), (x := middle,), (("reassociation", olds),), (), op.location))
        if len(ends) < op.result.rank:
            self.emit(
                op,
                ops,
                "tensor.expand_shape",
                (x,),
                (("reassociation", news), ("static_output_shape", op.result.shape)),
            )
        else:
            self.names[op.result] = x

    def call(self, op: Op, operands: tuple[Value, ...], ops: list[Op]) -> None:
        name = op.attr("callee")
        callee, inlined = self.functions[name], any(v.type.kind == "tensor" for v in op.operands + op.results)
        if name in self.ports:
            self.emit(op, ops, op.name, operands, (*op.attrs, (PORTS, (self.mesh, *self.ports[name]))))
        elif inlined and callee.regions and name not in self.inlining and len(self.inlining) < MAX_NESTING:
            self.inlining.append(name)
            self.names.update(zip(callee.regions[0].args, operands, strict=True))
            self.names.update(zip(op.results, self.block(callee.regions[0], ops), strict=True))
            self.inlining.pop()
        else:
            self.emit(op, ops, op.name, operands, op.attrs)

    def control(self, op: Op, operands: tuple[Value, ...]) -> Op:
        regions = tuple(map(self.region, op.regions))
        attrs = op.attrs
        if op.name == "scf.for":
            start, stop, step = map(self.constant, operands[:BOUNDS])
            if start is not None and stop is not None and step and step > 0:
                attrs += ((TRIPS, len(range(start, stop, step))),)
        return Op(_CORE_NAMES[op.name], operands, self.fresh(op.results), attrs, regions, op.location)

    def closed(self, op: Op, operands: tuple[Value, ...], ops: list[Op]) -> None:
        for inner in everything(op):
            if inner.name == "shard.shard" or inner.name in _PER_DEVICE or inner.attr("callee") in self.ports:
                raise error_at(
                    inner, f"{inner.name} is inside {op.name}, whose body is not partitioned. Move it out of that op."
                )
        captures, regions = list(dict.fromkeys(v for region in op.regions for v in region.captures())), op.regions
        if captures:
            stand_ins = [{v: Value(v.type) for v in captures} for _ in regions]
            renamed = [(region.renamed(names), names) for region, names in zip(regions, stand_ins, strict=True)]
            regions = tuple(Region((*r.args, *names.values()), r.ops, r.returns) for r, names in renamed)
        attrs = (*op.attrs, (CAPTURES, len(captures))) if captures else op.attrs
        self.emit(op, ops, op.name, operands + tuple(self.names[v] for v in captures), attrs, regions)


def _is_static(op: Op) -> bool:
    ends = op.operands[:1] + op.results
    known = all(v.type.kind == "tensor" and v.rank and DYNAMIC not in v.shape for v in ends)
    return known and len(ends) == 2 and ends[0].type.size == ends[1].type.size > 0


def restored(region: Region) -> Region:
    """The inverse of lifting, as far as loops, branches and regions go."""
    ops = []
    for op in region.ops:
        if op.name in _SCF_NAMES:
            op = replace(op.map_control_flow(restored), name=_SCF_NAMES[op.name])
        elif n := op.attr(CAPTURES):
            opened = (r.renamed(dict(zip(r.args[-n:], op.operands[-n:], strict=True))) for r in op.regions)
            regions = tuple(Region(r.args[:-n], r.ops, r.returns) for r in opened)
            op = Op(op.name, op.operands[:-n], op.results, op.attrs_with(**{CAPTURES: None}), regions, op.location)
        ops.append(op)
    return Region(region.args, tuple(ops), region.returns)
