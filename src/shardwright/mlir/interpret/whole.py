"""Run a function on whole arrays: cut them as its boundary says, run every device, and join the results."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.program import walk_all
from shardwright.mlir.asm.literals import format_type, numpy_type
from shardwright.mlir.asm.places import Invalid, errors_at, require
from shardwright.mlir.dialects.shard import COLLECTIVES
from shardwright.mlir.interpret.boundary import cut_tile, join_tiles, read_ports
from shardwright.mlir.interpret.collectives import Cluster
from shardwright.mlir.interpret.device import Device, GridShapes, fits
from shardwright.mlir.interpret.thread import Steps

# One process runs them all in turn, and holds all their tiles.
MAX_DEVICES = 4096


class GridFunction:
    """A function that is ready to be called on `size` devices. `ins` and `outs` are its arguments and results.

    `symbols` are those of its module. `extents` stand for the grids' dynamic ones, in order.
    """

    def __init__(self, symbols: Mapping[str, Op], function: Op, extents: Sequence[int] = ()) -> None:
        self._symbols = symbols
        self._function = function
        shard_ops = [op for op in _reachable_ops(function, symbols) if op.name.startswith("shard.")]
        with errors_at(function):
            signature = function.attr("function_type")
            self.ins = read_ports(signature.inputs, function.attr("arg_attrs"))
            self.outs = read_ports(signature.results, function.attr("res_attrs"))

            # The grids on which the devices differ decide how many there are. Of others, only the shape may be needed.
            spanned = {port.sharding.grid for port in self.ins + self.outs if port.sharding}
            spanned |= {op.attr("grid") for op in shard_ops if op.name in COLLECTIVES or "process" in op.name}
            if not all(name in symbols and symbols[name].name == "shard.grid" for name in spanned):
                raise Invalid("its boundary names a grid that the module lacks. Define that grid.")
            self._grids = _grid_shapes(symbols, spanned | _queried_grids(shard_ops), extents)
            self.size = math.lcm(*(math.prod(self._grids[name]) for name in spanned))
            require(self.size <= MAX_DEVICES, f"it needs {self.size:,} devices. At most {MAX_DEVICES:,} can be run.")

    def __call__(self, arrays: Sequence[np.ndarray], per_device: bool = False) -> list[np.ndarray]:
        """Return the function's results. If `per_device`, they and `arrays` are tiles, stacked in device order."""
        jax_devices = jax.local_devices()
        devices = [
            Device(self._symbols, self._grids, number, jax_devices[number % len(jax_devices)])
            for number in range(self.size)
        ]
        with errors_at(self._function), jax.enable_x64():
            programs = [self._start(device, arrays, per_device) for device in devices]
            for port in self.outs:
                numpy_type(port.type.dtype)  # This refuses a result that is no array.
            by_device = Cluster(devices).run(programs)
            by_result = [[np.asarray(tile) for tile in tiles] for tiles in zip(*by_device, strict=True)]
            if per_device:
                return [_stack(tiles) for tiles in by_result]
            return [join_tiles(tiles, port, devices) for tiles, port in zip(by_result, self.outs, strict=True)]

    def _start(self, device: Device, arrays: Sequence[np.ndarray], per_device: bool) -> Steps:
        """Give a device its arguments, and return its run of the function's body."""
        body = self._function.regions[0]
        tiles = []
        for array, port in zip(arrays, self.ins, strict=True):
            tiles.append(array[device.number] if per_device else cut_tile(array, port.sharding, device))
        for number, (tile, arg) in enumerate(zip(tiles, body.args, strict=True)):
            if not fits(tile.shape, arg.type):
                raise Invalid(f"argument {number} gives tiles of {list(tile.shape)}, not {format_type(arg.type)}.")
        # Each device gets a copy, as it may write to a memref.
        args = [device.convert(np.array(tile), arg.type) for tile, arg in zip(tiles, body.args, strict=True)]
        return device.run_region(body, args)


def _reachable_ops(function: Op, symbols: Mapping[str, Op]) -> list[Op]:
    """Return the ops of a function, and of every function that it may call."""
    ops = []
    functions = [function]
    for caller in functions:  # The list grows as it is walked.
        for op in walk_all(caller):
            ops.append(op)
            if op.name == "func.call" and symbols[op.attr("callee")] not in functions:
                functions.append(symbols[op.attr("callee")])
    return ops


def _queried_grids(shard_ops: Sequence[Op]) -> set[str]:
    """Return the grids whose shapes these ops need. That of a sharding is needed only by `shard.shard_shape`."""
    needs_shardings = any(op.name == "shard.shard_shape" for op in shard_ops)
    return {op.attr("grid") for op in shard_ops if needs_shardings or op.name != "shard.sharding"}


def _grid_shapes(symbols: Mapping[str, Op], names: Collection[str], extents: Sequence[int]) -> GridShapes:
    """Return the shapes of the grids of these names, with `extents` in place of the dynamic ones."""
    shapes = {name: op.attr("shape") for name, op in symbols.items() if name in names and op.name == "shard.grid"}
    dynamic_count = sum(shape.count(None) for shape in shapes.values())
    require(dynamic_count == len(extents), f"its grids have {dynamic_count} dynamic extents. Give each with --extent.")
    remaining = iter(extents)
    return {name: [size or next(remaining) for size in shape] for name, shape in shapes.items()}


def _stack(tiles: Sequence[np.ndarray]) -> np.ndarray:
    require(len({tile.shape for tile in tiles}) == 1, "tiles differ in shape. Ask for whole arrays.")
    return np.stack(tiles)
