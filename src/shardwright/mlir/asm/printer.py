"""Write our IR as MLIR's text, in custom or generic form. An op without a `Syntax` is always generic."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.text import string_literal
from shardwright.mlir.asm.kinds import KINDS, quoted
from shardwright.mlir.asm.literals import spell
from shardwright.mlir.asm.parser import RESOURCES
from shardwright.mlir.asm.syntax import CUSTOM, PIECES, SYNTAX, Element, Syntax


def types(values: Iterable[Value]) -> str:
    return ", ".join([spell(value.type) for value in values])


def arrow(results: Sequence[Type]) -> str:
    shown = ", ".join(map(spell, results))
    return shown if len(results) == 1 and not shown.startswith("(") else f"({shown})"


def dictionary(entries: Iterable[tuple[str, str]]) -> str:
    shown = ", ".join([f"{quoted(key)} = {text}" if text else quoted(key) for key, text in sorted(entries)])
    return f"{{{shown}}}" if shown else ""


class Writer:
    """`spelling` gives another name, and so another `Syntax`, to some ops."""

    def __init__(self, generic: bool, spelling: Mapping[str, str]) -> None:
        self.generic, self.spelling, self.indent = generic, spelling, ""
        self.names: dict[Value, str] = {}
        self.results = self.args = 0
        self.declared: Region | None = None  # the region whose arguments the op has named already

    def operands(self, values: Iterable[Value]) -> str:
        return ", ".join([self.names[value] for value in values])

    def declare(self, region: Region) -> list[str]:
        self.declared, first = region, self.args
        self.args += len(region.args)
        self.names.update((arg, f"%arg{i}") for i, arg in enumerate(region.args, first))
        return [f"{self.names[arg]}: {spell(arg.type)}" for arg in region.args]

    def region(self, op: Op, number: int, syntax: Syntax | None) -> str:
        outer, lines, region = self.indent, ["{"], op.regions[number]
        terminator = syntax.ending(number) if syntax else ""
        if region is not self.declared and (region.args or (self.generic and not terminator and not region.ops)):
            lines.append(f"{outer}^bb0({', '.join(self.declare(region))}):".replace("()", "", not region.args))
        self.indent, self.declared = outer + "  ", None
        implied = not terminator or (op.name in ("scf.for", "scf.if") and not region.returns and not self.generic)
        lines += [self.op(op) for op in region.ops + (() if implied else (Op(terminator, region.returns, ()),))]
        self.indent = outer
        return "\n".join([*lines, outer + "}"])

    def op(self, op: Op) -> str:
        head, name = self.indent, self.spelling.get(op.name, op.name)
        if name.endswith(".func") and not self.generic:
            self.results = self.args = 0
        if op.results:
            own, self.results = f"%{self.results}", self.results + 1
            several = len(op.results) > 1
            self.names.update((v, f"{own}#{i}" if several else own) for i, v in enumerate(op.results))
            head += f"{own}:{len(op.results)} = " if several else f"{own} = "
        syntax = SYNTAX.get(name)
        if not syntax or not syntax.text or (self.generic and not op.attr(CUSTOM)):
            return head + self._generic(op, name, syntax)
        regions = list(range(len(op.regions)))
        shown = {"builtin.module": "module", "func.return": "return"}.get(name, name)
        return head + shown + self._elements(op, syntax, syntax.elements, syntax.split(op), regions)

    def entries(self, op: Op, syntax: Syntax | None, names: Iterable[str]) -> list[tuple[str, str]]:
        attrs, kinds, renamed = dict(op.attrs), syntax.kinds if syntax else {}, syntax.renamed if syntax else {}
        spell_as = {key: (not self.generic and kind.custom) or kind.write for key, kind in kinds.items()}
        return [
            (renamed.get(key, key), spell_as.get(key, str)(attrs[key])) for key in names if not key.startswith("sw.")
        ]

    def _generic(self, op: Op, name: str, syntax: Syntax | None) -> str:
        op = syntax.completed(op) if syntax and syntax.completed else op
        keys = [key for key, _ in op.attrs]
        own = [key for key in keys if syntax and key in syntax.kinds and key not in syntax.loose]
        properties = self.entries(op, syntax, own)
        if syntax and syntax.segments:
            groups = syntax.split(op)
            sizes = tuple(len(groups.get(key, ())) for key in syntax.segments.split())
            properties.append(("operandSegmentSizes", KINDS["i32s"].write(sizes)))
        text = f"{string_literal(name)}({self.operands(op.operands)})" + (
            f" <{dictionary(properties)}>" if properties else ""
        )
        shown = [self.region(op, number, syntax) for number in range(len(op.regions))]
        shown += ["{\n" + self.indent + "}"] * ({"func.func": 1, "scf.if": 2}.get(name, 0) - len(shown))
        text += f" ({', '.join(shown)})" if shown else ""
        rest = dictionary(self.entries(op, syntax, [key for key in keys if key not in own]))
        return f"{text}{rest and ' '}{rest} : ({types(op.operands)}) -> {arrow([v.type for v in op.results])}"

    def _elements(
        self, op: Op, syntax: Syntax, elements: Sequence[Element], groups: Mapping[str, Any], regions: list[int]
    ) -> str:
        text = ""
        for role, name, space, inner in elements:
            if role == "optional":
                if self._is_there(op, syntax, inner, groups, regions):
                    text += self._elements(op, syntax, inner, groups, regions)
                continue
            if role == "literal":
                shown = name
            elif role == "operands":
                shown = self.operands(groups[name])
            elif role == "types" and name == "=":
                shown = types(op.results)
                shown = f"({shown})" if text.endswith("->") and (len(op.results) > 1 or op.name == "scf.if") else shown
            elif role == "types":
                shown = types(op.operands if name == "*" else groups[name])
            elif role in ("{}", "<{}>"):
                shown = self.rest(op, syntax, role)
            elif role == "attribute":
                shown = syntax.kinds[name].show(op.attr(name))
            elif role == "mixed":
                operands = iter(groups[name])
                shown = f"[{', '.join(self.names[next(operands)] if n is None else str(n) for n in op.attr(name))}]"
            elif role == "T->T":
                shown = f"({types(op.operands)}) -> {arrow([v.type for v in op.results])}"
            elif role == "R":
                shown = self.region(op, regions.pop(0), syntax)
            else:
                shown = PIECES[name].show(self, op)
            text += shown and space + shown
        return text

    def rest(self, op: Op, syntax: Syntax, role: str = "{}") -> str:
        """The attributes that the text does not show. With `<{}>`, it has those that the op declares apart."""
        keys = [key for key, _ in op.attrs if key not in syntax.inline and key not in syntax.hidden]
        if "<{}>" in syntax.text:
            keys = [key for key in keys if (key in syntax.kinds) == (role == "<{}>")]
        shown = dictionary(self.entries(op, syntax, keys)) if keys else ""
        return f"<{shown}>" if shown and role == "<{}>" else shown

    def _is_there(
        self, op: Op, syntax: Syntax, inner: Sequence[Element], groups: Mapping[str, Any], regions: list[int]
    ) -> bool:
        for role, name, _, _ in inner:
            if role in ("attribute", "mixed"):
                return op.attr(name) not in (None, ())
            if role in ("operands", "types"):
                return bool(op.results if name == "=" else groups[name])
            if role in ("R", "{}"):
                return bool(regions if role == "R" else self.rest(op, syntax))
        return False


def write(module: Op, generic: bool, spelling: Mapping[str, str]) -> str:
    resources = module.attr(RESOURCES)
    return Writer(generic, spelling).op(module) + "\n" + (f"{resources}\n" if resources else "")
