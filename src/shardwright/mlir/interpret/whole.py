"""Run a function on whole arrays: cut them as its boundary says, run every device, and join the results."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from shardwright.core.ir import Op, Type
from shardwright.core.ir.program import everything
from shardwright.core.ir.types import DYNAMIC, identity
from shardwright.mlir.asm.literals import numpy_type, spell
from shardwright.mlir.asm.places import at, need
from shardwright.mlir.dialects.shard import COLLECTIVES, REDUCTIONS
from shardwright.mlir.interpret.collectives import Cluster, combined
from shardwright.mlir.interpret.device import Device, Shapes, fits, rank_of
from shardwright.mlir.shard.layout import Layout, mesh_of, recorded

MAX_DEVICES = 4096
Port = tuple[Layout | None, Type]


def ports(function: Op, side: int) -> list[Port]:
    """The layouts and whole types of its arguments or results. Without a layout, every device has all of one."""
    types = function.attr("function_type")[side]
    attrs = function.attr(("arg_attrs", "res_attrs")[side]) or [()] * len(types)
    return [recorded(own) or (None, type) for own, type in zip(attrs, types, strict=True)]


class Run:
    """`extents` stand for the grids' dynamic ones, in order."""

    def __init__(self, named: Mapping[str, Op], function: Op, extents: Sequence[int] = ()) -> None:
        self.named, self.function, reached, rest = named, function, [function], list(extents)
        for caller in reached:
            callees = dict.fromkeys(named[op.attr("callee")] for op in everything(caller) if op.name == "func.call")
            reached += [callee for callee in callees if callee not in reached]
        ops = [op for caller in reached for op in everything(caller) if op.name.startswith("shard.")]
        with at(function):
            self.ins, self.outs = ports(function, 0), ports(function, 1)
            used = {layout.grid for layout, _ in self.ins + self.outs if layout}
            used |= {op.attr("grid") for op in ops if op.name in COLLECTIVES or "process" in op.name}
            asked = used | {op.attr("grid") for op in ops if op.name != "shard.sharding"}
            asked |= {op.attr("grid") for op in ops} if any(op.name == "shard.shard_shape" for op in ops) else set()
            grids = {name: op.attr("shape") for name, op in named.items() if name in asked and op.name == "shard.grid"}
            need(used <= grids.keys(), "its boundary names a grid that the module lacks. Define that grid.")
            unknown = sum(shape.count(None) for shape in grids.values())
            need(unknown == len(rest), f"its grids have {unknown} dynamic extents. Give each with --extent.")
            self.grids: Shapes = {name: [n or rest.pop(0) for n in shape] for name, shape in grids.items()}
            self.size = math.lcm(*(math.prod(self.grids[name]) for name in used))
            need(self.size <= MAX_DEVICES, f"it needs {self.size:,} devices. At most {MAX_DEVICES:,} can be run.")

    def __call__(self, arrays: Sequence[np.ndarray], per_device: bool = False) -> list[np.ndarray]:
        """If `per_device`, arguments and results are tiles, stacked in the order of the devices."""
        homes, body = jax.local_devices(), self.function.regions[0]
        devices = [Device(self.named, self.grids, i, homes[i % len(homes)]) for i in range(self.size)]
        with at(self.function), jax.enable_x64():
            programs = []
            for device in devices:
                pairs = zip(arrays, self.ins, strict=True)
                tiles = [x[device.index] if per_device else _tile(x, layout, device) for x, (layout, _) in pairs]
                for i, (x, arg) in enumerate(zip(tiles, body.args, strict=True)):
                    need(
                        fits(x.shape, arg.type), f"argument {i} gives tiles of {list(x.shape)}, not {spell(arg.type)}."
                    )
                programs.append(
                    device.region(
                        body, [device.held(np.array(x), v.type) for x, v in zip(tiles, body.args, strict=True)]
                    )
                )
            for _, type in self.outs:
                numpy_type(type.dtype)
            results = [list(map(np.asarray, tiles)) for tiles in zip(*Cluster(devices).run(programs), strict=True)]
            if not per_device:
                return [_joined(tiles, *port, devices) for tiles, port in zip(results, self.outs, strict=True)]
            need(
                all(len({x.shape for x in tiles}) == 1 for tiles in results),
                "tiles differ in shape. Ask for whole arrays.",
            )
            return list(map(np.stack, results))


def _places(layout: Layout, shape: Sequence[int], device: Device) -> Iterator[tuple[int, int, int]]:
    """Each split dimension, and where the device's tile starts and ends in it."""
    grid, own = device.grids[layout.grid], device.coordinates(layout.grid)
    need(len(shape) > max(layout.split, default=-1), "its boundary splits a dimension that is not there.")
    for dim, cuts in layout.cuts(mesh_of({layout.grid: grid}), shape).items():
        tile = rank_of(grid, own, layout.split_axes[dim])
        yield dim, cuts[tile], cuts[tile + 1]


def _term(layout: Layout, device: Device) -> int:
    return rank_of(device.grids[layout.grid], device.coordinates(layout.grid), layout.partial_axes)


def _tile(x: np.ndarray, layout: Layout | None, device: Device) -> np.ndarray:
    """Halos hold the neighbours' elements, and zeros past the ends."""
    for dim, start, end in _places(layout, x.shape, device) if layout else ():
        assert layout
        low, high = layout.halos.get(dim, (0, 0))
        edges = max(low - start, 0), max(end + high - x.shape[dim], 0)
        x = x[(slice(None),) * dim + (slice(max(start - low, 0), end + high),)]
        x = np.pad(x, [edges if d == dim else (0, 0) for d in range(x.ndim)])
    if layout and _term(layout, device) and (kind := REDUCTIONS.get(layout.partial_type)) in ("sum", "product", "xor"):
        return np.full_like(x, identity(kind or "", "i32"))
    return x


def _joined(tiles: Sequence[np.ndarray], layout: Layout | None, type: Type, devices: Sequence[Device]) -> np.ndarray:
    if not layout:
        return tiles[0]
    cores, shape = list(tiles), list(tiles[0].shape if DYNAMIC in type.shape else type.shape)
    for dim, (low, high) in layout.halos.items():
        cores = [np.take(x, range(low, x.shape[dim] - high), dim) for x in cores]
    for dim in layout.split:
        ranks = (rank_of(d.grids[layout.grid], d.coordinates(layout.grid), layout.split_axes[dim]) for d in devices)
        shape[dim] = sum({rank: x.shape[dim] for rank, x in zip(ranks, cores, strict=True)}.values())
    terms: dict[int, Any] = {}
    seen: dict[tuple[Any, ...], np.ndarray] = {}
    for device, x in zip(devices, cores, strict=True):
        places, term = tuple(_places(layout, shape, device)), _term(layout, device)
        window = {dim: slice(start, end) for dim, start, end in places}
        part = terms.setdefault(term, np.zeros(shape, x.dtype))[
            (*(window.get(d, slice(None)) for d in range(x.ndim)), ...)
        ]
        need(part.shape == x.shape and fits(shape, type), f"device {device.index} returns a tile of the wrong shape.")
        same = seen.setdefault((places, term), x) is x or np.array_equal(seen[places, term], x, equal_nan=True)
        need(same, f"device {device.index} and another hold the same part of a result, with different values.")
        part[...] = x
    return np.asarray(combined(list(terms.values()), layout.partial_type)) if len(terms) > 1 else terms[0]
