"""The last passes before a per-device program is written for XLA."""
