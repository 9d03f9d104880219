"""Exchange rows with the devices that own them, where only the running program knows who those are.

Each device has a list of *requests*. A request names an *owner* among the members of a group, and an *address* in that
owner's tile. An all-to-all has a fixed size, so it has a fixed number of *slots* for each pair of members: its
*capacity*. Requests that find no slot wait for the next *round*, and rounds go on until no member has any left. So the
result is exact however the requests are spread, and takes one round if they are spread evenly.

Requests for one address mostly share a slot. Those to the device itself never wait: if they find none, they *stay*.

>>> capacity(requests=256, members=8, addresses=1000), capacity(requests=65536, members=8, addresses=10**6)
(50, 9216)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

from shardwright.core.ir import Type, Value
from shardwright.core.ir.loops import OVERFLOW
from shardwright.core.sharding import Axes, count
from shardwright.stablehlo.device import DeviceBuilder

# The chance that requests to random owners need a second round.
_OVERFLOW_CHANCE = 0.05
# Real requests are less even than random ones, so there are at least so many slots for each one of an even share.
_MIN_CAPACITY_FACTOR = 1.125
# Of the hash table in which equal requests find each other. At most one in eight then finds another in its bucket.
_BUCKETS_A_REQUEST = 4

_WORD = "ui32"
_WORD_BITS = 32


def capacity(requests: int, members: int, addresses: int) -> int:
    """The slots of a round for each pair of `members`, who have so many `requests` and `addresses` each."""
    mean = requests / members
    deviation = math.sqrt(mean * (1 - 1 / members))
    quantile = NormalDist().inv_cdf(1 - _OVERFLOW_CHANCE / (members * (members - 1)))
    skew = (quantile**2 - 1) / 6 * (1 - 2 / members)  # A binomial's upper tail is longer than a normal one's.
    wanted = max(mean + quantile * deviation + skew, _MIN_CAPACITY_FACTOR * mean)
    return min(math.ceil(wanted), requests, addresses)


class Requests(NamedTuple):
    """Three vectors with an entry for each request. Where one `is_valid`, its address is below `addresses`."""

    owner: Value
    address: Value
    is_valid: Value
    addresses: int


class Round(NamedTuple):
    """One round, in the body of the loop over them. Slots are numbered by member, and then within its capacity.

    Attributes:
        slots: that of each of this device's requests. It is out of range unless the request `is_sent` in this round.
        addresses: what the other members ask for in each slot. In an empty one it is `Requests.addresses`.
        priorities: of the requests in each of those slots the highest, if they were given any.
    """

    b: DeviceBuilder
    slots: Value
    is_sent: Value
    addresses: Value
    priorities: Value | None


class Router:
    """Routes `requests` among the members along `axes`.

    Groups that differ along `other_axes` have other requests. They run as many rounds, so that no devices diverge.
    """

    def __init__(self, b: DeviceBuilder, axes: Axes, other_axes: Axes, requests: Requests) -> None:
        self._b = b
        self._axes = axes
        self._members = count(axes)
        self._requests = requests
        self._capacity = capacity(requests.owner.type.size, self._members, requests.addresses)
        self.slots = self._members * self._capacity

        turns = self._number_for_each_owner()
        is_own = b.compare(requests.owner, "EQ", b.axis_index(axes))
        self._stays = b.binary("and", is_own, b.compare(turns, "GE", self._capacity))
        self._turns = b.select(self._stays, b.full(-1, turns.type), turns)
        last_turn = b.reduce_with(self._turns, (0,), "max")
        self._last_round = b.all_reduce(b.binary("divide", last_turn, self._capacity), other_axes, "max")

    def if_any_stay(self, body: Callable[..., Sequence[Value]], carries: Sequence[Value]) -> Sequence[Value]:
        """Run `body(b, addresses, *carries)` once, or not at all. Other requests have addresses out of range.

        Devices diverge, so it must not communicate. It is a loop, since that updates its carries in place.
        """
        requests = self._requests

        def run(b: DeviceBuilder, pending: Value, *carries: Value) -> list[Value]:
            addresses = b.select(self._stays, requests.address, requests.addresses)
            return [b.full(False, pending.type), *body(b, addresses, *carries)]

        def is_pending(b: DeviceBuilder, pending: Value, *_: Value) -> list[Value]:
            return [pending]

        any_stay = self._b.reduce_with(self._stays, (0,), "or")
        return self._b.loop([any_stay, *carries], is_pending, run, ((OVERFLOW, True),))[1:]

    def in_rounds(
        self, body: Callable[..., Sequence[Value]], carries: Sequence[Value], priorities: Value | None = None
    ) -> Sequence[Value]:
        """Run `body(round, *carries)`, which gives the next carries, until every request has had a slot."""

        def goes_on(b: DeviceBuilder, number: Value, last: Value, *_: Value) -> list[Value]:
            return [b.compare(number, "LE", last)]

        def run_one(b: DeviceBuilder, number: Value, _: Value, *carries: Value) -> list[Value]:
            round, last = self._start_round(b, number, priorities)
            return [b.add(number, 1), last, *body(round, *carries)]

        zero = self._b.full(0, self._last_round.type)
        return self._b.loop([zero, zero, *carries], goes_on, run_one)[2:]

    def exchange(self, round: Round, rows: Value) -> Value:
        """Send a row for each slot to the other end of that slot."""
        return round.b.all_to_all(rows, self._axes, 0, 0)

    def _start_round(self, b: DeviceBuilder, number: Value, priorities: Value | None) -> tuple[Round, Value]:
        """Tell the owners the addresses. The same message tells everyone which round is the last."""
        requests = self._requests
        place = b.subtract(self._turns, b.multiply(number, self._capacity))
        is_sent = b.within(place, 0, self._capacity)
        slots = b.select(is_sent, b.add(b.multiply(requests.owner, self._capacity), place), self.slots)

        by_slot = Type((self.slots,), place.dtype)
        fields = [b.put(b.full(requests.addresses, by_slot), slots, requests.address)]
        if priorities:
            fields.append(b.put(b.full(-1, by_slot), slots, priorities, "max"))
        last_round = b.full(self._last_round, by_slot.with_shape((self._members,)))
        *fields, last_rounds = b.all_to_all_together([*fields, last_round], self._axes, 0)
        round = Round(b, slots, is_sent, fields[0], fields[1] if priorities else None)
        return round, b.reduce_with(last_rounds, (0,), "max")

    def _number_for_each_owner(self) -> Value:
        """The *turn* of each valid request: 0, 1, 2 and so on for each owner. The others get -1."""
        b = self._b
        is_valid = self._requests.is_valid
        leaders = self._first_equal_requests()
        leads = b.binary("and", is_valid, b.compare(leaders, "EQ", b.iota(leaders.shape, 0, leaders.dtype)))
        owners = b.select(leads, self._requests.owner, self._members)
        return b.select(is_valid, b.take(_count_earlier_equals(b, owners, self._members), leaders), -1)

    def _first_equal_requests(self) -> Value:
        """For each request the first that equals it. Where another has taken their bucket, each stands for itself."""
        b = self._b
        owner, address, is_valid, addresses = self._requests
        size = owner.type.size
        keys = b.add(b.multiply(owner, addresses), address)
        buckets = min(self._members * addresses, _BUCKETS_A_REQUEST * size + 1)  # odd, as strides are often even
        bucket = b.select(is_valid, b.binary("remainder", keys, buckets), buckets)
        itself = b.iota((size,), 0, keys.dtype)
        first = b.take(b.put(b.full(size, Type((buckets,), keys.dtype)), bucket, itself, "min"), bucket)
        return b.select(b.compare(b.take(keys, first), "EQ", keys), first, itself)


def _count_earlier_equals(b: DeviceBuilder, owners: Value, members: int) -> Value:
    """For each entry below `members`, how many equal ones come before it.

    Each member gets a bitmap of its entries. A running count is then needed only over the words of that.
    """
    words = math.ceil(owners.type.size / _WORD_BITS)
    place = b.iota(owners.shape, 0, owners.dtype)
    word = b.add(b.multiply(owners, words), b.binary("divide", place, _WORD_BITS))
    shift = b.convert(b.binary("remainder", place, _WORD_BITS), _WORD)
    bit = b.binary("shift_left", b.full(1, shift.type), shift)
    bitmaps = b.put(b.full(0, Type((members * words,), _WORD)), word, bit, "sum")

    def count_bits(x: Value) -> Value:
        return b.convert(b.op("popcnt", (x,), x.type), owners.dtype)

    counts = b.reshape(count_bits(bitmaps), (members, words))
    in_earlier_words = b.reshape(b.subtract(b.accumulate(counts, 1, "sum"), counts), bitmaps.shape)
    in_own_word = count_bits(b.binary("and", b.take(bitmaps, word), b.subtract(bit, 1)))
    return b.add(b.take(in_earlier_words, word), in_own_word)
