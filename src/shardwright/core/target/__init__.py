"""What a back end can do, and how fast a machine is."""

from shardwright.core.target.hardware import Hardware
from shardwright.core.target.target import Machine, Ordering, Target

__all__ = ["Hardware", "Machine", "Ordering", "Target"]
