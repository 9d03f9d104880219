"""A plan on one screen of text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from shardwright.report.facts import Advice, Collective, Cost, Fallback, Held, folded, pattern
from shardwright.report.reasons import place
from shardwright.report.tables import printable, table
from shardwright.report.units import duration, size

_WIDTH = 118


class Text(str):
    """Text that shows as it prints, in a notebook or at a prompt too."""

    def __repr__(self) -> str:
        return str(self)


def _wrapped(text: str, indent: int, first: str = "") -> str:
    pad = " " * indent
    return textwrap.fill(
        printable(text), _WIDTH, initial_indent=first or pad, subsequent_indent=pad, break_on_hyphens=False
    )


def totals(cost: Cost, collectives: Sequence[Collective], limit: float | None) -> list[str]:
    talking, count = sum(c.seconds for c in collectives), sum(c.trips for c in collectives)
    gap = "" if cost.gap is None else f" The search ended within {cost.gap:.1%} of its lower bound."
    return [
        f"Modelled time {duration(cost.seconds)}, of which {duration(talking)} in {count:,} collectives.{gap}",
        f"Each device receives {size(cost.bytes)}, and holds {size(cost.peak_memory)} at the peak"
        + (f" (limit {size(limit)})." if limit else "."),
    ]


def collective_rows(collectives: list[Collective], rows: int) -> list[str]:
    """The costliest, each with its reason. Those of repeated layers share a row."""
    groups = [[collectives[i] for i in group] for group in folded(collectives)]
    cells = [
        (
            duration(sum(c.seconds for c in g)),
            size(sum(c.bytes for c in g)),
            sum(c.trips for c in g),
            g[0].kind,
            "*".join(g[0].axes),
            place(g[0].source),
        )
        for g in groups[:rows]
    ]
    head, *body = table(["time>", "bytes>", "count>", "collective", "over", "at"], cells).split("\n")
    lines = [f"  {head}"]
    for line, group in zip(body, groups, strict=False):
        reasons = {c.reason for c in group}
        lines += [f"  {line}", _wrapped(pattern(group[0].reason) if len(reasons) > 1 else group[0].reason, 6)]
    if rest := [c for group in groups[rows:] for c in group]:
        spent = f"{duration(sum(c.seconds for c in rest))} and {size(sum(c.bytes for c in rest))}"
        lines.append(f"  and {sum(c.trips for c in rest):,} more, with {spent}")
    return lines


def held_rows(alive: Sequence[Held], rows: int) -> list[str]:
    return [f"  {size(held.bytes):>8}  {printable(held.what)}" for held in alive[:rows]]


def explain(
    heading: Sequence[str],
    collectives: list[Collective],
    alive: Sequence[Held],
    fallbacks: Sequence[Fallback],
    advice: Sequence[Advice] | None,
    rows: int,
) -> Text:
    lines = [*map(printable, heading), ""]
    lines += ["Costliest collectives", *collective_rows(collectives, rows)] if collectives else ["Nothing moves."]
    lines += ["", "Alive at the memory peak", *held_rows(alive, max(rows - 2, 1))]
    if distinct := list(dict.fromkeys(f"{f.op} at {place(f.source)}" for f in fallbacks)):
        lines += ["", "Fallbacks: every device runs all of these", *(_wrapped(text, 2) for text in distinct[:rows])]
        lines += [f"  and {len(distinct) - rows} more"] * (len(distinct) > rows)
    if advice is not None:
        lines += ["", "Advice" if advice else "No advice: no single change that was tried saves 1%."]
        for item in advice[:3]:
            moved = f" and {size(item.bytes)}" if item.bytes > 0 else ""
            lines.append(_wrapped(f"To save {duration(item.seconds)}{moved}, {item.text}.", 4, "  - "))
    return Text("\n".join(lines))
