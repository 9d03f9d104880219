"""XLA's HloSharding: the value, its text and its proto."""
