"""Every family of ops under seeded annotations: uneven, with halos and with offsets. NumPy says what is right."""

import math
import os
import random
import re

import jax
import numpy as np
import pytest

from shardwright.core.ir.types import DTYPES, DYNAMIC
from shardwright.mlir.asm.literals import parse_type
from shardwright.mlir.shard.layout import balanced
from tests.support import numbers
from tests.support.mlir import BOTH, expanded, function, mlir_opt, needs_mlir_opt, opt, run
from tests.support.structured import CASES

GRID = (2, 3)
SEEDS = range(int(os.environ.get("SHARDWRIGHT_TEST_SEEDS", 3)))
PIPELINES = [[BOTH], ["shard-plan", "shard-partition,shard-simplify"], ["sharding-propagation", "shard-partition"]]
PIPELINES += [["shard-plan,shard-partition"], ["sharding-propagation{traversal=forward},shard-partition"]]


@pytest.fixture(autouse=True)
def one_home(monkeypatch):
    """JAX would compile each op again for each device."""
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])


def annotation(rng, spelled, always):
    type = parse_type(expanded(spelled))
    if not type.rank or (not always and rng.random() < 0.2):
        return None
    split = [[] for _ in type.shape]
    for axis in rng.sample(range(2), rng.choice([1, 2, 2])):
        rng.choice(split).append(axis)
    tiles = [(size, math.prod(GRID[a] for a in axes)) for size, axes in zip(type.shape, split, strict=True) if axes]
    if DYNAMIC in type.shape or (kind := rng.random()) < 0.6:
        return str(split)
    if kind < 0.8:
        return f"{split} halo_sizes = {[rng.randint(0, min(size // n, 2)) for size, n in tiles for _ in 'lh']}"
    cuts = [[0, *sorted(rng.choices(range(size + 1), k=n - 1)), size] for size, n in tiles]
    return f"{split} sharded_dims_offsets = {[cut for own in cuts for cut in own]}"


def stages(name, seed):
    """The text before, between and after the passes."""
    args, body, results, _, rest = CASES[name]
    rng = random.Random(f"{name} {seed}")
    ins, outs = ([annotation(rng, t, not i) for i, t in enumerate(types)] for types in (args, results))
    texts = [function("2x3", args, body, results, ins, outs, rest)]
    for passes in PIPELINES[(seed + len(name)) % len(PIPELINES)]:
        texts.append(opt(texts[-1], passes))
    return texts


@pytest.mark.parametrize("name", CASES)
def test_the_partitioned_function_gives_what_numpy_does(name):
    types = [parse_type(expanded(text)) for text in CASES[name][0]]
    args = [
        numbers(*(12 if n == DYNAMIC else n for n in t.shape), dtype=DTYPES[t.dtype], seed=i)
        for i, t in enumerate(types)
    ]
    if "maxnumf" in name:
        args[0][:2, :4] = args[1][:3] = np.nan
    want = CASES[name][3](*args)
    for seed in SEEDS:
        texts = stages(name, seed)
        assert not re.search(r"shard\.shard |stablehlo", texts[-1])
        for text in texts[-1:] + texts[:1] * (not seed):
            for ours, theirs in zip(run(text, *args), want if isinstance(want, list) else [want], strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-5, err_msg=f"seed {seed}\n{texts[0]}\n{text}")


@needs_mlir_opt
@pytest.mark.parametrize("generic", [False, True])
def test_mlir_opt_accepts_all_that_is_written_and_we_read_what_it_writes(generic):
    texts = [opt(text, generic=generic) for name in CASES for seed in SEEDS for text in stages(name, seed)]
    marker, flags = "// -----\n", ["--split-input-file", *["--mlir-print-op-generic"] * generic]
    theirs = mlir_opt(marker.join(texts), *flags)
    assert mlir_opt(marker.join(opt(text) for text in theirs.split(marker)), *flags) == theirs


def test_the_last_devices_get_the_remainder():
    assert np.diff(balanced(10, 4)).tolist() == [2, 2, 3, 3]
