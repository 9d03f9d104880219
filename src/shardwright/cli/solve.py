"""Run the solver on a contest's problem until the time is up, or the answer is proved the best."""

from __future__ import annotations

import itertools
import sys
import time
from typing import TypedDict

from shardwright.cli.contest import Instance
from shardwright.core.errors import ShardingError
from shardwright.core.solver import Solution
from shardwright.core.solver.limited import LimitedSearch
from shardwright.core.system import files, interrupts
from shardwright.core.system.collector import without_collection

_LEAST_STEPS = 12  # Until something fits, so many are taken even if the time is up.
_PROVED = 1e-9  # A gap to the bound of this share of the cost is only rounding.


class Answer(TypedDict):
    """What the command prints as JSON. No strategies that fit cost less than `bound`."""

    strategies: list[int]
    cost: int
    bound: int
    peak: int


class _Progress:
    """Prints lines on standard error, each with the time since the command began."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def say(self, text: str) -> None:
        print(f"{self.elapsed():6.1f} s  {text}", file=sys.stderr, flush=True)


def run(file: str, seconds: float) -> Answer:
    """Read the problem in `file` and solve it, in about `seconds` in all."""
    progress = _Progress()
    with without_collection():
        instance = Instance(files.read(file), "<stdin>" if file == "-" else file)
        problem = instance.problem
        progress.say(f"{len(problem.nodes):,} nodes, {len(problem.edges):,} edges")
        if not problem.nodes:
            return Answer(strategies=[], cost=0, bound=0, peak=0)
        # Pricing the answer and freeing the input take time too, in proportion to reading it.
        deadline = seconds - progress.elapsed() / 3
        search = LimitedSearch(problem)
    _search_until(deadline, search, instance.floor, progress)

    answer = _exact_answer(instance, search.solution())
    gap = 1 - answer["bound"] / answer["cost"] if answer["cost"] else 0
    progress.say(f"cost {answer['cost']:,}, at most {gap:.2%} above the best; peak {answer['peak']:,}")
    return answer


def _search_until(deadline: float, search: LimitedSearch, floor: int, progress: _Progress) -> None:
    """Take steps while another would end in time, and report each gain. `floor` is added to the costs shown."""
    step_start = progress.elapsed()
    search.step()  # It may compile for long. Ctrl-C ends the command until then, and only the search afterwards.
    shown = None
    with interrupts.noted() as interrupted:
        for steps_taken in itertools.count(1):
            if search.best.score != shown:
                shown = search.best.score
                progress.say(_describe(search, floor))
            now = progress.elapsed()
            next_end = now + (now - step_start)
            is_late = next_end > deadline and (search.best.fits or steps_taken >= _LEAST_STEPS)
            if search.is_within(_PROVED) or is_late or interrupted.is_set():
                break
            step_start = now
            search.step()


def _describe(search: LimitedSearch, floor: int) -> str:
    best = search.best
    found = f"cost {floor + round(best.cost):,}" if best.fits else f"{best.score.overflow:,.0f} over the limit"
    return f"{found}; bound {floor + int(search.bound):,}"


def _exact_answer(instance: Instance, solution: Solution) -> Answer:
    """Price the solution in the file's integers, and refuse it if it does not fit."""
    peak = instance.peak(solution.labels)
    if instance.limit is not None and peak > instance.limit:
        raise ShardingError(
            f"No strategies were found that fit the limit of {instance.limit:,}; the least peak found is {peak:,}. "
            "Raise the limit, or give more --seconds."
        )
    cost = instance.price(solution.labels)
    bound = min(instance.floor + int(solution.bound), cost)
    return Answer(strategies=solution.labels, cost=cost, bound=bound, peak=peak)
