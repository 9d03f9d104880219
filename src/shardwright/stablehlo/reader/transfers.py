"""What a collective that the user wrote sends, and among which devices. The estimate lists and prices it by that."""

from __future__ import annotations

import json

import numpy as np
from jax.extend.mlir import ir

from shardwright.core.ir.collectives import Transfer
from shardwright.core.sharding import Axes
from shardwright.stablehlo.device import WRITTEN_COLLECTIVES
from shardwright.stablehlo.marks import FRONTEND
from shardwright.stablehlo.reader.shardings import ShardingReader

# The kinds of the collectives that are custom calls. A ragged one is priced as if it sent all of its operand.
COLLECTIVE_CALLS = {
    "ragged_all_to_all": "all_to_all",
    "all-gather-start": "all_gather",
    "all-reduce-start": "all_reduce",
    "all-to-all-start": "all_to_all",
    "reduce-scatter-start": "reduce_scatter",
    "collective-permute-start": "permute",
}

_GROUPS = ("replica_groups", "source_target_pairs")


class TransferReader:
    """A collective lists every device of the mesh, and layers repeat it. So each list is looked at once."""

    def __init__(self, shardings: ShardingReader) -> None:
        self._shardings = shardings
        self._spans: dict[ir.Attribute, tuple[Axes, int]] = {}

    def of_op(self, op: ir.Operation, sent_bytes: float) -> Transfer:
        """Of one of `WRITTEN_COLLECTIVES`, or a send between devices."""
        groups = next(op.attributes[key] for key in _GROUPS if key in op.attributes)
        return self._transfer(WRITTEN_COLLECTIVES.get(op.name, "permute"), groups, sent_bytes)

    def of_custom_call(self, op: ir.Operation, target: str, sent_bytes: float) -> Transfer:
        if target == "ragged_all_to_all":
            groups = ir.DictAttr(op.attributes["backend_config"])["replica_groups"]
        else:
            groups = ir.DictAttr(op.attributes[FRONTEND])["async_collective_config"]
        return self._transfer(COLLECTIVE_CALLS[target], groups, sent_bytes)

    def _transfer(self, kind: str, attribute: ir.Attribute, sent_bytes: float) -> Transfer:
        if attribute not in self._spans:
            groups = self._read_groups(attribute)
            axes = self._shardings.mesh.axes
            spanned = [axis for axis in axes if np.ptp(groups // axis.stride % axis.size, axis=1).any()]
            self._spans[attribute] = tuple(spanned), groups.shape[1]
        return Transfer(kind, *self._spans[attribute], sent_bytes)

    def _read_groups(self, attribute: ir.Attribute) -> np.ndarray:
        """A row of positions for each group, or for each pair."""
        if isinstance(attribute, ir.StringAttr):
            config = json.loads(attribute.value)
            groups = np.array(next(config[key] for key in _GROUPS if key in config))
        elif isinstance(attribute, ir.DenseIntElementsAttr):
            groups = np.array(attribute)
        else:
            groups = self._shardings.replica_groups(str(attribute))
        if not groups.size:
            return np.zeros((0, 1), int)
        return np.where(groups < 0, groups[:, :1], groups)  # A short group is filled up with -1.
