"""Every family of ops under seeded annotations: uneven, with halos and with offsets. NumPy says what is right."""

import math
import os
import random
import re
from functools import cache

import jax
import numpy as np
import pytest

from shardwright.core.ir.types import DTYPES, DYNAMIC
from shardwright.mlir.asm.literals import parse_type
from shardwright.mlir.shard.grid_sharding import balanced_cuts
from tests.support import numbers
from tests.support.kernels import seeded
from tests.support.mlir import BOTH, expanded, function, mlir_opt, needs_mlir_opt, opt, run
from tests.support.structured import CASES

GRID = (2, 3)
SEEDS = [seeded(seed, quick=seed < 2) for seed in range(int(os.environ.get("SHARDWRIGHT_TEST_SEEDS", 3)))]
# Between the entries of one pipeline, the module is printed and read again.
PIPELINES = [
    [BOTH],
    ["shard-plan", "shard-partition,shard-simplify"],
    ["sharding-propagation", "shard-partition"],
    ["shard-plan,shard-partition"],
    ["sharding-propagation{traversal=forward},shard-partition"],
]


@pytest.fixture(autouse=True)
def one_home(monkeypatch):
    """JAX would compile each op again for each device."""
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])


def random_annotation(rng, type_text, is_required):
    """Return what follows `split_axes =`, or now and then None."""
    type = parse_type(expanded(type_text))
    if not type.rank or (not is_required and rng.random() < 0.2):
        return None
    split = [[] for _ in type.shape]
    for axis in rng.sample(range(2), rng.choice([1, 2, 2])):
        rng.choice(split).append(axis)
    if DYNAMIC in type.shape:
        return str(split)
    split_dims = [
        (size, math.prod(GRID[a] for a in axes)) for size, axes in zip(type.shape, split, strict=True) if axes
    ]
    kind = rng.random()
    if kind < 0.6:
        return str(split)
    if kind < 0.8:
        halos = [rng.randint(0, min(size // tiles, 2)) for size, tiles in split_dims for _ in ("low", "high")]
        return f"{split} halo_sizes = {halos}"
    offsets = []
    for size, tiles in split_dims:
        offsets += [0, *sorted(rng.choices(range(size + 1), k=tiles - 1)), size]
    return f"{split} sharded_dims_offsets = {offsets}"


@cache
def stages(name, seed):
    """Return the text before, between and after the passes."""
    case = CASES[name]
    rng = random.Random(f"{name} {seed}")
    ins = [random_annotation(rng, type, is_required=i == 0) for i, type in enumerate(case.args)]
    outs = [random_annotation(rng, type, is_required=i == 0) for i, type in enumerate(case.results)]
    texts = [function("2x3", case.args, case.body, case.results, ins, outs, case.rest)]
    for passes in PIPELINES[(seed + len(name)) % len(PIPELINES)]:
        texts.append(opt(texts[-1], passes))
    return texts


def arguments(name):
    args = []
    for seed, type_text in enumerate(CASES[name].args):
        type = parse_type(expanded(type_text))
        shape = [12 if size == DYNAMIC else size for size in type.shape]
        args.append(numbers(*shape, dtype=DTYPES[type.dtype], seed=seed))
    if "maxnumf" in name:
        args[0][:2, :4] = args[1][:3] = np.nan
    return args


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CASES)
def test_the_partitioned_function_gives_what_numpy_does(name, seed):
    args = arguments(name)
    expected = CASES[name].reference(*args)
    if not isinstance(expected, list):
        expected = [expected]
    annotated, *_, partitioned = stages(name, seed)
    assert not re.search(r"shard\.shard |stablehlo", partitioned)
    for text in [partitioned, annotated] if seed == 0 else [partitioned]:
        for ours, theirs in zip(run(text, *args), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, err_msg=f"{annotated}\n{text}")


@needs_mlir_opt
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("generic", [False, True])
def test_mlir_opt_accepts_all_that_is_written_and_we_read_what_it_writes(generic, seed):
    texts = [opt(text, generic=generic) for name in CASES for text in stages(name, seed)]
    marker = "// -----\n"
    flags = ["--split-input-file", "--mlir-print-op-generic"] if generic else ["--split-input-file"]
    theirs = mlir_opt(marker.join(texts), *flags)
    assert mlir_opt(marker.join(opt(text) for text in theirs.split(marker)), *flags) == theirs


def test_the_last_devices_get_the_remainder():
    assert np.diff(balanced_cuts(10, 4)).tolist() == [2, 2, 3, 3]
