"""Manual regions: code that the user wrote for the tiles along some axes of the mesh, as in a `shard_map`.

    tile = sw.to_manual(whole)
    results = sw.manual() { uses the tiles from around it -> results }
    whole = sw.from_manual(result)

Inside, a shape is that of a tile along the *manual* axes, and that of the whole tensor along the others, which are
*free* and are planned as anywhere else. Devices differ along a manual axis, so nothing inside may move data over it
unless the user wrote that. All three ops name those axes in `sw.manual_axes`. The two *ports* have the attribute
`sharding`, which says how the whole lies on them.
"""

from __future__ import annotations

from shardwright.core.ir.program import Op

MANUAL = "sw.manual"
TO_MANUAL = "sw.to_manual"
FROM_MANUAL = "sw.from_manual"
PORTS = (TO_MANUAL, FROM_MANUAL)
MANUAL_AXES = "sw.manual_axes"

# On an op whose results leave a region: for each, the `Source` of the user's sum that it still lacks, or None.
SUMMED_AT = "sw.summed_at"


def manual_axes_of(op: Op) -> frozenset[str]:
    """The names of the axes that a region or a port makes manual. Empty for any other op."""
    return frozenset(op.attr(MANUAL_AXES, ()))
