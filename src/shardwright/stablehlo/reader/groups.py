"""Shardy's sharding groups, whose members are to have one sharding.

Only the members in one block can be tied. JAX gives separate calls of `shard_alike` one number, so a group may have
members in several blocks, each beside its partner. A member whose partners all lie in other blocks is refused.
"""

from __future__ import annotations

from collections import defaultdict

from jax.extend.mlir import ir

from shardwright.core.ir import Location


class ShardingGroups:
    def __init__(self) -> None:
        self._members: dict[int, dict[ir.Block, dict[ir.Value, Location]]] = defaultdict(dict)

    def add(self, op: ir.Operation, location: Location) -> list[ir.Value]:
        """Note the member that an `sdy.sharding_group` names. Gives those of its group and its block so far."""
        members = self._members[op.attributes["group_id"].value].setdefault(op.block, {})
        members[op.operands[0]] = location
        return list(members)

    def forget(self, block: ir.Block) -> None:
        """For a block that is read again."""
        for blocks in self._members.values():
            blocks.pop(block, None)

    def find_untied(self) -> tuple[int, Location] | None:
        """The group and the place of a member whose partners all lie in other blocks."""
        for number, blocks in self._members.items():
            for members in blocks.values():
                if len(members) == 1 and len(blocks) > 1:
                    (location,) = members.values()
                    return number, location
        return None
