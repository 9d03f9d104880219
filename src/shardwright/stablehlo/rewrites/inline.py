"""Flatten a module into one function.

On the way, equal ops are merged, values that repeat one number are marked `known`, and what a loop carries unchanged
leaves its carries. Each value from around a loop enters it through a `sw.copy`, so that it is resharded once.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Attrs, Location, Op, Program, Region, Scalar, Source, Value
from shardwright.core.ir.attributes import symbols
from shardwright.core.ir.program import CONTROL_FLOW, MAX_OPS
from shardwright.core.ir.types import bits, is_integer
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import CALLS, FRONTEND, with_marks

Values = tuple[Value, ...]

_CALLS_BY_NAME = {"func.call", "stablehlo.composite"}
_CALLS = _CALLS_BY_NAME | {"sdy.named_computation"}
_CONSTANTS = {"stablehlo.constant", "sdy.constant"}
_REARRANGEMENTS = {f"stablehlo.{name}" for name in ("broadcast_in_dim", "reshape", "transpose", "slice", "reverse")}
_MAY_BE_KNOWN = _CONSTANTS | _REARRANGEMENTS | {"stablehlo.convert"}
_NEVER_MERGED = {
    "stablehlo.custom_call",
    "stablehlo.rng",
    "stablehlo.create_token",
    "sw.barrier",
    "sw.place",  # A value is fetched from the host again so that the device need not keep it.
}


def inline(program: Program, per_device: bool = False) -> Program:
    """`per_device` says that the program is one `shard_map` of whole values, and inlines that too."""
    functions = dict(program.functions)
    size = _inlined_size(program.body, functions, {})
    if size > MAX_OPS:
        raise ShardingError(
            f"With its calls inlined, the program has {size:,} ops; the limit is {MAX_OPS:,}. Use loops."
        )
    inliner = _Inliner(functions, _CALLS | {"sdy.manual_computation"} if per_device else _CALLS)
    body = inliner.copy_region(program.body, {})
    return Program(body, program.name, tuple(inliner.kept_functions.items()))


def _inlined_size(region: Region, functions: Mapping[str, Region], sizes: dict[str, int]) -> int:
    """The number of ops. `sizes` remembers that of each function."""
    size = len(region.ops)
    for op in region.ops:
        if op.name in _CALLS_BY_NAME:
            callee = _callee_name(op)
            if callee not in sizes:
                sizes[callee] = _inlined_size(functions[callee], functions, sizes)
            size += sizes[callee]
        elif op.regions:
            size += sum(_inlined_size(inner, functions, sizes) for inner in op.regions)
    return size


def _chosen_branch(case: Op, index: int) -> Region:
    """JAX picks the code for a platform by a constant, as in `jnp.diagonal`. Any index out of range picks the last."""
    return case.regions[index if 0 <= index < len(case.regions) else -1]


@dataclass(slots=True)
class _Scope:
    """The state of copying one region. An inlined callee shares the `ops` of its caller."""

    copies: dict[Value, Value]  # what stands for each value of the original
    call_site: Location | None
    ops: list[Op] = field(default_factory=list)
    merged: dict[Hashable, Values] = field(default_factory=dict)  # the results of pure ops, by `_merge_key`


class _Inliner:
    """Each method that takes an op and its copied operands appends to the scope, and gives the copied results.

    This runs for every op of a large program. Nearly all have one result, so that case has shortcuts.
    """

    def __init__(self, functions: Mapping[str, Region], calls: set[str]) -> None:
        self.kept_functions: dict[str, Region] = {}  # those that custom calls name
        self._functions = functions
        self._calls = calls
        self._constants: dict[Value, Op] = {}

    def copy_region(self, region: Region, bound: dict[Value, Value], call_site: Location | None = None) -> Region:
        """A copy, in which `bound` stands for the captured values. Arguments that it has too are left out."""
        args = {arg: Value(arg.type) for arg in region.args if arg not in bound}
        scope = _Scope(bound | args, call_site)
        returns = self._copy_ops(region, scope)
        return Region(tuple(args.values()), tuple(scope.ops), returns)

    def _copy_ops(self, region: Region, scope: _Scope) -> Values:
        copies = scope.copies
        copy_of = copies.__getitem__
        call_site = scope.call_site
        for op in region.ops:
            name = op.name
            operands = tuple(map(copy_of, op.operands))
            location = partial(_source_in_call, op.location, call_site) if call_site else op.location
            if name in self._calls:
                results = self._inline_call(op, operands, location, scope)
            elif name == "sw.while":
                results = self._copy_while(op, operands, location, scope)
            elif name == "sw.case" and operands[0].known is not None and not op.attrs:
                results = self._copy_ops(_chosen_branch(op, int(operands[0].known)), scope)
            elif name == "sw.copy" and not (op.attr("constraint") or op.attr("alike")):
                results = operands
            elif op.regions or name in _NEVER_MERGED or not op.results or op.has_effects:
                results = self._copy_unmerged(op, operands, location, scope)
            else:
                results = self._copy_or_merge(op, operands, location, scope)
            if len(results) == 1:
                copies[op.results[0]] = results[0]
            else:
                copies.update(zip(op.results, results, strict=True))
        return tuple(map(copy_of, region.returns))

    def _inline_call(self, op: Op, operands: Values, location: Location, scope: _Scope) -> Values:
        callee = op.regions[0] if op.regions else self._functions[_callee_name(op)]
        arguments = dict(zip(callee.args, operands, strict=True))
        marks = _marks_of_call(op)
        if not marks:
            return self._copy_ops(callee, _Scope(arguments, location, scope.ops, scope.merged))
        # A marked call becomes a function again, so its ops are not merged with those around it.
        apart = _Scope(arguments, location)
        results = self._copy_ops(callee, apart)
        scope.ops += with_marks(apart.ops, ((CALLS, (marks,)),))
        return results

    def _copy_or_merge(self, op: Op, operands: Values, location: Location, scope: _Scope) -> Values:
        is_constant = op.name in _CONSTANTS
        name = "stablehlo.constant" if is_constant else op.name
        key = _merge_key(name, op.attrs, operands, op.results)
        if earlier := scope.merged.get(key):
            return earlier
        known = _known_element(op, operands) if name in _MAY_BE_KNOWN else None
        if len(op.results) == 1:
            results: Values = (Value(op.results[0].type, known),)
        else:
            results = tuple([Value(value.type) for value in op.results])
        copy = Op(name, operands, results, op.attrs, (), location)
        scope.ops.append(copy)
        scope.merged[key] = results
        if is_constant:
            self._constants[results[0]] = copy
        return results

    def _copy_unmerged(self, op: Op, operands: Values, location: Location, scope: _Scope) -> Values:
        name = op.name
        regions = []
        for region in op.regions:
            captured = {value: scope.copies[value] for value in region.captures()}
            copy = self.copy_region(region, captured, scope.call_site)
            if captured and name != "stablehlo.if" and name not in CONTROL_FLOW:
                copy = self._with_own_constants(copy, list(captured.values()), name, location)
            regions.append(copy)
        if name == "stablehlo.if":
            b = StableHloBuilder()
            name = "sw.case"
            operands = (b.convert(operands[0], "i32"),)
            regions.reverse()  # False is branch 0.
            scope.ops += b.ops
        for symbol in symbols(op.attr("called_computations", "")):
            if symbol in self._functions:
                self.kept_functions[symbol] = self.copy_region(self._functions[symbol], {})
        results = tuple([Value(value.type) for value in op.results])
        scope.ops.append(Op(name, operands, results, op.attrs, tuple(regions), location))
        return results

    def _with_own_constants(self, region: Region, captured: list[Value], owner: str, location: Location) -> Region:
        """Only control flow may capture values, so any other region gets copies of the constants that it uses."""
        if not all(value in self._constants for value in captured):
            raise ShardingError(f"{location()}: the region of {owner} uses a value from outside. Make it an operand.")
        constants = dict.fromkeys(self._constants[value] for value in captured)
        return self.copy_region(region.with_ops([*constants, *region.ops]), {})

    def _copy_while(self, op: Op, inits: Values, location: Location, scope: _Scope) -> Values:
        condition, body = op.regions
        carried = [i for i, arg in enumerate(body.args) if body.returns[i] is not arg]
        invariants = {value: scope.copies[value] for region in op.regions for value in region.captures()}
        for region in op.regions:
            invariants |= {region.args[i]: init for i, init in enumerate(inits) if i not in carried}
        bound = self._enter_loop(invariants, location, scope)
        condition = self.copy_region(condition, bound, scope.call_site)
        body = self.copy_region(body, bound, scope.call_site)
        body = Region(body.args, body.ops, tuple(body.returns[i] for i in carried))
        operands = tuple(inits[i] for i in carried)
        results = {i: Value(inits[i].type) for i in carried}
        scope.ops.append(Op(op.name, operands, tuple(results.values()), op.attrs, (condition, body), location))
        return tuple(results.get(i, init) for i, init in enumerate(inits))

    def _enter_loop(self, invariants: dict[Value, Value], location: Location, scope: _Scope) -> dict[Value, Value]:
        """`invariants`, with each value that is not a constant passed through a `sw.copy`."""
        entered: dict[Value, Value] = {}
        for value in dict.fromkeys(invariants.values()):
            if value.known is None and value not in self._constants:
                entered[value] = Value(value.type)
                scope.ops.append(Op("sw.copy", (value,), (entered[value],), (), (), location))
        return {original: entered.get(value, value) for original, value in invariants.items()}


def _callee_name(call: Op) -> str:
    return symbols(call.attr("callee") or call.attr("decomposition"))[0]


def _marks_of_call(call: Op) -> Attrs:
    """What a call says to XLA, unless that is only to inline it."""
    marks = tuple([(key, value) for key, value in call.attrs if key in (FRONTEND, "mhlo.backend_config")])
    return () if marks == ((FRONTEND, '{inlineable = "xla_early"}'),) else marks


def _source_in_call(inner: Location, call_site: Location) -> Source:
    """An op of a library's function has no line of the user's, so it takes that of the call."""
    own = inner()
    outer = call_site()
    place = own if own.file else outer
    return Source(place.file, place.line, "/".join(filter(None, (outer.scope, own.scope))))


def _merge_key(name: str, attrs: Attrs, operands: Values, results: Values) -> Hashable:
    """Pure ops without regions compute the same if they have the same key."""
    if len(results) == 1:
        return name, attrs, operands, results[0].type
    return name, attrs, operands, *[value.type for value in results]


def _known_element(op: Op, operands: Values) -> Scalar | None:
    """The one number that the result repeats, if any, for an op of `_MAY_BE_KNOWN`."""
    if op.name in _CONSTANTS:
        values = op.attr("value").values
        return values[0] if values and len(values) == 1 else None
    known = operands[0].known
    if known is None or op.name in _REARRANGEMENTS:
        return known
    old = operands[0].dtype
    new = op.result.dtype
    fits_an_index = is_integer(old) and new in ("i32", "i64") and abs(known) < 1 << 31
    is_exact = old == new or fits_an_index or (known in (0, 1) and bits(new) >= 16)
    if not is_exact:
        return None
    return int(known) if is_integer(new) else known
