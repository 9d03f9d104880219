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
ELEMENTWISE = frozenset(
    [f"stablehlo.{name}" for name in _STABLEHLO.split()] + [f"chlo.{name}" for name in _CHLO.split()]
)

traits.declare(["stablehlo.real", "stablehlo.imag", "stablehlo.select"], [traits.COPIES_ELEMENTS])

# The operands in which an op is linear, whatever their values.
_LINEAR = {"add": (0, 1), "subtract": (0, 1), "negate": (0,), "real": (0,), "imag": (0,), "select": (1, 2)}
# An attribute with those of an op that is linear only where it stands. See `rewrites.accumulation`.
LINEAR_IN = "sw.linear"

traits.declare(["stablehlo.add"], [traits.ADDS])


@rule(*sorted(ELEMENTWISE), traits=[traits.ELEMENTWISE])
def elementwise(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.result.shape)
    return Rule([loops if x.rank else [] for x in op.operands], [loops], linear=_linear_operands(op))


def _linear_operands(op: Op) -> Sequence[int]:
    name = op.name.removeprefix("stablehlo.")
    if name == "multiply" and _is_scale(op.operands[0]):
        return (1,)
    if name == "multiply" and _is_scale(op.operands[1]):
        return (0,)
    if name == "divide" and _is_scale(op.operands[1]) and is_float(op.result.dtype):
        return (0,)
    return _LINEAR.get(name) or op.attr(LINEAR_IN, ())


def _is_scale(x: Value) -> bool:
    """Scaling is linear only by a known finite number: the zeros in a partial sum times infinity would be NaN."""
    return x.known is not None and math.isfinite(x.known) and x.known != 0


@rule("stablehlo.bitcast_convert", traits=[traits.FUSES_INTO_USERS])
def bitcast(op: Op) -> Rule:
    """Every dimension but the one that holds the pieces of a wider element."""
    (x,) = op.operands
    indices = [*parallel(x.shape[: op.result.rank]), None]
    return Rule([indices[: x.rank]], [indices[: op.result.rank]])


@rule("mhlo.add_dependency")
def add_dependency(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.result.shape)
    return Rule([loops, []], [loops])


@rule("stablehlo.map", "mhlo.stochastic_convert")
def mapped(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.result.shape)
    return Rule([loops] * len(op.operands), [loops])


@rule("stablehlo.constant")
def constant(op: Op) -> Rule:
    """Every device has the literal, and cuts its tile from it."""
    known = op.result.known
    if known is None or not op.result.rank:
        return unsplit(op)
    return Rule([], [parallel(op.result.shape)], lambda local: [local.b.full(known, local.types[0])])


@rule("stablehlo.iota", traits=[traits.FUSES_INTO_USERS])
def iota(op: Op) -> Rule:
    """Every dimension: a device counts from its tile's offset."""
    loops = parallel(op.result.shape)
    dim = op.attr("iota_dimension")

    def count_from_offset(local: Local) -> Sequence[Value]:
        axes = local.axes(loops[dim])
        if not axes:
            return local.emit()
        b = local.b
        (type,) = local.types
        positions = b.convert(b.positions(axes, type.shape[dim]), type.dtype)
        return [b.broadcast(positions, type.shape, (dim,))]

    return Rule([], [loops], count_from_offset)


@rule("stablehlo.rng_bit_generator")
def random_bits(op: Op) -> Rule:
    """None: the stream is the back end's own, so each device draws all of it and keeps its tile."""
    return unsplit(op)


@rule("stablehlo.rng", traits=[traits.NONDETERMINISTIC])
def stateless_random(op: Op) -> Rule:
    """None: one device draws, and an all-reduce gives the others the same numbers."""

    def draw_once(local: Local) -> Sequence[Value]:
        b = local.b
        axes = b.mesh.axes
        low, high, _ = local.tiles
        (drawn,) = local.emit([low, high, b.literal(Dense.ints(op.result.shape))])
        return [b.all_reduce(b.count_once(drawn, axes, "sum"), axes, "sum")]

    return Rule([[], [], [None]], [[None] * op.result.rank], draw_once)


@rule("stablehlo.after_all", "stablehlo.create_token", "stablehlo.tuple", "stablehlo.get_tuple_element")
def tokens_and_tuples(op: Op) -> Rule:
    """Tokens are on every device. A tuple is taken apart, unless an op without a rule needs it."""
    return unsplit(op)
