"""How an op says along which dimensions it can be split, and what follows from that. A rule needs only these names."""

import shardwright.core.rules.manual  # noqa: F401
from shardwright.core.rules.definition import Local, Option, Pinned, Placement, Rule, splits_any, unsplit
from shardwright.core.rules.indices import Index, Joined, Loop, Padding, Window, loops_of, parallel
from shardwright.core.rules.registry import rule, rules_for

__all__ = [
    "Index",
    "Joined",
    "Local",
    "Loop",
    "Option",
    "Padding",
    "Pinned",
    "Placement",
    "Rule",
    "Window",
    "loops_of",
    "parallel",
    "rule",
    "rules_for",
    "splits_any",
    "unsplit",
]
