"""Read HloSharding's text. jaxlib's parser is not used, since it aborts the process on some mistakes."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Axis, Mesh
from shardwright.stablehlo.hlo_sharding.digits import devices_of
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, checked
from shardwright.stablehlo.hlo_sharding.named import ROLES, Named
from shardwright.stablehlo.hlo_sharding.proto import metadata_of

T = TypeVar("T")
_TOKEN = re.compile(r"""(?:\s|/\*.*?\*/)*+("(?:[^"\\]|\\.)*+"|'[^']*'|-?\w+|<=|.|)""", re.DOTALL)


def parse(text: str) -> HloSharding:
    if not isinstance(text, str):
        raise ShardingError(f"An HloSharding's text is a str, not {type(text).__name__}. For bytes, use from_proto.")
    reader = _Reader(text.removeprefix("\ufeff"))
    try:
        found = reader.sharding(True)
        reader.require("")
    except ShardingError as error:
        shown = text if len(text) < 160 else f"{text[:160]}..."
        raise ShardingError(f"Cannot read the HloSharding {shown} at column {reader.at + 1}: {error}") from None
    return found


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.peek, self.at, self.end = text, "", 0, 0
        self.take()

    def take(self) -> str:
        token, found = self.peek, _TOKEN.match(self.text, self.end)
        assert found
        self.peek, (self.at, self.end) = found[1], found.span(1)
        return token

    def accept(self, *tokens: str) -> bool:
        """The first of `tokens`, if it comes next, and then the others."""
        if found := self.peek == tokens[0]:
            self.require(*tokens)
        return found

    def require(self, *tokens: str) -> None:
        for token in tokens:
            if self.peek != token:
                raise self.unexpected(f"'{token}'" if token else "the end")
            self.take()

    def unexpected(self, wanted: str) -> ShardingError:
        found = f"'{self.peek[:40]}'" if self.peek else "the end"
        return ShardingError(f"expected {wanted}, but found {found}. Write it as in {{devices=[2,4]<=[8]}}.")

    def number(self) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", self.peek):
            raise self.unexpected("a whole number")
        return int(self.take())

    def several(self, item: Callable[[], T], brackets: str = "") -> list[T]:
        self.require(*brackets[:1])
        items = [] if brackets and self.peek == brackets[1] else [item()]
        while items and self.accept(","):
            items.append(item())
        self.require(*brackets[1:])
        return items

    def sharding(self, outermost: bool = False) -> HloSharding:
        self.require("{")
        if outermost and self.peek in ("{", "}"):
            found = HloSharding("tuple", elements=tuple(self.several(self.sharding) if self.peek == "{" else ()))
        elif self.peek in ("mesh", "maximal_mesh", "single_device"):
            found = HloSharding("named", _named=self.named())
            found = replace(found, metadata=self.metadata()) if self.accept("metadata", "=") else found
        else:
            found = self.single()
        self.require("}")
        return found

    def range(self) -> tuple[int, ...]:
        sizes = self.several(self.number, "[]")
        return devices_of(sizes, self.several(self.number, "()") if self.accept("T") else [*range(len(sizes))])

    def single(self) -> HloSharding:
        kinds, tiles, devices, subgroups, compact = list[str](), list[int](), tuple[int, ...](), list[str](), True
        metadata, group = tuple[bytes, ...](), None
        while self.peek != "}" or not kinds:
            if self.peek in ("replicated", "maximal", "manual", "unknown", "unreduced"):
                kinds.append(self.take())
            elif self.accept("device", "="):
                devices = (self.number(),)
            elif self.accept("devices", "="):
                kinds, tiles, compact = [*kinds, "tiled"], self.several(self.number, "[]"), self.accept("<=")
                devices = self.range() if compact else tuple(self.several(self.number))
            elif self.accept("last_tile_dim_replicate"):
                subgroups.append("replicated")
            elif self.accept("last_tile_dims", "="):
                subgroups += self.several(self.take, "{}")
            elif self.accept("metadata", "="):
                metadata += self.metadata()
            elif self.peek in ("shard_as", "shard_like"):
                group = self.take(), self.number()
            else:
                raise self.unexpected("replicated, maximal, manual, unknown, unreduced, devices or mesh")
        if len(kinds) > 1:
            raise ShardingError(f"it is both {kinds[0]} and {kinds[1]}. Keep one.")
        if kinds == ["tiled"]:
            found = checked(tiles, devices, subgroups, compact)
        elif subgroups or len(devices) != (kinds == ["maximal"]):
            raise ShardingError("only a maximal sharding has a device, and must; only a tiled one has last_tile_dims.")
        else:
            found = HloSharding(kinds[0], devices=devices)
        return replace(found, metadata=metadata, shard_group=group)

    def metadata(self) -> tuple[bytes, ...]:
        def entry(opened: bool = False) -> bytes:
            self.require(*"{" * (not opened))
            fields = []
            while not self.accept("}"):
                key = self.take()
                self.require("=")
                fields.append(f"{key}: {self.take()}")
            return metadata_of(" ".join(fields))

        self.require("{")
        if self.peek != "{":
            return (entry(True),)
        entries = self.several(entry)
        self.require("}")
        return tuple(entries)

    def name(self) -> str:
        if len(self.peek) < 2 or self.peek[0] not in "'\"":
            raise self.unexpected("the name of an axis, in quotes")
        return self.take()[1:-1]

    def named(self) -> Named:
        def sized() -> tuple[str, int]:
            name = self.name()
            self.require("=")
            return name, self.number()

        def axis() -> Axis | None:
            if self.accept("?"):
                return None
            whole = mesh.axis(self.name())
            if not self.accept(":", "("):
                return whole
            pre = self.number()
            self.require(")")
            return Named.part(whole, pre, self.number())

        if self.take() != "mesh":
            self.require("[", "device_id", "=")
            found = Named(Mesh((), ()), device=self.number())
            self.require("]")
            self.accept(",")
            return found
        axes, compact = self.several(sized, "[]"), False
        mesh, roles = Mesh(tuple(n for n, _ in axes), tuple(size for _, size in axes)), dict[str, Axes]()
        self.require(",")
        if self.accept("device_ids", "=", "("):
            compact = self.peek == "["
            mesh = replace(mesh, device_ids=self.range() if compact else tuple(self.several(self.number)))
            self.require(")", ",")
        if self.peek in ROLES:
            dims, roles = [], {self.take(): tuple(map(mesh.axis, mesh.names)), "replicated": ()}
        else:
            dims = self.several(lambda: self.several(axis, "{}"), "[]")
        while self.accept(",") and self.peek in ROLES:
            role = self.take()
            self.require("=")
            roles[role] = tuple(filter(None, self.several(axis, "{}")))
        opened, split = (
            frozenset(d for d, own in enumerate(dims) if None in own),
            (tuple(filter(None, d)) for d in dims),
        )
        return Named(mesh, tuple(split), opened, tuple(roles.get(role, ()) for role in ROLES), None, compact)
