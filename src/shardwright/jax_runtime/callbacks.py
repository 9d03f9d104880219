"""Host callbacks. Each crosses the planner as a custom call, and JAX lowers it for real where the plan is embedded.

The call's first operand and result are its *turn*: a number that is handed from one callback to the next, so that they
run in order. It is 0, or else the number under which the exception of one of them is kept.
"""

from __future__ import annotations

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.core import ShapedArray
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.typing import ArrayLike

from shardwright.core.errors import ShardingError
from shardwright.jax_runtime import private
from shardwright.stablehlo.reader.functions import attach_hosted
from shardwright.stablehlo.reader.parse import ops_named
from shardwright.stablehlo.rules.custom import CALLBACK, LAST_TURN

_TURN = ShapedArray((), np.dtype("int32"))
# The latest exceptions, each with its number. Every device raises the same one, so none is ever taken out.
_failures: deque[tuple[int, BaseException]] = deque(maxlen=64)


class Callback(NamedTuple):
    """The user's function, with the types of its operands and results. The turn is not among them."""

    function: Callable[..., Sequence[ArrayLike]]
    operands: tuple[ShapedArray, ...]
    results: tuple[ShapedArray, ...]

    def stage(self, turn: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        """Call it from a JAX function."""
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in (_TURN, *self.results)]
        return io_callback(self._run, shapes, turn, *operands)

    def _run(self, turn: np.int32, *operands: ArrayLike) -> list[ArrayLike]:
        if not int(turn):
            try:
                return [turn, *map(np.asarray, self.function(*operands))]
            except BaseException as error:
                turn = np.int32(1 + secrets.randbelow(1 << 30))  # Other processes draw their own.
                _failures.append((int(turn), error))
        return [turn, *(np.zeros(aval.shape, aval.dtype) for aval in self.results)]


class CallbackLowering:
    """Lowering `rules` that put a custom call in the place of each callback, and the `callbacks` that they met.

    Those are added to `hosted` too: the Python objects that the module's custom calls refer to.
    """

    def __init__(self, hosted: list[object]) -> None:
        self._hosted = hosted
        self.callbacks: list[Callback] = []
        self.rules = [(primitive, partial(self._lower, primitive)) for primitive in private.callback_primitives()]

    def _lower(
        self, primitive: Primitive, ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: object
    ) -> list[ir.Value]:
        callback = Callback(partial(primitive.impl, **params), _plain_avals(ctx.avals_in), _plain_avals(ctx.avals_out))
        op = stablehlo.CustomCallOp(
            [private.ir_type(ctx, aval) for aval in (_TURN, *callback.results)],
            [mlir.ir_constant(np.int32(0)), *operands],
            call_target_name=ir.StringAttr.get(f"{CALLBACK}{len(self.callbacks)}"),
            has_side_effect=ir.BoolAttr.get(True),
        )
        attach_hosted(op, callback, self._hosted)
        self.callbacks.append(callback)
        ctx.set_tokens_out(ctx.tokens_in)
        _turn, *results = op.results
        return results


def lower_callbacks(
    ctx: mlir.LoweringRuleContext, functions: Sequence[ir.Operation], callbacks: Sequence[Callback]
) -> None:
    """Replace the custom calls in `functions` by JAX's own. `ctx` is that of the call of the main one."""
    for function in functions:
        for op in ops_named(function, "stablehlo.custom_call"):
            target = op.attributes["call_target_name"].value
            if target == LAST_TURN:
                _lower_last_turn(ctx, op)
            elif target.startswith(CALLBACK):
                _lower_callback(ctx, op, callbacks[int(target.removeprefix(CALLBACK))])


def _lower_callback(ctx: mlir.LoweringRuleContext, op: ir.Operation, callback: Callback) -> None:
    inner = ctx.replace(avals_in=(_TURN, *callback.operands), avals_out=(_TURN, *callback.results), tokens_out=None)
    with ir.InsertionPoint(op):
        results = mlir.lower_fun(callback.stage)(inner, *op.operands)
    for old, new in zip(op.results, results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def _lower_last_turn(ctx: mlir.LoweringRuleContext, op: ir.Operation) -> None:
    """Make the main function raise at its end if a callback has."""
    terminator = op.parent.regions[0].blocks[0].operations[-1].operation
    tiles = _plain_avals(ctx.avals_out)
    inner = ctx.replace(avals_in=(_TURN, *tiles), avals_out=tiles, tokens_out=None)
    with ir.InsertionPoint(terminator):
        results = mlir.lower_fun(_raise_if_failed)(inner, *op.operands, *terminator.operands)
    for i, result in enumerate(results):
        terminator.operands[i] = result
    op.erase()


def _raise_if_failed(turn: jax.Array, *results: jax.Array) -> list[jax.Array]:
    """The results pass through the test, so every collective is over before it, and none that follows begins."""

    def fail(*results: jax.Array) -> list[jax.Array]:
        io_callback(_raise_failure, None, turn)
        return [jax.numpy.zeros_like(result) for result in results]

    return jax.lax.cond(turn != 0, fail, lambda *results: list(results), *results)


def _raise_failure(turn: np.int32) -> NoReturn:
    for number, error in list(_failures):
        if number == int(turn):
            raise error
    raise ShardingError("A host callback raised in another process. See that one's output.")


def _plain_avals(avals: Iterable[Any]) -> tuple[ShapedArray, ...]:
    """Only their shapes and element types."""
    return tuple(ShapedArray(aval.shape, aval.dtype) for aval in avals)
