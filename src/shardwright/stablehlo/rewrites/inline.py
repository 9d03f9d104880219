"""Flatten a module into one function.

On the way, equal ops are merged, values that repeat one number are marked `known`, and what a loop carries unchanged
leaves its carries. Each value from around a loop enters it through a `sw.copy`, so that it is resharded once.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Attrs, Location, Op, Program, Region, Scalar, Source, Value
from shardwright.core.ir.attributes import symbols
from shardwright.core.ir.program import CONTROL_FLOW, MAX_OPS
from shardwright.core.ir.types import bits, is_integer
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import CALLS, FRONTEND, marked

_REPEATS = {f"stablehlo.{name}" for name in ("broadcast_in_dim", "reshape", "transpose", "slice", "reverse")}
_CALLS = {"func.call", "stablehlo.composite", "sdy.named_computation"}
_NEVER_MERGED = {f"stablehlo.{name}" for name in ("custom_call", "rng", "create_token")} | {"sw.barrier"}
_NEVER_MERGED |= {"sw.place"}  # A value is fetched from the host again so that the device need not keep it.


def inline(program: Program, per_device: bool = False) -> Program:
    """`per_device` says that the program is one `shard_map` of whole values, and inlines that too."""
    functions = dict(program.functions)
    if (size := _size(program.body, functions, {})) > MAX_OPS:
        raise ShardingError(
            f"With its calls inlined, the program has {size:,} ops; the limit is {MAX_OPS:,}. Use loops."
        )
    inliner = _Inliner(functions, _CALLS | {"sdy.manual_computation"} if per_device else _CALLS)
    body = inliner.region(program.body, {}, {}, None)
    return Program(body, program.name, tuple(inliner.kept.items()))


def _callee(op: Op) -> str:
    return symbols(op.attr("callee") or op.attr("decomposition"))[0]


def _marks_of_call(op: Op) -> Attrs:
    """What a call says to XLA, unless that is only to inline it."""
    marks = tuple((key, value) for key, value in op.attrs if key in (FRONTEND, "mhlo.backend_config"))
    return () if marks == ((FRONTEND, '{inlineable = "xla_early"}'),) else marks


def _size(region: Region, functions: Mapping[str, Region], sizes: dict[str, int]) -> int:
    size = len(region.ops)
    for op in region.ops:
        if op.name in ("func.call", "stablehlo.composite"):
            if (callee := _callee(op)) not in sizes:
                sizes[callee] = _size(functions[callee], functions, sizes)
            size += sizes[callee]
        elif op.regions:
            size += sum(_size(inner, functions, sizes) for inner in op.regions)
    return size


def _called(inner: Location, call: Location) -> Source:
    """An op of a library's function has no line of the user's, so it takes that of the call."""
    own, outer = inner(), call()
    file, line, _ = own if own.file else outer
    return Source(file, line, "/".join(filter(None, (outer.scope, own.scope))))


class _Inliner:
    def __init__(self, functions: Mapping[str, Region], calls: set[str]) -> None:
        self.functions, self.calls = functions, calls
        self.kept: dict[str, Region] = {}
        self.literals: dict[Value, Op] = {}

    def region(
        self, region: Region, names: dict[Value, Value], made: dict[Hashable, tuple[Value, ...]], call: Location | None
    ) -> Region:
        """A copy, without the arguments that `names` binds already."""
        args = tuple(names.setdefault(arg, Value(arg.type)) for arg in region.args if arg not in names)
        ops: list[Op] = []
        returns = self.run(region, names, ops, made, call)
        return Region(args, tuple(ops), returns)

    def run(
        self,
        region: Region,
        names: dict[Value, Value],
        ops: list[Op],
        made: dict[Hashable, tuple[Value, ...]],
        call: Location | None,
    ) -> tuple[Value, ...]:
        for op in region.ops:
            name, attrs, operands = op.name, op.attrs, tuple([names[v] for v in op.operands])
            location = partial(_called, op.location, call) if call else op.location
            if name == "stablehlo.composite" and op.attr("name") == '"chlo.top_k"':
                name, attrs = (
                    "chlo.top_k",
                    (("k", int(re.findall(r"\bk = (\d+)", op.attr("composite_attributes"))[0])),),
                )
            if name in self.calls:
                callee = op.regions[0] if op.regions else self.functions[_callee(op)]
                bound, first = dict(zip(callee.args, operands, strict=True)), len(ops)
                marks = _marks_of_call(op)
                results = self.run(callee, bound, ops, {} if marks else made, location)
                if marks:
                    ops[first:] = marked(ops[first:], ((CALLS, (marks,)),))
            elif name == "sw.while":
                results = self.loop(op, operands, names, ops, call, location)
            elif name == "sw.copy" and not (op.attr("constraint") or op.attr("alike")):
                results = operands
            elif op.regions or name in _NEVER_MERGED or not op.results or op.has_effects:
                results = self.unique(op, operands, names, ops, call, location)
            else:
                name = "stablehlo.constant" if name == "sdy.constant" else name
                key = _key(name, attrs, operands, op.results)
                if not (results := made.get(key, ())):
                    known = _known(name, op, operands)
                    results = made[key] = tuple([Value(v.type, known) for v in op.results])
                    ops.append(Op(name, operands, results, attrs, (), location))
                    if name == "stablehlo.constant":
                        self.literals[results[0]] = ops[-1]
            names.update(zip(op.results, results, strict=True))
        return tuple([names[v] for v in region.returns])

    def unique(
        self,
        op: Op,
        operands: tuple[Value, ...],
        names: dict[Value, Value],
        ops: list[Op],
        call: Location | None,
        location: Location,
    ) -> tuple[Value, ...]:
        name, regions = op.name, []
        for region in op.regions:
            outer = {value: names[value] for value in region.captures()}
            inner = self.region(region, dict(outer), {}, call)
            if outer and name != "stablehlo.if" and name not in CONTROL_FLOW:
                if not all(value in self.literals for value in outer.values()):
                    raise ShardingError(
                        f"{location()}: the region of {name} uses a value from outside. Make it an operand."
                    )
                inner = Region(
                    inner.args, (*dict.fromkeys(self.literals[v] for v in outer.values()), *inner.ops), inner.returns
                )
                inner = self.region(inner, {}, {}, None)
            regions.append(inner)
        if name == "stablehlo.if":
            b = StableHloBuilder()
            name, operands, regions = "sw.case", (b.convert(operands[0], "i32"),), regions[::-1]
            ops += b.ops
        for symbol in symbols(op.attr("called_computations", "")):
            self.kept[symbol] = self.region(self.functions[symbol], {}, {}, None)
        ops.append(Op(name, operands, tuple([Value(v.type) for v in op.results]), op.attrs, tuple(regions), location))
        return ops[-1].results

    def loop(
        self,
        op: Op,
        inits: tuple[Value, ...],
        names: dict[Value, Value],
        ops: list[Op],
        call: Location | None,
        location: Location,
    ) -> tuple[Value, ...]:
        cond, body = op.regions
        carried = [i for i, arg in enumerate(body.args) if body.returns[i] is not arg]
        outer = {value: names[value] for region in op.regions for value in region.captures()}
        outer |= {region.args[i]: init for region in op.regions for i, init in enumerate(inits) if i not in carried}
        copies = {v: Value(v.type) for v in outer.values() if v.known is None and v not in self.literals}
        cond, body = (self.region(r, {k: copies.get(v, v) for k, v in outer.items()}, {}, call) for r in op.regions)
        body = Region(body.args, body.ops, tuple(body.returns[i] for i in carried))
        ops += [Op("sw.copy", (v,), (copy,), (), (), location) for v, copy in copies.items()]
        operands, results = tuple(inits[i] for i in carried), {i: Value(inits[i].type) for i in carried}
        ops.append(Op(op.name, operands, tuple(results.values()), op.attrs, (cond, body), location))
        return tuple(results.get(i, init) for i, init in enumerate(inits))


def _key(name: str, attrs: Attrs, operands: tuple[Value, ...], results: tuple[Value, ...]) -> Hashable:
    """Pure ops without regions compute the same if they have the same key."""
    return name, attrs, operands, *[v.type for v in results]


def _known(name: str, op: Op, operands: Sequence[Value]) -> Scalar | None:
    if name == "stablehlo.constant":
        values = op.attr("value").values
        return values[0] if values and len(values) == 1 else None
    if name in _REPEATS:
        return operands[0].known
    if name == "stablehlo.convert" and (known := operands[0].known) is not None:
        source, target = operands[0].dtype, op.result.dtype
        widens = is_integer(source) and target in ("i32", "i64") and abs(known) < 1 << 31
        if source == target or widens or (known in (0, 1) and bits(target) >= 16):
            return int(known) if is_integer(target) else known
    return None
