"""Rings: loops in which the tiles of one operand go round the devices, and meet each tile of another in turn."""
