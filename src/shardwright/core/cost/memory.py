"""The most bytes that a per-device program holds at once, if its ops run in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.stablehlo.rules.elementwise import ELEMENTWISE

# Ops that the back end folds into their users, so that they hold nothing and keep their operands alive instead.
_FOLDED = {
    f"stablehlo.{name}"
    for name in ("broadcast_in_dim", "iota", "reshape", "transpose", "slice", "pad", "dynamic_slice")
} | {"sw.view"}
_FOLDED |= {"stablehlo.bitcast_convert"}
_FUSING = ELEMENTWISE | _FOLDED | {"stablehlo.reduce", "stablehlo.concatenate", "stablehlo.dynamic_update_slice"}


class Profile(NamedTuple):
    """`curve` has the bytes held at each op of the region. `alive` are the buffers at the peak, with their ops."""

    peak: float
    curve: list[float]
    alive: list[tuple[Value, Op | None]]


def profile(body: Region, ties: Mapping[int, int], host: Collection[Value] = ()) -> Profile:
    """Arguments are held throughout, and what lies on the `host` takes no room.

    `ties` maps the arguments that are donated to the results that take their place.
    """
    held = [arg for arg in body.args if arg not in host]
    return _profile(body, held, {body.returns[r] for i, r in ties.items() if body.args[i] not in host}, host)


def inputs_of(op: Op) -> Sequence[Value]:
    return (
        [*op.operands, *(v for region in op.regions for v in region.captures())]
        if op.name in CONTROL_FLOW
        else op.operands
    )


def folded(region: Region) -> set[Value]:
    """The values that hold nothing: they are another's buffer, or are computed again inside each of their users."""
    inputs = [inputs_of(op) for op in region.ops]
    uses = Counter([v for values in inputs for v in dict.fromkeys(values)])
    solid = {v for op, values in zip(region.ops, inputs, strict=True) if op.name not in _FUSING for v in values}
    solid.update(region.returns)
    return {
        v
        for op in region.ops
        for v in op.results
        if op.name == "stablehlo.reshape"
        or (v not in solid and (op.name in _FOLDED or (op.name in ELEMENTWISE and uses[v] == 1)))
    }


def _profile(region: Region, held: Sequence[Value], placed: set[Value], host: Collection[Value]) -> Profile:
    """`held` count throughout, and `placed` are written over them."""
    inputs, empty = [inputs_of(op) for op in region.ops], folded(region)
    buffers: dict[Value, Collection[Value]] = {}
    born: dict[Value, int] = {}
    last: dict[Value, int] = {}
    for time, (op, values) in enumerate(zip(region.ops, inputs, strict=True)):
        read = {buffer: time for v in values for buffer in buffers.get(v, ())}
        last.update(read)
        for i, v in enumerate(op.results):
            if op.name == "stablehlo.optimization_barrier":
                buffers[v] = buffers.get(values[i], ())
            elif v in placed or v in host:
                buffers[v] = ()
            elif v in empty and len(read) < 64:
                buffers[v] = read
            else:
                buffers[v], born[v], last[v] = (v,), time, time
    last.update({buffer: len(region.ops) for v in region.returns for buffer in buffers.get(v, ())})
    made, freed = [0.0] * (len(region.ops) + 1), [0.0] * (len(region.ops) + 1)
    for value, time in born.items():
        made[time] += value.type.bytes
        freed[last[value]] += value.type.bytes
    live, curve, inner = sum(v.type.bytes for v in held), [], dict[int, Profile]()
    for time, op in enumerate(region.ops):
        in_place = op.name in _FUSING or op.name in ("stablehlo.scatter", "stablehlo.while")
        during = max(made[time] - freed[time], 0) if in_place else made[time]
        if op.name in CONTROL_FLOW:
            inner[time] = max((_profile(r, (), set(r.returns), host) for r in op.regions), key=lambda found: found.peak)
            during += inner[time].peak
        curve.append(live + during)
        live += made[time] - freed[time]
    at = max(range(len(curve)), key=curve.__getitem__, default=0)
    alive: list[tuple[Value, Op | None]] = [(v, None) for v in held]
    alive += [(v, region.ops[time]) for v, time in born.items() if time <= at <= last[v]]
    alive += inner[at].alive if at in inner else []
    return Profile(max(curve, default=live), curve, alive)
