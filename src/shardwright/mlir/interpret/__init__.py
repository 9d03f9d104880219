"""Run modules of MLIR's own dialects op by op. Each device is a thread that waits at collectives.

`whole` runs a function on whole arrays, which `boundary` cuts into tiles and joins again. `collectives` lets the
devices take turns. A `device` is a `thread` that hands each op to `tensors`, `loops`, `tosa` or `dialects.scalars`.
"""
