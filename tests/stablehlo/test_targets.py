"""What the back ends get."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SLOW_LINKS


def written(platform, fn, *shapes, ins=P("x"), outs=P(None, "x")):  # noqa: B008
    step = sw.jit(fn, mesh={"x": 4}, in_shardings=ins, out_shardings=outs, hardware=SLOW_LINKS, platform=platform)
    return re.findall(r'"stablehlo\.(\w+)"', step.plan(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).stablehlo())


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
@pytest.mark.parametrize(
    ("fn", "shapes", "ops"),
    [
        (lambda x: x, [((4, 64), "float32")], ["all_to_all"]),
        (lambda x: x, [((8, 64), "bfloat16")], ["all_to_all"]),
        (jnp.fft.fft, [((8, 8, 16), "complex64")], ["all_to_all", "fft"]),
        (
            lambda x, y: jnp.einsum("bsi,bsj->ij", x, y),
            [((64, 8, 8), "float32")] * 2,
            ["dot_general", "reduce_scatter"],
        ),
    ],
    ids=["all_to_all", "narrow floats", "fft", "weight gradient"],
)
def test_only_the_cpu_gets_the_cpus_workarounds(platform, fn, shapes, ops):
    plain = written(platform, fn, *shapes)
    assert sorted(set(plain) - {"add", "return"}) == ops
    assert len(written("cpu", fn, *shapes)) > len(plain)


def test_nothing_below_the_api_asks_for_the_platform():
    package = Path(sw.__file__).parent
    sources = [path for folder in ("core", "stablehlo", "mlir") for path in (package / folder).rglob("*.py")]
    asking = {path.name for path in sources if re.search(r'"(cpu|cuda|rocm|tpu)"', path.read_text())}
    assert asking - {"presets.py"} == {"targets.py"}


@pytest.mark.skipif("SHARDWRIGHT_TEST_CUDA_PLUGIN" not in os.environ, reason="needs JAX's CUDA plugin")
def test_xla_compiles_a_training_step_for_gpus():
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    script = Path(__file__).parents[1] / "support" / "h100.py"
    summaries = json.loads(subprocess.check_output([sys.executable, script], env=environment, timeout=600))
    for summary in summaries.values():
        assert summary["platform"] == "cuda"
        # XLA may merge collectives, but has no reason to add any.
        assert summary["compiled"].keys() == summary["planned"].keys() != set()
        assert all(count <= summary["planned"][kind] for kind, count in summary["compiled"].items())
    assert summaries["training"]["uses_cublas"]
    assert summaries["two hosts"]["compared"] == summaries["two hosts"]["planned"]
    assert summaries["gather"]["bytes"] == 2 * 3 * 1024 * 1024
    assert "only described" in summaries["two hosts"]["refusal"]
