"""Programs as immutable values."""

from shardwright.ir.attributes import Attrs, Dense, Struct
from shardwright.ir.builder import Builder
from shardwright.ir.program import Location, Op, Program, Region, Source, Value
from shardwright.ir.types import Scalar, Type

__all__ = [
    "Attrs",
    "Builder",
    "Dense",
    "Location",
    "Op",
    "Program",
    "Region",
    "Scalar",
    "Source",
    "Struct",
    "Type",
    "Value",
]
