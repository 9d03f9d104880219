"""Read JAX's name stacks. They mix the names that a model gives its parts with a record of how it was traced.

>>> stack = "jit(step)/transpose(jvp(Decoder))/while/body/closed_call/checkpoint/mlp/jit(silu)/mul"
>>> user_scope(stack), direction(stack)
('Decoder/mlp', 'backward')
"""

from __future__ import annotations

import re
from functools import lru_cache

_CALLS = {"jit", "pjit", "xla_call", "pmap"}  # These wrap the name of a function, and those below a scope.
_TRANSFORMS = {"jvp", "transpose", "vmap", "remat", "custom_jvp", "custom_vjp"}
_BRACKETS = re.compile(r"(\w*)\(([^()]*)\)")
_HIDDEN_BRACKETS = str.maketrans("\0\1", "()")
_TRACING_STEP = re.compile(
    r"""
    (?<![^/])
    (?: while/(?:body|cond|body_pred) | cond/branch_\d+_fun | scan | shard_map
      | closed_call | core_call | eval_jaxpr | checkpoint | remat2? | rematted_computation
      | custom_[jv][vj]p_call\w* | custom_vmap_call | shardwright_\w+
      | [^/]*->[^/]*  # An einsum is named by its subscripts.
    )
    (?![^/])
    """,
    re.VERBOSE,
)


def direction(stack: str) -> str:
    """The word for an op that differentiation has added, or "" for one that the user wrote."""
    if "rematted_computation" in stack:
        return "recomputed"
    return "backward" if "transpose(jvp" in stack else ""


@lru_cache(maxsize=1 << 14)
def user_scope(stack: str) -> str:
    """Only the names from `jax.named_scope`, which layer libraries give to their modules."""
    around_op, _, _ = stack.rpartition("/")
    while _BRACKETS.search(around_op):
        around_op = _BRACKETS.sub(_unwrap, around_op)
    *outer_parts, innermost = f"{around_op}/".translate(_HIDDEN_BRACKETS).split("/checkpoint/")
    names: list[str] = []
    for part in outer_parts:
        names += _names_in(part)
        if direction(stack):
            names = _without_repeated_end(names)
    return "/".join(names + _names_in(innermost))


def _names_in(text: str) -> list[str]:
    return [name for name in _TRACING_STEP.sub("", text).split("/") if name]


def _unwrap(match: re.Match[str]) -> str:
    function, inside = match.groups()
    if function in _CALLS:
        return ""
    return inside if function in _TRANSFORMS else f"{function}\0{inside}\1"


def _without_repeated_end(names: list[str]) -> list[str]:
    """The backward pass of a checkpoint has the scopes around it twice."""
    for length in range(len(names) // 2, 0, -1):
        if names[-length:] == names[-2 * length : -length]:
            return names[:-length]
    return names
