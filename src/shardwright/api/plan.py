"""A plan: the per-device program, its boundary, what it costs and why."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from shardwright.api.advice import advise
from shardwright.api.boundary import PyTree
from shardwright.api.caller import Caller
from shardwright.api.expect import describe_failures
from shardwright.api.planned import Planned
from shardwright.api.stored import Stored, pack_plan, unpack_plan
from shardwright.api.tradeoff import plan_tradeoff
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Type
from shardwright.core.ir.types import DTYPES
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Mesh
from shardwright.core.system import files
from shardwright.jax_runtime.arrays import to_tensors
from shardwright.jax_runtime.convention import Holding
from shardwright.jax_runtime.runner import DeviceProgram, Runner, named_sharding_of
from shardwright.jax_runtime.uneven import UnevenArray, stored_array
from shardwright.report import explain, page
from shardwright.report.facts import Advice, Collective, Cost, Fallback, Pipeline, Rewrite
from shardwright.report.names import brief_mesh
from shardwright.report.page.data import Contents, TradeoffPoint
from shardwright.report.pipelines import describe_stages, pipeline_totals
from shardwright.report.trace import chrome_trace
from shardwright.report.units import format_bytes, format_count, format_seconds
from shardwright.stablehlo.reader.parse import verified

# Advice plans again six times. With more arguments and collectives than this, a report would keep its user waiting.
_MAX_ADVISED_SIZE = 500


class Plan:
    """How a program is split over a mesh: the program that each device runs, what that costs, and why.

    `sw.jit(...).plan`, `sw.partition`, `sw.search` and `sw.load` make plans. Only `run` needs the devices.
    """

    def __init__(self, body: Planned | Stored, caller: Caller, again: Callable[[], Planned] | None = None) -> None:
        """A plan from the cache can be planned `again`, for what a file does not keep."""
        self._body = body
        self._caller = caller
        self._again = again
        self._settings = body.settings
        self._tradeoffs: dict[int, list[Plan]] = {}  # by the number of points asked for

    @property
    def mesh(self) -> Mesh:
        """The mesh that the plan is for."""
        return self._settings.mesh

    @property
    def platform(self) -> str:
        """What the program is lowered for, such as "cpu", "cuda" or "tpu"."""
        return self._settings.platform

    @property
    def in_shardings(self) -> PyTree:
        """How the arguments are split, in a tree like the tuple of them.

        Leaves are `NamedSharding`s, or `sw.Sharding`s where JAX has none.
        """
        ins, _ = self._boundary(self._body)
        return ins

    @property
    def out_shardings(self) -> PyTree:
        """How the result is split, in a tree like it. Leaves are as in `in_shardings`."""
        _, outs = self._boundary(self._body)
        return outs

    def _boundary(self, body: Planned | Stored) -> tuple[PyTree, PyTree]:
        """The in and out shardings of this plan, or of another for the same function, as users see them."""
        caller = self._caller
        ins = self._user_shardings(body.ins, caller.convention.ins)
        outs = self._user_shardings(body.outs, caller.convention.outs)
        return caller.in_tree(ins[len(caller.constants) :]), caller.out_tree(outs)

    def _user_shardings(self, ports: Sequence[Port], holdings: Mapping[int, Holding]) -> list[object]:
        mesh = self._settings.shown_mesh
        return [
            named_sharding_of(port, holdings.get(i, Holding()), mesh) or port.sharding for i, port in enumerate(ports)
        ]

    @property
    def cost(self) -> Cost:
        """The modelled time, traffic and memory of one call."""
        return self._body.cost

    @property
    def collectives(self) -> list[Collective]:
        """All communication, in the program's order. Of a conditional's branches, only the costliest is listed."""
        return self._body.collectives

    @property
    def fallbacks(self) -> list[Fallback]:
        """The ops that have no sharding rule, and so are not split."""
        return list(self._body.fallbacks)

    @property
    def rewrites(self) -> list[Rewrite]:
        """The lines that are recomputed or run in blocks so that the program fits, the greatest saving first.

        A last entry, without a source, has what changed at all other lines. A program that fits as written has none.
        """
        return list(self._body.rewrites)

    @property
    def pipelines(self) -> list[Pipeline]:
        """The loops over layers that run in stages, in the program's order. A backward pass is one of its own."""
        return list(self._body.pipelines)

    @property
    def _can_plan_again(self) -> bool:
        return bool(self._again) or isinstance(self._body, Planned)

    @cached_property
    def _planned(self) -> Planned:
        if isinstance(self._body, Planned):
            return self._body
        if not self._again:
            raise ShardingError("A plan from a file cannot be planned again. Ask the plan that was saved.")
        return self._again()

    @cached_property
    def _advice(self) -> list[Advice]:
        return advise(self._planned, self._boundary)

    def advice(self) -> list[Advice]:
        """The changes to constraints and boundary shardings that save most. It plans again up to six times."""
        return list(self._advice)

    def tradeoff(self, points: int = 5) -> list[Plan]:
        """Step time against memory: at most `points` plans, from the quickest to the smallest that was found.

        Each holds less than the one before, and takes longer. It plans again under up to `points` + 7 other limits.
        """
        if isinstance(points, bool) or not isinstance(points, int) or points < 2:
            raise ShardingError(f"points is {points!r}. Give a whole number of 2 or more.")
        if points not in self._tradeoffs:
            self._tradeoffs[points] = [Plan(body, self._caller) for body in plan_tradeoff(self._planned, points)]
        return list(self._tradeoffs[points])

    @property
    def _grid(self) -> Mesh:
        return brief_mesh(self.mesh)

    def _heading(self) -> list[str]:
        name = self._body.name.removeprefix("jit_")
        return [
            f"{name} on {self._grid}, for {self.platform}",
            *explain.totals(self.cost, self.collectives, self._settings.options.memory_limit),
            *pipeline_totals(self.pipelines),
            *explain.rewrite_totals(self.rewrites),
        ]

    def explain(self, *, rows: int = 5, advice: bool = True) -> str:
        """One screen: totals, the `rows` costliest collectives and why, the memory peak, rewrites and advice."""
        advised = self.advice() if advice and self._can_plan_again else None
        return explain.explain(
            self._heading(), self.collectives, self._body.alive, self.rewrites, self.fallbacks, advised, rows
        )

    def report(self, path: str | os.PathLike[str], *, advice: bool | None = None, tradeoff: bool = False) -> None:
        """Write the plan as one HTML page, which needs no network: timeline, collectives, tiles, source and memory.

        Advice plans again, so by default a large plan's page has it only if it has been asked for already.
        The page draws step time against memory with `tradeoff`, or if `Plan.tradeoff` has been called.
        """
        if tradeoff and not self._tradeoffs:
            self.tradeoff()
        if advice is None:
            advice = "_advice" in vars(self) or len(self._body.ins) + len(self.collectives) <= _MAX_ADVISED_SIZE
        advised = self.advice() if advice and self._can_plan_again else None
        files.write(path, self._page(advised).encode(errors="replace"))

    def _page(self, advice: Sequence[Advice] | None) -> str:
        body = self._body
        limit = self._settings.options.memory_limit
        contents = Contents(
            self._heading(),
            self.mesh,
            self.cost,
            limit,
            self.collectives,
            self.fallbacks,
            body.details,
            body.streams,
            advice,
            self.rewrites,
            self.pipelines,
            [TradeoffPoint(plan.cost, plan.rewrites) for plan in max(self._tradeoffs.values(), key=len, default=[])],
        )
        return page.render(contents)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the modelled call as a trace that Perfetto opens, with a track for kernels and one for collectives.

        Loops are unrolled while the trace has at most 100,000 slices. One slice stands for a loop's other trips.
        """
        streams = self._body.streams
        if streams is None:
            raise ShardingError("The plan's file is from an earlier release, which kept no timeline. Plan again.")
        title, *_ = self._heading()
        files.write(path, chrome_trace(title, streams, self.collectives).encode())

    def _repr_html_(self) -> str:
        """Showing a plan never plans again, so it has advice only once that has been asked for."""
        return page.in_iframe(self._page(vars(self).get("_advice")))

    def expect(
        self,
        *,
        bytes: float | str | None = None,
        memory: float | str | None = None,
        collectives: int | None = None,
        never: str | Iterable[str] = (),
    ) -> None:
        """Raise an `AssertionError` that shows the offenders, unless the plan keeps to these upper limits.

        `bytes` limits what a device receives and `memory` what it holds, each as a number or as text such as "2GiB".
        `collectives` limits how many run.
        `never` names kinds of collective, as in "all_to_all", "all_gather over model" or "any over data".
        """
        lines = list(describe_failures(self._body, bytes, memory, collectives, never))
        if lines:
            raise AssertionError("\n".join(lines))

    def stablehlo(self) -> str:
        """The text of the module that every device runs. Its arguments and results are one device's parts."""
        return verified(self._body.text(alone=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `sw.load`, whole or not at all. It holds the arrays that the function closed over."""
        files.write(path, pack_plan(self._body, self._caller))

    @property
    def _runner(self) -> Runner:
        """Threads that ask together get the same one, and so compile once."""
        return vars(self).get("_shared") or vars(self).setdefault("_shared", self._runner_on(self._settings.devices))

    def _runner_on(self, devices: jax.sharding.Mesh | jax.sharding.AbstractMesh) -> Runner:
        body = self._body
        convention = self._caller.convention
        text = partial(body.text, alone=False)
        unused = () if convention.keep_unused else body.unused
        program = DeviceProgram(body.name, text, self.platform, body.ins, body.outs, body.donated, convention, unused)
        return Runner(program, devices)

    def run(self, *arrays: Any) -> list[jax.Array | UnevenArray]:
        """Run on whole arrays, one for each leaf of the arguments. Returns the leaves of the result."""
        constants = self._caller.constants
        ports = self._body.ins[len(constants) :]
        given = to_tensors(arrays)
        if len(given) != len(ports):
            raise ShardingError(f"The plan takes {len(ports)} arrays and got {len(given)}. Pass each leaf, in order.")
        for i, (array, port) in enumerate(zip(given, ports, strict=True)):
            _check_argument(i, array, port.type)
        given = [*to_tensors(constants), *given]
        is_traced = any(isinstance(stored_array(x), jax.core.Tracer) for x in given)
        return list(self._runner.run(self._runner.place(given), is_traced))

    def __repr__(self) -> str:
        moved = f"{format_count(self._body.collective_runs, 'collective')}, {self.cost.bytes:,.0f} bytes"
        time = f"{format_seconds(self.cost.seconds)} modelled"
        if explain.is_partly_hidden(self.cost.transfer_seconds, self.cost.exposed_seconds):
            exposed = format_seconds(self.cost.exposed_seconds)
            time += f", {exposed} of {format_seconds(self.cost.transfer_seconds)} of transfers exposed"
        if stages := describe_stages(self.pipelines):
            time += f"; {stages}"
        if how := explain.describe_rewrites(self.rewrites):
            return f"Plan({self._grid}: {moved}, {time}; {how} to fit in {format_bytes(self.cost.peak_memory)})"
        return f"Plan({self._grid}: {moved}, {time})"


def _check_argument(position: int, array: jax.typing.ArrayLike, type: Type) -> None:
    dtype = array.dtype if hasattr(array, "dtype") else np.asarray(array).dtype
    if type.is_tensor and jax.dtypes.canonicalize_dtype(DTYPES[type.dtype]) != DTYPES[type.dtype]:
        raise ShardingError(
            f'Argument {position} is {type}. Call jax.config.update("jax_enable_x64", True) to pass it.'
        )
    shape = np.shape(array)
    if shape != type.shape or jax.dtypes.canonicalize_dtype(dtype) != DTYPES.get(type.dtype, dtype):
        raise ShardingError(
            f"Argument {position} is {dtype}{list(shape)}, but the plan is for {type}. Plan again for it."
        )


def load(path: str | os.PathLike[str], *, mesh: jax.sharding.Mesh | None = None) -> Plan:
    """Read what `Plan.save` wrote. It runs on `mesh`, or else on the first of `jax.devices()`.

    A plan is a program: load only files that you would run.
    """
    name = os.fspath(path)
    stored, caller = unpack_plan(files.read(name), name, mesh)
    return Plan(stored, caller)
