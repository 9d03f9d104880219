"""The rules of the ports of a manual region. `core.ir.manual` describes them."""

from __future__ import annotations

from shardwright.core.ir import Op
from shardwright.core.ir.manual import FROM_MANUAL, TO_MANUAL, manual_axes_of
from shardwright.core.rules.definition import Option, Rule
from shardwright.core.rules.indices import Loop
from shardwright.core.rules.registry import COPY_WRITES, rule
from shardwright.core.sharding import Sharding


@rule(TO_MANUAL, FROM_MANUAL)
def port(op: Op) -> Rule:
    """The manual axes as its specs say. The other axes split the ops inside like any others."""
    is_entry = op.name == TO_MANUAL
    promised: Sharding = op.attr("sharding")
    inside = op.result if is_entry else op.operands[0]
    # The whole has its padding at its end. So where it is cut by manual axes already, only even tiles are the same.
    loops = [Loop(size, even=bool(axes)) for size, axes in zip(inside.shape, promised.dims, strict=True)]

    def add_manual_axes(option: Option) -> Option | None:
        free = option.results[0]
        mesh = free.mesh
        if any(axis.name in manual_axes_of(op) for axis in free.axes):
            return None
        dims = tuple(manual + more for manual, more in zip(promised.dims, free.dims, strict=True))
        outer_mesh = mesh.with_manual(mesh.manual - manual_axes_of(op))
        whole = Sharding.of(outer_mesh, dims, promised.partial, promised.reduction)
        return option._replace(operands=(whole,)) if is_entry else option._replace(results=(whole,))

    return Rule([loops], [loops], lambda local: local.tiles, writes=COPY_WRITES, review=add_manual_axes)
