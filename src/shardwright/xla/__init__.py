"""XLA's HloSharding, and the utilities that XLA and TensorFlow have for it. docs/hlo-sharding.md describes them."""

from shardwright.stablehlo.hlo_sharding.hlo import HloSharding
from shardwright.xla.cores import CoreTile, core_types, join_outputs, split_inputs, validate
from shardwright.xla.groups import Grouped, group, replicate, ungroup
from shardwright.xla.through import Gathered, Scattered, gather, reshape, reverse, scatter, transpose
from shardwright.xla.tilings import common, is_more_specific, merge, refines

__all__ = [
    "CoreTile",
    "Gathered",
    "Grouped",
    "HloSharding",
    "Scattered",
    "common",
    "core_types",
    "gather",
    "group",
    "is_more_specific",
    "join_outputs",
    "merge",
    "refines",
    "replicate",
    "reshape",
    "reverse",
    "scatter",
    "split_inputs",
    "transpose",
    "ungroup",
    "validate",
]
