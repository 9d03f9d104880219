"""Sites: the places in a program at which an option is chosen.

Each op is a site. So is each argument, result, loop carry, result of a branch and value behind a barrier. Those are
*slots*, and are stated as `sw.copy` ops that exist only in the planner.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shardwright.core.ir import Op, traits
from shardwright.core.ir.collectives import TRANSFERS
from shardwright.core.ir.manual import FROM_MANUAL, PORTS
from shardwright.core.rules import Option, Rule, rules_for, unsplit
from shardwright.core.rules.options import closest_option, make_option
from shardwright.core.sharding import Constraint
from shardwright.core.sharding.sharding import seen_where_manual


class OpKind:
    """What all ops of one signature share. `op` is the first of them, and `manual` names the axes it cannot use."""

    def __init__(self, op: Op, manual: frozenset[str] = frozenset()) -> None:
        rules = rules_for(op)
        self.op = op
        self.manual = manual
        self.is_fallback = not rules or bool(rules[0].fallback)
        self.rules: Sequence[Rule] = rules or (unsplit(op),)
        self.linear = self.rules[0].linear
        self.constraint: Constraint | None = op.attr("constraint") if op.name == "sw.copy" else None
        if self.constraint and manual:
            self.constraint = replace(self.constraint, sharding=seen_where_manual(self.constraint.sharding, manual))
        self.is_pinned = self.rules[0].pinned is not None or op.name in PORTS  # along some axes at least
        self.may_start_partial_sums = self._may_start_partial_sums()
        self.can_rebuild = self._can_rebuild()

    def option_like(self, option: Option, relative: OpKind) -> Option:
        """This kind's counterpart of an option of a `relative` in its family. If that is not allowed, it is unsplit."""
        mesh = option.results[0].mesh
        rule = self.rules[relative.rules.index(option.rule)]
        counterpart = make_option(self.op, rule, mesh, option.placement)
        counterpart = counterpart or closest_option(self.op, self.rules[0], mesh, ())
        assert counterpart
        return counterpart

    def _may_start_partial_sums(self) -> bool:
        if any(loop.reduction == "sum" for rule in self.rules for loop in rule.loops):
            return True
        if self.constraint:
            return bool(self.constraint.sharding.partial)
        if self.op.name == FROM_MANUAL:
            return bool(self.op.attr("sharding").partial)
        pinned = self.rules[0].pinned
        return pinned is not None and any(sharding.partial for sharding in pinned.results)

    def _can_rebuild(self) -> bool:
        """Whether it is cheap enough, and sure enough to repeat itself, that every user can have its own."""
        op = self.op
        if self.is_fallback or self.constraint or self.rules[0].flops or self.is_pinned or op.attr(TRANSFERS):
            return False
        return len(op.results) == 1 and not (op.regions or op.has_effects or op.name in traits.NONDETERMINISTIC)


class Site(NamedTuple):
    op: Op
    kind: OpKind
    trips: float  # how often it runs
    may_pass_sums: bool  # whether partial sums may reach it, and so options that pass them on are worth having
    min_tiles: int = 1  # the fewest tiles into which an option may cut the result

    @property
    def key(self) -> tuple[OpKind, float, bool, int]:
        """Sites with one key have the same options, at the same costs."""
        return self.kind, self.trips, self.may_pass_sums, self.min_tiles


class Use(NamedTuple):
    site: int
    operand: int


class Definition(NamedTuple):
    site: int
    result: int
