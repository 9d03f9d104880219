"""Check what every pass must keep true: SSA form, and the types of the core's own ops.

`core.rules.verify` checks the shapes of the dialects' ops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from shardwright.core.ir.collectives import COLLECTIVES
from shardwright.core.ir.loops import BOUNDS, SCANNED, WRITES_SLICE, Scan, body_of
from shardwright.core.ir.printer import format_op
from shardwright.core.ir.program import CONTROL_FLOW, Op, Program, Region, Value
from shardwright.core.ir.types import DYNAMIC, Type
from shardwright.core.sharding import count


class InvalidProgram(AssertionError):
    """A pass has broken the program. That is a fault of ours, and never of the input."""


def require(condition: object, op: Op, fault: str) -> None:
    if not condition:
        raise InvalidProgram(f"{fault}, in: {format_op(op)}")


def verify(program: Program) -> None:
    """Raise `InvalidProgram` for the first fault."""
    for name, body in ((program.name, program.body), *program.functions):
        _verify_region(body, Op(f"func @{name}", (), ()), set(), set())


def _verify_region(region: Region, owner: Op, visible: set[Value], defined: set[Value]) -> None:
    """`visible` are the values that may be used here, and `defined` all that were met so far."""
    own: list[Value] = []

    def define(values: Iterable[Value], op: Op) -> None:
        for value in values:
            require(value not in defined, op, "a value is defined twice")
            defined.add(value)
            visible.add(value)
            own.append(value)

    define(region.args, owner)
    for op in region.ops:
        require(visible.issuperset(op.operands), op, "an operand is not defined before its use")
        _verify_attributes(op)
        for inner in op.regions:
            # Ops that are not control flow may share a region, as all sorts of one network share their comparator.
            _verify_region(inner, op, visible, defined if op.name in CONTROL_FLOW else set())
        if op.name in _VERIFIERS:
            _VERIFIERS[op.name](op)
        define(op.results, op)
    require(visible.issuperset(region.returns), owner, "a region returns a value that is not defined")
    visible.difference_update(own)


def _verify_attributes(op: Op) -> None:
    require(len(dict(op.attrs)) == len(op.attrs), op, "an attribute is given twice")
    try:
        hash(op.attrs)
    except TypeError:
        require(False, op, "an attribute has no hash, so the op has no signature")


def _match(first: Type, second: Type) -> bool:
    """An extent that is only known at run time matches any."""
    if (first.dtype, first.form, first.rank) != (second.dtype, second.form, second.rank):
        return False
    return all(a == b or DYNAMIC in (a, b) for a, b in zip(first.shape, second.shape, strict=True))


def _require_types(op: Op, values: Sequence[Value], like: Sequence[Value], what: str) -> None:
    require(len(values) == len(like), op, f"{what} are {len(values)} and not {len(like)}")
    for i, (value, other) in enumerate(zip(values, like, strict=True)):
        require(_match(value.type, other.type), op, f"of {what}, number {i} is {value.type} and not {other.type}")


def _verify_identity(op: Op) -> None:
    _require_types(op, op.results, op.operands, "the results")


def _verify_case(op: Op) -> None:
    require(len(op.operands) == 1 and op.operands[0].rank == 0, op, "a case takes one scalar")
    require(op.regions, op, "a case has no branch")
    for branch in op.regions:
        require(not branch.args, op, "a branch takes no arguments")
        _require_types(op, branch.returns, op.results, "a branch's results")


def _verify_manual(op: Op) -> None:
    require(len(op.regions) == 1 and not op.operands and not op.regions[0].args, op, "a manual region takes nothing")
    _require_types(op, op.regions[0].returns, op.results, "the region's results")


def _verify_port(op: Op) -> None:
    whole, tile = (op.operands[0], op.result) if op.name == "sw.to_manual" else (op.result, op.operands[0])
    require(op.attr("sharding").tile_shape(whole.shape) == tile.shape, op, f"{tile.type} is no tile of {whole.type}")


def _verify_while(op: Op) -> None:
    require(len(op.regions) == 2, op, "a while has a condition and a body")
    condition, body = op.regions
    flags = [(value.shape, value.dtype) for value in condition.returns]
    require(flags == [((), "i1")], op, "a condition gives one boolean")
    _require_types(op, op.operands, op.results, "the inits")
    _require_types(op, condition.args, op.results, "the condition's arguments")
    _require_types(op, body.args, op.results, "the body's arguments")
    _require_types(op, body.returns, op.results, "the body's results")


def _verify_scan(op: Op) -> None:
    require(len(op.regions) == 1 and body_of(op).args, op, "a scan has one body, which takes the counter")
    body = body_of(op)
    counter = body.args[0]
    require(counter.rank == 0, op, "the counter is no scalar")
    _require_types(op, op.operands[:BOUNDS], [counter] * BOUNDS, "the bounds")
    _require_types(op, op.operands[BOUNDS:], op.results, "the inits")
    _require_types(op, body.args[1:], op.results, "the body's carries")
    _require_types(op, body.returns, op.results, "the body's results")
    writes = {inner.operands[0]: inner for inner in body.ops if inner.attr(SCANNED) == WRITES_SLICE}
    outputs = Scan.of(op).outputs if writes else []
    require(len(outputs) == len(writes), op, "a stacked output is no carry")
    for output in outputs:
        write = writes[output.carry.argument]
        readers = [inner for inner in body.ops if output.carry.argument in inner.inputs]
        require(readers == [write] and write.result is output.carry.next, op, "a stacked output is read in the loop")


def _verify_collective(op: Op) -> None:
    require(op.attr("axes") and len(op.operands) == len(op.results) == 1, op, "a collective has axes and one operand")
    members = count(op.attr("axes"))
    shape = list(op.operands[0].shape)
    kind = COLLECTIVES[op.name]
    if kind in ("reduce_scatter", "all_to_all"):
        dim = op.attr("dim", op.attr("split"))
        require(shape[dim] % members == 0, op, f"dimension {dim} does not divide among {members} devices")
        shape[dim] //= members
    if kind in ("all_gather", "all_to_all"):
        shape[op.attr("dim", op.attr("concat"))] *= members
    wanted = op.operands[0].type.with_shape(shape)
    require(op.result.type == wanted, op, f"the result is not {wanted}")
    if kind == "permute":
        for ends in op.attr("pairs").array().T:
            uses = np.bincount(ends)
            require(len(uses) <= members and uses.max(initial=0) <= 1, op, "the pairs are no permutation")


_VERIFIERS: dict[str, Callable[[Op], None]] = {
    "sw.copy": _verify_identity,
    "sw.barrier": _verify_identity,
    "sw.place": _verify_identity,
    "sw.case": _verify_case,
    "sw.manual": _verify_manual,
    "sw.to_manual": _verify_port,
    "sw.from_manual": _verify_port,
    "sw.while": _verify_while,
    "sw.scan": _verify_scan,
    **dict.fromkeys(COLLECTIVES, _verify_collective),
}
