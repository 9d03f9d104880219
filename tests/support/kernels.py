"""XeGPU kernels: through the passes, and on either back end."""

import os
import re

import numpy as np
import pytest

import shardwright as sw
from shardwright.mlir.asm.places import Document
from shardwright.mlir.dialects import load
from shardwright.tiles import Layout
from shardwright.xegpu.launch import kernels, launched
from shardwright.xegpu.opencl.runtime import open_device
from shardwright.xegpu.verify import verify
from tests.support.mlir import opt

SEEDS = range(int(os.environ.get("SHARDWRIGHT_TEST_SEEDS", 3)))
PASSES = ["xegpu-wg-to-sg-distribute", "xegpu-blocking", "xegpu-subgroup-distribute"]


def spelled(text):
    """`V<8x16>` is a vector of f32, M a memref, D a descriptor and L a layout. S and B are a descriptor's encodings."""
    names = {"V": "vector", "M": "memref", "D": "!xegpu.tensor_desc", "L": "#xegpu.layout"}
    names |= {"S": "#xegpu.scatter_tdesc_attr", "B": "#xegpu.block_tdesc_attr"}
    text = re.sub(r"\b([VMD]<[\dx]*\d)(?=[,>])", r"\1xf32", text)
    return re.sub(r"\b([VMDLSB])<", lambda found: f"{names[found[1]]}<", text)


def kernel(args, body, attrs=""):
    return spelled(f"gpu.module @m {{\ngpu.func @k({args}) kernel {attrs} {{\n{body}\ngpu.return\n}}\n}}")


def drawn(rng, shape):
    """Any layout of 4 subgroups of 16 lanes that fits: round-robin or shared, in either order."""
    while True:
        fields = {"sg_layout": rng.choice([(4, 1), (2, 2), (1, 4)]), "order": rng.choice([(), (0, 1)])}
        fields |= {
            "sg_data": rng.choices([4, 8, 16, 32], k=2),
            "inst_data": rng.choice([(), rng.choices([4, 8, 16], k=2)]),
        }
        fields |= {
            "lane_layout": rng.choice([(1, 16), (1, 16), (16, 1), (2, 8), (4, 4)]),
            "lane_data": rng.choices([1, 1, 2], k=2),
        }
        try:
            Layout(**fields).check(shape)
        except sw.ShardingError:
            continue
        return Layout(**fields)


def checked(text, **how):
    verify(module := load(Document("in.mlir", text)).module, **how)
    return module


def needs_opencl():
    try:
        open_device()
    except sw.ShardingError as error:
        pytest.skip(str(error))


def run(text, *arrays, backend="numpy", **how):
    if backend == "opencl":
        needs_opencl()
    (found,) = kernels(module := checked(text)).values()
    return launched(module, found, list(map(np.asarray, arrays)), backend, **how)


def levels(text, first=()):
    """The kernel after each pass."""
    texts = [text]
    for name in [*first, *PASSES]:
        texts.append(opt(texts[-1], name))
    return texts
