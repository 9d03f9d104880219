"""The estimate, against figures worked out by hand; and all that reads it, against the estimate."""

from dataclasses import replace

import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.cost.memory import Residence
from shardwright.core.cost.timeline import estimate
from shardwright.core.ir import Struct, Type
from shardwright.core.ir.loops import TRIPS
from shardwright.core.target import Machine
from shardwright.stablehlo.dialect import STABLEHLO
from shardwright.stablehlo.targets import GPU
from tests.support import normal

MESH = sw.Mesh.of({"x": 4})
HARDWARE = sw.Hardware(flops_per_s=1e3, bytes_per_s=1e2, latency_s=0.5, memory_bytes_per_s=1e4)
MATMUL = Struct("stablehlo.dot", (("lhs_contracting_dimensions", (1,)), ("rhs_contracting_dimensions", (0,))))
ROWS, SHARD = Type((5, 8), "f32"), Type((2, 8), "f32")


def layer(b, x, w):
    return [b.op("dot_general", (x, b.all_gather(w, MESH.axes, 0)), x.type, dot_dimension_numbers=MATMUL)]


def program(body):
    return STABLEHLO.builder(Machine(MESH, HARDWARE, GPU)).region([ROWS, SHARD], body)


def test_time_bytes_and_memory_of_a_gather_and_a_matmul():
    timeline = estimate(program(layer), HARDWARE)
    gather, matmul = timeline.events
    assert (gather.received_bytes, gather.seconds) == (3 * 64, 0.5 + 192 / 1e2)
    assert (matmul.flops, matmul.compute_s, matmul.memory_s) == (640, 0.64, (160 + 256 + 160) / 1e4)
    assert timeline.seconds == gather.seconds + matmul.seconds
    assert [timeline.memory.curve[event.position] for event in timeline.events] == [224 + 256, 224 + 256 + 160]


def test_what_is_donated_or_on_the_host_takes_no_room():
    assert estimate(program(layer), HARDWARE, Residence(replaced={0: 0})).memory.peak == 224 + 256
    assert estimate(program(layer), HARDWARE, Residence(on_host=[1])).memory.peak == 160 + 256 + 160


def test_a_loop_counts_each_trip_and_a_case_its_costliest_branch():
    def looping(b, x, w):
        zero, one, three = (b.full(n, Type((), "i32")) for n in (0, 1, 3))
        body = b.region([zero.type, ROWS], lambda b, i, x: b.case(i, [lambda b: [x], lambda b: layer(b, x, w)]))
        return b.emit("sw.scan", (zero, three, one, x), [ROWS], ((TRIPS, 3),), [body])

    once, thrice = estimate(program(layer), HARDWARE), estimate(program(looping), HARDWARE)
    assert [event.trips for event in thrice.events] == [3, 3]
    assert thrice.seconds == pytest.approx(3 * once.seconds)
    assert thrice.memory.peak == once.memory.peak


def test_the_cost_the_collectives_the_report_and_the_limit_agree():
    def fn(x, stack):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]

    def plan(**options):
        step = sw.jit(
            fn, mesh=MESH, in_shardings=(P("x"), P(None, "x")), hardware=HARDWARE, method="propagate", **options
        )
        return step.plan(normal(64, 8), normal(3, 8, 8))

    planned = plan()
    cost, details = planned.cost, planned._planned.details
    computing = sum(line[-1] for line in details.lines)
    assert computing + sum(c.seconds for c in planned.collectives) == pytest.approx(cost.seconds)
    assert sum(c.bytes for c in planned.collectives) == cost.bytes > 0
    assert max(point[0] for point in details.curve) == cost.peak_memory
    with pytest.raises(sw.DoesNotFit) as refusal:
        plan(memory_limit=cost.peak_memory - 1, recompute=False, blocks=False)
    assert refusal.value.peak == cost.peak_memory


H100 = sw.Hardware.preset("h100")
NO_GAPS = replace(H100, chip=replace(H100.chip, fragmentation=0.0))


def test_a_gpu_holds_a_workspace_for_a_matmul_and_gaps_between_temporaries():
    temporaries = 256 + 160 + H100.chip.workspace_bytes
    assert estimate(program(layer), NO_GAPS).memory.peak == 224 + temporaries
    assert estimate(program(layer), H100).memory.peak == 224 + round(temporaries * (1 + H100.chip.fragmentation))


@pytest.mark.parametrize(
    ("shape", "dim", "copies"), [((4, 8, 2), 0, 1), ((4, 8, 2), 1, 2), ((4, 8, 2), 2, 2), ((32, 2), 1, 1)]
)
def test_a_gpu_holds_a_stack_twice_to_gather_an_inner_dimension(shape, dim, copies):
    builder = STABLEHLO.builder(Machine(MESH, H100, GPU))
    body = builder.region([Type(shape, "f32")], lambda b, x: [b.all_gather(x, MESH.axes, dim)])
    assert estimate(body, NO_GAPS).memory.peak == 256 + copies * 1024


def test_a_carry_that_is_read_after_its_next_value_is_written_is_copied():
    def plan(reads_late):
        def trip(carry, _):
            x, w = carry
            if reads_late:
                following = jnp.sin(w)
                return (x @ w, following), None
            return (x @ w, jnp.sin(w)), None

        step = sw.jit(lambda x, w: lax.scan(trip, (x, w), length=10)[0], mesh={"x": 1}, hardware=NO_GAPS)
        return step.plan(normal(8, 256), normal(256, 256)).cost

    copied, in_place = plan(True), plan(False)
    assert copied.peak_memory - in_place.peak_memory == 4 * 256 * 256
    copy_s = H100.chip.launch_s + 2 * 4 * 256 * 256 / H100.memory_bytes_per_s
    assert copied.seconds - in_place.seconds == pytest.approx(10 * copy_s)


def test_a_gathered_stack_is_held_twice_beside_the_buffers_of_the_loop_that_reads_it():
    def peak(spec):
        def fn(stack, x):
            stack = lax.with_sharding_constraint(stack, P())
            return lax.scan(lambda x, w: (jnp.sin(x * w), jnp.cos(x)), x, stack)[1]

        step = sw.jit(fn, mesh={"x": 4}, in_shardings=(spec, P()), hardware=NO_GAPS, method="propagate")
        return step.plan(normal(8, 64, 64), normal(64, 64)).cost.peak_memory

    assert peak(P(None, "x")) - peak(P("x")) == 4 * 8 * 64 * 64


def test_a_piece_that_is_reshaped_and_stored_does_not_keep_the_whole_alive():
    def with_stored_piece(b, x, w):
        piece = b.reshape(b.slice(b.all_gather(w, MESH.axes, 0), 0, 0, 1), (8,))
        return [*layer(b, x, w), *b.barrier([piece])]

    assert estimate(program(with_stored_piece), HARDWARE).memory.peak == 224 + 256 + 160 + 32
