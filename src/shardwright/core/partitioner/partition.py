"""Replace each op by its local program, and reshard each operand to what the op's option wants."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Op, Program, Region, Value
from shardwright.core.ir.program import COPYING, DEVICE, HOST
from shardwright.core.ir.types import identity
from shardwright.core.partitioner.cause import Cause
from shardwright.core.planner.decisions import Choices
from shardwright.core.rules.local import lower
from shardwright.core.rules.options import Option, follow
from shardwright.core.rules.rule import Rule
from shardwright.core.schedule.merging import merge_small
from shardwright.core.schedule.pacing import Pace, Pacer
from shardwright.core.sharding import Mesh, Sharding
from shardwright.core.target.hardware import Hardware
from shardwright.stablehlo.device import DeviceBuilder
from shardwright.stablehlo.reshard.emit import reshard

_User = tuple[Op | None, str, int]  # the first three fields of a `Cause`


def partition(
    program: Program,
    choices: Choices,
    mesh: Mesh,
    hardware: Hardware,
    pace: Pace | None = None,
    b: DeviceBuilder | None = None,
) -> Program:
    """`hardware` says which routes are cheap and what is small. With `pace`, a gather waits until it is needed.

    The builder `b` decides how tiles are cut and in which dialect they move. By default that is StableHLO.
    """
    scope = _Scope(b or DeviceBuilder(mesh), choices._replace(sources=dict(choices.sources)), hardware, pace, None)
    body = merge_small(scope.region(program.body, choices.results), mesh, hardware)
    return Program(body, program.name, program.functions)


class _Scope:
    """One region. It holds each value's tiles under every sharding in which they have been built there."""

    def __init__(
        self, b: DeviceBuilder, choices: Choices, hardware: Hardware, pace: Pace | None, outer: _Scope | None
    ) -> None:
        self.b, self.choices, self.hardware, self.outer = b, choices, hardware, outer
        self.tiles: dict[Value, dict[Sharding, Value]] = {}
        self.rebuilds: dict[tuple[Rule, Sharding], Option] = {}
        self.pace, self.pacer = pace, pace and Pacer(b, pace)

    def region(self, region: Region, wanted: Sequence[Sharding], owner: Op | None = None) -> Region:
        b, options, made = self.b, self.choices.options, self.choices.made
        args = tuple(Value(b.tile_type(arg.type, made[arg])) for arg in region.args)
        self.define(region.args, args)
        lent = set() if self.outer else set(region.args)
        for op in region.ops:
            b.location = Cause(op)
            if option := options.get(op):
                operands = self.gather(op, "operand", op.operands, option.operands)
                if self.pacer and op.name in ("stablehlo.scatter", "stablehlo.dynamic_update_slice"):
                    operands[0] = self.pacer.filled(operands[0])
                self.define(op.results, self.local(op, option, operands))
            elif op.results and op.results[0] in self.choices.constants:
                self.tiles[op.results[0]] = {}
            else:
                self.define(op.results, self.structure(op))
            for value, kept, tree in self.choices.stores.get(op, ()):
                stays = (kept, made[value]) if value in lent else (kept,)
                self.tiles[value] = dict(zip(stays, self.gather(op, "store", (value, value), stays), strict=False))
                self.choices.sources[value] = tree
        b.location = Cause(owner)
        returns = tuple(self.gather(owner, "return", region.returns, wanted))
        return Region(args, tuple(b.ops), returns)

    def local(self, op: Op, option: Option, operands: list[Value]) -> Sequence[Value]:
        """The host can only copy. If a copy's local program does more, it runs on the device."""
        b, host = self.b, self.choices.host
        if not host or op.name not in COPYING or host.isdisjoint(op.results) or _only_copies(b, op, option, operands):
            return lower(b, op, option, operands)
        operands = [b.place(x, DEVICE) if value in host else x for value, x in zip(op.operands, operands, strict=True)]
        return [b.place(tile, HOST) for tile in lower(b, op, option, operands)]

    def gather(self, op: Op | None, role: str, values: Sequence[Value], wanted: Sequence[Sharding]) -> list[Value]:
        return [self.tile(v, s, (op, role, i)) for i, (v, s) in enumerate(zip(values, wanted, strict=False))]

    def define(self, values: Sequence[Value], tiles: Sequence[Value]) -> None:
        for value, tile in zip(values, tiles, strict=True):
            self.tiles[value] = {self.choices.made[value]: tile}

    def structure(self, op: Op) -> Sequence[Value]:
        """A loop, a branch or a barrier. Conditions are replicated, so that all devices go the same way."""
        shardings, whole = [self.choices.made[v] for v in op.results], [Sharding.replicated(self.b.mesh, 0)]
        operands = self.gather(op, "operand", op.operands, whole if op.name == "stablehlo.case" else shardings)
        if self.pacer and not op.regions:
            return self.pacer.barrier(operands)
        operands = list(map(self.pacer.filled, operands)) if self.pacer else operands
        wanted = [whole, shardings] if op.name == "stablehlo.while" else [shardings] * len(op.regions)
        regions = [
            _Scope(self.b.nested(), self.choices, self.hardware, self.pace, self).region(r, w, op)
            for r, w in zip(op.regions, wanted, strict=True)
        ]
        types = [self.b.tile_type(v.type, s) for v, s in zip(op.results, shardings, strict=True)]
        return self.b.emit(op.name, operands, types, op.attrs, regions)

    def tile(self, value: Value, sharding: Sharding, user: _User = (None, "operand", 0), shared: bool = False) -> Value:
        scope: _Scope | None = self
        while scope:
            if tile := scope.tiles.get(value, {}).get(sharding):
                return tile
            scope = scope.outer
        if value in self.choices.constants:
            return self.rebuild(value, sharding)
        source = self.choices.sources.get(value, {}).get(sharding, self.choices.made[value])
        tile, around = self.tile(value, source, user, True), self.b.location
        self.b.location = Cause(*user, value, source, sharding, shared)
        if value in self.choices.host:
            tile = self.b.place(tile, DEVICE)
        if self.pacer and self.b.tile_type(value.type, sharding).size > tile.type.size:
            tile = self.pacer.now(tile)
        tile = reshard(self.b, tile, value.type, source, sharding, self.hardware, value not in self.choices.summed)
        if value in self.choices.host:
            tile = self.b.place(tile, HOST)
        self.tiles.setdefault(value, {})[sharding], self.b.location = tile, around
        return tile

    def rebuild(self, value: Value, sharding: Sharding) -> Value:
        """Make a value from constants under `sharding`, without any communication."""
        if value.known is not None and (
            not sharding.partial or value.known == identity(sharding.reduction, value.dtype)
        ):
            return self.b.full(value.known, self.b.tile_type(value.type, sharding))
        home = self
        while home.outer and value not in home.tiles:
            home = home.outer
        if home is not self:
            return home.tile(value, sharding)
        # A stack of our own, since a chain of constant ops may be longer than Python's.
        pending = [(value, sharding)]
        while pending:
            wanted, target = pending[-1]
            op, rule = self.choices.constants[wanted]
            if (rule, target) not in self.rebuilds:
                self.rebuilds[rule, target] = rebuilding(op, rule, target)
            option = self.rebuilds[rule, target]
            operands = list(zip(op.operands, option.operands, strict=True))
            missing = [(v, s) for v, s in operands if v.known is None and v in self.tiles and s not in self.tiles[v]]
            if missing:
                pending += missing
                continue
            pending.pop()
            if target not in self.tiles[wanted]:
                (tile,) = lower(self.b, op, option, [self.tile(v, s) for v, s in operands])
                self.tiles[wanted][target] = reshard(
                    self.b, tile, wanted.type, option.results[0], target, self.hardware
                )
        return self.tiles[value][sharding]


def _only_copies(b: DeviceBuilder, op: Op, option: Option, operands: list[Value]) -> bool:
    trial = b.nested()
    lower(trial, op, option, operands)
    steps = {step.name for step in trial.ops if step.results[0].rank}
    return steps <= {op.name, "stablehlo.reshape", "stablehlo.slice"}


def rebuilding(op: Op, rule: Rule, target: Sharding) -> Option:
    """An option for a constant's op that needs no communication, and whose result can be sliced to `target`."""
    for hints in ([(rule.results[0], target)], []):
        option = follow(op, rule, target.mesh, hints)
        assert option
        dims = zip(option.results[0].dims, target.dims, strict=True)
        if not option.moves and all(not own or own == wanted for own, wanted in dims):
            break
    assert option
    return option
