"""A target: what a back end can do, and what it needs.

Each dialect defines its own. Nothing else in the compiler asks which platform a program is for.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from shardwright.core.sharding import Mesh
from shardwright.core.target.hardware import Hardware


class Ordering(Enum):
    """How a program makes one op wait for another whose result it does not need."""

    BARRIER = "barrier"
    DATA_DEPENDENCE = "data dependence"  # for a back end that drops barriers before it schedules
    PROGRAM_ORDER = "program order"  # the back end moves nothing, so nothing has to be done


@dataclass(frozen=True, kw_only=True)
class Target:
    """
    Attributes:
        has_permute: whether it has a collective that sends tiles between any pairs of devices.
        has_sub_axes: whether a collective may span a part of a mesh axis.
        pads_tiles: whether all devices' tiles have one shape, so that uneven ones end in padding that must be masked.
        ordering: how a gather is kept from running early.
        needs_fences: whether the order in which collectives overlap with kernels must be forced on it.
        overlap_options: the options of its compiler that such an order counts on.
        memory_slack: the share by which it may hold more than the estimate, besides the arguments, of a program that
            was rewritten to fit. Such a program fills its limit with loops, whose carries the back end may copy.
        workarounds: the back end's faults that its programs steer round. The dialect lists them.
    """

    name: str
    has_permute: bool = True
    has_sub_axes: bool = True
    pads_tiles: bool = True
    ordering: Ordering = Ordering.BARRIER
    needs_fences: bool = False
    overlap_options: tuple[tuple[str, object], ...] = ()
    memory_slack: float = 0.0
    workarounds: frozenset[Enum] = frozenset()

    def needs(self, workaround: Enum) -> bool:
        return workaround in self.workarounds


@dataclass(frozen=True)
class Machine:
    """What a program is compiled for: the devices, their prices, and the back end that runs on them."""

    mesh: Mesh
    hardware: Hardware
    target: Target

    def __post_init__(self) -> None:
        # A mesh that fits into one domain is all of it. That decides where groups lie, and the shape of a torus.
        hardware = self.hardware
        if hardware.network and self.mesh.size < (hardware.devices_per_host or 1):
            object.__setattr__(self, "hardware", replace(hardware, devices_per_host=self.mesh.size))

    @property
    def can_overlap(self) -> bool:
        """Whether collectives can be made to run beside kernels."""
        return self.hardware.streams > 1 and self.target.ordering is not Ordering.PROGRAM_ORDER

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Every route that is looked up has a machine in its key."""
        return hash((self.mesh.sizes, self.hardware))
