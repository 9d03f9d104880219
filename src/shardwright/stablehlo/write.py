"""Write a per-device program as StableHLO, in MLIR's generic form.

The core's own ops get their StableHLO form here, and attributes whose names start with `sw.` are left out.

>>> x = Value(Type((4,), "f32"))
>>> print(write(Program(Region((x,), (), (x,))), Mesh.parse("x=2")), end="")
module @"main" attributes {mhlo.num_partitions = 2 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%0: tensor<4xf32>) -> (tensor<4xf32>) {
    "func.return"(%0) : (tensor<4xf32>) -> ()
  }
}
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache

import numpy as np

from shardwright.core.ir import Attrs, Dense, Location, Op, Program, Region, Source, Struct, Table, Type, Value
from shardwright.core.ir.collectives import COLLECTIVES
from shardwright.core.ir.text import string_literal
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Axes, Mesh, count
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import FRONTEND

# The custom call that moves a value to another kind of memory.
PLACEMENT = "annotate_device_placement"
# On a permute between the mesh's order of devices and that of the boundary: "argument 2" or "result 0". Our own runner
# places tiles in the mesh's order, and leaves these out.
REORDERS = "shardwright.reorders"
CHANNEL = "sw.channel"  # on a collective that does not take the first
# The core's own ops that StableHLO has too.
STABLEHLO_NAMES = {
    "sw.while": "stablehlo.while",
    "sw.case": "stablehlo.case",
    "sw.barrier": "stablehlo.optimization_barrier",
}

_GLOBAL_IDS = ("use_global_device_ids", "unit")
# A list of devices with more numbers than this is written once, before the module, and ops refer to it by name.
_MAX_INLINE_NUMBERS = 1024


def write(program: Program, mesh: Mesh, boundary: tuple[Sequence[Port], Sequence[Port]] | None = None) -> str:
    """With `boundary`, its arguments and results, the module stands alone: it records its mesh and its shardings."""
    attrs = f"mhlo.num_partitions = {mesh.size} : i32, mhlo.num_replicas = 1 : i32"
    if boundary:
        attrs += f", shardwright.mesh = {string_literal(str(mesh))}"
    writer = _Writer(mesh, stands_alone=bool(boundary))
    writer.write_function("public @main", program.body, *(boundary or ()))
    for name, body in program.functions:
        writer.write_function(f"private @{string_literal(name)}", body)
    head = f"module @{string_literal(program.name)} attributes {{{attrs}}} {{"
    return "\n".join([*writer.tables.definitions, head, *writer.lines, "}", ""])


class _Tables:
    """The texts of the attributes that grow with the mesh. Groups count positions in it, as `partition_id` does."""

    def __init__(self, mesh: Mesh) -> None:
        self.definitions: list[str] = []
        self._mesh = mesh
        self._texts: dict[Hashable, str] = {}

    def groups(self, axes: Axes) -> str:
        return self._once(axes, lambda: self._mesh.groups(axes), "i64")

    def pairs(self, axes: Axes, pairs: Table) -> str:
        return self._once((axes, pairs), lambda: self._mesh.groups(axes)[:, pairs.array()].reshape(-1, 2), "i64")

    def entries(self, table: Table) -> str:
        return self._once(table, table.array, table.dtype)

    def _once(self, key: Hashable, compute: Callable[[], np.ndarray], dtype: str) -> str:
        if key not in self._texts:
            array = compute()
            text = f"dense<{_format_array(array)}> : {_format_type(Type(array.shape, dtype))}"
            if array.size > _MAX_INLINE_NUMBERS:
                name = f"#table{len(self.definitions)}"
                self.definitions.append(f"{name} = {text}")
                text = name
            self._texts[key] = text
        return self._texts[key]


class _Writer:
    """Adds to `lines`. The ops of a large program repeat, so the text of each part of an op is made only once."""

    def __init__(self, mesh: Mesh, stands_alone: bool) -> None:
        self.mesh = mesh
        self._stands_alone = stands_alone
        self.lines: list[str] = []
        self.tables = _Tables(mesh)
        self._count = 0  # of the names given out
        self._names: dict[Value, str] = {}
        self._types: dict[Value, str] = {}
        self._attr_texts: dict[Attrs, str] = {}
        self._location_texts: dict[Location, str] = {}
        self._collectives: dict[tuple[str, Attrs], tuple[str, Attrs]] = {}

    def write_function(self, head: str, body: Region, ins: Sequence[Port] = (), outs: Sequence[Port] = ()) -> None:
        names = self._define(body.args)
        arg_types = _format_boundary(body.args, ins)
        args = ", ".join(f"{name}: {type}" for name, type in zip(names, arg_types, strict=True))
        results = ", ".join(_format_boundary(body.returns, outs))
        self.lines.append(f"  func.func {head}({args}) -> ({results}) {{")
        self._write_block(body, "    ", "func.return")
        self.lines.append("  }")

    def _define(self, values: Iterable[Value]) -> list[str]:
        """Give each value a new name. One region may be written in several places."""
        names = []
        for value in values:
            name = self._names[value] = f"%{self._count}"
            self._types[value] = _format_type(value.type)
            self._count += 1
            names.append(name)
        return names

    def _alias(self, value: Value, same: Value) -> None:
        self._names[value] = self._names[same]
        self._types[value] = _format_type(value.type)

    def _write_block(self, region: Region, indent: str, terminator: str) -> None:
        for op in region.ops:
            if op.name.startswith("sw."):
                self._write_core_op(op, indent)
            else:
                self._write_op(op, indent)
        self._write_op(Op(terminator, region.returns, ()), indent)

    def _write_core_op(self, op: Op, indent: str) -> None:
        if op.name == "sw.axis_index":
            b = StableHloBuilder()
            index = _emit_axis_index(b, op, self.mesh)
            for step in b.ops:
                self._write_op(step, indent)
            self._alias(op.result, index)
        elif op.attr(REORDERS) and not self._stands_alone:
            self._alias(op.result, op.operands[0])
        elif op.name == "sw.copy":  # in a function that a custom call names, which was never partitioned
            for result, operand in zip(op.results, op.operands, strict=True):
                self._alias(result, operand)
        else:
            self._write_op(self._to_stablehlo(op), indent)

    def _to_stablehlo(self, op: Op) -> Op:
        name = STABLEHLO_NAMES.get(op.name, op.name)
        attrs = op.attrs
        regions = op.regions
        if op.name == "sw.place":
            name = "stablehlo.custom_call"
            attrs = _placement_attrs(op.attr("memory"))
        elif op.name in COLLECTIVES:
            key = (op.name, op.attrs)
            if key not in self._collectives:
                self._collectives[key] = _lower_collective(op, self.tables)
            name, attrs = self._collectives[key]
            if reduction := op.attr("reduction"):
                regions = (StableHloBuilder().combiner(reduction, op.result.dtype),)
        return Op(name, op.operands, op.results, attrs, regions, op.location)

    def _write_op(self, op: Op, indent: str) -> None:
        attrs = self._attr_texts.get(op.attrs)
        if attrs is None:
            attrs = self._attr_texts[op.attrs] = _format_attrs(op.attrs, self.tables)
        location = self._location_texts.get(op.location)
        if location is None:
            location = self._location_texts[op.location] = _format_location(op.location())
        operands = ", ".join(map(self._names.__getitem__, op.operands))
        operand_types = ", ".join(map(self._types.__getitem__, op.operands))
        assignment = ", ".join(self._define(op.results)) + " = " if op.results else ""
        result_types = ", ".join(map(self._types.__getitem__, op.results))

        head = f'{indent}{assignment}"{op.name}"({operands})'
        if op.regions:
            self.lines.append(f"{head} ({{")
            self._write_regions(op.regions, indent)
            head = f"{indent}}})"
        self.lines.append(f"{head}{attrs} : ({operand_types}) -> ({result_types}){location}")

    def _write_regions(self, regions: Sequence[Region], indent: str) -> None:
        for i, region in enumerate(regions):
            if i:
                self.lines.append(f"{indent}}}, {{")
            if region.args:
                self._define(region.args)
                args = ", ".join([f"{self._names[arg]}: {self._types[arg]}" for arg in region.args])
                self.lines.append(f"{indent}^bb0({args}):")
            self._write_block(region, indent + "  ", "stablehlo.return")


def _lower_collective(op: Op, tables: _Tables) -> tuple[str, Attrs]:
    """Its name and its attributes."""
    kind = COLLECTIVES[op.name]
    channel = ("channel_handle", f"#stablehlo.channel_handle<handle = {op.attr(CHANNEL, 1)}, type = 1>")
    if kind == "permute":
        pairs = tables.pairs(op.attr("axes"), op.attr("pairs"))
        marks = [(key, value) for key, value in op.attrs if key == REORDERS]
        return "stablehlo.collective_permute", (channel, ("source_target_pairs", pairs), *marks)
    attrs: Attrs = (channel, ("replica_groups", tables.groups(op.attr("axes"))))
    if kind == "all_to_all":
        attrs += (
            ("split_dimension", op.attr("split")),
            ("concat_dimension", op.attr("concat")),
            ("split_count", count(op.attr("axes"))),
        )
    elif kind == "all_reduce":
        attrs += (_GLOBAL_IDS,)
    else:
        attrs += (_GLOBAL_IDS, ("all_gather_dim" if kind == "all_gather" else "scatter_dimension", op.attr("dim")))
    return f"stablehlo.{kind}", attrs


def _emit_axis_index(b: StableHloBuilder, op: Op, mesh: Mesh) -> Value:
    """A device's position in the mesh is a number with a digit for each axis. This puts some of them together."""
    position = b.convert(b.op("partition_id", (), Type((), "ui32")), "i32")
    index = None
    for axis in op.attr("axes"):
        digit = position
        if axis.stride > 1:
            digit = b.binary("divide", digit, axis.stride)
        if axis.stride * axis.size < mesh.size:
            digit = b.binary("remainder", digit, axis.size)
        index = b.add(b.multiply(index, axis.size), digit) if index else digit
    return index or b.full(0, position.type)


def _placement_attrs(memory: str) -> Attrs:
    return (
        ("call_target_name", string_literal(PLACEMENT)),
        ("has_side_effect", True),
        (FRONTEND, f"{{_xla_buffer_placement = {string_literal(memory)}}}"),
    )


@lru_cache(maxsize=4096)
def _format_type(type: Type) -> str:
    if not type.is_tensor:
        return type.dtype
    sizes = "".join(f"{size}x" for size in type.shape)
    return f"tensor<{sizes}{type.dtype}>"


def _format_array(array: np.ndarray) -> str:
    """As `str(array.tolist())`, but that makes a list for each of what may be thousands of short rows."""
    template = "%d"
    for size in reversed(array.shape):
        template = f"[{', '.join([template] * size)}]"
    return template % tuple(array.ravel().tolist())


def _format_boundary(values: Sequence[Value], ports: Sequence[Port]) -> list[str]:
    """The type of each of a function's arguments or results, and what `ports` say of it, if there are any."""
    texts = [_format_type(value.type) for value in values]
    for i, (whole, sharding) in enumerate(ports):
        attrs = f"shardwright.sharding = {string_literal(str(sharding))}"
        if not sharding.is_even(whole.shape):
            attrs += f", shardwright.shape = {_format_attribute(whole.shape)}"
        texts[i] += f" {{{attrs}}}"
    return texts


def _format_attrs(attrs: Attrs, tables: _Tables) -> str:
    entries = []
    for key, value in attrs:
        if not key.startswith("sw."):
            text = tables.entries(value) if isinstance(value, Table) else _format_attribute(value)
            entries.append(f"{_format_key(key)} = {text}")
    return f" {{{', '.join(entries)}}}" if entries else ""


def _format_key(key: str) -> str:
    quoted = string_literal(key)
    return quoted[1:-1] if key.replace(".", "_").isidentifier() else quoted


def _format_attribute(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Dense):
        return f"{value.text} : {_format_type(value.type)}"
    if isinstance(value, Struct):
        fields = [f"{name} = {list(field) if isinstance(field, tuple) else field}" for name, field in value.fields]
        return f"#{value.name}<{', '.join(fields)}>"
    if isinstance(value, tuple):
        if not value:
            return "array<i64>"
        dtype = "i1" if isinstance(value[0], bool) else "i64"
        return f"array<{dtype}: {', '.join(map(str, value)).lower()}>"
    return f"{value} : i64"


@lru_cache(maxsize=4096)
def _format_location(source: Source) -> str:
    line = f"{string_literal(source.file)}:{source.line}:0" if source.file else ""
    if source.scope and line:
        return f" loc({string_literal(source.scope)}({line}))"
    if source.scope:
        return f" loc({string_literal(source.scope)})"
    return f" loc({line})" if line else ""
