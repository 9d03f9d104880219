"""Print a program with all that it holds, so that two programs that differ never print alike.

>>> from shardwright.core.ir import Builder
>>> body = Builder().region([Type((8,), "f32")], lambda b, x: [b.place(x, "pinned_host")])
>>> print(format_program(Program(body)))
func @"main"(%0: f32[8]) {
  %1: f32[8] = sw.place(%0) {memory='pinned_host'}
  return %1
}
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Set

from shardwright.core.ir.attributes import Dense, Table
from shardwright.core.ir.loops import Scan
from shardwright.core.ir.program import Op, Program, Region, Source, Value
from shardwright.core.ir.text import string_literal
from shardwright.core.ir.types import Type
from shardwright.core.sharding import Axis, Mesh, Sharding


def format_program(program: Program, shardings: Mapping[Value, Sharding] | None = None) -> str:
    """Values that have `shardings` show them after their types."""
    printer = _Printer(shardings or {})
    for name, body in ((program.name, program.body), *program.functions):
        printer.region(f"func @{string_literal(name)}", body, "")
    return "\n".join(printer.lines)


def format_op(op: Op) -> str:
    """One line, without the op's regions."""
    return _Printer({}).op_line(op)


class _Printer:
    def __init__(self, shardings: Mapping[Value, Sharding]) -> None:
        self.shardings = shardings
        self.lines: list[str] = []
        self._values: dict[Value, int] = {}
        self._objects: dict[int, int] = {}

    def region(self, head: str, region: Region, indent: str, owner: Op | None = None) -> None:
        self.lines.append(f"{indent}{head}({self._definitions(region.args)}) {{")
        inside = indent + "  "
        for op in region.ops:
            self.lines.append(inside + self.op_line(op))
            for inner in op.regions:
                self.region("region", inner, inside + "  ", op)
        self.lines.append(f"{inside}return {self._uses(region.returns)}".rstrip())
        if owner and owner.name == "sw.scan":
            self.lines.append(inside + self._roles(owner))
        self.lines.append(indent + "}")

    def op_line(self, op: Op) -> str:
        line = f"{op.name}({self._uses(op.operands)})"
        if op.results:
            line = f"{self._definitions(op.results)} = {line}"
        if op.attrs:
            line += " {" + ", ".join(f"{_name(key)}={self._attribute(value)}" for key, value in op.attrs) + "}"
        source = op.location()
        if source != Source():
            line += f"  // {string_literal(source.file)}:{source.line} {string_literal(source.scope)}"
        return line

    def _roles(self, loop: Op) -> str:
        try:
            scan = Scan.of(loop)
        except (ValueError, IndexError):  # A broken program must print too: that is when it is read.
            return "// not a well-formed scan"
        roles = {
            "counter": [scan.counter],
            "carries": [carry.argument for carry in scan.carries],
            "sliced inputs": [sliced.stack for sliced in scan.inputs],
            "stacked outputs": [stacked.carry.argument for stacked in scan.outputs],
            "invariants": scan.invariants,
        }
        return "// " + "; ".join(f"{role} {self._uses(values)}" for role, values in roles.items() if values)

    def _use(self, value: Value) -> str:
        return f"%{self._values.setdefault(value, len(self._values))}"

    def _uses(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self._use, values))

    def _definitions(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self._definition, values))

    def _definition(self, value: Value) -> str:
        text = f"{self._use(value)}: {_type(value.type)}"
        if value.known is not None:
            text += f" all {value.known!r}"
        if value in self.shardings:
            text += f" <{self.shardings[value]}>"
        return text

    def _attribute(self, value: object) -> str:
        if value is None or isinstance(value, bool | int | float | str | range):
            return repr(value)
        if isinstance(value, Type):
            return _type(value)
        if isinstance(value, Dense):
            return f"{value.text} : {_type(value.type)}"
        if isinstance(value, Table):
            return str(value.array().tolist())
        if isinstance(value, Axis | Mesh | Sharding):
            return f"<{value}>"
        return self._compound(value)

    def _compound(self, value: object) -> str:
        kind = type(value).__name__
        fields = _fields(value)
        if fields is not None:
            return f"{kind}({', '.join(f'{name}={self._attribute(field)}' for name, field in fields.items())})"
        if isinstance(value, tuple):
            return f"[{', '.join(map(self._attribute, value))}]"
        if isinstance(value, Set):
            return f"{{{', '.join(sorted(map(self._attribute, value)))}}}"
        # A Python object, such as a kernel. Like a value, it stands only for itself.
        return f"{kind}#{self._objects.setdefault(id(value), len(self._objects))}"


def _fields(value: object) -> dict[str, object] | None:
    """Those of a named tuple or a dataclass."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    names = getattr(value, "_fields", None)
    return None if names is None else {name: getattr(value, name) for name in names}


def _name(key: str) -> str:
    return key if key.replace(".", "_").isidentifier() else string_literal(key)


def _type(type: Type) -> str:
    """A tensor as in messages. A vector, a buffer or a scalar keeps its form around that."""
    if type.form == "tensor<{}>":
        return str(type)
    return f"{type.form}:{type.dtype}{list(type.shape)}"
