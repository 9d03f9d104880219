import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.api import container
from shardwright.core.compile import Driver
from tests.support import SPLITTING, assert_same, mesh_of, normal

VERSION_1 = Path(__file__).parent / "version-1.plan"
TABLE = np.arange(8 * 4096, dtype=np.float32).reshape(8, -1) % 13 / 13


def fn(weights, x):
    """A closed-over array, a LAPACK call, CHLO ops and an uneven result."""
    y = jax.scipy.special.erf(x @ weights["w"])
    roots = jnp.linalg.cholesky(y[:, :, None] * y[:, None] + jnp.eye(8))
    return {"roots": roots, "best": [jax.lax.top_k(y @ TABLE, 2)[0][:7]]}


ARGS = {"w": normal(8, 8)}, normal(16, 8)


def planned(**options):
    options = {
        "mesh": {"x": 2, "y": 4},
        "in_shardings": P("x"),
        "out_shardings": P("y"),
        "hardware": SPLITTING,
    } | options
    return sw.jit(fn, **options).plan(*ARGS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    planned().save(path := tmp_path_factory.mktemp("plans") / "step.plan")
    return path


def test_a_loaded_plan_is_the_plan_that_was_saved(saved, tmp_path):
    old, new = planned(), sw.load(saved)
    for name in ("cost", "collectives", "fallbacks", "in_shardings", "out_shardings", "mesh", "platform"):
        assert getattr(new, name) == getattr(old, name)
    assert new.explain() == old.explain(advice=False)
    assert new._repr_html_() == old._repr_html_()
    new.save(tmp_path / "again.plan")
    assert_same(sw.load(tmp_path / "again.plan").run(*jax.tree.leaves(ARGS)), jax.tree.leaves(fn(*ARGS)), 1e-4)


def test_a_version_1_file_runs_and_explains_itself_in_a_fresh_process(tmp_path):
    np.savez(tmp_path / "data.npz", *jax.tree.leaves([ARGS, fn(*ARGS)]))
    script = """
import sys, jax, numpy as np, shardwright as sw
jax.config.update("jax_num_cpu_devices", 8)
plan, (w, x, *want) = sw.load(sys.argv[1]), np.load(sys.argv[2]).values()
for ours, theirs in zip(plan.run(w, x), want, strict=True):
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
print(plan.explain())
"""
    assert b"Costliest collectives" in subprocess.check_output(
        [sys.executable, "-c", script, VERSION_1, tmp_path / "data.npz"]
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: b[:-1], "cut short"),
        (lambda b: b[:20], "cut short"),
        (lambda b: b"", "cut short"),
        (lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:], "has been altered"),
        (lambda b: b + b"\n", "has been altered"),
        (lambda b: container.pack([b"{}", b""]), "has been altered"),
        (lambda b: b[:8] + b"\2" + b[9:], "newer Shardwright: its format is version 2"),
        (lambda b: b"module {}", "not a plan file"),
    ],
)
def test_a_spoilt_file_says_what_happened_to_it(saved, tmp_path, spoil, message):
    (tmp_path / "bad").write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(sw.ShardingError, match=message):
        sw.load(tmp_path / "bad")


def test_the_wrong_devices_are_refused(saved, tmp_path):
    with pytest.raises(sw.ShardingError, match="a plan for 8 devices as x=2, y=4, and the mesh has 4"):
        sw.load(saved, mesh=mesh_of(x=2, y=2))
    for options, message in [({"platform": "tpu"}, "made for tpu"), ({"mesh": {"x": 4, "y": 4}}, "needs 16 devices")]:
        planned(**options).save(tmp_path / "other.plan")
        with pytest.raises(sw.ShardingError, match=message):
            sw.load(tmp_path / "other.plan").run(*jax.tree.leaves(ARGS))


def test_the_cache_skips_planning_survives_damage_and_tells_plans_apart(tmp_path):
    def planning(**options):
        with mock.patch.object(Driver, "compile", autospec=True, side_effect=Driver.compile) as spy:
            plan = planned(cache=tmp_path, **options)
        assert_same(plan.run(*jax.tree.leaves(ARGS)), jax.tree.leaves(fn(*ARGS)), 1e-4)
        return spy.call_count

    counts = []
    for options in ({}, {}, {"in_shardings": P()}, {"memory_limit": "1GB"}, "damage", {}, {}):
        if options == "damage":
            for entry in tmp_path.iterdir():
                entry.write_bytes(entry.read_bytes()[:200])
        else:
            counts.append(planning(**options))
    assert counts == [1, 0, 1, 1, 1, 0]


def test_writers_may_race_for_one_entry(tmp_path):
    text = jax.jit(jnp.matmul).lower(normal(8, 8), normal(8, 8)).as_text()
    with ThreadPoolExecutor(4) as pool:
        plans = list(
            pool.map(lambda _: sw.partition(text, mesh={"x": 4}, in_shardings=P("x"), cache=tmp_path), range(8))
        )
    assert {plan.cost for plan in plans} == {sw.load(entry).cost for entry in tmp_path.iterdir()} == {plans[0].cost}


def test_ops_that_older_jax_lacks_are_spelt_out(tmp_path):
    def draw(seed):
        return jax.random.normal(jax.random.key(seed), (64,))

    sw.jit(draw, mesh={"x": 4}, out_shardings=P("x")).plan(3).save(tmp_path / "plan")
    plan = sw.load(tmp_path / "plan")
    assert_same(plan.run(np.int32(3)), [draw(3)])
    assert "stablehlo.fma" not in plan.stablehlo()
