"""Walk the functions, regions and ops of an MLIR module, and build ours.

An op is copied as it is unless it has a *handler*. A `ShardingError` from here lacks its place, which is the reader's
`location` at that moment. Code is *manual* inside a `shard_map`: it is written for the tiles along some axes.

This runs once for each op of a large program, and each question to an MLIR object is slow, so few are asked twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from jax.extend.mlir import ir

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Attrs, Dense, Location, Op, Region, Type, Value
from shardwright.core.ir.attributes import symbols
from shardwright.core.ir.program import MAX_NESTING
from shardwright.core.ir.types import is_complex
from shardwright.core.sharding import Constraint
from shardwright.stablehlo.reader.convert import ELIDED_CONSTANT, SourceCache, attribute_of, complex_literal, type_of
from shardwright.stablehlo.reader.groups import ShardingGroups
from shardwright.stablehlo.reader.shardings import ShardingReader
from shardwright.stablehlo.reader.transfers import TransferReader
from shardwright.stablehlo.write import STABLEHLO_NAMES

# What stands for an MLIR value: one of our values, or for a tuple a list of what stands for its elements.
Tree: TypeAlias = "Value | list[Tree]"
# It gets the block, an op, the op's name and what stands for its operands.
Handler: TypeAlias = Callable[["BlockReader", ir.Operation, str, list[Tree]], None]

# The attribute with which a custom call names a Python object by its number.
HOSTED = "shardwright.hosted"
# The reader acts on these attributes, and does not copy them.
CONSUMED_ATTRIBUTES = frozenset({HOSTED, "sdy.sharding", "mhlo.sharding"})

_RETURNS = {"func.return", "stablehlo.return", "sdy.return", "mhlo.return"}
_CORE_NAMES = {theirs: ours for ours, theirs in STABLEHLO_NAMES.items()}
# These can take and give the elements of a tuple in its place. Any other op keeps its tuples.
_TAKE_TUPLES_APART = {
    "func.call",
    "stablehlo.if",
    "stablehlo.composite",
    "sdy.named_computation",
    *STABLEHLO_NAMES,
}
_CALLEE_ATTRIBUTES = ("callee", "decomposition", "called_computations")
_TOO_DEEP = f"regions and calls nest more than {MAX_NESTING} deep. Flatten the program."


def attach_hosted(custom_call: ir.Operation, payload: object, hosted: list[object]) -> None:
    """Make a custom call refer to a Python object. A reader that is given `hosted` sets it as the op's `sw.hosted`."""
    custom_call.attributes[HOSTED] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(hosted))
    hosted.append(payload)


class FunctionReader:
    """Reads a function and all that it calls into `bodies`, and holds what their regions share."""

    def __init__(
        self,
        functions: Mapping[str, ir.Operation],
        handlers: Mapping[str, Handler],
        shardings: ShardingReader,
        name: str,
        hosted: Sequence[object],
    ) -> None:
        self.handlers = handlers
        self.groups = ShardingGroups()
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

    def read_main(self, name: str) -> Region:
        body = self.read_function(name, is_manual=False)
        if untied := self.groups.find_untied():
            number, self.location = untied
            raise ShardingError(
                f"sdy.sharding_group {number} has its other members in other blocks, and those cannot be tied to this "
                "one. Give each a sharding constraint instead."
            )
        return body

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
        body = BlockReader(self, is_manual).read(blocks[0])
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


class BlockReader:
    """Reads the one block of a region into `ops`."""

    def __init__(self, reader: FunctionReader, is_manual: bool) -> None:
        self.reader = reader
        self.values = reader.values
        self.is_manual = is_manual
        self.ops: list[Op] = []
        self.replaced: dict[ir.Value, Tree] = {}  # what stood for a value before a constrained copy took its place

    def read(self, block: ir.Block) -> Region:
        reader = self.reader
        values = self.values
        reader.groups.forget(block)
        args = tuple(leaves(reader.define(block.arguments)))
        for view in block.operations:
            op = view.operation
            name = op.name
            operands = list(map(values.__getitem__, op.operands))
            if name in _RETURNS:
                values.update(self.replaced)  # The copies are not visible outside the block.
                return Region(args, tuple(self.ops), tuple(leaves(operands)))
            reader.location = partial(reader.find_source, op.location)
            reader.handlers.get(name, BlockReader.read_plain)(self, op, name, operands)
        raise ShardingError("a region does not end in a return. Give a StableHLO module.")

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

    def skip(self, op: ir.Operation, name: str, operands: list[Tree]) -> None:
        self.values.update(zip(op.results, operands, strict=False))

    # What the handlers emit.

    def append(self, name: str, operands: Iterable[Value], results: Iterable[Value], attrs: Attrs = ()) -> None:
        """Add an op of our own, at the place of the one that is being read."""
        self.ops.append(Op(name, tuple(operands), tuple(results), attrs, (), self.reader.location))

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
            self.ops.append(Op(name, tuple(leaves(operands)), tuple(leaves(results)), attrs, regions, location))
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
        tensors = list(leaves([self.values[result] for result in results]))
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
        self.append("sw.copy", (tree,), (copy,), (("constraint", constraint),))
        return copy

    def whole(self, tree: Tree, type: ir.Type) -> Value:
        """One value for `tree`: a new one, if that is a tuple."""
        return tree if isinstance(tree, Value) else Value(self.reader.read_type(type))

    def pack(self, tree: Tree, type: ir.Type) -> Value:
        """Add the ops that make a tuple of its elements."""
        whole = self.whole(tree, type)
        if isinstance(tree, list):
            elements = tuple(self.pack(element, type.get_type(i)) for i, element in enumerate(tree))
            self.append("stablehlo.tuple", elements, (whole,))
        return whole

    def unpack(self, whole: Value, tree: Tree, type: ir.Type) -> None:
        """Add the ops that take the values in `tree` out of the tuple `whole`."""
        if isinstance(tree, Value):
            return
        for i, element in enumerate(tree):
            value = self.whole(element, type.get_type(i))
            attrs = (("index", f"{i} : i32"),)
            self.append("stablehlo.get_tuple_element", (whole,), (value,), attrs)
            self.unpack(value, element, type.get_type(i))


def leaves(trees: Iterable[Tree]) -> Iterator[Value]:
    for tree in trees:
        if isinstance(tree, list):
            yield from leaves(tree)
        else:
            yield tree
