"""Shardwright turns a tensor program written for one device into the program that each device of a mesh runs."""

from importlib import import_module
from typing import TYPE_CHECKING

from shardwright.core import interop as _interop
from shardwright.core.system.collector import without_collection as _without_collection

if TYPE_CHECKING:
    from shardwright.api.boundary import AUTO
    from shardwright.api.check import check
    from shardwright.api.compare import Comparison, Reading, compare
    from shardwright.api.initialize import initialize
    from shardwright.api.jit import Jitted, jit
    from shardwright.api.meshes import Ranking, search
    from shardwright.api.partition import partition
    from shardwright.api.patterns import shardings_by_name
    from shardwright.api.plan import Plan, load
    from shardwright.api.planned import DoesNotFit
    from shardwright.api.rules import check_rule, register_rule
    from shardwright.api.unconstrained import UnconstrainedPlan
    from shardwright.core.errors import FallbackWarning, ShardingError
    from shardwright.core.ir import Source
    from shardwright.core.sharding import Axis, Mesh, Sharding
    from shardwright.core.target import Hardware
    from shardwright.jax_runtime.uneven import UnevenArray
    from shardwright.report.facts import Advice, Collective, Cost, Fallback, Pipeline, Rewrite

__all__ = [
    "AUTO",
    "Advice",
    "Axis",
    "Collective",
    "Comparison",
    "Cost",
    "DoesNotFit",
    "Fallback",
    "FallbackWarning",
    "Hardware",
    "Jitted",
    "Mesh",
    "Pipeline",
    "Plan",
    "Ranking",
    "Reading",
    "Rewrite",
    "Sharding",
    "ShardingError",
    "Source",
    "UnconstrainedPlan",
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

# Each name is imported on first use, so that a command that needs no JAX does not wait for it.
_NAMES_BY_MODULE = {
    "api.boundary": ["AUTO"],
    "api.check": ["check"],
    "api.compare": ["Comparison", "Reading", "compare"],
    "api.initialize": ["initialize"],
    "api.jit": ["Jitted", "jit"],
    "api.meshes": ["Ranking", "search"],
    "api.partition": ["partition"],
    "api.patterns": ["shardings_by_name"],
    "api.plan": ["Plan", "load"],
    "api.planned": ["DoesNotFit"],
    "api.rules": ["check_rule", "register_rule"],
    "api.unconstrained": ["UnconstrainedPlan"],
    "core.errors": ["FallbackWarning", "ShardingError"],
    "core.ir": ["Source"],
    "core.sharding": ["Axis", "Mesh", "Sharding"],
    "core.target": ["Hardware"],
    "jax_runtime.uneven": ["UnevenArray"],
    "report.facts": ["Advice", "Collective", "Cost", "Fallback", "Pipeline", "Rewrite"],
}


def __getattr__(name: str) -> object:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            with _without_collection():
                globals()[name] = getattr(import_module(f"shardwright.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'shardwright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _load_jax_shardings() -> _interop.JaxShardings:
    from shardwright.jax_runtime import shardings

    return shardings


_interop.load_jax_shardings = _load_jax_shardings
