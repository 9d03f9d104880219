"""Which stage works on which layers and which microbatch, at each tick of a pipeline.

>>> from shardwright.core.sharding import Mesh
>>> schedule = Schedule(Mesh.parse("x=2").axis("x"), layers=8, microbatches=4, rounds=2)
>>> schedule.run, schedule.ticks
(2, 9)
>>> [part.tolist() for part in schedule.work()]
[[0, 1, 0, 1, 2, 3, 2, 3], [0, 0, 1, 1, 0, 0, 1, 1]]
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardwright.core.sharding import Axis

STAGES = "sw.stages"  # on a pipeline's ports, and on its scan over ticks: its `Schedule`
DESCENDS = "sw.descends"  # on that scan, if it goes from the last layer to the first, as a backward pass does


class Work(NamedTuple):
    """What every stage does in its first busy tick, its second, and so on."""

    microbatch: np.ndarray
    round: np.ndarray


class Schedule(NamedTuple):
    """The layers are cut into *runs*, which are dealt round the stages. In a *tick*, a stage takes one microbatch
    through one run. If the layers do not fill the runs, the last few places are idle.

    Attributes:
        rounds: how many runs each stage has. With more, ticks are shorter and so is the bubble, but more is sent.
        lag: by how many ticks a stage is behind the one before. With 2, a microbatch travels beside a tick's compute.
    """

    axis: Axis
    layers: int
    microbatches: int
    rounds: int = 1
    lag: int = 1

    @property
    def stages(self) -> int:
        return self.axis.size

    @property
    def run(self) -> int:
        """The layers in one."""
        return -(-self.layers // (self.stages * self.rounds))

    @property
    def places(self) -> int:
        """For layers, in all runs."""
        return self.rounds * self.stages * self.run

    @property
    def delay(self) -> int:
        """The ticks for which the last stage waits at the start, and the first at the end."""
        return self.lag * (self.stages - 1)

    @property
    def ticks(self) -> int:
        return self.microbatches * self.rounds + self.delay

    @property
    def bubble(self) -> float:
        """The share of its time in which a stage does nothing of use, on average."""
        return 1 - self.layers * self.microbatches / (self.ticks * self.stages * self.run)

    @property
    def group(self) -> int:
        """So many microbatches fill the ring of stages: the first is back just when the last has set out."""
        return self.lag * self.stages

    @property
    def is_valid(self) -> bool:
        return self.rounds == 1 or self.microbatches % self.group == 0

    @property
    def has_queue(self) -> bool:
        """Whether the batch can be spread over the stages, and move up by one microbatch at each tick."""
        return self.rounds == 1 and self.microbatches % self.stages == 0

    def work(self) -> Work:
        """A group of microbatches goes through all rounds before the next group starts."""
        steps = np.arange(self.microbatches * self.rounds)
        groups, within = np.divmod(steps, self.group * self.rounds)
        rounds, members = np.divmod(within, self.group)
        return Work(groups * self.group + members, rounds)
