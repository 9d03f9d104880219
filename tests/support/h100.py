"""Compile for H100s that are not there. Run as a program, since JAX looks for plugins when it starts.

It needs JAX's CUDA plugin in the folder $SHARDWRIGHT_TEST_CUDA_PLUGIN, which `.ci/run` sets up, and prints JSON.
"""

import json
import os
import re
import sys
from collections import Counter

PLUGIN = os.environ["SHARDWRIGHT_TEST_CUDA_PLUGIN"]
sys.path.append(PLUGIN)
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={PLUGIN}/nvidia/cu13"

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from jax.experimental.topologies import get_topology_desc  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

import shardwright as sw  # noqa: E402
from shardwright.models import Llama  # noqa: E402

# The fields of XLA's GpuDeviceInfoProto, with the figures of an H100 SXM.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "block_dim_limit_x": (1 << 31) - 1,
    "block_dim_limit_y": (1 << 16) - 1,
    "block_dim_limit_z": (1 << 16) - 1,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
}


def h100s(hosts=1):
    fields = " ".join(f"{name}: {figure}" for name, figure in H100.items())
    config = f'gpu_device_info {{ {fields} cuda_compute_capability {{ major: 9 }} }} platform_name: "CUDA"'
    config += " dnn_version_info { major: 9 } runtime_version { major: 13 }"
    devices = get_topology_desc("h100", "cuda", target_config=config, topology=f"1x{hosts}x8").devices
    return jax.sharding.Mesh(np.reshape(devices, (2 * hosts, 4)), ("data", "model"))


def summary(step, *shapes):
    """Nothing can be timed without a device, so nothing is tuned."""
    plan = step.plan(*shapes)
    compiled = step.lower(*shapes).compile({"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False})
    kinds = re.findall(
        r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text()
    )
    return {
        "platform": plan.platform,
        "planned": Counter(collective.kind for collective in plan.collectives),
        "compiled": Counter(kind.replace("collective-", "").replace("-", "_") for kind in kinds),
        "uses_cublas": "__cublas" in compiled.as_text(),
    }


def without_the_cpus_workarounds(x, column):
    """An FFT with two batch dimensions, and an all-to-all whose pieces have a dimension of size 1."""
    return jnp.fft.fft(x), column * 2


def for_two_hosts():
    """This process is alone, and compiles for both. The table is too large to stay in the program's text."""
    table = np.ones((256, 128), "f4")
    step = sw.jit(
        lambda x: (x * table).sum(0), mesh=h100s(hosts=2), in_shardings=P(("data", "model")), out_shardings=P()
    )
    try:
        step(table)
    except sw.ShardingError as error:
        refusal = str(error)
    return summary(step, table) | {"compared": sw.compare(step, table).shardwright.collectives, "refusal": refusal}


if __name__ == "__main__":
    mesh = h100s()
    model = Llama(layers=1, width=1024, hidden=4096, heads=8, kv_heads=4, vocabulary=4096, dtype="bfloat16")
    state = model.specs("data", "model")
    training = sw.jit(model.step, mesh=mesh, in_shardings=(state, state, P("data")), out_shardings=(state, state, P()))
    spectral = sw.jit(without_the_cpus_workarounds, mesh=mesh, in_shardings=P("model"), out_shardings=P(None, "model"))
    shaped = jax.ShapeDtypeStruct
    summaries = {
        "training": summary(training, model.shapes(), model.shapes(), shaped((16, 513), "int32")),
        "spectral": summary(spectral, shaped((8, 8, 64), "complex64"), shaped((4, 4096), "float32")),
        "two hosts": for_two_hosts(),
    }
    gather = sw.jit(lambda *xs: xs, mesh=mesh, in_shardings=P("model"), out_shardings=P())
    pair = [shaped((1024, 1024), "float32")] * 2
    summaries["gather"] = summary(gather, *pair) | {"bytes": sw.compare(gather, *pair).shardwright.bytes}
    print(json.dumps(summaries))
