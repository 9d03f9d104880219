"""PyTorch modules as JAX functions, and DTensor's placements as shardings. Needs `pip install shardwright[torch]`."""

from shardwright.torch.modules import from_module
from shardwright.torch.placements import from_placements, to_placements

__all__ = ["from_module", "from_placements", "to_placements"]
