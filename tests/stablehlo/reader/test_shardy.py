"""Each kind of op and attribute of Shardy's dialect, as input."""

from itertools import product

import numpy as np
import pytest

import shardwright as sw
from shardwright.stablehlo.reader.parse import parse
from tests.support import SLOW_LINKS, assert_same, kinds, numbers
from tests.support.simulate import simulate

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


# Meshes over six devices: the sizes of the axes a and b, and the device at each position.
GRIDS = {
    "plain": ((3, 2), range(6)),
    "across": ((2, 3), range(6)),
    "shuffled": ((3, 2), [4, 1, 5, 0, 2, 3]),
    "both": ((2, 3), [2, 0, 1, 5, 3, 4]),
}


def declared(name):
    (a, b), devices = GRIDS[name]
    order = "" if devices == range(6) else f", device_ids={devices}"
    return f'sdy.mesh @{name} = <["a"={a}, "b"={b}]{order}>'


def tiles(array, name, axis):
    """The rows that each device holds."""
    sizes, devices = GRIDS[name]
    parts = np.split(array, sizes[axis])
    return {device: parts[place[axis]] for device, place in zip(devices, np.ndindex(sizes), strict=True)}


@pytest.mark.parametrize(("first", "second"), [("plain", "across"), ("plain", "shuffled"), ("shuffled", "both")])
def test_each_device_takes_and_gives_the_tile_that_its_mesh_says(first, second):
    rows = numbers(12, 2)
    type = "tensor<12x2xf32>"
    sides = [(first, 0), (second, 0), (second, 1)]
    for taken, given in product(sides, sides):
        takes, gives = (f'<@{name}, [{{"{"ab"[axis]}"}}, {{}}]>' for name, axis in (taken, given))
        body = f"%n = stablehlo.negate %x : {type}\n%y = sdy.sharding_constraint %n {gives} : {type}"
        plan = partition(module(body, takes, gives, meshes=f"{declared(first)}\n{declared(second)}", type=type))
        devices = GRIDS[first][1]
        args = [[tiles(rows, *taken)[device]] for device in devices]
        results = simulate(plan._planned.compilation.program.body, args, plan.mesh, is_per_device=True)
        for device, (result,) in zip(devices, results, strict=True):
            np.testing.assert_array_equal(result, tiles(-rows, *given)[device])
    assert_same(plan.run(rows), [-rows])


def test_an_axis_of_another_mesh_is_found_by_its_devices_and_not_by_its_name():
    meshes = f'{MESH}\nsdy.mesh @swapped = <["b"=2, "a"=2]>'
    body = f"%y = stablehlo.negate %x : {T}"
    assert not partition(module(body, gives='<@swapped, [{"b"}, {}]>', meshes=meshes)).collectives
    assert kinds(partition(module(body, gives='<@swapped, [{"a"}, {}]>', meshes=meshes))) == ["permute"]


def test_a_smaller_mesh_repeats_over_the_devices():
    type = "tensor<6x2xf32>"
    meshes = f'sdy.mesh @small = <["c"=2]>\n{declared("across")}'
    plan = partition(
        module(
            f"%y = stablehlo.negate %x : {type}",
            '<@small, [{"c"}, {}]>',
            "<@across, [{}, {}]>",
            meshes=meshes,
            type=type,
        )
    )
    rows = numbers(6, 2)
    args = [[np.split(rows, 2)[device % 2]] for device in range(6)]
    for (result,) in simulate(plan._planned.compilation.program.body, args, plan.mesh, is_per_device=True):
        np.testing.assert_array_equal(result, -rows)


def test_a_mesh_may_be_written_out_in_a_sharding():
    rows = '<mesh<["a"=2, "b"=2]>, [{"a"}, {}]>'
    plan = partition(module(f"%y = stablehlo.negate %x : {T}", rows, '<mesh<["c"=4]>, [{"c"}, {}]>', meshes=""))
    assert (str(plan.mesh), plan.collectives) == ("a=2, b=2", [])
    assert_same(plan.run(x), [-x])


def test_the_mesh_of_a_manual_computation_is_the_one_that_is_planned_for():
    type = "tensor<6x2xf32>"
    rows = '<@across, [{"a"}, {}]>'
    body = f"""%y = sdy.manual_computation(%x) in_shardings=[{rows}] out_shardings=[{rows}] manual_axes={{"a"}}
        (%v: tensor<3x2xf32>) {{
      %w = stablehlo.reverse %v, dims = [0] : tensor<3x2xf32>
      sdy.return %w : tensor<3x2xf32>
    }} : ({type}) -> {type}"""
    meshes = f"{declared('plain')}\n{declared('across')}"
    plan = partition(module(body, '<@plain, [{"a"}, {}]>', rows, meshes=meshes, type=type))
    assert str(plan.mesh) == "a=2, b=3"
    assert_same(plan.run(x[:6, :2]), [x[[2, 1, 0, 5, 4, 3], :2]])


def on_device(device, results):
    shardings = ", ".join([f"<mesh<[], device_ids=[{device}]>, []>"] * results)
    return f"sdy.sharding = #sdy.sharding_per_value<[{shardings}]>"


def exchange_with_the_host(device):
    host = "is_host_transfer = true, channel_handle = #stablehlo.channel_handle"
    return f"""%start = stablehlo.after_all : !stablehlo.token
    %sent = "stablehlo.send"(%x, %start) {{{host}<handle = 1, type = 2>, {on_device(device, 1)}}}
      : ({T}, !stablehlo.token) -> !stablehlo.token
    %y, %end = "stablehlo.recv"(%sent) {{{host}<handle = 2, type = 3>, {on_device(device, 2)}}}
      : (!stablehlo.token) -> ({T}, !stablehlo.token)"""


def effect(device):
    return f"%y = stablehlo.custom_call @log(%x) {{has_side_effect = true, {on_device(device, 1)}}} : ({T}) -> {T}"


@pytest.mark.parametrize("body", [exchange_with_the_host, effect])
def test_an_effect_on_a_maximal_mesh_happens_on_that_device_alone(body):
    plan = partition(module(body(2)))
    assert kinds(plan) == ["all_gather", "all_reduce"]
    effects = [op for op in plan._planned.compilation.program.body.ops if op.has_effects]
    assert effects
    for case in effects:
        # One branch each for the devices before it, for itself, and for those after it.
        assert [any(op.has_effects for op in branch.ops) for branch in case.regions] == [False, True, False]
    with pytest.raises(sw.ShardingError, match="put on device 4"):
        partition(module(body(4)))


def test_a_top_k_that_is_a_custom_call_may_take_the_smallest():
    body = f"""%y, %i = stablehlo.custom_call @mhlo.topk(%x) {{mhlo.attributes = {{k = 2 : i64, largest = false}}}}
      : ({T}) -> (tensor<8x2xf32>, tensor<8x2xi32>)"""
    plan = partition(module(body, result_type="tensor<8x2xf32>"))
    assert_same(plan.run(x), [np.sort(x)[:, :2]])
    assert not kinds(plan)


def test_a_sharding_group_across_blocks_is_refused_by_name():
    body = f"sdy.sharding_group %x group_id=3 : {T}\n%y = call @inner(%x) : ({T}) -> {T}"
    inner = f"func.func private @inner(%a: {T}) -> {T} {{\nsdy.sharding_group %a group_id=3 : {T}\nreturn %a : {T}\n}}"
    with pytest.raises(sw.ShardingError, match=r":3: sdy\.sharding_group 3 has its other members in other blocks"):
        partition(module(body, rest=inner))
