"""Run a module under options that a test chooses, with junk wherever a tile may hold anything."""

from unittest import mock

import jax
import jax.numpy as jnp
from jax.extend.backend import get_backend, get_compile_options

from shardwright.formats.mlir import parse
from shardwright.formats.read import read
from shardwright.formats.write import write
from shardwright.ir import Program, Region, Value
from shardwright.ir.types import DTYPES, bits, is_complex, is_float, is_integer
from shardwright.partitioner import partition as partitioner
from shardwright.planner.choices import Picks, choices
from shardwright.planner.graph import Boundary, Graph
from shardwright.planner.menus import constrained
from shardwright.rewrite import prepare
from shardwright.rewrite.inline import inline
from shardwright.rules.local import lower
from shardwright.rules.options import options
from shardwright.runtime.embed import Runner
from shardwright.runtime.private import load_lapack
from shardwright.sharding import Constraint, Mesh
from support import SPLITTING, mesh_of


def on_one_device(text, args):
    load_lapack()
    program = get_backend().compile_and_load(text, jax.devices()[:1], get_compile_options(1, 1))
    return program.execute([jax.device_put(arg) for arg in args])


def _with_junk(b, op, option, tiles):
    """Put NaN in the padding, and move something from one term of each partial sum to another."""
    spoilt = []
    for tile, value, sharding in zip(tiles, op.operands, option.operands, strict=True):
        dtype = tile.dtype
        if is_complex(dtype):
            nan = b.full(float("nan"), tile.type._replace(shape=(), dtype=dtype[8:-1]))
            junk = b.op("complex", (nan, nan), tile.type.with_shape(()))
        else:
            junk = float("nan") if is_float(dtype) and bits(dtype) >= 8 else 1 if bits(dtype) < 8 else 113
        for dim, axes in enumerate(sharding.dims):
            tile = b.mask_padding(tile, dim, axes, value.shape[dim], junk)
        wide = is_integer(dtype) or bits(dtype) >= 32
        if sharding.partial and sharding.reduction == "sum" and wide and value.known is None:
            for term, change in enumerate((b.add, b.subtract)):
                tile = b.select(b.compare(b.axis_index(sharding.partial), "EQ", term), change(tile, 1), tile)
        spoilt.append(tile)
    results = lower(b, op, option, spoilt)
    if op.name == "chlo.ragged_dot":
        tiles = b.ops.pop().operands
        lowered = jax.jit(ragged_dot_by_masks).lower(*(jax.ShapeDtypeStruct(t.shape, DTYPES[t.dtype]) for t in tiles))
        module = read(lowered.compiler_ir(), b.mesh, "test")
        return b.inline(inline(module.functions, module.main, module.name).body, tiles)
    return results


def ragged_dot_by_masks(x, y, sizes):
    """XLA's CPU back end has no ragged dot, so this stands in for it, on one device and on tiles alike."""
    ends, at = jnp.cumsum(sizes)[:, None], jnp.arange(x.shape[0] if y.ndim == 3 else x.shape[1])
    member = (ends - sizes[:, None] <= at) & (at < ends)
    return jnp.einsum("gm,mk,gkn->mn" if y.ndim == 3 else "gk,mk,kn->gmn", member.astype(x.dtype), x, y)


class Forced:
    """`menus` has every option of every site. Arguments and results are replicated."""

    def __init__(self, text, **axes):
        self.axes, self.mesh = axes, Mesh.of(axes)
        module = read(parse(text, "test"), self.mesh, "test")
        self.program = prepare(module.functions, module.main, module.name)
        body = self.program.body
        whole = (
            [Constraint(Constraint.free(self.mesh, v.rank).sharding) for v in vs] for vs in (body.args, body.returns)
        )
        self.graph = Graph(body, Boundary(*whole, {}))
        self.menus = [self._menu(site) for site in self.graph.sites]

    def _menu(self, site):
        if site.kind.constraint:
            return list(constrained(site.kind, self.mesh.axes))
        passing = bool(site.op.results)
        return [o for rule in site.kind.rules for o in options(site.kind.op, rule, self.mesh, self.mesh.axes, passing)]

    def run(self, variants, args):
        """The results under each variant, a label for each site. All are compiled as one program."""
        shared = tuple(Value(v.type) for v in self.program.body.args)
        ops, returns = [], []
        for labels in variants:
            picked = choices(
                self.graph, Picks([menu[i] for menu, i in zip(self.menus, labels, strict=True)]), SPLITTING
            )
            with mock.patch.object(partitioner, "lower", _with_junk):
                body = partitioner.partition(self.program, picked, self.mesh, SPLITTING).body
            body = body.renamed(dict(zip(body.args, shared, strict=True)))
            ops += body.ops
            returns += body.returns
        program = Program(Region(shared, tuple(ops), tuple(returns)), "forced", self.program.functions)
        ins, outs = ([(v.type, Constraint.free(self.mesh, v.rank).sharding) for v in vs] for vs in (shared, returns))
        results = Runner("forced", lambda: write(program, self.mesh), mesh_of(**self.axes), "cpu", ins, outs, ()).run(
            args
        )
        count = len(self.program.body.returns)
        return [results[i * count : (i + 1) * count] for i in range(len(variants))]
