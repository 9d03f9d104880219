"""Join the library calls that factor a tall or a wide matrix into an `sw.qr` or an `sw.svd`, whose rules can split it.

A QR is two calls, of which the first gives a matrix as large as its operand. An SVD may give a square as large as the
long side. They are joined only if no more of those is read than the reduced factorisation has.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from shardwright.core.ir import Attrs, Op, Region, Value, traits
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.ir.text import string_literal
from shardwright.stablehlo.marks import marks_of
from shardwright.stablehlo.rules.opaque import call_target
from shardwright.stablehlo.rules.qr import GEQRF, ORGQR, QrCalls, SvdCall, is_long

_SVD = re.compile(r"(?P<library>lapack_[sdcz]|(cu|hip)solver_)ges(dd|vd|vd(?P<gives_v>[jp]))_ffi")


def join_factorisations(region: Region) -> Region:
    if not any(map(_is_factorisation, region.walk())):
        return region
    region = without_dead_ops(region)
    joiner = _Joiner(region)
    for op in filter(_is_factorisation, region.walk()):
        if _calls(op, GEQRF):
            joiner.join_qr(op)
        else:
            joiner.join_svd(op)
    return joiner.rewritten(region)


def _calls(op: Op, targets: re.Pattern[str]) -> bool:
    return op.name == "stablehlo.custom_call" and bool(targets.fullmatch(call_target(op))) and not marks_of(op)


def _is_factorisation(op: Op) -> bool:
    return (_calls(op, GEQRF) and is_long(op, results=2)) or (_calls(op, _SVD) and is_long(op, results=5))


class _Joiner:
    def __init__(self, region: Region) -> None:
        self._users: dict[Value, list[Op]] = defaultdict(list)
        self._returned = set(region.returns)
        self._replacements: dict[Op, list[Op]] = {}
        self._shortened: dict[Value, Value] = {}
        for op in region.walk():
            for value in op.operands:
                self._users[value].append(op)
            if op.name in CONTROL_FLOW:
                self._returned.update(*(inner.returns for inner in op.regions))

    def rewritten(self, region: Region) -> Region:
        def shortened(values: Sequence[Value]) -> list[Value]:
            return [self._shortened.get(value, value) for value in values]

        ops = [new for op in region.ops for new in self._replacements.get(op, [op])]
        ops = [op.with_operands(shortened(op.operands)).with_results(shortened(op.results)) for op in ops]
        return region.with_ops(op.map_control_flow(self.rewritten) for op in ops)

    def join_qr(self, geqrf: Op) -> None:
        reflectors, scales = geqrf.results
        rows, columns = reflectors.shape[-2:]
        products = [op for op in self._users[reflectors] if _calls(op, ORGQR) and op.operands == geqrf.results][:1]
        if rows < columns or not self._shorten(reflectors, reflectors.rank - 2, columns, ignoring=products):
            return
        calls = QrCalls(_for_any_shape(geqrf), _for_any_shape(products[0]) if products else ())
        results = (reflectors, scales, *(op.result for op in products))
        self._replacements[geqrf] = [Op("sw.qr", geqrf.operands, results, (("qr", calls),), (), geqrf.location)]
        self._replacements.update({op: [] for op in products})

    def join_svd(self, op: Op) -> None:
        (a,) = op.operands
        call = _svd_call(op)
        scratch, values, *_, status = op.results
        long = op.results[call.long]
        if self._is_used(scratch):
            return
        results = [values, status, op.results[call.short], long]
        if not self._is_used(long):
            del results[3 if self._is_used(op.results[call.short]) else 2 :]
        else:
            across = a.rank - 1 if call.in_columns else a.rank - 2
            rank = min(a.shape[-2:])
            if long.shape[across] > rank and not self._shorten(long, across, rank):
                return
        attrs = (("svd", call), ("qr", _qr_beside(op)))
        self._replacements[op] = [Op("sw.svd", (a,), tuple(results), attrs, (), op.location)]

    def _is_used(self, value: Value) -> bool:
        return bool(self._users[value]) or value in self._returned

    def _shorten(self, value: Value, dim: int, size: int, ignoring: Sequence[Op] = ()) -> bool:
        """Cut a dimension to `size`, if only slices read it, up to there. They may follow a conjugate transpose."""
        dims = {value: dim}
        pending = [value]
        passed = []
        for x in pending:
            for op in self._users[x]:
                if op in ignoring or (op.name == "stablehlo.slice" and op.attr("limit_indices")[dims[x]] <= size):
                    continue
                if op.name != "stablehlo.transpose" and op.name not in traits.ELEMENTWISE:
                    return False
                if op.result not in dims:
                    dims[op.result] = op.attr("permutation", range(x.rank)).index(dims[x])
                    pending.append(op.result)
                    passed.append(op)
        mixes = any(len({dims.get(x) for x in op.operands}) > 1 for op in passed)
        if mixes or not self._returned.isdisjoint(dims):
            return False
        self._shortened.update({x: Value(x.type.with_dim(own, size)) for x, own in dims.items()})
        return True


def _for_any_shape(call: Op) -> Attrs:
    return call.attrs_with(**{"sdy.sharding_rule": None})


def _svd_call(op: Op) -> SvdCall:
    (a,) = op.operands
    rows, columns = a.shape[-2:]
    letters = {rows: "m", columns: "n"}

    def dims_of(result: Value) -> str:
        """Vectors that are not computed may be one number, with no batch."""
        if result.rank < a.rank - 2:
            return ""
        return "b" + "".join(letters[size] for size in result.shape[a.rank - 2 :])

    target = _SVD.fullmatch(call_target(op))
    assert target
    # The left vectors come first, but a library that takes only tall matrices gives those of a wide one swapped.
    long = 2 if max(rows, columns) in op.results[2].shape[-2:] else 3
    return SvdCall(
        _for_any_shape(op),
        tuple((result.dtype, dims_of(result)) for result in op.results),
        long,
        in_columns=rows > columns or bool(target["gives_v"]),
    )


def _qr_beside(svd: Op) -> QrCalls:
    """The calls for a QR in the library of `svd`, as JAX writes them. They work in place, on column-major matrices."""
    target = _SVD.fullmatch(call_target(svd))
    assert target
    library = target["library"]
    rank = svd.operands[0].rank
    batch = list(reversed(range(rank - 2)))
    matrix = f"dense<{[rank - 2, rank - 1, *batch]}> : tensor<{rank}xindex>"
    vector = f"dense<{[rank - 2, *batch] if batch else 0}> : tensor<{rank - 1}xindex>"

    def call(name: str, operands: Sequence[str], results: Sequence[str]) -> Attrs:
        alias = (
            f"output_tuple_indices = {[0] if len(results) > 1 else []}, operand_index = 0, operand_tuple_indices = []"
        )
        changes = {
            "call_target_name": string_literal(f"{library}{name}_ffi"),
            "mhlo.backend_config": "{}",
            "operand_layouts": f"[{', '.join(operands)}]",
            "result_layouts": f"[{', '.join(results)}]",
            "output_operand_aliases": f"[#stablehlo.output_operand_alias<{alias}>]",
            "sdy.sharding_rule": None,
        }
        return svd.attrs_with(**changes)

    product = "ungqr" if library in ("lapack_c", "lapack_z") else "orgqr"
    return QrCalls(call("geqrf", [matrix], [matrix, vector]), call(product, [matrix, vector], [matrix]))
