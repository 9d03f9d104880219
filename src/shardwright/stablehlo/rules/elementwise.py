"""Ops that treat every element alone, and ops that make elements from nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardwright.core.ir import Dense, Op, Value, traits
from shardwright.core.ir.types import is_float
from shardwright.core.rules import Rule, parallel, rule, unsplit
from shardwright.stablehlo.device import Local

_STABLEHLO = """abs add and atan2 cbrt ceil clamp compare complex convert cosine count_leading_zeros divide exponential
exponential_minus_one floor imag is_finite log log_plus_one logistic maximum minimum multiply negate not or popcnt power
real reduce_precision remainder round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic
shift_right_logical sign sine sqrt subtract tan tanh xor exp2 fma log2"""
_CHLO = """acos acosh asin asinh atan atanh bessel_i1e conj cosh digamma erf erf_inv erfc is_inf is_neg_inf is_pos_inf
lgamma mulhi next_after polygamma sinh square tan zeta"""
ELEMENTWISE = frozenset([*(f"stablehlo.{n}" for n in _STABLEHLO.split()), *(f"chlo.{n}" for n in _CHLO.split())])

traits.declare(["stablehlo.real", "stablehlo.imag", "stablehlo.select"], [traits.COPIES_ELEMENTS])

_LINEAR = {"add": (0, 1), "subtract": (0, 1), "negate": (0,), "real": (0,), "imag": (0,), "select": (1, 2)}


@rule(*sorted(ELEMENTWISE), traits=[traits.ELEMENTWISE])
def elementwise(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.result.shape)
    return Rule([loops if v.rank else [] for v in op.operands], [loops], linear=_linear(op))


def _linear(op: Op) -> Sequence[int]:
    name = op.name.removeprefix("stablehlo.")
    # Scaling is linear only by a known finite number: the zeros in a partial sum times infinity would be NaN.
    scales = [v.known is not None and math.isfinite(v.known) and v.known != 0 for v in op.operands]
    if name == "multiply" and any(scales):
        return (1 - scales.index(True),)
    if name == "divide" and scales[1] and is_float(op.result.dtype):
        return (0,)
    return _LINEAR.get(name, ())


@rule("stablehlo.bitcast_convert", traits=[traits.FUSES_INTO_USERS])
def bitcast(op: Op) -> Rule:
    """Every dimension but the one that holds the pieces of a wider element."""
    x, y = op.operands[0], op.result
    loops = parallel(x.shape[: y.rank])
    return Rule([[*loops, None][: x.rank]], [[*loops, None][: y.rank]])


@rule("stablehlo.map")
def mapped(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.result.shape)
    return Rule([loops] * len(op.operands), [loops])


@rule("stablehlo.constant")
def constant(op: Op) -> Rule:
    """Every device has the literal, and cuts its tile from it."""
    if (known := op.result.known) is None or not op.result.rank:
        return unsplit(op)
    return Rule([], [parallel(op.result.shape)], lambda local: [local.b.full(known, local.types[0])])


@rule("stablehlo.iota", traits=[traits.FUSES_INTO_USERS])
def iota(op: Op) -> Rule:
    """Every dimension: a device counts from its tile's offset."""
    loops, dim = parallel(op.result.shape), op.attr("iota_dimension")

    def count_from_offset(local: Local) -> Sequence[Value]:
        b, (type,), axes = local.b, local.types, local.axes(loops[dim])
        if not axes:
            return local.emit()
        return [b.broadcast(b.convert(b.positions(axes, type.shape[dim]), type.dtype), type.shape, (dim,))]

    return Rule([], [loops], count_from_offset)


@rule("stablehlo.rng_bit_generator")
def random_bits(op: Op) -> Rule:
    """None: the stream is the back end's own, so each device draws all of it and keeps its tile."""
    return unsplit(op)


@rule("stablehlo.rng", traits=[traits.NONDETERMINISTIC])
def stateless_random(op: Op) -> Rule:
    """None: one device draws, and an all-reduce gives the others the same numbers."""

    def draw_once(local: Local) -> Sequence[Value]:
        b, axes = local.b, local.b.mesh.axes
        (drawn,) = local.emit([*local.tiles[:2], b.literal(Dense.ints(op.result.shape))])
        return [b.all_reduce(b.count_once(drawn, axes, "sum"), axes, "sum")]

    return Rule([[], [], [None]], [[None] * op.result.rank], draw_once)


@rule("stablehlo.after_all", "stablehlo.create_token", "stablehlo.tuple", "stablehlo.get_tuple_element")
def plumbing(op: Op) -> Rule:
    """Tokens are on every device. A tuple is taken apart, unless an op without a rule needs it."""
    return unsplit(op)
