"""Our figures beside our peers', measured in one run. docs/benchmarks.md gives the method and the targets.

python benchmarks/run.py [gpu] [traffic] [time] [planning] [limits] [scale] [calls] [ranking] [cluster] [chain] [gemm]
                         [fitting] [strategies]
"""

import os
import resource
import socket
import statistics
import subprocess
import sys
import time
import timeit
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from dialects import chain
from fitting import fitting
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from kernels import gemm
from scale import scale
from strategies import strategies
from workloads import SMALL_LLAMA, llama, workloads

import shardwright as sw
from shardwright.jax_runtime.calibrate import calibrate
from shardwright.models import Llama
from shardwright.report.tables import table
from shardwright.report.units import format_bytes, format_seconds

GRID = {"data": 2, "model": 4}


def mesh_of(axes):
    return jax.sharding.Mesh(np.array(jax.devices()).reshape(tuple(axes.values())), tuple(axes))


def under_xla(fn, layout):
    """The baseline: the same shardings on the boundary, and no constraints on activations."""
    mesh = mesh_of(layout["mesh"])
    return jax.jit(
        fn, **jax.tree.map(lambda spec: NamedSharding(mesh, spec), {k: layout[k] for k in layout.keys() - {"mesh"}})
    )


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def show(headings, rows, ratios=()):
    print(table(headings, rows))
    if ratios:
        print(f"geometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


def gpu():
    """Modelled steps on H100s, beside an expert's constraints and flags, and beside XLA without hints. Nothing runs."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    subprocess.run([sys.executable, Path(__file__).with_name("gpu.py")], env=environment, check=True)


def traffic():
    """Bytes that a device receives and holds, read off the compiled programs. Planned for H100s; nothing runs."""
    rows, ratios = [], []
    for name, (fn, inputs, layout) in workloads(large=True).items():
        both = sw.compare(sw.jit(fn, **layout, hardware="h100", platform="cpu"), *jax.eval_shape(inputs))
        ours, xla = both.shardwright, both.xla
        ratios.append(ours.bytes / xla.bytes)
        rows.append(
            (
                name,
                format_bytes(ours.bytes),
                format_bytes(xla.bytes),
                f"{ratios[-1]:.2g}",
                format_bytes(ours.memory),
                format_bytes(xla.memory),
            )
        )
    show(["program", "receives>", "XLA>", "ratio>", "holds>", "XLA>"], rows, ratios)


def timed(names=None, hardware=None):
    """Wall clock on 8 CPU devices: the median of 9 runs, taking turns."""
    rows, ratios = [], []
    for name, (fn, inputs, layout) in workloads(large=False).items():
        if not names or name in names:
            both = sw.compare(sw.jit(fn, **layout, hardware=hardware), *jax.device_get(jax.jit(inputs)()), timed=9)
            ratios.append(both.shardwright.seconds / both.xla.seconds)
            rows.append(
                (name, format_seconds(both.shardwright.seconds), format_seconds(both.xla.seconds), f"{ratios[-1]:.2f}")
            )
    if jax.process_index() == 0:
        show(["program", "measured>", "XLA>", "ratio>"], rows, ratios)


def cluster():
    """Wall clock across 2 processes of 4 CPU devices each, on 127.0.0.1, with the links calibrated first."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    workers = [subprocess.Popen([sys.executable, __file__, "--worker", address, str(i)], env=direct) for i in range(2)]
    if any([worker.wait() for worker in workers]):  # noqa: C419
        sys.exit("A worker failed.")


def worker(address, process):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.distributed.initialize(
        address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    hardware = calibrate(mesh_of({"all": 8}), str)
    timed(("llama, FSDP", "experts", "heat"), replace(hardware, bytes_per_s=hardware.bytes_per_s["all"]))


def compiling(layers=32):
    fn, inputs, layout = llama(Llama(layers=layers), 16, 2048, GRID, "data", "model")
    return seconds(under_xla(fn, layout).lower(*jax.eval_shape(inputs)).compile)


def alone(*args):
    """Plan in a fresh process, so that its memory is its own. Returns seconds, bytes and the plan's peak."""
    return map(float, subprocess.check_output([sys.executable, __file__, "--plan", *map(str, args)]).split())


def plan_once(kind, layers):
    model, limit = (
        Llama(layers=int(layers), checkpoint=kind != "given"),
        {"given": "inf", "small": "24GB"}.get(kind, "16GB"),
    )
    fn, _, layout = llama(model, 16, 2048, GRID, "data", "model")
    if kind == "large":
        model, layout = replace(model, width=8192, hidden=28672, heads=64), {"mesh": {"a": 8, "b": 8, "c": 8}}
    if kind != "given":
        fn, layout = model.step, {"mesh": layout["mesh"], "donate_argnums": (0, 1)}
    step = sw.jit(fn, **layout, hardware="h100", memory_limit=limit)
    shapes = model.shapes(), model.shapes(), jax.ShapeDtypeStruct((512 if kind == "large" else 16, 2049), "int32")
    taken = seconds(lambda: step.plan(*shapes))
    print(taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, step.plan(*shapes).cost.peak_memory)


def planning_rows(cases):
    found = {name: list(alone(*case)) for name, case in cases.items()}
    xla = compiling()
    rows = [
        (name, format_seconds(taken), f"{taken / xla:.2f}", format_bytes(held), format_bytes(peak))
        for name, (taken, held, peak) in found.items()
    ]
    show(["plan", "tracing and planning>", "of XLA>", "process memory>", "device peak>"], rows)
    print(f"XLA compiles 32 layers in {format_seconds(xla)}.")


def planning():
    """Llama 3 8B with the boundary given, on 2x4, beside the time that XLA takes to compile 32 layers."""
    planning_rows({f"{layers} layers": ("given", layers) for layers in (8, 32, 80)})


def limits():
    """With every sharding left to the planner, and a memory limit that binds."""
    cases = {"32 layers of 8B, 2x4, 24 GB": ("small", 32), "80 layers of 70B, 8x8x8, 16 GB": ("large", 80)}
    planning_rows({"the first time, which may compile the solver": ("small", 32)} | cases)


def calls():
    """A call that has been made before, beside one of `jax.jit`."""
    layout, rows = {"mesh": {"x": 8}, "in_shardings": P("x"), "out_shardings": P("x")}, []
    for count in (1, 100):
        xs = jax.device_put([np.ones((8, 8), np.float32)] * count, NamedSharding(mesh_of({"x": 8}), P("x")))
        steps = [
            wrap(lambda xs: [x + 1 for x in xs])
            for wrap in (lambda f: sw.jit(f, **layout), lambda f: under_xla(f, layout))
        ]
        runs = [
            [timeit.timeit(lambda s=s, xs=xs: s(xs)[0].block_until_ready(), number=50) / 50 for s in steps]
            for _ in range(21)
        ]
        ours, xla = np.median(runs[1:], axis=0)
        rows.append((count, format_seconds(ours), format_seconds(xla), f"{ours / xla:.2f}"))
    show(["arrays>", "measured>", "jax.jit>", "ratio>"], rows)


def ranking():
    """Whether modelled and measured times rank alike, over different plans of one small Llama step."""
    from scipy.stats import spearmanr

    hardware, pairs, model = calibrate(mesh_of(GRID), str), [], replace(SMALL_LLAMA, layers=1)
    for batch in (8, 32):
        for data, heads in ((None, None), ("data", "model"), (None, "model"), ("model", "data")):
            for method in ("search", "propagate", "propagate:backward"):
                fn, inputs, layout = llama(model, batch, 32, GRID, data, heads)
                step, args = sw.jit(fn, **layout, hardware=hardware, method=method), jax.device_get(jax.jit(inputs)())
                plan = step.plan(*args)
                args = jax.device_put(args, plan.in_shardings)
                times = [seconds(lambda step=step, args=args: step(*args)) for _ in range(6)]
                pairs.append((plan.cost.seconds, statistics.median(times[1:])))
    pairs = list(dict(pairs).items())
    print(f"Spearman {spearmanr(*zip(*pairs, strict=True)).statistic:.2f} over {len(pairs)} different plans")


SUITES = {"time": timed} | {
    suite.__name__: suite
    for suite in (gpu, traffic, planning, limits, fitting, strategies, scale, calls, ranking, cluster, chain, gemm)
}

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    first, *rest = chosen = sys.argv[1:] or list(SUITES)
    if first in ("--worker", "--plan"):
        (worker if first == "--worker" else plan_once)(*rest)
    elif not SUITES.keys() >= set(chosen):
        sys.exit(__doc__)
    else:
        for suite in map(SUITES.get, chosen):
            print(f"\n{suite.__doc__}\n", flush=True)
            suite()
