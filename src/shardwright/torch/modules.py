"""Run a `torch.nn.Module` on JAX arrays, through torchax."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardwright.core.errors import ShardingError
from shardwright.torch.bridge import environment


def _array(tensor: torch.Tensor) -> np.ndarray:
    """On the host, so that no device holds a whole parameter before it is sharded."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    array = tensor.numpy()
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _tensors(result: Any) -> Any:
    """Only tensors, in dicts, lists and tuples. What else a model returns, such as a cache object, is dropped."""
    if isinstance(result, Mapping):
        return {key: kept for key, value in result.items() if (kept := _tensors(value)) is not None}
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_tensors, result))
    return result if isinstance(result, torch.Tensor) else None


def from_module(module: torch.nn.Module) -> tuple[Callable[..., Any], dict[str, np.ndarray]]:
    """A function `f(parameters, *args, **kwargs)` for `sw.jit` and `jax.grad`, and the module's parameters by name.

    Tied parameters appear once. Buffers are constants, so running statistics are not updated. In training mode, pass a
    JAX key as `dropout_key`, or every call drops the same elements. The arrays share the module's memory.
    """
    if not isinstance(module, torch.nn.Module):
        raise ShardingError(f"from_module takes a torch.nn.Module, not a {type(module).__name__}.")
    buffers = {name: _array(buffer) for name, buffer in module.named_buffers()}

    def wrapped(x: Any) -> Any:
        return environment.j2t_iso(jnp.asarray(x)) if isinstance(x, np.ndarray | jax.Array) else x

    def function(parameters: Mapping[str, Any], *args: Any, dropout_key: jax.Array | None = None, **kwargs: Any) -> Any:
        state, args, kwargs = jax.tree.map(wrapped, ({**buffers, **parameters}, args, kwargs))
        with environment, nullcontext() if dropout_key is None else environment.override_property(prng=dropout_key):
            result = torch.func.functional_call(module, state, args, kwargs)
        return environment.t2j_iso(_tensors(result))

    function.__name__ = type(module).__name__
    return function, {name: _array(parameter) for name, parameter in module.named_parameters()}
