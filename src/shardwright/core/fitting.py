"""Run the driver on a program as it is written; and if that does not fit, on rewrites of it that hold less."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller

from shardwright.core.compilation import Compilation, OverLimit
from shardwright.core.compile import Driver, Observer
from shardwright.core.fit.fitter import Fitter, Proposal
from shardwright.core.ir import Op
from shardwright.core.job import Job
from shardwright.core.rules.builder import padded_tile_type
from shardwright.core.sharding import count
from shardwright.core.with_rings import compile_with_rings

# The shares of what the arguments leave of the limit that evenly spread values may take, in the order of trying. A
# smaller one means more recomputation, but lets the search keep weights gathered.
_ROOM_SHARES = (0.88, 0.7, 0.5, 0.3)

# What a plan holds may be this much less than an even spread, since the estimate fuses more in a per-device program.
_HOPELESS = 1.2


def compile_to_fit(job: Job, observer: Observer | None = None) -> Compilation:
    """The quickest per-device program that was found to fit the memory limit. One that fits as written is kept."""
    observer = observer or Observer()
    with_rings = partial(Driver, observer=Quiet(observer, "with rings"))
    return compile_with_rings(Driver(job, observer), partial(fit, observer=observer), with_rings)


def fit(
    driver: Driver,
    observer: Observer,
    compile: Callable[[Driver], Compilation] = methodcaller("compile"),
    fitter: Callable[..., Fitter] = Fitter,
) -> Compilation:
    """For a driver's program. Pipelines have their own ways to `compile` a rewritten program, and to propose one."""
    options = driver.job.options
    if options.memory_limit is None or not driver.job.dialect.fit_builder or not any(options.allowed):
        return compile(driver)
    return _Fitting(driver, options.memory_limit, observer, compile, fitter).compile()


class Quiet(Observer):
    """The fallbacks were announced for the program as it is written."""

    def __init__(self, observer: Observer, doing: str) -> None:
        self._observer = observer
        self._doing = doing

    def on_progress(self, doing: str) -> None:
        self._observer.on_progress(f"{self._doing}: {doing}")

    def on_fallbacks(self, ops: Sequence[Op]) -> None:
        pass


class _Fitting:
    def __init__(
        self,
        driver: Driver,
        limit: float,
        observer: Observer,
        compile: Callable[[Driver], Compilation],
        fitter: Callable[..., Fitter],
    ) -> None:
        job = driver.job
        assert job.dialect.fit_builder
        self._driver = driver
        self._job = job
        self._limit = limit
        self._observer = observer
        self._available = limit - self._argument_bytes()
        machine = job.options.machine
        self._aimed_at = self._available / (1 + machine.target.memory_slack)  # by rewritten programs
        body = job.program.body
        builder = job.dialect.fit_builder()
        promised = [promise.sharding for promise in job.boundary.arguments]
        self._fitter = fitter(
            body, promised, driver.graph.residence, machine, job.options.allowed, builder, job.block_tiles
        )
        self._compile = compile
        self._attempts: list[Compilation] = []

    def compile(self) -> Compilation:
        is_hopeless = self._fitter.held(self._job.program.body) > _HOPELESS * self._available > 0
        if not is_hopeless and self._attempt(self._driver) and self._leaves_slack(self._attempts[0]):
            return self._attempts[0]
        fitting: list[Compilation] = []
        for proposal in () if self._is_out_of_reach else self._proposals():
            if self._attempt(self._driver_for(proposal)):
                latest = self._attempts[-1]
                gains = not fitting or latest.timeline.seconds < min(other.timeline.seconds for other in fitting)
                fitting.append(latest)
                if self._driver.graph.is_large or not gains:
                    break
            elif self._is_out_of_reach:
                break
        if fitting:
            return self._under_the_limit(min(fitting, key=lambda attempt: attempt.timeline.seconds))
        if is_hopeless and not self._is_out_of_reach and self._attempt(self._driver):
            return self._attempts[-1]
        closest = self._under_the_limit(min(self._attempts, key=lambda attempt: attempt.peak_memory))
        if closest.peak_memory > self._limit:
            raise OverLimit(closest)
        return closest

    @property
    def _is_out_of_reach(self) -> bool:
        """A program that holds less than the last one would be slower still."""
        return bool(self._attempts) and self._attempts[-1].is_out_of_reach

    def _leaves_slack(self, compilation: Compilation) -> bool:
        """A program with rings is a rewritten one too."""
        return self._job.unfitted is None or compilation.peak_memory <= self._limit - self._available + self._aimed_at

    def _under_the_limit(self, compilation: Compilation) -> Compilation:
        """With the user's own options again."""
        return replace(compilation, job=replace(compilation.job, options=self._job.options))

    def _attempt(self, driver: Driver) -> bool:
        try:
            self._attempts.append(self._compile(driver))
        except OverLimit as error:
            self._attempts.append(error.closest)
            return False
        return True

    def _proposals(self) -> Iterator[Proposal]:
        """Each holds less than the one before."""
        least_held = self._fitter.held(self._job.program.body)
        for share in _ROOM_SHARES if self._available > 0 else ():
            self._observer.on_progress("choosing what to compute again, and what to run in blocks")
            proposal = self._fitter.best(share * self._aimed_at, (1 - share) * self._aimed_at)
            if proposal.held < least_held:
                least_held = proposal.held
                yield proposal
            if not proposal.fits:
                return

    def _driver_for(self, proposal: Proposal) -> Driver:
        job = self._job
        program = job.program.with_body(self._fitter.finished(proposal))
        options = replace(job.options, memory_limit=self._limit - self._available + self._aimed_at)
        fitted = replace(job, program=program, options=options, unfitted=job.unfitted or job.program)
        return Driver(fitted, Quiet(self._observer, "with less memory"))

    def _argument_bytes(self) -> float:
        """On one device, if what the promises leave open is split over all the other axes."""
        job = self._job
        total = 0.0
        for i, (arg, promise) in enumerate(zip(job.program.body.args, job.boundary.arguments, strict=True)):
            more_tiles = promise.sharding.mesh.size / count(promise.sharding.axes) if promise.open else 1
            total += (
                0
                if i in job.boundary.host_arguments
                else padded_tile_type(arg.type, promise.sharding).bytes / more_tiles
            )
        return total
