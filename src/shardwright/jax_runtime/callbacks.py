"""Host callbacks. Each crosses the planner as a custom call, and JAX lowers it for real where the plan is embedded.

The call's first operand and result are its *turn*: a number that is handed from one callback to the next, so that they
run in order. It is 0, or else the number under which the exception of one of them is kept.
"""

from __future__ import annotations

import secrets
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from shardwright.core.errors import ShardingError
from shardwright.jax_runtime import private
from shardwright.stablehlo.reader.module import HOSTED
from shardwright.stablehlo.reader.parse import ops_named
from shardwright.stablehlo.rules.custom import CALLBACK, LAST_TURN

_TURN = jax.core.ShapedArray((), np.dtype("int32"))
_failures: deque[tuple[int, BaseException]] = deque(maxlen=64)


class Callback(NamedTuple):
    function: Callable[..., Sequence[Any]]
    operands: tuple[Any, ...]
    results: tuple[Any, ...]

    def staged(self, *arrays: Any) -> list[Any]:
        return io_callback(self._run, [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (_TURN, *self.results)], *arrays)

    def _run(self, turn: Any, *values: Any) -> list[Any]:
        if not int(turn):
            try:
                return [turn, *map(np.asarray, self.function(*values))]
            except BaseException as error:
                turn = np.int32(1 + secrets.randbelow(1 << 30))  # Other processes draw their own.
                _failures.append((int(turn), error))
        return [turn, *(np.zeros(aval.shape, aval.dtype) for aval in self.results)]


def _raise(turn: Any) -> None:
    for number, error in list(_failures):
        if number == int(turn):
            raise error
    raise ShardingError("A host callback raised in another process. See that one's output.")


def _unless_failed(turn: jax.Array, *results: jax.Array) -> list[jax.Array]:
    """The results pass through the test, so every collective is over before it, and none that follows begins."""

    def fail(*results: jax.Array) -> list[jax.Array]:
        io_callback(_raise, None, turn)
        return [jax.numpy.zeros_like(result) for result in results]

    return jax.lax.cond(turn != 0, fail, lambda *results: list(results), *results)


class Callbacks:
    """The lowering rules for one module, and the callbacks that they met. Those are added to `hosted` too."""

    def __init__(self, hosted: list[Any]) -> None:
        self.found, self.hosted = list[Callback](), hosted
        self.rules = [(primitive, partial(self._stand_in, primitive)) for primitive in private.callback_primitives()]

    def _stand_in(self, primitive: Any, ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any) -> Any:
        ins, outs = ([jax.core.ShapedArray(a.shape, a.dtype) for a in side] for side in (ctx.avals_in, ctx.avals_out))  # type: ignore[union-attr]
        op = stablehlo.CustomCallOp(
            [private.ir_type(ctx, aval) for aval in (_TURN, *outs)],
            [mlir.ir_constant(np.int32(0)), *operands],
            call_target_name=ir.StringAttr.get(f"{CALLBACK}{len(self.found)}"),
            has_side_effect=ir.BoolAttr.get(True),
        )
        op.attributes[HOSTED] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(self.hosted))
        self.found.append(Callback(partial(primitive.impl, **params), tuple(ins), tuple(outs)))
        self.hosted.append(self.found[-1])
        ctx.set_tokens_out(ctx.tokens_in)
        return list(op.results)[1:]


def attach(ctx: mlir.LoweringRuleContext, functions: Sequence[ir.Operation], callbacks: Sequence[Callback]) -> None:
    """Replace the custom calls in `functions` by JAX's own. `ctx` is that of the call of the main one."""
    for op in [op for function in functions for op in ops_named(function, "stablehlo.custom_call")]:
        target = op.attributes["call_target_name"].value
        if target == LAST_TURN:
            end = op.parent.regions[0].blocks[0].operations[-1].operation
            tiles = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_out]  # type: ignore[union-attr]
            inner = ctx.replace(avals_in=(_TURN, *tiles), avals_out=tiles, tokens_out=None)
            with ir.InsertionPoint(end):
                for i, result in enumerate(mlir.lower_fun(_unless_failed)(inner, *op.operands, *end.operands)):
                    end.operands[i] = result
            op.erase()
        elif target.startswith(CALLBACK):
            callback = callbacks[int(target.removeprefix(CALLBACK))]
            inner = ctx.replace(
                avals_in=(_TURN, *callback.operands), avals_out=(_TURN, *callback.results), tokens_out=None
            )
            with ir.InsertionPoint(op):
                results = mlir.lower_fun(callback.staged)(inner, *op.operands)
            for old, new in zip(op.results, results, strict=True):
                old.replace_all_uses_with(new)
            op.erase()
