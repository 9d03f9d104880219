"""The benchmarks of MLIR's dialects."""

import shutil
import subprocess
import sys
import time

from shardwright.report.tables import table
from shardwright.report.units import format_seconds

TYPE = "tensor<48x48xf32>"
PIPELINE = "--pass-pipeline=builtin.module(func.func(sharding-propagation,shard-partition))"
# One link of a chain, from %v{0} to %v{1}.
LINKS = {
    "tosa.abs": f"%v{{1}} = tosa.abs %v{{0}} : ({TYPE}) -> {TYPE}",
    "linalg.add, each with a tensor.empty": f"""%e{{0}} = tensor.empty() : {TYPE}
    %v{{1}} = linalg.add ins(%v{{0}}, %v{{0}} : {TYPE}, {TYPE}) outs(%e{{0}} : {TYPE}) -> {TYPE}""",
}


def chain():
    """Propagating and partitioning a chain of ops, from text to text in a fresh process, beside mlir-opt 22."""
    mlir_opt = shutil.which("mlir-opt-22")
    rows = []
    for name, link in LINKS.items():
        for length in (1000, 10000, 20000):
            text = _chain_module(link, length)
            ours = _seconds([sys.executable, "-m", "shardwright", "opt"], text)
            if mlir_opt:
                theirs = _seconds([mlir_opt], text)
                rows.append((name, length, format_seconds(ours), format_seconds(theirs), f"{ours / theirs:.1f}"))
            else:
                rows.append((name, length, format_seconds(ours), "not installed", ""))
    print(table(["chain of", "length>", "measured>", "mlir-opt>", "ratio>"], rows))


def _chain_module(link, length):
    links = "\n".join(link.format(i, i + 1) for i in range(length))
    return f"""shard.grid @g(shape = 2x4)
    func.func @f(%x: {TYPE}) -> {TYPE} {{
    %s = shard.sharding @g split_axes = [[0], [1]] : !shard.sharding
    %v0 = shard.shard %x to %s : {TYPE}
    {links}
    return %v{length} : {TYPE} }}"""


def _seconds(command, text):
    start = time.perf_counter()
    subprocess.run([*command, PIPELINE], input=text, text=True, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start
