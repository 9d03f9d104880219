"""Shardwright turns a tensor program written for one device into the program that each device of a mesh runs."""

from shardwright.api.boundary import AUTO
from shardwright.api.check import check
from shardwright.api.compare import compare
from shardwright.api.initialize import initialize
from shardwright.api.jit import jit
from shardwright.api.meshes import search
from shardwright.api.partition import partition
from shardwright.api.patterns import shardings_by_name
from shardwright.api.plan import Plan, load
from shardwright.api.rules import check_rule, register_rule
from shardwright.errors import FallbackWarning, ShardingError
from shardwright.hardware import Hardware
from shardwright.runtime.uneven import UnevenArray
from shardwright.sharding import Mesh, Sharding

__all__ = [
    "AUTO",
    "FallbackWarning",
    "Hardware",
    "Mesh",
    "Plan",
    "Sharding",
    "ShardingError",
    "UnevenArray",
    "check",
    "check_rule",
    "compare",
    "initialize",
    "jit",
    "load",
    "partition",
    "register_rule",
    "search",
    "shardings_by_name",
]
