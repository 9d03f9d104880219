"""`scf.for unsigned` reads its bounds without a sign: as an i8, -126 is 130."""

import numpy as np
import pytest

import shardwright as sw
from shardwright.core.ir.loops import TRIPS
from shardwright.mlir.dialects.control import symbols
from shardwright.mlir.shard.grid_sharding import mesh_of
from shardwright.mlir.shard.lift import Lifter
from tests.support import kernels
from tests.support.mlir import BOTH, function, opt, parsed, run


def loop(keyword, low, high, dtype, body, carried=""):
    return f"""%low = arith.constant {low} : {dtype}
    %high = arith.constant {high} : {dtype}
    %step = arith.constant 1 : {dtype}
    {"%r0 = " if carried else ""}scf.for {keyword} %i = %low to %high step %step {carried} : {dtype} {{ {body} }}"""


@pytest.mark.parametrize(
    "keyword, low, high, dtype, counters",
    [
        ("unsigned", 126, -126, "i8", [126, 127, -128, -127]),
        ("", 126, -126, "i8", []),
        ("unsigned", -2, 1, "i8", []),
        ("", -2, 1, "i8", [-2, -1, 0]),
        ("unsigned", -3, -1, "i64", [-3, -2]),
    ],
)
def test_the_interpreter_and_the_planner_count_the_same_trips(keyword, low, high, dtype, counters):
    body = f"""%n = arith.sitofp %i : {dtype} to f32
    %all = tensor.splat %n : <4>
    %y = arith.addf %x, %all : <4>
    scf.yield %y : <4>"""
    text = loop(keyword, low, high, dtype, body, "iter_args(%x = %a) -> (<4>)")
    text = function("2", ["<4>"], text, ["<4>"], ["[[0]]"])
    for program in (text, opt(text, BOTH)):
        np.testing.assert_array_equal(run(program, np.zeros(4, np.float32))[0], [sum(counters)] * 4)
    lifted = Lifter(mesh_of({"g": [2]}), {}, {}).lift_region(symbols(parsed(text))["f"].regions[0])
    assert [op.attr(TRIPS) for op in lifted.ops if op.name == "sw.scan"] == [len(counters)]


def test_xegpu_keeps_the_loop_unsigned_and_opencl_refuses_it():
    tile = "D<16, L<sg_layout = [1], sg_data = [16], lane_layout = [16], lane_data = [1]>>"
    body = f"""%d = xegpu.create_nd_tdesc %A[0] : M<16> -> {tile}
    %x = xegpu.load_nd %d : {tile} -> V<16>
    %y = arith.addf %x, %x : V<16>
    xegpu.store_nd %y, %d : V<16>, {tile}"""
    text = kernels.kernel("%A: M<16>", loop("unsigned", 126, -126, "i8", body))
    for stage in kernels.after_each_pass(text):
        np.testing.assert_array_equal(kernels.run(stage, np.ones(16, np.float32))[0], [2**4] * 16)
    with pytest.raises(sw.ShardingError, match=r"scf.for: OpenCL runs an unsigned loop only if"):
        kernels.run(text, np.ones(16, np.float32), backend="opencl")
