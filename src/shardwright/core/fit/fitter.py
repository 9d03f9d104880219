"""Propose programs that fit, for the search to judge.

It works on the program for one device, and takes every value to be spread evenly over the devices. The *room* is the
bytes that a device may then hold besides its arguments. What that leaves of the limit is for gathered weights and all
else that is not spread evenly, so several shares of it are tried.

For each count of microbatches: values that are too large for the room run in blocks, and then the price on a byte is
raised until what is still kept for the backward pass fits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from shardwright.core.cost import prices
from shardwright.core.cost.kernels import KernelCosts
from shardwright.core.cost.memory import Residence, memory_profile
from shardwright.core.fit.blocks import Blocking
from shardwright.core.fit.builder import FitBuilder
from shardwright.core.fit.cuts import Cutter, RegionGraph
from shardwright.core.fit.expansions import unshare_expansions
from shardwright.core.fit.ops import OpFacts, bytes_of
from shardwright.core.fit.recompute import recompute_after
from shardwright.core.fit.recompute_scans import recompute_in_scans
from shardwright.core.fit.seeds import Blocker, count_of_blocks, repeated_bytes
from shardwright.core.fit.two_levels import in_two_levels
from shardwright.core.ir import Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import TRIPS
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.sharding import Sharding, count
from shardwright.core.target import Machine

# A value is large if fewer than so many fit into the room: about as many are alive at once in a softmax's gradient.
_LARGE_VALUES_IN_ROOM = 8
_GROWTH_OF_BLOCKS = (2, 4)  # that is tried if fewer turn out to be

# The prices on a byte that are tried, in the time to pass it through memory. At the least, elementwise ops are not yet
# worth computing again. At the most, with the time of so many FLOPs besides, attention over a million positions is.
_LEAST_PRICE = 0.2
_MOST_PRICE = 2e4
_MOST_FLOPS_FOR_A_BYTE = 4e6
_PRICE_RANGE = 1e8  # the most over the least, on hardware whose memory is as good as free
# The price is raised by the first factor until the program fits, and then bisected down to the second.
_COARSE_STEP = 5
_FINEST_STEP = 1.1
_NEGLIGIBLE_GAIN = 0.02  # of the time. If the prices on both sides give times as close as this, bisection ends.

_LONG_SCAN = 12  # trips, from which on two levels may hold less than one

# On two streams, this share of the compute can hide the transfers that each microbatch repeats.
_HIDING_SHARE = 0.6


class Allowed(NamedTuple):
    """Which rewrites the user leaves on."""

    recompute: bool = True
    blocks: bool = True


class Proposal(NamedTuple):
    """`held` is what a device holds of the room at the peak, and `seconds` a rough time, for ranking."""

    body: Region
    microbatches: int
    room: float
    held: float
    seconds: float

    @property
    def fits(self) -> bool:
        return self.held <= self.room


class Fitter:
    def __init__(
        self,
        body: Region,
        promised: Sequence[Sharding],
        residence: Residence,
        machine: Machine,
        allowed: Allowed,
        builder: FitBuilder,
        tiles: Callable[[int], TileBuilder],
    ) -> None:
        self._original = body
        self._residence = residence
        self._machine = machine
        self._allowed = allowed
        self._builder = builder
        self._facts = OpFacts(machine.hardware)
        self._kernels = KernelCosts(machine.hardware)
        most_arithmetic_s = _MOST_FLOPS_FOR_A_BYTE / machine.hardware.flops_per_s
        self._most_price = most_arithmetic_s + prices.memory_seconds(machine.hardware, _MOST_PRICE)
        self._least_price = max(prices.memory_seconds(machine.hardware, _LEAST_PRICE), self._most_price / _PRICE_RANGE)
        self._blocker = Blocker(Cutter(self._facts, builder, tiles), self._facts, builder, allowed.recompute)
        self._promised = dict(zip(body.args, promised, strict=True))
        self._argument_bytes = bytes_of(arg for i, arg in enumerate(body.args) if i not in residence.on_host)
        self._microbatched: dict[int, Region] = {}

    def held(self, body: Region) -> float:
        return (
            memory_profile(body, self._residence, self._kernels).peak - self._argument_bytes
        ) / self._machine.mesh.size

    def best(self, room: float, spare: float) -> Proposal:
        """The quickest that fits `room`, or else the one that comes closest. The limit leaves `spare` besides."""
        proposals: list[Proposal] = []
        for microbatches in self._counts():
            fitting = [earlier.seconds for earlier in proposals if earlier.fits]
            if fitting and self._leaves_devices_without_rows(microbatches):
                break
            if fitting and self._rough_seconds(self._prepared, microbatches, spare) >= min(fitting):
                break  # It is slower even if nothing is computed again.
            proposal = self.propose(microbatches, room, spare)
            proposals.append(proposal)
            if fitting and proposal.seconds >= min(fitting):
                break
        return min(proposals, key=lambda p: (max(p.held, room), p.seconds))

    def propose(self, microbatches: int, room: float, spare: float) -> Proposal:
        body = self._in_microbatches(microbatches)
        held = self.held(body)
        if held > room:
            body, held = self._recomputed_to_fit(self._in_blocks(body, room), room)
        return Proposal(body, microbatches, room, held, self._rough_seconds(body, microbatches, spare))

    def finished(self, proposal: Proposal) -> Region:
        return self._builder.after_fitting(proposal.body)

    @cached_property
    def repeated_bytes(self) -> float:
        """What each microbatch reads or adds to. With that much to spare, a device can hold it whole."""
        return repeated_bytes(self._everything, self._graph) if self._everything else 0.0

    @cached_property
    def _prepared(self) -> Region:
        body = self._builder.before_fitting(self._original)
        negligible = self.held(body) * self._machine.mesh.size / 1e4
        return unshare_expansions(body, negligible)

    @cached_property
    def _graph(self) -> RegionGraph:
        return RegionGraph(self._prepared)

    @cached_property
    def _everything(self) -> Blocking | None:
        if not self._allowed.blocks:
            return None
        alive = memory_profile(self._prepared, self._residence, self._kernels).alive
        return self._blocker.of_everything(self._graph, [buffer.value for buffer in alive])

    def _counts(self) -> Iterator[int]:
        microbatches = 1
        yield microbatches
        while self._everything and microbatches < self._everything.rows:
            microbatches = count_of_blocks(self._everything.rows, 2 * microbatches)
            yield microbatches

    def _leaves_devices_without_rows(self, microbatches: int) -> bool:
        """Whether a microbatch has fewer rows than the batch arrives in tiles, so that it would have to move."""
        assert self._everything
        cuts = [item for op_cut in self._everything.cuts.values() for item in op_cut.cuts.items()]
        tiles = [count(self._promised[value].dims[cut.dim]) for value, cut in cuts if value in self._promised]
        return self._everything.rows // microbatches < max(tiles, default=1)

    def _in_microbatches(self, microbatches: int) -> Region:
        if microbatches == 1 or not self._everything:
            return self._prepared
        if microbatches not in self._microbatched:
            self._microbatched[microbatches] = self._blocker.run(self._prepared, self._everything, microbatches)
        return self._microbatched[microbatches]

    def _rough_seconds(self, body: Region, microbatches: int, spare: float) -> float:
        compute_s = self._facts.seconds_of(body.ops) / self._machine.mesh.size
        return compute_s + self._repeated_transfers_s(microbatches, spare, compute_s)

    def _repeated_transfers_s(self, microbatches: int, spare: float, compute_s: float) -> float:
        """Weights that cannot be held whole are gathered twice for each microbatch, and their gradients reduced."""
        hardware = self._machine.hardware
        axes = self._machine.mesh.axes
        if not axes or not self._everything:
            return 0.0
        once_s = prices.link_over(hardware, axes).wire_seconds(1.5 * self.repeated_bytes)
        transfers_s = once_s if self.repeated_bytes <= spare else microbatches * once_s
        hidden_s = min(0.9 * transfers_s, _HIDING_SHARE * compute_s) if hardware.streams > 1 else 0.0
        return transfers_s - hidden_s

    def _in_blocks(self, body: Region, room: float) -> Region:
        """Each block reads some values whole, and adds to others. So blocks grow while they fit by themselves."""
        above_bytes = room * self._machine.mesh.size / _LARGE_VALUES_IN_ROOM
        best = self._without_large_values(body, above_bytes)
        if self.held(best) > room:
            return best
        for growth in _GROWTH_OF_BLOCKS:
            larger = self._without_large_values(body, growth * above_bytes)
            # A back end whose memory the estimate misses may hold one more of a block's values.
            margin = growth * room / _LARGE_VALUES_IN_ROOM if self._machine.target.memory_slack else 0.0
            if self.held(larger) + margin > room or self._facts.seconds_of(larger.ops) >= self._facts.seconds_of(
                best.ops
            ):
                break
            best = larger
        return best

    def _without_large_values(self, body: Region, above_bytes: float) -> Region:
        """A large value that a scan stacks must first be computed again in the backward scan, and can then be cut."""
        if not self._allowed.blocks:
            return body

        def price(value: Value) -> float:
            return value.type.bytes * (self._most_price if value.type.bytes > above_bytes else self._least_price)

        if self._allowed.recompute:
            body = recompute_in_scans(body, price, self._facts, self._builder)
        return self._blocker.around_large_values(body, above_bytes)

    def _recomputed_to_fit(self, body: Region, room: float) -> tuple[Region, float]:
        """At about the least price at which it fits, and what it then holds."""
        held = self.held(body)
        if held <= room or not self._allowed.recompute:
            return body, held
        best = self._at_least_price(body, held, room, two_levels=False)
        if best[1] > room and any(op.attr(TRIPS, 0) >= _LONG_SCAN for op in body.walk()):
            return min(best, self._at_least_price(body, held, room, two_levels=True), key=lambda found: found[1])
        return best

    def _at_least_price(self, body: Region, held: float, room: float, two_levels: bool) -> tuple[Region, float]:
        best = body, held
        low = self._least_price
        high = math.inf
        seconds = {low: self._facts.seconds_of(body.ops), high: math.inf}
        while high / low > _FINEST_STEP and low < self._most_price:
            if seconds[high] < seconds[low] * (1 + _NEGLIGIBLE_GAIN):
                break
            price = low * _COARSE_STEP if high == math.inf else math.sqrt(low * high)
            trial = self._recomputed(body, price, two_levels)
            held = self.held(trial)
            seconds[price] = self._facts.seconds_of(trial.ops)
            if held <= room or held < best[1]:
                best = trial, held
            low, high = (low, price) if held <= room else (price, high)
        return best

    def _recomputed(self, body: Region, price_per_byte: float, two_levels: bool) -> Region:
        body = self._recomputed_in_scans(body, price_per_byte)
        if two_levels:
            body = self._recomputed_in_scans(in_two_levels(body, self._builder), self._most_price)
        return self._recomputed_at_the_peak(body, self._residence, price_per_byte)

    def _recomputed_in_scans(self, body: Region, price_per_byte: float) -> Region:
        return recompute_in_scans(body, lambda value: price_per_byte * value.type.bytes, self._facts, self._builder)

    def _recomputed_at_the_peak(self, region: Region, residence: Residence, price_per_byte: float) -> Region:
        """In this region, and in the loop or the branch in which its memory peaks."""
        curve = memory_profile(region, residence, self._kernels).curve
        if not curve:
            return region
        turn = curve.index(max(curve))
        ops = list(region.ops)
        ops[turn] = ops[turn].map_control_flow(
            lambda inner: self._recomputed_at_the_peak(inner, Residence(), price_per_byte)
        )
        return without_dead_ops(recompute_after(region.with_ops(ops), turn, price_per_byte, self._facts, self._builder))
