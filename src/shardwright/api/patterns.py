"""Shardings for a tree of parameters, from rules on their names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import jax

from shardwright.api.boundary import AUTO
from shardwright.core.errors import ShardingError


def shardings_by_name(tree: Any, rules: Mapping[str, Any], default: Any = AUTO) -> Any:
    """A tree like `tree`, with the sharding of the first regular expression that each leaf's path has in it.

    Paths are joined by slashes. A rule that nothing matches is an error, since it is usually a misspelling.

    >>> shardings_by_name({"layers": [{"up": 0, "bias": 0}]}, {r"\\d+/up$": "_, model"})
    {'layers': [{'bias': AUTO, 'up': '_, model'}]}
    """
    try:
        patterns = {re.compile(text): sharding for text, sharding in rules.items()}
    except re.error as error:
        raise ShardingError(f"The rule {error.pattern!r} is no regular expression: {error}. Correct it.") from None
    paths = [
        jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree_util.tree_leaves_with_path(tree)
    ]
    for pattern in patterns:
        if not any(map(pattern.search, paths)):
            raise ShardingError(
                f'The rule "{pattern.pattern}" matches no leaf. Their paths are like {", ".join(paths[:4])}.'
            )
    found = [next((s for pattern, s in patterns.items() if pattern.search(path)), default) for path in paths]
    return jax.tree.unflatten(jax.tree.structure(tree), found)
