"""Write docs/api.md from the signatures and docstrings of the public names: python docs/api.py

The source is read and not imported, so the page needs no PyTorch, and is the same under every Python and JAX.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"
MODULES = ["shardwright", "shardwright.models", "shardwright.torch", "shardwright.xla", "shardwright.tiles"]
WIDTH = 100  # A longer signature gets a line for each parameter.

INTRODUCTION = """# API reference

Every public name. All other modules are internal, and may change in any release. The [tutorial](tutorial.md) shows the
main names at work, and the [glossary](glossary.md) has the terms. `python docs/api.py` writes this page.
"""


@dataclass(frozen=True)
class Entry:
    """A public name, or a member of a public class. `doc` is empty if it has no docstring."""

    name: str
    signature: str
    doc: str
    members: list[Entry] = field(default_factory=list)


@cache
def parse_module(module: str) -> ast.Module:
    path = SOURCE.joinpath(*module.split("."))
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8"))


def assigned_name(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0])
    return ast.unparse(statement.target) if isinstance(statement, ast.AnnAssign) else None


def find_definition(module: str, name: str) -> tuple[str, ast.stmt] | None:
    """The module and the statement that define what `module` calls `name`. None if it is not Shardwright's own."""
    tree = parse_module(module)
    for statement in reversed(tree.body):  # A function's overloads come before it.
        if name in (getattr(statement, "name", None), assigned_name(statement)):
            return module, statement
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("shardwright"):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return find_definition(node.module, alias.name)
    return None


def public_names(module: str) -> list[str]:
    _, statement = find_definition(module, "__all__")
    return ast.literal_eval(statement.value)


def decorators_of(node: ast.FunctionDef | ast.ClassDef) -> set[str]:
    """Their bare names, without a module or arguments."""
    return {ast.unparse(decorator).partition("(")[0].rpartition(".")[2] for decorator in node.decorator_list}


def format_parameter(parameter: ast.arg, default: ast.expr | None = None) -> str:
    return ast.unparse(parameter) + (f" = {ast.unparse(default)}" if default else "")


def parameters_of(function: ast.FunctionDef) -> list[str]:
    args = function.args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    parameters = list(map(format_parameter, positional, defaults))
    if args.posonlyargs:
        parameters.insert(len(args.posonlyargs), "/")
    if args.vararg or args.kwonlyargs:
        parameters.append("*" + (format_parameter(args.vararg) if args.vararg else ""))
    parameters += map(format_parameter, args.kwonlyargs, args.kw_defaults)
    if args.kwarg:
        parameters.append("**" + format_parameter(args.kwarg))
    if parameters[:1] in (["self"], ["cls"]):
        del parameters[0]
    return parameters[1:] if parameters[:1] == ["/"] else parameters


def format_function(function: ast.FunctionDef, may_wrap: bool) -> str:
    parameters = parameters_of(function)
    result = f" -> {ast.unparse(function.returns)}"
    one_line = f"{function.name}({', '.join(parameters)}){result}"
    if not may_wrap or len(one_line) <= WIDTH:
        return one_line
    return "\n".join([f"{function.name}(", *(f"    {parameter}," for parameter in parameters), f"){result}"])


def format_field(statement: ast.AnnAssign) -> str:
    text = f"{assigned_name(statement)}: {ast.unparse(statement.annotation)}"
    has_plain_default = statement.value and not isinstance(statement.value, ast.Call)
    return f"{text} = {ast.unparse(statement.value)}" if has_plain_default else text


def class_body(module: str, node: ast.ClassDef) -> Iterator[ast.stmt]:
    """Its statements, after those of its bases."""
    for base in node.bases:
        if found := find_definition(module, ast.unparse(base)):
            yield from class_body(*found)
    yield from node.body


def describe_member(owner: str, function: ast.FunctionDef) -> Entry:
    decorators = decorators_of(function)
    if decorators & {"property", "cached_property"}:
        signature = f"{function.name}: {ast.unparse(function.returns)}"
    else:
        signature = format_function(function, may_wrap=False)
    if decorators & {"staticmethod", "classmethod"}:
        signature = f"{owner}.{signature}"
    return Entry(function.name, signature, ast.get_docstring(function) or "")


def describe_class(module: str, node: ast.ClassDef) -> Entry:
    """The signature lists the fields, which the class's own docstring explains."""
    fields = {}
    members = {}
    for statement in class_body(module, node):
        if isinstance(statement, ast.AnnAssign) and not assigned_name(statement).startswith("_"):
            fields[assigned_name(statement)] = f"    {format_field(statement)}"
        elif isinstance(statement, ast.FunctionDef) and not statement.name.startswith("_"):
            members[statement.name] = describe_member(node.name, statement)
    bases = [name for name in map(ast.unparse, node.bases) if re.search(r"(Error|Warning|NamedTuple)$", name)]
    heading = f"class {node.name}" + (f"({', '.join(bases)})" if bases else "")
    signature = "\n".join([heading, *fields.values()])
    return Entry(node.name, signature, ast.get_docstring(node) or "", list(members.values()))


def constant_doc(module: str, statement: ast.stmt) -> str:
    """The string that follows the assignment, or else the docstring of the class whose instance it is."""
    following = dict(pairwise(parse_module(module).body)).get(statement)
    if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
        return inspect.cleandoc(following.value.value)
    found = find_definition(module, re.match(r"\w*", ast.unparse(statement.value))[0])
    return (found and isinstance(found[1], ast.ClassDef) and ast.get_docstring(found[1])) or ""


def describe(module: str, name: str) -> Entry:
    home, node = find_definition(module, name)
    if isinstance(node, ast.ClassDef):
        return describe_class(home, node)
    if isinstance(node, ast.FunctionDef):
        return Entry(name, format_function(node, may_wrap=True), ast.get_docstring(node) or "")
    return Entry(name, "", constant_doc(home, node))


def entries_of(module: str) -> list[Entry]:
    return [describe(module, name) for name in sorted(public_names(module), key=str.lower)]


def undocumented() -> list[str]:
    """The public names and members that have no docstring."""
    missing = []
    for module in MODULES:
        for entry in entries_of(module):
            if not entry.doc:
                missing.append(f"{module}.{entry.name}")
            missing += [f"{module}.{entry.name}.{member.name}" for member in entry.members if not member.doc]
    return missing


def format_paragraph(paragraph: str) -> str:
    """A doctest or an indented block becomes code, and a section such as "Args:" a list."""
    first, _, rest = paragraph.partition("\n")
    if first.startswith((">>>", " ")):
        return f"```text\n{textwrap.dedent(paragraph)}\n```"
    if re.fullmatch(r"[A-Z]\w+:", first):
        items = re.sub(r"(?m)^(\S[^:\n]*):", r"- `\1`:", textwrap.dedent(rest))
        return f"{first}\n\n{items}"
    return paragraph


def format_doc(doc: str) -> str:
    markdown = "\n\n".join(map(format_paragraph, doc.split("\n\n")))
    return re.sub(r"\bdocs/([\w-]+\.md)", r"[docs/\1](\1)", markdown)


def format_entry(prefix: str, entry: Entry) -> str:
    parts = [f"### `{prefix}.{entry.name}`"]
    if entry.signature:
        parts.append(f"```text\n{entry.signature}\n```")
    parts.append(format_doc(entry.doc))
    for member in entry.members:
        parts.append(f"- `{member.signature}`\n\n{textwrap.indent(format_doc(member.doc), '  ')}".rstrip())
    return "\n\n".join(parts)


def format_module(module: str) -> str:
    prefix = "sw" if module == "shardwright" else module.rpartition(".")[2]
    entries = entries_of(module)
    links = [f"[`{entry.name}`](#{prefix}{entry.name.lower()})" for entry in entries]
    summary = format_doc(ast.get_docstring(parse_module(module)))
    index = textwrap.fill(", ".join(links), 120)
    return "\n\n".join([f"## `{module}`", summary, index, *(format_entry(prefix, entry) for entry in entries)])


def page() -> str:
    return "\n".join([INTRODUCTION, *(format_module(module) + "\n" for module in MODULES)])


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")
    if missing := undocumented():
        print("These have no docstring:", *missing, sep="\n  ")
