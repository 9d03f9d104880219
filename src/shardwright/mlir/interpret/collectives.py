"""Run all devices, and between them every collective of the Shard dialect.

Collectives pass through the host. What the dialect leaves undefined, such as `gather` off its root, holds zeros.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op
from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import Invalid, error_at, errors_at, require
from shardwright.mlir.interpret.device import Device
from shardwright.mlir.interpret.grid import GridPosition
from shardwright.mlir.interpret.tensors import as_ints
from shardwright.mlir.interpret.thread import Content, Request, Steps, operands_by_group

# The bitwise reductions are called as NumPy's functions are.
_NUMPY_NAMES = {"sum": "add", "average": "add", "product": "multiply", "max": "maximum", "min": "minimum"}

_ByDevice = dict[int, np.ndarray]


def reduce_arrays(terms: Sequence[np.ndarray], reduction: str) -> np.ndarray:
    """Combine arrays, element by element, with one of the dialect's reductions."""
    require(reduction != "generic", "a generic reduction does not say how to combine. Name another kind.")
    total = reduce(getattr(np, _NUMPY_NAMES.get(reduction, reduction)), terms)
    return total / len(terms) if reduction == "average" else total


class Cluster:
    """Runs each device until it waits at a collective, then the collectives that can go on, and so on in turn."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._waiting: dict[int, Request] = {}
        # What has been sent and not yet received, by sender and receiver.
        self._mail: dict[tuple[int, int], deque[np.ndarray]] = defaultdict(deque)

    def run(self, programs: Sequence[Steps]) -> list[list[Content]]:
        """Run one program on each device, and return the results of each."""
        results: dict[int, list[Content]] = {}
        # What to send to each device that can go on. A generator starts with None.
        ready: dict[int, Content] = dict.fromkeys(range(len(programs)))
        while ready:
            for device, answer in ready.items():
                try:
                    op, operands = programs[device].send(answer)
                    self._waiting[device] = Request(op, [np.asarray(x) for x in operands])
                except StopIteration as end:
                    results[device] = end.value
            ready = self._run_collectives()
        if self._waiting:
            device, (op, _) = next(iter(self._waiting.items()))
            message = f"device {device} waits at {op.name} for devices that never come. Let all of them reach it."
            raise error_at(op, message)
        return [results[device] for device in range(len(programs))]

    def _run_collectives(self) -> dict[int, list[Content]]:
        """Run each collective that can go on, and return its results for each of its devices."""
        ready = {}
        for device in sorted(self._waiting):
            if device in ready:
                continue
            op = self._waiting[device].op
            with errors_at(op):
                for member, x in self._try_collective(op, device).items():
                    ready[member] = [self._devices[member].convert(x, op.result.type)]
                    del self._waiting[member]
        return ready

    def _try_collective(self, op: Op, device: int) -> _ByDevice:
        """Return the result of the op at which `device` waits, for each device that it lets go on."""
        group = self._group(op, device, _group_axes(op))
        if op.name == "shard.all_slice":
            pieces = _split_evenly(self._input(device), len(group), op.attr("slice_axis"))
            return {device: pieces[group.index(device)]}
        if op.name == "shard.send":
            receiver = group[self._peer(device, "destination")]
            self._mail[device, receiver].append(self._input(device))
            return {device: self._input(device)}
        if op.name == "shard.recv":
            return self._try_receive(op, device, group)

        if not all(member in self._waiting and self._waiting[member].op is op for member in group):
            return {}
        if op.name == "shard.update_halo":
            return self._update_halos(op, group)
        inputs = [self._input(member) for member in group]
        if op.name == "shard.shift":
            outputs = _shift(op, inputs, filler=np.zeros_like(self._input(device)))
        else:
            outputs = _exchange(op, inputs, self._root(op, group))
        return dict(zip(group, outputs, strict=True))

    def _input(self, device: int) -> np.ndarray:
        return self._waiting[device].operands[0]

    def _group(self, op: Op, device: int, axes: Sequence[int]) -> list[int]:
        position = self._devices[device].position(op.attr("grid"))
        # A small grid is repeated over the devices of a larger one, and a group stays within one repeat.
        first = device - position.number
        return [first + number for number in position.group(axes)]

    def _peer(self, device: int, key: str) -> int:
        """Return the place in the group of the device that a waiting one names as its root, source or destination."""
        op, operands = self._waiting[device]
        grid = self._devices[device].grids[op.attr("grid")]
        sizes = [grid[axis] for axis in op.attr("grid_axes", ())]
        coordinates = as_ints(operands_by_group(op, operands)[key])
        if not all(0 <= coordinate < size for coordinate, size in zip(coordinates, sizes, strict=True)):
            raise Invalid(f"its {key} {coordinates} is outside the group.")
        return GridPosition(sizes, coordinates).number

    def _root(self, op: Op, group: Sequence[int]) -> int:
        if not op.attr("root"):
            return 0
        roots = {self._peer(member, "root") for member in group}
        require(len(roots) == 1, "the devices of a group name different roots. Give all the same.")
        return roots.pop()

    def _try_receive(self, op: Op, device: int, group: Sequence[int]) -> _ByDevice:
        senders = [group[self._peer(device, "source")]] if op.attr("source") else group
        for sender in senders:
            if self._mail[sender, device]:
                return {device: self._mail[sender, device].popleft()}
        return {}

    def _update_halos(self, op: Op, group: Sequence[int]) -> _ByDevice:
        """Fill the halos of one dimension after another, so that corners are filled too."""
        tiles = {device: self._input(device) for device in group}
        sizes = as_ints(operands_by_group(op, self._waiting[group[0]].operands)["static_halo_sizes"])
        split = [(dim, axes) for dim, axes in enumerate(op.attr("split_axes")) if axes]
        for (dim, axes), low, high in zip(split, sizes[::2], sizes[1::2], strict=False):
            rows = {device: self._group(op, device, axes) for device in group}
            tiles = _fill_halos(tiles, rows, dim, low, high)
        if op.result.type.kind != "memref":
            return tiles
        for device in group:
            self._input(device)[...] = tiles[device]
        return {device: self._input(device) for device in group}


def _group_axes(op: Op) -> Sequence[int]:
    if op.name == "shard.update_halo":
        return [axis for axes in op.attr("split_axes") for axis in axes]
    if op.name == "shard.shift":
        return [op.attr("shift_axis")]
    return op.attr("grid_axes", ())


def _split_evenly(x: np.ndarray, count: int, dim: int) -> list[np.ndarray]:
    if x.shape[dim] % count:
        raise Invalid(f"{count} devices cannot share an extent of {x.shape[dim]} equally. Give one that divides.")
    return np.split(x, count, dim)


def _exchange(op: Op, inputs: Sequence[np.ndarray], root: int) -> list[np.ndarray]:
    """Return what each device of a group gets from a collective, given what each brings."""
    name = op.name.removeprefix("shard.")
    count = len(inputs)
    shapes = sorted({x.shape for x in inputs})
    require(len(shapes) == 1, f"it needs equal pieces, not {shapes[0]} and {shapes[-1]}. Give extents that divide.")
    if name == "all_to_all":
        sent = [_split_evenly(x, count, op.attr("split_axis")) for x in inputs]
        return [np.concatenate(received, op.attr("concat_axis")) for received in zip(*sent, strict=True)]

    # Every other collective makes one array, and hands it out.
    if name in ("gather", "all_gather"):
        whole = np.concatenate(inputs, op.attr("gather_axis"))
    elif name in ("reduce", "all_reduce", "reduce_scatter"):
        terms = [x.astype(numpy_type(op.result.dtype)) for x in inputs]
        whole = reduce_arrays(terms, op.attr("reduction", "sum"))
    else:
        whole = inputs[root]

    if name in ("scatter", "reduce_scatter"):
        return _split_evenly(whole, count, op.attr("scatter_axis"))
    if name in ("gather", "reduce"):
        return [whole if index == root else np.zeros_like(whole) for index in range(count)]
    return [whole] * count


def _shift(op: Op, inputs: Sequence[np.ndarray], filler: np.ndarray) -> list[np.ndarray]:
    outputs = []
    for index in range(len(inputs)):
        source = index - op.attr("offset")
        if op.attr("rotate"):
            source %= len(inputs)
        outputs.append(inputs[source] if 0 <= source < len(inputs) else filler.copy())
    return outputs


class _HaloedTile(NamedTuple):
    """A tile, cut along one dimension."""

    low_halo: np.ndarray
    core: np.ndarray
    high_halo: np.ndarray


def _fill_halos(tiles: _ByDevice, rows: dict[int, list[int]], dim: int, low: int, high: int) -> _ByDevice:
    """Return the tiles with their halos along `dim` filled from their neighbours. Those at the ends stay as they are.

    `rows` has, for each device, the devices whose tiles line up with its own along `dim`.
    """
    parts = {device: _HaloedTile(*np.split(x, [low, x.shape[dim] - high], dim)) for device, x in tiles.items()}
    filled = {}
    for device, (low_halo, core, high_halo) in parts.items():
        row = rows[device]
        if len(row) > 1 and any(parts[member].core.shape[dim] < max(low, high) for member in row):
            raise Invalid("a halo is wider than a tile. Make it narrower.")
        index = row.index(device)
        if index > 0:
            low_halo = np.take(parts[row[index - 1]].core, range(-low, 0), dim)
        if index + 1 < len(row):
            high_halo = np.take(parts[row[index + 1]].core, range(high), dim)
        filled[device] = np.concatenate([low_halo, core, high_halo], dim)
    return filled
