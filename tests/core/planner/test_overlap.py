from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import checked, kinds, numbers

OVERLAPPING = sw.Hardware(flops_per_s=1e9, bytes_per_s=1e8, latency_s=1e-7, overlap=True)


@pytest.mark.parametrize(
    ("ins", "outs", "plain"),
    [((P("x"), P("x")), P("x"), "all_gather"), ((P(None, "x"), P("x")), P("x"), "reduce_scatter")],
)
def test_a_ring_hides_the_transfer_only_where_the_hardware_overlaps(ins, outs, plain):
    args = (numbers(512, 64), numbers(64, 64)) if plain == "all_gather" else (numbers(64, 512), numbers(512, 64))
    ring, usual = (
        checked(jnp.matmul, *args, mesh={"x": 4}, ins=ins, outs=outs, hardware=replace(OVERLAPPING, overlap=overlap))
        for overlap in (True, False)
    )
    assert (kinds(ring), kinds(usual)) == (["permute"] * 3, [plain])
    assert ring.cost.bytes == usual.cost.bytes and ring.cost.seconds < usual.cost.seconds
    assert f"windowed {plain.replace('_', '-')}" in ring.collectives[0].reason


@pytest.mark.parametrize(("outs", "kind"), [(P(), "all_reduce"), (P(None, "x"), "reduce_scatter")])
def test_small_reductions_travel_as_one(outs, kind):
    def sums(x):
        return [(x.T @ jnp.sin(x * n))[: 4 * n] / 3 for n in (1, 2, 3)]

    hardware = sw.Hardware(flops_per_s=1e7, bytes_per_s=1e7, latency_s=1e-4)
    plan = checked(sums, numbers(4096, 12), mesh={"x": 4}, ins=P("x"), outs=outs, hardware=hardware, tolerance=1e-4)
    assert kinds(plan) == [kind] and plan.collectives[0].reason.startswith("3 small ones")


def test_small_gathers_travel_as_one_and_dependent_ones_do_not():
    hardware, args = sw.Hardware(flops_per_s=1e9, bytes_per_s=1e9, latency_s=1e-4), [numbers(8, 4), numbers(4, 8, 2)]
    ins = ([P("x"), P(None, "x")],)
    assert kinds(checked(lambda xs: xs, args, mesh={"x": 4}, ins=ins, outs=P(), hardware=hardware)) == ["all_gather"]
    chain = checked(
        lambda x: (x - x.sum()).max(), numbers(1 << 20), mesh={"x": 4}, ins=P("x"), outs=P(), hardware=hardware
    )
    assert kinds(chain) == ["all_reduce"] * 2
    assert jax.tree.leaves(chain.out_shardings)[0].spec == P()
