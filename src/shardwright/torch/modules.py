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


def from_module(module: torch.nn.Module) -> tuple[Callable[..., Any], dict[str, np.ndarray]]:
    """A function `f(parameters, *args, **kwargs)` for `sw.jit` and `jax.grad`, and the module's parameters by name.

    Tied parameters appear once. Buffers are constants, so running statistics are not updated. In training mode, pass a
    JAX key as `dropout_key`, or every call drops the same elements. The arrays share the module's memory.
    """
    if not isinstance(module, torch.nn.Module):
        raise ShardingError(f"from_module takes a torch.nn.Module, not a {type(module).__name__}.")
    buffers = {name: _to_numpy(buffer) for name, buffer in module.named_buffers()}

    def function(
        parameters: Mapping[str, object], *args: object, dropout_key: jax.Array | None = None, **kwargs: object
    ) -> object:
        state = {**buffers, **parameters}
        state, args, kwargs = jax.tree.map(_wrap_if_array, (state, args, kwargs))
        with environment, nullcontext() if dropout_key is None else environment.override_property(prng=dropout_key):
            result = torch.func.functional_call(module, state, args, kwargs)
        return environment.t2j_iso(_keep_tensors(result))  # Each tensor gives back the JAX array that it wraps.

    function.__name__ = type(module).__name__
    return function, {name: _to_numpy(parameter) for name, parameter in module.named_parameters()}


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """An array on the host, so that no device holds a whole parameter before it is sharded."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:  # PyTorch knows no NumPy type for it, so it goes across as bits.
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    array = tensor.numpy()
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _wrap_if_array(leaf: object) -> object:
    """An array as a tensor of torchax. Anything else stays as it is."""
    if isinstance(leaf, np.ndarray | jax.Array):
        return environment.j2t_iso(jnp.asarray(leaf))
    return leaf


def _keep_tensors(result: object) -> object:
    """Only tensors, in dicts, lists and tuples. What else a model returns, such as a cache object, is dropped.

    In a list or a tuple, None takes its place.
    """
    if isinstance(result, Mapping):
        entries = {key: _keep_tensors(value) for key, value in result.items()}
        return {key: value for key, value in entries.items() if value is not None}
    if isinstance(result, list):
        return [_keep_tensors(item) for item in result]
    if isinstance(result, tuple):
        return tuple(_keep_tensors(item) for item in result)
    return result if isinstance(result, torch.Tensor) else None
