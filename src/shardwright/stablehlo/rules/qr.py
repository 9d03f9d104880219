"""The QR factorisation of a matrix that is split along its long side, and the SVD that follows from it.

A Householder QR of n columns sees the rows below the n-th only through their inner products. So each device may replace
its share of those rows by their triangular factor, and the first n rows on top of all these triangles have the same R,
and the same reflectors, as the whole matrix. The signs are thus those of one device, which a plain TSQR would lose.

`rewrites.long_matrices` makes the ops `sw.qr` and `sw.svd`. They keep the attributes of the library's calls.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from shardwright.core.ir import Attrs, Op, Struct, Type, Value, traits
from shardwright.core.ir.types import is_complex
from shardwright.core.rules import Index, Loop, Rule, parallel, rule
from shardwright.core.sharding import Axes
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.rules.opaque import with_zeroed_padding

# The call that gives R with the reflectors below it, and their scales; and the one that multiplies those out to Q.
GEQRF = re.compile(r"lapack_[sdcz]geqrf_ffi|(cu|hip)solver_geqrf_ffi|Qr")
ORGQR = re.compile(r"lapack_[sdcz](or|un)gqr_ffi|(cu|hip)solver_orgqr_ffi|ProductOfElementaryHouseholderReflectors")

# With less, a tile has fewer rows than its triangle even on two devices.
_MIN_ASPECT = 2

_CALL = "stablehlo.custom_call"
_FULL_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"


def is_long(call: Op, results: int) -> bool:
    """Whether a call takes only matrices that are tall or wide enough to be split, and has so many `results`."""
    if len(call.operands) != 1 or len(call.results) != results:
        return False
    sides = call.operands[0].shape[-2:]
    return call.operands[0].type.size > 0 and max(sides, default=0) >= _MIN_ASPECT * min(sides, default=1)


class QrCalls(NamedTuple):
    """The attributes of the two calls. `orgqr` is empty where Q is not needed."""

    geqrf: Attrs
    orgqr: Attrs

    def factor(self, b: StableHloBuilder, a: Value) -> tuple[Value, ...]:
        scales = a.type.with_shape((*a.shape[:-2], min(a.shape[-2:])))
        return b.emit(_CALL, (a,), (a.type, scales), self.geqrf)

    def q(self, b: StableHloBuilder, reflectors: Value, scales: Value) -> Value:
        return b.emit(_CALL, (reflectors, scales), (reflectors.type,), self.orgqr)[0]


class SvdCall(NamedTuple):
    """A library's SVD, whose results are a scratch matrix, the values, two sets of vectors and a status.

    Attributes:
        results: the element type and the dimensions of each: "b" for the batch, "m" for rows and "n" for columns.
        long: the position of the vectors that are as long as the matrix's long side.
        in_columns: whether those are the columns of their result, and not its rows.
    """

    attrs: Attrs
    results: tuple[tuple[str, str], ...]
    long: int
    in_columns: bool

    @property
    def short(self) -> int:
        return 3 if self.long == 2 else 2

    def emit(self, b: StableHloBuilder, a: Value) -> tuple[Value, ...]:
        sizes = {"b": a.shape[:-2], "m": a.shape[-2:-1], "n": a.shape[-1:]}
        types = [Type(sum((sizes[letter] for letter in dims), ()), dtype) for dtype, dims in self.results]
        return b.emit(_CALL, (a,), types, self.attrs)


class _TallQr:
    """The QR of a matrix whose rows `axes` split. Every tile has at least as many rows as columns, and zero padding.

    Attributes:
        top: the first n rows of what `geqrf` would give for the whole matrix. R is its upper triangle.
        scales: those of the reflectors.
    """

    def __init__(self, b: DeviceBuilder, calls: QrCalls, tile: Value, axes: Axes) -> None:
        self._b = b
        self._calls = calls
        self._axes = axes
        self._rows = rows = tile.rank - 2
        self._n = n = tile.shape[-1]
        self._is_first = b.compare(b.axis_index(axes), "EQ", 0)
        head = b.broadcast_from_first(b.slice(tile, rows, 0, n), axes)
        # Zeros in place of the head go last. As pivots, they would get a share of Q wherever the tile lacks full rank.
        without_head = b.pad(b.slice(tile, rows, n, tile.shape[rows]), rows, 0, n)
        self._own = calls.factor(b, b.select(self._is_first, without_head, tile))
        triangles = b.all_gather(_upper_triangle(b, b.slice(self._own[0], rows, 0, n)), axes, rows)
        self._stacked, self.scales = calls.factor(b, b.concatenate([head, triangles], rows))
        self.top = b.slice(self._stacked, rows, 0, n)

    def q(self, times: Value | None = None) -> Value:
        """This device's rows of Q, or of its product with a square matrix."""
        b = self._b
        rows = self._rows
        n = self._n
        stacked = self._calls.q(b, self._stacked, self.scales)
        head = b.slice(stacked, rows, 0, n)
        share = b.window(stacked, rows, b.add(b.offset(self._axes, n), n), n)
        if times:
            head = _matmul(b, head, times)
            share = _matmul(b, share, times)
        tile = _matmul(b, self._calls.q(b, *self._own), share)
        with_head = b.concatenate([head, b.slice(tile, rows, 0, tile.shape[rows] - n)], rows)
        return b.select(self._is_first, with_head, tile)


def _upper_triangle(b: StableHloBuilder, x: Value) -> Value:
    return b.select(b.compare(b.iota(x.shape, x.rank - 2), "LE", b.iota(x.shape, x.rank - 1)), x, 0)


def _matmul(b: StableHloBuilder, x: Value, y: Value) -> Value:
    batch = tuple(range(x.rank - 2))
    numbers = Struct("stablehlo.dot", ()).changed(
        lhs_batching_dimensions=batch,
        rhs_batching_dimensions=batch,
        lhs_contracting_dimensions=(x.rank - 1,),
        rhs_contracting_dimensions=(x.rank - 2,),
    )
    type = x.type.with_dim(x.rank - 1, y.shape[-1])
    return b.op("dot_general", (x, y), type, dot_dimension_numbers=numbers, precision_config=_FULL_PRECISION)


def _adjoint(b: StableHloBuilder, x: Value) -> Value:
    """The conjugate transpose."""
    x = b.move_dim(x, x.rank - 1, x.rank - 2)
    if not is_complex(x.dtype):
        return x
    part = x.type.with_dtype(x.dtype.removeprefix("complex<").removesuffix(">"))
    return b.op("complex", (b.op("real", (x,), part), b.op("negate", (b.op("imag", (x,), part),), part)), x.type)


class _Matrices:
    """The loops of an op on a batch of matrices. Only the long side can be split, and into no less than squares."""

    def __init__(self, a: Value) -> None:
        self._a = a
        self._short = min(a.shape[-2:])
        self.is_tall = a.shape[-1] == self._short
        self.batch: list[Index] = [*parallel(a.shape[:-2])]
        self.long = Loop(max(a.shape[-2:]), moves=True)
        self.vector = [*self.batch, None]
        self.square = [*self.batch, None, None]

    def oblong(self, is_tall: bool) -> list[Index]:
        return [*self.batch, self.long, None] if is_tall else [*self.batch, None, self.long]

    def rule(self, results: Sequence[Sequence[Index]], emit: partial[Sequence[Value]], calls: int = 1) -> Rule:
        """Unsplit, the op is so many `calls`, and each has the flops that any custom call on matrices is given."""
        return Rule(
            [self.oblong(self.is_tall)],
            results,
            emit,
            flops=calls * self._a.type.size * float(self._short),
            reads=(calls,),
            writes=calls,
            allows=lambda counts: counts.get(self.long, 1) * self._short <= self.long.size,
        )


@rule("sw.qr", traits=[traits.OWN_KERNEL])
def qr(op: Op) -> Rule:
    """Batch dimensions, for nothing; the rows of a tall matrix by gathering a triangle from each device.

    The results are the `top` and the `scales` of `_TallQr`, and then Q if that is needed.
    """
    loops = _Matrices(op.operands[0])
    results = [loops.square, loops.vector, loops.oblong(is_tall=True)][: len(op.results)]
    return loops.rule(results, partial(_emit_qr, loops.long), calls=len(op.results) - 1)


def _emit_qr(rows: Loop, local: Local) -> Sequence[Value]:
    b = local.b
    calls: QrCalls = local.op.attr("qr")
    (tile,) = with_zeroed_padding(local)
    if axes := local.axes(rows):
        tall = _TallQr(b, calls, tile, axes)
        return [tall.top, tall.scales, tall.q()] if calls.orgqr else [tall.top, tall.scales]
    reflectors, scales = calls.factor(b, tile)
    top = b.slice(reflectors, tile.rank - 2, 0, tile.shape[-1])
    return [top, scales, calls.q(b, reflectors, scales)] if calls.orgqr else [top, scales]


@rule("sw.svd", traits=[traits.OWN_KERNEL])
def svd(op: Op) -> Rule:
    """Batch dimensions, for nothing; the long side of a tall or a wide matrix by a QR, and the SVD of its small R.

    The results are the values and the status, and then the short and the long vectors, as far as they are needed.
    """
    loops = _Matrices(op.operands[0])
    call: SvdCall = op.attr("svd")
    results = [loops.vector, loops.batch, loops.square, loops.oblong(call.in_columns)][: len(op.results)]
    # The libraries, too, start with a QR and end by multiplying with Q.
    return loops.rule(results, partial(_emit_svd, loops), calls=3 if len(results) == 4 else 1)


def _emit_svd(loops: _Matrices, local: Local) -> Sequence[Value]:
    b = local.b
    call: SvdCall = local.op.attr("svd")
    (tile,) = with_zeroed_padding(local)
    axes = local.axes(loops.long)
    if axes:
        tall = _TallQr(b, local.op.attr("qr"), tile if loops.is_tall else _adjoint(b, tile), axes)
        r = _upper_triangle(b, tall.top)
        tile = r if loops.is_tall else _adjoint(b, r)
    found = call.emit(b, tile)
    results = [found[1], found[4], found[call.short]]
    if len(local.types) <= len(results):
        return results[: len(local.types)]
    vectors = found[call.long]
    if not axes:
        across = tile.rank - 1 if call.in_columns else tile.rank - 2
        return [*results, b.slice(vectors, across, 0, min(tile.shape[-2:]))]
    return [*results, tall.q(vectors) if call.in_columns else _adjoint(b, tall.q(_adjoint(b, vectors)))]


def wide_qr(op: Op) -> Rule:
    """For the `geqrf` of a wide matrix, whose first square alone decides the reflectors. All devices get that."""
    loops = _Matrices(op.operands[0])
    return loops.rule([loops.oblong(is_tall=False), loops.vector], partial(_emit_wide_qr, loops.long))


def _emit_wide_qr(columns: Loop, local: Local) -> Sequence[Value]:
    b = local.b
    calls = QrCalls(local.op.attrs_with(**{"sdy.sharding_rule": None}), ())
    (tile,) = with_zeroed_padding(local)
    axes = local.axes(columns)
    if not axes:
        return calls.factor(b, tile)
    dim = tile.rank - 1
    n, width = tile.shape[-2:]
    head = b.broadcast_from_first(b.slice(tile, dim, 0, n), axes)
    both, scales = calls.factor(b, b.concatenate([head, tile], dim))
    with_head = b.concatenate([b.slice(both, dim, 0, n), b.slice(both, dim, 2 * n, n + width)], dim)
    is_first = b.compare(b.axis_index(axes), "EQ", 0)
    return [b.select(is_first, with_head, b.slice(both, dim, n, n + width)), scales]
