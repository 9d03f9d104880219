"""Loops and branches. What they hand on lives in variables; of a descriptor, those are its offsets."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwright.core.ir import Op, Region, Value
from shardwright.mlir.asm.places import need
from shardwright.xegpu.opencl.addresses import Window, scalar, term_array
from shardwright.xegpu.opencl.scalars import Term
from shardwright.xegpu.opencl.writer import Buffer, Source

_CHOICE = "OpenCL cannot choose between buffers here. Choose between offsets into one."


def _terms(x: Any) -> np.ndarray:
    need(not isinstance(x, Buffer), _CHOICE)
    return x.offsets if isinstance(x, Window) else x


class Flow:
    """`region` writes one. `varying` has the values that are known to differ between lanes, and gets more."""

    def __init__(self, c: Source, region: Callable[[Region, Sequence[Any]], list[Any]], varying: set[Value]) -> None:
        self.c, self.region, self.varying = c, region, varying

    def variables(self, xs: Sequence[Any], values: Sequence[Value], parts: bool) -> list[Any]:
        """They start as `xs`. If lanes have `parts`, they may end up different in each."""
        found = []
        for x, value in zip(xs, values, strict=True):
            dtype, terms = "index" if isinstance(x, Window) else value.dtype, _terms(x)
            self.varying.update([value] if parts or any(t.varies for t in terms.flat) else [])
            made = term_array((self.c.let(dtype, str(t), value in self.varying) for t in terms.flat), terms.shape)
            found.append(x._replace(offsets=made) if isinstance(x, Window) else made)
        return found

    def unset(self, op: Op, parts: bool) -> list[Any]:
        need(all(v.type.kind in ("", "vector") for v in op.results), _CHOICE)
        return self.variables([np.full(v.shape, Term("0")) for v in op.results], op.results, parts)

    def assign(self, held: Sequence[Any], xs: Sequence[Any], values: Sequence[Value], parts: bool) -> None:
        same = all(not isinstance(x, Window) or (x[0], *x[2:]) == (y[0], *y[2:]) for x, y in zip(xs, held, strict=True))
        need(same, _CHOICE)
        for x, y in zip(self.variables(xs, values, parts), held, strict=True):  # Copies, as they may swap.
            self.c.line(" ".join(f"{to} = {term};" for term, to in zip(_terms(x).flat, _terms(y).flat, strict=True)))

    def scf_if(self, op: Op, xs: Sequence[Any]) -> list[Any]:
        test = scalar(xs[0])
        held = self.unset(op, test.varies)
        for head, region in zip((f"if ({test})", "else"), op.regions, strict=False):
            with self.c.block(head, test.varies):
                self.assign(held, self.region(region, ()), op.results, test.varies)
        return held

    def scf_for(self, op: Op, xs: Sequence[Any]) -> list[Any]:
        low, high, step = map(scalar, xs[:3])
        parts, name = low.varies or high.varies or step.varies, self.c.name()
        held = self.variables(xs[3:], op.results, parts)
        exact = low.low == low.high and step.low == step.high > 0 and high.high < math.inf
        last = low.low + (high.high - 1 - low.low) // step.low * step.low if exact else high.high - 1
        counter = term_array([Term(name, parts, low.low, last)], ())
        with self.c.block(f"for (long {name} = {low}; {name} < {high} && {step} > 0; {name} += {step})", parts):
            self.assign(held, self.region(op.regions[0], [counter, *held]), op.results, parts)
        return held

    def scf_while(self, op: Op, xs: Sequence[Any]) -> list[Any]:
        (test, body), parts = op.regions, op.regions[0].returns[0] in self.varying
        held, results = self.variables(xs, test.args, parts), self.unset(op, parts)
        with self.c.block("while (1)", parts):
            going, *passed = self.region(test, held)
            self.varying.update(test.returns[:1] if scalar(going).varies else ())
            self.assign(results, passed, op.results, parts)
            self.c.line(f"if (!{scalar(going)}) break;")
            self.assign(held, self.region(body, results), test.args, parts)
        return results
