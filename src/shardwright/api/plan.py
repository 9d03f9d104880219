"""A plan: the per-device program, its boundary, what it costs and why."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from shardwright.api.advice import advise
from shardwright.api.caller import Caller
from shardwright.api.expect import failures
from shardwright.api.planned import Planned
from shardwright.api.stored import Stored, packed, unpacked
from shardwright.core.errors import ShardingError
from shardwright.core.ir.types import DTYPES
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Mesh
from shardwright.core.system import files
from shardwright.jax_runtime.arrays import raw
from shardwright.jax_runtime.convention import Holding
from shardwright.jax_runtime.embed import Runner, as_named
from shardwright.jax_runtime.uneven import is_uneven
from shardwright.report import explain, page
from shardwright.report.facts import Advice, Collective, Cost, Fallback


class Plan:
    """Made by `sw.partition`, `sw.jit(...).plan`, `sw.search` and `sw.load`."""

    def __init__(self, body: Planned | Stored, caller: Caller, again: Callable[[], Planned] | None = None) -> None:
        """A plan from the cache can be planned `again`, for what a file does not keep."""
        self._body, self._caller, self._again, self._settings = body, caller, again, body.settings

    @property
    def mesh(self) -> Mesh:
        return self._settings.mesh

    @property
    def platform(self) -> str:
        return self._settings.platform

    @property
    def in_shardings(self) -> Any:
        """Shaped like the tuple of arguments. Leaves are `NamedSharding`s, or `sw.Sharding`s where JAX has none."""
        return self._boundary(self._body)[0]

    @property
    def out_shardings(self) -> Any:
        """As `in_shardings`, shaped like the result."""
        return self._boundary(self._body)[1]

    def _boundary(self, body: Planned | Stored) -> tuple[Any, Any]:
        convention = self._caller.convention
        ins = [self._shown(port, convention.ins.get(i, Holding())) for i, port in enumerate(body.ins)]
        outs = [self._shown(port, convention.outs.get(i, Holding())) for i, port in enumerate(body.outs)]
        return self._caller.in_tree(ins[len(self._caller.constants) :]), self._caller.out_tree(outs)

    def _shown(self, port: Port, holding: Holding) -> Any:
        return as_named(port, holding, self._settings.shown_mesh) or port.sharding

    @property
    def cost(self) -> Cost:
        return self._body.cost

    @property
    def collectives(self) -> list[Collective]:
        """In the program's order. Of a conditional's branches, only the costliest is listed."""
        return self._body.collectives

    @property
    def fallbacks(self) -> list[Fallback]:
        return list(self._body.fallbacks)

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

    def _heading(self) -> list[str]:
        name = self._body.name.removeprefix("jit_")
        return [
            f"{name} on {self.mesh}, for {self.platform}",
            *explain.totals(self.cost, self.collectives, self._settings.options.memory_limit),
        ]

    def explain(self, *, rows: int = 5, advice: bool = True) -> str:
        """One screen: totals, the `rows` costliest collectives and why, the memory peak, fallbacks and advice."""
        advised = self.advice() if advice and self._can_plan_again else None
        return explain.explain(self._heading(), self.collectives, self._body.alive, self.fallbacks, advised, rows)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file that needs no network."""
        files.write(path, self._page().encode(errors="replace"))

    def _page(self) -> str:
        return page.page(self._heading(), self.mesh, self.collectives, self.fallbacks, self._body.details)

    def _repr_html_(self) -> str:
        return page.framed(self._page())

    def expect(
        self,
        *,
        bytes: float | str | None = None,
        memory: float | str | None = None,
        collectives: int | None = None,
        never: str | Iterable[str] = (),
    ) -> None:
        """Raise an `AssertionError` that shows the offenders, unless the plan keeps to these upper limits.

        `never` names kinds of collective, as in "all_to_all", "all_gather over model" or "any over data".
        """
        if found := list(failures(self._body, bytes, memory, collectives, never)):
            raise AssertionError("\n".join(found))

    def stablehlo(self) -> str:
        """The module that every device runs. Its arguments and results are tiles."""
        return self._body.text(True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `sw.load`, whole or not at all. It holds the arrays that the function closed over."""
        files.write(path, packed(self._body, self._caller))

    @property
    def _runner(self) -> Runner:
        """Threads that ask together get the same one, and so compile once."""
        return vars(self).get("_shared") or vars(self).setdefault("_shared", self._runner_on(self._settings.devices))

    def _runner_on(self, devices: Any) -> Runner:
        body, convention = self._body, self._caller.convention
        text, unused = partial(body.text, False), () if convention.keep_unused else body.unused
        return Runner(body.name, text, devices, self.platform, body.ins, body.outs, body.donated, convention, unused)

    def run(self, *arrays: Any) -> list[Any]:
        """Run on whole arrays, one for each leaf of the arguments. Returns the leaves of the result."""
        ports, given = self._body.ins[len(self._caller.constants) :], raw(arrays)
        if len(given) != len(ports):
            raise ShardingError(f"The plan takes {len(ports)} arrays and got {len(given)}. Pass each leaf, in order.")
        for i, (array, (type, _)) in enumerate(zip(given, ports, strict=True)):
            dtype = array.dtype if hasattr(array, "dtype") else np.asarray(array).dtype
            if type.is_tensor and jax.dtypes.canonicalize_dtype(DTYPES[type.dtype]) != DTYPES[type.dtype]:
                raise ShardingError(
                    f'Argument {i} is {type}. Call jax.config.update("jax_enable_x64", True) to pass it.'
                )
            if np.shape(array) != type.shape or jax.dtypes.canonicalize_dtype(dtype) != DTYPES.get(type.dtype, dtype):
                raise ShardingError(
                    f"Argument {i} is {dtype}{list(np.shape(array))}, but the plan is for {type}. Plan again for it."
                )
        given = [*raw(self._caller.constants), *given]
        traced = any(isinstance(x._held if is_uneven(x) else x, jax.core.Tracer) for x in given)
        return list(self._runner.run(self._runner.place(given), traced))

    def __repr__(self) -> str:
        moved = f"{len(self.collectives)} collectives, {self.cost.bytes:,.0f} bytes"
        return f"Plan({self.mesh}: {moved}, {self.cost.seconds * 1e3:.3g} ms modelled)"


def load(path: str | os.PathLike[str], *, mesh: jax.sharding.Mesh | None = None) -> Plan:
    """Read what `Plan.save` wrote. It runs on `mesh`, or else on the first of `jax.devices()`.

    A plan is a program: load only files that you would run.
    """
    return Plan(*unpacked(files.read(os.fspath(path)), os.fspath(path), mesh))
