"""Keep a scan's stacks of activations as finely split as the arguments that they are made from.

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
    """The fewest tiles for each large stack of activations. `promised_tiles` has those of the arguments.

    A recurrent scan's stacks outgrow its weights, and follow the most finely split argument that they depend on. Those
    of a scan over layers follow the most coarsely split one, which is usually the batch.
    """
    scans = [Scan.of(op) for op in body.walk() if op.name == "sw.scan"]
    if not scans:
        return {}
    counts = {arg: frozenset([promised_tiles[arg]]) for arg in body.args if promised_tiles[arg] > 1}
    _spread_counts(body, counts)
    copies = [op for op in body.walk() if op.name == "sw.copy"]
    originals = {copy: original for op in copies for copy, original in zip(op.results, op.operands, strict=True)}
    written = {output.carry.result for scan in scans for output in scan.outputs}
    read = {originals.get(sliced.stack, sliced.stack) for scan in scans for sliced in scan.inputs}
    saved = written & read
    argument_sizes = {arg.type.size for arg in body.args}

    tiles = {}
    for scan in scans:
        is_recurrent = _is_recurrent(scan)
        for stack in [sliced.stack for sliced in scan.inputs] + [output.carry.result for output in scan.outputs]:
            original = originals.get(stack, stack)
            # Other stacks may be weights or their gradients, which are often whole on purpose.
            is_activation = original in saved or (is_recurrent and stack.type.size not in argument_sizes)
            if is_activation and original in counts and stack.type.bytes >= _LEAST_BYTES:
                tiles[stack] = max(counts[original]) if is_recurrent else min(counts[original])
    return tiles


def _is_recurrent(scan: Scan) -> bool:
    """Whether its largest operand, the weights, is one that all trips share."""
    shared = max((value.type.size for value in scan.invariants), default=0)
    return all(sliced.slice.type.size < shared for sliced in scan.inputs) and shared > 1


def _spread_counts(region: Region, counts: dict[Value, frozenset[int]]) -> None:
    """Give each value the counts of tiles of all the split arguments that it depends on."""
    for op in region.ops:
        inherited = frozenset(count for value in op.inputs for count in counts.get(value, ()))
        if inherited:
            counts.update(dict.fromkeys(op.results, inherited))
            for inner in op.regions:
                counts.update(dict.fromkeys(inner.args, inherited))
                _spread_counts(inner, counts)
