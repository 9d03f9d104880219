"""The rule of a *kernel*: a Python function behind a custom call, which is traced again for its tiles.

A kernel is offered each option, and may refuse it. If it refuses all, it is a fallback, and its own words say why.

One that *negotiates*, as a `custom_partitioning` function does, has the last word on its shardings. Its written rule is
then only a hint, and often a poor one: attention's may tie the query to the result, though the callback insists on keys
that are split as the query is. So each factor is tried first, alone and then with its like in the other operands.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from shardwright.core.ir import Op, Program, Region, Value
from shardwright.core.ir.loops import TRIPS
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.rules import Option, Rule, rules_for, unsplit
from shardwright.core.rules.options import all_options
from shardwright.core.sharding import Mesh, count
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.notation import Factors, from_sdy
from shardwright.stablehlo.rules.opaque import FLOPS, with_partial_results

# Before a kernel counts as refusing all splits, it is offered all of up to so many axes. More would take seconds.
_AXES_TRIED = 3
_REFUSALS_SHOWN = 2


class Refusal(Exception):
    """A kernel will not run on the tiles that it was offered. The message is in its own words."""


class Kernel(ABC):
    """Without `factors`, the rule is the call's `sdy.sharding_rule`. Without `flops`, they are what that implies."""

    negotiates = False

    def __init__(self, name: str, mesh: Mesh, factors: Factors | None, flops: float | None) -> None:
        self.name = name
        self.mesh = mesh
        self.factors = factors
        self.flops = flops
        self._rule: Rule | None = None

    @abstractmethod
    def review(self, option: Option) -> Option:
        """The option as the function wants it. Raises a `Refusal`, but never for the option that splits nothing."""

    @abstractmethod
    def local_program(self, option: Option) -> Region:
        """What it runs under an option that `review` has given."""

    @abstractmethod
    def on(self, mesh: Mesh) -> Kernel:
        """The same function, for the tiles of another mesh."""

    def rule(self, op: Op) -> Rule:
        """All ops that call one kernel have the same types, so the first stands for them."""
        if self._rule is None:
            self._rule = _KernelRule(op, self).rule()
        return self._rule


def with_kernels_on(mesh: Mesh, program: Program) -> Program:
    """A program that was lowered for another mesh, with each of its kernels made ready for this one."""
    moved: dict[Kernel, Kernel] = {}

    def move(op: Op) -> Op:
        kernel = op.attr("sw.hosted")
        if not isinstance(kernel, Kernel):
            return op.with_regions(map(move_all, op.regions)) if op.regions else op
        if kernel not in moved:
            moved[kernel] = kernel.on(mesh)
        return op.with_attrs({"sw.hosted": moved[kernel]})

    def move_all(region: Region) -> Region:
        return region.with_ops(map(move, region.ops))

    functions = tuple((name, move_all(body)) for name, body in program.functions)
    return Program(move_all(program.body), program.name, functions)


class _KernelRule:
    def __init__(self, op: Op, kernel: Kernel) -> None:
        self.op = op
        self.kernel = kernel
        self.shapes = [value.shape for value in op.operands + op.results]
        self.refusals: dict[str, None] = {}
        self.programs: dict[Hashable, Region] = {}
        self.written = kernel.factors or from_sdy(op.attr("sdy.sharding_rule"))
        self.flops = self._fitted(self.written).implied_flops() if kernel.flops is None else kernel.flops

    def rule(self) -> Rule:
        rule = self._rule_of(self._negotiated() if self.kernel.negotiates else self.written)
        if self._takes_a_split(rule) or not self.refusals:
            return rule
        reasons = "; ".join(list(self.refusals)[:_REFUSALS_SHOWN])
        whole = unsplit(self.op)
        return replace(rule, operands=whole.operands, results=whole.results, fallback=f"takes no split ({reasons})")

    def _fitted(self, factors: Factors) -> Factors:
        if self.kernel.negotiates:
            factors = factors.with_common_divisors(self.shapes)
        return factors.fitted(self.op, self.kernel.name)

    def _rule_of(self, factors: Factors) -> Rule:
        operands, results = self._fitted(factors).indices(opaque=True)
        reads = [1] * len(operands)
        return Rule(operands, results, self.emit, flops=self.flops, reads=reads, allows_empty=True, review=self.review)

    def _takes_a_split(self, rule: Rule) -> bool:
        options = self._options(rule, _AXES_TRIED)
        return any(sharding.axes for option in options for sharding in option.shardings)

    def _options(self, rule: Rule, most_axes: int) -> Iterator[Option]:
        """Those that the kernel takes, with the fewest axes first."""
        for number in range(1, most_axes + 1):
            for axes in combinations(self.kernel.mesh.axes, number):
                yield from all_options(self.op, rule, self.kernel.mesh, axes)

    # Finding the splits that a kernel takes.

    def _negotiated(self) -> Factors:
        """The written rule, with the factors that the kernel takes only together made one."""
        factors = self.written
        names = [name for name in factors.of_operands() if name not in factors.whole]
        taken = {name for name in names if self._takes(factors, name)}
        for name in names:
            if name in taken or name not in factors.of_operands():
                continue
            for others in self._partners(factors, name, taken):
                tied = factors.tied(name, others)
                if self._takes(tied, name):
                    factors = tied
                    taken.add(name)
                    break
        return replace(factors, offered=frozenset(taken))

    def _takes(self, factors: Factors, name: str) -> bool:
        """Whether some axis may split this factor alone."""
        others = frozenset(factors.names()) - {name}
        rule = self._rule_of(replace(factors, whole=others, offered=frozenset([name])))
        return any(option.placement.axes for option in self._options(rule, 1))

    def _partners(self, factors: Factors, name: str, taken: set[str]) -> Iterator[list[str]]:
        """What may have to be split with `name`: in all operands, in those of its rank, or in those of its shape."""
        operands = list(zip(factors.operands, self.shapes, strict=False))
        lead = next(((term, shape) for term, shape in operands if (name,) in term), None)
        if lead is None:
            return
        lead_term, lead_shape = lead
        barred = taken | factors.whole | factors.beside(name)
        found: dict[str, tuple[int, ...]] = {}
        for term, shape in operands:
            for dim in _like_dims(lead_shape, lead_term.index((name,)), shape):
                if len(term[dim]) == 1 and term[dim][0] not in barred:
                    found[term[dim][0]] = shape
                    barred |= factors.beside(term[dim][0])
                    break
        choices = (
            tuple(found),
            tuple(other for other, shape in found.items() if len(shape) == len(lead_shape)),
            tuple(other for other, shape in found.items() if shape == lead_shape),
        )
        yield from (list(choice) for choice in dict.fromkeys(choices) if choice)

    # What the rule calls.

    def review(self, option: Option) -> Option | None:
        try:
            return self.kernel.review(with_partial_results(option))
        except Refusal as refusal:
            self.refusals[str(refusal)] = None
            return None

    def emit(self, local: Local) -> Sequence[Value]:
        shardings = local.option.shardings
        if shardings not in self.programs:
            devices = count({axis for sharding in shardings for axis in sharding.axes})
            self.programs[shardings] = _with_flops(self.kernel.local_program(local.option), self.flops / devices)
        return local.b.inline(self.programs[shardings], local.tiles)


def _like_dims(lead: tuple[int, ...], dim: int, shape: tuple[int, ...]) -> list[int]:
    """The dimensions of `shape` that may stand for dimension `dim` of the shape `lead`, the likeliest first.

    >>> _like_dims((8, 64, 32), 2, (8, 64, 4)), _like_dims((8, 64, 32), 2, (8, 32, 64)), _like_dims((8, 64), 0, (8,))
    ([2], [1], [0])
    """
    equal = sorted((d for d, size in enumerate(shape) if size == lead[dim]), key=lambda d: abs(d - dim))
    is_grouped = len(shape) == len(lead) and 1 < shape[dim] < lead[dim] and lead[dim] % shape[dim] == 0
    return [dim, *equal] if is_grouped else equal


def _with_flops(region: Region, flops: float) -> Region:
    """Share `flops` among the runs of those custom calls of which nothing else is known."""
    runs = _unknown_runs(region)

    def marked(inner: Region) -> Region:
        return inner.with_ops(
            op.with_attrs({FLOPS: flops / runs}) if _is_unknown(op) else op.map_control_flow(marked) for op in inner.ops
        )

    return marked(region) if runs else region


def _is_unknown(op: Op) -> bool:
    return op.name == "stablehlo.custom_call" and not rules_for(op)


def _unknown_runs(region: Region) -> int:
    runs = sum(map(_is_unknown, region.ops))
    for op in region.ops:
        if op.name in CONTROL_FLOW:
            runs += op.attr(TRIPS, 1) * sum(map(_unknown_runs, op.regions))
    return runs
