"""Which elements of which buffer a lane's access touches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.ir import Op
from shardwright.mlir.asm.places import need
from shardwright.mlir.interpret.thread import fields
from shardwright.xegpu.descriptors import block_places, chunk_of, descriptor_of, matrix_offset, value_of
from shardwright.xegpu.opencl.scalars import Term
from shardwright.xegpu.opencl.writer import Buffer, Place, Source


class Window(NamedTuple):
    """A descriptor. A scattered one has no shape."""

    buffer: Buffer
    offsets: np.ndarray
    shape: Sequence[Term] = ()
    strides: Sequence[Term] = ()


def term_array(values: Any, shape: Sequence[int]) -> np.ndarray:
    return np.array(list(values), object).reshape(shape)


def scalar(x: Any) -> Term:
    return Term.of(x.item() if isinstance(x, np.ndarray) else x)


def shifted(window: Window, by: Sequence[Any]) -> Window:
    steps = [0] * (len(window.offsets) - len(by)) + list(by)
    return window._replace(
        offsets=term_array((x + scalar(y) for x, y in zip(window.offsets, steps, strict=True)), [-1])
    )


def buffer_of(source: Any) -> Buffer:
    need(isinstance(source, Buffer), "its source is a number, and no address. Pass an array there.")
    return source


def _dot(indices: Any, strides: Sequence[Any]) -> Term:
    return sum((i * n for i, n in zip(indices, strides, strict=True)), Term.of(0))


def _inside(indices: Any, shape: Sequence[Term | int]) -> list[str]:
    return [test for i, n in zip(indices, shape, strict=True) for test in i.inside(n)]


def places(c: Source, op: Op, xs: Sequence[Any], lane: Term) -> list[Place]:
    given, own, value = fields(op, xs), descriptor_of(op), value_of(op)
    source: Any = given.get("source", given.get("tensor"))
    if "indices" in given:
        steps = np.ndindex((1,) * (len(source.shape) - value.rank) + value.shape)
        elements = ([scalar(x) + i for x, i in zip(given["indices"], k, strict=True)] for k in steps)
        return [Place(source, _dot(at, source.strides), (), _inside(at, source.shape)) for at in elements]
    if "matrix" in op.name:
        type, (row, column) = op.operands[not op.results].type, map(scalar, given["const_offsets"])
        block = bool(op.attr("subgroup_block_io"))
        shape = (*value.shape, 1)[:2] if block else (1, 1, *value.shape)[-2:]
        pairs = ((row + i, column + (lane + j * c.lanes if block else j)) for i, j in np.ndindex(*shape))
        return [
            Place(source, matrix_offset(type, i, j), (), i.inside(type.shape[0]) + j.inside(type.shape[1]))
            for i, j in pairs
        ]
    if own and not own.scattered:
        window, table, found = shifted(source, given["const_offsets"]), block_places(op), []
        corner = shifted(window, [c.by_lane(row[:, 0] - row[0, 0], lane) for row in table]).offsets
        start = _dot(corner, window.strides)
        last = Term.of(sum((size - 1) * n for size, n in zip(window.shape, window.strides, strict=True)))
        for slot in table[:, 0].T:
            element = shifted(window._replace(offsets=corner), slot).offsets
            tests = _inside(element, window.shape)
            index = start + sum(int(i) * n for i, n in zip(slot, window.strides[-len(slot) :], strict=True))
            if all(n.low >= 0 for n in window.strides):  # It is only used where the tests hold.
                index = replace(index, low=max(index.low, 0), high=min(index.high, last.high))
            found.append(Place(window.buffer, index, *((tests, ()) if own.boundary_check else ((), tests))))
        return found
    buffer, offsets = source[:2] if own else (buffer_of(source), given["offsets"][0])
    offsets, mask, chunk = list(offsets.flat), list(given["mask"].flat), chunk_of(op)
    if value.size < len(offsets) * chunk:
        offsets, mask = [c.pick("index", offsets, lane)], [c.pick("i1", mask, lane)]
    return [
        Place(buffer, offset + i, [str(bit)]) for offset, bit in zip(offsets, mask, strict=True) for i in range(chunk)
    ]
