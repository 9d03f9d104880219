"""Run a structured op as one compiled JAX function. Each of its loops is a dimension of the arrays in the body."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from xdsl.ir.affine import AffineDimExpr, AffineExpr

from shardwright.core.ir import Region, Value
from shardwright.mlir.asm.literals import evaluate, numpy_type
from shardwright.mlir.asm.places import need
from shardwright.mlir.dialects.scalars import compute, is_scalar_op
from shardwright.mlir.dialects.structured import Structure, combiners

_ASSOCIATIVE = "addf addi mulf muli andi ori xori maximumf minimumf maxnumf minnumf maxsi minsi maxui minui"


def elementwise(region: Region, values: dict[Value, Any], loops: Sequence[Any] = ()) -> list[Any]:
    """Run a scalar region on whole arrays. `values` has its arguments, and `loops` what `linalg.index` gives."""
    for op in region.ops:
        args = [values[v] for v in op.operands]
        if is_scalar_op(op.name):
            results = [compute(jnp, op, *args)]
        elif op.name == "linalg.index":
            results = [jnp.asarray(loops[op.attr("dim")], np.int64)]
        elif op.name == "tensor.extract":
            results = [jnp.asarray(args[0])[tuple(args[1:])]]
        else:
            need(op.name == "scf.if", f"{op.name} cannot be run inside its body. Use arith, math and tensor.extract.")
            results = list(map(partial(jnp.where, args[0]), *(elementwise(r, values, loops) for r in op.regions)))
        values.update(zip(op.results, results, strict=True))
    return [values[v] for v in region.returns]


def _positions(exprs: Sequence[AffineExpr]) -> list[int] | None:
    dims = [expr.position for expr in exprs if isinstance(expr, AffineDimExpr)]
    return dims if len(set(dims)) == len(exprs) else None


def _seen(x: Any, exprs: Sequence[AffineExpr], loops: Sequence[Any]) -> Any:
    dims = _positions(exprs)
    if dims is not None and all(isinstance(loops[d], np.ndarray) for d in dims):
        return jnp.expand_dims(
            jnp.transpose(x, np.argsort(dims).tolist()), [d for d in range(len(loops)) if d not in dims]
        )
    return x[tuple(evaluate(expr, loops) for expr in exprs)]


def _placed(x: Any, out: Any, dims: Sequence[int], sizes: Sequence[int]) -> Any:
    """The inverse of `_seen`."""
    x = jnp.broadcast_to(x, [size if d in dims else 1 for d, size in enumerate(sizes)])
    return jnp.transpose(x.reshape([sizes[d] for d in sorted(dims)]), [sorted(dims).index(d) for d in dims]).astype(
        out.dtype
    )


def _run(found: Structure, captures: Sequence[Value], operands: Sequence[Any], outer: Sequence[Any]) -> Sequence[Any]:
    body, first = found.body, len(operands) - found.outs
    sizes, outs = found.sizes([x.shape for x in operands]), list(operands[first:])
    if 0 in sizes:
        return outs
    loops: list[Any] = list(np.indices(sizes, sparse=True))
    written = list(map(_positions, found.maps[first:]))
    serial = [d for d in range(len(sizes)) if not all(dims and d in dims for dims in written)]

    def elements(arrays: Sequence[Any], loops: Sequence[Any]) -> dict[Value, Any]:
        seen = [_seen(x, exprs, loops) for x, exprs in zip(arrays, found.maps, strict=True)]
        return dict(zip((*body.args, *captures), (*seen, *outer), strict=True))

    combining = combiners(found) or []
    regular = [dims for dims in written if dims is not None and len(dims) + len(serial) == len(sizes)]
    if len(regular) == len(outs) and not serial:
        results = elementwise(body, elements(operands, loops), loops)
        return list(map(partial(_placed, sizes=sizes), results, outs, regular))
    if len(regular) == len(outs) == len(combining) and all(op.name[6:] in _ASSOCIATIVE.split() for op, _ in combining):
        elementwise(body, values := elements(operands, loops), loops)
        makers = {op.result: op for op in body.ops if len(op.results) == 1}
        for i, (op, term) in enumerate(combining):
            combine, product = partial(compute, jnp, op), makers.get(term)
            if product and (op.name[6:9], product.name[6:9]) == ("add", "mul") and term.dtype != "i1":
                total = _contracted([values[v] for v in product.operands], serial, sizes)
            else:
                total = _folded(combine, jnp.broadcast_to(values[term], sizes), serial)
            outs[i] = combine(outs[i], _placed(total, outs[i], regular[i], sizes))
        return outs

    def trip(number: Any, outs: list[Any]) -> list[Any]:
        counters = dict(zip(serial, jnp.unravel_index(number, [sizes[d] for d in serial]), strict=True))
        now = [counters.get(d, loop) for d, loop in enumerate(loops)]
        shape = [1 if d in serial else size for d, size in enumerate(sizes)]
        results = elementwise(body, elements([*operands[:first], *outs], now), now)
        places = (tuple(jnp.broadcast_to(evaluate(e, now), shape) for e in exprs) for exprs in found.maps[first:])
        return [out.at[at].set(x if at else x.reshape(())) for out, at, x in zip(outs, places, results, strict=True)]

    return jax.lax.fori_loop(0, math.prod(sizes[d] for d in serial), trip, outs)


def _contracted(factors: Sequence[Any], summed: Sequence[int], sizes: Sequence[int]) -> Any:
    x, y = (jnp.broadcast_to(f, np.broadcast_shapes(f.shape, [1] * len(sizes))) for f in factors)
    x = jnp.broadcast_to(x, [size if d in summed and y.shape[d] == 1 else x.shape[d] for d, size in enumerate(sizes)])
    own = [[d for d, size in enumerate(f.shape) if size > 1] for f in (x, y)]
    kept = sorted({*own[0], *own[1]} - set(summed))
    total = jnp.einsum(x.squeeze(), own[0], y.squeeze(), own[1], kept, precision="highest")
    return total.reshape([size if d in kept else 1 for d, size in enumerate(sizes)])


def _folded(combine: Callable[[Any, Any], Any], terms: Any, dims: Sequence[int]) -> Any:
    """Halves are combined, which needs no neutral element."""
    for dim in dims:
        while (half := terms.shape[dim] // 2) > 0:
            left, right, odd = jnp.split(terms, [half, 2 * half], dim)
            terms = jnp.concatenate([combine(left, right), odd], dim)
    return terms


@lru_cache(maxsize=1024)
def compiled(found: Structure) -> tuple[list[Value], Callable[..., Sequence[Any]]]:
    """The values from around it that the body uses, and a function of the operands and of those."""
    for arg in found.body.args:
        numpy_type(arg.dtype)
    captures = found.body.captures()
    return captures, jax.jit(partial(_run, found, captures))
