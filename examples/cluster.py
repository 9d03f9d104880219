"""Train on several processes, and go on from a checkpoint if there is one. Run one copy for each process:

python examples/cluster.py --process 0 --of 2 --port 7070 --mesh data=2,model=2 --checkpoint checkpoints

These flags make a cluster of CPU devices on one machine. Under Slurm or on a TPU pod, `jax.distributed.initialize`
finds the cluster itself, and only `heartbeat_timeout_seconds` is worth giving.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.models import Llama

MODEL = Llama(layers=1, width=64, hidden=128, heads=4, kv_heads=2, vocabulary=128)
BATCH, LENGTH = 32, 33


def rows(step, numbers):
    """The only part of the data that this process reads."""
    return ((np.array(numbers)[:, None] * 5 + step + np.arange(LENGTH)) % MODEL.vocabulary).astype(np.int32)


def train(mesh, first, steps, checkpoint):
    step = sw.jit(MODEL.step, mesh=mesh, in_shardings=(sw.AUTO, sw.AUTO, P("data")), donate_argnums=(0, 1))
    *layout, batches = step.plan(
        MODEL.shapes(), MODEL.shapes(), jax.ShapeDtypeStruct((BATCH, LENGTH), "int32")
    ).in_shardings
    with ocp.StandardCheckpointer() as store:
        if first:
            wanted = jax.tree.map(lambda s, sharding: s.update(sharding=sharding), [MODEL.shapes()] * 2, layout)
            state = store.restore(checkpoint / str(first), wanted)
        else:
            state = [MODEL.init(seed=0), jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), MODEL.shapes())]
        for i in range(first, first + steps):
            tokens = jax.make_array_from_callback(
                (BATCH, LENGTH), batches, lambda at, i=i: rows(i, range(BATCH)[at[0]])
            )
            *state, loss = step(*state, tokens)
            print(f"step {i} loss {float(loss):.6f}", flush=True)
        if checkpoint:
            store.save(checkpoint / str(first + steps), state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default in {"process": 0, "of": 1, "port": 7070, "steps": 4, "mesh": "data=2,model=2"}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    parser.add_argument("--checkpoint", type=lambda text: Path(text).resolve())
    flags = parser.parse_args()
    mesh, address = sw.Mesh.parse(flags.mesh), f"127.0.0.1:{flags.port}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", mesh.size // flags.of)
    jax.distributed.initialize(
        address,
        flags.of,
        flags.process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,  # Otherwise the survivors of a crash hang for 100 seconds.
    )
    saved = [int(path.name) for path in flags.checkpoint.glob("*") if path.name.isdigit()] if flags.checkpoint else []
    train(mesh, max(saved, default=0), flags.steps, flags.checkpoint)
