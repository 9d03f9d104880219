"""Presets are fitted to real devices, and survive in files."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardwright as sw
from shardwright.api.devices import fitted_preset
from shardwright.api.stored import unpack_plan
from shardwright.core.cost import prices
from shardwright.core.target.hardware_file import encode_hardware, find_hardware
from shardwright.core.target.presets import PRESETS


@dataclass
class Device:
    process_index: int
    slice_index: int
    platform: str = "gpu"
    client = SimpleNamespace(process_index=lambda: 0)

    def memory_stats(self):
        assert self.process_index == 0
        return {"bytes_limit": 31e9}


@pytest.fixture(autouse=True)
def default_allocator(monkeypatch):
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)


@pytest.mark.parametrize(
    ("name", "device", "per_domain"),
    [
        pytest.param("h100", lambda i: Device(i // 4, i // 4), 4, id="hosts of four"),
        pytest.param("h100", lambda i: Device(i, i // 4), 4, id="a process for each GPU"),
        pytest.param("h100", lambda i: Device(i // 2, 0), 2, id="one slice of many hosts"),
        pytest.param("h100", lambda i: Device(i, 0), 8, id="devices that tell nothing"),
        pytest.param("gb200", lambda i: Device(i // 4, 0), 32, id="a rack"),
        pytest.param("tpu-v5e", lambda i: Device(i // 4, i // 16, "tpu"), 16, id="two slices"),
    ],
)
def test_devices_say_which_share_fast_links_and_what_memory_they_have(name, device, per_domain):
    hardware = fitted_preset(name, np.array([device(i) for i in range(32)]).reshape(2, 16))
    assert (hardware.devices_per_host, hardware.memory_bytes) == (per_domain, 31e9)


def test_the_first_axis_is_the_fast_one_if_it_lies_in_a_host():
    hardware = fitted_preset("h100", np.array([Device(i // 8, i // 8) for i in range(32)]).reshape(4, 8).T)
    rates = [prices.bandwidth(hardware, axis) for axis in sw.Mesh.of({"gpu": 8, "host": 4}).axes]
    assert tuple(rates) == hardware.bytes_per_s


def test_the_default_limit_is_the_allocators_share(monkeypatch):
    def plan(gigabytes):
        shape = jax.ShapeDtypeStruct((gigabytes, 250, 1000, 1000), "f4")
        return sw.jit(jnp.sum, mesh={"x": 1}, hardware="h100").plan(shape)

    plan(63)
    with pytest.raises(sw.DoesNotFit):
        plan(64)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    plan(76)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "most")
    with pytest.raises(sw.ShardingError, match='MEM_FRACTION is "most"'):
        plan(1)


@pytest.mark.parametrize("name", PRESETS)
def test_a_hardware_file_gives_back_what_was_written(name, tmp_path):
    path = tmp_path / "machine.json"
    path.write_bytes(encode_hardware(sw.Hardware.preset(name), "any"))
    assert find_hardware(path) == sw.Hardware.preset(name)
    assert json.loads(path.read_text())["version"] == (1 if name == "cpu" else 2)


def test_a_plan_file_keeps_its_hardware(tmp_path):
    hardware = fitted_preset("h100", np.array([Device(i % 2, i % 2) for i in range(4)]).reshape(2, 2))
    assert hardware.network.inside
    sw.jit(jnp.negative, mesh={"x": 2, "y": 2}, hardware=hardware).plan(np.ones(8, "f4")).save(tmp_path / "a.plan")
    stored, _ = unpack_plan((tmp_path / "a.plan").read_bytes(), "a.plan")
    assert stored.settings.options.machine.hardware == hardware
