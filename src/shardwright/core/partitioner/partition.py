"""Replace each op by its local program, and reshard each operand to what the op's option wants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.core.ir import Op, Program, Region, Value, traits
from shardwright.core.ir.loops import INDEPENDENT, TRIPS, body_of
from shardwright.core.ir.manual import MANUAL, manual_axes_of
from shardwright.core.ir.program import DEVICE, HOST
from shardwright.core.ir.types import identity
from shardwright.core.partitioner.cause import Cause, Purpose, Reshard
from shardwright.core.partitioner.independent_loops import write_condition
from shardwright.core.planner.decisions import Decisions, ReshardTree
from shardwright.core.rules import Option, Rule
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.rules.local import emit_local, local_program
from shardwright.core.rules.options import closest_option
from shardwright.core.sharding import Sharding


def partition(program: Program, decisions: Decisions, builder: TileBuilder) -> Program:
    """The per-device program. `builder` decides how tiles are cut and in which dialect they move, and stays empty."""
    writer = _RegionWriter(builder.nested(), decisions, dict(decisions.trees), None)
    return program.with_body(writer.write(program.body, decisions.results, None))


class _Need(NamedTuple):
    """What a tile is wanted for."""

    op: Op | None = None
    purpose: Purpose = Purpose.OPERAND
    position: int = 0


class _RegionWriter:
    """Writes one region. It holds each value's tiles under every sharding in which they have been built there."""

    def __init__(
        self, b: TileBuilder, decisions: Decisions, trees: dict[Value, ReshardTree], outer: _RegionWriter | None
    ) -> None:
        self.b = b
        self.decisions = decisions
        self.trees = trees  # They change whenever a value is stored.
        self.outer = outer
        self.tiles: dict[Value, dict[Sharding, Value]] = {}
        self._rebuild_options: dict[tuple[Rule, Sharding], Option] = {}

    def write(self, region: Region, returned: Sequence[Sharding], owner: Op | None) -> Region:
        b = self.b
        decisions = self.decisions
        args = tuple(Value(b.tile_type(arg.type, decisions.shardings[arg])) for arg in region.args)
        self._define(region.args, args)
        self._write_ops(region, set() if owner else set(region.args))
        b.location = Cause(owner)
        returns = self._tiles(region.returns, returned, owner, Purpose.RETURN)
        return Region(args, tuple(b.ops), tuple(returns))

    def _write_ops(self, region: Region, program_args: set[Value]) -> None:
        decisions = self.decisions
        for op in region.ops:
            self.b.location = Cause(op)
            if op in decisions.options:
                self._define(op.results, self._write_op(op, decisions.options[op]))
            elif op.results and op.results[0] in decisions.constants:
                self.tiles[op.results[0]] = {}
            elif op.name == MANUAL:
                self._define(op.results, self._write_manual(op))
            else:
                self._define(op.results, self._write_control(op))
            for value, sharding, tree in decisions.stores.get(op, ()):
                # An argument stays where it came in, whatever else is stored.
                kept = [sharding, decisions.shardings[value]] if value in program_args else [sharding]
                self.tiles[value] = {s: self._tile(value, s, _Need(op, Purpose.STORE)) for s in kept}
                self.trees[value] = tree

    def _write_manual(self, op: Op) -> Sequence[Value]:
        """Every op is for one device now, so those of the region simply join the others."""
        b = self.b
        (region,) = op.regions
        around = b.mesh
        b.mesh = around.with_manual(around.manual | manual_axes_of(op))
        self._write_ops(region, set())
        b.location = Cause(op)
        tiles = self._tiles(region.returns, self.decisions.return_shardings(op, region), op, Purpose.RETURN)
        b.mesh = around
        return tiles

    def _define(self, values: Sequence[Value], tiles: Sequence[Value]) -> None:
        for value, tile in zip(values, tiles, strict=True):
            self.tiles[value] = {self.decisions.shardings[value]: tile}

    def _write_op(self, op: Op, option: Option) -> Sequence[Value]:
        b = self.b
        operands = self._tiles(op.operands, option.operands, op, Purpose.OPERAND)
        if not self._needs_the_device(op, option):
            return emit_local(b, op, option, operands)
        host = self.decisions.host
        operands = [b.place(x, DEVICE) if value in host else x for value, x in zip(op.operands, operands, strict=True)]
        return [b.place(tile, HOST) for tile in emit_local(b, op, option, operands)]

    def _needs_the_device(self, op: Op, option: Option) -> bool:
        """Whether the op copies within the host's memory, but its local program does more than the host can."""
        if op.name not in traits.COPIES_ELEMENTS or self.decisions.host.isdisjoint(op.results):
            return False
        return not self.b.runs_on_host(op, local_program(self.b, op, option).ops)

    def _write_control(self, op: Op) -> Sequence[Value]:
        """A loop, a branch or a barrier."""
        b = self.b
        decisions = self.decisions
        operands = self._tiles(op.operands, decisions.operand_shardings(op, b.mesh), op, Purpose.OPERAND)
        regions = []
        for region in [body_of(op)] if op.attr(INDEPENDENT) else op.regions:
            inner = _RegionWriter(b.nested(), decisions, self.trees, self)
            inner.b.may_diverge |= bool(b.mesh.manual) and op.attr(TRIPS) is None
            regions.append(inner.write(region, decisions.return_shardings(op, region, b.mesh), op))
        if op.attr(INDEPENDENT):
            regions.insert(0, write_condition(b, op, decisions.shardings[op.results[-1]], regions[0]))
        types = [b.tile_type(value.type, decisions.shardings[value]) for value in op.results]
        return b.emit(op.name, operands, types, op.attrs, regions)

    def _tiles(
        self, values: Sequence[Value], shardings: Sequence[Sharding], op: Op | None, purpose: Purpose
    ) -> list[Value]:
        tiles = []
        for position, (value, sharding) in enumerate(zip(values, shardings, strict=True)):
            tiles.append(
                self._existing_tile(value, sharding) or self._tile(value, sharding, _Need(op, purpose, position))
            )
        return tiles

    def _existing_tile(self, value: Value, sharding: Sharding) -> Value | None:
        writer: _RegionWriter | None = self
        while writer:
            if value in writer.tiles and sharding in writer.tiles[value]:
                return writer.tiles[value][sharding]
            writer = writer.outer
        return None

    def _tile(self, value: Value, sharding: Sharding, need: _Need, is_shared: bool = False) -> Value:
        """The tile of `value` under `sharding`. It is built if it does not exist yet."""
        if tile := self._existing_tile(value, sharding):
            return tile
        if value in self.decisions.constants:
            return self._rebuild(value, sharding)
        source = self.trees.get(value, {}).get(sharding, self.decisions.shardings[value])
        held = self._tile(value, source, need, is_shared=True)
        tile = self._reshard(need.op, Reshard(value, source, sharding, need.purpose, need.position, is_shared, held))
        self.tiles.setdefault(value, {})[sharding] = tile
        return tile

    def _reshard(self, op: Op | None, reshard: Reshard) -> Value:
        """A value on the host is resharded by way of the device."""
        b = self.b
        value = reshard.value
        around = b.location
        b.location = Cause(op, reshard)
        is_on_host = value in self.decisions.host
        if is_on_host:
            reshard = reshard._replace(tile=b.place(reshard.tile, DEVICE))
            b.location = Cause(op, reshard)
        is_owned = value not in self.decisions.real_sums
        tile = b.reshard(reshard.tile, value.type, reshard.source, reshard.destination, is_owned)
        if is_on_host:
            tile = b.place(tile, HOST)
        b.location = around
        return tile

    def _rebuild(self, value: Value, sharding: Sharding) -> Value:
        """Make a value from constants under `sharding`, without any communication."""
        if value.known is not None:
            is_its_own_term = not sharding.partial or value.known == identity(sharding.reduction, value.dtype)
            if is_its_own_term:
                return self.b.full(value.known, self.b.tile_type(value.type, sharding))
        home = self
        while home.outer and value not in home.tiles:
            home = home.outer
        if home is not self:
            return home._tile(value, sharding, _Need())
        # A stack of our own, since a chain of constant ops may be longer than Python's.
        pending = [(value, sharding)]
        while pending:
            missing = self._rebuild_if_ready(*pending[-1])
            if missing:
                pending += missing
            else:
                pending.pop()
        return self.tiles[value][sharding]

    def _rebuild_if_ready(self, value: Value, sharding: Sharding) -> list[tuple[Value, Sharding]]:
        """Write the op of a constant, or else give the operands that must be rebuilt first."""
        op, rule = self.decisions.constants[value]
        if (rule, sharding) not in self._rebuild_options:
            self._rebuild_options[rule, sharding] = rebuild_option(op, rule, sharding)
        option = self._rebuild_options[rule, sharding]
        operands = list(zip(op.operands, option.operands, strict=True))
        missing = [(v, s) for v, s in operands if v.known is None and v in self.tiles and s not in self.tiles[v]]
        if not missing and sharding not in self.tiles[value]:
            (tile,) = emit_local(self.b, op, option, [self._tile(v, s, _Need()) for v, s in operands])
            self.tiles[value][sharding] = self.b.reshard(tile, value.type, option.results[0], sharding)
        return missing


def rebuild_option(op: Op, rule: Rule, sharding: Sharding) -> Option:
    """An option for a constant's op that needs no communication, and whose result can be sliced to `sharding`."""
    option = closest_option(op, rule, sharding.mesh, [(rule.results[0], sharding)])
    assert option
    dims = zip(option.results[0].dims, sharding.dims, strict=True)
    if option.moves or any(own and own != wanted for own, wanted in dims):
        option = closest_option(op, rule, sharding.mesh, [])
        assert option
    return option
