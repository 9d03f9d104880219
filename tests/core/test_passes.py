"""Dumping and verifying after each pass."""

from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.api import planning
from shardwright.core.ir.verify import InvalidProgram
from shardwright.core.passes import Pass
from shardwright.stablehlo.dialect import STABLEHLO
from shardwright.stablehlo.reader.parse import parse
from tests.support import SPLITTING, numbers


def product(x, w):
    return jnp.tanh(x @ w)


def plan(**options):
    step = sw.jit(product, mesh={"x": 4}, in_shardings=(P(None, "x"), P("x")), hardware=SPLITTING, **options)
    return step.plan(numbers(8, 16), numbers(16, 4))


def dumps(folder):
    return {path.stem.partition("-")[2]: path.read_text() for path in sorted(folder.iterdir())}


def test_the_program_is_dumped_after_every_pass(tmp_path):
    planned = plan(dump_to=tmp_path / "new" / "folder")
    texts = dumps(tmp_path / "new" / "folder" / "jit_product.0")
    rewrites = [rewrite.name for rewrite in STABLEHLO.rewrites]
    assert list(texts)[: len(rewrites) + 4] == ["input", *rewrites, "place-results", "search", "partition"]
    assert "f32[8,16] <_, x>" in texts["search"] and "test_passes.py" in texts["search"]
    assert "sw.reduce_scatter" in texts["partition"] and "sw.reduce_scatter" not in texts["search"]
    assert texts["write"] == planned.stablehlo() and parse(texts["write"], "dump")


def test_each_program_gets_a_folder_and_the_cache_does_not_hide_one(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_DUMP_TO", str(tmp_path / "dumps"))
    for _ in range(2):
        plan(cache=tmp_path / "cache").advice()
    first, second = sorted((tmp_path / "dumps").iterdir())
    assert dumps(first) == dumps(second)


def test_a_programs_name_cannot_lead_out_of_the_folder(tmp_path):
    text = jax.jit(jnp.negative).lower(numbers(8)).as_text().replace("@jit_negative", '@"../a/b"')
    sw.partition(text, mesh={"x": 2}, dump_to=tmp_path / "dumps")
    assert [path.name for path in tmp_path.glob("*/*")] == ["___a_b.0"]


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(sw.ShardingError, match=r"Cannot dump to .*file"):
        plan(dump_to=tmp_path / "file")
    with pytest.raises(sw.ShardingError, match="dump_to is True"):
        plan(dump_to=True)


def test_the_tests_verify_after_every_pass_and_name_the_one_at_fault():
    careless = Pass.on_main("careless", lambda body: body.with_ops(body.ops[1:]))
    dialect = replace(STABLEHLO, rewrites=(*STABLEHLO.rewrites, careless))
    with mock.patch.object(planning, "STABLEHLO", dialect), pytest.raises(InvalidProgram, match="the pass careless"):
        plan()
