"""Tables stay small however high the rank and however many the axes, and the plans stay good."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import shardwright as sw
from shardwright.core.planner import search
from tests.support import SPLITTING


def plan_and_most_labels(fn, shapes, **options):
    with mock.patch.object(search, "solve", side_effect=search.solve) as solve:
        plan = sw.jit(fn, **options).plan(*[jax.ShapeDtypeStruct(shape, "f4") for shape in shapes])
    return plan, max(len(costs) for call in solve.call_args_list for costs in call.args[0].nodes)


@pytest.mark.parametrize(("rank", "axes"), [(8, 3), (20, 2), (20, 6)])
def test_high_rank_is_split_fully_with_few_options(rank, axes):
    mesh = {f"axis{i}": 2 for i in range(axes)}
    shapes = [(2,) * rank] * 2
    plan, labels = plan_and_most_labels(lambda a, b: jnp.tanh(a + b.T).sum(0), shapes, mesh=mesh, hardware=SPLITTING)
    assert labels < 250
    assert not plan.collectives
    assert plan.cost.peak_memory <= 3 * 4 * 2 ** (rank - axes)


def test_two_matmuls_on_eight_axes_divide_their_work():
    mesh = {f"axis{i}": 2 for i in range(8)}
    plan, labels = plan_and_most_labels(lambda a, b: a @ b @ b.T, [(512, 512)] * 2, mesh=mesh, hardware=SPLITTING)
    assert labels < 250
    assert plan.cost.flops == 4 * 512**3 / 256


def test_a_cut_that_leaves_devices_idle_is_kept_if_the_user_made_it():
    layout = {"mesh": {"x": 256}, "in_shardings": "x, _", "out_shardings": "x, _", "hardware": "h100"}
    plan, _ = plan_and_most_labels(lambda a: jnp.sin(a) * 2, [(4, 1 << 20)], **layout)
    assert not plan.collectives
