"""Run a per-device program on two halves of its batch that take turns, so that each hides the other's transfers."""
