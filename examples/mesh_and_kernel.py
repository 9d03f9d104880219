"""Split a matmul over a mesh, and run each device's tile through a kernel that is distributed down to lanes."""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.tiles import Layout

KERNEL = Path(__file__).parent / "xegpu" / "gemm.mlir"
PASSES = ["--xegpu-wg-to-sg-distribute", "--xegpu-blocking", "--xegpu-subgroup-distribute"]


def shardwright(*args):
    subprocess.run([sys.executable, "-m", "shardwright", *args], check=True)


def main(folder):
    a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype("f2") for shape in ((120, 32), (32, 100)))
    plan = sw.jit(jnp.matmul, mesh={"x": 2}, in_shardings=(P("x"), P()), out_shardings=P("x")).plan(a, b)
    plan.expect(collectives=0)
    left, right, product = map(sw.Sharding.from_named, (*plan.in_shardings, plan.out_shardings))

    lanes, inputs, output = (folder / name for name in ("lanes.mlir", "in.npz", "out.npz"))
    shardwright("opt", KERNEL, *PASSES, "-o", lanes)
    c = np.zeros((120, 100), "f4")
    for device in range(plan.mesh.size):
        own = c[product.tile(c.shape, device)]
        np.savez(inputs, a[left.tile(a.shape, device)], b[right.tile(b.shape, device)], own)
        workgroups = ",".join(str(-(-size // 64)) for size in own.shape)
        shardwright("run", lanes, "--inputs", inputs, "--output", output, "--workgroups", workgroups)
        own[...] = np.load(output)["arr_2"]
    np.testing.assert_array_equal(c, a @ b)

    layout = Layout(sg_layout=(4, 2), sg_data=(16, 32), inst_data=(8, 16), lane_layout=(1, 16))
    print(
        "The product is right. Element (100, 70) was computed by", *layout.follow((100, 70), c.shape, product, (64, 64))
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
