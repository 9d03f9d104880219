"""The benchmarks of MLIR's dialects."""

import shutil
import subprocess
import sys
import time

from shardwright.report.tables import table
from shardwright.report.units import duration

TYPE = "tensor<48x48xf32>"
LINKS = {
    "tosa.abs": f"%v{{1}} = tosa.abs %v{{0}} : ({TYPE}) -> {TYPE}",
    "linalg.add, each with a tensor.empty": f"""%e{{0}} = tensor.empty() : {TYPE}
    %v{{1}} = linalg.add ins(%v{{0}}, %v{{0}} : {TYPE}, {TYPE}) outs(%e{{0}} : {TYPE}) -> {TYPE}""",
}


def chain():
    """Propagating and partitioning a chain of ops, from text to text in a fresh process, beside mlir-opt 22."""
    pipeline, rows = "--pass-pipeline=builtin.module(func.func(sharding-propagation,shard-partition))", []
    peer = shutil.which("mlir-opt-22")
    for name, link in LINKS.items():
        for length in (1000, 10000, 20000):
            text = f"""shard.grid @g(shape = 2x4)
            func.func @f(%x: {TYPE}) -> {TYPE} {{
            %s = shard.sharding @g split_axes = [[0], [1]] : !shard.sharding
            %v0 = shard.shard %x to %s : {TYPE}
            {chr(10).join(link.format(i, i + 1) for i in range(length))}
            return %v{length} : {TYPE} }}"""
            times = []
            for command in filter(all, ([sys.executable, "-m", "shardwright", "opt"], [peer])):
                start = time.perf_counter()
                subprocess.run([*command, pipeline], input=text, text=True, stdout=subprocess.DEVNULL, check=True)
                times.append(time.perf_counter() - start)
            beside = (duration(times[1]), f"{times[0] / times[1]:.1f}") if peer else ("not installed", "")
            rows.append((name, length, duration(times[0]), *beside))
    print(table(["chain of", "length>", "measured>", "mlir-opt>", "ratio>"], rows))
