"""How planning grows with the machine. `python benchmarks/scale.py CASE` plans one case, and prints its figures."""

import math
import resource
import subprocess
import sys
import time

import jax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.models import Llama
from shardwright.report.tables import table
from shardwright.report.units import format_bytes, format_seconds

MODELS = {
    "70B": Llama(layers=80, width=8192, hidden=28672, heads=64, checkpoint=True, dtype="bfloat16"),
    "405B": Llama(layers=126, width=16384, hidden=53248, heads=128, checkpoint=True, dtype="bfloat16"),
}
BASELINE = "fsdp=8, tensor=8"
# A model, a mesh, and the most that planning may take, in multiples of that model's on the baseline's mesh.
CASES = [
    ("70B", BASELINE, None),
    ("70B", "data=4, fsdp=32, tensor=8", 4),
    ("70B", "data=3, fsdp=42, tensor=8", 4),
    ("70B", "fsdp=2048, tensor=8", 2),
    ("70B", "fsdp=2000, tensor=8", 2),
    ("405B", BASELINE, None),
    ("405B", "data=2, stage=2, fsdp=16, context=2, tensor=8", 10),
    ("405B", "data=3, stage=2, fsdp=12, context=2, tensor=8", 10),
]


def plan(model, mesh):
    """Each group of devices along `tensor` has one sequence, and the weights are split over all axes but `data`."""
    sizes = dict(zip(mesh.names, mesh.sizes, strict=True))
    batch_axes = tuple(name for name in sizes if name != "tensor")
    state = model.specs(tuple(name for name in batch_axes if name != "data"), "tensor")
    boundary = {"in_shardings": (state, state, P(batch_axes)), "out_shardings": (state, state, P())}
    step = sw.jit(model.step, mesh=mesh, **boundary, donate_argnums=(0, 1), hardware="h100", memory_limit="80GB")
    tokens = jax.ShapeDtypeStruct((math.prod(sizes[name] for name in batch_axes), 2049), "int32")
    return step.plan(model.shapes(), model.shapes(), tokens)


def scale():
    """Tracing and planning a training step in a fresh process, beside the same model on two axes and 64 devices."""
    rows = []
    for number, (model, mesh, target) in enumerate(CASES):
        seconds, held = map(float, subprocess.check_output([sys.executable, __file__, str(number)]).split())
        if mesh == BASELINE:
            baseline = seconds
        devices = f"{sw.Mesh.parse(mesh).size:,}"
        ratio = f"{seconds / baseline:.2f}"
        rows.append((model, mesh, devices, format_seconds(seconds), ratio, target or "", format_bytes(held)))
    print(table(["model", "mesh", "devices>", "CPU time>", "ratio>", "target>", "process memory>"], rows))


if __name__ == "__main__":
    model, mesh, _ = CASES[int(sys.argv[1])]
    start = time.process_time()
    plan(MODELS[model], sw.Mesh.parse(mesh))
    print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
