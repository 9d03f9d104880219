"""A plan: the per-device program, its boundary, and what it costs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from shardwright.errors import ShardingError
from shardwright.formats.write import write
from shardwright.ir import Program, Source
from shardwright.ir.types import DTYPES
from shardwright.planner.choices import Choices, Picks
from shardwright.planner.cost import Work, work_of
from shardwright.planner.memory import Profile, profile
from shardwright.report.names import title
from shardwright.runtime.embed import Port, Runner, is_plain
from shardwright.sharding import Mesh

if TYPE_CHECKING:
    from shardwright.api.pipeline import Job


@dataclass(frozen=True)
class Cost:
    """One call on the busiest device. `seconds` and `peak_memory` are modelled; `bytes` are those that it receives.

    `gap` is the share of its cost by which the search may have missed the best plan that it could have found, by the
    solver's lower bound. It is None after propagation.
    """

    seconds: float
    bytes: float
    flops: float
    peak_memory: float
    gap: float | None


@dataclass(frozen=True)
class Collective:
    """`bytes` and the modelled `seconds` are those of the busiest device, over all `trips`."""

    kind: str
    axes: tuple[str, ...]
    bytes: float
    seconds: float
    trips: int
    source: Source


@dataclass(frozen=True)
class Fallback:
    """An op without a rule. Every device gathers its operands and runs all of it."""

    op: str
    source: Source

    def __str__(self) -> str:
        return f"{self.source}: {self.op} has no sharding rule, so every device gathers its operands and runs all of it"


class Held(NamedTuple):
    bytes: float
    what: str


class Plan:
    """Made by `sw.partition` and by `sw.jit(...).plan`."""

    def __init__(
        self, program: Program, job: Job, picks: Picks, chosen: Choices, ins: list[Port], outs: list[Port]
    ) -> None:
        self._program, self._job, self._choices, self._ins, self._outs = program, job, chosen, ins, outs
        self._picks, self._names = picks, job.names
        self._settings, self._donated, self.fallbacks = job.settings, job.donated, list(job.fallbacks)
        # `jit` replaces these: its program also takes what the function closed over, and its boundary is trees.
        self._constants: list[Any] = []
        self._in_tree: Callable[[list[Any]], Any] = tuple
        self._out_tree: Callable[[list[Any]], Any] = tuple

    @property
    def mesh(self) -> Mesh:
        return self._settings.mesh

    @property
    def platform(self) -> str:
        return self._settings.platform

    @property
    def in_shardings(self) -> Any:
        """Shaped like the tuple of arguments. Leaves are `NamedSharding`s, or `sw.Sharding`s where JAX has none."""
        return self._in_tree(list(map(self._shown, self._ins[len(self._constants) :])))

    @property
    def out_shardings(self) -> Any:
        """As `in_shardings`, shaped like the result."""
        return self._out_tree(list(map(self._shown, self._outs)))

    def _shown(self, port: Port) -> Any:
        type, sharding = port
        plain = is_plain(type, sharding) and all(axis.size == axis.full for axis in sharding.axes)
        return sharding.to_named(self._settings.shown_mesh) if plain else sharding

    @cached_property
    def _work(self) -> list[Work]:
        return list(work_of(self._program.body, self._settings.hardware))

    @cached_property
    def _profile(self) -> Profile:
        return profile(self._program.body, self._job.graph.ties)

    @cached_property
    def _alive(self) -> list[Held]:
        """What is held at the peak, largest first, with the like values of repeated layers in one row."""
        names, groups = dict(zip(self._program.body.args, self._names[0], strict=True)), defaultdict(list)
        for value, op in self._profile.alive:
            what = f"{title(op)} at {op.location()}" if op else names[value]
            groups[what if op else re.sub(r"\[\d+\]", "[*]", what), value.type].append(what)
        rows = [
            Held(len(whats) * type.bytes, f"{len(whats)} x {type}: {what}" if whats[1:] else f"{type}: {whats[0]}")
            for (what, type), whats in groups.items()
        ]
        return sorted(rows, key=lambda row: -row.bytes)

    @cached_property
    def cost(self) -> Cost:
        return Cost(
            seconds=sum(work.seconds(self._settings.hardware) for work in self._work),
            bytes=sum(work.trips * work.received for work in self._work),
            flops=sum(work.trips * work.flops for work in self._work),
            peak_memory=self._profile.peak,
            gap=self._picks.gap,
        )

    @cached_property
    def collectives(self) -> list[Collective]:
        """In the program's order. Of a conditional's branches, only the costliest is listed."""
        return [
            Collective(
                kind=work.kind,
                axes=tuple(a.name if a.size == a.full else str(a) for a in work.axes),
                bytes=work.trips * work.received,
                seconds=work.seconds(self._settings.hardware),
                trips=work.trips,
                source=work.op.location(),
            )
            for work in self._work
            if work.kind
        ]

    def stablehlo(self) -> str:
        """The module that every device runs. Its arguments and results are tiles."""
        return write(self._program, self.mesh, ([s for _, s in self._ins], [s for _, s in self._outs]))

    @cached_property
    def _runner(self) -> Runner:
        return Runner(
            self._program, self.mesh, self._settings.devices, self.platform, self._ins, self._outs, self._donated
        )

    def run(self, *arrays: Any) -> list[Any]:
        """Run on whole arrays, one for each leaf of the arguments. Returns the leaves of the result."""
        ports = self._ins[len(self._constants) :]
        if len(arrays) != len(ports):
            raise ShardingError(f"The plan takes {len(ports)} arrays and got {len(arrays)}. Pass each leaf, in order.")
        for i, (array, (type, _)) in enumerate(zip(arrays, ports, strict=True)):
            dtype = array.dtype if hasattr(array, "dtype") else np.asarray(array).dtype
            wide = type.is_tensor and jax.dtypes.canonicalize_dtype(DTYPES[type.dtype]) != DTYPES[type.dtype]
            if wide:
                raise ShardingError(
                    f'Argument {i} is {type}. Call jax.config.update("jax_enable_x64", True) to pass it.'
                )
            if np.shape(array) != type.shape or jax.dtypes.canonicalize_dtype(dtype) != DTYPES.get(type.dtype, dtype):
                raise ShardingError(
                    f"Argument {i} is {dtype}{list(np.shape(array))}, but the plan is for {type}. Plan again for it."
                )
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves([self._constants, arrays]))
        return list(self._runner.run(self._runner.place([*self._constants, *arrays]), traced))

    def __repr__(self) -> str:
        moved = f"{len(self.collectives)} collectives, {self.cost.bytes:,.0f} bytes"
        return f"Plan({self.mesh}: {moved}, {self.cost.seconds * 1e3:.3g} ms modelled)"
