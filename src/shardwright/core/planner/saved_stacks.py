"""Keep what a scan saves for a later scan as finely split as the arguments that it is made from.

Without a memory limit, the search takes memory to be free. It would then keep the activations of every step of a
recurrent cell whole on each device, to save one small collective a step in the backward pass.
"""

from __future__ import annotations

from collections.abc import Mapping

from shardwright.core.ir import Region, Value
from shardwright.core.ir.loops import Scan

# A smaller stack may be whole on every device: its slices are so small that their collectives would be all latency.
_LEAST_BYTES = 32 << 20


def tiles_of_saved_stacks(body: Region, promised_tiles: Mapping[Value, int]) -> dict[Value, int]:
    """The fewest tiles for each large stack that one scan writes and another reads, and for the copies that are read.

    That is the count of the most coarsely split argument that it depends on, among those that are split at all.
    """
    scans = [Scan.of(op) for op in body.walk() if op.name == "sw.scan"]
    if len(scans) < 2:
        return {}
    written = {output.carry.result for scan in scans for output in scan.outputs}
    originals = {op.result: op.operands[0] for op in body.walk() if op.name == "sw.copy"}
    tiles = {arg: promised_tiles[arg] for arg in body.args if promised_tiles[arg] > 1}
    _spread_tiles(body, tiles)
    saved = {}
    for stack in (sliced.stack for scan in scans for sliced in scan.inputs):
        original = originals.get(stack, stack)
        if original in written and original in tiles and stack.type.bytes >= _LEAST_BYTES:
            saved[stack] = saved[original] = tiles[original]
    return saved


def _spread_tiles(region: Region, tiles: dict[Value, int]) -> None:
    """Give each value the least count of those that it depends on."""
    for op in region.ops:
        counts = [tiles[value] for value in op.inputs if value in tiles]
        if counts:
            tiles.update(dict.fromkeys(op.results, min(counts)))
            for inner in op.regions:
                tiles.update(dict.fromkeys(inner.args, min(counts)))
                _spread_tiles(inner, tiles)
