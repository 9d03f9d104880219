"""Check the shapes of a dialect's ops against their rules, so that no op needs a verifier of its own."""

from __future__ import annotations

from collections.abc import Hashable

from shardwright.core.ir import Op, Program
from shardwright.core.ir.manual import PORTS
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.ir.verify import require
from shardwright.core.rules.indices import Loop
from shardwright.core.rules.registry import rules_for


def verify_shapes(program: Program, checked: set[Hashable] | None = None) -> None:
    """Raise `InvalidProgram` unless all the dimensions that one loop indexes have that loop's size.

    `checked` has the signatures of the ops that have passed before, and gets those that pass now.
    """
    checked = set() if checked is None else checked
    for op in program.body.walk():
        if op.name in CONTROL_FLOW or op.name in PORTS:
            continue
        signature = op.signature()
        if signature not in checked:
            _verify_op(op)
            checked.add(signature)


def _verify_op(op: Op) -> None:
    rules = rules_for(op)
    if not rules:
        return
    values = op.operands + op.results
    require(len(rules[0].tensors) == len(values), op, "its rule has another number of operands and results")
    for value, indices in zip(values, rules[0].tensors, strict=True):
        require(len(indices) == value.rank, op, f"its rule has {len(indices)} dimensions for {value.type}")
        for size, index in zip(value.shape, indices, strict=True):
            # The size of a loop that moves elements may be that of the operand or of the result.
            if isinstance(index, Loop) and not index.moves and DYNAMIC not in (size, index.size):
                require(size == index.size, op, f"{value.type} has a dimension of {size} where {index.size} belongs")
