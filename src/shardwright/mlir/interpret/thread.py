"""One thread of control: regions, loops, branches and calls. It is a generator that yields where it needs others."""

from __future__ import annotations

from collections.abc import Collection, Generator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import MAX_NESTING
from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import Diagnostic, need, refusal
from shardwright.mlir.asm.syntax import SYNTAX
from shardwright.mlir.dialects.scf import SCF

Request = tuple[Op, Sequence[Any]]
Steps = Generator[Request, Sequence[Any], list[Any]]


def fields(op: Op, operands: Sequence[Any]) -> dict[str, Any]:
    """The operands by group, with the numbers of a list such as `[0, %i]` filled in."""
    syntax, values = SYNTAX[op.name], dict(zip(op.operands, operands, strict=True))
    found: dict[str, Any] = {}
    for name, group in syntax.split(op).items():
        given = [values[v] for v in group]
        if syntax.groups[name] == "mixed":
            rest = iter(given)
            given = [next(rest) if entry is None else entry for entry in op.attr(name, ())]
        found[name] = given[0] if syntax.groups[name] == "one" else given
    return found


@lru_cache(maxsize=256)
def _finished(region: Region) -> dict[Op, list[Value]]:
    """The values of a region that no later op needs, after each op."""
    last = {v: op for op in region.ops for v in (*op.operands, *(c for r in op.regions for c in r.captures()))}
    own, found = {v for op in region.ops for v in op.results} - set(region.returns), dict[Op, list[Value]]()
    for value, op in last.items():
        if value in own:
            found.setdefault(op, []).append(value)
    return found


class Thread:
    waits: Collection[str] = ()

    def __init__(self, functions: Mapping[str, Op]) -> None:
        self.functions, self.values, self.depth = functions, dict[Value, Any](), 0

    def evaluate(self, op: Op, operands: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def region(self, region: Region, args: Sequence[Any]) -> Steps:
        self.values.update(zip(region.args, args, strict=True))
        finished = _finished(region)
        for op in region.ops:
            operands = [self.values[v] for v in op.operands]
            try:
                if op.name in self.waits:
                    results = yield op, operands
                elif op.name in SCF or op.name == "func.call":
                    results = yield from self.control(op, operands)
                elif op.name == "cf.assert":
                    need(operands[0], f"it fails, and says {op.attr('msg')!r}. Check the inputs.")
                    results = []
                else:
                    results = self.evaluate(op, operands)
                self.values.update(zip(op.results, results, strict=True))
            except Diagnostic:
                raise
            except ShardingError as error:
                raise refusal(op, f"{op.name}: {error}") from None
            except (ValueError, TypeError, IndexError, KeyError, AttributeError, MemoryError) as error:
                cause = str(error).partition("\n")[0][:200]
                raise refusal(op, f"{op.name} cannot run on these operands: {cause}. Check their shapes.") from error
            for value in finished.get(op, ()):
                del self.values[value]
        return [self.values[v] for v in region.returns]

    def control(self, op: Op, operands: Sequence[Any]) -> Steps:
        if op.name == "scf.if":
            taken = op.regions[0 if int(operands[0]) else 1 :]
            return (yield from self.region(taken[0], ())) if taken else []
        if op.name == "scf.for":
            low, high, step = (int(x) for x in operands[:3])
            need(step > 0, f"its step is {step}. Make it positive.")
            carries = list(operands[3:])
            for i in range(low, high, step):
                carries = yield from self.region(
                    op.regions[0], [np.array(i, numpy_type(op.operands[0].dtype)), *carries]
                )
            return carries
        while op.name == "scf.while":
            going, *passed = yield from self.region(op.regions[0], operands)
            if not going:
                return passed
            operands = yield from self.region(op.regions[1], passed)
        callee = self.functions[op.attr("callee")]
        need(callee.regions, f"@{op.attr('callee')} has no body. Define it in the module.")
        need(self.depth < MAX_NESTING, f"calls nest more than {MAX_NESTING} deep. Use a loop.")
        outer, self.values, self.depth = self.values, {}, self.depth + 1
        results = yield from self.region(callee.regions[0], operands)
        self.values, self.depth = outer, self.depth - 1
        return results
