"""Split a matmul over a mesh, and run each device's tile through a kernel that is distributed down to lanes.

python examples/mesh_and_kernel.py [COLUMNS]
"""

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


def main(folder, columns):
    rng = np.random.default_rng(0)
    a = rng.integers(-3, 4, (120, 32)).astype("f2")
    b = rng.integers(-3, 4, (32, columns)).astype("f2")
    plan = sw.jit(jnp.matmul, mesh={"x": 2}, in_shardings=(P("x"), P()), out_shardings=P("x")).plan(a, b)
    plan.expect(collectives=0)
    left, right, product = map(sw.Sharding.from_named, (*plan.in_shardings, plan.out_shardings))

    lanes, inputs, output = (folder / name for name in ("lanes.mlir", "in.npz", "out.npz"))
    shardwright("opt", KERNEL, *PASSES, "-o", lanes)
    c = np.zeros((120, columns), "f4")
    for device in range(plan.mesh.size):
        own = c[product.tile(c.shape, device)]
        np.savez(inputs, a[left.tile(a.shape, device)], b[right.tile(b.shape, device)], own)
        workgroups = ",".join(str(-(-size // 64)) for size in own.shape)
        shardwright("run", lanes, "--inputs", inputs, "--output", output, "--workgroups", workgroups)
        own[...] = np.load(output)["arr_2"]
    np.testing.assert_array_equal(c, a @ b)

    layout = Layout(sg_layout=(4, 2), sg_data=(16, 32), inst_data=(8, 16), lane_layout=(1, 16))
    element = (100, columns - 1)
    owners = layout.follow(element, c.shape, product, (64, 64))
    print(f"The product is right. Element {element} was computed by", *owners)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), int(sys.argv[1]) if sys.argv[1:] else 100)
