"""Write a reshard as the quickest of its detours, which `core.reshard.detours` lists and explains.

Each is priced by writing it, since what padding costs shows only then.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

from shardwright.core.cost.timeline import estimate
from shardwright.core.ir import Region, Type, Value
from shardwright.core.ir.types import identity
from shardwright.core.reshard.detours import Detour, detours
from shardwright.core.sharding import Axes, Sharding, count
from shardwright.core.target import Machine
from shardwright.stablehlo.device import DeviceBuilder
from shardwright.stablehlo.reshard.emit import emit_route


def emit_reshard(b: DeviceBuilder, x: Value, type: Type, source: Sharding, destination: Sharding, owned: bool) -> Value:
    """See `TileBuilder.reshard`."""
    if source == destination:
        return x
    if not type.size:
        return b.full(0, type.with_shape(destination.tile_shape(type.shape)))
    detour = _quickest(b.__class__, b.machine, type, source, destination, owned)
    return _emit_detour(b, x, type, detour, destination, owned)


@lru_cache(maxsize=1 << 14)
def _quickest(
    builder: Callable[[Machine], DeviceBuilder],
    machine: Machine,
    type: Type,
    source: Sharding,
    destination: Sharding,
    owned: bool,
) -> Detour:
    def seconds(detour: Detour) -> float:
        b = builder(machine).for_pricing()
        tile = Value(b.tile_type(type, source))
        result = _emit_detour(b, tile, type, detour, destination, owned)
        return estimate(Region((tile,), tuple(b.ops), (result,)), machine.hardware).seconds

    found = detours(type.shape, source, destination)
    has_zero = identity("sum", type.dtype) is not None
    return min(found, key=seconds) if len(found) > 1 and has_zero and machine.target.has_sub_axes else found[0]


def _emit_detour(b: DeviceBuilder, x: Value, type: Type, detour: Detour, destination: Sharding, owned: bool) -> Value:
    x = b.count_once(x, detour.zeroed, "sum")
    for start, end in pairwise(detour.stops):
        x = emit_route(b, x, type, start, end, owned or bool(detour.zeroed))
    if detour.embedded:
        x = _embed(b, x, detour.embedded, destination.reduction)
        for dim, size in enumerate(destination.tile_shape(type.shape)):
            x = b.resize(x, dim, size)
    return x


def _embed(b: DeviceBuilder, x: Value, dims: tuple[Axes, ...], reduction: str) -> Value:
    """What a gather over the axes of `dims` would give, but with neutral elements for the tiles of the others."""
    neutral = identity(reduction, x.dtype)
    assert neutral is not None
    shape = [size * count(axes) for size, axes in zip(x.shape, dims, strict=True)]
    starts = {dim: b.offset(axes, x.shape[dim]) for dim, axes in enumerate(dims) if axes}
    return b.dynamic_update(b.full(neutral, x.type.with_shape(shape)), x, starts)
