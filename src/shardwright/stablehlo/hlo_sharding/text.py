"""Read an HloSharding's text. jaxlib's parser is not used, since it aborts the process on some mistakes.

>>> parse("{devices=[2,1]1,0 shard_as 3}").devices
(1, 0)
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Axis, Mesh
from shardwright.stablehlo.hlo_sharding.iota import Iota
from shardwright.stablehlo.hlo_sharding.named import ROLES, NamedForm, sub_axis
from shardwright.stablehlo.hlo_sharding.normalize import from_tiles
from shardwright.stablehlo.hlo_sharding.record import ShardingRecord

Item = TypeVar("Item")

_TOKEN = re.compile(
    r"""
    (?: \s | /\*.*?\*/ )*+      # space and comments, which are passed over
    ( "(?:[^"\\]|\\.)*+"        # a string
    | '[^']*'                   # the name of an axis
    | -?\w+                     # a word or a number
    | <= | .                    # a sign
    |                           # nothing, at the end
    )
    """,
    re.DOTALL | re.VERBOSE,
)
_END = ""
_MOST_SHOWN = 160  # characters of the text in an error


def parse(text: str) -> ShardingRecord:
    if not isinstance(text, str):
        raise ShardingError(f"An HloSharding's text is a str, not {type(text).__name__}. For bytes, use from_proto.")
    tokens = _Tokens(text.removeprefix("\ufeff"))
    try:
        sharding = _parse_sharding(tokens, may_be_tuple=True)
        tokens.expect(_END)
    except ShardingError as error:
        shown = text if len(text) < _MOST_SHOWN else f"{text[:_MOST_SHOWN]}..."
        raise ShardingError(f"Cannot read the HloSharding {shown} at column {tokens.column}: {error}") from None
    return sharding


class _Tokens:
    """A cursor in the text. `next` is the token that has not been taken yet, and `column` is where it starts."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._scan(0)

    def _scan(self, position: int) -> None:
        match = _TOKEN.match(self._text, position)
        assert match
        self.next: str = match[1]
        self.column = match.start(1) + 1
        self._end = match.end(1)

    def take(self) -> str:
        token = self.next
        self._scan(self._end)
        return token

    def expect(self, *tokens: str) -> None:
        """Take these tokens, which must come next."""
        for token in tokens:
            if self.next != token:
                raise self.unexpected("the end" if token == _END else f"'{token}'")
            self.take()

    def accept(self, first: str, *rest: str) -> bool:
        """Whether `first` comes next. If so, it is taken, and the `rest` must follow."""
        if self.next != first:
            return False
        self.expect(first, *rest)
        return True

    def unexpected(self, wanted: str) -> ShardingError:
        found = "the end" if self.next == _END else f"'{self.next[:40]}'"
        return ShardingError(f"expected {wanted}, but found {found}. Write it as in {{devices=[2,4]<=[8]}}.")

    def number(self) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", self.next):  # It must fit in 64 bits.
            raise self.unexpected("a whole number")
        return int(self.take())

    def axis_name(self) -> str:
        if len(self.next) < 2 or self.next[0] not in "'\"":
            raise self.unexpected("the name of an axis, in quotes")
        return self.take()[1:-1]

    def separated(self, parse_item: Callable[[], Item]) -> tuple[Item, ...]:
        """One or more items, with commas between them."""
        items = [parse_item()]
        while self.accept(","):
            items.append(parse_item())
        return tuple(items)

    def bracketed(self, opening: str, parse_item: Callable[[], Item], closing: str) -> tuple[Item, ...]:
        """Any number of items between two brackets, with commas between them."""
        self.expect(opening)
        items = () if self.next == closing else self.separated(parse_item)
        self.expect(closing)
        return items


def _parse_sharding(tokens: _Tokens, may_be_tuple: bool = False) -> ShardingRecord:
    tokens.expect("{")
    if may_be_tuple and tokens.next == "}":
        sharding = ShardingRecord("tuple")
    elif may_be_tuple and tokens.next == "{":
        sharding = ShardingRecord("tuple", elements=tokens.separated(lambda: _parse_sharding(tokens)))
    elif tokens.next in ("mesh", "maximal_mesh", "single_device"):
        named = _parse_named(tokens) if tokens.take() == "mesh" else _parse_named_device(tokens)
        metadata = _parse_metadata(tokens) if tokens.accept("metadata", "=") else ()
        sharding = ShardingRecord("named", named=named, metadata=metadata)
    else:
        sharding = _parse_clauses(tokens).to_record()
    tokens.expect("}")
    return sharding


@dataclass
class _Clauses:
    """What the text of a sharding has said, if it is neither a tuple nor named. Its clauses may come in any order."""

    kinds: list[str] = field(default_factory=list)
    tiles: tuple[int, ...] = ()
    devices: tuple[int, ...] = ()
    as_iota: bool = True
    subgroups: list[str] = field(default_factory=list)
    metadata: tuple[bytes, ...] = ()
    shard_group: tuple[str, int] | None = None

    def to_record(self) -> ShardingRecord:
        kind, *other_kinds = self.kinds
        if other_kinds:
            raise ShardingError(f"it is both {kind} and {other_kinds[0]}. Keep one.")
        if kind == "tiled":
            sharding = from_tiles(self.tiles, self.devices, self.subgroups, self.as_iota)
        elif self.subgroups or bool(self.devices) != (kind == "maximal"):
            raise ShardingError("only a maximal sharding has a device, and must; only a tiled one has last_tile_dims.")
        else:
            sharding = ShardingRecord(kind, devices=self.devices)
        return replace(sharding, metadata=self.metadata, shard_group=self.shard_group)


def _parse_clauses(tokens: _Tokens) -> _Clauses:
    """Such as `devices=[2,2]<=[4] last_tile_dim_replicate`, up to the closing brace. One must give the kind."""
    clauses = _Clauses()
    while tokens.next != "}" or not clauses.kinds:
        if tokens.next in ("replicated", "maximal", "manual", "unknown", "unreduced"):
            clauses.kinds.append(tokens.take())
        elif tokens.accept("device", "="):
            clauses.devices = (tokens.number(),)
        elif tokens.accept("devices", "="):
            clauses.kinds.append("tiled")
            clauses.tiles = tokens.bracketed("[", tokens.number, "]")
            clauses.as_iota = tokens.accept("<=")
            clauses.devices = _parse_devices(tokens, clauses.as_iota)
        elif tokens.accept("last_tile_dim_replicate"):
            clauses.subgroups.append("replicated")
        elif tokens.accept("last_tile_dims", "="):
            clauses.subgroups += tokens.bracketed("{", tokens.take, "}")
        elif tokens.accept("metadata", "="):
            clauses.metadata += _parse_metadata(tokens)
        elif tokens.next in ("shard_as", "shard_like"):
            clauses.shard_group = (tokens.take(), tokens.number())
        else:
            raise tokens.unexpected("replicated, maximal, manual, unknown, unreduced, devices or mesh")
    return clauses


def _parse_devices(tokens: _Tokens, as_iota: bool) -> tuple[int, ...]:
    """`0,2,1,3`; or as an iota `[4]` or `[2,2]T(1,0)`."""
    if not as_iota:
        return tokens.separated(tokens.number)
    sizes = tokens.bracketed("[", tokens.number, "]")
    order = tokens.bracketed("(", tokens.number, ")") if tokens.accept("T") else tuple(range(len(sizes)))
    return Iota(sizes, order).devices()


def _parse_metadata(tokens: _Tokens) -> tuple[bytes, ...]:
    """`{op_name="a" source_line=3}`, or several: `{{op_name="a"}, {op_name="b"}}`."""

    def parse_entry() -> bytes:
        tokens.expect("{")
        return _parse_metadata_fields(tokens)

    tokens.expect("{")
    if tokens.next != "{":
        return (_parse_metadata_fields(tokens),)
    entries = tokens.separated(parse_entry)
    tokens.expect("}")
    return entries


def _parse_metadata_fields(tokens: _Tokens) -> bytes:
    """What follows the opening brace of one entry."""
    from shardwright.stablehlo.hlo_sharding.messages import serialise_metadata  # It loads protobuf.

    fields = []
    while not tokens.accept("}"):
        key = tokens.take()
        tokens.expect("=")
        fields.append(f"{key}: {tokens.take()}")
    return serialise_metadata(" ".join(fields))


def _parse_named_device(tokens: _Tokens) -> NamedForm:
    """What follows `maximal_mesh`: `[device_id=3]`."""
    tokens.expect("[", "device_id", "=")
    device = tokens.number()
    tokens.expect("]")
    tokens.accept(",")
    return NamedForm.on_device(device)


def _parse_named(tokens: _Tokens) -> NamedForm:
    """What follows `mesh`: `['x'=2,'y'=2], device_ids=(0,2,1,3), [{'x'}, {?}], unreduced={'y'}`."""
    mesh = _parse_mesh_axes(tokens)
    tokens.expect(",")
    as_iota = False
    if tokens.accept("device_ids", "=", "("):
        as_iota = tokens.next == "["
        mesh = replace(mesh, device_ids=_parse_devices(tokens, as_iota))
        tokens.expect(")", ",")

    dims: tuple[_AxisList, ...] = ()
    roles: dict[str, Axes] = dict.fromkeys(ROLES, ())
    if tokens.next in ROLES:  # One word for the whole mesh. Axes replicate anyway, so those are not listed.
        role = tokens.take()
        if role != "replicated":
            roles[role] = tuple(map(mesh.axis, mesh.names))
    else:
        dims = tokens.bracketed("[", lambda: _parse_axis_list(tokens, mesh), "]")
    while tokens.accept(",") and tokens.next in ROLES:
        role = tokens.take()
        tokens.expect("=")
        roles[role] = _parse_axis_list(tokens, mesh).axes
    return NamedForm(
        mesh,
        dims=tuple(dim.axes for dim in dims),
        open_dims=frozenset(i for i, dim in enumerate(dims) if dim.is_open),
        replicated=roles["replicated"],
        unreduced=roles["unreduced"],
        manual=roles["manual"],
        as_iota=as_iota,
    )


def _parse_mesh_axes(tokens: _Tokens) -> Mesh:
    """`['x'=4,'y'=2]`."""

    def parse_axis() -> tuple[str, int]:
        name = tokens.axis_name()
        tokens.expect("=")
        return name, tokens.number()

    axes = tokens.bracketed("[", parse_axis, "]")
    return Mesh(tuple(name for name, _ in axes), tuple(size for _, size in axes))


class _AxisList(NamedTuple):
    axes: Axes
    is_open: bool  # whether it has a question mark


def _parse_axis_list(tokens: _Tokens, mesh: Mesh) -> _AxisList:
    """`{'x', 'y':(1)2, ?}`."""
    entries = tokens.bracketed("{", lambda: None if tokens.accept("?") else _parse_axis(tokens, mesh), "}")
    return _AxisList(tuple(axis for axis in entries if axis is not None), is_open=None in entries)


def _parse_axis(tokens: _Tokens, mesh: Mesh) -> Axis:
    """`'x'`, or a sub-axis `'x':(1)2`."""
    axis = mesh.axis(tokens.axis_name())
    if not tokens.accept(":", "("):
        return axis
    pre = tokens.number()
    tokens.expect(")")
    return sub_axis(axis, pre, size=tokens.number())
