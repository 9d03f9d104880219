"""An older name of `shardwright.models`, which programs still import."""

from shardwright.models import Llama

__all__ = ["Llama"]
