"""What each op does along its dimensions. Importing this package registers every family of ops."""

from shardwright.stablehlo.rules import (  # noqa: F401
    along,
    convolution,
    custom,
    dot,
    dynamic,
    elementwise,
    fft,
    indexing,
    pooling,
    reduce,
    shapes,
    sort,
    views,
)
