"""Rules for the ops of MLIR's own dialects. Importing this package registers them."""

from shardwright.mlir.shard.rules import boundary, linalg, pointwise, tensor, tosa, tosa_windows  # noqa: F401
