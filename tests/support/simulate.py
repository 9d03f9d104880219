"""Run a program on simulated devices, in NumPy. For a tiny one that takes a tenth of the time of compiling it.

Each device is a generator that stops at a collective, until all of its group have come to the same one.
"""

import operator
from functools import cache, reduce

import numpy as np

from shardwright.core.ir.attributes import symbols
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.ir.types import DTYPES
from tests.support.meanings import MEANINGS

_dtype = cache(DTYPES.get)
_REDUCTIONS = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or}


def simulate(body, args, mesh, functions=None, is_per_device=False):
    """The results of each device. All get the same arguments, unless `args` has a list for each."""
    latest = {}
    each = args if is_per_device else [args] * mesh.size
    devices = [_Device(position, functions, latest).run(body, own) for position, own in enumerate(each)]
    with np.errstate(all="ignore"):
        stops = [_resumed(device, None) for device in devices]
        while waiting := {op for op, _ in stops if op}:
            groups = [(op, group) for op in waiting for group in _groups(op, mesh)]
            ready = [(op, group) for op, group in groups if all(stops[member][0] is op for member in group)]
            assert ready, "the devices wait at different collectives"
            for op, group in ready:
                received = _exchanged(op, [stops[member][1] for member in group], mesh)
                for member, tile in zip(group, received, strict=True):
                    stops[member] = _resumed(devices[member], tile)
    return [results for _, results in stops]


def _groups(op, mesh):
    """Those that must all come to a collective. As on XLA's CPU back end, a permute waits for every device."""
    ((kind, axes, _, _),) = transfers_of(op)
    return [range(mesh.size)] if kind == "permute" else mesh.groups(axes).tolist()


def _resumed(device, received):
    try:
        return device.send(received)
    except StopIteration as end:
        return None, end.value


def _exchanged(op, tiles, mesh):
    ((kind, _, _, _),) = transfers_of(op)
    if kind == "permute":
        received = [np.zeros(x.shape, f"V{x.itemsize}").view(x.dtype) for x in tiles]
        written = op.attr("source_target_pairs")
        pairs = written.array() if written else mesh.groups(op.attr("axes"))[:, op.attr("pairs").array()]
        for source, target in pairs.reshape(-1, 2):
            received[target] = tiles[source]
        return received
    return _in_group(kind, op, tiles)


def _in_group(kind, op, tiles):
    n = len(tiles)
    if kind == "all_gather":
        return [np.concatenate(tiles, op.attr("dim", op.attr("all_gather_dim")))] * n
    if kind == "all_to_all":
        pieces = [np.split(tile, n, op.attr("split")) for tile in tiles]
        return [np.concatenate(column, op.attr("concat")) for column in zip(*pieces, strict=True)]
    total = np.asarray(reduce(_REDUCTIONS[op.attr("reduction", "sum")], tiles))
    return [total] * n if kind == "all_reduce" else np.split(total, n, op.attr("dim"))


def _checked(op, arrays):
    results = dict(zip(op.results, arrays if isinstance(arrays, list) else [arrays], strict=True))
    for value, array in results.items():
        assert array.shape == value.shape and array.dtype == _dtype(value.dtype), f"{op.name} gives no {value.type}"
    return results


class _Device:
    """`latest` has each op's last operands and results. Devices share it, as they have many values in common."""

    def __init__(self, position, functions, latest):
        self.position, self.functions, self.latest, self.values = position, functions, latest, {}

    def run(self, region, args):
        values = self.values
        values.update(zip(region.args, args, strict=True))
        for op in region.ops:
            operands = [values[value] for value in op.operands]
            before, results = self.latest.get(op, (None, None))
            if op.name not in MEANINGS:
                results = _checked(op, (yield from self._special(op, operands)))
            elif before is None or not all(map(operator.is_, before, operands)):
                results = _checked(op, MEANINGS[op.name](op, *operands))
                self.latest[op] = operands, results
            values.update(results)
        return [values[value] for value in region.returns]

    def _special(self, op, operands):
        if op.name == "sw.while":
            while (yield from self.run(op.regions[0], operands))[0]:
                operands = yield from self.run(op.regions[1], operands)
            return operands
        if op.name == "sw.case":
            index = int(operands[0])
            return (yield from self.run(op.regions[index if 0 <= index < len(op.regions) else -1], ()))
        if op.name in ("func.call", "stablehlo.composite"):
            (callee,) = symbols(op.attr("callee") or op.attr("decomposition"))
            return (yield from self.run(self.functions[callee], operands))
        if op.name == "stablehlo.partition_id":
            return np.array(self.position, np.uint32)
        if op.name == "sw.axis_index":
            index = 0
            for axis in op.attr("axes"):
                index = index * axis.size + self.position // axis.stride % axis.size
            return np.array(index, np.int32)
        return (yield op, operands[0])
