"""Walk the functions, regions and ops of an MLIR module, and build ours.

An op is copied as it is unless `_HANDLERS` names it. A `ShardingError` from here lacks its place, which is the reader's
`location` at that moment. Code is *manual* inside a `shard_map`: it is written for the tiles along some axes.

This runs once for each op of a large program, and each question to an MLIR object is slow, so few are asked twice.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from jax.extend.mlir import ir

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Attrs, Dense, Location, Op, Region, Type, Value
from shardwright.core.ir.attributes import symbols
from shardwright.core.ir.collectives import TRANSFERS
from shardwright.core.ir.program import DEVICE, HOST, MAX_NESTING
from shardwright.core.ir.types import is_complex
from shardwright.core.sharding import Constraint
from shardwright.stablehlo.device import WRITTEN_COLLECTIVES
from shardwright.stablehlo.marks import FRONTEND
from shardwright.stablehlo.reader.convert import ELIDED_CONSTANT, SourceCache, attribute_of, complex_literal, type_of
from shardwright.stablehlo.reader.gspmd import PORT, PORT_TARGETS
from shardwright.stablehlo.reader.shardings import ShardingReader
from shardwright.stablehlo.reader.transfers import COLLECTIVE_CALLS, TransferReader
from shardwright.stablehlo.rules.opaque import ON_DEVICE
from shardwright.stablehlo.write import PLACEMENT, STABLEHLO_NAMES

# What stands for an MLIR value: one of our values, or for a tuple a list of what stands for its elements.
Tree: TypeAlias = "Value | list[Tree]"

# The attribute with which a custom call names a Python object by its number.
_HOSTED = "shardwright.hosted"
# The reader acts on these attributes, and does not copy them.
CONSUMED_ATTRIBUTES = frozenset({_HOSTED, "sdy.sharding", "mhlo.sharding"})

_SHARDING_RULE = "sdy.sharding_rule"
# Shardy's collectives take and give whole values. Each only changes a sharding, to its `out_sharding`.
SDY_COLLECTIVES = (
    "sdy.all_gather",
    "sdy.all_reduce",
    "sdy.all_slice",
    "sdy.all_to_all",
    "sdy.collective_permute",
    "sdy.reduce_scatter",
    "sdy.replicated_to_unreduced",
    "sdy.sharded_to_unreduced",
)
# The custom calls that XLA turns a placement into, and the kind of memory that each copies to.
_MOVES = {"MoveToHost": HOST, "MoveToDevice": DEVICE}

_RETURNS = {"func.return", "stablehlo.return", "sdy.return", "mhlo.return"}
_CORE_NAMES = {theirs: ours for ours, theirs in STABLEHLO_NAMES.items()}
# These can take and give the elements of a tuple in its place. Any other op keeps its tuples.
_TAKE_TUPLES_APART = {
    "func.call",
    "stablehlo.if",
    "stablehlo.composite",
    "sdy.named_computation",
    "chlo.top_k",
    *STABLEHLO_NAMES,
}
_CALLEE_ATTRIBUTES = ("callee", "decomposition", "called_computations")
_TOO_DEEP = f"regions and calls nest more than {MAX_NESTING} deep. Flatten the program."

_BUFFER = "works on a pinned buffer, which cannot be cut into tiles. Use a ref without pinning it."
_REFUSED_CALLS = {
    "InspectSharding": "asks XLA's partitioner for a sharding, and that does not run. Read plan.explain() instead.",
    "CreateBuffer": _BUFFER,
    "Pin": _BUFFER,
    "Unpin": _BUFFER,
}


def attach_hosted(custom_call: ir.Operation, payload: object, hosted: list[object]) -> None:
    """Make a custom call refer to a Python object. A reader that is given `hosted` sets it as the op's `sw.hosted`."""
    custom_call.attributes[_HOSTED] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(hosted))
    hosted.append(payload)


class FunctionReader:
    """Reads a function and all that it calls into `bodies`, and holds what their regions share."""

    def __init__(
        self, functions: Mapping[str, ir.Operation], shardings: ShardingReader, name: str, hosted: Sequence[object]
    ) -> None:
        self.shardings = shardings
        self.transfers = TransferReader(shardings)
        self.hosted = hosted
        self.bodies: dict[str, Region] = {}
        self.values: dict[ir.Value, Tree] = {}
        self.has_tuples = False  # Until the first is met, every tree is a value.
        self.has_hlo_ports = False
        self.find_source = SourceCache(name).find
        self.location: Location = partial(self.find_source, next(iter(functions.values())).location)
        self.functions = functions
        self._read_as_manual: set[str] = set()
        self._call_stack: list[str] = []
        self._types: dict[ir.Type, Type] = {}
        self._attributes: dict[ir.Attribute, object] = {}
        self._depth = 0  # of the regions and calls around the current op
        self._deepest = 0  # the most that `_depth` has been in the current function
        self._heights: dict[str, int] = {}  # how much a call of each function adds to that

    def read_function(self, name: str, is_manual: bool) -> Region:
        if name in self._call_stack:
            raise ShardingError(f"the function @{name} calls itself. Write the recursion as a loop.")
        # In manual code XLA's shardings are not read, so what was read there will not do elsewhere.
        if name not in self.bodies or (name in self._read_as_manual and not is_manual):
            self._read_body(name, is_manual)
        self._deepest = max(self._deepest, self._depth + self._heights[name])
        if self._deepest > MAX_NESTING:
            raise ShardingError(_TOO_DEEP)
        return self.bodies[name]

    def _read_body(self, name: str, is_manual: bool) -> None:
        body = self.functions[name].regions[0]
        if not len(body.blocks):
            raise ShardingError(f"the function @{name} has no body. Define it in the module.")
        if is_manual:
            self._read_as_manual.add(name)
        else:
            self._read_as_manual.discard(name)
        deepest_in_caller = self._deepest
        self._deepest = self._depth
        self._call_stack.append(name)
        self.bodies[name] = self.read_region(body, is_manual)
        self._call_stack.pop()
        self._heights[name] = self._deepest - self._depth
        self._deepest = deepest_in_caller

    def read_region(self, region: ir.Region, is_manual: bool) -> Region:
        blocks = region.blocks
        if len(blocks) != 1:
            raise ShardingError("a region has several blocks. Use stablehlo.case and stablehlo.while for control flow.")
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ShardingError(_TOO_DEEP)
        self._deepest = max(self._deepest, self._depth)
        body = _BlockReader(self, is_manual).read(blocks[0])
        self._depth -= 1
        return body

    def define(self, values: Iterable[ir.Value]) -> list[Tree]:
        """Make what stands for each of `values` from here on."""
        trees = []
        for value in values:
            type = self._types.get(value.type)
            tree = Value(type) if type and not self.has_tuples else self._new_tree(value.type)
            self.values[value] = tree
            trees.append(tree)
        return trees

    def _new_tree(self, type: ir.Type) -> Tree:
        if isinstance(type, ir.TupleType):
            self.has_tuples = True
            return [self._new_tree(type.get_type(i)) for i in range(type.num_types)]
        return Value(self.read_type(type))

    def read_type(self, type: ir.Type) -> Type:
        ours = self._types.get(type)
        if ours is None:
            ours = self._types[type] = type_of(type)
        return ours

    def read_attributes(self, attributes: ir.OpAttributeMap) -> Attrs:
        """All but the consumed ones, and Shardy's notes. Those speak of whole values and of the module's meshes."""
        attrs = []
        for key, attribute in attributes.items():
            if key not in CONSUMED_ATTRIBUTES and not key.startswith("sdy."):
                ours = self._attributes.get(attribute)
                if ours is None:
                    ours = self._attributes[attribute] = self._convert_attribute(attribute)
                attrs.append((key, ours))
        return tuple(attrs)

    def _convert_attribute(self, attribute: ir.Attribute) -> object:
        ours = attribute_of(attribute)
        if isinstance(ours, str) and ours.startswith("#stablehlo.replica_group_mesh_axes"):
            return Dense.ints(self.shardings.replica_groups(ours))
        if isinstance(ours, str) and ours.startswith("dense_resource<"):
            raise ShardingError(ELIDED_CONSTANT)
        return ours


class _BlockReader:
    """Reads the one block of a region into `ops`."""

    def __init__(self, reader: FunctionReader, is_manual: bool) -> None:
        self.reader = reader
        self.values = reader.values
        self.is_manual = is_manual
        self.ops: list[Op] = []
        self.groups: dict[int, list[ir.Value]] = {}  # the members of each sharding group so far
        self.replaced: dict[ir.Value, Tree] = {}  # what stood for a value before a constrained copy took its place

    def read(self, block: ir.Block) -> Region:
        reader = self.reader
        values = self.values
        args = tuple(_leaves(reader.define(block.arguments)))
        for view in block.operations:
            op = view.operation
            name = op.name
            operands = [values[operand] for operand in op.operands]
            if name in _RETURNS:
                values.update(self.replaced)  # The copies are not visible outside the block.
                return Region(args, tuple(self.ops), tuple(_leaves(operands)))
            reader.location = partial(reader.find_source, op.location)
            _HANDLERS.get(name, _BlockReader.read_plain)(self, op, name, operands)
        raise ShardingError("a region does not end in a return. Give a StableHLO module.")

    # The handlers.

    def read_plain(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        if name.endswith(".constant") and is_complex(self.reader.read_type(op.result.type).dtype):
            self.emit(op, name, operands, (("value", complex_literal(op)),))
            return
        attributes = op.attributes
        count = len(attributes)
        attrs = self.reader.read_attributes(attributes) if count else ()
        self.emit(op, _CORE_NAMES.get(name, name), operands, attrs)
        if len(attrs) < count:
            self.constrain_results(op)

    def read_call(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        attrs = self.reader.read_attributes(op.attributes)
        callee = self.reader.functions[op.attributes["callee" if name == "func.call" else "decomposition"].value]
        ins, outs = self.reader.shardings.of_callee(callee)
        self.emit_call(op, name, self.constrain_each(operands, ins), attrs)
        self.constrain_later_uses(op.results, outs)

    def read_named_computation(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        ins, outs = self.reader.shardings.of_named_computation(op)
        self.emit(op, name, self.constrain_each(operands, ins), ())
        self.constrain_later_uses(op.results, outs)

    def read_custom_call(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        attributes = op.attributes
        target = attributes["call_target_name"].value
        if target in _REFUSED_CALLS:
            raise ShardingError(f"the custom call {target} {_REFUSED_CALLS[target]}")
        if target == "Sharding":
            constraint = None if self.is_manual else self.reader.shardings.of_sharding_call(op, next(_leaves(operands)))
            self.emit(op, "sw.copy", operands, (("constraint", constraint),))
        elif target in PORT_TARGETS:
            self.reader.has_hlo_ports = True
            self.emit(op, PORT, operands, ())
            self.constrain_results(op)
        elif target == "TopK" and isinstance(op.results[0].type, ir.TupleType):
            self.emit(op, "chlo.top_k", operands, (("k", op.results[0].type.get_type(0).shape[-1]),))
            self.constrain_results(op)
        elif target == PLACEMENT:
            self.emit(op, "sw.place", operands, (("memory", _memory_kind(op)),))
        elif target in _MOVES:
            self.emit(op, "sw.place", operands, (("memory", _MOVES[target]),))
            self.constrain_results(op)
        elif target == "mhlo.topk" and _takes_largest(op):
            self.emit(op, "chlo.top_k", operands, (("k", op.results[0].type.shape[-1]),))
            self.constrain_results(op)
        else:
            # Its attributes may have any type, and True would equal 1 in a key. So they stay text.
            attrs = [
                (key, value if key == "has_side_effect" else str(attributes[key]))
                for key, value in self.reader.read_attributes(attributes)
            ]
            if _SHARDING_RULE in attributes:
                attrs.append((_SHARDING_RULE, str(attributes[_SHARDING_RULE])))
            if target in COLLECTIVE_CALLS and self.is_manual:
                attrs.append((TRANSFERS, (self.reader.transfers.of_custom_call(op, target, _bytes_of(operands[:1])),)))
            if _HOSTED in attributes:
                attrs.append(("sw.hosted", self.reader.hosted[attributes[_HOSTED].value]))
            elif ("has_side_effect", True) in attrs:
                attrs += self.device_of(op)
            self.emit_call(op, name, operands, tuple(attrs))

    def read_per_device(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        """A collective that the user wrote, or a device's number."""
        is_in_hlo_region = self.reader.has_hlo_ports or "manual" in str(op.attributes.get("mhlo.sharding"))
        if not self.is_manual and not is_in_hlo_region:
            raise ShardingError(
                f"{name} belongs to a program that is partitioned already. Give the one for one device."
            )
        attrs = self.reader.read_attributes(op.attributes)
        if name in WRITTEN_COLLECTIVES:
            attrs += ((TRANSFERS, (self.reader.transfers.of_op(op, _bytes_of(operands)),)),)
        self.emit(op, name, operands, attrs)
        self.constrain_results(op)

    def read_copy(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        self.skip(op, name, operands)
        self.constrain_results(op)

    def read_fusion(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        self.emit(op, "sdy.named_computation", operands, ())
        self.constrain_results(op)

    def read_async_start(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        """A call. Its results stand for the bundle, until the op that waits for them takes them out."""
        reader = self.reader
        location = reader.location
        callee = str(op.attributes["called_computation"])
        body = reader.read_function(symbols(callee)[0], self.is_manual)
        results = [Value(value.type) for value in body.returns]
        self.ops.append(Op("func.call", tuple(_leaves(operands)), tuple(results), (("callee", callee),), (), location))
        self.values[op.result] = list(results)

    def read_async_done(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        finished = _leaves(operands)

        def fill(tree: Tree) -> Tree:
            return list(map(fill, tree)) if isinstance(tree, list) else next(finished)

        self.values.update(zip(op.results, map(fill, self.reader.define(op.results)), strict=True))
        self.constrain_results(op)

    def read_transfer(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        """To or from the host, or another device."""
        attrs = self.reader.read_attributes(op.attributes) + self.device_of(op)
        if name == "stablehlo.send" and self.is_manual and "source_target_pairs" in op.attributes:
            attrs += ((TRANSFERS, (self.reader.transfers.of_op(op, _bytes_of(operands[:-1])),)),)
        self.emit(op, name, operands, attrs)
        self.constrain_results(op)

    def device_of(self, op: ir.Operation) -> Attrs:
        """For an op with effects, the attribute that keeps it on one device, if it asks for that."""
        position = None if self.is_manual else self.reader.shardings.only_device(op)
        return () if position is None else ((ON_DEVICE, position),)

    def read_shard_map(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        """What its specs say of the free axes becomes constraints around it."""
        specs = self.reader.shardings.of_shard_map(op)
        attrs = (
            ("in_shardings", tuple(spec.over_manual_axes for spec in specs.operands)),
            ("out_shardings", tuple(spec.over_manual_axes for spec in specs.results)),
            ("manual_axes", specs.manual_axes),
            ("mesh", self.reader.shardings.mesh),
        )
        operands = self.constrain_each(operands, [spec.with_free_axes for spec in specs.operands])
        self.emit(op, name, operands, attrs, has_manual_regions=True)
        self.constrain_later_uses(op.results, [spec.with_free_axes for spec in specs.results])

    def read_constraint(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        key = "out_sharding" if name in SDY_COLLECTIVES else "sharding"
        constraint = self.reader.shardings.from_sdy(op.attributes[key])
        if self.is_manual and _promises_nothing(constraint):  # JAX puts one after nearly every op there.
            self.skip(op, name, operands)
        else:
            self.emit(op, "sw.copy", operands, (("constraint", constraint),))

    def read_sharding_constraint(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        """One whose result has no use speaks of its operand, so later ops use the result in its place."""
        self.read_constraint(op, name, operands)
        if next(iter(op.result.uses), None) is None:
            self.replaced.setdefault(op.operands[0], operands[0])
            self.values[op.operands[0]] = self.values[op.result]

    def read_edge(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        """A data-flow edge or a barrier steers Shardy's propagation. Only a sharding on it is a promise."""
        if "sharding" in op.attributes:
            self.read_constraint(op, name, operands)
        else:
            self.skip(op, name, operands)
            self.constrain_results(op)

    def read_sharding_group(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        """From here on, the members of the group are copies that have one sharding."""
        members = self.groups.setdefault(op.attributes["group_id"].value, [])
        members.append(op.operands[0])
        self.replaced.setdefault(op.operands[0], operands[0])
        if len(members) > 1:
            originals = tuple(_leaves(self.values[member] for member in members))
            copies = tuple(Value(value.type) for value in originals)
            self.ops.append(Op("sw.copy", originals, copies, (("alike", True),), (), self.reader.location))
            self.values.update(zip(members, copies, strict=True))

    def read_tuple(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        self.reader.has_tuples = True
        self.values[op.result] = operands

    def read_tuple_element(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        (elements,) = operands
        assert isinstance(elements, list)
        self.values[op.result] = elements[op.attributes["index"].value]

    def skip(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        self.values.update(zip(op.results, operands, strict=False))

    # What the handlers emit.

    def emit(
        self, op: ir.Operation, name: str, operands: list[Tree], attrs: Attrs, has_manual_regions: bool = False
    ) -> None:
        """Add an op with the regions and the results of `op`."""
        reader = self.reader
        location = reader.location
        regions: tuple[Region, ...] = ()
        if len(op.regions):
            is_manual = self.is_manual or has_manual_regions
            regions = tuple([reader.read_region(region, is_manual) for region in op.regions])
            reader.location = location
        results = reader.define(op.results)
        if not reader.has_tuples:
            self.ops.append(Op(name, tuple(operands), tuple(results), attrs, regions, location))  # type: ignore[arg-type]
        elif name in _TAKE_TUPLES_APART:
            self.ops.append(Op(name, tuple(_leaves(operands)), tuple(_leaves(results)), attrs, regions, location))
        else:
            packed = [self.pack(tree, value.type) for tree, value in zip(operands, op.operands, strict=True)]
            wholes = [self.whole(tree, value.type) for tree, value in zip(results, op.results, strict=True)]
            self.ops.append(Op(name, tuple(packed), tuple(wholes), attrs, regions, location))
            for whole, tree, value in zip(wholes, results, op.results, strict=True):
                self.unpack(whole, tree, value.type)

    def emit_call(self, op: ir.Operation, name: str, operands: list[Tree], attrs: Attrs) -> None:
        """Add an op that may name functions, and read those. What the module does not define stays a mere name."""
        location = self.reader.location
        by_name = dict(attrs)
        for key in _CALLEE_ATTRIBUTES:
            for callee in symbols(by_name[key]) if key in by_name else ():
                if callee in self.reader.functions:
                    self.reader.read_function(callee, self.is_manual)
        self.reader.location = location
        self.emit(op, name, operands, attrs)
        self.constrain_results(op)

    def constrain_results(self, op: ir.Operation) -> None:
        """If an attribute of `op` gives the shardings of its results, later ops use copies that have them."""
        if self.is_manual and "sdy.sharding" not in op.attributes:
            return
        results = op.results
        tensors = list(_leaves([self.values[result] for result in results]))
        self.constrain_later_uses(results, self.reader.shardings.of_results(op, tensors))

    def constrain_later_uses(self, values: Sequence[ir.Value], constraints: Sequence[Constraint | None]) -> None:
        if any(constraints):
            copies = self.constrain_each([self.values[value] for value in values], constraints)
            self.values.update(zip(values, copies, strict=True))

    def constrain_each(self, trees: list[Tree], constraints: Sequence[Constraint | None]) -> list[Tree]:
        """`constraints` has an entry for each tensor in `trees`, or none at all."""
        remaining = iter(constraints)
        return [self.constrain(tree, remaining) for tree in trees]

    def constrain(self, tree: Tree, constraints: Iterator[Constraint | None]) -> Tree:
        if isinstance(tree, list):
            return [self.constrain(element, constraints) for element in tree]
        constraint = next(constraints, None)
        if not constraint:
            return tree
        copy = Value(tree.type)
        self.ops.append(Op("sw.copy", (tree,), (copy,), (("constraint", constraint),), (), self.reader.location))
        return copy

    def whole(self, tree: Tree, type: ir.Type) -> Value:
        """One value for `tree`: a new one, if that is a tuple."""
        return tree if isinstance(tree, Value) else Value(self.reader.read_type(type))

    def pack(self, tree: Tree, type: ir.Type) -> Value:
        """Add the ops that make a tuple of its elements."""
        whole = self.whole(tree, type)
        if isinstance(tree, list):
            elements = tuple(self.pack(element, type.get_type(i)) for i, element in enumerate(tree))
            self.ops.append(Op("stablehlo.tuple", elements, (whole,), (), (), self.reader.location))
        return whole

    def unpack(self, whole: Value, tree: Tree, type: ir.Type) -> None:
        """Add the ops that take the values in `tree` out of the tuple `whole`."""
        if isinstance(tree, Value):
            return
        for i, element in enumerate(tree):
            value = self.whole(element, type.get_type(i))
            attrs = (("index", f"{i} : i32"),)
            self.ops.append(Op("stablehlo.get_tuple_element", (whole,), (value,), attrs, (), self.reader.location))
            self.unpack(value, element, type.get_type(i))


_HANDLERS: dict[str, Callable[[_BlockReader, ir.Operation, str, list[Tree]], None]] = {
    "func.call": _BlockReader.read_call,
    "stablehlo.composite": _BlockReader.read_call,
    "stablehlo.custom_call": _BlockReader.read_custom_call,
    "stablehlo.tuple": _BlockReader.read_tuple,
    "stablehlo.get_tuple_element": _BlockReader.read_tuple_element,
    "stablehlo.partition_id": _BlockReader.read_per_device,
    **dict.fromkeys(WRITTEN_COLLECTIVES, _BlockReader.read_per_device),
    "mhlo.copy": _BlockReader.read_copy,
    "mhlo.domain": _BlockReader.read_copy,
    "mhlo.fusion": _BlockReader.read_fusion,
    "mhlo.async_start": _BlockReader.read_async_start,
    "mhlo.async_update": _BlockReader.skip,
    "mhlo.async_done": _BlockReader.read_async_done,
    **{f"stablehlo.{name}": _BlockReader.read_transfer for name in ("send", "recv", "infeed", "outfeed")},
    "sdy.manual_computation": _BlockReader.read_shard_map,
    "sdy.named_computation": _BlockReader.read_named_computation,
    "sdy.sharding_constraint": _BlockReader.read_sharding_constraint,
    **dict.fromkeys(SDY_COLLECTIVES, _BlockReader.read_constraint),
    "sdy.reshard": _BlockReader.read_constraint,
    "sdy.sharding_group": _BlockReader.read_sharding_group,
    "sdy.propagation_barrier": _BlockReader.read_edge,
    "sdy.data_flow_edge": _BlockReader.read_edge,
    "sdy.func_data_flow_edge": _BlockReader.read_edge,
}


def _leaves(trees: Iterable[Tree]) -> Iterator[Value]:
    for tree in trees:
        if isinstance(tree, list):
            yield from _leaves(tree)
        else:
            yield tree


def _bytes_of(trees: Iterable[Tree]) -> float:
    return sum(value.type.bytes for value in _leaves(trees))


def _promises_nothing(constraint: Constraint | None) -> bool:
    if not constraint:
        return True
    return (
        not constraint.sharding.axes and not constraint.barred and len(constraint.open) == len(constraint.sharding.dims)
    )


def _takes_largest(top_k: ir.Operation) -> bool:
    return "largest = false" not in str(top_k.attributes.get("mhlo.attributes"))


def _memory_kind(placement: ir.Operation) -> str:
    found = re.search(r'_xla_buffer_placement = "(\w+)"', str(placement.attributes.get(FRONTEND)))
    if not found:
        raise ShardingError(f"{PLACEMENT} names no memory kind. Give it the attribute _xla_buffer_placement.")
    return found[1]
