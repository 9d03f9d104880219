"""Plan a training step of Llama 3 from shapes alone, with every sharding left to the planner. It needs no device.

python examples/llama3.py 8B|70B|405B [LAYERS]
"""

import sys
from dataclasses import replace

import jax

import shardwright as sw
from shardwright.models import Llama

# A model, a mesh whose last axis lies inside a host of eight H100s, and a batch of sequences of 2,048 tokens.
SIZES = {
    "8B": (Llama(), {"host": 2, "gpu": 8}, 64),
    "70B": (Llama(layers=80, width=8192, hidden=28672, heads=64), {"host": 8, "gpu": 8}, 128),
    "405B": (Llama(layers=126, width=16384, hidden=53248, heads=128), {"host": 64, "gpu": 8}, 512),
}

if __name__ == "__main__":
    model, mesh, batch = SIZES[sys.argv[1] if sys.argv[1:] else "8B"]
    model = replace(model, checkpoint=True, dtype="bfloat16", layers=int(sys.argv[2]) if sys.argv[2:] else model.layers)
    step = sw.jit(model.step, mesh=mesh, donate_argnums=(0, 1), hardware="h100", memory_limit="70GiB")
    plan = step.plan(model.shapes(), model.shapes(), jax.ShapeDtypeStruct((batch, 2049), "int32"))
    print(plan.explain(), "\n\nThe weights of a middle layer")
    for name, sharding in plan.in_shardings[0]["layers"][model.layers // 2].items():
        print(f"  {name:15} {sharding.spec}")
