"""Options: the ways to put mesh axes on a rule's loops, and the shardings that follow from each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from shardwright.core.ir import Op
from shardwright.core.ir.types import identity
from shardwright.core.rules.rule import Index, Loop, Rule, Window, loops_of
from shardwright.core.sharding import Axes, Axis, Mesh, Sharding, count

# The axes on each loop of a rule, and last those over which partial sums pass through the op.
Placement = tuple[Axes, ...]


class Option(NamedTuple):
    rule: Rule
    placement: Placement
    operands: tuple[Sharding, ...]
    results: tuple[Sharding, ...]

    @property
    def axes(self) -> dict[Loop, Axes]:
        return dict(zip(self.rule.loops, self.placement, strict=False))

    @property
    def moves(self) -> bool:
        return any(axes and loop.moves for loop, axes in self.axes.items())


@cache
def placements(base: Placement, free: Axes, passing: bool) -> tuple[Placement, ...]:
    """Every way to add any of `free` to `base`, each axis at any depth of any loop. The first adds none."""
    found = [base]
    for axis in free:
        for old in list(found):
            for i, axes in enumerate(old[:-1]):
                found += [(*old[:i], (*axes[:j], axis, *axes[j:]), *old[i + 1 :]) for j in range(len(axes), -1, -1)]
            if passing:
                found.append((*old[:-1], (*old[-1], axis)))
    return tuple(found)


def options(op: Op, rule: Rule, mesh: Mesh, free: Axes, passing: bool = True, base: Placement = ()) -> Iterator[Option]:
    """`passing` includes those under which partial sums pass through a linear op."""
    for placement in placements(base or ((),) * (len(rule.loops) + 1), free, passing and bool(rule.linear)):
        if found := option(op, rule, mesh, placement):
            yield found


def option(op: Op, rule: Rule, mesh: Mesh, placement: Placement) -> Option | None:
    """None if the rule does not allow the placement."""
    if rule.pinned:
        return Option(rule, placement, tuple(rule.pinned[0]), tuple(rule.pinned[1]))
    on = {loop: axes for loop, axes in zip(rule.loops, placement, strict=False) if axes}
    passing, reduced, reduction = placement[-1], placement[-1], "sum"
    for loop, axes in on.items():
        if loop.even and loop.size % count(axes):
            return None
        if loop.reduction:
            reduced, reduction = reduced + axes, loop.reduction
    if rule.allows and not rule.allows({loop: count(axes) for loop, axes in on.items()}):
        return None
    if (on or passing) and not all(v.type.size for v in op.operands + op.results):
        return None
    if reduced and ((passing and reduction != "sum") or any(identity(reduction, v.dtype) is None for v in op.results)):
        return None
    shardings = []
    for i, tensor in enumerate((*rule.operands, *rule.results)):
        dims = tuple([on.get(index, ()) if isinstance(index, Loop) else _axes(index, on) for index in tensor])
        if None in dims:
            return None
        partial = reduced if i >= len(rule.operands) or i in rule.once else passing if i in rule.linear else ()
        shardings.append(Sharding.of(mesh, dims, partial, reduction if partial else "sum"))
    found = Option(rule, placement, tuple(shardings[: len(rule.operands)]), tuple(shardings[len(rule.operands) :]))
    return rule.review(found) if rule.review else found


def _axes(index: Index, on: dict[Loop, Axes]) -> Axes | None:
    loops = [loop for loop in loops_of(index) if loop.size > 1]
    split = [loop for loop in loops if loop in on]
    if not split:
        return ()
    if isinstance(index, Window):
        return None if len(split) > 1 else () if index.whole else on[split[0]]
    # A tile must be one interval: only what is left of a loop once all major ones are used up can be split.
    *major, last = loops[: loops.index(split[-1]) + 1]
    if any(count(on.get(loop, ())) != loop.size for loop in major) or (len(loops) > 1 and last.size % count(on[last])):
        return None
    return sum((on[loop] for loop in split), ())


def follow(op: Op, rule: Rule, mesh: Mesh, hints: Iterable[tuple[Sequence[Index], Sharding]]) -> Option | None:
    """The option that agrees most with the shardings of some operands and results. Earlier hints win.

    An axis is cut into sub-axes where a dimension is indexed by several loops.
    """
    on: dict[Loop, Axes] = dict.fromkeys(rule.loops, ())
    best = option(op, rule, mesh, (*on.values(), ()))
    for tensor, sharding in hints:
        for index, axes in zip(tensor, sharding.dims, strict=True):
            for loop, wanted in _spread(index, axes) if axes else ():
                if loop not in on or wanted[: len(on[loop])] != on[loop]:
                    continue
                for axis in wanted[len(on[loop]) :]:
                    if any(axis.clashes(used) for taken in on.values() for used in taken):
                        break
                    trial = on | {loop: (*on[loop], axis)}
                    if not (found := option(op, rule, mesh, (*trial.values(), ()))):
                        break
                    on, best = trial, found
    return best


def _spread(index: Index, axes: Axes) -> Iterator[tuple[Loop, Axes]]:
    loops = [loop for loop in loops_of(index) if loop.size > 1]
    if isinstance(index, Window):
        loops = [] if index.whole else [max(loops, key=lambda loop: loop.size)] if loops else []
    pending = list(axes)
    for loop in loops[:-1]:
        taken: list[Axis] = []
        while pending and (room := loop.size // count(taken)) > 1:
            axis = pending.pop(0)
            if axis.size > room and axis.size % room == 0:
                pending.insert(0, axis.part(room, axis.size // room))
                axis = axis.part(1, room)
            taken.append(axis)
        yield loop, tuple(taken)
    if loops:
        yield loops[-1], tuple(pending)
