"""Compile steps for H100s that are not there, under `sw.jit` and under `jax.jit`, and model what XLA:GPU makes of each.

python benchmarks/gpu.py [WORKLOAD ...] [--only VARIANT ...] [--dump FOLDER]

This is a program of its own, since JAX looks for plugins when it starts.
"""

import argparse
import math
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from gpu_workloads import WORKLOADS
from hlo_streams import StepTime, model_step
from jax.experimental.topologies import get_topology_desc
from jax.sharding import NamedSharding

import shardwright as sw
from shardwright.report.tables import table
from shardwright.report.units import format_bytes, format_seconds

PLUGIN_VARIABLE = "SHARDWRIGHT_TEST_CUDA_PLUGIN"
SKIPPED = f"""Skipped: this needs JAX's CUDA plugin, though no GPU. To install it:

    export {PLUGIN_VARIABLE}=$PWD/.venv/cuda
    pip install --no-deps --target ${PLUGIN_VARIABLE} 'nvidia-cuda-nvcc==13.*' 'nvidia-nvvm==13.*' \\
        jax-cuda13-pjrt=={jax.__version__} jax-cuda13-plugin=={jax.__version__}"""

H100 = sw.Hardware.preset("h100")
TARGET_CONFIG = """
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
}
platform_name: "CUDA"  dnn_version_info { major: 9 }  runtime_version { major: 13 }
"""

# Tuning needs a device. Without it, cuBLAS is the fair choice for all matmuls.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
PIPELINED = ("all_gather", "reduce_scatter", "all_reduce")
OVERLAP_FLAGS = {"xla_gpu_enable_latency_hiding_scheduler": True}
if jax.__version_info__ >= (0, 11, 1):
    OVERLAP_FLAGS |= {f"xla_gpu_pipeline_{kind}": "COLLECTIVE_PIPELINING_MODE_ON" for kind in PIPELINED}
else:
    OVERLAP_FLAGS |= {f"xla_gpu_enable_pipelined_{kind}": True for kind in PIPELINED}

BASELINES = ("no-hints", "expert")
OURS = ("constraints", "boundary", "mesh")


class Result(NamedTuple):
    time: StepTime
    memory: int
    cpu_seconds: float  # to trace, plan and compile
    hlo: str
    estimate: sw.Cost | None = None

    @property
    def fits(self):
        return self.memory <= H100.memory_bytes


def load_plugin(folder):
    sys.path.append(folder)
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_cuda_data_dir={folder}/nvidia/cu13"


def mesh_of(axes):
    hosts = math.prod(axes.values()) // H100.devices_per_host
    topology = get_topology_desc("h100", "cuda", target_config=TARGET_CONFIG, topology=f"1x{hosts}x8")
    return jax.sharding.Mesh(np.reshape(topology.devices, tuple(axes.values())), tuple(axes))


def compile_and_model(step, arguments, flags):
    start = time.process_time()
    compiled = step.lower(*arguments).compile(UNTUNED | flags)
    cpu_seconds = time.process_time() - start
    sizes = compiled.memory_analysis()
    fresh_results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    memory = sizes.argument_size_in_bytes + fresh_results + sizes.temp_size_in_bytes
    hlo = compiled.as_text()
    return Result(model_step(hlo, H100), memory, cpu_seconds, hlo)


def measure(workload, variant):
    mesh = mesh_of(workload.mesh)
    ins, outs = jax.tree.map(partial(NamedSharding, mesh), (workload.in_specs, workload.out_specs))
    boundary = {"in_shardings": sw.AUTO} if variant == "mesh" else {"in_shardings": ins, "out_shardings": outs}

    def constrain(x, role):
        if variant not in ("expert", "constraints"):
            return x
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, workload.activations[role]))

    fn = partial(workload.step, constrain)
    if variant in OURS:
        step = sw.jit(fn, mesh=mesh, hardware=H100, donate_argnums=workload.donated, **boundary)
        return compile_and_model(step, workload.arguments, {})._replace(estimate=step.plan(*workload.arguments).cost)
    step = jax.jit(fn, donate_argnums=workload.donated, **boundary)
    flag_sets = [{}, OVERLAP_FLAGS] if variant == "expert" else [{}]
    results = [compile_and_model(step, workload.arguments, flags) for flags in flag_sets]
    return min(results, key=lambda result: (not result.fits, result.time.seconds))


def row_of(variant, results):
    result = results[variant]
    seconds = result.time.seconds
    row = [variant, format_seconds(seconds), format_seconds(result.time.exposed_seconds)]
    row.append(format_bytes(result.memory) + ("" if result.fits else " (over)"))
    row += [f"{seconds / results[name].time.seconds:.3f}" if name in results else "" for name in reversed(BASELINES)]
    if result.estimate:
        row += [f"{result.estimate.seconds / seconds:.2f}", f"{result.estimate.peak_memory / result.memory:.2f}"]
    else:
        row += ["", ""]
    return [*row, format_seconds(result.cpu_seconds)]


def compare(names, variants, dump):
    headings = ["step>", "exposed>", "memory>", "of expert>", "of no-hints>", "estimated time>", "and memory>"]
    seconds = {variant: [] for variant in variants}
    for name in names:
        results = {variant: measure(WORKLOADS[name], variant) for variant in variants}
        print(table([name, *headings, "compiling>"], [row_of(variant, results) for variant in variants]), flush=True)
        print()
        for variant, result in results.items():
            seconds[variant].append(result.time.seconds)
            if dump:
                dump.mkdir(parents=True, exist_ok=True)
                (dump / f"{name}.{variant}.txt").write_text(result.hlo)
    means = {variant: statistics.geometric_mean(times) for variant, times in seconds.items()}
    for ours in filter(means.__contains__, OURS):
        for baseline in filter(means.__contains__, BASELINES):
            print(f"geometric mean of {ours} over {baseline}: {means[ours] / means[baseline]:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=BASELINES + OURS, default=BASELINES + OURS)
    parser.add_argument("--dump", type=Path, metavar="FOLDER", help="where to write the compiled HLO")
    arguments = parser.parse_args()
    if not WORKLOADS.keys() >= set(arguments.names):
        parser.error(f"The workloads are {', '.join(WORKLOADS)}.")
    if not os.path.isdir(os.environ.get(PLUGIN_VARIABLE, "")):
        print(SKIPPED)
        return
    load_plugin(os.environ[PLUGIN_VARIABLE])
    compare(arguments.names or list(WORKLOADS), arguments.only, arguments.dump)


if __name__ == "__main__":
    main()
