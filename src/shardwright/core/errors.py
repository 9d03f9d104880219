"""The error for every refusal of a user's input, and the warning for a fallback."""

from collections.abc import Iterable
from difflib import get_close_matches


class ShardingError(ValueError):
    """Input that cannot be partitioned. The message gives the place, the cause and the remedy."""


class FallbackWarning(UserWarning):
    """An op has no rule, so every device runs all of it."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the known word nearest to `word`, or nothing."""
    near = get_close_matches(word, list(known), n=1)
    return f' Did you mean "{near[0]}"?' if near else ""
