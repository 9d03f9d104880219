"""A plan on one screen of text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from shardwright.report.facts import Advice, Collective, Cost, Fallback, Held, Rewrite
from shardwright.report.layers import group_by_layer
from shardwright.report.names import file_and_line
from shardwright.report.tables import printable, table
from shardwright.report.units import format_bytes, format_count, format_seconds

_WIDTH = 118
_ADVICE_ROWS = 3
OTHER_LINES = "other lines"
NO_STRATEGY = "has no strategy for"  # in the last clause of a collective's reason
NO_ADVICE = "No advice: no single change that was tried saves 1%."


class Text(str):
    """Text that shows as it prints, in a notebook or at a prompt too."""

    def __repr__(self) -> str:
        return str(self)


def _wrap(text: str, indent: int, bullet: str = "") -> str:
    pad = " " * indent
    return textwrap.fill(
        printable(text), _WIDTH, initial_indent=bullet or pad, subsequent_indent=pad, break_on_hyphens=False
    )


def is_partly_hidden(seconds: float, exposed_seconds: float) -> bool:
    """Whether the two differ enough to show in three digits. If not, text has only one of them."""
    return exposed_seconds < 0.995 * seconds


def _communicating(cost: Cost, count: int) -> str:
    if not count:
        return "with no collective"
    text = f"of which {format_seconds(cost.exposed_seconds)} in {format_count(count, 'collective')}"
    if is_partly_hidden(cost.transfer_seconds, cost.exposed_seconds):
        text += f"; another {format_seconds(cost.transfer_seconds - cost.exposed_seconds)} of them is hidden"
    return text


def totals(cost: Cost, collectives: Sequence[Collective], limit: float | None) -> list[str]:
    """Lines on time, and on traffic and memory."""
    count = sum(collective.trips for collective in collectives)
    time = f"Modelled time {format_seconds(cost.seconds)}, {_communicating(cost, count)}."
    search = [] if cost.gap is None else [f"The search ended within {cost.gap:.1%} of its lower bound."]
    memory = f"Each device receives {format_bytes(cost.bytes)}, and holds {format_bytes(cost.peak_memory)} at the peak"
    if limit:
        memory += f" (limit {format_bytes(limit)})"
    one_line = " ".join([time, *search])
    return [one_line, f"{memory}."] if len(one_line) <= _WIDTH else [time, f"{memory}.", *search]


def collective_rows(collectives: Sequence[Collective], rows: int) -> list[str]:
    """The costliest, each with its reason. Those of repeated layers share a row.

    Where some time is hidden, a first column has the time that is not.
    """
    some_is_hidden = is_partly_hidden(sum(c.seconds for c in collectives), sum(c.exposed_seconds for c in collectives))
    groups = group_by_layer(collectives)
    shown = [group.total for group in groups[:rows]]
    headings = ["time>", "bytes>", "count>", "collective", "over", "at"]
    cells = [
        [format_seconds(c.seconds), format_bytes(c.bytes), c.trips, c.kind, "*".join(c.axes), file_and_line(c.source)]
        for c in shown
    ]
    if some_is_hidden:
        headings.insert(0, "exposed>")
        cells = [[format_seconds(c.exposed_seconds), *row] for c, row in zip(shown, cells, strict=True)]
    head, *body = table(headings, cells).split("\n")
    lines = [f"  {head}"]
    for line, collective in zip(body, shown, strict=True):
        lines += [f"  {line}", _wrap(collective.reason, 6)]
    rest = [collectives[i] for group in groups[rows:] for i in group.positions]
    if rest:
        spent = format_seconds(sum(c.seconds for c in rest))
        if some_is_hidden:
            spent += f" ({format_seconds(sum(c.exposed_seconds for c in rest))} exposed)"
        spent += f" and {format_bytes(sum(c.bytes for c in rest))}"
        lines.append(f"  and {sum(c.trips for c in rest):,} more, with {spent}")
    return lines


def held_rows(alive: Sequence[Held], rows: int) -> list[str]:
    """The largest, and one row for all others, so that the figures add up to the peak."""
    shown = list(alive)
    if len(alive) > rows + 1:
        shown[rows:] = [Held(sum(held.bytes for held in alive[rows:]), f"in {len(alive) - rows:,} more rows")]
    return [_wrap(held.what, 12, bullet=f"  {format_bytes(held.bytes):>8}  ") for held in shown]


def describe_rewrites(rewrites: Sequence[Rewrite]) -> str:
    """Such as "recomputed, in 4 to 16 blocks". Empty if nothing was rewritten."""
    words = ["recomputed"] if any(rewrite.recomputed for rewrite in rewrites) else []
    counts = sorted({rewrite.blocks for rewrite in rewrites} - {1})
    if len(counts) == 1:
        words.append(f"in {counts[0]:,} blocks")
    elif counts:
        words.append(f"in {counts[0]:,} to {counts[-1]:,} blocks")
    return ", ".join(words)


def rewrite_totals(rewrites: Sequence[Rewrite]) -> list[str]:
    """One line, or none if nothing was rewritten."""
    how = describe_rewrites(rewrites)
    if not how:
        return []
    saved = format_bytes(sum(rewrite.bytes for rewrite in rewrites))
    paid = format_seconds(max(sum(rewrite.seconds for rewrite in rewrites), 0))
    return [f"Rewritten to fit ({how}): that saves about {saved} a device, and adds {paid} of compute."]


def _rewrite_section(rewrites: Sequence[Rewrite], rows: int) -> list[str]:
    """The lines that save most, and one row for all others, so that the figures add up."""
    shown = [rewrite for rewrite in rewrites if describe_rewrites([rewrite])][:rows]
    groups = [(file_and_line(rewrite.source), [rewrite]) for rewrite in shown]
    groups.append((OTHER_LINES, list(rewrites[len(shown) :])))
    cells = []
    for place, group in groups:
        saved = format_bytes(sum(rewrite.bytes for rewrite in group))
        paid = format_seconds(sum(rewrite.seconds for rewrite in group))
        cells.append((saved, paid, place, describe_rewrites(group)))
    lines = table(["saves>", "takes>", "at", "how"], cells).split("\n")
    return ["Rewritten to fit", *(f"  {line}" for line in lines)]


def _fallback_section(fallbacks: Sequence[Fallback], rows: int) -> list[str]:
    texts = [f"{fallback.op} at {file_and_line(fallback.source)}" for fallback in fallbacks]
    return _listing("Fallbacks: every device runs all of these", texts, rows)


def _missing_strategies(collectives: Sequence[Collective]) -> list[str]:
    """The clauses that name an op which cannot take what was gathered for it, however little that cost."""
    gathers = [c for c in collectives if c.kind == "all_gather" and NO_STRATEGY in c.reason]
    return [group.total.reason.rpartition("; ")[2] for group in group_by_layer(gathers)]


def _listing(title: str, texts: Sequence[str], rows: int) -> list[str]:
    distinct = list(dict.fromkeys(texts))
    lines = [title, *(_wrap(text, 2) for text in distinct[:rows])]
    if len(distinct) > rows:
        lines.append(f"  and {len(distinct) - rows} more")
    return lines


def describe_advice(advice: Advice) -> str:
    saving = format_seconds(advice.seconds)
    if advice.bytes > 0:
        saving += f" and {format_bytes(advice.bytes)}"
    return f"To save {saving}, {advice.text}."


def _advice_section(advice: Sequence[Advice]) -> list[str]:
    if not advice:
        return [NO_ADVICE]
    return ["Advice", *(_wrap(describe_advice(item), 4, bullet="  - ") for item in advice[:_ADVICE_ROWS])]


def explain(
    heading: Sequence[str],
    collectives: Sequence[Collective],
    alive: Sequence[Held],
    rewrites: Sequence[Rewrite],
    fallbacks: Sequence[Fallback],
    advice: Sequence[Advice] | None,
    rows: int,
) -> Text:
    """`advice` is None if none was looked for."""
    sections = [
        list(map(printable, heading)),
        ["Costliest collectives", *collective_rows(collectives, rows)] if collectives else ["Nothing moves."],
        ["Alive at the memory peak", *held_rows(alive, max(rows - 2, 1))],
    ]
    if describe_rewrites(rewrites):
        sections.append(_rewrite_section(rewrites, rows))
    if fallbacks:
        sections.append(_fallback_section(fallbacks, rows))
    if missing := _missing_strategies(collectives):
        sections.append(_listing("Gathered for want of a strategy", missing, rows))
    if advice is not None:
        sections.append(_advice_section(advice))
    return Text("\n\n".join("\n".join(section) for section in sections))
