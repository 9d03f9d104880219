"""Run all devices, and between them every collective of the Shard dialect.

Collectives pass through the host. What the dialect leaves undefined, such as `gather` off its root, holds zeros.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from shardwright.core.ir import Op
from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import at, need, refusal
from shardwright.mlir.interpret.device import Device, members_of
from shardwright.mlir.interpret.thread import Request, Steps, fields

_COMBINE = {"sum": "add", "average": "add", "product": "multiply", "max": "maximum", "min": "minimum"}


def combined(parts: Sequence[Any], kind: str) -> Any:
    need(kind != "generic", "a generic reduction does not say how to combine. Name another kind.")
    total = reduce(getattr(np, _COMBINE.get(kind, kind)), parts)
    return total / len(parts) if kind == "average" else total


def _pieces(x: Any, n: int, dim: int) -> list[Any]:
    need(x.shape[dim] % n == 0, f"{n} devices cannot share an extent of {x.shape[dim]} equally. Give one that divides.")
    return np.split(x, n, dim)


def _among(op: Op, xs: Sequence[Any], root: int) -> list[Any]:
    """What each member of a group gets."""
    name, n = op.name.removeprefix("shard."), len(xs)
    shapes = sorted({x.shape for x in xs})
    need(len(shapes) == 1, f"it needs equal pieces, not {shapes[0]} and {shapes[-1]}. Give extents that divide.")
    if name == "all_to_all":
        pieces = [_pieces(x, n, op.attr("split_axis")) for x in xs]
        return [np.concatenate(row, op.attr("concat_axis")) for row in zip(*pieces, strict=True)]
    if "gather" in name:
        whole = np.concatenate(xs, op.attr("gather_axis"))
    elif "reduce" in name:
        whole = combined([x.astype(numpy_type(op.result.dtype)) for x in xs], op.attr("reduction", "sum"))
    else:
        whole = xs[root]
    if "scatter" in name:
        return _pieces(whole, n, op.attr("scatter_axis"))
    return [whole if i == root or name not in ("gather", "reduce") else np.zeros_like(whole) for i in range(n)]


class Cluster:
    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices, self.waiting = devices, dict[int, Request]()
        self.mail: dict[tuple[int, int], deque[Any]] = defaultdict(deque)

    def run(self, programs: Sequence[Steps]) -> list[list[Any]]:
        results: dict[int, list[Any]] = {}
        ready: dict[int, Any] = dict.fromkeys(range(len(programs)))
        while ready:
            for i, answer in ready.items():
                try:
                    op, operands = programs[i].send(answer)
                    self.waiting[i] = op, list(map(np.asarray, operands))
                except StopIteration as end:
                    results[i] = end.value
            ready = {}
            for i in sorted(self.waiting):
                if i in self.waiting:
                    with at(op := self.waiting[i][0]):
                        for member, x in self._answers(op, i).items():
                            ready[member] = [self.devices[member].held(x, op.result.type)]
                            del self.waiting[member]
        for i, (op, _) in self.waiting.items():
            raise refusal(op, f"device {i} waits at {op.name} for devices that never come. Let all of them reach it.")
        return [results[i] for i in range(len(programs))]

    def _group(self, op: Op, i: int, axes: Sequence[int]) -> list[int]:
        device = self.devices[i]
        shape = device.grids[op.attr("grid")]
        return [i - i % math.prod(shape) + n for n in members_of(shape, device.coordinates(op.attr("grid")), axes)]

    def _peer(self, op: Op, i: int, key: str) -> int:
        shape, given = self.devices[i].grids[op.attr("grid")], fields(*self.waiting[i])[key]
        sizes, place = [shape[axis] for axis in op.attr("grid_axes", ())], list(map(int, given))
        need(all(0 <= c < n for c, n in zip(place, sizes, strict=True)), f"its {key} {place} is outside the group.")
        return int(np.ravel_multi_index(place, sizes)) if sizes else 0

    def _answers(self, op: Op, i: int) -> dict[int, Any]:
        """For each device that can now go on."""
        name, x, halo = op.name.removeprefix("shard."), self.waiting[i][1][0], op.name == "shard.update_halo"
        axes = (
            sum(op.attr("split_axes"), ())
            if halo
            else [op.attr("shift_axis")]
            if name == "shift"
            else op.attr("grid_axes", ())
        )
        group = self._group(op, i, axes)
        if name == "all_slice":
            return {i: _pieces(x, len(group), op.attr("slice_axis"))[group.index(i)]}
        if name == "send":
            self.mail[i, group[self._peer(op, i, "destination")]].append(x)
            return {i: x}
        if name == "recv":
            senders = [group[self._peer(op, i, "source")]] if op.attr("source") else group
            return next(({i: self.mail[s, i].popleft()} for s in senders if self.mail[s, i]), {})
        if any(self.waiting.get(member, (None,))[0] is not op for member in group):
            return {}
        if halo:
            return self._halos(op, group)
        xs = [self.waiting[member][1][0] for member in group]
        if name == "shift":
            sources = [
                (k - op.attr("offset")) % len(xs) if op.attr("rotate") else k - op.attr("offset")
                for k in range(len(xs))
            ]
            return {m: xs[k] if 0 <= k < len(xs) else np.zeros_like(x) for m, k in zip(group, sources, strict=True)}
        roots = {self._peer(op, member, "root") for member in group} if op.attr("root") else {0}
        need(len(roots) == 1, "the devices of a group name different roots. Give all the same.")
        return dict(zip(group, _among(op, xs, roots.pop()), strict=True))

    def _halos(self, op: Op, group: Sequence[int]) -> dict[int, Any]:
        """One dimension after another, so that corners are filled too."""
        given = {i: self.waiting[i][1][0] for i in group}
        tiles = dict(given)
        sizes = list(map(int, fields(*self.waiting[group[0]])["static_halo_sizes"]))
        split = [(dim, axes) for dim, axes in enumerate(op.attr("split_axes")) if axes]
        for (dim, axes), low, high in zip(split, sizes[::2], sizes[1::2], strict=False):
            parts = {i: np.split(x, [low, x.shape[dim] - high], dim) for i, x in tiles.items()}
            cores = {i: core for i, (_, core, _) in parts.items()}
            for i, (before, core, after) in parts.items():
                k = (row := self._group(op, i, axes)).index(i)
                wide = len(row) == 1 or all(max(low, high) <= cores[j].shape[dim] for j in row)
                need(wide, "a halo is wider than a tile. Make it narrower.")
                before = np.take(cores[row[k - 1]], range(-low, 0), dim) if k else before
                after = np.take(cores[row[k + 1]], range(high), dim) if k + 1 < len(row) else after
                tiles[i] = np.concatenate([before, core, after], dim)
        for i in group if op.result.type.kind == "memref" else ():
            given[i][...], tiles[i] = tiles[i], given[i]
        return tiles
