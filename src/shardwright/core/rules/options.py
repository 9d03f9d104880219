"""Options: the ways to put mesh axes on a rule's loops, and the shardings that follow from each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from shardwright.core.ir import Op
from shardwright.core.ir.types import identity
from shardwright.core.rules.definition import Option, Placement, Rule
from shardwright.core.rules.indices import Index, Joined, Loop, Window, loops_of
from shardwright.core.sharding import Axes, Axis, Mesh, Sharding, count
from shardwright.core.sharding.sharding import seen_where_manual

# A tensor of a rule, and the sharding that it would best have.
Hint = tuple[Sequence[Index], Sharding]


@cache
def placements(base: Placement, free: Axes, may_pass: bool) -> tuple[Placement, ...]:
    """Every way to add any of the axes `free` to `base`, each at any depth of any loop. The first adds none.

    With `may_pass`, an axis may also be one over which partial sums pass through.
    """
    found = [base]
    for axis in free:
        for old in list(found):
            found += _with_axis_on_a_loop(old, axis)
            if may_pass:
                found.append(Placement(old.loops, (*old.passing, axis)))
    return tuple(found)


def _with_axis_on_a_loop(placement: Placement, axis: Axis) -> Iterator[Placement]:
    loops = placement.loops
    for i, axes in enumerate(loops):
        for depth in range(len(axes), -1, -1):
            longer = (*axes[:depth], axis, *axes[depth:])
            yield Placement((*loops[:i], longer, *loops[i + 1 :]), placement.passing)


def all_options(
    op: Op, rule: Rule, mesh: Mesh, free: Axes, may_pass: bool = True, base: Placement | None = None
) -> Iterator[Option]:
    """Those that the rule allows among the `placements` of `free`."""
    base = base or Placement.empty(len(rule.loops))
    for placement in placements(base, free, may_pass and bool(rule.linear)):
        if option := make_option(op, rule, mesh, placement):
            yield option


def make_option(op: Op, rule: Rule, mesh: Mesh, placement: Placement) -> Option | None:
    """The option with this placement, or None if the rule does not allow it."""
    if rule.pinned:
        operands, results = (tuple(seen_where_manual(s, mesh.manual) for s in side) for side in rule.pinned)
        return Option(rule, placement, operands, results)
    split = {loop: axes for loop, axes in zip(rule.loops, placement.loops, strict=True) if axes}
    is_split = split or placement.passing
    if is_split and not (rule.allows_empty or all(value.type.size for value in op.operands + op.results)):
        return None
    if not _allows_counts(rule, split):
        return None
    reduced, reduction = _partial_axes(placement, split)
    if reduced and not _can_be_partial(op, placement, reduction):
        return None
    shardings = []
    first_result = len(rule.operands)
    for i, tensor in enumerate(rule.tensors):
        dims = tuple([split.get(index, ()) if isinstance(index, Loop) else _axes_on(index, split) for index in tensor])
        if None in dims:
            return None
        if i >= first_result or i in rule.once:
            partial = reduced
        else:
            partial = placement.passing if i in rule.linear else ()
        shardings.append(Sharding.of(mesh, dims, partial, reduction if partial else "sum"))
    option = Option(rule, placement, tuple(shardings[:first_result]), tuple(shardings[first_result:]))
    return rule.review(option) if rule.review else option


def _allows_counts(rule: Rule, split: dict[Loop, Axes]) -> bool:
    for loop, axes in split.items():
        if loop.even and loop.size % count(axes):
            return False
    return not rule.allows or rule.allows({loop: count(axes) for loop, axes in split.items()})


def _partial_axes(placement: Placement, split: dict[Loop, Axes]) -> tuple[Axes, str]:
    """The axes over which the results are partial, and the reduction that would finish them."""
    partial = placement.passing
    reduction = "sum"
    for loop, axes in split.items():
        if loop.reduction:
            partial += axes
            reduction = loop.reduction
    return partial, reduction


def _can_be_partial(op: Op, placement: Placement, reduction: str) -> bool:
    """A sharding has one reduction, and it must have an identity."""
    if placement.passing and reduction != "sum":
        return False
    return all(identity(reduction, value.dtype) is not None for value in op.results)


def _axes_on(index: Index, split: dict[Loop, Axes]) -> Axes | None:
    """The axes that split a dimension with this index. None if no sharding gives each device what its loops read."""
    loops = [loop for loop in loops_of(index) if loop.size > 1]
    divided = [loop for loop in loops if loop in split]
    if not divided:
        return ()
    if isinstance(index, Joined):
        return sum((split[loop] for loop in divided), ())
    if isinstance(index, Window):
        if len(divided) > 1:
            return None
        return () if index.whole else split[divided[0]]
    # A tile must be one interval: only what is left of a loop once all major ones are used up can be split.
    *major, last = loops[: loops.index(divided[-1]) + 1]
    if any(count(split.get(loop, ())) != loop.size for loop in major):
        return None
    if len(loops) > 1 and last.size % count(split[last]):
        return None
    return sum((split[loop] for loop in divided), ())


def closest_option(op: Op, rule: Rule, mesh: Mesh, hints: Iterable[Hint]) -> Option | None:
    """The option that agrees most with the shardings of some operands and results. Earlier hints win.

    An axis is cut into sub-axes where a dimension is indexed by several loops.
    """
    placed: dict[Loop, Axes] = dict.fromkeys(rule.loops, ())
    best = make_option(op, rule, mesh, Placement.empty(len(placed)))
    for loop, wanted in _wishes(hints, mesh):
        if loop not in placed or wanted[: len(placed[loop])] != placed[loop]:
            continue
        for axis in wanted[len(placed[loop]) :]:
            if any(axis.clashes(used) for axes in placed.values() for used in axes):
                break
            trial = placed | {loop: (*placed[loop], axis)}
            option = make_option(op, rule, mesh, Placement(tuple(trial.values())))
            if not option:
                break
            placed = trial
            best = option
    return best


def _wishes(hints: Iterable[Hint], mesh: Mesh) -> Iterator[tuple[Loop, Axes]]:
    """Each loop that a hint would have split, with the axes for it."""
    for tensor, sharding in hints:
        for index, axes in zip(tensor, seen_where_manual(sharding, mesh.manual).dims, strict=True):
            if axes:
                yield from _spread_over_loops(index, axes)


def _spread_over_loops(index: Index, axes: Axes) -> Iterator[tuple[Loop, Axes]]:
    """Fill the major loops of one dimension with its axes, and give the rest to the last."""
    loops = [loop for loop in loops_of(index) if loop.size > 1]
    if not loops:
        return
    if isinstance(index, Joined):
        yield loops[0], axes
        return
    if isinstance(index, Window):
        if not index.whole:
            yield max(loops, key=lambda loop: loop.size), axes
        return
    pending = list(axes)
    for loop in loops[:-1]:
        taken: list[Axis] = []
        while pending and loop.size // count(taken) > 1:
            room = loop.size // count(taken)
            axis = pending.pop(0)
            if axis.size > room and axis.size % room == 0:
                pending.insert(0, axis.part(room, axis.size // room))
                axis = axis.part(1, room)
            taken.append(axis)
        yield loop, tuple(taken)
    yield loops[-1], tuple(pending)
