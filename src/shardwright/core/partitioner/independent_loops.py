"""The condition of an independent loop, which asks only the devices that this one has to keep in step with.

Take the devices that the body's collectives connect. Their next carries are made from their own tiles alone. So the
flags of all their rows are among those tiles, or the body could not keep the finished rows as they are. Once these
flags are all false, further trips would change nothing on these devices, and they may stop before the others do.
"""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.ir.program import walk_all
from shardwright.core.rules import rules_for
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.rules.local import emit_local
from shardwright.core.rules.options import closest_option
from shardwright.core.sharding import Axes, Sharding


def write_condition(b: TileBuilder, loop: Op, sharding: Sharding, body: Region) -> Region:
    """`sharding` is that of the loop's flags, and `body` its body as each device runs it."""
    test = loop.regions[0].ops[-1]
    flags, init = test.operands
    rule = rules_for(test)[0]
    option = closest_option(test, rule, b.mesh, [(rule.operands[0], sharding)])
    assert option
    (own,) = option.results

    def any_is_active(b: TileBuilder, *carries: Value) -> Sequence[Value]:
        tile = b.reshard(carries[-1], flags.type, sharding, option.operands[0])
        (answer,) = emit_local(b, test, option, [tile, b.full(False, init.type)])
        in_step = _axes_in_step(b, [*b.ops, *body.ops])
        apart = tuple(axis for axis in own.partial if not any(map(axis.clashes, in_step)))
        agreed = Sharding.of(b.mesh, (), apart, own.reduction) if apart else own.reduced()
        return [b.reshard(answer, test.result.type, own, agreed)]

    return b.region([arg.type for arg in body.args], any_is_active)


def _axes_in_step(b: TileBuilder, ops: Sequence[Op]) -> Axes:
    """Those along which some collective waits for other devices."""
    transfers = [transfer for outer in ops for op in walk_all(outer) for transfer in transfers_of(op)]
    return tuple({axis for transfer in transfers for axis in b.axes_waited_on(transfer)})
