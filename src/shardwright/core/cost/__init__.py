"""The estimate of a per-device program, and the prices that it shares with the search."""
