"""Loops and branches. What they pass on lives in C variables; of a descriptor, those are its offsets."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from shardwright.core.ir import Op, Region, Value
from shardwright.mlir.asm.places import require
from shardwright.mlir.dialects.scf import UNSIGNED_LOOP
from shardwright.xegpu.opencl.terms import Term, as_term, scalar_array, term_array
from shardwright.xegpu.opencl.values import Buffer, DescriptorTerms, Symbolic
from shardwright.xegpu.opencl.writer import CodeWriter

EmitRegion = Callable[[Region, Sequence[Symbolic]], list[Symbolic]]  # from its arguments to what it yields
_NO_CHOICE = "OpenCL cannot choose between buffers here. Choose between offsets into one."


def _passed_terms(x: Symbolic) -> np.ndarray:
    require(not isinstance(x, Buffer), _NO_CHOICE)
    return x.offsets if isinstance(x, DescriptorTerms) else x


class ControlFlowWriter:
    """`varying` has the values that are known to differ between lanes. It adds those that it finds to."""

    def __init__(self, code: CodeWriter, emit_region: EmitRegion, varying: set[Value]) -> None:
        self._code = code
        self._emit_region = emit_region
        self._varying = varying

    def emit(self, op: Op, operands: Sequence[Symbolic]) -> list[Symbolic]:
        if op.name == "scf.if":
            return self._emit_if(op, as_term(operands[0]))
        if op.name == "scf.for":
            return self._emit_for(op, operands)
        return self._emit_while(op, operands)

    def _emit_if(self, op: Op, condition: Term) -> list[Symbolic]:
        divergent = condition.varies
        results = self._declare_results(op, divergent)
        for head, region in zip((f"if ({condition})", "else"), op.regions, strict=False):
            with self._code.block(head, divergent):
                self._assign(results, self._emit_region(region, ()), op.results, divergent)
        return results

    def _emit_for(self, op: Op, operands: Sequence[Symbolic]) -> list[Symbolic]:
        low, high, step = map(as_term, operands[:3])
        if op.attr(UNSIGNED_LOOP):
            # The counter is a signed long. That counts alike only where no bound has its highest bit set.
            message = "OpenCL runs an unsigned loop only if its bounds and step cannot be negative. Make it signed."
            require(min(low.low, high.low, step.low) >= 0, message)
        divergent = low.varies or high.varies or step.varies
        counter = Term(self._code.fresh_name(), divergent, low.low, _last_count(low, high, step))
        carries = self._declare(operands[3:], op.results, divergent)
        head = f"for (long {counter} = {low}; {counter} < {high} && {step} > 0; {counter} += {step})"
        with self._code.block(head, divergent):
            yielded = self._emit_region(op.regions[0], [scalar_array(counter), *carries])
            self._assign(carries, yielded, op.results, divergent)
        return carries

    def _emit_while(self, op: Op, operands: Sequence[Symbolic]) -> list[Symbolic]:
        test, body = op.regions
        condition_value = test.returns[0]
        divergent = condition_value in self._varying
        carries = self._declare(operands, test.args, divergent)
        results = self._declare_results(op, divergent)
        with self._code.block("while (1)", divergent):
            condition, *passed = self._emit_region(test, carries)
            if as_term(condition).varies:
                self._varying.add(condition_value)
            self._assign(results, passed, op.results, divergent)
            self._code.line(f"if (!{as_term(condition)}) break;")
            self._assign(carries, self._emit_region(body, results), test.args, divergent)
        return results

    def _declare(self, initial: Sequence[Symbolic], values: Sequence[Value], divergent: bool) -> list[Symbolic]:
        """New variables for the `values`. Where control flow is `divergent`, they may end up different in each lane."""
        variables: list[Symbolic] = []
        for x, value in zip(initial, values, strict=True):
            terms = _passed_terms(x)
            if divergent or any(term.varies for term in terms.flat):
                self._varying.add(value)
            if isinstance(x, DescriptorTerms):
                variables.append(x._replace(offsets=self._copy(terms, "index", value)))
            else:
                variables.append(self._copy(terms, value.dtype, value))
        return variables

    def _copy(self, terms: np.ndarray, dtype: str, value: Value) -> np.ndarray:
        varies = value in self._varying
        return term_array([self._code.let(dtype, term.text, varies) for term in terms.flat], terms.shape)

    def _declare_results(self, op: Op, divergent: bool) -> list[Symbolic]:
        require(all(result.type.kind in ("", "vector") for result in op.results), _NO_CHOICE)
        zeros = [np.full(result.shape, Term("0")) for result in op.results]
        return self._declare(zeros, op.results, divergent)

    def _assign(
        self, variables: Sequence[Symbolic], news: Sequence[Symbolic], values: Sequence[Value], divergent: bool
    ) -> None:
        for variable, new in zip(variables, news, strict=True):
            if isinstance(new, DescriptorTerms):
                require(new.differs_only_in_offsets(variable), _NO_CHOICE)
        copies = self._declare(news, values, divergent)  # The new values may be the variables themselves, swapped.
        for variable, copy in zip(variables, copies, strict=True):
            pairs = zip(_passed_terms(variable).flat, _passed_terms(copy).flat, strict=True)
            self._code.line(" ".join(f"{target} = {term};" for target, term in pairs))


def _last_count(low: Term, high: Term, step: Term) -> float:
    """The most that a loop's counter can be."""
    limit = high.high - 1
    if low.constant is None or step.constant is None or step.constant <= 0 or limit == math.inf:
        return limit
    return low.constant + (limit - low.constant) // step.constant * step.constant
