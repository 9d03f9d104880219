"""Passes and runs on MLIR text, and mlir-opt as a second opinion."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from shardwright.cli.pipeline import apply, parse_pipeline
from shardwright.core.ir.types import DTYPES, DYNAMIC
from shardwright.mlir.asm.places import Document
from shardwright.mlir.dialects import dump, load
from shardwright.mlir.dialects.control import symbols
from shardwright.mlir.interpret.whole import Run
from tests.support import SPLITTING, numbers

MLIR_OPT = shutil.which("mlir-opt-22")
needs_mlir_opt = pytest.mark.skipif(not MLIR_OPT, reason="needs mlir-opt-22, from Debian's mlir-22-tools")
BOTH = "sharding-propagation,shard-partition"


def expanded(text):
    """`<4x8>` is short for `tensor<4x8xf32>`, and `<4xi32>` for `tensor<4xi32>`."""
    text = re.sub(r"(?<![\w>])<([\d?]+(?:x[\d?]+)*)>", r"tensor<\1xf32>", text)
    return re.sub(r"(?<![\w>])<((?:[\d?]+x)*(?:[if]\d+|index))>", r"tensor<\1>", text)


def opt(text, passes="", warn=pytest.fail, **how):
    module, spelling = load(Document("in.mlir", expanded(text)))
    return dump(
        apply(module, parse_pipeline(passes), SPLITTING, lambda w: warn(str(w))), **{"spelling": spelling, **how}
    )


def mlir_opt(text, *flags):
    done = subprocess.run([MLIR_OPT, *flags], input=expanded(text), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout


def run(text, *arrays, extents=(), per_device=False, dynamic=12):
    """Runs @f. Without arrays, on small whole numbers."""
    named = symbols(load(Document("in.mlir", expanded(text))).module)
    program = Run(named, named["f"], extents)
    drawn = (
        numbers(*(dynamic if n == DYNAMIC else n for n in type.shape), dtype=DTYPES[type.dtype], seed=i)
        for i, (_, type) in enumerate(program.ins)
    )
    return program(list(map(np.asarray, arrays)) or list(drawn), per_device)


def collectives(text):
    return re.findall(r"(?:shard|mesh)\.(all_\w+|reduce_scatter|update_halo)", text)


def function(grid, args, body, results, ins=(), outs=(), rest=""):
    """@f takes %a, %b and so on, and `body` defines %r0, %r1 and so on. `ins` and `outs` are their split_axes."""
    names, lines = [f"%{chr(97 + i)}" for i in range(len(args))], []

    def tag(name, source, type, split, for_users):
        lines.append(f"{name}_s = shard.sharding @g split_axes = {split} : !shard.sharding")
        lines.append(f"{name} = shard.shard {source} to {name}_s {'annotate_for_users' * for_users} : {type}")
        return name

    given = dict(enumerate(ins))
    head = [f"{n}{'_in' * bool(given.get(i))}: {t}" for i, (n, t) in enumerate(zip(names, args, strict=True))]
    for name, type, split in zip(names, args, ins, strict=False):
        if split:
            tag(name, f"{name}_in", type, split, False)
    lines.append(body)
    splits = [*outs, *[None] * len(results)]
    returned = [tag(f"%o{i}", f"%r{i}", t, splits[i], True) if splits[i] else f"%r{i}" for i, t in enumerate(results)]
    lines.append(f"return {', '.join(returned)} : {', '.join(results)}")
    signature = f"({', '.join(head)}) -> ({', '.join(results)})"
    return f"shard.grid @g(shape = {grid})\nfunc.func @f{signature} {{\n" + "\n".join(lines) + f"\n}}\n{rest}"
