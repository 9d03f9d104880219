"""XeGPU kernels: through the passes, and on either back end."""

import re

import numpy as np
import pytest

import shardwright as sw
from shardwright.asm.places import Document
from shardwright.dialects import load
from shardwright.opencl.runtime import opened
from shardwright.tiles.launch import kernels, launched
from shardwright.tiles.verify import verify
from support.mlir import opt

PASSES = ["xegpu-wg-to-sg-distribute", "xegpu-blocking", "xegpu-subgroup-distribute"]


def spelled(text):
    """`V<8x16>` is a vector of f32, M a memref, D a descriptor and L a layout. S and B are a descriptor's encodings."""
    names = {"V": "vector", "M": "memref", "D": "!xegpu.tensor_desc", "L": "#xegpu.layout"}
    names |= {"S": "#xegpu.scatter_tdesc_attr", "B": "#xegpu.block_tdesc_attr"}
    text = re.sub(r"\b([VMD]<[\dx]*\d)(?=[,>])", r"\1xf32", text)
    return re.sub(r"\b([VMDLSB])<", lambda found: f"{names[found[1]]}<", text)


def kernel(args, body, attrs=""):
    return spelled(f"gpu.module @m {{\ngpu.func @k({args}) kernel {attrs} {{\n{body}\ngpu.return\n}}\n}}")


def checked(text, **how):
    verify(module := load(Document("in.mlir", text)).module, **how)
    return module


def needs_opencl():
    try:
        opened()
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
