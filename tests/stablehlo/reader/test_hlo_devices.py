"""Manual regions in HLO, and tiles on the devices in any order. Each device must end with what XLA gives it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.api.beside_xla import as_manual
from shardwright.stablehlo.reader.parse import parse
from tests.support import SLOW_LINKS, assert_same, kinds, mesh_of, normal
from tests.support.hlo import ADD, converted, module, on_each_device, planned


def assert_as_under_xla(text, *tile_shapes, devices=4, **options):
    """Every device gets tiles of its own, so replicas must not be among the arguments."""
    plan = planned(text, **options)
    tiles = [[normal(*shape, seed=device) for device in range(devices)] for shape in tile_shapes]
    ours = on_each_device(as_manual(parse(plan.stablehlo(), "ours"), devices), tiles, use_shardy_partitioner=True)
    assert_same(ours, on_each_device(converted(text), tiles, use_shardy_partitioner=False))
    return plan


def test_a_manual_region_between_two_ports():
    entry = """x = f32[8,4] parameter(0), sharding={devices=[4,1]<=[4]}
      tile = f32[2,4] custom-call(x), custom_call_target="SPMDFullToShardShape", sharding={manual}
      next = f32[2,4] collective-permute(tile), channel_id=1,
        source_target_pairs={{0,1},{1,2},{2,3},{3,0}}, sharding={manual}
      both = f32[2,4] subtract(tile, next), sharding={manual}
      ROOT y = f32[2,16] custom-call(both), custom_call_target="SPMDShardToFullShape", sharding={devices=[1,4]<=[4]}"""
    assert kinds(assert_as_under_xla(module(entry), (2, 4))) == ["permute"]


SUBGROUPS = "sharding={devices=[2,1,2]<=[2,2]T(1,0) last_tile_dims={manual}}"


def summed_over(groups):
    entry = f"""x = f32[4,3] parameter(0), {SUBGROUPS}
      ROOT y = f32[4,3] all-reduce(x), to_apply=add, replica_groups={groups},
        use_global_device_ids=true, channel_id=1, {SUBGROUPS}"""
    return module(entry, ADD)


def test_manual_subgroups_on_the_boundary_differ_from_device_to_device():
    assert kinds(assert_as_under_xla(summed_over("{{0,2},{1,3}}"), (2, 3))) == ["all_reduce"]


def test_a_collective_inside_one_subgroup_is_refused():
    with pytest.raises(sw.ShardingError, match="several devices of one manual subgroup"):
        planned(summed_over("{{0,1},{2,3}}"))


def test_the_free_axes_of_a_subgroup_are_planned():
    entry = f"""x = f32[4,3] parameter(0), {SUBGROUPS}
      zero = f32[] constant(0)
      ROOT y = f32[3] reduce(x, zero), dimensions={{0}}, to_apply=add,
        sharding={{devices=[1,2,2]<=[4] last_tile_dims={{manual, replicated}}}}"""
    assert kinds(assert_as_under_xla(module(entry, ADD), (2, 3))) == ["all_reduce"]


def test_a_constant_in_a_subgroup_is_not_sent_for_its_sharding():
    whole = "sharding={devices=[1,1,2,2]<=[4] last_tile_dims={manual, replicated}}"
    entry = f"""x = f32[2,3] parameter(0), {whole}
      c = f32[2,3] constant({{{{1,2,3}},{{4,5,6}}}}), {SUBGROUPS}
      ROOT y = f32[2,3] multiply(x, c), {whole}"""
    plan = planned(module(entry), hardware=SLOW_LINKS)
    assert_same(plan.run(normal(2, 3)), [normal(2, 3) * np.arange(1, 7, dtype="f4").reshape(2, 3)])
    assert not kinds(plan)


def test_each_device_leaves_a_manual_loop_by_itself():
    loop = """small {
      x = f32[] parameter(0), sharding={manual}
      size = f32[] abs(x), sharding={manual}
      bound = f32[] constant(20), sharding={manual}
      ROOT is = pred[] compare(size, bound), direction=LT, sharding={manual}
    }
    double {
      x = f32[] parameter(0), sharding={manual}
      ROOT y = f32[] add(x, x), sharding={manual}
    }"""
    entry = """x = f32[] parameter(0), sharding={manual}
      ROOT y = f32[] while(x), condition=small, body=double, sharding={manual}"""
    assert not kinds(assert_as_under_xla(module(entry, loop), (), mesh={"x": 4}))


def test_regions_inside_one_another_are_left_one_by_one():
    entry = """x = f32[4,4] parameter(0), sharding={devices=[2,2]<=[4]}
      tile = f32[2,2] custom-call(x), custom_call_target="SPMDFullToShardShape", sharding={manual}
      turned = f32[2,2] transpose(tile), dimensions={1,0}, sharding={manual}
      rows = f32[4,2] custom-call(turned), custom_call_target="SPMDShardToFullShape",
        sharding={devices=[2,1,2]<=[4] last_tile_dims={manual}}
      reversed = f32[4,2] reverse(rows), dimensions={0}, sharding={devices=[2,1,2]<=[4] last_tile_dims={manual}}
      ROOT y = f32[4,4] custom-call(reversed), custom_call_target="SPMDShardToFullShape",
        sharding={devices=[2,2]<=[4]}"""
    assert kinds(assert_as_under_xla(module(entry), (2, 2))) == ["permute"]


def test_a_shard_map_that_jax_lowered_without_shardy():
    mesh = mesh_of(x=2, y=2)

    def per_row(x):
        return lax.psum(x @ x.T * (1 + lax.axis_index("x")), "x")

    def fn(x):
        return jnp.sin(jax.shard_map(per_row, mesh=mesh, in_specs=P("x"), out_specs=P(), axis_names={"x"})(x))

    x = normal(8, 6)
    if "jax_use_shardy_partitioner" not in jax.config.values:
        pytest.skip("this JAX has only Shardy")
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        text = jax.jit(fn, in_shardings=NamedSharding(mesh, P("x", "y"))).lower(x).as_text()
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert "SPMDFullToShardShape" in text
    plan = sw.partition(text, hardware=SLOW_LINKS, strict=True)
    assert_same(plan.run(x), [np.sin(x[:4] @ x[:4].T + 2 * x[4:] @ x[4:].T)], 1e-4)


IN_ANY_ORDER = """x = f32[8,4] parameter(0), sharding={devices=[4,1]0,1,2,3}
  y = f32[8,4] parameter(1), sharding={devices=[2,2]0,3,1,2}
  sum = f32[8,4] add(x, y), sharding={devices=[4,1]0,1,2,3}
  ROOT z = f32[8,4] negate(sum), sharding={devices=[1,2,2]0,3,1,2 last_tile_dim_replicate}"""


def test_tiles_in_any_order_cost_a_permute():
    plan = assert_as_under_xla(module(IN_ANY_ORDER), (2, 4), (4, 2), mesh={"x": 4})
    reasons = [collective.reason for collective in plan.collectives if "another order" in collective.reason]
    assert [reason.split(" has")[0] for reason in reasons] == ["argument 1", "result 0"]


def test_our_own_runner_places_such_tiles_itself(tmp_path):
    plan = planned(module(IN_ANY_ORDER), mesh={"x": 4})
    plan.save(tmp_path / "any.plan")
    x, y = normal(8, 4), normal(8, 4, seed=1)
    for runs in (plan, sw.load(tmp_path / "any.plan")):
        assert_same(runs.run(x, y), [-(x + y)])


def test_the_mesh_takes_the_order_that_most_shardings_have():
    odd = "sharding={devices=[4]2,0,3,1}"
    entry = f"a = f32[8] parameter(0), sharding={{devices=[4]<=[4]}}\nb = f32[8] parameter(1), {odd}\n"
    plan = planned(module(entry + f"c = f32[8] parameter(2), {odd}\nROOT d = f32[8] multiply(b, c), {odd}"))
    assert not kinds(plan)
