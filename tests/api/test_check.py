import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SLOW_LINKS, SPLITTING, normal

# A rule that lies: the rows are not independent.
centred = sw.register_rule(lambda x: x - x.mean(0), "i j -> i j")


def rows(fn, **options):
    return sw.jit(fn, mesh={"x": 4}, in_shardings=P("x"), out_shardings=P("x"), **{"hardware": SLOW_LINKS, **options})


def test_a_right_plan_passes_and_keeps_its_donated_argument():
    x = jnp.asarray(normal(10, 4))
    sw.check(rows(lambda x: lax.with_sharding_constraint(x @ x.T @ x, P(None, "x")), donate_argnums=0), x)
    np.testing.assert_array_equal(x, normal(10, 4))


def test_a_mismatch_names_the_first_op_that_differs():
    def fn(x):
        y = jnp.tanh(x)
        z = centred(y)
        return {"out": z * 2}

    line = fn.__code__.co_firstlineno + 2
    with pytest.raises(sw.ShardingError, match=rf'result\["out"\] differs.* custom call .* at .*test_check.py:{line},'):
        sw.check(rows(fn), normal(8, 4))


def test_a_mismatch_inside_a_loop_is_followed_into_it():
    def trip(_, x):
        return jnp.sin(centred(x))

    line = trip.__code__.co_firstlineno + 1
    with pytest.raises(sw.ShardingError, match=f"custom call .*test_check.py:{line},"):
        sw.check(rows(lambda x: lax.fori_loop(0, 3, trip, x + 1)), normal(8, 4))


def test_compare_reads_both_compiled_programs_and_times_them():
    step = rows(lambda x: jnp.roll(x, 1, 0)[::-1], donate_argnums=0)
    x = jnp.asarray(normal(64, 8))
    both = sw.compare(step, x, timed=2)
    assert both.shardwright.bytes == step.plan(x).cost.bytes <= both.xla.bytes
    assert both.shardwright.collectives == {"permute": len(step.plan(x).collectives)}
    assert min(both.xla.seconds, both.shardwright.seconds, both.xla.memory, both.shardwright.memory) > 0
    assert "measured" in str(both) and not x.is_deleted()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sw.check(jnp.sin, normal(4)), "what sw.jit returned"),
        (lambda: sw.check(rows(jnp.sin), jax.ShapeDtypeStruct((4,), "float32")), "needs arrays"),
        (lambda: sw.compare(rows(jnp.sin, hardware=SPLITTING), normal(5)), "uneven"),
    ],
)
def test_what_cannot_be_compared_is_refused(call, message):
    with pytest.raises(sw.ShardingError, match=message):
        call()
