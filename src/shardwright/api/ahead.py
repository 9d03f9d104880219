"""A call ahead of time: what `trace`, `lower` and `eval_shape` give."""

from __future__ import annotations

import jax

from shardwright.api.boundary import PyTree
from shardwright.api.call import Call
from shardwright.api.parameters import Dynamic
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Type
from shardwright.core.planner.boundary import Port
from shardwright.jax_runtime import private
from shardwright.jax_runtime.context import on_mesh
from shardwright.jax_runtime.runner import Runner, named_sharding_of
from shardwright.jax_runtime.uneven import Padded, is_uneven


def trace_plan(call: Call, dynamic: Dynamic) -> jax.stages.Traced:
    """The plan's program under a `jax.jit` that takes arguments like `dynamic`."""
    runner = call.plan._runner_on(call.settings.shown_mesh)
    if runner.uneven_ins:
        raise ShardingError("JAX cannot lower for an uneven or partial argument. Call the function, or run its plan.")

    def run(*args: PyTree, **kwargs: PyTree) -> PyTree:
        arrays = [*call.constants, *jax.tree.leaves((args, kwargs))]
        result = call.finish(arrays, call.run(arrays, runner, inline=True))
        return jax.tree.map(lambda x: Padded(x) if is_uneven(x) else x, result, is_leaf=is_uneven)

    run.__name__ = call.function.__name__
    _, tree = jax.tree.flatten(dynamic, is_uneven)
    positions = range(len(call.constants), len(call.arguments))
    donated_args, donated_kwargs = tree.unflatten(i in call.donated for i in positions)
    jitted = jax.jit(
        run,
        out_shardings=call.caller.out_tree(runner.out_shardings),
        donate_argnums=[i for i, flags in enumerate(donated_args) if any(jax.tree.leaves(flags))],
        donate_argnames=[name for name, flags in donated_kwargs.items() if any(jax.tree.leaves(flags))],
        **runner.jit_options,
    )
    args, kwargs = tree.unflatten(_abstract_argument(call, runner, i) for i in positions)
    with on_mesh(runner.devices):
        return jitted.trace(*args, **kwargs)


def _abstract_argument(call: Call, runner: Runner, position: int) -> object:
    sharding = runner.in_shardings[position - len(call.arguments)]  # The runner may have more constants in front.
    shape = call.arguments[position].shape.update(sharding=sharding)
    if position in call.staged.refs:
        return jax.ref.AbstractRef(private.aval_of(shape))
    return shape


def result_shapes(call: Call) -> PyTree:
    """Nothing is planned, so a shape has a sharding only where that is promised in full and JAX can say it."""
    shapes = []
    for leaf, promise in zip(call.results, call.promises(call.results), strict=True):
        port = Port(Type(leaf.shape.shape, "f32"), promise.sharding)
        named = None if promise.open else named_sharding_of(port, leaf.holding, call.settings.shown_mesh)
        shapes.append(leaf.shape if named is None else leaf.shape.update(sharding=named))
    return call.caller.out_tree(shapes)
