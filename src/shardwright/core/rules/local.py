"""The local program of an op under an option: masks, halos, and then the op itself on tiles."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.types import identity
from shardwright.core.rules.builder import TileBuilder, WindowRead
from shardwright.core.rules.definition import Local, Option
from shardwright.core.rules.indices import Loop, Window


def emit_local(b: TileBuilder, op: Op, option: Option, tiles: Sequence[Value]) -> Sequence[Value]:
    """Append the local program of `op`. It takes the operands' tiles under `option`, and gives the results' tiles."""
    first = len(b.ops)
    rule = option.rule
    local = Local(b, op, option, tiles)
    for operand, windows in enumerate(rule.windows):
        if operand in rule.masked and b.target.pads_tiles:
            _mask_reduced_dims(local, operand)
        if windows:
            _fetch_windows(local, operand, windows)
    results = rule.local(local) if rule.local else local.emit()
    b.inherit_attributes(op, first)
    return results


def local_program(builder: TileBuilder, op: Op, option: Option) -> Region:
    """The local program by itself, to be priced. `builder` stays as it is."""
    b = builder.for_pricing()
    operands = zip(op.operands, option.operands, strict=True)
    tiles = tuple([Value(b.tile_type(value.type, sharding)) for value, sharding in operands])
    results = emit_local(b, op, option, tiles)
    return Region(tiles, tuple(b.ops), tuple(results))


def _mask_reduced_dims(local: Local[TileBuilder], operand: int) -> None:
    """Padding may hold anything, so where it would be reduced it gets the reduction's identity."""
    for dim, index in enumerate(local.option.rule.operands[operand]):
        if isinstance(index, Loop) and index.reduction and local.axes(index):
            neutral = identity(index.reduction, local.op.operands[operand].dtype)
            assert neutral is not None
            tile = local.tiles[operand]
            local.tiles[operand] = local.b.mask_padding(tile, dim, local.axes(index), index.size, neutral)


def _fetch_windows(local: Local[TileBuilder], operand: int, windows: dict[int, Window]) -> None:
    shape = local.op.operands[operand].shape

    def growth(dim: int) -> float:
        return windows[dim].view.size / max(shape[dim], 1)

    # What shrinks a tile goes first, so that less is sent along the other dimensions.
    for dim in sorted(windows, key=growth):
        window = windows[dim]
        fill = window.fill if window.fill_operand is None else local.tiles[window.fill_operand]
        read = WindowRead(local.tiles[operand], dim, shape[dim], window, local.option.axes, fill)
        local.tiles[operand], local.padding[window] = local.b.fetch_window(read)
