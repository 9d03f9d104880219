"""Plain functions under `sw.jit`, each beside the `shard_map` that a careful engineer would write for it."""
