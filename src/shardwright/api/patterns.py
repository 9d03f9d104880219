"""Shardings for a tree of parameters, from rules on their names."""

from __future__ import annotations

import re
from collections.abc import Mapping

import jax

from shardwright.api.boundary import AUTO, PyTree
from shardwright.core.errors import ShardingError


def shardings_by_name(tree: PyTree, rules: Mapping[str, object], default: object = AUTO) -> PyTree:
    """A tree of shardings like `tree`, for `in_shardings` or `out_shardings`.

    `rules` maps regular expressions to shardings. Each leaf gets that of the first expression that is found in its
    path, or else `default`. Paths are joined by slashes. A rule that nothing matches is an error, since it is usually a
    misspelling.

    >>> shardings_by_name({"layers": [{"up": 0, "bias": 0}]}, {r"\\d+/up$": "_, model"})
    {'layers': [{'bias': AUTO, 'up': '_, model'}]}
    """
    try:
        patterns = {re.compile(text): sharding for text, sharding in rules.items()}
    except re.error as error:
        raise ShardingError(f"The rule {error.pattern!r} is no regular expression: {error}. Correct it.") from None
    leaves, structure = jax.tree.flatten_with_path(tree)
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
    for pattern in patterns:
        if not any(map(pattern.search, paths)):
            raise ShardingError(
                f'The rule "{pattern.pattern}" matches no leaf. Their paths are like {", ".join(paths[:4])}.'
            )

    def sharding_at(path: str) -> object:
        for pattern, sharding in patterns.items():
            if pattern.search(path):
                return sharding
        return default

    return jax.tree.unflatten(structure, map(sharding_at, paths))
