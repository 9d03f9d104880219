"""Put together what differs only in the number of its layer, so that 80 layers read as one.

It works on text, since that is all that a plan file keeps.

>>> common_text(['result[0]["layers"][3]["up"] (f32[8])', 'result[0]["layers"][4]["up"] (f32[8])'])
'result[0]["layers"][*]["up"] (f32[8])'
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from shardwright.report.facts import Collective
from shardwright.report.units import format_bytes

_LAYER_NUMBER = re.compile(
    r"""
    (?<=\[) (?<![a-z]\d\[) (?<![a-z]\d\d\[) \d+ (?=\])   # an index, but not the size in a type such as f32[8]
    | (?<=[_."]) \d+ (?=[".]) (?!\.py)                   # the end of a name
    """,
    re.VERBOSE,
)
_EACH_TIME = " each time"
_SCOPE = re.compile(r"(`[^`]*`)")
_NUMBER = re.compile(r"\d+")
_ALTERNATIVE_BYTES = re.compile(r"(?<=\d) [kMGT]?B(?= and give each device |$)")


def _split(text: str) -> tuple[list[str], list[str]]:
    """The text between the numbers of layers, and those numbers. In a name scope, any number may be a layer's."""
    between = [""]
    numbers = []
    for i, part in enumerate(_SCOPE.split(text)):
        pattern = _NUMBER if i % 2 else _LAYER_NUMBER
        first, *rest = pattern.split(part)
        between[-1] += first
        between += rest
        numbers += pattern.findall(part)
    return between, numbers


def layer_pattern(text: str) -> str:
    """What the names of repeated layers share.

    >>> layer_pattern('w["layers"][3]["up"] (f32[8]) and w["layer_12"].bias at gpt_2.py:7 in `block3/mlp`')
    'w["layers"][*]["up"] (f32[8]) and w["layer_*"].bias at gpt_2.py:7 in `block*/mlp`'
    """
    between, _ = _split(text)
    return "*".join(between)


def common_text(texts: Iterable[str]) -> str:
    """One for texts of one `layer_pattern`. It has a star only for the numbers in which they differ."""
    splits = [_split(text) for text in set(texts)]
    between, _ = splits[0]
    columns = zip(*(numbers for _, numbers in splits), strict=False)
    shared = [column[0] if len(set(column)) == 1 else "*" for column in columns]
    if len(shared) != len(between) - 1:  # A name has a star of its own.
        return "*".join(between)
    return "".join(text + number for text, number in zip(between, [*shared, ""], strict=True))


def for_each_time(reason: str) -> str:
    """The reason of a collective that runs several times. Its figures stand beside totals, so it says what they are.

    >>> for_each_time("leaving it as it is instead would all-gather 1 MB and all-to-all 2 MB")
    'leaving it as it is instead would all-gather 1 MB and all-to-all 2 MB each time'
    """
    return _ALTERNATIVE_BYTES.sub(lambda figure: figure[0] + _EACH_TIME, reason)


class CollectiveGroup(NamedTuple):
    """Collectives that differ only in their layer."""

    total: Collective  # one that stands for them all, with their sums
    positions: list[int]


def group_by_layer(collectives: Sequence[Collective]) -> list[CollectiveGroup]:
    """The costliest first: by exposed time, and then by whole time."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for i, c in enumerate(collectives):
        alike[c.kind, c.axes, c.source.file, c.source.line, layer_pattern(for_each_time(c.reason))].append(i)
    groups = [CollectiveGroup(_total([collectives[i] for i in positions]), positions) for positions in alike.values()]
    return sorted(groups, key=lambda group: (-group.total.exposed_seconds, -group.total.seconds))


def _total(members: Sequence[Collective]) -> Collective:
    first = members[0]
    trips = sum(member.trips for member in members)
    received = sum(member.bytes for member in members)
    reason = first.reason
    if trips > 1:
        reason = common_text(for_each_time(member.reason) for member in members)
        if _EACH_TIME in reason:
            reason += f". This one moves {format_bytes(received / trips)}{_EACH_TIME}"
    return Collective(
        kind=first.kind,
        axes=first.axes,
        bytes=received,
        seconds=sum(member.seconds for member in members),
        trips=trips,
        source=first.source,
        reason=reason,
        exposed_seconds=sum(member.exposed_seconds for member in members),
    )
