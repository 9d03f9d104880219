"""Read a StableHLO module into our IR, with tuples taken apart and Shardy's and XLA's annotations as constraints."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from jax.extend.mlir import ir

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Attrs, Location, Op, Program, Region, Source, Type, Value
from shardwright.core.ir.attributes import symbols
from shardwright.core.ir.collectives import TRANSFERS, Transfer
from shardwright.core.ir.program import MAX_NESTING
from shardwright.core.ir.types import is_complex
from shardwright.core.sharding import Constraint, Mesh
from shardwright.stablehlo.device import WRITTEN_COLLECTIVES
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding
from shardwright.stablehlo.marks import FRONTEND
from shardwright.stablehlo.reader import hlo
from shardwright.stablehlo.reader.parse import attribute_of, complex_literal, source_of, type_of
from shardwright.stablehlo.reader.sdy import Shardings, mesh_of
from shardwright.stablehlo.write import PLACEMENT, STABLEHLO_NAMES

Tree: TypeAlias = "Value | list[Tree]"

_RETURNS = {"func.return", "stablehlo.return", "sdy.return"}
_CORE_NAMES = {theirs: ours for ours, theirs in STABLEHLO_NAMES.items()}
_TAKE_TUPLES_APART = {"func.call", "stablehlo.if", "stablehlo.composite", *STABLEHLO_NAMES}
_PER_DEVICE = {*WRITTEN_COLLECTIVES, "stablehlo.partition_id"}
_HINTS = {"sdy.propagation_barrier", "sdy.data_flow_edge"}  # They steer Shardy's propagation, and promise nothing.
_GSPMD = "marks a shard_map in GSPMD's way. Lower the program with jax_use_shardy_partitioner on."
_BUFFER = "works on a pinned buffer, which cannot be cut into tiles. Use a ref without pinning it."
_REFUSED_CALLS = {
    "InspectSharding": "asks XLA's partitioner for a sharding, and that does not run. Read plan.explain() instead.",
    **dict.fromkeys(("SPMDFullToShardShape", "SPMDShardToFullShape"), _GSPMD),
    **dict.fromkeys(("CreateBuffer", "Pin", "Unpin"), _BUFFER),
}
HOSTED = "shardwright.hosted"
_DROPPED = {HOSTED, "sdy.sharding", "mhlo.sharding"}


class Module(NamedTuple):
    """Functions by name, with calls still in them; and what the module says of the boundary of `main`."""

    name: str
    mesh: Mesh
    functions: dict[str, Region]
    main: str
    in_shardings: list[Constraint | None]
    out_shardings: list[Constraint | None]
    said: tuple[list[dict[str, str]], list[dict[str, str]]]  # the other attributes of arguments and results, as text
    home: Source
    fingerprint: Callable[[], str | None]  # of its text and source lines; None if it refers to Python objects

    @property
    def program(self) -> Program:
        others = tuple((name, body) for name, body in self.functions.items() if name != self.main)
        return Program(self.functions[self.main], self.name, others)


def read(
    module: ir.Module, mesh: Mesh | None, name: str, hosted: Sequence[Any] = (), otherwise: Mesh | None = None
) -> Module:
    """Without `mesh`, the module's own is taken, or else `otherwise`. `name` stands for the module in messages.

    A custom call may refer to one of the Python objects `hosted` by its number, and gets it as `sw.hosted`.
    """
    top = [op.operation for op in module.body.operations]
    functions = {op.attributes["sym_name"].value: op for op in top if op.name == "func.func"}
    meshes = {op.attributes["sym_name"].value: mesh_of(op.attributes["mesh"]) for op in top if op.name == "sdy.mesh"}
    public = [n for n, op in functions.items() if "private" not in str(op.attributes.get("sym_visibility"))]
    if "main" not in functions and len(public) != 1:
        raise ShardingError(f"{name} has no function named main. Give the function to partition that name.")
    mesh = mesh or next(filter(None, meshes.values()), None)
    if not (
        mesh := mesh or hlo.mesh_in(module.operation.get_asm(large_elements_limit=0, assume_verified=True)) or otherwise
    ):
        raise ShardingError(f'{name} declares no mesh. Give one, such as "data=2,model=4".')
    main = "main" if "main" in functions else public[0]
    reader = _Reader(functions, Shardings(mesh, meshes), name, hosted)
    try:
        body = reader.function(main, manual=False)
        reader.location = partial(source_of, functions[main].location, name)
        ins, outs = (
            reader.boundary(functions[main], "arg_attrs", body.args),
            reader.boundary(functions[main], "res_attrs", body.returns),
        )
    except ShardingError as error:
        place = reader.location()
        raise ShardingError(f"{place if place.file else name}: {error}") from None
    title = module.operation.attributes.get("sym_name")

    def fingerprint() -> str | None:
        text = name + module.operation.get_asm(enable_debug_info=True, assume_verified=True)
        return None if hosted else hashlib.sha256(text.encode(errors="replace")).hexdigest()

    said = _said(functions[main], "arg_attrs"), _said(functions[main], "res_attrs")
    home = reader.location()
    return Module(title.value if title else "main", mesh, reader.read, main, ins, outs, said, home, fingerprint)


def _said(function: ir.Operation, key: str) -> list[dict[str, str]]:
    entries = [ir.DictAttr(entry) for entry in function.attributes.get(key) or ()]
    return [{a.name: str(a.attr).strip('"') for a in entry if a.name not in _DROPPED} for entry in entries]


def _leaves(trees: Iterable[Tree]) -> Iterator[Value]:
    for tree in trees:
        yield from _leaves(tree) if isinstance(tree, list) else (tree,)


class _Reader:
    def __init__(
        self, functions: dict[str, ir.Operation], shardings: Shardings, name: str, hosted: Sequence[Any]
    ) -> None:
        self.functions, self.shardings, self.name, self.hosted = functions, shardings, name, hosted
        self.read: dict[str, Region] = {}
        self.read_as_manual: set[str] = set()
        self.calling: list[str] = []
        self.location: Location = partial(source_of, next(iter(functions.values())).location, name)
        self.values: dict[ir.Value, Any] = {}
        self.types: dict[ir.Type, Type] = {}
        self.attributes: dict[ir.Attribute, Any] = {}
        self.tuples, self.depth, self.deepest, self.heights = False, 0, 0, dict[str, int]()

    def function(self, name: str, manual: bool) -> Region:
        if name in self.calling:
            raise ShardingError(f"the function @{name} calls itself. Write the recursion as a loop.")
        # Inside a manual region constraints mean nothing, so what was read there will not do elsewhere.
        if name not in self.read or (name in self.read_as_manual and not manual):
            self.read_as_manual.add(name) if manual else self.read_as_manual.discard(name)
            if not len(self.functions[name].regions[0].blocks):
                raise ShardingError(f"the function @{name} has no body. Define it in the module.")
            self.calling.append(name)
            deepest, self.deepest = self.deepest, self.depth
            self.read[name] = self.region(self.functions[name].regions[0], manual)
            self.heights[name], self.deepest = self.deepest - self.depth, deepest
            self.calling.pop()
        self.deepest = max(self.deepest, self.depth + self.heights[name])
        if self.deepest > MAX_NESTING:
            raise ShardingError(f"regions and calls nest more than {MAX_NESTING} deep. Flatten the program.")
        return self.read[name]

    def boundary(self, function: ir.Operation, key: str, values: Sequence[Value]) -> list[Constraint | None]:
        entries = [ir.DictAttr(entry) for entry in function.attributes.get(key) or ()]
        texts = [entry["mhlo.sharding"].value if "mhlo.sharding" in entry else "" for entry in entries]
        found = self.from_hlo([leaf for text in texts for leaf in hlo.leaves(text)], values)
        for i, entry in enumerate(entries if len(entries) == len(values) else ()):
            found[i] = self.shardings.constraint(entry["sdy.sharding"]) if "sdy.sharding" in entry else found[i]
        return found

    def from_hlo(
        self, shardings: Sequence[HloSharding], values: Sequence[Value], open: frozenset[int] = frozenset()
    ) -> list[Constraint | None]:
        if len(shardings) != len(values):
            if any(s.kind in ("tiled", "named") for s in shardings):
                raise ShardingError(f"there are {len(shardings)} shardings for {len(values)} tensors. Give one each.")
            return [None] * len(values)
        pairs, mesh = zip(shardings, values, strict=True), self.shardings.mesh
        return [hlo.constraint(s, mesh, v.rank, open) if v.type.is_tensor else None for s, v in pairs]

    def type(self, type: ir.Type) -> Type:
        if (found := self.types.get(type)) is None:
            found = self.types[type] = type_of(type)
        return found

    def fresh(self, type: ir.Type) -> Tree:
        if isinstance(type, ir.TupleType):
            self.tuples = True
            return [self.fresh(type.get_type(i)) for i in range(type.num_types)]
        return Value(self.type(type))

    def define(self, values: Iterable[ir.Value]) -> list[Any]:
        trees = []
        for value in values:
            self.values[value] = tree = self.fresh(value.type)
            trees.append(tree)
        return trees

    def region(self, region: ir.Region, manual: bool) -> Region:
        if len(region.blocks) != 1:
            raise ShardingError("a region has several blocks. Use stablehlo.case and stablehlo.while for control flow.")
        if (depth := self.depth + 1) > MAX_NESTING:
            raise ShardingError(f"regions and calls nest more than {MAX_NESTING} deep. Flatten the program.")
        block, ops, self.depth = region.blocks[0], list[Op](), depth
        self.deepest = max(self.deepest, depth)
        args = tuple(_leaves(self.define(block.arguments)))
        groups: dict[int, list[ir.Value]] = defaultdict(list)
        ungrouped: dict[ir.Value, Value] = {}
        for view in block.operations:
            op = view.operation
            name, operands = op.name, [self.values[operand] for operand in op.operands]
            if name in _RETURNS:
                self.depth -= 1
                self.values.update(ungrouped)
                return Region(args, tuple(ops), tuple(_leaves(operands)))
            self.location = partial(source_of, op.location, self.name)
            if name == "stablehlo.tuple":
                self.values[op.result], self.tuples = operands, True
            elif name == "stablehlo.get_tuple_element":
                self.values[op.result] = operands[0][op.attributes["index"].value]
            elif name == "sdy.sharding_group":
                members = groups[op.attributes["group_id"].value]
                members.append(op.operands[0])
                ungrouped.setdefault(members[-1], operands[0])
                self.alike(members, ops)
            elif name in _HINTS or (manual and name == "sdy.sharding_constraint"):
                self.values.update(zip(op.results, operands, strict=False))
            else:
                self.op(op, _CORE_NAMES.get(name, name), operands, ops, manual)
        raise ShardingError("a region does not end in a return. Give a StableHLO module.")

    def alike(self, members: list[ir.Value], ops: list[Op]) -> None:
        """From here on, the members of a sharding group are copies that have one sharding."""
        if len(members) > 1:
            operands = tuple(self.values[member] for member in members)
            copies = tuple(Value(value.type) for value in operands)
            ops.append(Op("sw.copy", operands, copies, (("alike", True),), (), self.location))
            self.values.update(zip(members, copies, strict=True))

    def op(self, op: ir.Operation, name: str, operands: list[Any], ops: list[Op], manual: bool) -> None:
        location, attributes, promised = self.location, op.attributes, None
        attrs: Attrs = ()
        target = attributes["call_target_name"].value if name == "stablehlo.custom_call" else None
        if target in _REFUSED_CALLS:
            raise ShardingError(f"the custom call {target} {_REFUSED_CALLS[target]}")
        if name in _PER_DEVICE and not manual:
            raise ShardingError(
                f"{name} belongs to a program that is partitioned already. Give the one for one device."
            )
        if name in ("sdy.sharding_constraint", "sdy.reshard"):
            name, attrs = "sw.copy", (("constraint", self.shardings.constraint(attributes["sharding"])),)
        elif target == "Sharding":
            said = re.search(r"unspecified_dims=\[([\d, ]*)\]", str(attributes.get("backend_config")))
            open = frozenset(map(int, re.findall(r"\d+", said[1] if said else "")))
            shardings = hlo.leaves(
                attributes["mhlo.sharding"].value if "mhlo.sharding" in attributes and not manual else ""
            )
            name, attrs = "sw.copy", (("constraint", self.from_hlo(shardings, operands[:1], open)[0]),)
        elif target == PLACEMENT:
            said = re.search(r'_xla_buffer_placement = "(\w+)"', str(attributes.get(FRONTEND)))
            if not said:
                raise ShardingError(f"{PLACEMENT} names no memory kind. Give it the attribute _xla_buffer_placement.")
            name, attrs = "sw.place", (("memory", said[1]),)
        elif name == "sdy.manual_computation":
            if manual:
                raise ShardingError("one shard_map lies inside another. Merge them into one over all their axes.")
            attrs = tuple((key, self.shardings.manual(op, key)) for key in ("in_shardings", "out_shardings"))
            attrs, manual = (*attrs, ("mesh", self.shardings.mesh)), True
        elif name.endswith(".constant") and is_complex(self.type(op.result.type).dtype):
            attrs = (("value", complex_literal(op)),)
        elif len(attributes):
            attrs = tuple([(key, self.attribute(value)) for key, value in attributes.items() if key not in _DROPPED])
            if name == "stablehlo.custom_call":  # Its attributes may have any type, and True would equal 1 in a key.
                attrs = tuple([(k, v if k == "has_side_effect" else str(attributes[k])) for k, v in attrs])
            if len(attrs) < len(attributes) and not manual:
                promised = "sdy.sharding" in attributes and self.shardings.per_value(attributes["sdy.sharding"])
                if not promised and "mhlo.sharding" in attributes and "maximal" not in str(attributes["mhlo.sharding"]):
                    tensors = list(_leaves(self.fresh(result.type) for result in op.results))
                    promised = self.from_hlo(hlo.leaves(attributes["mhlo.sharding"].value), tensors)
            if name in ("func.call", "stablehlo.composite", "stablehlo.custom_call"):
                for key in ("callee", "decomposition", "called_computations"):
                    for callee in symbols(dict(attrs).get(key, "")):
                        self.function(callee, manual)
        if name in WRITTEN_COLLECTIVES:
            axes, members = self.shardings.spanned(
                attributes.get("replica_groups") or attributes["source_target_pairs"]
            )
            sent = sum(value.type.bytes for value in _leaves(operands))
            attrs += ((TRANSFERS, (Transfer(WRITTEN_COLLECTIVES[name], axes, members, sent),)),)
        elif name == "stablehlo.custom_call" and HOSTED in attributes:
            attrs = (*attrs, ("sw.hosted", self.hosted[attributes[HOSTED].value]))
        regions = tuple([self.region(region, manual) for region in op.regions])
        self.location = location
        results = self.define(op.results)
        if not self.tuples:
            ops.append(Op(name, tuple(operands), tuple(results), attrs, regions, location))
        elif name in _TAKE_TUPLES_APART:
            ops.append(Op(name, tuple(_leaves(operands)), tuple(_leaves(results)), attrs, regions, location))
        else:
            packed = [self.pack(tree, value.type, ops) for tree, value in zip(operands, op.operands, strict=True)]
            wholes = [
                Value(self.type(v.type)) if isinstance(t, list) else t for t, v in zip(results, op.results, strict=True)
            ]
            ops.append(Op(name, tuple(packed), tuple(wholes), attrs, regions, location))
            for whole, tree, value in zip(wholes, results, op.results, strict=True):
                self.unpack(whole, tree, value.type, ops)
        kept = iter(promised or ())
        for value in op.results if promised else ():
            self.values[value] = self.constrained(self.values[value], kept, ops)

    def constrained(self, tree: Tree, constraints: Iterator[Constraint | None], ops: list[Op]) -> Tree:
        if isinstance(tree, list):
            return [self.constrained(part, constraints, ops) for part in tree]
        if constraint := next(constraints, None):
            ops.append(Op("sw.copy", (tree,), (Value(tree.type),), (("constraint", constraint),), (), self.location))
        return ops[-1].result if constraint else tree

    def attribute(self, attribute: ir.Attribute) -> Any:
        if (found := self.attributes.get(attribute)) is None:
            found = attribute_of(attribute)
            if isinstance(found, str) and found.startswith("#stablehlo.replica_group_mesh_axes"):
                found = self.shardings.groups(found)
            elif isinstance(found, str) and found.startswith("dense_resource<"):
                raise ShardingError("a constant's elements are missing from the text. Export it without eliding them.")
            self.attributes[attribute] = found
        return found

    def pack(self, tree: Tree, type: ir.Type, ops: list[Op]) -> Value:
        if isinstance(tree, Value):
            return tree
        parts = tuple(self.pack(part, type.get_type(i), ops) for i, part in enumerate(tree))
        ops.append(Op("stablehlo.tuple", parts, (Value(self.type(type)),), (), (), self.location))
        return ops[-1].result

    def unpack(self, whole: Value, tree: Tree, type: ir.Type, ops: list[Op]) -> None:
        for i, part in enumerate(tree if isinstance(tree, list) else ()):
            value = part if isinstance(part, Value) else Value(self.type(type.get_type(i)))
            ops.append(
                Op("stablehlo.get_tuple_element", (whole,), (value,), (("index", f"{i} : i32"),), (), self.location)
            )
            self.unpack(value, part, type.get_type(i), ops)
