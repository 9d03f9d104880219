"""What stands for a kernel's values while its C is written.

A scalar or a vector is a NumPy array of terms, so ops that only move elements cost nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardwright.mlir.asm.places import Invalid
from shardwright.xegpu.opencl.terms import Term, as_term, term_array

# An array of terms, a `Buffer` or a `DescriptorTerms`; or None for a named barrier. Its type in the IR says which.
Symbolic: TypeAlias = Any


class Buffer(NamedTuple):
    """An address, or a memref if it has a `shape`."""

    name: str  # of the C array that it points into
    space: str  # "__global", "__local" or "__private"
    bytes: int  # of that array
    shape: Sequence[Term | int] = ()
    strides: Sequence[Term | int] = ()
    offset: Term = Term.of(0)  # in bytes
    base: Term = Term.of(0)  # the byte at which the memref's own offset would be 0


class DescriptorTerms(NamedTuple):
    """A tensor descriptor. A scattered one has no shape or strides."""

    buffer: Buffer
    offsets: np.ndarray  # a block's corner, or where each chunk starts
    shape: Sequence[Term] = ()  # of the buffer
    strides: Sequence[Term] = ()

    def shifted(self, by: Sequence[np.ndarray | Term | int]) -> DescriptorTerms:
        """The block, moved along its last dimensions."""
        shift = [*[0] * (len(self.offsets) - len(by)), *by]
        offsets = [offset + as_term(step) for offset, step in zip(self.offsets, shift, strict=True)]
        return self._replace(offsets=term_array(offsets))

    def differs_only_in_offsets(self, other: DescriptorTerms) -> bool:
        return self.buffer == other.buffer and self.shape == other.shape and self.strides == other.strides


def expect_buffer(source: Symbolic) -> Buffer:
    if not isinstance(source, Buffer):
        raise Invalid("its source is a number, and no address. Pass an array there.")
    return source
