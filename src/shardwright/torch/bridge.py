"""Import torchax, which names some overloads for named tensors that PyTorch 2.13 no longer has."""

from __future__ import annotations

from typing import Any

import torch

_lookup = torch._ops.OpOverloadPacket.__getattr__


def _or_another(packet: Any, name: str) -> Any:
    """A missing overload is registered under a key that nothing is ever dispatched to."""
    try:
        return _lookup(packet, name)
    except AttributeError:
        if "name" not in name.lower() or name.startswith("_"):
            raise
        return torch.ops.aten._test_check_tensor.default


torch._ops.OpOverloadPacket.__getattr__ = _or_another  # type: ignore[method-assign,assignment]
try:
    import torchax
    import torchax.decompositions

    environment = torchax.default_env()
finally:
    torch._ops.OpOverloadPacket.__getattr__ = _lookup  # type: ignore[method-assign]
