"""One thread of control: regions, loops, branches and calls.

A thread is a generator. At an op that needs other threads, such as a collective or a barrier, it yields a `Request`,
and whoever runs all the threads sends it the op's results.
"""

from __future__ import annotations

from collections.abc import Collection, Generator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import MAX_NESTING
from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import Diagnostic, error_at, require
from shardwright.mlir.asm.syntax import SYNTAX, fill_dynamic
from shardwright.mlir.dialects.scf import loop_bounds

# What a value is while a program runs: an array, a sharding, a pointer, or whatever else a kind of thread makes it.
Content: TypeAlias = Any


class Request(NamedTuple):
    """The op at which a thread waits."""

    op: Op
    operands: Sequence[Content]


# Running a region or an op: it yields requests, is sent their results, and returns its own.
Steps = Generator[Request, Sequence[Content], list[Content]]

# What NumPy and JAX raise on operands that the verifier could not rule out, such as those of dynamic shapes.
_OPERAND_ERRORS = (ValueError, TypeError, IndexError, KeyError, AttributeError, MemoryError)


def operands_by_group(op: Op, operands: Sequence[Content]) -> dict[str, Any]:
    """Return the contents of an op's operands by group. A list such as `[0, %i]` also has its numbers.

    A group that is always one operand is not a list.
    """
    syntax = SYNTAX[op.name]
    contents = dict(zip(op.operands, operands, strict=True))
    groups: dict[str, Content] = {}
    for name, values in syntax.split(op).items():
        given = [contents[value] for value in values]
        if syntax.groups[name] == "one":
            groups[name] = given[0]
        elif syntax.groups[name] == "mixed":
            groups[name] = fill_dynamic(op.attr(name, ()), given)
        else:
            groups[name] = given
    return groups


@lru_cache(maxsize=256)
def _last_uses(region: Region) -> dict[Op, list[Value]]:
    """Return, for each op, the results of the region's ops that nothing needs after it."""
    last_user = {}
    for op in region.ops:
        last_user.update(dict.fromkeys(op.operands, op))
        for inner in op.regions:
            last_user.update(dict.fromkeys(inner.captures(), op))
    temporaries = {result for op in region.ops for result in op.results} - set(region.returns)
    last_uses: dict[Op, list[Value]] = {}
    for value, op in last_user.items():
        if value in temporaries:
            last_uses.setdefault(op, []).append(value)
    return last_uses


class Thread:
    """A subclass says at which ops it `waits`, and how to `evaluate` the others."""

    waits: Collection[str] = ()

    def __init__(self, functions: Mapping[str, Op]) -> None:
        self.functions = functions
        self.values: dict[Value, Content] = {}  # of the function that is running
        self._call_depth = 0

    def evaluate(self, op: Op, operands: Sequence[Content]) -> Sequence[Content]:
        """Return the results of an op that is no control flow and needs no other thread."""
        raise NotImplementedError

    def run_region(self, region: Region, args: Sequence[Content]) -> Steps:
        """Run a region. Any error gets the place of the op that raised it."""
        self.values.update(zip(region.args, args, strict=True))
        last_uses = _last_uses(region)
        for op in region.ops:
            operands = [self.values[value] for value in op.operands]
            try:
                if op.name in self.waits:
                    results = yield Request(op, operands)
                elif op.name in _CONTROL_FLOW:
                    results = yield from _CONTROL_FLOW[op.name](self, op, operands)
                elif op.name == "cf.assert":
                    require(operands[0], f"it fails, and says {op.attr('msg')!r}. Check the inputs.")
                    results = []
                else:
                    results = self.evaluate(op, operands)
                self.values.update(zip(op.results, results, strict=True))
            except Diagnostic:
                raise
            except ShardingError as error:
                raise error_at(op, f"{op.name}: {error}") from None
            except _OPERAND_ERRORS as error:
                cause = str(error).partition("\n")[0][:200]
                raise error_at(op, f"{op.name} cannot run on these operands: {cause}. Check their shapes.") from error
            for value in last_uses.get(op, ()):
                del self.values[value]
        return [self.values[value] for value in region.returns]

    def _run_if(self, op: Op, operands: Sequence[Content]) -> Steps:
        branch = 0 if int(operands[0]) else 1
        if branch >= len(op.regions):
            return []
        return (yield from self.run_region(op.regions[branch], ()))

    def _run_for(self, op: Op, operands: Sequence[Content]) -> Steps:
        low, high, step = loop_bounds(op, [int(bound) for bound in operands[:3]])
        require(step > 0, f"its step is {step}. Make it positive.")
        carries = list(operands[3:])
        for trip in range(low, high, step):
            counter = np.array(trip).astype(numpy_type(op.operands[0].dtype))  # An unsigned one may wrap around.
            carries = yield from self.run_region(op.regions[0], [counter, *carries])
        return carries

    def _run_while(self, op: Op, carries: Sequence[Content]) -> Steps:
        test, body = op.regions
        while True:
            goes_on, *passed = yield from self.run_region(test, carries)
            if not goes_on:
                return passed
            carries = yield from self.run_region(body, passed)

    def _run_call(self, op: Op, operands: Sequence[Content]) -> Steps:
        callee = self.functions[op.attr("callee")]
        require(callee.regions, f"@{op.attr('callee')} has no body. Define it in the module.")
        require(self._call_depth < MAX_NESTING, f"calls nest more than {MAX_NESTING} deep. Use a loop.")
        callers_values = self.values
        self.values = {}
        self._call_depth += 1
        results = yield from self.run_region(callee.regions[0], operands)
        self._call_depth -= 1
        self.values = callers_values
        return results


_CONTROL_FLOW = {
    "scf.if": Thread._run_if,
    "scf.for": Thread._run_for,
    "scf.while": Thread._run_while,
    "func.call": Thread._run_call,
}
