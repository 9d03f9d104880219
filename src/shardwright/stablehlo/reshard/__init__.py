"""Write the movement of data between devices as StableHLO."""
