"""Accesses to one buffer keep their order when subgroups share the work. The simulator finds any race that is left."""

import random

import numpy as np
import pytest

import shardwright as sw
from tests.support import numbers
from tests.support.kernels import SEEDS, after_each_pass, kernel, random_layout, run, seeded
from tests.support.mlir import opt

ROWS = "L<sg_layout = [4, 1], sg_data = [4, 32]>"
CONSTANTS = "".join(f"%c{n} = arith.constant {n} : index\n" for n in (0, 1, 3, 4, 16, 48))
HEAD = CONSTANTS + "".join(f"%{n} = xegpu.create_nd_tdesc %{n.upper()} : M<64x48> -> D<16x32>\n" for n in "ab")
TWO = "%A: M<64x48>, %B: M<64x48>"


def load(name, at, layout=ROWS):
    return f"%{name} = xegpu.load_nd {at} <{{layout = {layout}}}> : D<16x32> -> V<16x32>\n"


def store(name, at, layout=ROWS):
    return f"xegpu.store_nd %{name}, {at} <{{layout = {layout}}}> : V<16x32>, D<16x32>\n"


def loop(body, step=16, counter="i"):
    return f"scf.for %{counter} = %c0 to %c48 step %c{step} {{\n{body}}}\n"


def statements(rng, layouts, rows, name="x"):
    def at():
        return f"%{rng.choice('aab')}[{rng.choice(rows)}, {rng.choice([0, 0, 0, 1, 16])}]"

    text = ""
    for i in range(rng.randint(1, 3)):
        own, kind = f"{name}{i}", rng.choice(["copy", "copy", "for", "if"][: 4 if len(name) < 3 else 2])
        if kind == "copy":
            layout = rng.choice(layouts)
            text += (
                load(own, at(), layout) + f"%n{own} = arith.negf %{own} : V<16x32>\n" + store(f"n{own}", at(), layout)
            )
        elif kind == "for":
            text += loop(statements(rng, layouts, [*rows, f"%{own}", f"%{own}"], own), rng.choice([16, 16, 3]), own)
        else:
            text += f"%{own} = arith.constant {rng.choice(['true', 'false'])}\n"
            text += f"scf.if %{own} {{\n{statements(rng, layouts, rows, own)}}}\n"
    return text


@pytest.mark.parametrize("seed", [seeded(seed, quick=seed < 6) for seed in range(10 * len(SEEDS))])
def test_random_accesses_give_what_one_thread_does(seed):
    rng = random.Random(seed)
    layouts = [random_layout(rng, (16, 32)) for _ in range(rng.choice([1, 1, 2]))]
    text, args = (
        kernel(TWO, HEAD + statements(rng, layouts, [0, 0, 1, 16])),
        [numbers(64, 48, seed=i) for i in range(2)],
    )
    np.testing.assert_array_equal(run(opt(text, "xegpu-wg-to-sg-distribute"), *args), run(text, *args))


MOVING = f"""%first = xegpu.create_nd_tdesc %A[0, 0] : M<64x48> -> D<16x32>
%last = scf.for %i = %c0 to %c3 step %c1 iter_args(%d = %first) -> D<16x32> {{
{load("x", "%d")}{store("x", "%d")}%next = xegpu.update_nd_offset %d, [STEP, 0] : D<16x32>
scf.yield %next : D<16x32>\n}}"""
SHARED = "L<sg_layout = [2, 2], sg_data = [8, 32]>"
BARRIERS = {
    "in place": (load("x", "%a[1, 0]") + store("x", "%a[1, 0]"), 0),
    "to another buffer": (load("x", "%a[0, 0]") + store("x", "%b[1, 0]"), 0),
    "along what is not split": (load("x", "%a[0, 0]") + store("x", "%a[0, 1]"), 0),
    "tile after tile": (loop(load("x", "%a[%i, 0]") + store("x", "%a[%i, 0]")), 0),
    "a descriptor that moves by tiles": (MOVING.replace("STEP", "16"), 0),
    "one that moves by less": (MOVING.replace("STEP", "4"), 1),
    "tiles that overlap": (loop(load("x", "%b[%i, 0]") + store("x", "%a[%i, 0]"), 4), 1),
    "shifted": (load("x", "%a[0, 0]") + store("x", "%a[1, 0]"), 1),
    "the author's own": (load("x", "%a[0, 0]") + "gpu.barrier\n" + store("x", "%a[1, 0]"), 1),
    "blocks that several read": (load("x", "%a[0, 0]", SHARED) + store("x", "%a[0, 0]", SHARED), 1),
    "a scalar": (
        "%s = memref.load %A[%c0, %c0] : M<64x48>\n%x = vector.broadcast %s : f32 to V<16x32>\n"
        + store("x", "%a[0, 0]"),
        1,
    ),
}


@pytest.mark.parametrize("name", BARRIERS)
def test_a_barrier_stands_only_where_owners_differ(name):
    body, barriers = BARRIERS[name]
    text, args = kernel(TWO, HEAD + body), [numbers(64, 48, seed=i) for i in range(2)]
    _, subgroups, _, lanes = after_each_pass(text)
    assert subgroups.count("gpu.barrier") == barriers
    np.testing.assert_array_equal(run(lanes, *args), run(text, *args))
    if barriers:
        with pytest.raises(sw.ShardingError, match=r"Put a barrier between them|two owners write"):
            run(subgroups.replace("gpu.barrier", ""), *args)


def test_workgroups_that_read_what_another_writes_are_reported():
    body = "%me = gpu.block_id x\n%x = memref.load %A[%c0] : M<2>\nmemref.store %x, %A[%me] : M<2>"
    with pytest.raises(
        sw.ShardingError, match=r"workgroup 1 reads element 0 of argument 0, which .* workgroup 0 writes"
    ):
        run(kernel("%A: M<2>", CONSTANTS + body), numbers(2), workgroups=(2,))


def test_every_owner_keeps_its_own_private_buffer():
    body = """%own = memref.alloca() : M<1>
    %s = memref.load %B[%c1, %c1] : M<64x48>
    memref.store %s, %own[%c0] : M<1>
    %t = memref.load %own[%c0] : M<1>
    %x = vector.broadcast %t : f32 to V<16x32>\n"""
    args = np.zeros((64, 48), "f4"), np.full((64, 48), 7, "f4")
    np.testing.assert_array_equal(
        run(after_each_pass(kernel(TWO, HEAD + body + store("x", "%a[0, 0]")))[-1], *args)[0][:16, :32], 7
    )
    body = "%own = memref.alloca() : M<16x32>\n%d = xegpu.create_nd_tdesc %own : M<16x32> -> D<16x32>\n"
    with pytest.raises(sw.ShardingError, match="store_nd writes a buffer of which each thread has its own"):
        after_each_pass(
            kernel(TWO, HEAD + body + load("x", "%a[0, 0]") + store("x", "%d[0, 0]") + load("y", "%d[0, 1]"))
        )
