"""The rules of every op, by its name. A dialect registers its own when it is imported.

>>> from shardwright.core.ir import Type, Value
>>> x = Value(Type((4, 6), "f32"))
>>> (only,) = rules_for(Op("sw.place", (x,), (Value(x.type),)))
>>> [loop.size for loop in only.loops]
[4, 6]
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from shardwright.core.ir import Op
from shardwright.core.ir.traits import Trait, declare
from shardwright.core.rules.definition import Rule
from shardwright.core.rules.indices import Loop, parallel

RuleFunction = Callable[[Op], Rule | Sequence[Rule]]
F = TypeVar("F", bound=RuleFunction)

REGISTRY: dict[str, RuleFunction] = {}

# A copy that keeps its sharding is no op at all. It costs just enough to prefer small tiles where all else is equal.
COPY_WRITES = 0.05


def rule(*names: str, traits: Iterable[Trait] = ()) -> Callable[[F], F]:
    """Register the function that gives these ops' rules. The first paragraph of its docstring goes into docs/ops.md."""

    def register(function: F) -> F:
        REGISTRY.update(dict.fromkeys(names, function))
        declare(names, traits)
        return function

    return register


def rules_for(op: Op) -> Sequence[Rule]:
    """Empty for an op that has no rule."""
    if op.name not in REGISTRY:
        return ()
    rules = REGISTRY[op.name](op)
    return (rules,) if isinstance(rules, Rule) else rules


@rule("sw.copy")
def copy(op: Op) -> Rule:
    """Every dimension, for nothing."""
    type = (op.operands + op.results)[0].type
    loops = [Loop(size, whole=type.kind != "tensor") for size in type.shape]
    return Rule(
        [loops] * len(op.operands),
        [loops] * len(op.results),
        lambda local: local.tiles,
        linear=range(len(op.operands)),
        writes=COPY_WRITES,
    )


@rule("sw.place")
def place(op: Op) -> Rule:
    """Every dimension: each device moves its tile between its own memory and the host's."""
    loops = parallel(op.result.shape)
    return Rule([loops], [loops])
