"""A ragged dot whose rows and groups are both split. XLA's CPU back end has none, so a stand-in runs on the tiles."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import kinds, numbers
from tests.support.cases import one_op
from tests.support.forced import Forced, on_the_mesh, ragged_dot_by_masks
from tests.support.simulate import simulate

ROWS, GROUPS = 101, 8
# The ragged dimension, the other fields, the result, and the operands.
FORMS = {
    "rows": (0, "[1], rhs_group_dimensions = [0]", f"{ROWS}x3", numbers(ROWS, 5), numbers(GROUPS, 5, 3)),
    "contraction": (1, "[0]", f"{GROUPS}x5x3", numbers(5, ROWS), numbers(ROWS, 3)),
}


def group_sizes():
    """Alike, all on one device, far from alike, and with rows that belong to no group."""
    rng = np.random.default_rng(0)
    yield rng.multinomial(ROWS, [1 / GROUPS] * GROUPS)
    yield from ROWS * np.eye(GROUPS)[[0, 3, -1]]
    for rows in (ROWS, ROWS, 60, 0):
        yield rng.multinomial(rows, rng.dirichlet([0.5] * GROUPS))


@pytest.mark.parametrize("form", FORMS)
def test_any_sizes_give_what_one_device_gives(form):
    ragged, right, result, x, y = FORMS[form]
    fields = (
        f"lhs_contracting_dimensions = [1], lhs_ragged_dimensions = [{ragged}], rhs_contracting_dimensions = {right}"
    )
    attrs = f"{{ragged_dot_dimension_numbers = #chlo.ragged_dot<{fields}>}}"
    case = one_op("chlo.ragged_dot", attrs, f"tensor<{result}xf32>", x, y, np.zeros(GROUPS, "i4"))
    forced = Forced(case.text, x=4, y=2)
    (site,) = [s for s, site in enumerate(forced.graph.sites) if site.op.name == "chlo.ragged_dot"]
    by_rows = {option.operands[0].dims[ragged]: option for option in forced.menus[site] if option.rule.strategy}
    bodies = [
        forced.partitioned([option if s == site else menu[0] for s, menu in enumerate(forced.menus)])
        for axes, option in by_rows.items()
        if len(axes) == 2
    ]
    assert len(bodies) == 2
    for sizes in group_sizes():
        args = x, y, sizes.astype("i4")
        want = jax.jit(ragged_dot_by_masks)(*args)
        for body in bodies:
            for (got,) in simulate(body, args, forced.mesh):
                np.testing.assert_array_equal(got, want)
    args = x, y, np.int32([0, 0, 0, 0, 0, 0, 1, 100])
    for (got,) in on_the_mesh(bodies[:1], args, forced.axes):
        np.testing.assert_array_equal(got, jax.jit(ragged_dot_by_masks)(*args))


def test_experts_stay_where_they_are_in_both_passes(tmp_path):
    def gradients(x, w, sizes):
        return jax.grad(lambda x, w: (lax.ragged_dot(x, w, sizes) ** 2).sum(), (0, 1))(x, w)

    x = jax.ShapeDtypeStruct((1 << 18, 4096), "bfloat16")
    w = jax.ShapeDtypeStruct((64, 4096, 4096), "bfloat16")
    step = sw.jit(gradients, mesh={"x": 8}, hardware="h100", in_shardings=(P("x"), P("x"), P()), out_shardings=P("x"))
    plan = step.plan(x, w, jax.ShapeDtypeStruct((64,), "int32"))
    assert set(kinds(plan)) == {"all_reduce", "permute", "all_to_all"} and plan.cost.bytes < x.size * 2 / 8 / 2
    assert "sends the rows whose groups lie elsewhere" in plan.collectives[-1].reason
    assert {c.trips for c in plan.collectives if c.kind == "all_to_all"} == {0}
    assert plan.explain() and plan._repr_html_()
    plan.save_trace(tmp_path / "trace.json")
