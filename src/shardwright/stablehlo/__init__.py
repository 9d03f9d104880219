"""StableHLO: reading and writing it, its rewrites and rules, and the XLA back ends that run it."""
