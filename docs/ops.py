"""Write docs/ops.md from the rules' docstrings: python docs/ops.py"""

import inspect
from collections import defaultdict
from pathlib import Path

import shardwright.mlir.shard.rules
import shardwright.stablehlo.rules  # noqa: F401
from shardwright.core.rules.registry import REGISTRY

# What users know our own ops as.
ARRIVE_AS = {
    "sw.view": "slice, pad, reverse",
    "sw.fft": "fft",
    "sw.qr": "the custom calls of a reduced QR",
    "sw.svd": "the custom call of a reduced SVD",
    "sw.copy": "sharding constraints, optimization_barrier",
    "sw.to_manual": "sdy.manual_computation over some axes",
}
INTERNAL = {"sw.from_manual", "sw.halos"}

TEXT = """# Ops

Which dimensions of each op can be split, and at what price. "For nothing" means that nothing moves. Any dimension may
be uneven. `python docs/ops.py` writes this page from the rules.

## StableHLO

| op | what can be split |
|---|---|
{}

`while`, `case` and `if` are planned with their bodies; their conditions are replicated, so all devices go the same way.
A `vmap`ped `while` is [an exception](strategies.md#independent-loops). Calls, composites, fusions and asynchronous
calls are inlined. Chains of slices, pads, reversals and rolls are composed before anything moves. Batch norm, `einsum`,
CHLO's broadcasting ops, and HLO's `copy`, `bitcast`, `topk` and the like are written in terms of the ops above.
Partial sums pass through linear ops and loop carries. Any other op is a *fallback*: every device gathers its operands
and runs all of it. [Rules of your own](rules.md) prevent that.

## Under [the Shard dialect](shard-dialect.md)

| op | what can be split |
|---|---|
{}

`scf.for`, `scf.while` and `scf.if` are planned with their bodies. A static `tensor.reshape` or `tosa.reshape` becomes a
collapse and an expansion, `tosa.slice` a `tensor.extract_slice`, and `tosa.pad` a `tensor.pad`.
Any other op on tensors is a fallback.
"""


def table(*packages):
    """A row for each rule function in these packages: its ops, and the first paragraph of its docstring."""
    ops_of = defaultdict(list)
    for name, function in REGISTRY.items():
        if function.__module__.startswith(packages) and name not in INTERNAL:
            ops_of[function].append(ARRIVE_AS.get(name, name.removeprefix("stablehlo.")))
    rows = []
    for function, ops in ops_of.items():
        summary = inspect.getdoc(function).split("\n\n")[0]
        rows.append((", ".join(ops), " ".join(summary.split())))
    return "\n".join(f"| {ops} | {summary} |" for ops, summary in sorted(rows))


def page():
    # The core's own ops are listed under StableHLO, where users meet them.
    return TEXT.format(table("shardwright.stablehlo", "shardwright.core"), table("shardwright.mlir"))


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
