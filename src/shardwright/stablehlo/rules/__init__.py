"""What each op does along its dimensions. Importing this package registers every family of ops.

An op's rule, its traits and its local program are in the file of its family. A short rule is one function. A longer
one is a class that holds the op's loops: `rule` or `rules` describes the op, and `emit` writes its local program.
"""

from shardwright.stablehlo.rules import (  # noqa: F401
    convolution,
    cumulative,
    custom,
    dot,
    dynamic,
    elementwise,
    fft,
    gather_scatter,
    manual,
    pooling,
    qr,
    reduce,
    reorder,
    routed_ragged_dot,
    shapes,
    sort,
    stages,
    views,
)
