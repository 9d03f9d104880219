"""The gradient of a small U-Net on images that are split by height and width. Convolutions exchange halos.

python examples/unet.py [SIDE]
"""

import sys

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw

IMAGE = P(None, "height", "width")
LAYOUT = {"mesh": {"height": 4, "width": 2}, "in_shardings": (P(), IMAGE, IMAGE), "out_shardings": P()}


def convolve(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def loss(kernels, image, mask):
    fine = jax.nn.gelu(convolve(image, kernels["encode"]))
    pooled = lax.reduce_window(fine, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    coarse = jax.nn.gelu(convolve(pooled, kernels["middle"])).repeat(2, axis=1).repeat(2, axis=2)
    logits = convolve(jnp.concatenate([fine, coarse], axis=-1), kernels["decode"])
    return jnp.mean(jax.nn.softplus(logits) - mask * logits)


def step(kernels, image, mask):
    return jax.value_and_grad(loss)(kernels, image, mask)


def inputs(side, features=16):
    sizes = {"encode": (3, features), "middle": (features, features), "decode": (2 * features, 1)}
    key = jax.random.key(0)
    kernels = {name: 0.1 * jax.random.normal(key, (3, 3, *size)) for name, size in sizes.items()}
    image = jax.random.uniform(key, (1, side, side, 3))
    return kernels, image, image[..., :1].round()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    side = int(sys.argv[1]) if sys.argv[1:] else 256
    args = jax.jit(inputs, static_argnums=0)(side)
    sharded = sw.jit(step, **LAYOUT)
    sw.check(sharded, *args)
    print(sw.compare(sharded, *args))
