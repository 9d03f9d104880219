"""Run the solver on a contest's problem until the time is up, or the answer is proved the best."""

from __future__ import annotations

import sys
import time
from itertools import chain
from typing import Any

from shardwright.cli.contest import Instance
from shardwright.core.errors import ShardingError
from shardwright.core.solver.limited import Search
from shardwright.core.system import files, interrupts
from shardwright.core.system.collector import without_collection

_LEAST_STEPS = 12  # Until something fits, so many are taken even if the time is up.


def run(file: str, seconds: float) -> dict[str, Any]:
    start = time.monotonic()

    def say(text: str) -> None:
        print(f"{time.monotonic() - start:6.1f} s  {text}", file=sys.stderr, flush=True)

    with without_collection():
        instance = Instance(files.read(file), "<stdin>" if file == "-" else file)
        say(f"{len(instance.costs):,} nodes, {len(instance.pairs):,} edges")
        if not instance.costs:
            return {"strategies": [], "cost": 0, "bound": 0, "peak": 0}
        seconds -= (time.monotonic() - start) / 3  # Pricing the answer and freeing the input take time too.
        search, shown, last = Search(instance.problem), None, time.monotonic()
    steps = iter(search)
    first = next(steps)  # It may compile for long. Ctrl-C ends the command until then, and only the search afterwards.
    with interrupts.noted() as pressed:
        for step, best in enumerate(chain([first], steps), 1):
            if best.rank != shown:
                found = (
                    f"cost {instance.floor + round(best.cost):,}"
                    if best.fits
                    else f"{best.rank[1]:,.0f} over the limit"
                )
                say(f"{found}; bound {instance.floor + int(search.bound):,}")
            shown, took, last = best.rank, time.monotonic() - last, time.monotonic()
            is_late = last + took - start > seconds and (best.fits or step >= _LEAST_STEPS)
            if search.is_within(1e-9) or is_late or pressed.is_set():
                break
    solution = search.solution()
    cost, peak = instance.price(solution.labels), instance.peak(solution.labels)
    if instance.limit is not None and peak > instance.limit:
        raise ShardingError(
            f"No strategies were found that fit the limit of {instance.limit:,}; the least peak found is {peak:,}. "
            "Raise the limit, or give more --seconds."
        )
    bound = min(instance.floor + int(solution.bound), cost)
    say(f"cost {cost:,}, at most {1 - bound / cost if cost else 0:.2%} above the best; peak {peak:,}")
    return {"strategies": solution.labels, "cost": cost, "bound": bound, "peak": peak}
