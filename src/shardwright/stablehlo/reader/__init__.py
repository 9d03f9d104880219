"""Read StableHLO, with Shardy's and XLA's annotations, and HLO text."""
