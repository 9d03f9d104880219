"""How an op is spelled. One line of notation serves both the parser and the printer, so the two cannot disagree.

    %x          an operand; inside ?( )? it may be absent
    %x*         any number of operands. Either way, `x` is the name of a *group* of operands
    $x:kind     an attribute of one of `KINDS`. A ! after the kind marks one that a dictionary must have
    $x:mixed    a list such as `[0, %i]`, which is both an attribute and a group of operands
    T(x)        the types of the group x
    T(*)        the types of all operands
    T(=)        the types of the results
    T->T        (the types of all operands) -> those of the results
    R           a region
    {}          a dictionary of the attributes that the line does not show
    <{}>        those of them that the op declares, which {} then leaves out
    ?( ... )?   what may be absent
    <name>      one of `PIECES`, for what this notation cannot say
    ~           no space before this word

Any other word stands for itself.

>>> syntax = Syntax("tensor.insert", "%x into %tensor ~[ %indices* ] {} : T(tensor)")
>>> syntax.groups
{'x': 'one', 'tensor': 'one', 'indices': 'many'}
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from shardwright.core.ir import Attrs, Op, Region, Type, Value
from shardwright.mlir.asm.kinds import KINDS, Kind
from shardwright.mlir.asm.places import Invalid

T = TypeVar("T")

# Attributes with this prefix are our own notes on an op. They are never read from a text or written to one.
PRIVATE_PREFIX = "sw."
CUSTOM = "sw.custom"  # marks an op of an older form, which is written only in custom form
OUTS = "sw.outs"  # how many operands the second of two groups of any length has
RESOURCES = "sw.resources"  # on a module, the text of the `{-# ... #-}` that follows it
SEGMENT_SIZES = "operandSegmentSizes"  # where the generic form lists the size of each group

Arity = Literal["one", "optional", "many", "mixed"]
Role = Literal[
    "literal",
    "optional",
    "operands",
    "attribute",
    "mixed",
    "operand types",
    "result types",
    "signature",
    "region",
    "dictionary",
    "properties",
    "piece",
]
_ROLE_OF_WORD: dict[str, Role] = {
    "T(=)": "result types",
    "T->T": "signature",
    "R": "region",
    "{}": "dictionary",
    "<{}>": "properties",
}


class Element(NamedTuple):
    """One word of the notation, or a whole `?( ... )?`."""

    role: Role
    name: str = ""  # of its group, attribute or piece; or a literal's text
    space: str = " "  # what is printed before it
    inner: tuple[Element, ...] = ()  # what a `?( ... )?` holds


class Argument(NamedTuple):
    """An argument of a region, with its name in the text."""

    name: str
    value: Value


@dataclass
class Parts:
    """What has been read of an op so far."""

    groups: dict[str, list[Value]] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    types: Sequence[Type] = ()  # of the results
    regions: list[Region] = field(default_factory=list)
    args: list[Argument] | None = None  # of the region that comes next, if the op names them before it

    def operands(self, groups: Iterable[str]) -> list[Value]:
        return [value for name in groups for value in self.groups.get(name, ())]


class Piece(NamedTuple):
    """Code that reads and writes a part of an op. It gets the `Reader` or the `Writer`, which import this module."""

    parse: Callable[[Any, Parts], object]
    show: Callable[[Any, Op], str]


PIECES: dict[str, Piece] = {}


class Scope(NamedTuple):
    """What a verifier may look up beside its op."""

    symbols: Mapping[str, Op]  # by name, those of the modules around it
    defining_ops: dict[Value, Op]  # for each result so far
    parents: tuple[Op, ...]  # the ops around it, outermost first
    verified: set[Hashable]  # signatures of ops that need not be looked at again


Verifier = Callable[[Op, Scope], object]


@dataclass
class Syntax:
    """An op's spelling, and what else the parser and the printer must know of it."""

    name: str  # in our IR
    text: str  # its custom form in the notation; empty if it has only the generic form
    more: str = ""  # in the notation: attributes that it shows only in a dictionary, and operands that pieces read
    results: int | None = 1  # how many it has, or None for any number
    infer: Callable[[Op], Sequence[Type]] | None = None  # gives their types, if the text does not
    segments: str = ""  # the groups whose sizes the generic form lists
    terminator: str = ""  # the op that ends its regions, or one for each region in turn
    to_generic: Callable[[Op], Op] | None = None  # adds a region and attributes that only the generic form shows
    upgrade: Callable[[Parts], object] | None = None  # changes the attributes of an older generic form into today's
    not_properties: Sequence[str] = ()  # attributes that it declares, but that the generic form has outside `<{}>`
    hidden: Sequence[str] = ()  # attributes that pieces show
    renamed: Mapping[str, str] = field(default_factory=dict)  # from an attribute's name in our IR to that in the text
    verify: Verifier | None = None  # raises `Invalid`

    def __post_init__(self) -> None:
        self.groups: dict[str, Arity] = {}  # in the order of the operands
        self.kinds: dict[str, Kind] = {}  # of the attributes that it declares
        self.required: list[str] = []  # attributes
        self.elements = self._compile(iter(self.text.split()), is_optional=False, is_inline=True)
        self.inline = set(self.kinds)  # the attributes that `text` shows
        self._compile(iter(self.more.split()), is_optional=False, is_inline=False)
        self.has_properties = "<{}>" in self.text
        self.ir_names = {written: name for name, written in self.renamed.items()}
        self._terminators = self.terminator.split() or [""]

    def _compile(self, words: Iterator[str], is_optional: bool, is_inline: bool) -> tuple[Element, ...]:
        """Turn words into elements, up to the end or to a `)?`, and declare their operands and attributes."""
        elements = []
        previous = ""
        for word in words:
            is_attached = word.startswith("~") or word in (",", ")", "]") or previous in ("(", "[")
            word = word.removeprefix("~")
            if word == ")?":
                break
            if word == "?(":
                element = Element("optional", inner=self._compile(words, is_optional=True, is_inline=True))
            elif word.startswith("%"):
                element = self._declare_operands(word, is_optional)
            elif word.startswith("$"):
                element = self._declare_attribute(word, is_required=is_inline and not is_optional)
            else:
                element = _plain_element(word)
            elements.append(element._replace(space="") if is_attached else element)
            previous = word
        return tuple(elements)

    def _declare_operands(self, word: str, is_optional: bool) -> Element:
        name = word.strip("%*")
        if word.endswith("*"):
            self.groups[name] = "many"
        else:
            self.groups[name] = "optional" if is_optional else "one"
        return Element("operands", name)

    def _declare_attribute(self, word: str, is_required: bool) -> Element:
        name, kind = word.removeprefix("$").split(":")
        self.kinds[name] = KINDS[kind.removesuffix("!")]
        if is_required or kind.endswith("!"):
            self.required.append(name)
        if kind == "mixed":
            self.groups[name] = "mixed"
            return Element("mixed", name)
        return Element("attribute", name)

    def terminator_of(self, region: int) -> str:
        """Return the name of the op that ends the region of that number, or "" if none does."""
        return self._terminators[min(region, len(self._terminators) - 1)]

    def split(self, op: Op) -> dict[str, Sequence[Value]]:
        """Return the operands of `op` by group."""
        sizes = self._group_sizes(op)
        total = sum(sizes.values())
        if total != len(op.operands):
            raise Invalid(f"expected {total} operands, but found {len(op.operands)}.")
        groups: dict[str, Sequence[Value]] = {}
        start = 0
        for name in self.groups:
            end = start + sizes[name]
            groups[name] = op.operands[start:end]
            start = end
        return groups

    def _group_sizes(self, op: Op) -> dict[str, int]:
        """The first group of no fixed size gets the operands that the others leave. `OUTS` has a second one's size."""
        sizes = {}
        flexible = None
        for name, arity in self.groups.items():
            if arity == "one":
                sizes[name] = 1
            elif arity == "mixed":
                sizes[name] = op.attr(name, ()).count(None)
            elif flexible is None:
                flexible = name
            else:
                sizes[name] = op.attr(OUTS, 0)
        if flexible is not None:
            left = max(len(op.operands) - sum(sizes.values()), 0)
            sizes[flexible] = left if self.groups[flexible] == "many" else min(left, 1)
        return sizes


def _plain_element(word: str) -> Element:
    """Return the element for a word that declares nothing."""
    if word in _ROLE_OF_WORD:
        return Element(_ROLE_OF_WORD[word])
    if word.startswith("T("):
        return Element("operand types", word[2:-1])
    if word.startswith("<") and word[1:-1] in PIECES:
        return Element("piece", word[1:-1])
    return Element("literal", word)


# By the name in a text. Several spellings may stand for one op of our IR.
SYNTAX: dict[str, Syntax] = {}


def define(dialect: str, names: str, text: str, **fields: Any) -> None:
    """Register each op in `names`, with the same `text` and the same other fields of `Syntax`."""
    for name in names.split():
        SYNTAX[f"{dialect}.{name}"] = Syntax(f"{dialect}.{name}", text, **fields)


def operand_group(op: Op, name: str) -> Sequence[Value]:
    """Return the operands of one group."""
    return SYNTAX[op.name].split(op)[name]


def fill_dynamic(entries: Iterable[int | None], dynamic: Iterable[T]) -> list[int | T]:
    """Return `entries` with the next of `dynamic` in place of each None."""
    remaining = iter(dynamic)
    return [next(remaining) if entry is None else entry for entry in entries]


def mixed_list(op: Op, name: str) -> list[int | Value]:
    """Return the numbers and operands of a list such as `[0, %i]`."""
    return fill_dynamic(op.attr(name, ()), operand_group(op, name))


def assemble(name: str, given: Mapping[str, Any]) -> tuple[tuple[Value, ...], Attrs]:
    """Return the operands and attributes of an op, from its groups and attributes by name. None is left out."""
    attrs = {key: value for key, value in given.items() if value is not None}
    operands = []
    for key, arity in SYNTAX[name].groups.items():
        part = attrs.pop(key, None)
        entries = [part] if isinstance(part, Value) else part or ()
        operands += [entry for entry in entries if isinstance(entry, Value)]
        if arity == "mixed" and part is not None:
            attrs[key] = tuple(None if isinstance(entry, Value) else int(entry) for entry in entries)
        elif key == "outs":
            attrs[OUTS] = len(entries)
    return tuple(operands), tuple(attrs.items())
