"""Run a structured op as one compiled JAX function.

The scalar body runs on whole arrays that have a dimension for each of the op's loops, of size 1 where they do not vary.
A loop is *serial* if some output lacks it, as its trips then write the same elements. There are three ways to run:

- With no serial loop, the body runs once.
- If each output accumulates with an associative op, the body runs once, and its terms are then reduced.
- Otherwise the body runs for one trip of the serial loops after another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from xdsl.ir.affine import AffineDimExpr

from shardwright.core.ir import Op, Region, Value
from shardwright.mlir.asm.literals import evaluate_affine, numpy_type
from shardwright.mlir.asm.places import Invalid
from shardwright.mlir.dialects.named_linalg import IndexingMap
from shardwright.mlir.dialects.scalars import Array, compute, is_scalar_op
from shardwright.mlir.dialects.structured import Accumulation, Structure, find_accumulations

_ASSOCIATIVE_NAMES = "addf addi mulf muli andi ori xori maximumf minimumf maxnumf minnumf maxsi minsi maxui minui"
_ASSOCIATIVE = frozenset(f"arith.{name}" for name in _ASSOCIATIVE_NAMES.split())
_ADDITIONS = ("arith.addf", "arith.addi")
_MULTIPLICATIONS = ("arith.mulf", "arith.muli", "index.mul")


class CompiledStructure(NamedTuple):
    captures: list[Value]  # the values from around the op that its body uses
    function: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]  # from operands and captures to outputs


@lru_cache(maxsize=1024)
def compile_structure(structure: Structure) -> CompiledStructure:
    for arg in structure.body.args:
        numpy_type(arg.dtype)  # This refuses an element type that cannot be computed with.
    captures = structure.body.captures()

    def run(operands: Sequence[Array], captured: Sequence[Array]) -> Sequence[Array]:
        return _LoopNest(structure, operands, dict(zip(captures, captured, strict=True))).run()

    return CompiledStructure(captures, jax.jit(run))


def run_scalar_region(region: Region, values: dict[Value, Array], counters: Sequence[Array] = ()) -> list[Array]:
    """Run a region of scalar ops on whole arrays, and return what it yields.

    `values` has its arguments and captures, and gets every result. `counters` are what `linalg.index` gives.
    """
    for op in region.ops:
        args = [values[operand] for operand in op.operands]
        if is_scalar_op(op.name):
            results = [compute(jnp, op, *args)]
        elif op.name == "linalg.index":
            results = [jnp.asarray(counters[op.attr("dim")], np.int64)]
        elif op.name == "tensor.extract":
            tensor, *indices = args
            results = [jnp.asarray(tensor)[tuple(indices)]]
        elif op.name == "scf.if":
            # Both branches run, and each element takes its result from one.
            branches = [run_scalar_region(branch, values, counters) for branch in op.regions]
            results = [jnp.where(args[0], *choices) for choices in zip(*branches, strict=True)]
        else:
            raise Invalid(f"{op.name} cannot be run inside its body. Use arith, math and tensor.extract.")
        values.update(zip(op.results, results, strict=True))
    return [values[value] for value in region.returns]


class _LoopNest:
    """A structured op on operands of known shapes."""

    def __init__(self, structure: Structure, operands: Sequence[Array], captured: dict[Value, Array]) -> None:
        self.structure = structure
        self.captured = captured
        self.inputs = list(operands[: structure.ins])
        self.outputs = list(operands[structure.ins :])
        self.sizes = structure.sizes([x.shape for x in operands])
        self.loops = range(len(self.sizes))
        # For each loop, all of its counter's values along that loop's dimension.
        self.counters: list[Array] = list(np.indices(self.sizes, sparse=True))
        self.output_maps = structure.maps[structure.ins :]
        # For each output, the loop of each of its dimensions; or None if its map is more than that.
        self.output_loops = [_projected_loops(map) for map in self.output_maps]
        self.serial = [loop for loop in self.loops if not all(own and loop in own for own in self.output_loops)]

    def run(self) -> Sequence[Array]:
        if 0 in self.sizes:
            return self.outputs
        parallel_count = len(self.sizes) - len(self.serial)
        if not all(own is not None and len(own) == parallel_count for own in self.output_loops):
            return self._run_serially()
        if not self.serial:
            return self._run_once()
        accumulations = find_accumulations(self.structure)
        if accumulations and all(combiner.name in _ASSOCIATIVE for combiner, _ in accumulations):
            return self._run_and_reduce(accumulations)
        return self._run_serially()

    def _run_once(self) -> list[Array]:
        results = run_scalar_region(self.structure.body, self._body_values(self.outputs, self.counters), self.counters)
        return [self._as_output(result, number) for number, result in enumerate(results)]

    def _run_and_reduce(self, accumulations: Sequence[Accumulation]) -> list[Array]:
        body = self.structure.body
        values = self._body_values(self.outputs, self.counters)
        run_scalar_region(body, values, self.counters)
        products = {op.result: op for op in body.ops if op.name in _MULTIPLICATIONS}
        outputs = []
        for number, (combiner, term) in enumerate(accumulations):
            if combiner.name in _ADDITIONS and term in products and term.dtype != "i1":
                # A matrix product is much faster, and does not hold all the terms at once.
                x, y = products[term].operands
                total = _contract(values[x], values[y], self.serial, self.sizes)
            else:
                total = _reduce_by_halves(combiner, jnp.broadcast_to(values[term], self.sizes), self.serial)
            outputs.append(compute(jnp, combiner, self.outputs[number], self._as_output(total, number)))
        return outputs

    def _run_serially(self) -> list[Array]:
        serial_sizes = [self.sizes[loop] for loop in self.serial]
        shape = [1 if loop in self.serial else self.sizes[loop] for loop in self.loops]

        def run_trip(trip: Array, outputs: list[Array]) -> list[Array]:
            counters = list(self.counters)
            for loop, counter in zip(self.serial, jnp.unravel_index(trip, serial_sizes), strict=True):
                counters[loop] = counter
            results = run_scalar_region(self.structure.body, self._body_values(outputs, counters), counters)
            updated = []
            for output, map, result in zip(outputs, self.output_maps, results, strict=True):
                index = tuple(jnp.broadcast_to(evaluate_affine(expr, counters), shape) for expr in map)
                updated.append(output.at[index].set(result if index else result.reshape(())))
            return updated

        return jax.lax.fori_loop(0, math.prod(serial_sizes), run_trip, self.outputs)

    def _body_values(self, outputs: Sequence[Array], counters: Sequence[Array]) -> dict[Value, Array]:
        """Return the body's arguments and captures at these values of the counters."""
        operands = self.inputs + list(outputs)
        args = [_along_loops(x, map, counters) for x, map in zip(operands, self.structure.maps, strict=True)]
        return dict(zip(self.structure.body.args, args, strict=True)) | self.captured

    def _as_output(self, x: Array, number: int) -> Array:
        """Return an array that has a dimension for each loop in the shape of an output. This undoes `_along_loops`."""
        loops = self.output_loops[number]
        assert loops is not None
        in_order = sorted(loops)
        x = jnp.broadcast_to(x, [self.sizes[loop] if loop in loops else 1 for loop in self.loops])
        x = x.reshape([self.sizes[loop] for loop in in_order])
        return jnp.transpose(x, [in_order.index(loop) for loop in loops]).astype(self.outputs[number].dtype)


def _projected_loops(map: IndexingMap) -> list[int] | None:
    """Return the loop of each dimension, if each is indexed by one loop of its own."""
    loops = [expr.position for expr in map if isinstance(expr, AffineDimExpr)]
    return loops if len(set(loops)) == len(map) else None


def _along_loops(x: Array, map: IndexingMap, counters: Sequence[Array]) -> Array:
    """Return the elements of an operand that the counters reach, with a dimension for each loop."""
    loops = _projected_loops(map)
    # A counter that is a NumPy array has all its values, so a transpose does the work of a gather.
    if loops is not None and all(isinstance(counters[loop], np.ndarray) for loop in loops):
        absent = [loop for loop in range(len(counters)) if loop not in loops]
        return jnp.expand_dims(jnp.transpose(x, np.argsort(loops).tolist()), absent)
    return x[tuple(evaluate_affine(expr, counters) for expr in map)]


def _contract(x: Array, y: Array, summed: Sequence[int], sizes: Sequence[int]) -> Array:
    """Return the sum of `x * y` over some loops. Those keep a dimension of size 1."""
    ones = [1] * len(sizes)
    x = jnp.broadcast_to(x, np.broadcast_shapes(x.shape, ones))
    y = jnp.broadcast_to(y, np.broadcast_shapes(y.shape, ones))
    # Each trip counts even if neither factor varies with it, so one factor must have every summed loop.
    x_shape = [size if loop in summed and y.shape[loop] == 1 else x.shape[loop] for loop, size in enumerate(sizes)]
    x = jnp.broadcast_to(x, x_shape)
    x_loops = [loop for loop, size in enumerate(x.shape) if size > 1]
    y_loops = [loop for loop, size in enumerate(y.shape) if size > 1]
    kept = sorted({*x_loops, *y_loops} - set(summed))
    total = jnp.einsum(x.squeeze(), x_loops, y.squeeze(), y_loops, kept, precision="highest")
    return total.reshape([size if loop in kept else 1 for loop, size in enumerate(sizes)])


def _reduce_by_halves(combiner: Op, terms: Array, dims: Sequence[int]) -> Array:
    """Reduce some dimensions to size 1 by combining their halves, which needs no neutral element."""
    for dim in dims:
        while terms.shape[dim] > 1:
            half = terms.shape[dim] // 2
            left, right, odd = jnp.split(terms, [half, 2 * half], dim)
            terms = jnp.concatenate([compute(jnp, combiner, left, right), odd], dim)
    return terms
