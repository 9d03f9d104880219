"""What many tests share."""

from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import shardwright as sw

# On a real machine a tiny program is best left whole. On the first every split pays; on the second every byte counts.
SPLITTING = sw.Hardware(flops_per_s=1e6, bytes_per_s=1e12, latency_s=0)
SLOW_LINKS = sw.Hardware(flops_per_s=1e14, bytes_per_s=1e10, latency_s=0)
# On this one a tiny program's transfers take about as long as its matmuls, and run beside them.
TWO_STREAMS = sw.Hardware(flops_per_s=1e6, bytes_per_s=3e5, latency_s=0, streams=2)


def mesh_of(**axes):
    sizes = tuple(axes.values())
    return Mesh(np.array(jax.devices()[: np.prod(sizes)]).reshape(sizes), tuple(axes))


def numbers(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, so that sums are exact in any order."""
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.integers(-3, 4, shape)).astype(dtype)


def split(fn, **options):
    """`sw.jit` on a machine where every split pays. By default all is split over eight devices by rows."""
    rows = {"mesh": mesh_of(x=8), "in_shardings": P("x"), "out_shardings": P("x")}
    return sw.jit(fn, **rows | {"hardware": SPLITTING} | options)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


@np.errstate(invalid="ignore")
def assert_same(got, want, tolerance=1e-5):
    """Every replica of every leaf, to within `tolerance` of the leaf's largest value."""
    for ours, theirs in zip(
        jax.tree.leaves(got, lambda x: isinstance(x, sw.UnevenArray)), jax.tree.leaves(want), strict=True
    ):
        theirs = np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        pieces = [(s.data, s.index) for s in ours.addressable_shards] if isinstance(ours, jax.Array) else [(ours, ())]
        for piece, index in pieces:
            if jax.dtypes.issubdtype(theirs.dtype, np.inexact):
                whole = theirs.astype(complex if theirs.dtype.kind == "c" else float)
                scale = np.abs(whole[np.isfinite(whole)]).max(initial=0)
                np.testing.assert_allclose(
                    np.asarray(piece).astype(whole.dtype), whole[index], rtol=0, atol=tolerance * scale
                )
            else:
                np.testing.assert_array_equal(piece, theirs[index])


def checked(fn, *args, mesh, ins, outs, hardware=SLOW_LINKS, tolerance=1e-5, **options):
    """The plan of `fn`, once it has given what one device gives."""
    step = sw.jit(fn, mesh=mesh, in_shardings=ins, out_shardings=outs, hardware=hardware, strict=True, **options)
    with mock.patch.object(jax.lax, "with_sharding_constraint", lambda x, _: x):
        want = jax.jit(lambda *args: fn(*args))(*args)
    assert_same(step(*args), want, tolerance)
    return step.plan(*args)


def kinds(plan):
    return [collective.kind for collective in plan.collectives]
