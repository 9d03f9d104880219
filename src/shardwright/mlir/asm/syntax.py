"""How an op is spelled. One line of notation serves both reading and writing.

    %x, %x*       an operand, or several           $x:kind      an attribute; one of kind "mixed" also has operands
    T(x)          the types of the operands x      T(=), T(*)   those of the results, or of all operands
    T->T          (operands) -> results            R            a region
    {}, <{}>      the other attributes             ?( ... )?    what may be absent
    <name>        a `Piece`                        ~            no space before this

Anything else stands for itself. A kind that ends in ! marks an attribute that a dictionary must have.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.mlir.asm.kinds import KINDS, Kind
from shardwright.mlir.asm.places import need

if TYPE_CHECKING:
    from shardwright.mlir.asm.parser import Reader
    from shardwright.mlir.asm.printer import Writer

CUSTOM = "sw.custom"  # marks an op of an older form, which is written only in custom form
OUTS = "sw.outs"  # How many operands the second of two groups of any length has.


class Element(NamedTuple):
    role: str
    name: str = ""
    space: str = " "
    inner: tuple[Element, ...] = ()


@dataclass
class Parts:
    """An op that is being read. `args` are those of the region that comes next, with their names."""

    groups: dict[str, list[Value]] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    types: Sequence[Type] = ()
    regions: list[Region] = field(default_factory=list)
    args: list[tuple[str, Value]] | None = None


class Piece(NamedTuple):
    """What the notation cannot say."""

    parse: Callable[[Reader, Parts], object]
    show: Callable[[Writer, Op], str]


PIECES: dict[str, Piece] = {}


class Scope(NamedTuple):
    """What a verifier may look up: symbols by name, the op that made a value, and the ops around, outermost first."""

    symbols: Mapping[str, Op]
    makers: dict[Value, Op]
    around: tuple[Op, ...]
    checked: set[Hashable]  # what a verifier need not look at again


@dataclass
class Syntax:
    """Beside its `text`:

    Attributes:
        more: attributes that the op declares but shows in a dictionary, and operands that pieces read.
        results: how many it has, or None for any number.
        infer: gives their types from the rest of the op, if the text does not.
        segments: the groups of operands whose sizes the generic form lists.
        terminator: what ends its regions, or each of them in turn.
        completed: adds a region and attributes that only the generic form shows.
        updated: changes the attributes of an older generic form into today's.
        loose: attributes that it declares, but that are no properties.
        hidden: attributes that pieces show.
        renamed: what the text calls some attributes.
        verify: raises `Invalid`.
    """

    name: str
    text: str
    more: str = ""
    results: int | None = 1
    infer: Callable[[Op], Sequence[Type]] | None = None
    segments: str = ""
    terminator: str = ""
    completed: Callable[[Op], Op] | None = None
    updated: Callable[[Parts], object] | None = None
    loose: Sequence[str] = ()
    hidden: Sequence[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    verify: Callable[[Op, Scope], object] | None = None

    def __post_init__(self) -> None:
        self.groups: dict[str, str] = {}  # "one", "optional", "many" or "mixed"
        self.kinds: dict[str, Kind] = {}
        self.required: list[str] = []
        self.elements = self._compiled(iter(self.text.split()), False)
        self.inline = set(self.kinds)
        self._compiled(iter(self.more.split()), False, shown=False)

    def _compiled(self, words: Iterator[str], optional: bool, shown: bool = True) -> tuple[Element, ...]:
        elements, previous = [], ""
        for word in words:
            space = "" if word[0] == "~" or word in (",", ")", "]") or previous in ("(", "[") else " "
            previous = word = word.removeprefix("~")
            if word == ")?":
                break
            if word == "?(":
                elements.append(Element("optional", inner=self._compiled(words, True)))
            elif word[0] == "%":
                self.groups[word.strip("%*")] = "many" if word[-1] == "*" else "optional" if optional else "one"
                elements.append(Element("operands", word.strip("%*"), space))
            elif word[0] == "$":
                name, kind = word[1:].split(":")
                self.kinds[name] = KINDS[kind.rstrip("!")]
                self.groups |= {name: "mixed"} if kind == "mixed" else {}
                self.required += [name] * (kind[-1] == "!" or (shown and not optional))
                elements.append(Element("mixed" if kind == "mixed" else "attribute", name, space))
            elif word.startswith("T("):
                elements.append(Element("types", word[2:-1], space))
            elif word[1:-1] in PIECES and word[0] == "<":
                elements.append(Element("piece", word[1:-1], space))
            else:
                elements.append(Element(word if word in ("{}", "<{}>", "R", "T->T") else "literal", word, space))
        return tuple(elements)

    def ending(self, region: int) -> str:
        return (self.terminator.split()[: region + 1] or [""])[-1]

    def split(self, op: Op) -> dict[str, Sequence[Value]]:
        """The operands, by group."""
        sizes = {
            n: 1 if g == "one" else op.attr(n, ()).count(None) for n, g in self.groups.items() if g in ("one", "mixed")
        }
        loose = [name for name in self.groups if name not in sizes]
        if len(loose) > 1:
            sizes[loose[1]] = op.attr(OUTS, 0)
        if loose:
            rest = max(len(op.operands) - sum(sizes.values()), 0)
            sizes[loose[0]] = rest if self.groups[loose[0]] == "many" else min(rest, 1)
        if sum(sizes.values()) != len(op.operands):
            need(False, f"expected {sum(sizes.values())} operands, but found {len(op.operands)}.")
        start = 0
        return {name: op.operands[start : (start := start + sizes[name])] for name in self.groups}


# By the name in a text. Several spellings may stand for one op of our IR.
SYNTAX: dict[str, Syntax] = {}


def define(dialect: str, names: str, text: str, **rest: Any) -> None:
    for name in names.split():
        SYNTAX[f"{dialect}.{name}"] = Syntax(f"{dialect}.{name}", text, **rest)


def group(op: Op, name: str) -> Sequence[Value]:
    return SYNTAX[op.name].split(op)[name]


def mixed(op: Op, name: str) -> list[int | Value]:
    """A list such as `[0, %i]`."""
    operands = iter(group(op, name))
    return [next(operands) if entry is None else entry for entry in op.attr(name, ())]


def assembled(name: str, given: Mapping[str, Any]) -> tuple[tuple[Value, ...], tuple[tuple[str, Any], ...]]:
    """The operands and attributes of an op, from its groups and attributes by name. What is None is left out."""
    groups, attrs, operands = SYNTAX[name].groups, {k: v for k, v in given.items() if v is not None}, []
    for key, kind in groups.items():
        part = attrs.pop(key, None)
        values = [part] if isinstance(part, Value) else part or ()
        operands += [v for v in values if isinstance(v, Value)]
        if kind == "mixed" and part is not None:
            attrs[key] = tuple(None if isinstance(v, Value) else int(v) for v in values)
        elif key == "outs":
            attrs[OUTS] = len(values)
    return tuple(operands), tuple(attrs.items())
