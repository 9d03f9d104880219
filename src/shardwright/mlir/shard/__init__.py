"""MLIR's Shard dialect on the same rules, planners and partitioner as StableHLO.

`passes` is the way in. `lift` brings a function into the core's form, and `function` makes a job of it for the driver.
The outcome is written as annotations by `annotate`, or as a per-device function by `builder`, `movement` and `halos`.
"""
