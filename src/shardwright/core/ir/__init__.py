"""Programs as immutable values."""

from shardwright.core.ir.attributes import Attrs, Dense, Struct, Table
from shardwright.core.ir.builder import Builder
from shardwright.core.ir.program import Location, Op, Program, Region, Source, Value
from shardwright.core.ir.types import Scalar, Type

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
    "Table",
    "Type",
    "Value",
]
