"""XLA's back ends, and the faults that programs for each must steer round.

What all of them need, such as whole bytes in a collective, is simply part of the rules.
"""

from __future__ import annotations

from enum import Enum, auto

from shardwright.core.target import Ordering, Target


class Workaround(Enum):
    """A rule asks `b.target.needs(workaround)`, and never which platform it is on."""

    FLAT_ALL_TO_ALL = auto()
    """It may give the pieces of an all-to-all different layouts if they have a dimension of size 1, and refuse them."""

    FLAT_FFT = auto()
    """Its FFT refuses layouts that it may pick itself, given several batch dimensions or one of size 1."""

    NO_NEGATIVE_CONVOLUTION_PADDING = auto()
    """Its convolution reads out of bounds under negative padding."""

    PAD_BEFORE_FILTER_GRADIENT = auto()
    """Its kernel for the gradient of a convolution's filter is slow with padding."""

    POINTWISE_CONVOLUTION_ORDER = auto()
    """Inside a region it makes a dot of a 1x1 convolution, and takes input and result to be ordered alike."""

    SINGLE_CONTRACTION = auto()
    """It copies an operand transposed, unless a matmul contracts over one dimension only."""

    NO_PERMUTE_WHERE_DEVICES_DIVERGE = auto()
    """Its permute waits for all devices of the mesh, and so for ever in a branch that only some of them take."""

    PIN_OUTER_GATHERS = auto()
    """Its pipeliner, if the user turns that on, never ends once it has moved a gather out of a loop around loops."""

    MOVE_NARROW_FLOATS_AS_BITS = auto()
    """It widens bf16 and f8 for most ops that move data, and the way back replaces each NaN by one of its own."""

    FUSE_HALOS = auto()
    """It copies a whole tile to put a halo beside it, once for each dimension and each slice that reads the result."""

    SEPARATE_SCATTER_TARGETS = auto()
    """Its scatter of several operands updates one buffer for all that are the same value, with wrong results."""

    SEPARATE_CHANNELS = auto()
    """It runs independent loops at the same time, and mixes up their collectives if those have one channel."""


CPU = Target(
    name="cpu",
    ordering=Ordering.DATA_DEPENDENCE,
    memory_slack=0.18,  # `memory_analysis()` was up to 14% above the estimate, on transformers' training steps.
    workarounds=frozenset(
        {
            Workaround.FLAT_ALL_TO_ALL,
            Workaround.FLAT_FFT,
            Workaround.NO_NEGATIVE_CONVOLUTION_PADDING,
            Workaround.PAD_BEFORE_FILTER_GRADIENT,
            Workaround.POINTWISE_CONVOLUTION_ORDER,
            Workaround.SINGLE_CONTRACTION,
            Workaround.NO_PERMUTE_WHERE_DEVICES_DIVERGE,
            Workaround.MOVE_NARROW_FLOATS_AS_BITS,
            Workaround.FUSE_HALOS,
            Workaround.SEPARATE_SCATTER_TARGETS,
            Workaround.SEPARATE_CHANNELS,
        }
    ),
)
GPU = Target(
    name="gpu",
    needs_fences=True,
    workarounds=frozenset({Workaround.PIN_OUTER_GATHERS}),
    overlap_options=(
        ("xla_gpu_enable_latency_hiding_scheduler", True),
        # Between two fences, all collectives are to start at once, and may queue on their stream.
        ("xla_gpu_experimental_collective_start_as_early_as_possible", True),
        ("xla_gpu_experimental_parallel_collective_overlap_limit", 16),
        # Loops are pipelined already, as far as memory allows.
        ("xla_gpu_enable_pipelined_reduce_scatter", False),
        # Small ones are merged already. XLA judges a reduce-scatter by its result, and would merge large ones too.
        ("xla_gpu_reduce_scatter_combine_threshold_bytes", 1 << 18),
    ),
)
TPU = Target(name="tpu")

# By the names of JAX's lowering platforms.
TARGETS = {"cpu": CPU, "cuda": GPU, "rocm": GPU, "tpu": TPU}
