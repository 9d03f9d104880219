"""Passes and runs on MLIR text, and mlir-opt as a second opinion."""

import re
import shutil
import subprocess
from itertools import zip_longest
from string import ascii_lowercase

import numpy as np
import pytest

from shardwright.cli.pipeline import parse_pipeline, run_pipeline
from shardwright.core.ir.types import DTYPES, DYNAMIC
from shardwright.mlir.asm.places import Document
from shardwright.mlir.dialects import dump, load
from shardwright.mlir.dialects.control import symbols
from shardwright.mlir.interpret.whole import GridFunction
from tests.support import SPLITTING, numbers

MLIR_OPT = shutil.which("mlir-opt-22")
needs_mlir_opt = pytest.mark.skipif(not MLIR_OPT, reason="needs mlir-opt-22, from Debian's mlir-22-tools")
BOTH = "sharding-propagation,shard-partition"
CHUNK_MARKER = "\n// -----\n"


def expanded(text):
    """Write out short types: `<4x8>` stands for `tensor<4x8xf32>`, and `<4xi32>` for `tensor<4xi32>`."""
    text = re.sub(r"(?<![\w>])<([\d?]+(?:x[\d?]+)*)>", r"tensor<\1xf32>", text)
    return re.sub(r"(?<![\w>])<((?:[\d?]+x)*(?:[if]\d+|index))>", r"tensor<\1>", text)


def parsed(text):
    """Return the verified module."""
    return load(Document("in.mlir", expanded(text))).module


def opt(text, passes="", warn=pytest.fail, spelling=None, generic=False):
    """Return the text after `passes`, by default in the spelling that it came in."""
    loaded = load(Document("in.mlir", expanded(text)))
    module = run_pipeline(loaded.module, parse_pipeline(passes), SPLITTING, lambda warning: warn(str(warning)))
    return dump(module, spelling or loaded.spelling, generic)


def mlir_opt(text, *flags):
    done = subprocess.run([MLIR_OPT, *flags], input=expanded(text), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout


def mlir_opt_each(texts, *flags):
    """Return what mlir-opt makes of each text, from one process."""
    return mlir_opt(CHUNK_MARKER.join(texts), "--split-input-file", *flags).split(CHUNK_MARKER)


def run(text, *arrays, extents=(), per_device=False, dynamic=12):
    """Run @f. Without `arrays` it gets small whole numbers, and `dynamic` is the size of each dynamic dimension."""
    named = symbols(parsed(text))
    program = GridFunction(named, named["f"], extents)
    args = [np.asarray(array) for array in arrays]
    if not args:
        for seed, port in enumerate(program.ins):
            shape = [dynamic if size == DYNAMIC else size for size in port.type.shape]
            args.append(numbers(*shape, dtype=DTYPES[port.type.dtype], seed=seed))
    return program(args, per_device)


def collectives(text):
    """Return the names of the collectives in a text, in order."""
    return re.findall(r"(?:shard|mesh)\.(all_\w+|reduce_scatter|update_halo)", text)


def function(grid, args, body, results, ins=(), outs=(), rest=""):
    """Return a module with the grid @g, the function @f, and then `rest`.

    `args` and `results` are types. The arguments are %a, %b and so on, and `body` defines %r0, %r1 and so on. `ins` and
    `outs` have the split_axes of those that are annotated.
    """
    parameters = []
    lines = []
    for letter, (type, split) in zip(ascii_lowercase, _with_splits(args, ins), strict=False):
        if split:
            parameters.append(f"%{letter}_in: {type}")
            lines += _annotation(f"%{letter}", f"%{letter}_in", type, split)
        else:
            parameters.append(f"%{letter}: {type}")
    lines.append(body)
    returned = []
    for number, (type, split) in enumerate(_with_splits(results, outs)):
        if split:
            lines += _annotation(f"%o{number}", f"%r{number}", type, split, "annotate_for_users")
        returned.append(f"%o{number}" if split else f"%r{number}")
    lines.append(f"return {', '.join(returned)} : {', '.join(results)}")
    signature = f"({', '.join(parameters)}) -> ({', '.join(results)})"
    return "\n".join([f"shard.grid @g(shape = {grid})", f"func.func @f{signature} {{", *lines, "}", rest])


def _with_splits(types, splits):
    return zip_longest(types, list(splits)[: len(types)])


def _annotation(name, source, type, split, keyword=""):
    return [
        f"{name}_s = shard.sharding @g split_axes = {split} : !shard.sharding",
        f"{name} = shard.shard {source} to {name}_s {keyword} : {type}",
    ]
