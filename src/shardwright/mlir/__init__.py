"""MLIR's own dialects: their text, their meaning, and the passes of the Shard dialect."""
