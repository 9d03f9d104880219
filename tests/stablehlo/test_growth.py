"""Planning does not grow with the devices, and is linear in the program. Work is counted in lines of Python run."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.stablehlo.reader.parse import ops_named, parse
from tests.support import SPLITTING

SOURCE = str(Path(sw.__file__).parent)


def lines_run(work, *parts):
    """Those in the folders or files `parts` of the source. Each trip of a loop counts."""
    places = tuple(f"{SOURCE}/{part}" for part in parts)
    lines = 0

    def count(frame, event, arg):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    sys.settrace(lambda frame, event, arg: count if frame.f_code.co_filename.startswith(places) else None)
    try:
        work()
    finally:
        sys.settrace(before)
    return lines


def planner(fn, shape, mesh, hardware=SPLITTING):
    """By default every op is split, so that meshes of all sizes get the same algorithm."""
    rows = P(tuple(mesh))
    step = sw.jit(lambda x: fn(x), mesh=mesh, hardware=hardware, in_shardings=rows, out_shardings=rows, platform="cpu")
    return lambda: step.plan(jax.ShapeDtypeStruct(shape, "f4"))


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (3, 1), (2, 1), "SAME")


def filter_gradient(x):
    def loss(w):
        return (lax.conv_general_dilated(x.T[None], w, (1,), "SAME") ** 2).sum()

    return x * jax.grad(loss)(jnp.ones((4, 4, 3))).sum()


def printing(x):
    jax.debug.print("{}", x.sum())
    return x


ON_MANY_DEVICES = {
    "stride": lambda x: x[::3],
    "head": lambda x: x[: len(x) // 200],
    "pad": lambda x: jnp.pad(x, ((3, 200 * len(x)), (0, 0))),
    "roll": lambda x: jnp.roll(x, len(x) // 3, 0)[::-1],
    "concatenate": lambda x: jnp.concatenate([x, x[5:] * 2]),
    "sort": lambda x: jnp.sort(x, 0),
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "pool gradient": jax.grad(lambda x: max_pool(x).sum()),
    "filter gradient": filter_gradient,
    "print": printing,
}


@pytest.mark.parametrize("name", ON_MANY_DEVICES)
def test_sixteen_times_the_devices_take_hardly_more_work(name):
    """The sorting network is as deep as the square of the logarithm, so that alone nearly doubles."""

    def work(devices):
        plan = planner(ON_MANY_DEVICES[name], (256 * devices, 4), {"x": devices})
        return lines_run(lambda: plan().stablehlo(), "stablehlo", "core/ir", "core/rules")

    work(8)
    assert work(24_000) < 2 * work(1500)


def test_a_module_for_many_devices_lists_each_grouping_once():
    def normalize(x):
        for _ in range(10):
            x = x / x.sum(0)
        return x

    text = planner(normalize, (1 << 24, 256), {"x": 2048})().stablehlo()
    collectives = ops_named(parse(text, "plan").operation, "stablehlo.all_reduce")
    assert [list(op.attributes["replica_groups"].type.shape) for op in collectives] == [[1, 2048]] * 10
    assert text.count("2046, 2047") == 1


CHAINS = {
    "roll": lambda x: jnp.roll(x, 1, 0),
    "wrap": lambda x: jnp.pad(x, ((1, 1), (0, 0)), "wrap")[2:],
    "shuffle": lambda x: lax.concatenate([x[::2], x[1::2]], 0),
    "shift": lambda x: lax.concatenate([x[1:], jnp.zeros((1, 4))], 0),
    "queue": lambda x: lax.concatenate([jnp.sin(x)[1:], x.sum(0)[None]], 0),
    "append": lambda x: lax.concatenate([x, x[:1] * 2], 0),
    "small collectives": lambda x: jnp.tanh(x @ (x.T @ x)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_rewrites_and_schedules_are_linear_in_a_chain(name):
    hardware = sw.Hardware(flops_per_s=1e6, bytes_per_s=1e12, latency_s=1e-6)

    def work(length):
        def chain(x):
            for _ in range(length):
                x = CHAINS[name](x)
            return x

        plan = planner(chain, (256, 4), {"x": 4}, hardware)
        return lines_run(plan, "stablehlo/rewrites", "core/schedule", "core/planner/partial_sums.py")

    assert work(64) < 4.6 * work(16)
