import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.compile import Driver
from shardwright.core.planner import search
from shardwright.core.planner.boundary import Boundary
from shardwright.core.planner.candidates import CandidateGenerator, Habits, RoundAxes
from shardwright.core.planner.option_costs import OptionCosts
from shardwright.core.planner.reshard_costs import ReshardCosts
from shardwright.core.reshard.route import find_route
from shardwright.core.sharding import Constraint
from shardwright.core.target import Machine
from shardwright.models import Llama
from shardwright.report.compiled import read_traffic
from shardwright.stablehlo.dialect import STABLEHLO
from shardwright.stablehlo.reader.module import read
from shardwright.stablehlo.targets import CPU
from tests.support import SLOW_LINKS, SPLITTING, checked, kinds, mesh_of, normal, numbers
from tests.support.forced import job_of

TINY = Llama(layers=1, width=32, hidden=64, heads=8, kv_heads=4, vocabulary=64)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


@pytest.mark.parametrize("ins", [("x, _", "_, _", "_, _"), ("_, x", "x, _", "_, x"), ("_, _", "_, x", "x, _")])
@pytest.mark.parametrize("rows", [8, 4096])
def test_the_search_finds_what_brute_force_finds(ins, rows):
    mesh, hardware = sw.Mesh.of({"x": 4}), sw.Hardware(flops_per_s=1e12, bytes_per_s=1e10, latency_s=1e-6)
    lowered = jax.jit(lambda x, u, v: (jnp.tanh(x @ u) @ v).T).lower(f32(rows, 256), f32(256, 512), f32(512, 64))
    module = read(lowered.compiler_ir(), mesh, "test")
    *arguments, result = (Constraint(sw.Sharding.parse(text, mesh)) for text in (*ins, "_, x"))
    machine = Machine(mesh, hardware, CPU)
    driver = Driver(job_of(module, machine, Boundary(arguments, [result])))
    graph, costs = driver.graph, OptionCosts(STABLEHLO.builder(machine))

    def seconds(options):
        total = sum(costs.seconds(site.op, option) for site, option in zip(graph.sites, options, strict=True))
        for value, ((user, i),) in graph.uses.items():
            maker, j = graph.definitions[value]
            total += find_route(value.type, options[maker].results[j], options[user].operands[i], machine).seconds
        return total

    generator = CandidateGenerator(costs, ReshardCosts(machine), RoundAxes(mesh.axes), Habits.of([], mesh))
    least = min(map(seconds, itertools.product(*(generator.candidates(site, None).options for site in graph.sites))))
    assert seconds(driver.assign().options) == pytest.approx(least, rel=1e-3)


def test_the_smaller_operand_is_the_one_that_moves():
    def plan(rows):
        step = sw.jit(jnp.matmul, mesh={"x": 4}, in_shardings=P("x"), out_shardings=P("x"), hardware=SLOW_LINKS)
        return step.plan(f32(rows, 512), f32(512, 512))

    assert (kinds(plan(65536)), plan(65536).cost.bytes) == (["all_gather"], 512 * 512 * 3)
    assert kinds(plan(16)) == ["all_to_all", "reduce_scatter"]


def test_a_reshard_that_users_share_is_done_once():
    fn = lambda x, w: (x @ w, jnp.tanh(x) @ w, (x * x) @ w)  # noqa: E731
    assert kinds(checked(fn, normal(256, 8), normal(8, 8), mesh={"x": 4}, ins=P("x"), outs=P("x"))) == ["all_gather"]


def test_a_scan_gathers_one_layer_of_a_stack_at_a_time():
    def fn(x, stack):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack * 0.5)[0]

    plan = checked(fn, normal(512, 8), normal(6, 8, 8), mesh={"x": 4}, ins=(P("x"), P(None, "x")), outs=P("x"))
    assert [(c.kind, c.trips, c.bytes) for c in plan.collectives] == [("all_gather", 6, 6 * 8 * 8 * 3)]


def test_what_a_loop_never_changes_is_resharded_before_it():
    def fn(x, w):
        return lax.fori_loop(0, 5, lambda _, x: jnp.tanh(x @ w), x)

    plan = checked(fn, normal(512, 8), normal(8, 8), mesh={"x": 4}, ins=P("x"), outs=P("x"))
    assert [(c.kind, c.trips) for c in plan.collectives] == [("all_gather", 1)]


def test_an_axis_may_straddle_the_factors_of_a_reshape():
    def fn(x):
        return (x.reshape(2, 8, 3) * jnp.arange(2.0)[:, None, None]).reshape(16, 3)

    assert kinds(checked(fn, numbers(16, 3), mesh={"x": 8}, ins=P("x"), outs=P("x"))) == []


def test_heavy_traffic_goes_over_the_fast_axis():
    def slow_axis(name):
        hardware = sw.Hardware(flops_per_s=1e9, bytes_per_s={"x": 1e10, "y": 1e10, name: 1e3}, latency_s=0)
        step = sw.jit(lambda x: x @ x, mesh={"x": 2, "y": 2}, in_shardings=P(), out_shardings=P(), hardware=hardware)
        return {c.axes for c in step.plan(f32(64, 64)).collectives}

    assert (slow_axis("x"), slow_axis("y")) == ({("y",)}, {("x",)})


def training(model, axes, data, heads, **options):
    state, weights = model.specs(data, heads), model.init(0)
    tokens = np.random.default_rng(0).integers(0, model.vocabulary, (8, 9), np.int32)
    boundary = {"ins": (state, state, P("data")), "outs": (state, state, P())}
    return (model.step, weights, weights, tokens), {"mesh": mesh_of(**axes), **boundary, **options}


@pytest.mark.parametrize(
    "method", ["search", *(f"propagate:{t}" for t in ("forward", "backward", "forward-backward", "backward-forward"))]
)
def test_a_llama_trains_as_on_one_device(method):
    args, options = training(TINY, {"data": 2, "model": 4}, "data", "model", method=method)
    plan = checked(*args, **options, hardware=SPLITTING)
    whole = sw.jit(args[0], mesh={"x": 1}, hardware=SPLITTING).plan(*args[1:])
    assert plan.cost.flops <= whole.cost.flops / (7.9 if method == "search" else 1.9)


def test_three_axes_are_all_put_to_work():
    args, options = training(TINY, {"data": 2, "fsdp": 2, "model": 2}, ("data", "fsdp"), "model")
    whole = sw.jit(args[0], mesh={"x": 1}, hardware=SPLITTING).plan(*args[1:])
    assert checked(*args, **options, hardware=SPLITTING).cost.flops <= whole.cost.flops / 7.9


def test_the_cost_is_what_the_compiled_program_moves():
    (fn, *args), options = training(TINY, {"data": 2, "model": 4}, "data", "model")
    step = sw.jit(
        fn, mesh=options["mesh"], in_shardings=options["ins"], out_shardings=options["outs"], hardware=SPLITTING
    )
    plan = step.plan(*args)
    lowered = jax.jit(step, in_shardings=plan.in_shardings, out_shardings=plan.out_shardings).lower(*args)
    assert plan.cost.bytes == pytest.approx(read_traffic(lowered, 8).bytes, rel=0.05)
    assert plan.cost.bytes == sum(c.bytes for c in plan.collectives) > 0


def test_propagation_spreads_annotations_in_the_direction_asked():
    def flops(method, ins, outs):
        step = sw.jit(lambda x, w: jnp.tanh(x @ w), mesh={"x": 4}, in_shardings=ins, out_shardings=outs, method=method)
        return step.plan(f32(8, 8), f32(8, 8)).cost.flops

    from_arguments, from_results = ((P("x"), P()), None), (None, P("x"))
    assert [flops(f"propagate:{way}", *from_arguments) for way in ("forward", "backward")] == [256, 1024]
    assert [flops(f"propagate:{way}", *from_results) for way in ("forward", "backward")] == [1024, 256]
    assert flops("propagate", *from_arguments) == flops("propagate", *from_results) == 256


def test_every_process_reaches_the_same_program():
    script = """
import hashlib, jax, shardwright as sw
from shardwright.models import Llama
model = Llama(layers=2)
step = sw.jit(model.step, mesh={"data": 2, "model": 4}, hardware="h100", donate_argnums=(0, 1))
plan = step.plan(model.shapes(), model.shapes(), jax.ShapeDtypeStruct((16, 513), "int32"))
print(len(plan.collectives) > 0, hashlib.sha256(plan.stablehlo().encode()).hexdigest())
"""
    runs = [
        subprocess.check_output([sys.executable, "-c", script], env={"PYTHONHASHSEED": seed, "JAX_PLATFORMS": "cpu"})
        for seed in "12"
    ]
    assert runs[0] == runs[1]
    assert runs[0].startswith(b"True")


def test_a_large_program_on_three_axes_is_searched_in_full_only_once(monkeypatch):
    """Not without a limit that it would pass, and not again from nothing because transfers stay exposed."""
    monkeypatch.setattr(search, "_MANY_SITES", 0)
    monkeypatch.setattr(search, "_FEW_SITES", 0)
    rounds = []
    solve_round = search._solve_round

    def recording(round, limit):
        rounds.append((round.axes, limit))
        return solve_round(round, limit)

    def plan(limit):
        hardware = sw.Hardware(flops_per_s=1e13, bytes_per_s=1e9, latency_s=0, streams=2)
        gradient = jax.grad(lambda ws, x: jnp.tanh(jnp.tanh(x @ ws[0]) @ ws[1]).sum())
        step = sw.jit(gradient, mesh="x=2,y=2,z=2", in_shardings=sw.AUTO, hardware=hardware, memory_limit=limit)
        return step.plan([f32(512, 512)] * 2, f32(512, 512))

    limit = plan(None).cost.peak_memory / 2
    monkeypatch.setattr(search, "_solve_round", recording)
    assert plan(limit).cost.peak_memory <= limit
    assert [len(axes.postponed) for axes, own in rounds if own is None] == [2, 1, 0]
    assert [own for axes, own in rounds if len(axes.postponed) == 2].count(4 * limit) == 1
    assert [own for axes, own in rounds if len(axes.free) == 1].count(limit) >= 3 + 2
