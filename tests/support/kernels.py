"""XeGPU kernels: written in short, put through the passes, and run on either back end."""

import os
import re

import numpy as np
import pytest

import shardwright as sw
from shardwright.mlir.asm.places import Document
from shardwright.mlir.dialects import load
from shardwright.tiles import Layout
from shardwright.xegpu.launch import find_kernels, run_kernel
from shardwright.xegpu.opencl.runtime import open_device
from shardwright.xegpu.verify import verify
from tests.support.mlir import opt

SEEDS = range(int(os.environ.get("SHARDWRIGHT_TEST_SEEDS", 3)))
PASSES = ["xegpu-wg-to-sg-distribute", "xegpu-blocking", "xegpu-subgroup-distribute"]
_SHORTHAND = {
    "V": "vector",
    "M": "memref",
    "D": "!xegpu.tensor_desc",
    "L": "#xegpu.layout",
    "S": "#xegpu.scatter_tdesc_attr",
    "B": "#xegpu.block_tdesc_attr",
}


def seeded(*values, quick):
    """Parameters of a random test. They are a sweep, unless they are `quick` or more seeds were asked for."""
    is_sweep = not quick and "SHARDWRIGHT_TEST_SEEDS" not in os.environ
    return pytest.param(*values, marks=[pytest.mark.sweep] if is_sweep else [])


def expand_shorthand(text):
    """`V<8x16>` is a vector of f32, M a memref, D a descriptor and L a layout. S and B are a descriptor's encodings."""
    text = re.sub(r"\b([VMD]<[\dx]*\d)(?=[,>])", r"\1xf32", text)
    return re.sub(r"\b([VMDLSB])<", lambda found: f"{_SHORTHAND[found[1]]}<", text)


def kernel(args, body, attrs=""):
    return expand_shorthand(f"gpu.module @m {{\ngpu.func @k({args}) kernel {attrs} {{\n{body}\ngpu.return\n}}\n}}")


def random_layout(rng, shape):
    """Any layout of 4 subgroups of 16 lanes that fits: round-robin or shared, in either order."""
    while True:
        layout = Layout(
            sg_layout=rng.choice([(4, 1), (2, 2), (1, 4)]),
            order=rng.choice([(), (0, 1)]),
            sg_data=rng.choices([4, 8, 16, 32], k=2),
            inst_data=rng.choice([(), rng.choices([4, 8, 16], k=2)]),
            lane_layout=rng.choice([(1, 16), (1, 16), (16, 1), (2, 8), (4, 4)]),
            lane_data=rng.choices([1, 1, 2], k=2),
        )
        try:
            layout.check(shape)
        except sw.ShardingError:
            continue
        return layout


def load_verified(text, **options):
    module = load(Document("in.mlir", text)).module
    verify(module, **options)
    return module


def skip_without_opencl():
    try:
        open_device()
    except sw.ShardingError as error:
        pytest.skip(str(error))


def run(text, *arrays, backend="numpy", **options):
    """Run the only kernel in a text, and return its buffers."""
    if backend == "opencl":
        skip_without_opencl()
    module = load_verified(text)
    (function,) = find_kernels(module).values()
    return run_kernel(module, function, [np.asarray(array) for array in arrays], backend, **options)


def after_each_pass(text, passes=PASSES):
    """The text, and then what each of the passes makes of the one before."""
    texts = [text]
    for name in passes:
        texts.append(opt(texts[-1], name))
    return texts
