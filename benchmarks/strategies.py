"""Strategies that people write by hand. `python benchmarks/strategies.py [NAME ...]` runs some of them."""

import importlib
import sys

import jax
from by_hand.contest import measured, modelled

from shardwright.report.tables import table
from shardwright.report.units import format_bytes, format_seconds

# Modules of `by_hand`. Each has `contest(large)`: at a real size for the model, or at one that a CPU runs.
NAMES = ("pipeline", "ring_attention", "embedding_tables", "dropless_experts", "conjugate_gradients")


def strategies(names=NAMES):
    """Plain functions beside a hand-written shard_map: the modelled step (target 1.1), and the wall clock on CPUs."""
    rows = []
    for name in names:
        contest = importlib.import_module(f"by_hand.{name}").contest
        ours, by_hand = modelled(contest(large=True))
        ours_s, by_hand_s = measured(contest(large=False))
        rows.append(
            (
                name.replace("_", " "),
                format_seconds(ours.seconds),
                f"{ours.seconds / by_hand.seconds:.2f}",
                format_bytes(ours.bytes),
                format_bytes(by_hand.bytes),
                format_seconds(ours_s),
                f"{ours_s / by_hand_s:.2f}",
            )
        )
    print(table(["program", "modelled>", "of by hand>", "receives>", "by hand>", "measured>", "of by hand>"], rows))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    strategies(sys.argv[1:] or NAMES)
