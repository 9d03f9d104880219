"""Write a per-device program as StableHLO, in MLIR's generic form."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from shardwright.core.ir import Attrs, Dense, Location, Op, Program, Region, Source, Struct, Type, Value
from shardwright.core.ir.collectives import COLLECTIVES
from shardwright.core.ir.text import string_literal
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Mesh, count
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import FRONTEND

_CHANNEL = ("channel_handle", "#stablehlo.channel_handle<handle = 1, type = 1>")
_GLOBAL = ("use_global_device_ids", "unit")
PLACEMENT = "annotate_device_placement"
# The core's own ops that StableHLO has too.
STABLEHLO_NAMES = {
    "sw.while": "stablehlo.while",
    "sw.case": "stablehlo.case",
    "sw.barrier": "stablehlo.optimization_barrier",
}

Ports = Sequence[Port]


def write(program: Program, mesh: Mesh, boundary: tuple[Ports, Ports] | None = None) -> str:
    """With `boundary`, the module stands alone: it records its mesh and its shardings."""
    writer = _Writer(mesh)
    attrs = f"mhlo.num_partitions = {mesh.size} : i32, mhlo.num_replicas = 1 : i32"
    attrs += f", shardwright.mesh = {string_literal(str(mesh))}" if boundary else ""
    writer.lines.append(f"module @{string_literal(program.name)} attributes {{{attrs}}} {{")
    writer.function("public @main", program.body, boundary)
    for name, body in program.functions:
        writer.function(f"private @{string_literal(name)}", body, None)
    return "\n".join([*writer.lines, "}", ""])


@lru_cache(maxsize=4096)
def spelled(type: Type) -> str:
    return f"tensor<{''.join(f'{size}x' for size in type.shape)}{type.dtype}>" if type.is_tensor else type.dtype


def _key(name: str) -> str:
    quoted = string_literal(name)
    return quoted[1:-1] if name.replace(".", "_").isidentifier() else quoted


def _attribute(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Dense):
        return f"{value.text} : {spelled(value.type)}"
    if isinstance(value, Struct):
        fields = (f"{name} = {list(field) if isinstance(field, tuple) else field}" for name, field in value.fields)
        return f"#{value.name}<{', '.join(fields)}>"
    if isinstance(value, tuple):
        kind = "i1" if value and isinstance(value[0], bool) else "i64"
        return f"array<{kind}: {', '.join(map(str, value)).lower()}>" if value else "array<i64>"
    return str(value).lower() if isinstance(value, bool) else f"{value} : i64"


class _Writer:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.locations: dict[Location, str] = {}
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.defined = 0
        self.attrs: dict[Attrs, str] = {(): ""}
        self.collectives: dict[tuple[str, Attrs], tuple[str, Attrs]] = {}

    def define(self, values: Iterable[Value]) -> list[str]:
        names = []
        for value in values:
            self.names[value] = name = f"%{self.defined}"
            self.defined += 1
            names.append(name)
        return names

    def function(self, head: str, body: Region, boundary: tuple[Ports, Ports] | None) -> None:
        args, results = ([spelled(v.type) for v in values] for values in (body.args, body.returns))
        for types, ports in zip((args, results), boundary or (), strict=False):
            for i, (whole, sharding) in enumerate(ports):
                shape = "" if sharding.is_even(whole.shape) else f", shardwright.shape = {_attribute(whole.shape)}"
                types[i] += f" {{shardwright.sharding = {string_literal(str(sharding))}{shape}}}"
        named = ", ".join(f"{name}: {type}" for name, type in zip(self.define(body.args), args, strict=True))
        self.lines.append(f"  func.func {head}({named}) -> ({', '.join(results)}) {{")
        self.block(body, "    ", "func.return")
        self.lines.append("  }")

    def block(self, region: Region, indent: str, last: str) -> None:
        for op in (*region.ops, Op(last, region.returns, ())):
            if op.name == "sw.axis_index":
                self.axis_index(op, indent)
            elif op.name == "sw.copy":  # in a function that a custom call names, which was never partitioned
                self.names.update(zip(op.results, [self.names[value] for value in op.operands], strict=True))
            else:
                self.op(op, indent)

    def op(self, op: Op, indent: str) -> None:
        name, attrs, regions, names = STABLEHLO_NAMES.get(op.name, op.name), op.attrs, op.regions, self.names
        if (where := self.locations.get(op.location)) is None:
            where = self.locations[op.location] = _location(op.location())
        if name == "sw.place":
            name, attrs = "stablehlo.custom_call", _placement(op.attr("memory"))
        elif name in COLLECTIVES:
            if (name, attrs) not in self.collectives:
                self.collectives[name, attrs] = self.collective(op)
            name, attrs = self.collectives[name, attrs]
            regions = (
                (StableHloBuilder().combiner(op.attr("reduction"), op.result.dtype),) if op.attr("reduction") else ()
            )
        if (text := self.attrs.get(attrs)) is None:
            shown = ", ".join(f"{_key(k)} = {_attribute(v)}" for k, v in attrs if not k.startswith("sw."))
            text = self.attrs[attrs] = f" {{{shown}}}" if shown else ""
        head = f'"{name}"({", ".join([names[v] for v in op.operands])})'
        head = f"{indent}{', '.join(self.define(op.results))} = {head}" if op.results else indent + head
        for i, region in enumerate(regions):
            self.lines.append(f"{indent}}}, {{" if i else f"{head} ({{")
            if region.args:
                args = (f"{n}: {spelled(v.type)}" for n, v in zip(self.define(region.args), region.args, strict=True))
                self.lines.append(f"{indent}^bb0({', '.join(args)}):")
            self.block(region, indent + "  ", "stablehlo.return")
            head = f"{indent}}})"
        operands, results = (
            ", ".join([spelled(v.type) for v in op.operands]),
            ", ".join([spelled(v.type) for v in op.results]),
        )
        self.lines.append(f"{head}{text} : ({operands}) -> ({results}){where}")

    def collective(self, op: Op) -> tuple[str, Attrs]:
        """Groups count positions in the mesh, as `partition_id` does, and not device ids."""
        kind, members = COLLECTIVES[op.name], self.mesh.groups(op.attr("axes"))
        if kind == "permute":
            pairs = members[:, list(op.attr("pairs"))].reshape(-1, 2)
            return "stablehlo.collective_permute", (_CHANNEL, ("source_target_pairs", Dense.ints(pairs)))
        own: Attrs = (_GLOBAL,)
        if kind == "all_to_all":
            own = (
                ("split_dimension", op.attr("split")),
                ("concat_dimension", op.attr("concat")),
                ("split_count", count(op.attr("axes"))),
            )
        elif kind != "all_reduce":
            own += (("all_gather_dim" if kind == "all_gather" else "scatter_dimension", op.attr("dim")),)
        return f"stablehlo.{kind}", (_CHANNEL, ("replica_groups", Dense.ints(members)), *own)

    def axis_index(self, op: Op, indent: str) -> None:
        b, index = StableHloBuilder(), None
        position = b.convert(b.op("partition_id", (), Type((), "ui32")), "i32")
        for axis in op.attr("axes"):
            digit = b.binary("divide", position, axis.stride) if axis.stride > 1 else position
            digit = b.binary("remainder", digit, axis.size) if axis.stride * axis.size < self.mesh.size else digit
            index = b.add(b.multiply(index, axis.size), digit) if index else digit
        index = index or b.full(0, position.type)
        for step in b.ops:
            self.op(step, indent)
        self.names[op.result] = self.names[index]


def _placement(memory: str) -> Attrs:
    said = f"{{_xla_buffer_placement = {string_literal(memory)}}}"
    return ("call_target_name", string_literal(PLACEMENT)), ("has_side_effect", True), (FRONTEND, said)


def _location(source: Source) -> str:
    line = f"{string_literal(source.file)}:{source.line}:0" if source.file else ""
    if source.scope:
        return f" loc({string_literal(source.scope)}({line}))" if line else f" loc({string_literal(source.scope)})"
    return f" loc({line})" if line else ""
