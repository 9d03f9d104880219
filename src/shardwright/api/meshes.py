"""`sw.search`: plan one program on several shapes of mesh, and rank the plans."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from shardwright.api.boundary import AUTO, PyTree
from shardwright.api.jit import jit
from shardwright.api.plan import Plan
from shardwright.api.planned import DoesNotFit, Planned, plan_job
from shardwright.core.errors import ShardingError
from shardwright.core.reshard.arrangement import primes
from shardwright.core.sharding import Constraint, Mesh
from shardwright.core.system.collector import without_collection
from shardwright.core.target.hardware import Hardware
from shardwright.core.target.hardware_file import find_hardware
from shardwright.report.names import op_title
from shardwright.report.tables import table
from shardwright.report.units import format_bytes, format_seconds

_TWO_AXIS_MESHES = 4  # that are tried at most. Each costs a whole search


class Ranking(list[Plan]):
    """What `sw.search` returns: a list of plans, one for each mesh, with the least modelled time first.

    It prints as a table, which ends with the meshes on which nothing fitted the memory limit.
    """

    def __init__(self, plans: Iterable[Plan], misfits: dict[Mesh, DoesNotFit]) -> None:
        super().__init__(sorted(plans, key=lambda plan: plan.cost.seconds))
        self._misfits = misfits

    def __repr__(self) -> str:
        rows = []
        for plan in self:
            rows.append(
                (
                    plan.mesh,
                    format_seconds(plan.cost.seconds),
                    format_bytes(plan.cost.peak_memory),
                    format_bytes(plan.cost.bytes),
                )
            )
        rows += [(mesh, "does not fit", format_bytes(error.peak), "") for mesh, error in self._misfits.items()]
        return table(["mesh", "modelled time>", "peak memory>", "receives>"], rows)


def candidate_meshes(devices: int, per_host: int | None) -> list[Mesh]:
    """Meshes of up to three axes. Where there are hosts, the last axis lies inside one, on the fast links.

    >>> print(*candidate_meshes(32, 8), sep="; ")
    x=4, y=8; x=8, y=4; x=16, y=2; x=2, y=2, z=8
    """
    shapes: list[tuple[int, ...]]
    if per_host and devices > per_host:
        inner_sizes = [size for size in _divisors(devices) if per_host % size == 0]
        shapes = [(devices // inner, inner) for inner in inner_sizes[:_TWO_AXIS_MESHES]]
        if inner_sizes:
            host = inner_sizes[0]
            shapes += [(*outer, host) for outer in _two_axis_shapes(devices // host)[:1]]
        else:
            shapes = [(devices,)]
    else:
        shapes = [(devices,), *_two_axis_shapes(devices)[:_TWO_AXIS_MESHES]]
    return [Mesh(tuple("xyz"[: len(sizes)]), sizes) for sizes in shapes]


def _divisors(number: int) -> list[int]:
    """All but 1, the largest first."""
    divisors = {1}
    for prime in primes(number):
        divisors |= {divisor * prime for divisor in divisors}
    return sorted(divisors - {1}, reverse=True)


def _two_axis_shapes(devices: int) -> list[tuple[int, int]]:
    """The squarest first. The second axis is never the longer."""
    return [(devices // inner, inner) for inner in _divisors(devices) if inner * inner <= devices]


def rank_meshes(plan_on: Callable[[Mesh], Plan], devices: int, hardware: Hardware | str) -> Ranking:
    """Plan on each candidate mesh. `plan_on` makes the first plan, and the others start from its program."""
    if isinstance(devices, bool) or not isinstance(devices, int) or devices < 1:
        raise ShardingError(f"devices is {devices!r}. Give a whole number of 1 or more.")
    Mesh(("x",), (devices,))  # It refuses too many devices, before their number is factored.
    plans = []
    misfits = {}
    earlier: Planned | None = None
    for mesh in candidate_meshes(devices, find_hardware(hardware).devices_per_host):
        try:
            with without_collection():
                plans.append(_plan_again_on(mesh, earlier) if earlier else plan_on(mesh))
            earlier = plans[-1]._planned
        except DoesNotFit as error:
            misfits[mesh] = error
            earlier = error._closest
    if not plans:
        raise min(misfits.values(), key=lambda error: error.peak)
    return Ranking(plans, misfits)


def _plan_again_on(mesh: Mesh, earlier: Planned) -> Plan:
    """The same program on another mesh, with a boundary that is left to the planner."""
    job = earlier.compilation.job
    body = job.program.body
    for op in body.walk():
        if op.attr("constraint") or op.attr("sw.hosted") or op.name == "sdy.manual_computation":
            raise ShardingError(f"{op.location()}: the {op_title(op)} belongs to one mesh. Leave it out to try others.")
    arguments = [Constraint.free(mesh, value.rank) for value in body.args]
    results = [Constraint.free(mesh, value.rank) for value in body.returns]
    settings = replace(earlier.settings, given_mesh=mesh)
    job = replace(job, boundary=replace(job.boundary, arguments=arguments, results=results), options=settings.options)
    return Plan(plan_job(job, settings, earlier.caller), earlier.caller)


def search(
    fun: Callable[..., PyTree],
    /,
    *args: Any,
    devices: int,
    hardware: Hardware | str = "h100",
    memory_limit: float | str | None = None,
    static_argnums: int | Iterable[int] = (),
    donate_argnums: int | Iterable[int] = (),
) -> Ranking:
    """Plan `fun` for arrays or shapes on several meshes of `devices`, with every sharding left to the planner.

    The keyword arguments are as in `jit`, and no device need exist. Raises `DoesNotFit` if no mesh has a plan within
    the memory limit. The function must not name mesh axes. To run a plan, give its `mesh` and shardings to `sw.jit`.
    """

    def plan_on(mesh: Mesh) -> Plan:
        step = jit(
            fun,
            mesh=mesh,
            in_shardings=AUTO,
            hardware=hardware,
            memory_limit=memory_limit,
            static_argnums=static_argnums,
            donate_argnums=donate_argnums,
        )
        return step.plan(*args)

    return rank_meshes(plan_on, devices, hardware)
