"""`sw.search`: plan one program on several shapes of mesh, and rank the plans."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from shardwright.api.boundary import AUTO
from shardwright.api.jit import jit
from shardwright.api.plan import Plan
from shardwright.api.planned import DoesNotFit, Planned, plan_job
from shardwright.core.errors import ShardingError
from shardwright.core.reshard.arrangement import primes
from shardwright.core.sharding import Constraint, Mesh
from shardwright.core.system.collector import without_collection
from shardwright.core.target.hardware import Hardware
from shardwright.core.target.hardware_file import find_hardware
from shardwright.report.names import title
from shardwright.report.tables import table
from shardwright.report.units import duration, size


class Ranking(list[Plan]):
    """Plans, the fastest first. It prints as a table, with the meshes on which nothing fitted last."""

    def __init__(self, plans: Iterable[Plan], misfits: dict[Mesh, DoesNotFit]) -> None:
        super().__init__(sorted(plans, key=lambda plan: plan.cost.seconds))
        self._misfits = misfits

    def __repr__(self) -> str:
        rows: list[tuple[object, ...]] = [
            (p.mesh, duration(p.cost.seconds), size(p.cost.peak_memory), size(p.cost.bytes)) for p in self
        ]
        rows += [(mesh, "does not fit", size(error.peak), "") for mesh, error in self._misfits.items()]
        return table(["mesh", "modelled time>", "peak memory>", "receives>"], rows)


def shapes(devices: int, per_host: int | None) -> Iterator[Mesh]:
    """Meshes of up to three axes. Where there are hosts, the last axis lies inside one, on the fast links.

    >>> print(*shapes(32, 8), sep="; ")
    x=4, y=8; x=8, y=4; x=16, y=2; x=2, y=2, z=8
    """
    divisors = {1}
    for prime in primes(devices):
        divisors |= {divisor * prime for divisor in divisors}
    hosts = per_host and devices > per_host
    inner = [d for d in sorted(divisors)[:0:-1] if (not per_host % d if hosts and per_host else d * d <= devices)]
    found: list[tuple[int, ...]] = [(devices,)] * (not hosts or not inner) + [(devices // d, d) for d in inner[:4]]
    if hosts and inner:
        rest = devices // inner[0]
        found += [(rest // d, d, inner[0]) for d in sorted(divisors)[:0:-1] if not rest % d and d * d <= rest][:1]
    return (Mesh(tuple("xyz"[: len(sizes)]), sizes) for sizes in found)


def rank(plan_on: Callable[[Mesh], Plan], devices: int, hardware: Hardware | str) -> Ranking:
    """`plan_on` makes the first plan. The others start from its program."""
    if isinstance(devices, bool) or not isinstance(devices, int) or devices < 1:
        raise ShardingError(f"devices is {devices!r}. Give a whole number of 1 or more.")
    Mesh(("x",), (devices,))
    plans = []
    misfits = {}
    earlier: Planned | None = None
    for mesh in shapes(devices, find_hardware(hardware).devices_per_host):
        try:
            with without_collection():
                plans.append(_plan_again_on(mesh, earlier) if earlier else plan_on(mesh))
            earlier = plans[-1]._planned
        except DoesNotFit as error:
            misfits[mesh] = error
            earlier = error.closest
    if not plans:
        raise min(misfits.values(), key=lambda error: error.peak)
    return Ranking(plans, misfits)


def _plan_again_on(mesh: Mesh, earlier: Planned) -> Plan:
    """The same program on another mesh, with a boundary that is left to the planner."""
    job = earlier.compilation.job
    body = job.program.body
    for op in body.walk():
        if op.attr("constraint") or op.attr("sw.hosted") or op.name == "sdy.manual_computation":
            raise ShardingError(f"{op.location()}: the {title(op)} belongs to one mesh. Leave it out to try others.")
    arguments = [Constraint.free(mesh, value.rank) for value in body.args]
    results = [Constraint.free(mesh, value.rank) for value in body.returns]
    settings = replace(earlier.settings, given_mesh=mesh)
    job = replace(job, boundary=replace(job.boundary, arguments=arguments, results=results), options=settings.options)
    return Plan(plan_job(job, settings, earlier.caller), earlier.caller)


def search(
    fun: Callable[..., Any],
    /,
    *args: Any,
    devices: int,
    hardware: Hardware | str = "h100",
    memory_limit: float | str | None = None,
    static_argnums: int | Iterable[int] = (),
    donate_argnums: int | Iterable[int] = (),
) -> Ranking:
    """Plan `fun` for arrays or shapes on several meshes of `devices`, with every sharding left to the planner.

    The function must not name mesh axes. To run a plan, give its `mesh` and shardings to `sw.jit`.
    """
    options: dict[str, Any] = {"hardware": hardware, "memory_limit": memory_limit, "in_shardings": AUTO}
    options |= {"static_argnums": static_argnums, "donate_argnums": donate_argnums}
    return rank(lambda mesh: jit(fun, mesh=mesh, **options).plan(*args), devices, hardware)
