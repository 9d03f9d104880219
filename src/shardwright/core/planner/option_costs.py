"""What it costs to run one op under one option."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from shardwright.core.cost import prices
from shardwright.core.cost.arithmetic import arithmetic_seconds
from shardwright.core.cost.kernels import KernelCosts, touched_bytes
from shardwright.core.cost.timeline import estimate
from shardwright.core.ir import Op, traits
from shardwright.core.ir.collectives import TRANSFERS
from shardwright.core.ir.loops import OVERFLOW
from shardwright.core.ir.manual import PORTS
from shardwright.core.planner.sites import Site
from shardwright.core.rules import Option
from shardwright.core.rules.builder import TileBuilder, padded_tile_type
from shardwright.core.rules.local import local_program
from shardwright.core.sharding import count, tile_size
from shardwright.core.target import Machine

# The slices, masks and joins around a local program's collectives fuse into this much of a pass over the result.
_GLUE_PASSES = 0.5

# Uneven data can make a strategy far slower than its price. Those of a program must gain this share of its matmuls.
_GAIN_WORTH_A_RISK = 0.01


def risk_seconds(sites: Sequence[Site], machine: Machine) -> float:
    """What one run of such a strategy must gain. So a transformer does not route its embedding for a thousandth."""
    runs = sum(site.trips for site in sites if any(rule.priced_in_full for rule in site.kind.rules))
    matmuls = [site for site in sites if site.op.name in traits.CONVERTS_OPERANDS]
    flops = sum(site.trips * site.kind.rules[0].flops for site in matmuls) / machine.mesh.size
    return _GAIN_WORTH_A_RISK * prices.compute_seconds(machine.hardware, flops) / max(runs, 1)


class OptionCosts:
    """The seconds of an option depend only on how many devices, and over what links, each loop gets.

    One whose time depends on the data is priced for even data, and pays `risk_s` besides.
    """

    def __init__(self, builder: TileBuilder, risk_s: float = 0.0) -> None:
        self._risk_s = risk_s
        self._builder = builder
        self._hardware = builder.machine.hardware
        self._seconds: dict[Hashable, float] = {}
        self._kernels = KernelCosts(self._hardware)

    def seconds(self, op: Op, option: Option) -> float:
        loops = option.placement.loops
        is_traced = option.rule.review is not None and op.name not in PORTS
        may_communicate = option.moves or is_traced or bool(op.attr(TRANSFERS))
        links = self._links(option) if may_communicate else []
        key = option.rule, *map(count, loops), *links
        # The shardings of a constraint are its own, and do not follow from its placement.
        if op.name == "sw.copy" or key not in self._seconds:
            self._seconds[key] = self._price(op, option, may_communicate)
        return self._seconds[key]

    def _links(self, option: Option) -> list[prices.Link]:
        """Those on which the price depends. A windowed matmul only permutes, along the loop that moves."""
        if option.rule.overlaps:
            rings = [axes for loop, axes in option.axes.items() if axes and loop.moves]
            return [prices.link_over(self._hardware, axes, "permute") for axes in rings]
        return [prices.link_over(self._hardware, axes) for axes in option.placement.loops if axes]

    def _price(self, op: Op, option: Option, may_communicate: bool) -> float:
        operands = [padded_tile_type(v.type, s) for v, s in zip(op.operands, option.operands, strict=True)]
        results = [padded_tile_type(v.type, s).bytes for v, s in zip(op.results, option.results, strict=True)]
        touched = touched_bytes(option.rule, [type.bytes for type in operands], results)
        if may_communicate:
            # It is priced by writing its local program, so that price and program cannot disagree.
            program = local_program(self._builder, op, option)
            timeline = estimate(program, self._hardware, kernels=self._kernels)
            if option.rule.priced_in_full:
                # The host must be told whether a loop goes on, and the device waits for it as for a collective.
                waits_s = self._hardware.latency_s * sum([inner.name == "sw.while" for inner in program.ops])
                risk_s = self._risk_s if any(inner.attr(OVERFLOW) for inner in program.ops) else 0.0
                return timeline.seconds + waits_s + risk_s + prices.memory_seconds(self._hardware, touched)
            if self._hardware.chip and option.rule.flops:  # Its kernels are its own, and do not fuse with others.
                return timeline.seconds
            busy_s = sum([event.compute_s + event.exposed_s for event in timeline.events])
            return busy_s + prices.memory_seconds(self._hardware, touched + _GLUE_PASSES * sum(results))
        share = math.prod([tile_size(loop.size, axes) / loop.size for loop, axes in option.axes.items()])
        compute_s = arithmetic_seconds(self._hardware, op, option.rule, option.rule.flops * share, operands)
        if compute_s:
            return prices.kernel_seconds(self._hardware, compute_s, touched)
        return prices.memory_seconds(self._hardware, touched)
