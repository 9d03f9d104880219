"""What recomputation and blocks add to planning. `python benchmarks/fitting.py CASE` times one case."""

import subprocess
import sys
import time

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.models import Llama
from shardwright.report.explain import describe_rewrites
from shardwright.report.tables import table
from shardwright.report.units import format_bytes, format_seconds

MODEL = Llama(layers=32)  # unrolled, and without a checkpoint
AXES = {"data": 2, "model": 4}
STATE = MODEL.specs("data", "model")
BOUNDARY = {"in_shardings": (STATE, STATE, P("data")), "out_shardings": (STATE, STATE, P())}
LIMIT = "40GB"
LARGE_BATCH = 16, 2049  # As written, it needs several times the limit.
SMALL_BATCH = 2, 257
REPEATS = 2  # of the two cases that should take the same time, in turns


def arguments(batch):
    return MODEL.shapes(), MODEL.shapes(), jax.ShapeDtypeStruct(batch, "int32")


def plan(batch, rewrites):
    """The CPU time of tracing and planning, and what came of it."""
    options = {"hardware": "h100", "memory_limit": LIMIT, "recompute": rewrites, "blocks": rewrites}
    step = sw.jit(MODEL.step, mesh=AXES, **BOUNDARY, donate_argnums=(0, 1), **options)
    start = time.process_time()
    found = step.plan(*arguments(batch))
    seconds = time.process_time() - start
    return seconds, f"{format_bytes(found.cost.peak_memory)}, {describe_rewrites(found.rewrites) or 'as written'}"


def compile_under_xla():
    """The CPU time of compiling alone, for CPU devices."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(tuple(AXES.values())), tuple(AXES))
    boundary = jax.tree.map(lambda spec: NamedSharding(mesh, spec), BOUNDARY)
    lowered = jax.jit(MODEL.step, **boundary, donate_argnums=(0, 1)).lower(*arguments(LARGE_BATCH))
    start = time.process_time()
    held = lowered.compile().memory_analysis()
    return time.process_time() - start, format_bytes(held.argument_size_in_bytes + held.temp_size_in_bytes)


CASES = {
    "xla": compile_under_xla,
    "tight": lambda: plan(LARGE_BATCH, rewrites=True),
    "on": lambda: plan(SMALL_BATCH, rewrites=True),
    "off": lambda: plan(SMALL_BATCH, rewrites=False),
}


def in_fresh_process(case):
    seconds, outcome = subprocess.check_output([sys.executable, __file__, case], text=True).strip().split(" ", 1)
    return float(seconds), outcome


def fitting():
    """Planning 32 plain layers that must be rewritten to fit, beside XLA's compile; and a step that fits as it is."""
    xla = in_fresh_process("xla")
    tight = in_fresh_process("tight")
    turns = [(in_fresh_process("off"), in_fresh_process("on")) for _ in range(REPEATS)]
    off, on = map(min, zip(*turns, strict=True))
    cases = [
        ("XLA compiles the large batch", xla, xla, ""),
        (f"planning it for {LIMIT}", tight, xla, "1"),
        ("planning a small batch, rewrites off", off, off, ""),
        ("the same, rewrites on", on, off, "1"),
    ]
    rows = []
    for name, (seconds, outcome), (baseline, _), target in cases:
        rows.append((name, format_seconds(seconds), f"{seconds / baseline:.2f}", target, outcome))
    print(table(["case", "CPU time>", "ratio>", "target>", "a device holds"], rows))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    print(*CASES[sys.argv[1]]())
