"""Import torchax, which names some overloads for named tensors that PyTorch 2.13 no longer has.

PyTorch's look-up of overloads is patched while torchax loads, and then put back.
"""

from __future__ import annotations

import torch

_find_overload = torch._ops.OpOverloadPacket.__getattr__


def _find_overload_or_stand_in(packet: torch._ops.OpOverloadPacket, name: str) -> object:
    """For a missing overload of named tensors, give one that nothing is ever dispatched to."""
    try:
        return _find_overload(packet, name)
    except AttributeError:
        is_for_named_tensors = "name" in name.lower() and not name.startswith("_")
        if not is_for_named_tensors:
            raise
        return torch.ops.aten._test_check_tensor.default


torch._ops.OpOverloadPacket.__getattr__ = _find_overload_or_stand_in  # type: ignore[method-assign,assignment]
try:
    import torchax
    import torchax.decompositions

    # Inside it, PyTorch's ops run as JAX's, on tensors that wrap JAX arrays.
    environment = torchax.default_env()
finally:
    torch._ops.OpOverloadPacket.__getattr__ = _find_overload  # type: ignore[method-assign]
