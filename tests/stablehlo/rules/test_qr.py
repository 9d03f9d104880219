"""The QR and the SVD of a matrix whose long side is split move a few small squares, and give what one device gives."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.ir.types import DTYPES
from shardwright.stablehlo.rules.opaque import call_target
from tests.support import SLOW_LINKS, assert_same, checked, mesh_of, normal
from tests.support.meanings import MEANINGS
from tests.support.simulate import simulate

ROWS = P("x")
COLUMNS = P(None, "x")


def qr(a):
    return tuple(jnp.linalg.qr(a))


def reduced_svd(a):
    return tuple(jnp.linalg.svd(a, full_matrices=False))


def matrix(*shape, dtype="f4"):
    parts = normal(2, *shape)
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def squares(plan, a):
    """What a device receives, in squares of the short side."""
    return plan.cost.bytes / (min(a.shape[-2:]) ** 2 * a.itemsize)


def on_eight(fn, *args, ins, outs, tolerance=2e-5):
    return checked(fn, *args, mesh=mesh_of(x=8), ins=ins, outs=outs, tolerance=tolerance)


def jit(fn, ins, outs, **options):
    return sw.jit(fn, mesh=mesh_of(x=8), in_shardings=ins, out_shardings=outs, hardware=SLOW_LINKS, **options)


def free_of_signs(u, s, vt):
    return u * vt[..., None, :, 0], s, abs(vt)


@pytest.mark.parametrize(("rows", "dtype"), [(256, "f4"), (203, "c8"), (201, "f8"), (256, "c16")])
def test_a_tall_qr_has_the_signs_of_one_device(rows, dtype):
    a = matrix(rows, 5, dtype=dtype)
    is_wide = dtype in ("f8", "c16")
    with jax.enable_x64(is_wide):
        plan = on_eight(qr, a, ins=ROWS, outs=(ROWS, P()), tolerance=1e-13 if is_wide else 2e-5)

    assert squares(plan, a) < 10


def test_columns_that_need_no_reflection_keep_their_signs():
    a = matrix(256, 4)
    a[1:, 0] = a[2:, 1] = a[:, 2] = 0

    assert squares(on_eight(qr, a, ins=ROWS, outs=(ROWS, P())), a) < 10


@pytest.mark.parametrize("rows", [256, 33])
def test_without_full_rank_q_is_still_orthonormal(rows):
    a = matrix(rows, 2)[:, [0, 0, 1, 1]]
    step = jit(qr, ROWS, (ROWS, P()))
    q, r = map(np.asarray, step(a))

    assert squares(step.plan(a), a) < 10
    np.testing.assert_allclose(q.T @ q, np.eye(4), atol=1e-5)
    np.testing.assert_allclose(q @ r, a, atol=1e-5)


def test_a_batch_and_the_rows_may_both_be_split():
    a = matrix(3, 101, 4)
    plan = checked(partial(jnp.linalg.qr, mode="r"), a, mesh=mesh_of(x=2, y=4), ins=P("x", "y"), outs=P("x"))

    assert squares(plan, a) < 2 * 5


def test_a_wide_qr_shares_its_first_square():
    a = matrix(4, 203, dtype="c8")

    assert squares(on_eight(qr, a, ins=COLUMNS, outs=(P(), COLUMNS)), a) <= 4


@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.parametrize("is_tall", [True, False])
def test_an_svd_has_the_values_and_the_vectors_of_one_device(is_tall, dtype):
    a = matrix(203, 4, dtype=dtype) if is_tall else matrix(4, 203, dtype=dtype)
    outs = (ROWS, P(), P()) if is_tall else (P(), P(), COLUMNS)
    plan = on_eight(lambda a: free_of_signs(*reduced_svd(a)), a, ins=ROWS if is_tall else COLUMNS, outs=outs)

    assert squares(plan, a) < 14


def least_squares(a):
    return jnp.linalg.lstsq(a, a[:, 0] ** 2)[0]


SMALL_RESULTS = {
    "singular values": jnp.linalg.svdvals,
    "short vectors of a full svd": lambda a: abs(jnp.linalg.svd(a)[2]),
    "least squares": least_squares,
    "in a loop": lambda a: jax.lax.fori_loop(0, 1, lambda _, a: jnp.linalg.qr(a + 1)[0], a).sum(0),
}


@pytest.mark.parametrize("name", SMALL_RESULTS)
def test_what_is_built_on_them_moves_little(name):
    a = matrix(512, 4)

    assert squares(on_eight(SMALL_RESULTS[name], a, ins=ROWS, outs=P(), tolerance=1e-4), a) < 16


@pytest.mark.parametrize("factor", [qr, lambda a: free_of_signs(*reduced_svd(a))])
def test_gradients_move_little(factor):
    a = matrix(512, 4)
    gradient = jax.grad(lambda a: sum(jnp.sin(x).sum() for x in factor(a)))

    assert squares(on_eight(gradient, a, ins=ROWS, outs=ROWS, tolerance=1e-3), a) < 24


def library_call(op, a, scales=None):
    """What the calls of GPUs and TPUs compute, by LAPACK. Each result must have the shape that the op declares."""
    target = call_target(op)
    if scales is not None:
        return scipy.linalg.get_lapack_funcs("orgqr", (a,))(a, scales)[0]
    if "qr" in target.lower():
        return list(scipy.linalg.qr(a, mode="raw")[0])
    config = op.attr("mhlo.backend_config")
    u, s, vt = np.linalg.svd(a, full_matrices="full_matrices = true" in config)
    vectors = [u, vt.conj().T] if "gesvdj" in target else [vt, u] if "transposed = true" in config else [u, vt]
    return [a, s, *vectors, np.zeros((), DTYPES["i32"])]


def simulated(fn, a, ins, platform):
    """Each device's results, which are whole, and the plan."""
    plan = jit(fn, ins, P(), platform=platform).plan(a)
    compilation = plan._planned.compilation
    mesh = compilation.job.options.machine.mesh
    (port,) = compilation.arguments
    tiles = [[a[port.sharding.tile(a.shape, position)]] for position in range(mesh.size)]
    with mock.patch.dict(MEANINGS, {"stablehlo.custom_call": library_call}):
        return simulate(compilation.lowered.body, tiles, mesh, is_per_device=True), plan


def restored(a):
    """Few of the entries of U S V, so that the result is small."""
    u, s, vt = reduced_svd(a)
    whole = (u * s) @ vt
    return whole.conj().T @ a if a.shape[0] > a.shape[1] else a @ whole.conj().T


def squared(a):
    q, r = jnp.linalg.qr(a)
    return q.conj().T @ a, r


@pytest.mark.parametrize(
    ("platform", "fn", "shape"),
    [
        ("tpu", squared, (256, 4)),
        ("cuda", squared, (256, 4)),
        *(("cuda", restored, shape) for shape in [(256, 4), (4, 256), (1032, 4), (4, 1032)]),
    ],
)
def test_the_calls_of_accelerators(platform, fn, shape):
    """cuSOLVER has one SVD for up to 1,024 rows, which gives a full square of vectors, and another for more."""
    a = matrix(*shape, dtype="c8")
    results, plan = simulated(fn, a, ROWS if shape[0] > shape[1] else COLUMNS, platform)

    for got in results:
        assert_same(got, jax.jit(fn)(a))
    assert squares(plan, a) < 14


def test_the_svd_of_tpus_starts_with_a_tall_qr():
    a = jax.ShapeDtypeStruct((4096, 8), "f4")
    plan = jit(reduced_svd, ROWS, (ROWS, P(), P()), platform="tpu").plan(a)

    assert plan.cost.bytes < 4096 * 8 * 4 / 8


@pytest.mark.parametrize("shape", [(256, 4), (2, 3, 256, 4)])
@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "c8"), ("cuda", "f4")])
def test_the_qr_inside_an_svd_is_called_as_jax_calls_it(platform, dtype, shape):
    def calls(fn):
        rows = P(*[None] * (len(shape) - 2), "x")
        plan = jit(lambda a: fn(a)[0], rows, rows, platform=platform).plan(jax.ShapeDtypeStruct(shape, dtype))
        ops = plan._planned.compilation.program.body.ops
        return {frozenset(op.attrs) for op in ops if op.name == "stablehlo.custom_call" and "qr" in call_target(op)}

    assert calls(reduced_svd) == calls(qr) != set()
