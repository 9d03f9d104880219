"""`sw.search`: plan one program on several shapes of mesh, and rank the plans."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardwright.api.boundary import AUTO, PyTree
from shardwright.api.constraints import constrained_axes, restated
from shardwright.api.jit import jit, request_for
from shardwright.api.plan import Plan
from shardwright.api.planned import DoesNotFit
from shardwright.api.planning import Request, make_plan
from shardwright.api.settings import MAX_AXES, Settings
from shardwright.api.unconstrained import UnconstrainedPlan
from shardwright.core.errors import ShardingError
from shardwright.core.reshard.arrangement import primes
from shardwright.core.sharding import Constraint, Mesh
from shardwright.core.system.collector import without_collection
from shardwright.core.target.hardware import Hardware
from shardwright.core.target.hardware_file import find_hardware
from shardwright.core.with_stages import layers_worth_staging
from shardwright.report.explain import describe_rewrites
from shardwright.report.pipelines import describe_stages
from shardwright.report.tables import printable, table
from shardwright.report.units import format_bytes, format_seconds
from shardwright.stablehlo.reader.module import Module

_TWO_AXIS_MESHES = 4  # that are tried at most. Each costs a whole search
_MESHES_WITH_STAGES = 3


class Ranking(list[Plan]):
    """What `sw.search` returns: a list of plans, one for each mesh, with the least modelled time first.

    It prints as a table, which ends with the meshes on which nothing fitted the memory limit. If constraints were set
    aside, it then says what they cost.
    """

    def __init__(self, plans: Iterable[Plan], misfits: dict[Mesh, DoesNotFit], notes: Sequence[str] = ()) -> None:
        super().__init__(sorted(plans, key=lambda plan: plan.cost.seconds))
        self._misfits = misfits
        self._notes = notes

    def __repr__(self) -> str:
        rows = []
        for plan in self:
            rows.append(
                (
                    plan._grid,
                    format_seconds(plan.cost.seconds),
                    format_bytes(plan.cost.peak_memory),
                    format_bytes(plan.cost.bytes),
                    ", ".join(filter(None, [describe_stages(plan.pipelines), describe_rewrites(plan.rewrites)])),
                )
            )
        rows += [(mesh, "does not fit", format_bytes(error.peak), "", "") for mesh, error in self._misfits.items()]
        rewritten = "rewritten" if any(plan.rewrites or plan.pipelines for plan in self) else ""
        ranked = table(["mesh", "modelled time>", "peak memory>", "receives>", rewritten], rows)
        return "\n".join([ranked, *map(printable, self._notes)])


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


def meshes_with_stages(devices: int, per_host: int | None, layers: int) -> list[Mesh]:
    """Their first axis is for a pipeline, and lies between hosts if there are any. Those that divide the layers lead.

    >>> print(*meshes_with_stages(64, 8, layers=12), sep="; ")
    stage=4, x=2, y=8; stage=2, x=4, y=8; stage=8, x=8
    """
    host = math.gcd(devices, per_host) if per_host and devices > per_host else 1
    counts = [stages for stages in _divisors(devices // host) if stages <= layers]
    counts.sort(key=lambda stages: layers % stages > 0)
    meshes = []
    for stages in counts[:_MESHES_WITH_STAGES]:
        sizes = [size for size in (devices // host // stages, host) if size > 1]
        meshes.append(Mesh(("stage", *"xy"[: len(sizes)]), (stages, *sizes)))
    return meshes


def _divisors(number: int) -> list[int]:
    """All but 1, the largest first."""
    divisors = {1}
    for prime in primes(number):
        divisors |= {divisor * prime for divisor in divisors}
    return sorted(divisors - {1}, reverse=True)


def _two_axis_shapes(devices: int) -> list[tuple[int, int]]:
    """The squarest first. The second axis is never the longer."""
    return [(devices // inner, inner) for inner in _divisors(devices) if inner * inner <= devices]


def first_mesh(devices: int, hardware: Hardware | str) -> Mesh:
    """One of the candidates, for the request that `rank_meshes` takes."""
    _checked_counts(devices)
    return candidate_meshes(devices, find_hardware(hardware).devices_per_host)[0]


def _checked_counts(devices: int | Iterable[int]) -> list[int]:
    """The numbers of devices to try, the least first."""
    counts = list(devices) if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]
    if not counts or any(isinstance(count, bool) or not isinstance(count, int) or count < 1 for count in counts):
        raise ShardingError(f"devices is {devices!r}. Give a whole number of 1 or more, or a list of such numbers.")
    Mesh(("x",), (max(counts),))  # It refuses too many devices, before their number is factored.
    return sorted(set(counts))


def rank_meshes(request: Request, counts: Sequence[int], keep_constraints: bool) -> Ranking:
    """Plan on each candidate mesh, with a boundary that is left to the planner, for the least of `counts` that fits."""
    settings = replace(request.settings, keep_constraints=keep_constraints)
    module = request.module
    per_host = settings.options.machine.hardware.devices_per_host
    meshes = [mesh for count in _checked_counts(counts) for mesh in _meshes_for(module, count, per_host)]
    keeping = [mesh for mesh in meshes if restated(module.program, module.mesh, mesh)]
    if keep_constraints and not keeping:
        raise ShardingError(
            f"No mesh that is tried for {' or '.join(map(str, counts))} devices has the axes that the model's "
            f"constraints name: {', '.join(_constrained_names(module))}. Set the constraints aside, or plan on a mesh "
            "of your own."
        )
    plans: list[Plan] = []
    misfits = {}
    for attempt, mesh in enumerate(keeping if keep_constraints else meshes):
        if plans and mesh.size > plans[0].mesh.size:
            break
        try:
            with without_collection():
                plans.append(make_plan(_left_free(request, replace(settings, given_mesh=mesh)), warns=not attempt))
        except DoesNotFit as error:
            misfits[mesh] = error
    if plans and not keep_constraints:
        plans += _plans_with_stages(request, settings, plans, misfits)
    if not plans:
        raise min(misfits.values(), key=lambda error: error.peak)
    # What constraints cost is best seen on the mesh that they were written for.
    witness = min(plans, key=lambda plan: (plan.mesh != module.mesh, plan.mesh not in keeping, plan.cost.seconds))
    return Ranking(plans, misfits, witness._describe_constraints() if isinstance(witness, UnconstrainedPlan) else [])


def _plans_with_stages(request: Request, settings: Settings, plans: list[Plan], misfits: Iterable[Mesh]) -> list[Plan]:
    """If the quickest plan has layers, and wastes time or is a pipeline already: pipelines of other lengths."""
    best = min(plans, key=lambda plan: plan.cost.seconds)
    layers = layers_worth_staging(best._planned.compilation)
    tried = {mesh.sizes for mesh in (*(plan.mesh for plan in plans), *misfits)}
    more = []
    for mesh in meshes_with_stages(best.mesh.size, settings.options.machine.hardware.devices_per_host, layers):
        if mesh.sizes not in tried:
            with without_collection(), suppress(DoesNotFit):
                more.append(make_plan(_left_free(request, replace(settings, given_mesh=mesh)), warns=False))
    return [plan for plan in more if plan.pipelines]


def _constrained_names(module: Module) -> tuple[str, ...]:
    """Those of the axes that its constraints use, in the order of its mesh."""
    used = {axis.name for axis in constrained_axes(module.program)}
    return tuple(name for name in module.mesh.names if name in used)


def _meshes_for(module: Module, devices: int, per_host: int | None) -> list[Mesh]:
    """The candidates. One with as many axes as the constraints name gets those names, so that they can be kept on it.

    The mesh that they were written for is a candidate too, if it has the size.
    """
    meshes = candidate_meshes(devices, per_host)
    names = _constrained_names(module)
    if len(names) == 1:
        meshes.append(Mesh(names, (devices,)))
    meshes = [Mesh(names, mesh.sizes) if len(mesh.sizes) == len(names) else mesh for mesh in meshes]
    if names and module.mesh.size == devices and len(module.mesh.axes) <= MAX_AXES:
        meshes.append(module.mesh)
    by_shape = {tuple(axis.size for axis in mesh.axes): mesh for mesh in meshes}
    return list(by_shape.values())


def _left_free(request: Request, settings: Settings) -> Request:
    main = request.module.program.body
    ins = [Constraint.free(settings.mesh, value.rank) for value in main.args]
    outs = [Constraint.free(settings.mesh, value.rank) for value in main.returns]
    return request._replace(ins=ins, outs=outs, settings=settings)


def search(
    fun: Callable[..., PyTree],
    /,
    *args: Any,
    devices: int | Iterable[int],
    hardware: Hardware | str = "h100",
    memory_limit: float | str | None = None,
    recompute: bool = True,
    blocks: bool = True,
    stages: bool = True,
    static_argnums: int | Iterable[int] = (),
    donate_argnums: int | Iterable[int] = (),
    keep_constraints: bool = False,
) -> Ranking:
    """Plan `fun` for arrays or shapes on several meshes of `devices`, with every sharding left to the planner.

    The keyword arguments are as in `jit`, and no device need exist. Raises `DoesNotFit` if no mesh has a plan within
    the memory limit. The function's sharding constraints are set aside, and the result says what they cost. With
    `keep_constraints`, only meshes with their axes are tried. To run a plan, give its `mesh` and shardings to `sw.jit`,
    and the same `keep_constraints`.

    To find how few devices the function needs, give several numbers. The plans are for the least on which it fits.
    """
    counts = _checked_counts(devices)
    step = jit(
        fun,
        mesh=first_mesh(counts[0], hardware),
        in_shardings=AUTO,
        hardware=hardware,
        memory_limit=memory_limit,
        recompute=recompute,
        blocks=blocks,
        stages=stages,
        static_argnums=static_argnums,
        donate_argnums=donate_argnums,
        keep_constraints=False,  # so that it is traced on its own mesh
    )
    with without_collection():
        request = request_for(step, args)
    return rank_meshes(request, counts, keep_constraints)
