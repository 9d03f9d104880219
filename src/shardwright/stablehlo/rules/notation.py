"""Rules written as text: in einsum-like notation, or as Shardy's `sdy.sharding_rule`.

>>> parse("... i k, k j -> ... i j", reduce="k").operands
((('...',), ('i',), ('k',)), (('k',), ('j',)))
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op
from shardwright.core.rules import Index, Loop

# For each dimension of a tensor, its factors, major first.
Tensor = tuple[tuple[str, ...], ...]


@dataclass(frozen=True, eq=False)
class Factors:
    """A factor can be split if it is summed over, or else if it is in every result and in some operand."""

    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    summed: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()
    sizes: dict[str, int] = field(default_factory=dict)

    def indices(self, op: Op, what: str, opaque: bool = False) -> tuple[list[list[Index]], list[list[Index]]]:
        """An `opaque` op gets only even tiles, and is priced by its local program."""
        values, n = op.operands + op.results, len(op.operands)
        if (len(self.operands), len(self.results)) != (n, len(op.results)):
            raise ShardingError(
                f"{op.location()}: {what} has {n} operands and {len(op.results)} results, but its rule has "
                f"{len(self.operands)} and {len(self.results)}. Give the rule one term for each."
            )
        tensors = [_expanded(t, v.rank) for t, v in zip(self.operands + self.results, values, strict=True)]
        dims = [pair for t, v in zip(tensors, values, strict=True) for pair in zip(t, v.shape, strict=False)]
        sizes = dict(self.sizes)
        for names, size in sorted(dims, key=lambda pair: len(pair[0])):
            if len(unknown := [name for name in names if name not in sizes]) == 1:
                sizes[unknown[0]] = size // max(math.prod(sizes.get(name, 1) for name in names), 1)
        for tensor, value in zip(tensors, values, strict=True):
            expected = tuple(math.prod(sizes.get(name, -1) for name in names) for names in tensor)
            if expected != value.shape:
                term = " ".join(names[0] if len(names) == 1 else f"({' '.join(names)})" for names in tensor)
                known = ", ".join(f"{name}={size}" for name, size in sizes.items())
                raise ShardingError(
                    f'{op.location()}: the rule of {what} has "{term}" for {value.type}, with {known}. '
                    "Give each dimension one term, and equal names only to equal sizes."
                )
        used = [{name for names in tensor for name in names} for tensor in tensors]
        splittable = set().union(*used[:n]) & (self.summed | set(sizes).intersection(*used[n:])) - self.whole
        loops = {
            name: Loop(
                size,
                "sum" if name in self.summed else None,
                name not in splittable,
                opaque or name in self.summed,
                opaque,
            )
            for name, size in sizes.items()
        }
        indices: list[list[Index]] = [[tuple(loops[name] for name in names) for names in tensor] for tensor in tensors]
        return indices[:n], indices[n:]


def _expanded(tensor: Tensor, rank: int) -> Tensor:
    if ("...",) not in tensor:
        return tensor
    at = tensor.index(("...",))
    return (*tensor[:at], *((f"...{i}",) for i in range(rank - len(tensor), -1, -1)), *tensor[at + 1 :])


def parse(text: str, reduce: Iterable[str] = (), whole: Iterable[str] = ()) -> Factors:
    """Names are separated by spaces. "(a b)" is one dimension of two factors, and "..." any number of dimensions."""
    term = r"(?:\s*(?:\w+\b|\.\.\.|\(\s*\w+(?:\s+\w+)*\s*\)))*\s*"
    if not re.fullmatch(rf"{term}(?:,{term})*->{term}(?:,{term})*", text):
        raise ShardingError(f'Cannot read the rule "{text}". Write operands and results as in "b i k, k j -> b i j".')
    operands, results = (
        tuple(
            tuple(tuple(dim.strip("()").split()) for dim in re.findall(r"\(.*?\)|\w+|\.\.\.", t))
            for t in side.split(",")
        )
        for side in text.split("->")
    )
    summed, kept = (frozenset(names.split() if isinstance(names, str) else names) for names in (reduce, whole))
    for tensor in operands + results:
        names = [name for dim in tensor for name in dim]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ShardingError(
                f'The rule "{text}" has "{repeated[0]}" twice in one term. Give each factor its own name.'
            )
    inputs, outputs = ({name for tensor in side for dim in tensor for name in dim} for side in (operands, results))
    if stray := sorted((summed | kept) - inputs - outputs):
        raise ShardingError(f'The rule "{text}" has no factor "{stray[0]}". Name one of its factors.')
    if stray := sorted(summed & outputs):
        raise ShardingError(
            f'The rule "{text}" sums over "{stray[0]}", which a result has. Leave it out of one of them.'
        )
    return Factors(operands, results, summed, kept)


def from_sdy(text: str) -> Factors:
    """Read `#sdy.op_sharding_rule<([i, jk])->([i]) {i=8, j=2, k=4} reduction={j, k}>`."""
    factor = r"[a-z](?:_\d+)?"
    operands, results = (
        tuple(
            tuple(tuple(re.findall(factor, dim)) for dim in t.split(",") if dim) for t in re.findall(r"\[(.*?)\]", side)
        )
        for side in text.split("->")
    )
    kinds = {kind: frozenset(re.findall(factor, names)) for kind, names in re.findall(r"(\w+)=\{(.*?)\}", text)}
    whole = kinds.get("need_replication", frozenset()) | kinds.get("permutation", frozenset())
    sizes = {name: int(size) for name, size in re.findall(rf"\b({factor})=(\d+)", text)}
    return Factors(operands, results, kinds.get("reduction", frozenset()), whole, sizes)
