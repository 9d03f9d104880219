"""The options that carry a constraint's sharding through reshapes by cutting its axes into sub-axes.

A round of the search cuts one axis in two, and leaves the others where they are. So it does not find an option that
cuts an axis in three, or one that pays only if another axis moves too. Such options follow from the constraints.
Tensors are told apart only by their shapes, which finds too many options rather than too few.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from shardwright.core.planner.sites import OpKind
from shardwright.core.rules import Index, Option
from shardwright.core.rules.options import closest_option
from shardwright.core.sharding import Axes, Mesh, Sharding

# So many shardings of one shape are followed. Transposes alone could make as many as a shape has orders.
_MAX_SHARDINGS = 6

Shape = tuple[int, ...]


class _Tensor(NamedTuple):
    """An operand or a result, and how the first rule of its op indexes it."""

    kind: OpKind
    indices: Sequence[Index]

    @property
    def is_reshaped(self) -> bool:
        return any(isinstance(index, tuple) and len(index) > 1 for index in self.indices)


def options_with_sub_axes(kinds: Collection[OpKind], mesh: Mesh) -> dict[OpKind, list[Option]]:
    tensors = _tensors_by_shape(kinds)
    followed: dict[Shape, set[Sharding]] = defaultdict(set)
    found: dict[OpKind, list[Option]] = defaultdict(list)
    pending = list(_promised(kinds))
    for shape, sharding in pending:
        if not sharding.axes or sharding in followed[shape] or len(followed[shape]) == _MAX_SHARDINGS:
            continue
        followed[shape].add(sharding)
        for tensor in tensors[shape]:
            kind = tensor.kind
            if not tensor.is_reshaped and not _has_sub_axes(sharding.axes):
                continue
            option = closest_option(kind.op, kind.rules[0], mesh.with_manual(kind.manual), [(tensor.indices, sharding)])
            if option and _has_sub_axes(option.placement.axes) and option not in found[kind]:
                found[kind].append(option)
                pending += zip(_shapes(kind), [own.reduced() for own in option.shardings], strict=True)
    return dict(found)


def _promised(kinds: Collection[OpKind]) -> Iterator[tuple[Shape, Sharding]]:
    for kind in kinds:
        if kind.constraint:
            yield _shapes(kind)[0], kind.constraint.sharding.reduced()


def _tensors_by_shape(kinds: Collection[OpKind]) -> dict[Shape, list[_Tensor]]:
    """Those of the ops that leave a choice."""
    tensors = defaultdict(list)
    for kind in kinds:
        if not kind.constraint and not kind.is_pinned:
            for shape, indices in zip(_shapes(kind), kind.rules[0].tensors, strict=True):
                tensors[shape].append(_Tensor(kind, indices))
    return tensors


def _shapes(kind: OpKind) -> list[Shape]:
    return [value.shape for value in kind.op.operands + kind.op.results]


def _has_sub_axes(axes: Axes) -> bool:
    return any(axis.size < axis.full for axis in axes)
