"""Each kind of op and attribute of Shardy's dialect, as input."""

import numpy as np
import pytest

import shardwright as sw
from shardwright.stablehlo.reader.parse import parse
from tests.support import SLOW_LINKS, assert_same, kinds, numbers

x = numbers(8, 8)
T = "tensor<8x8xf32>"
MESH = 'sdy.mesh @m = <["a"=2, "b"=2]>'
ROWS = '<@m, [{"a"}, {}]>'
COLUMNS = '<@m, [{}, {"a"}]>'
WHOLE = "<@m, [{}, {}]>"
UNREDUCED = '<@m, [{}, {}], unreduced={"a"}>'


def annotated(sharding, type=T):
    return f"{type} {{sdy.sharding = #sdy.sharding{sharding}}}" if sharding else type


def module(body, takes=ROWS, gives=ROWS, rest="", meshes=MESH, type=T, result_type=None):
    """A function from %x to %y."""
    result_type = result_type or type
    signature = f"(%x: {annotated(takes, type)}) -> ({annotated(gives, result_type)})"
    return f"{meshes}\nfunc.func @main{signature} {{\n{body}\nreturn %y : {result_type}\n}}\n{rest}"


def partition(text):
    """A plan that splits every op, and whose program verifies and has nothing of Shardy's left."""
    plan = sw.partition(text, hardware=SLOW_LINKS, strict=True)
    assert "sdy." not in str(parse(plan.stablehlo(), "partitioned"))
    return plan


@pytest.mark.parametrize(
    ("op", "takes", "gives", "collectives"),
    [
        ('all_gather [{"a"}, {}]', ROWS, WHOLE, ["all_gather"]),
        ('all_slice [{"a"}, {}]', WHOLE, ROWS, []),
        ('all_to_all [{"a"}: 0->1]', ROWS, COLUMNS, ["all_to_all"]),
        ("collective_permute", ROWS, '<@m, [{"b"}, {}]>', ["permute"]),
    ],
)
def test_a_collective_on_whole_values_is_a_reshard(op, takes, gives, collectives):
    plan = partition(module(f"%y = sdy.{op} %x out_sharding={gives} : {T}", takes, gives=None))
    assert kinds(plan) == collectives
    assert_same(plan.run(x), [x])


@pytest.mark.parametrize(
    ("op", "gives", "collective"),
    [('all_reduce {"a"}', WHOLE, "all_reduce"), ('reduce_scatter [{"a"}, {}]', ROWS, "reduce_scatter")],
)
def test_a_collective_finishes_a_partial_sum(op, gives, collective):
    body = f"""%p = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0]
        {{sdy.sharding = #sdy.sharding_per_value<[{UNREDUCED}]>}} : ({T}, {T}) -> {T}
      %y = sdy.{op} %p out_sharding={gives} : {T}"""
    plan = partition(module(body, gives=gives))
    assert kinds(plan) == [collective]
    assert_same(plan.run(x), [x.T @ x])


@pytest.mark.parametrize(
    ("op", "takes"), [('replicated_to_unreduced {"a"}', WHOLE), ('sharded_to_unreduced [{"a"}, {}]', ROWS)]
)
def test_a_value_that_is_made_unreduced_counts_once(op, takes):
    body = f"""%p = sdy.{op} %x out_sharding={UNREDUCED} : {T}
      %y = sdy.all_reduce {{"a"}} %p out_sharding={WHOLE} : {T}"""
    plan = partition(module(body, takes, WHOLE))
    assert "all_reduce" in kinds(plan)
    assert_same(plan.run(x), [x])


def negation(argument=None, result=None):
    return f"""func.func private @f(%v: {annotated(argument)}) -> ({annotated(result)}) {{
      %w = stablehlo.negate %v : {T}
      return %w : {T}
    }}"""


def named(shardings):
    return f"""%y = sdy.named_computation<"f">(%x) {shardings} (%v: {T}) {{
      %w = stablehlo.negate %v : {T}
      sdy.return %w : {T}
    }} : ({T}) -> {T}"""


CALL = f"%y = call @f(%x) : ({T}) -> {T}"
BARRIER = f"%n = stablehlo.negate %x : {T}\n%v = stablehlo.optimization_barrier %n : {T}\n"


@pytest.mark.parametrize(
    ("body", "rest"),
    [
        (CALL, negation(argument=COLUMNS)),
        (CALL, negation(result=COLUMNS)),
        (named(f"in_shardings=[{COLUMNS}]"), ""),
        (named(f"out_shardings=[{COLUMNS}]"), ""),
        (f"{BARRIER}%y = sdy.data_flow_edge %v sharding={COLUMNS} : {T}", ""),
        (f"%unused = sdy.sharding_constraint %x {COLUMNS} : {T}\n%y = stablehlo.negate %x : {T}", ""),
    ],
    ids=["argument", "result", "named in", "named out", "edge", "dangling"],
)
def test_a_sharding_holds_wherever_it_is_written(body, rest):
    plan = partition(module(body, rest=rest))
    assert kinds(plan) == ["all_to_all"] * 2
    assert_same(plan.run(x), [-x])


def test_what_only_steers_propagation_is_passed_over():
    rule = "#sdy.op_sharding_rule<([i, j])->([i, j]) {i=8, j=8}>"
    callee = f"""func.func private @f(%v: {T}) -> {T} {{
      %e = sdy.func_data_flow_edge %v : {T}
      %w = stablehlo.negate %e {{sdy.sharding_rule = {rule}}} : {T}
      return %w : {T}
    }}"""
    body = f"""%c = call @f(%x) : ({T}) -> {T}
      %e = sdy.func_data_flow_edge %c : {T}
      %y = sdy.propagation_barrier %e allowed_direction=NONE : {T}"""
    plan = partition(module(body, takes='<@m, [{"a"}p1, {}]>', rest=callee))
    assert not plan.collectives
    assert_same(plan.run(x), [-x])


def test_a_computation_that_the_module_lacks_keeps_its_name():
    body = f"""%y = stablehlo.custom_call @apply(%x) {{called_computations = [@elsewhere],
      sdy.sharding_rule = #sdy.op_sharding_rule<([i, j])->([i, j]) {{i=8, j=8}}, custom>}} : ({T}) -> {T}"""
    plan = partition(module(body))
    assert not plan.collectives
    assert "called_computations = [@elsewhere]" in plan.stablehlo()


@pytest.mark.parametrize(
    ("target", "attributes", "result"),
    [
        ("CompactWyHelper", "", "4x6x6"),
        ("InvertDiagBlocksLowerTriangular", "", "4x6x6"),
        ("X64SplitLow", "", "4x6x6"),
        ("TopK", "", "4x6x2"),
        ("PartialReduce", '{backend_config = "{\\"reduction_dim\\": 1}"}', "4x2x6"),
    ],
)
def test_xlas_own_calls_split_along_a_batch(target, attributes, result):
    batch = '<@m, [{"a", "b"}, {}, {}]>'
    operand, result = "tensor<4x6x6xf32>", f"tensor<{result}xf32>"
    body = f"%y = stablehlo.custom_call @{target}(%x) {attributes} : ({operand}) -> {result}"
    plan = partition(module(body, batch, batch, type=operand, result_type=result))
    assert not plan.collectives
    assert f'"{target}"' in plan.stablehlo()


def test_a_top_k_that_is_a_custom_call_splits_its_rows():
    body = f"""%y, %i = stablehlo.custom_call @mhlo.topk(%x) {{mhlo.attributes = {{k = 2 : i64, largest = true}},
      mhlo.version = 1 : i64}} : ({T}) -> (tensor<8x2xf32>, tensor<8x2xi32>)"""
    plan = partition(module(body, result_type="tensor<8x2xf32>"))
    assert not plan.collectives
    assert_same(plan.run(x), [-np.sort(-x)[:, :2]])


def test_a_move_to_the_host_and_back_takes_tiles():
    body = f"""%h = stablehlo.custom_call @MoveToHost(%x) : ({T}) -> {T}
      %y = stablehlo.custom_call @MoveToDevice(%h) : ({T}) -> {T}"""
    plan = partition(module(body))
    assert not plan.collectives
    assert_same(plan.run(x), [x])


def test_a_call_on_scalars_is_no_fallback():
    body = "%y = stablehlo.custom_call @unknown(%x) : (tensor<f32>) -> tensor<f32>"
    assert not partition(module(body, None, None, type="tensor<f32>")).fallbacks


def test_an_operand_of_a_manual_computation_may_be_unreduced_along_a_free_axis():
    rows = '<@m, [{"b"}, {}]>'
    body = f"""%p = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : ({T}, {T}) -> {T}
    %y = sdy.manual_computation(%p) in_shardings=[<@m, [{{"b"}}, {{}}], unreduced={{"a"}}>] out_shardings=[{rows}]
        manual_axes={{"b"}} (%v: tensor<4x8xf32>) {{
      %w = stablehlo.abs %v : tensor<4x8xf32>
      sdy.return %w : tensor<4x8xf32>
    }} : ({T}) -> {T}"""
    assert_same(partition(module(body, gives=rows)).run(x), [abs(x.T @ x)])


def test_a_manual_computation_may_lie_on_the_empty_mesh():
    spec = "<@none, [{}, {}]>"
    body = f"""%y = sdy.manual_computation(%x) in_shardings=[{spec}] out_shardings=[{spec}]
        manual_axes={{}} (%v: {T}) {{
      %w = stablehlo.negate %v : {T}
      sdy.return %w : {T}
    }} : ({T}) -> {T}"""
    plan = partition(module(body, meshes=f"sdy.mesh @none = <[]>\n{MESH}"))
    assert not plan.collectives
    assert_same(plan.run(x), [-x])


def test_a_mesh_of_eight_axes():
    meshes = "sdy.mesh @m = <[" + ", ".join(f'"{name}"=2' for name in "abcdefgh") + "]>"
    type = "tensor<64x64xf32>"
    takes = '<@m, [{"a", "c", "e", "g"}, {"h", "f", "d", "b"}]>'
    gives = '<@m, [{"b", "a", "d", "c"}, {"e", "f", "g", "h"}]>'
    plan = partition(module(f"%y = stablehlo.negate %x : {type}", takes, gives, meshes=meshes, type=type))
    assert kinds(plan) == ["permute"]
