"""A plan that was made with the model's sharding constraints set aside, and what those would cost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from shardwright.api.plan import Plan
from shardwright.api.planned import DoesNotFit
from shardwright.core.ir import Op, Source
from shardwright.core.system.collector import without_collection
from shardwright.report.units import format_bytes, format_seconds


class UnconstrainedPlan(Plan):
    """A `Plan` that was made with `keep_constraints=False`. Its `explain` and `report` say what the constraints cost.

    To know that, it plans once more.
    """

    def __init__(self, plan: Plan, set_aside: Sequence[Op], plan_with_them: Callable[[], Plan | None]) -> None:
        super().__init__(plan._body, plan._caller, plan._again)
        self._set_aside = set_aside
        self._plan_with_them = plan_with_them

    @property
    def constraints(self) -> list[Source]:
        """The lines whose sharding constraints were set aside."""
        return list(dict.fromkeys(op.location()._replace(scope="") for op in self._set_aside))

    @property
    def constrained(self) -> Plan | None:
        """The plan that keeps them, or None if the mesh lacks their axes. Raises `DoesNotFit` if they cannot fit."""
        if isinstance(self._outcome, DoesNotFit):
            raise self._outcome
        return self._outcome

    @cached_property
    def _outcome(self) -> Plan | DoesNotFit | None:
        try:
            with without_collection():
                return self._plan_with_them() if self._set_aside else self
        except DoesNotFit as error:
            return error

    def _describe_constraints(self) -> list[str]:
        """A line on what was set aside, and one on what it costs. None at all, if the model has no constraints."""
        if not self._set_aside:
            return []
        count = len(self.constraints)
        lines = f"{count} lines" if count > 1 else "1 line"
        return [f"The sharding constraints at {lines} of the model were set aside.", self._describe_their_cost()]

    def _describe_their_cost(self) -> str:
        other = self._outcome
        if other is None:
            return f"Their cost is not known, as {self._grid} lacks their axes."
        if isinstance(other, DoesNotFit):
            return f"With them nothing fits on {self._grid}: the least peak is {format_bytes(other.peak)}."
        return f"With them, {_describe_cost(other)} on {self._grid}; without, {_describe_cost(self)}."

    def _heading(self) -> list[str]:
        return [*super()._heading(), *self._describe_constraints()]

    def __repr__(self) -> str:
        text = super().__repr__()
        return f"{text.removesuffix(')')}, constraints set aside)" if self._set_aside else text


def _describe_cost(plan: Plan) -> str:
    return f"{format_seconds(plan.cost.seconds)} and {format_bytes(plan.cost.bytes)} received"
