"""StableHLO's part of `core.fit.rings`: batched ops, and the algebra by which sums over all pairs share a loop."""
