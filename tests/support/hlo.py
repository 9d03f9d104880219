"""HLO text, as Shardwright and as XLA run it."""

from unittest import mock

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jaxlib import _hlo, _jax

import shardwright as sw
from shardwright.stablehlo.reader import hlo
from tests.support import SPLITTING

ADD = "add {\n  a = f32[] parameter(0)\n  b = f32[] parameter(1)\n  ROOT sum = f32[] add(a, b)\n}\n"


def module(entry, computations=""):
    return f"HloModule test\n{computations}\nENTRY main {{\n{entry}\n}}\n"


def converted(text, name=None):
    """In this process, which is far quicker, and safe for text without mistakes."""
    return _jax.mlir.hlo_to_stablehlo(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())


def planned(text, **options):
    with mock.patch.object(hlo, "to_stablehlo", converted):
        return sw.partition(text, **{"hardware": SPLITTING, "strict": True} | options)


def on_each_device(module, tiles, **build_options):
    """For each result, what each device has. `tiles` has the same for each argument."""
    devices = jax.devices()[: len(tiles[0])]
    options = get_compile_options(1, len(devices), np.arange(len(devices)).reshape(1, -1))
    for name, value in ({"use_spmd_partitioning": True} | build_options).items():
        setattr(options.executable_build_options, name, value)
    program = devices[0].client.compile_and_load(module, devices, options)
    everywhere = jax.sharding.NamedSharding(jax.sharding.Mesh(devices, ("all",)), jax.sharding.PartitionSpec())
    args = [
        jax.make_array_from_single_device_arrays(each[0].shape, everywhere, list(map(jax.device_put, each, devices)))
        for each in tiles
    ]
    return [
        list(map(np.asarray, each)) for each in program.execute_sharded(args).disassemble_into_single_device_arrays()
    ]
