"""Run modules of MLIR's own dialects op by op. Each device is a thread that waits at collectives."""
