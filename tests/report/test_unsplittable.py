"""An op that has its operand gathered for want of a strategy is named in `explain`."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SLOW_LINKS

TITLE = "Gathered for want of a strategy"


def explained(fn, *shapes, rows=5):
    args = [jax.ShapeDtypeStruct(shape, "f4") for shape in shapes]
    step = sw.jit(fn, mesh={"x": 8}, in_shardings=P("x"), out_shardings=P(), hardware=SLOW_LINKS)
    return " ".join(step.plan(*args).explain(rows=rows, advice=False).split())


@pytest.mark.parametrize(
    ("fn", "shape", "named"),
    [
        (jnp.linalg.cholesky, (64, 64), "potrf"),  # It is made symmetric first.
        (jnp.linalg.qr, (64, 64), "geqrf"),
        (lambda a: jnp.linalg.qr(a, "complete"), (64, 4), "geqrf"),
        (jnp.linalg.svd, (64, 4), "gesdd"),
        (jnp.linalg.svdvals, (64, 30), "SVD"),  # A tile would have fewer rows than columns.
    ],
)
def test_the_op_is_named(fn, shape, named):
    _, _, section = explained(fn, shape).partition(TITLE)

    assert named in section
    assert f"has no strategy for f32[{shape[0]},{shape[1]}] with its" in section


def test_it_is_named_though_other_collectives_cost_more():
    text = explained(lambda a, big: (jnp.linalg.eigvalsh(a), big), (16, 16), (4096, 64), rows=1)
    collectives, _, section = text.partition(TITLE)

    assert "syevd" not in collectives.partition("Alive")[0]
    assert "syevd" in section


@pytest.mark.parametrize(("fn", "shape"), [(jnp.linalg.qr, (512, 4)), (lambda a: jnp.tanh(a) @ a, (64, 64))])
def test_a_gather_that_was_chosen_by_cost_is_not_listed(fn, shape):
    text = explained(fn, shape)

    assert "all_gather" in text
    assert "strategy" not in text
