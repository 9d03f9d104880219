"""A call ahead of time: what `trace`, `lower` and `eval_shape` give."""

from __future__ import annotations

from typing import Any

import jax

from shardwright.api.call import Call
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Type
from shardwright.core.planner.boundary import Port
from shardwright.jax_runtime import private
from shardwright.jax_runtime.context import on_mesh
from shardwright.jax_runtime.embed import as_named
from shardwright.jax_runtime.uneven import Padded, is_uneven


def traced(call: Call, dynamic: Any) -> jax.stages.Traced:
    """The plan's program under a `jax.jit` that takes `dynamic`, the pair of positional and keyword arguments."""
    runner, extra = call.plan._runner_on(call.settings.shown_mesh), len(call.constants)
    if runner.odd_ins:
        raise ShardingError("JAX cannot lower for an uneven or partial argument. Call the function, or run its plan.")

    def run(*args: Any, **kwargs: Any) -> Any:
        arrays = [*call.constants, *jax.tree.leaves((args, kwargs))]
        result = call.finish(arrays, call.run(arrays, runner, donates=False))
        return jax.tree.map(lambda x: Padded(x) if is_uneven(x) else x, result, is_leaf=is_uneven)

    leaves, tree = jax.tree.flatten(dynamic, is_uneven)
    shardings = runner.in_shardings[len(runner.ins) - len(leaves) :]
    shapes = [shape.update(sharding=sharding) for shape, sharding in zip(call.shapes[extra:], shardings, strict=True)]
    shapes = [
        jax.ref.AbstractRef(private.aval_of(shape)) if i in call.staged.refs else shape  # type: ignore[misc]
        for i, shape in enumerate(shapes, extra)
    ]
    args, kwargs = tree.unflatten(shapes)
    by_position, by_name = tree.unflatten(i + extra in call.donated for i in range(len(leaves)))
    run.__name__ = call.original.__name__
    jitted = jax.jit(
        run,
        out_shardings=call.caller.out_tree(runner.out_shardings),
        donate_argnums=[i for i, flags in enumerate(by_position) if any(jax.tree.leaves(flags))],
        donate_argnames=[name for name, flags in by_name.items() if any(jax.tree.leaves(flags))],
        **runner.jit_options,
    )
    with on_mesh(runner.devices):
        return jitted.trace(*args, **kwargs)


def result_shapes(call: Call) -> Any:
    """Nothing is planned, so a shape has a sharding only where that is promised in full and JAX can say it."""
    shapes = []
    for shape, promise, holding in zip(call.results, call.promises(1), call.holdings[1], strict=True):
        port = Port(Type(shape.shape, "f32"), promise.sharding)
        named = None if promise.open else as_named(port, holding, call.settings.shown_mesh)
        shapes.append(shape if named is None else shape.update(sharding=named))
    return call.caller.out_tree(shapes)
