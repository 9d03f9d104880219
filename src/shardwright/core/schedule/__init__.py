"""Passes that decide when the ops of a per-device program run."""
