"""The figures of a machine. `core.cost.prices` turns them into seconds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

from shardwright.core.errors import ShardingError, suggestion
from shardwright.core.target.presets import PRESETS

# What a matmul can compute in, besides 16-bit floats. "tf32" is f32 at JAX's default precision, "f32" at its highest.
ARITHMETIC = ("f4", "f8", "i8", "tf32", "f32", "f64")

# The fields that a file of format 1 does not have.
_LATER_FIELDS = ("streams", "chip", "network")


@dataclass(frozen=True, kw_only=True)
class Chip:
    """How a device runs kernels.

    Attributes:
        launch_s: what every kernel takes on top of its work.
        rates: for some of `ARITHMETIC`, its flops a second as a multiple of `flops_per_s`. Any other runs at that rate.
        tile: the side of the matrix unit, to which a matmul is padded.
        serial_share: of a kernel's arithmetic and its traffic, the share of the shorter that the longer does not hide.
        contention: the share of its speed that a kernel loses while a collective runs beside it.
        fuses_matmuls: whether the elementwise ops before and after a matmul become part of its kernel.
        workspace_bytes: what a matmul holds while it runs.
        fragmentation: the gaps between temporary buffers, as a share of those.
    """

    launch_s: float
    rates: Mapping[str, float] = field(default_factory=dict, hash=False)
    tile: int = 1
    serial_share: float = 0.0
    contention: float = 0.0
    fuses_matmuls: bool = False
    workspace_bytes: float = 0.0
    fragmentation: float = 0.0

    def __post_init__(self) -> None:
        _check_figure("chip.launch_s", self.launch_s, may_be_zero=True)
        _check_count("chip.tile", self.tile)
        _check_figure("chip.workspace_bytes", self.workspace_bytes, may_be_zero=True)
        _check_figure("chip.fragmentation", self.fragmentation, may_be_zero=True)
        for name, share in (("chip.serial_share", self.serial_share), ("chip.contention", self.contention)):
            _check_figure(name, share, may_be_zero=True)
            if share >= 1:
                raise ShardingError(f"Hardware's {name} is {share!r}. Give a share below 1.")
        for name, rate in self.rates.items():
            if name not in ARITHMETIC:
                raise ShardingError(f"Hardware's chip.rates has {name!r}. Use some of {', '.join(ARITHMETIC)}.")
            _check_figure(f"chip.rates[{name!r}]", rate)


@dataclass(frozen=True, kw_only=True)
class Network:
    """How devices are joined. Fast links join those of one *domain*: a host, an NVLink rack or a TPU slice.

    Attributes:
        hop_s: the time from one device to the next.
        ramp_s: for how long a collective runs at half its rate, before the pipeline is full.
        exchange_s: what an all-to-all or a permute, which is issued as sends and receives, takes on top of `latency_s`.
        torus_dims: the dimensions of a domain's torus, or 0 if a switch joins its devices.
        wraps_from: the least side of the torus whose ends are joined.
        inside: where the devices of a domain are not consecutive in the mesh, the stride and the size of each run of
            positions that stays in one.
    """

    hop_s: float
    ramp_s: float = 0.0
    exchange_s: float = 0.0
    torus_dims: int = 0
    wraps_from: int = 1
    inside: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        _check_figure("network.hop_s", self.hop_s, may_be_zero=True)
        _check_figure("network.ramp_s", self.ramp_s, may_be_zero=True)
        _check_figure("network.exchange_s", self.exchange_s, may_be_zero=True)
        _check_count("network.torus_dims", self.torus_dims, may_be_zero=True)
        _check_count("network.wraps_from", self.wraps_from)
        object.__setattr__(self, "inside", tuple((stride, size) for stride, size in self.inside))
        for number in sum(self.inside, ()):
            _check_count("network.inside", number)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The figures of one device, by which plans are priced.

    `bytes_per_s` is the one-way link bandwidth: a number, a dict with a number for each mesh axis, or a pair
    (inside a host, between hosts) together with `devices_per_host`. Hosts hold consecutive positions of the mesh.
    `overlap` says that transfers can run during compute, which makes windowed matmuls pay.
    With `streams=2`, all collectives run beside the kernels, and cost only what those wait for them.
    The accelerators' presets also describe their `chip` and their `network`. Without the one, each op pays for its
    flops and for its bytes. Without the other, a collective is a ring at the rate of its slowest link.
    """

    flops_per_s: float
    bytes_per_s: float | Mapping[str, float] | tuple[float, float]
    latency_s: float
    memory_bytes_per_s: float = 3e12
    memory_bytes: float | None = None
    devices_per_host: int | None = None
    overlap: bool = False
    streams: int = 1
    chip: Chip | None = None
    network: Network | None = None

    def __post_init__(self) -> None:
        if isinstance(self.bytes_per_s, tuple) and (len(self.bytes_per_s) != 2 or not self.devices_per_host):
            raise ShardingError("A tuple for bytes_per_s is (inside a host, between hosts), with devices_per_host.")
        _check_figure("flops_per_s", self.flops_per_s)
        _check_figure("memory_bytes_per_s", self.memory_bytes_per_s)
        _check_figure("latency_s", self.latency_s, may_be_zero=True)
        if self.memory_bytes is not None:
            _check_figure("memory_bytes", self.memory_bytes)
        if self.devices_per_host is not None:
            _check_figure("devices_per_host", self.devices_per_host)
        for rate in self._link_rates:
            _check_figure("bytes_per_s", rate)
        if self.devices_per_host and self.devices_per_host % 1:
            raise ShardingError(f"Hardware's devices_per_host is {self.devices_per_host!r}. Give a whole number.")
        if self.overlap not in (True, False, None):
            raise ShardingError(f"Hardware's overlap is {self.overlap!r}. Give true or false, without quotes.")
        if self.streams not in (1, 2):
            raise ShardingError(f"Hardware's streams is {self.streams!r}. Give 1 or 2.")
        for name, part, kind in (("chip", self.chip, Chip), ("network", self.network, Network)):
            if part is not None and not isinstance(part, kind):
                raise ShardingError(f"Hardware's {name} is {part!r}. Give that of a preset, or None.")

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Every link that is looked up has the hardware in its key."""
        return hash((self.flops_per_s, self.latency_s, frozenset(self._link_rates)))

    @staticmethod
    def of(fields: Mapping[str, Any]) -> Hardware:
        """From its fields as JSON has them, with a list for a pair."""
        arguments: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
        for name, kind in (("chip", Chip), ("network", Network)):
            if arguments.get(name) is not None:
                arguments[name] = kind(**arguments[name])
        return Hardware(**arguments)

    @staticmethod
    def preset(
        name: str, *, devices_per_slice: int | None = None, between_hosts_bytes_per_s: float | None = None
    ) -> Hardware:
        """One of the machines that docs/cost.md lists, such as "h100".

        `devices_per_slice` is how many devices the fast links join: those of a TPU slice, or of an NVLink domain.
        `between_hosts_bytes_per_s` is what one device can receive from outside of those.
        """
        if name not in PRESETS:
            raise ShardingError(
                f'There is no hardware preset "{name}". Use {", ".join(PRESETS)} or a Hardware.'
                + suggestion(str(name), PRESETS)
            )
        hardware = Hardware.of(PRESETS[name].fields)
        if devices_per_slice is None and between_hosts_bytes_per_s is None:
            return hardware
        if not isinstance(hardware.bytes_per_s, tuple):
            raise ShardingError(f'The preset "{name}" has one level of links. Give a Hardware for one with two.')
        if devices_per_slice is not None:
            _check_count("devices_per_slice", devices_per_slice)
            hardware = replace(hardware, devices_per_host=int(devices_per_slice))
        if between_hosts_bytes_per_s is not None:
            _check_figure("between_hosts_bytes_per_s", between_hosts_bytes_per_s)
            hardware = replace(hardware, bytes_per_s=(hardware._link_rates[0], between_hosts_bytes_per_s))
        return hardware

    @property
    def _link_rates(self) -> tuple[float, ...]:
        if isinstance(self.bytes_per_s, Mapping):
            return tuple(self.bytes_per_s.values())
        return self.bytes_per_s if isinstance(self.bytes_per_s, tuple) else (self.bytes_per_s,)


def _check_figure(name: str, figure: object, may_be_zero: bool = False) -> None:
    if isinstance(figure, Real) and not isinstance(figure, bool):
        number = float(figure)
        if 0 < number < math.inf or (may_be_zero and number == 0):
            return
    least = "0 or more" if may_be_zero else "more than 0"
    raise ShardingError(f"Hardware's {name} is {figure!r}. Give a finite number of {least}.")


def _check_count(name: str, number: int, may_be_zero: bool = False) -> None:
    _check_figure(name, number, may_be_zero)
    if not isinstance(number, Integral):
        raise ShardingError(f"Hardware's {name} is {number!r}. Give a whole number.")


def encode_fields(hardware: Hardware) -> tuple[dict[str, Any], dict[str, Any]]:
    """For JSON: the fields that format 1 has, and those of the others that are set. `Hardware.of` takes their union."""
    first = asdict(hardware)
    later = {name: first.pop(name) for name in _LATER_FIELDS}
    return first, {name: value for name, value in later.items() if value != getattr(Hardware, name)}
