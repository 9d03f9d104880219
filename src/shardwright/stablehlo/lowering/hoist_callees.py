"""Put the functions that a kernel's custom calls name into the module.

A kernel is traced on its own, and only its ops are copied into the program. So until the program is written, each such
call carries its callees with it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.core.ir import Op, Program, Region
from shardwright.core.ir.attributes import symbols

_CALLEES = "sw.callees"


@dataclass(frozen=True, repr=False)
class _Callee:
    name: str  # in the module that it came from. Another kernel's may be the same
    body: Region

    def __repr__(self) -> str:
        return self.name


def with_callees(region: Region, functions: Mapping[str, Region]) -> Region:
    """Each custom call in `region` gets those of `functions` that it names."""

    def carrying(op: Op) -> Op:
        if names := symbols(op.attr("called_computations", "")):
            return op.with_attrs({_CALLEES: tuple(_Callee(name, functions[name]) for name in names)})
        return op.map_control_flow(lambda inner: with_callees(inner, functions))

    return region.with_ops(map(carrying, region.ops)) if functions else region


def hoist_callees(program: Program) -> Program:
    names: dict[_Callee, str] = {}

    def naming(op: Op) -> Op:
        callees = op.attr(_CALLEES)
        if not callees:
            return op.map_control_flow(lambda inner: inner.with_ops(map(naming, inner.ops)))
        own = [names.setdefault(callee, f"kernel.{len(names)}.{callee.name}") for callee in callees]
        listed = ", ".join(f'@"{name}"' for name in own)
        return op.with_attrs({_CALLEES: None, "called_computations": f"[{listed}]"})

    if not any(op.name == "stablehlo.custom_call" and op.attr(_CALLEES) for op in program.body.walk()):
        return program
    body = program.body.with_ops(map(naming, program.body.ops))
    return Program(body, program.name, program.functions + tuple((name, callee.body) for callee, name in names.items()))
