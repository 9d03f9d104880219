"""`Sharding` has public methods that give JAX's objects, and the core cannot make those. It asks whoever is set here.

The package sets that when it is imported. This module imports nothing else, so that doing so costs no time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class JaxShardings(Protocol):
    def to_spec(self, sharding: Any) -> Any: ...

    def to_named(self, sharding: Any, mesh: Any) -> Any: ...


load_jax_shardings: Callable[[], JaxShardings]
