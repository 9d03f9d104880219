"""Get a sum over all pairs from a matmul that the program has already.

    sum_j w[i, j] * (sum_k a[i, k] * v[j, k]) = sum_k a[i, k] * (sum_j w[i, j] * v[j, k])

The gradient of a softmax needs the left side before any other of its sums, and the forward pass has computed `w @ v`.
So the backward pass takes one loop instead of two, as it does in FlashAttention.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from shardwright.core.fit.builder import FitBuilder
from shardwright.core.fit.ops import OpFacts, producers_in
from shardwright.core.fit.recompute_scans import add_forward
from shardwright.core.fit.scan_pairs import Pair, rewrite_pairs
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import body_of
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rings.products import (
    Factor,
    Labels,
    Product,
    Products,
    Role,
    accumulated_dtype,
    aligned,
    is_sum_of_floats,
    multiplied,
    rename_last,
)

# Whether a tensor has two such sides as rings are wanted for.
IsPairwise = Callable[[Value], bool]


class _Shortcut(NamedTuple):
    """A sum is that of `matmul * other`, over the labels that its result lacks, and then times `scales`."""

    matmul: Factor
    other: Factor
    scales: Product
    result: Labels

    @property
    def values(self) -> list[Value]:
        return [factor.value for factor in (self.matmul, self.other, *self.scales.factors)]


def reuse_matmuls(region: Region, is_pairwise: IsPairwise, facts: OpFacts, b: FitBuilder) -> Region:
    """Those of the same region, and those of a forward scan for its backward scan."""

    def across_scans(around: Region, pair: Pair) -> Region:
        return _reuse_across_scans(around, pair, is_pairwise, facts, b)

    return without_dead_ops(rewrite_pairs(_reuse_within(region, is_pairwise, facts), across_scans, b))


def _reuse_within(region: Region, is_pairwise: IsPairwise, facts: OpFacts) -> Region:
    finder = _Finder(Products(producers_in(region), facts, {}), is_pairwise)
    b = StableHloBuilder()
    for op in region.ops:
        if shortcut := finder.shortcut(op):
            _emit(b, op, shortcut, {})
        else:
            b.ops.append(op.map_control_flow(lambda inner: _reuse_within(inner, is_pairwise, facts)))
            finder.offer(op)
    return region.with_ops(b.ops)


def _reuse_across_scans(around: Region, pair: Pair, is_pairwise: IsPairwise, facts: OpFacts, b: FitBuilder) -> Region:
    """The forward scan stacks what the shortcuts need of its values."""
    forward_body = body_of(pair.forward)
    body = body_of(pair.backward)
    same = {read.result: residual.output.slice for residual in pair.residuals for read in residual.reads}
    producers = producers_in(around) | producers_in(forward_body) | producers_in(body)
    finder = _Finder(Products(producers, facts, same), is_pairwise)
    for op in forward_body.ops:
        finder.offer(op)
    shortcuts = {op: shortcut for op in body.ops if (shortcut := finder.shortcut(op))}
    if not shortcuts:
        return around
    own = {*forward_body.args, *producers_in(forward_body)}
    kept = list(dict.fromkeys(value for shortcut in shortcuts.values() for value in shortcut.values if value in own))
    forward = b.nested()
    forward.location = pair.forward.location
    stacks = add_forward(forward, pair._replace(residuals=[]), kept)
    stacks = {value: forward.op("sw.copy", (stack,), stack.type) for value, stack in stacks.items()}
    inner = b.nested()
    assert isinstance(inner, StableHloBuilder)
    for op in body.ops:
        if op in shortcuts:
            inner.location = op.location
            wanted = [value for value in shortcuts[op].values if value in stacks]
            _emit(inner, op, shortcuts[op], {v: inner.read_slice(stacks[v], pair.backward_index) for v in wanted})
        else:
            inner.ops.append(op)
    replacements = {pair.forward: forward.ops, pair.backward: [pair.backward.with_regions([body.with_ops(inner.ops)])]}
    return around.with_ops(new for op in around.ops for new in replacements.get(op, [op]))


def _emit(b: StableHloBuilder, op: Op, shortcut: _Shortcut, names: Mapping[Value, Value]) -> None:
    """`names` has what stands here for values of another region."""

    def here(factor: Factor) -> Factor:
        return factor._replace(value=names.get(factor.value, factor.value))

    b.location = op.location
    labels = shortcut.matmul.labels
    dtype = accumulated_dtype(op.result, shortcut.matmul.value)
    terms = multiplied(b, b.convert(here(shortcut.matmul).value, dtype), labels, Product([here(shortcut.other)]))
    summed = [dim for dim, label in enumerate(labels) if label is None or label not in shortcut.result]
    (total,) = b.reduce([terms], [b.full(0, terms.type.with_shape(()))], summed, b.combiner("sum", dtype))
    kept = tuple(label for dim, label in enumerate(labels) if dim not in summed)
    total = aligned(b, total, kept, shortcut.result, op.result.shape)
    scales = shortcut.scales._replace(factors=list(map(here, shortcut.scales.factors)))
    rename_last(b, b.convert(multiplied(b, total, shortcut.result, scales), op.result.dtype), op.result)


class _Finder:
    def __init__(self, products: Products, is_pairwise: IsPairwise) -> None:
        self._products = products
        self._is_pairwise = is_pairwise
        self._matmuls: dict[Value, list[tuple[Op, int]]] = {}  # by the source of one operand, and its position

    def offer(self, op: Op) -> None:
        """Later sums may use this op, if it is a matmul of a pairwise value."""
        if op.name != "stablehlo.dot_general" or not is_sum_of_floats(op):
            return
        for position, operand in enumerate(op.operands):
            if self._is_pairwise(op.operands[1 - position]):
                source = self._products.source(Factor(operand, (None,) * operand.rank))
                self._matmuls.setdefault(source.value, []).append((op, position))

    def shortcut(self, op: Op) -> _Shortcut | None:
        if op.name != "stablehlo.reduce" or not self._is_pairwise(op.operands[0]) or not is_sum_of_floats(op):
            return None
        outer = self._products.contraction(op)
        # Ops of one signature have the same loops, so labels of the sum's own are made up.
        labels: Labels = tuple(None if label is None else dim for dim, label in enumerate(outer.operands[0]))
        result = tuple(label for dim, label in enumerate(labels) if dim not in op.attr("dimensions"))
        summed = {*labels} - {None, *result}
        product = self._products.expand(Factor(op.operands[0], labels), summed)
        for factor in product.factors:
            inner = self._products.producers.get(factor.value)
            if (
                factor.role is Role.TIMES
                and inner
                and inner.name == "stablehlo.dot_general"
                and is_sum_of_floats(inner)
            ):
                weights = product._replace(factors=_without(product.factors, factor))
                if shortcut := self._through(inner, factor.labels, weights, summed, result):
                    return shortcut
        return None

    def _through(
        self, inner: Op, labels: Labels, weights: Product, summed: set[Hashable], result: Labels
    ) -> _Shortcut | None:
        """For the sum of `weights` times the result of the matmul `inner`, which has `labels`."""
        loops = self._products.contraction(inner)
        names = dict(zip(loops.result, labels, strict=True))
        operands = [
            Factor(value, tuple(names.get(loop, loop) for loop in own))
            for value, own in zip(inner.operands, loops.operands, strict=True)
        ]
        for shared, other in (operands, operands[::-1]):
            shared = self._products.source(shared)
            for matmul, position in () if other.varies_along(summed) else self._matmuls.get(shared.value, ()):
                found = self._match(matmul, position, shared, weights, summed)
                if found and {*found[0].labels, None} == {*result, *loops.summed, None}:
                    return _Shortcut(found[0], other, found[1], result)
        return None

    def _match(
        self, matmul: Op, position: int, shared: Factor, weights: Product, summed: set[Hashable]
    ) -> tuple[Factor, Product] | None:
        """If `matmul` is `weights @ shared` but for some scales: its result, and those scales."""
        loops = self._products.contraction(matmul)
        own_shared = self._products.source(Factor(matmul.operands[position], loops.operands[position]))
        own = self._products.expand(Factor(matmul.operands[1 - position], loops.operands[1 - position]), loops.summed)
        names = _common_labels([own_shared, *own.factors], [shared, *weights.factors])
        if names is None or any(loop not in names for loop in (*loops.result, *loops.summed)):
            return None

        def renamed(factor: Factor) -> Factor:
            return factor._replace(labels=tuple(names[label] for label in factor.labels))

        if renamed(own_shared) != shared or {names[loop] for loop in loops.summed} != summed:
            return None
        scales = weights.factors
        for factor in map(renamed, own.factors):
            if factor in scales:
                scales = _without(scales, factor)
            elif factor.role is Role.OVER:
                scales = [*scales, factor._replace(role=Role.TIMES)]
            else:
                return None
        if any(factor.varies_along(summed) for factor in scales):
            return None
        return renamed(Factor(matmul.result, loops.result)), Product(scales, weights.coefficient / own.coefficient)


def _common_labels(first: Sequence[Factor], second: Sequence[Factor]) -> dict[Hashable, Hashable] | None:
    """For the labels of `first`, those that the same values have in `second`. None unless that is one to one."""
    names: dict[Hashable, Hashable] = {None: None}
    labels = {factor.value: factor.labels for factor in reversed(second)}
    for factor in first:
        for own, other in zip(factor.labels, labels.get(factor.value, ()), strict=False):
            if names.setdefault(own, other) != other:
                return None
    return names if len(set(names.values())) == len(names) else None


def _without(factors: Collection[Factor], factor: Factor) -> list[Factor]:
    """Only one is taken out, if it is there twice."""
    rest = list(factors)
    rest.remove(factor)
    return rest
