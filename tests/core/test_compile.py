"""The driver knows no dialect: it partitions one that it has never seen, in a process that cannot import JAX."""

import re
import subprocess
import sys
from pathlib import Path

import shardwright.core

TOY = """
import sys

sys.modules.update(dict.fromkeys(["jax", "jaxlib", "xdsl", "shardwright.stablehlo", "shardwright.mlir"]))

from shardwright.core.compile import compile_job
from shardwright.core.ir import Builder, Program, Type
from shardwright.core.job import CompileOptions, Dialect, Job
from shardwright.core.passes import Debugging
from shardwright.core.planner.boundary import Boundary
from shardwright.core.reshard.route import find_route
from shardwright.core.rules import Loop, Rule, rule
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.sharding import Constraint, Mesh, Sharding
from shardwright.core.target import Hardware, Machine, Target


@rule("toy.matmul")
def matmul(op):
    (m, k), (_, n) = (value.shape for value in op.operands)
    i, j, inner = Loop(m), Loop(n), Loop(k, "sum")
    return Rule([[i, inner], [inner, j]], [[i, j]], flops=2.0 * m * k * n)


class ToyBuilder(TileBuilder):
    def reshard(self, tile, type, source, destination, owned=False):
        (step,) = find_route(type, source, destination, self.machine).steps
        return self.op(f"sw.{step.kind}", [tile], self.tile_type(type, destination), axes=step.axes)

    def fetch_window(self, read):
        raise NotImplementedError


mesh = Mesh.parse("x=4")
x, w, y = (Constraint(Sharding.parse(text, mesh)) for text in ("_, x", "x, _", "_, _"))
types = Type((8, 64), "f32"), Type((64, 2), "f32")
body = Builder().region(types, lambda b, x, w: [b.op("toy.matmul", [x, w], Type((8, 2), "f32"))])
machine = Machine(mesh, Hardware(flops_per_s=1e6, bytes_per_s=1e6, latency_s=0), Target(name="toy", pads_tiles=False))
options = CompileOptions(machine, debugging=Debugging(verify=True))
compilation = compile_job(Job(Program(body), Dialect(ToyBuilder), Boundary([x, w], [y]), options))
print(*(op.name for op in compilation.program.body.ops))
print(compilation.timeline.received_bytes, compilation.timeline.flops)
"""


def test_a_new_dialect_is_partitioned_without_jax():
    printed = subprocess.check_output([sys.executable, "-c", TOY], text=True)
    assert printed.split() == ["toy.matmul", "sw.all_reduce", "96.0", "512.0"]


def test_the_core_names_no_op_of_a_dialect():
    sources = list(Path(shardwright.core.__file__).parent.rglob("*.py"))
    op_name = re.compile(r'"(stablehlo|chlo|mhlo|sdy|func|shard|scf|linalg|tensor|arith|tosa|xegpu)\.')
    assert len(sources) > 50
    assert [path.name for path in sources if op_name.search(path.read_text())] == []
