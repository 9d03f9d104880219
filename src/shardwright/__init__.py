"""Shardwright turns a tensor program written for one device into the program that each device of a mesh runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
    from shardwright.core.errors import FallbackWarning, ShardingError
    from shardwright.core.sharding import Mesh, Sharding
    from shardwright.core.target.hardware import Hardware
    from shardwright.jax_runtime.uneven import UnevenArray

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

# Each is imported on first use, so that a command that needs no JAX does not wait for it.
_HOMES = {
    "AUTO": "api.boundary",
    "check": "api.check",
    "compare": "api.compare",
    "initialize": "api.initialize",
    "jit": "api.jit",
    "search": "api.meshes",
    "partition": "api.partition",
    "shardings_by_name": "api.patterns",
    "Plan": "api.plan",
    "load": "api.plan",
    "check_rule": "api.rules",
    "register_rule": "api.rules",
    "FallbackWarning": "core.errors",
    "ShardingError": "core.errors",
    "Hardware": "core.target.hardware",
    "UnevenArray": "jax_runtime.uneven",
    "Mesh": "core.sharding",
    "Sharding": "core.sharding",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwright' has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(f"shardwright.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
