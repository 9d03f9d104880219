"""How the utilities take a sharding.

They work on its record, in which nothing is named, and turn their results into `HloSharding`s with `from_record`.
`hlo_sharding/record.py` explains the terms *grid* and *subgroup*.
"""

from __future__ import annotations

from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, to_record
from shardwright.stablehlo.hlo_sharding.normalize import without_names
from shardwright.stablehlo.hlo_sharding.record import ShardingRecord
from shardwright.stablehlo.hlo_sharding.text import parse

ShardingLike = HloSharding | str


def read_sharding(sharding: ShardingLike) -> ShardingRecord:
    """The record of an `HloSharding` or of its text. The elements of a tuple may still be named."""
    return without_names(to_record(sharding) if isinstance(sharding, HloSharding) else parse(sharding))
