"""MLIR's Shard dialect on the same rules, planners and partitioner as StableHLO."""
