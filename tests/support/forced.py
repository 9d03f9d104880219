"""Run a module under options that a test chooses, with junk wherever a tile may hold anything."""

from functools import cached_property, partial
from itertools import islice
from unittest import mock

import jax
import jax.numpy as jnp
from jax.extend.backend import get_backend, get_compile_options

from shardwright.core.compile import Driver
from shardwright.core.ir import Op, Program, Region
from shardwright.core.ir.types import DTYPES, bits, is_complex, is_float, is_integer
from shardwright.core.job import CompileOptions, Job
from shardwright.core.partitioner import partition as partitioner
from shardwright.core.passes import Debugging
from shardwright.core.planner.boundary import Boundary, Port
from shardwright.core.planner.candidates import RoundAxes, constrained_options
from shardwright.core.planner.decisions import Assignment
from shardwright.core.planner.partial_sums import real_sums
from shardwright.core.rules import Placement
from shardwright.core.rules.local import emit_local
from shardwright.core.rules.options import all_options, make_option, placements
from shardwright.core.sharding import Constraint, Mesh, Sharding
from shardwright.core.target import Machine
from shardwright.jax_runtime.private import load_lapack
from shardwright.jax_runtime.runner import DeviceProgram, Runner
from shardwright.stablehlo.dialect import STABLEHLO
from shardwright.stablehlo.reader.module import read
from shardwright.stablehlo.reader.parse import parse
from shardwright.stablehlo.rewrites.inline import inline
from shardwright.stablehlo.targets import CPU
from shardwright.stablehlo.write import write
from tests.support import SPLITTING, mesh_of


def on_one_device(text, args):
    load_lapack()
    program = get_backend().compile_and_load(text, jax.devices()[:1], get_compile_options(1, 1))
    return program.execute([jax.device_put(arg) for arg in args])


def _with_junk(summed, b, op, option, tiles):
    """Put NaN in the padding, and move something from one term of each partial sum to another."""
    spoilt = []
    for tile, value, sharding in zip(tiles, op.operands, option.operands, strict=True):
        dtype = tile.dtype
        if is_complex(dtype) and not sharding.is_even(value.shape):
            nan = b.full(float("nan"), tile.type._replace(shape=(), dtype=dtype[8:-1]))
            junk = b.op("complex", (nan, nan), tile.type.with_shape(()))
        else:
            junk = 1 if bits(dtype) < 8 else float("nan") if is_float(dtype) else 113
        for dim, axes in enumerate(sharding.dims):
            tile = b.mask_padding(tile, dim, axes, value.shape[dim], junk)
        wide = is_integer(dtype) or (bits(dtype) >= 32 and summed.issuperset(op.results))
        if sharding.partial and sharding.reduction == "sum" and wide and value.known is None:
            for term, change in enumerate((b.add, b.subtract)):
                tile = b.select(b.compare(b.axis_index(sharding.partial), "EQ", term), change(tile, 1), tile)
        spoilt.append(tile)
    results = emit_local(b, op, option, spoilt)
    if op.name == "chlo.ragged_dot":
        written = list(b.ops)
        b.ops.clear()
        _stand_in_for_ragged_dots(b, written)
    return results


def _stand_in_for_ragged_dots(b, ops):
    """Append `ops`, with each ragged dot among them or in their loops replaced."""
    for op in ops:
        if op.name == "chlo.ragged_dot":
            shapes = [jax.ShapeDtypeStruct(tile.shape, DTYPES[tile.dtype]) for tile in op.operands]
            module = read(jax.jit(ragged_dot_by_masks).lower(*shapes).compiler_ir(), b.mesh, "test")
            product = b.inline(inline(module.program).body, op.operands)
            b.ops.append(Op("stablehlo.reshape", tuple(product), op.results, location=op.location))
        else:
            b.ops.append(op.map_control_flow(lambda region: _with_stand_ins(b.nested(), region)))


def _with_stand_ins(b, region):
    _stand_in_for_ragged_dots(b, region.ops)
    return region.with_ops(b.ops)


def ragged_dot_by_masks(x, y, sizes):
    """XLA's CPU back end has no ragged dot, so this stands in for it, on one device and on tiles alike."""
    ends, at = jnp.cumsum(sizes)[:, None], jnp.arange(x.shape[0] if y.ndim == 3 else x.shape[1])
    member = (ends - sizes[:, None] <= at) & (at < ends)
    if y.ndim == 3:
        return jnp.einsum("gmk,gkn->mn", jnp.where(member[:, :, None], x, 0), y)
    return jnp.einsum("gmk,gkn->gmn", jnp.where(member[:, None], x, 0), jnp.where(member[:, :, None], y, 0))


def job_of(module, machine, boundary=None):
    """By default, arguments and results are replicated."""

    def replicated(values):
        return [Constraint(Sharding.replicated(machine.mesh, value.rank)) for value in values]

    main = module.program.body
    boundary = boundary or Boundary(replicated(main.args), replicated(main.returns))
    return Job(module.program, STABLEHLO, boundary, CompileOptions(machine, debugging=Debugging.of()))


class Forced:
    """`menus` has every option of every site. Arguments and results are replicated.

    Partial sums may pass through any linear op, or with `as_planned` only where the planner would let them.
    """

    def __init__(self, source, as_planned=False, target=CPU, hardware=SPLITTING, **axes):
        """`source` is a module, or its text."""
        self.axes = axes
        self.mesh = Mesh.of(axes)
        self.as_planned = as_planned
        self.module = read(parse(source, "test") if isinstance(source, str) else source, self.mesh, "test")
        self.driver = Driver(job_of(self.module, Machine(self.mesh, hardware, target)))
        self.program = self.driver.job.program
        self.graph = self.driver.graph

    @cached_property
    def menus(self):
        return [self._menu(site) for site in self.graph.sites]

    def _passes(self, site):
        return site.may_pass_sums if self.as_planned else bool(site.op.results)

    def _mesh_at(self, site):
        return self.mesh.with_manual(site.kind.manual)

    def _menu(self, site):
        if site.kind.constraint:
            return list(constrained_options(site.kind, RoundAxes(self._mesh_at(site).axes)))
        kind, mesh = site.kind, self._mesh_at(site)
        return [o for rule in kind.rules for o in all_options(kind.op, rule, mesh, mesh.axes, self._passes(site))]

    def first(self, site):
        """The option that splits least."""
        return self._menu(site)[0]

    def drawn(self, site, rng):
        """Any entry of the site's menu, each as likely as the others, without making the menu."""
        if site.kind.constraint:
            return rng.choice(self._menu(site))
        mesh = self._mesh_at(site)
        candidates = [
            (rule, placement)
            for rule in site.kind.rules
            for placement in placements(
                Placement.empty(len(rule.loops)), mesh.axes, self._passes(site) and bool(rule.linear)
            )
        ]
        while True:
            rule, placement = rng.choice(candidates)
            if found := make_option(site.kind.op, rule, mesh, placement):
                return found

    def partitioned(self, picks):
        """The per-device program, given an option for each site."""
        summed = real_sums(self.graph.sites, self.graph.uses, picks)
        with mock.patch.object(partitioner, "emit_local", partial(_with_junk, summed)):
            return self.driver.finish(Assignment(picks)).lowered.body

    def run(self, variants, args):
        """The results under each variant, a label for each site."""
        picks = [[menu[i] for menu, i in zip(self.menus, labels, strict=True)] for labels in variants]
        bodies = list(map(self.partitioned, picks))
        return on_the_mesh(bodies, args, self.axes, self.program.functions)


def on_the_mesh(bodies, args, axes, functions=()):
    """The results of several per-device programs that take the same arguments. All are compiled as one."""
    mesh, shared = Mesh.of(axes), bodies[0].args
    bodies = [body.renamed(dict(zip(body.args, shared, strict=True))) for body in bodies]
    returns = tuple(value for body in bodies for value in body.returns)
    joined = Region(shared, tuple(op for body in bodies for op in body.ops), returns)
    ins, outs = ([Port(v.type, Sharding.replicated(mesh, v.rank)) for v in vs] for vs in (shared, returns))
    text = partial(write, Program(joined, "forced", functions), mesh)
    results = iter(Runner(DeviceProgram("forced", text, "cpu", ins, outs), mesh_of(**axes)).run(args))
    return [list(islice(results, len(body.returns))) for body in bodies]
