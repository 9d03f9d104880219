"""Traits: what the core must know of an op whose dialect it does not know.

A trait is a set of op names, so the test is `op.name in traits.ELEMENTWISE`. A dialect adds its ops where it registers
their rules, with `@rule(name, traits=[...])`. An op without any trait is treated safely: its result takes memory, and
nothing is assumed of how it is computed.
"""

from collections.abc import Iterable

Trait = set[str]

# What an op computes.

HAS_EFFECTS: Trait = set()
"""It must run even if nothing reads its results."""

NONDETERMINISTIC: Trait = set()
"""Running it twice may give two results."""

ELEMENTWISE: Trait = set()
"""Each element of its result depends only on the elements at the same place in its operands."""

ADDS: Trait = set()
"""It is the sum of its two operands."""

COPIES_ELEMENTS: Trait = {"sw.copy", "sw.barrier"}
"""It does no arithmetic: each element of a result is an element of an operand, or a constant."""

BROADCASTS: Trait = set()
"""It repeats its operand."""

REDUCES: Trait = set()
"""Its result is a reduction of its operands, and so is small beside them."""

# How a back end runs it.

ALIASES_OPERAND: Trait = set()
"""Its result is its operand's buffer under another type."""

FUSES_INTO_USERS: Trait = set()
"""It is so cheap that each user that can fuse it computes it again, and its result is never stored."""

FUSES_OPERANDS: Trait = set()
"""It can compute its operands as it goes. So can every op that is ELEMENTWISE or FUSES_INTO_USERS."""

UPDATES_IN_PLACE: Trait = set()
"""Its result takes over the buffer of its first operand."""

OWN_KERNEL: Trait = set()
"""It is a long kernel of its own, as a matmul is, so its result is always stored."""

CONVERTS_OPERANDS: Trait = set()
"""It is a product of its first two operands, which it can transpose and widen as it reads them."""


def declare(names: Iterable[str], traits: Iterable[Trait]) -> None:
    """Give `traits` to the ops with these names."""
    names = tuple(names)
    for trait in traits:
        trait.update(names)
