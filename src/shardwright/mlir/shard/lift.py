"""Between a function of the Shard dialect and the form that the planners and the partitioner take.

In that *lifted* form an annotation is a constraint, the loops and the branch of `scf` are the IR's own, other regions
use nothing from around them, a reshape collapses and expands, TOSA's slice and pad are those of the tensor dialect, and
calls of functions without annotations are inlined.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul

from shardwright.core.ir import Attrs, Op, Region, Value
from shardwright.core.ir.loops import BOUNDS, TRIPS
from shardwright.core.ir.program import MAX_NESTING, MAX_OPS, walk_all
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.sharding import Constraint, Mesh
from shardwright.mlir.asm.literals import INDEX, constant_array, make_constant
from shardwright.mlir.asm.places import Invalid, error_at, errors_at, require
from shardwright.mlir.asm.syntax import mixed_list
from shardwright.mlir.dialects.scf import loop_bounds
from shardwright.mlir.dialects.shard import COLLECTIVES
from shardwright.mlir.dialects.structured import CAPTURES
from shardwright.mlir.shard.grid_sharding import GridSharding
from shardwright.mlir.shard.notes import ANNOTATION, CONSTANT_DIM, FOR_USERS, PORTS, Ports
from shardwright.mlir.shard.tosa_views import pad_ops, slice_ops

_CORE_NAMES = {"scf.for": "sw.scan", "scf.if": "sw.case", "scf.while": "sw.while"}
_SCF_NAMES = {ours: theirs for theirs, ours in _CORE_NAMES.items()}
_PER_DEVICE = {*COLLECTIVES, "shard.process_linear_index", "shard.process_multi_index"}

Operands = tuple[Value, ...]


class Lifter:
    """Lifts one function. `ports` has the boundaries of those `functions` that are partitioned too."""

    def __init__(self, mesh: Mesh, functions: Mapping[str, Op], ports: Mapping[str, Ports]) -> None:
        # What each lifted `!shard.sharding` holds, and what each lifted tensor is annotated with.
        self.annotations: dict[Value, GridSharding] = {}
        self._mesh = mesh
        self._functions = functions
        self._ports = ports
        self._ops: list[Op] = []  # of the region that is being written
        self._op_count = 0
        self._lifted: dict[Value, Value] = {}
        self._constants: dict[Value, Op] = {}
        self._shapes: dict[Value, tuple[int, ...]] = {}  # what each constant `!tosa.shape` holds
        self._inlining: list[str] = []
        self._constraints: dict[tuple[GridSharding, int], Constraint] = {}  # by rank too

    def lift_region(self, region: Region) -> Region:
        outer_ops = self._ops
        self._ops = []
        args = self._define(region.args)
        returns = self._lift_ops(region)
        lifted = Region(args, tuple(self._ops), returns)
        self._ops = outer_ops
        return lifted

    def _lift_ops(self, region: Region) -> Operands:
        """Append the region's ops, and return what it returns."""
        self._op_count += len(region.ops)
        require(self._op_count <= MAX_OPS, f"it has more than {MAX_OPS:,} ops with calls inlined. Use loops.")
        for op in region.ops:
            operands = tuple([self._lifted[value] for value in op.operands])
            if op.name.startswith("shard."):
                with errors_at(op):
                    self._lift_shard_op(op, operands)
            elif op.name == "func.call":
                self._lift_call(op, operands)
            elif op.name == "scf.while":
                self._lift_while(op, operands)
            elif op.name in _CORE_NAMES:
                self._lift_control_flow(op, operands)
            elif op.name == "tensor.dim":
                self._lift_dim(op, operands)
            elif op.name in ("tensor.reshape", "tosa.reshape") and _is_static_reshape(op):
                self._lift_reshape(op, operands[0])
            elif op.name in ("tosa.slice", "tosa.pad") and (ops := self._as_tensor_ops(op, operands)):
                self._lift_ops(Region((), ops, ()))
            elif op.regions:
                self._close_regions(op, operands)
            else:
                self._emit(op, op.name, operands, op.attrs)
        return tuple([self._lifted[value] for value in region.returns])

    def _define(self, values: Sequence[Value]) -> Operands:
        lifted = tuple([Value(value.type) for value in values])
        self._lifted.update(zip(values, lifted, strict=True))
        return lifted

    def _emit(self, original: Op, name: str, operands: Operands, attrs: Attrs, regions: Sequence[Region] = ()) -> Op:
        """Append an op whose results stand for those of `original`."""
        op = Op(name, operands, self._define(original.results), attrs, tuple(regions), original.location)
        self._ops.append(op)
        if name == "tosa.const_shape" and (dense := op.attr("values") or op.attr("value")):
            self._shapes[op.result] = tuple(constant_array(dense).ravel().tolist())
        elif name == "arith.constant":
            self._constants[op.result] = op
        return op

    def _as_integer(self, value: Value | int) -> int | None:
        """Return the number that a lifted value is known to be."""
        if isinstance(value, int):
            return value
        constant = self._constants.get(value)
        return int(constant_array(constant.attr("value"))) if constant else None

    def _as_integers(self, values: Sequence[Value | int]) -> tuple[int, ...] | None:
        known = tuple(number for number in map(self._as_integer, values) if number is not None)
        return known if len(known) == len(values) else None

    def _lift_shard_op(self, op: Op, operands: Operands) -> None:
        if op.name in _PER_DEVICE:
            raise Invalid("this belongs to a function that is partitioned already. Remove it or the annotations.")
        if op.name == "shard.shard":
            self._lift_annotation(op, *operands)
        elif op.name == "shard.get_sharding":
            sharding = self.annotations.get(operands[0])
            if sharding is None:
                raise Invalid("its operand has no sharding yet. Annotate that first.")
            lifted = self._emit(op, "shard.sharding", (), sharding.op_attrs())
            self.annotations[lifted.result] = sharding
        else:
            lifted = self._emit(op, op.name, operands, op.attrs)
            if op.name == "shard.sharding":
                self._note_sharding(lifted)

    def _lift_annotation(self, op: Op, x: Value, sharding_value: Value) -> None:
        sharding = self.annotations.get(sharding_value)
        if sharding is None:
            raise Invalid("its sharding is not known before the program runs. Make it static.")
        for_users = op.attr(FOR_USERS, False)
        attrs = ("constraint", self._constraint(sharding, x.rank)), (ANNOTATION, sharding), (FOR_USERS, for_users)
        copy = self._emit(op, "sw.copy", (x,), attrs)
        self.annotations[copy.result] = sharding
        if not for_users:
            self.annotations.setdefault(x, sharding)

    def _constraint(self, sharding: GridSharding, rank: int) -> Constraint:
        if (sharding, rank) not in self._constraints:
            fits = len(sharding.split_axes) <= rank or not sharding.split_dims
            require(fits, "its sharding has too many entries. Drop some.")
            self._constraints[sharding, rank] = Constraint(sharding.on_mesh(self._mesh, rank))
        return self._constraints[sharding, rank]

    def _note_sharding(self, op: Op) -> None:
        """Remember what a `shard.sharding` holds, if all its operands are constants."""
        halo_sizes = self._as_integers(mixed_list(op, "static_halo_sizes"))
        offsets = self._as_integers(mixed_list(op, "static_sharded_dims_offsets"))
        if halo_sizes is None or offsets is None:
            return
        self.annotations[op.result] = GridSharding(
            grid=op.attr("grid"),
            split_axes=op.attr("split_axes"),
            halo_sizes=halo_sizes,
            sharded_dims_offsets=offsets,
            partial_axes=op.attr("partial_axes", ()),
            partial_type=op.attr("partial_type", "sum"),
        )

    def _lift_dim(self, op: Op, operands: Operands) -> None:
        x, index = operands
        dim = self._as_integer(index)
        if dim is None or not 0 <= dim < x.rank:
            self._emit(op, op.name, operands, op.attrs)
        elif x.shape[dim] == DYNAMIC:
            self._emit(op, op.name, operands, ((CONSTANT_DIM, dim),))
        else:
            self._emit(op, "arith.constant", (), (("value", make_constant(x.shape[dim], INDEX)),))

    def _lift_reshape(self, op: Op, x: Value) -> None:
        """Collapse to the finest shape that both sides refine, and expand from there."""
        old_products = list(accumulate(x.shape, mul))
        new_products = list(accumulate(op.result.shape, mul))
        shared = sorted((set(old_products) & set(new_products)) - {1}) or [1]
        if len(shared) < x.rank:
            collapsed = Value(x.type.with_shape(high // low for low, high in pairwise([1, *shared])))
            attrs: Attrs = (("reassociation", _reassociation(old_products, shared)),)
            self._ops.append(Op("tensor.collapse_shape", (x,), (collapsed,), attrs, (), op.location))
            x = collapsed
        if len(shared) < op.result.rank:
            attrs = ("reassociation", _reassociation(new_products, shared)), ("static_output_shape", op.result.shape)
            self._emit(op, "tensor.expand_shape", (x,), attrs)
        else:
            self._lifted[op.result] = x

    def _as_tensor_ops(self, op: Op, operands: Operands) -> tuple[Op, ...]:
        """Return what the tensor dialect has for a slice or a pad of TOSA. Nothing unless its amounts are constants."""
        amounts = self._shapes.get(operands[1]) if len(operands) == 3 else None
        if amounts is None:
            return ()
        with errors_at(op):
            return slice_ops(op, amounts) if op.name == "tosa.slice" else pad_ops(op, amounts)

    def _lift_call(self, op: Op, operands: Operands) -> None:
        name = op.attr("callee")
        callee = self._functions[name]
        has_tensors = any(value.type.kind == "tensor" for value in op.operands + op.results)
        can_inline = callee.regions and name not in self._inlining and len(self._inlining) < MAX_NESTING
        if name in self._ports:
            ports = self._ports[name]._replace(mesh=self._mesh)  # The caller may use more grids.
            self._emit(op, op.name, operands, (*op.attrs, (PORTS, ports)))
        elif has_tensors and can_inline:
            body = callee.regions[0]
            self._inlining.append(name)
            self._lifted.update(zip(body.args, operands, strict=True))
            self._lifted.update(zip(op.results, self._lift_ops(body), strict=True))
            self._inlining.pop()
        else:
            self._emit(op, op.name, operands, op.attrs)

    def _lift_control_flow(self, op: Op, operands: Operands) -> None:
        regions = [self.lift_region(region) for region in op.regions]
        attrs = op.attrs
        if op.name == "scf.for" and (bounds := self._as_integers(operands[:BOUNDS])):
            start, stop, step = loop_bounds(op, bounds)
            if step > 0:
                trips = max(0, (stop - start + step - 1) // step)
                attrs += ((TRIPS, trips),)
        self._emit(op, _CORE_NAMES[op.name], operands, attrs, regions)

    def _lift_while(self, op: Op, inits: Operands) -> None:
        """The IR's condition gives only a flag. A test that also passes on other values than it takes is run once
        before the loop, and again at the end of each trip. Its flag is then a carry.
        """
        test, body = op.regions
        if test.returns[1:] == test.args:
            condition = replace(test, returns=test.returns[:1])
            self._emit(op, "sw.while", inits, op.attrs, [self.lift_region(condition), self.lift_region(body)])
            return
        self._lifted.update(zip(test.args, inits, strict=True))
        tested = self._lift_ops(test)
        flag = Value(tested[0].type)
        next_test = test.renamed(dict(zip(test.args, body.returns, strict=True)))
        trip = self.lift_region(Region((flag, *body.args), body.ops + next_test.ops, next_test.returns))
        carries = tuple([Value(value.type) for value in tested])
        condition = Region(carries, (), carries[:1])
        self._emit(op.with_results([flag, *op.results]), "sw.while", tested, op.attrs, [condition, trip])

    def _close_regions(self, op: Op, operands: Operands) -> None:
        """Pass what the regions use from around them as further operands and arguments."""
        for inner in walk_all(op):
            if inner.name == "shard.shard" or inner.name in _PER_DEVICE or inner.attr("callee") in self._ports:
                message = f"{inner.name} is inside {op.name}, whose body is not partitioned. Move it out of that op."
                raise error_at(inner, message)
        captures = list(dict.fromkeys(value for region in op.regions for value in region.captures()))
        if not captures:
            self._emit(op, op.name, operands, op.attrs, op.regions)
            return
        regions = []
        for region in op.regions:
            new_args = {value: Value(value.type) for value in captures}
            regions.append(replace(region.renamed(new_args), args=(*region.args, *new_args.values())))
        operands += tuple(self._lifted[value] for value in captures)
        self._emit(op, op.name, operands, (*op.attrs, (CAPTURES, len(captures))), regions)


def _is_static_reshape(op: Op) -> bool:
    """Whether it is between tensors of one known size, neither of them empty or of rank 0."""
    if not op.operands or len(op.results) != 1:
        return False
    old = op.operands[0].type
    new = op.result.type
    are_static = all(type.kind == "tensor" and type.rank and DYNAMIC not in type.shape for type in (old, new))
    return are_static and old.size == new.size > 0


def _reassociation(products: Sequence[int], ends: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Group a shape's dimensions so that its running `products` reach one of `ends` in each group.

    >>> _reassociation([2, 12, 60], [12, 60])
    ((0, 1), (2,))
    """
    groups = []
    for low, high in pairwise([0, *ends]):
        groups.append(tuple(dim for dim, product in enumerate(products) if low < product <= high))
    return tuple(groups)


def restore_regions(region: Region) -> Region:
    """Undo what lifting did to loops, branches and other regions."""
    ops = []
    for op in region.ops:
        if op.name in _SCF_NAMES:
            op = replace(op.map_control_flow(restore_regions), name=_SCF_NAMES[op.name])
        elif op.attr(CAPTURES):
            op = _open_regions(op)
        if op.name == "scf.while":
            condition, body = op.regions
            op = op.with_regions([replace(condition, returns=condition.returns + condition.args), body])
        ops.append(op)
    return region.with_ops(ops)


def _open_regions(op: Op) -> Op:
    """The inverse of `Lifter._close_regions`."""
    captured = op.attr(CAPTURES)
    regions = []
    for region in op.regions:
        captures = dict(zip(region.args[-captured:], op.operands[-captured:], strict=True))
        regions.append(replace(region.renamed(captures), args=region.args[:-captured]))
    return op.with_operands(op.operands[:-captured]).with_attrs({CAPTURES: None}).with_regions(regions)
