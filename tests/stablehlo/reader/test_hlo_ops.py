"""The ops that JAX does not emit: those of HLO and MHLO alone, batch norm, and CHLO's broadcasting ops."""

import jax
import numpy as np
import pytest
from scipy import special

import shardwright as sw
from tests.support import SLOW_LINKS, assert_same, kinds, normal, numbers
from tests.support.forced import on_one_device
from tests.support.hlo import ADD, module, planned

ROWS = "sharding={devices=[4,1]<=[4]}"
X = normal(7, 4)
NEGATE = "negate {\n  x = f32[8,4] parameter(0)\n  ROOT y = f32[8,4] negate(x)\n}\n"

WITHOUT_COLLECTIVES = {
    "copy": ("ROOT y = f32[8,4] copy(x)", lambda x: [x]),
    "erf": ("ROOT y = f32[8,4] erf(x)", lambda x: [special.erf(x)]),
    "sinh": ("ROOT y = f32[8,4] sinh(x)", lambda x: [np.sinh(x)]),
    "fusion": ("ROOT y = f32[8,4] fusion(x), kind=kLoop, calls=negate", lambda x: [-x]),
    "async": (
        "s = ((f32[8,4]), f32[8,4], s32[]) async-start(x), calls=negate\nROOT y = f32[8,4] async-done(s)",
        lambda x: [-x],
    ),
    "copy-start": ("s = (f32[8,4], f32[8,4], u32[]) copy-start(x)\nROOT y = f32[8,4] copy-done(s)", lambda x: [x]),
    "add-dependency": ("t = token[] after-all()\nROOT y = f32[8,4] add-dependency(x, t)", lambda x: [x]),
    "bitcast": ("ROOT y = f32[4,8]{0,1} bitcast(x)", lambda x: [x.T]),
    "size": ("ROOT y = s32[] get-dimension-size(x), dimensions={0}", lambda x: [np.int32(8)]),
    "largest": ("ROOT y = (f32[8,2], s32[8,2]) topk(x), k=2, largest=true", lambda x: jax.lax.top_k(x, 2)),
    "smallest": (
        "ROOT y = (f32[8,2], s32[8,2]) topk(x), k=2, largest=false",
        lambda x: [np.sort(x)[:, :2], np.argsort(x)[:, :2].astype("i4")],
    ),
    "TopK": ('ROOT y = (f32[8,2], s32[8,2]) custom-call(x), custom_call_target="TopK"', lambda x: jax.lax.top_k(x, 2)),
}


@pytest.mark.parametrize("name", WITHOUT_COLLECTIVES)
def test_an_op_of_hlo_runs_on_tiles(name):
    text, expected = WITHOUT_COLLECTIVES[name]
    plan = planned(module(f"x = f32[8,4] parameter(0), {ROWS}\n{text}", NEGATE))
    x = normal(8, 4)
    assert_same(plan.run(x), list(expected(x)))
    assert not kinds(plan)


def test_stochastic_rounding_runs_on_tiles():
    entry = f"x = f32[8,4] parameter(0), {ROWS}\nr = u32[8,4] parameter(1)\nROOT y = s32[8,4] stochastic-convert(x, r)"
    plan = planned(module(entry))
    (rounded,) = plan.run(np.full((8, 4), 2.5, "f4"), np.repeat([0, 2**32 - 1], 16).astype("u4").reshape(8, 4))
    assert np.asarray(rounded)[:, 0].tolist() == [3] * 4 + [2] * 4 and not kinds(plan)


def test_a_sharding_in_a_reducer_is_ignored():
    reducer = ADD.replace("add(a, b)", "add(a, b), sharding={replicated}")
    entry = f"x = f32[7,4] parameter(0), {ROWS}\nz = f32[] constant(0), sharding={{replicated}}\n"
    plan = planned(
        module(entry + "ROOT y = f32[4] reduce(x, z), dimensions={0}, to_apply=add, sharding={replicated}", reducer)
    )
    assert_same(plan.run(X), [X.sum(0)])
    assert kinds(plan) == ["all_reduce"] and "sw." not in plan.stablehlo()


def test_a_constant_is_not_sent_for_its_sharding():
    entry = (
        "c = s32[4] constant({3,1,4,1}), sharding={devices=[4]<=[4]}\nROOT y = s32[4] copy(c), sharding={replicated}"
    )
    plan = planned(module(entry))
    assert np.asarray(plan.run()[0]).tolist() == [3, 1, 4, 1] and not kinds(plan)


def test_views_with_a_sharding_between_them_are_one_exchange():
    split = "sharding={devices=[4]<=[4]}"
    entry = f"""x = f32[12] parameter(0), {split}
        end = f32[2] slice(x), slice={{[10:12]}}, {split}
        rest = f32[10] slice(x), slice={{[0:10]}}, {split}
        ROOT y = f32[12] concatenate(end, rest), dimensions={{0}}, {split}"""
    plan = planned(module(entry))
    assert_same(plan.run(normal(12)), [np.roll(normal(12), 2)])
    assert (kinds(plan), plan.cost.bytes) == (["permute"], 8)


def function(arguments, results, body):
    def tensor(type):
        return f"tensor<{type}>"

    args = ", ".join(f"%{name}: {tensor(type)}" for name, type in arguments.items())
    types = ", ".join(map(tensor, results))
    names = ", ".join(f"%r{i}" for i in range(len(results)))
    operands = ", ".join(map(tensor, arguments.values()))
    op = f"{names} = {body} : ({operands}) -> ({types})"
    return f"func.func @main({args}) -> ({types}) {{\n{op}\nreturn {names} : {types}\n}}"


def generic(name, arguments, results, attributes=""):
    operands = ", ".join(f"%{name}" for name in arguments)
    return function(arguments, results, f'"{name}"({operands}) {{{attributes}}}')


def like(arguments):
    types = {"f32": "f4", "i32": "i4", "i1": bool}
    parts = [type.split("x") for type in arguments.values()]
    return [np.abs(numbers(*map(int, p[:-1]), seed=i)).astype(types[p[-1]]) for i, p in enumerate(parts)]


IMAGES, FEATURES = "7x3x5xf32", "3xf32"
NORM = "epsilon = 0.01 : f32, feature_index = 1 : i64"
DIRECTION = "comparison_direction = #chlo<comparison_direction LT>"
AS_ON_ONE_DEVICE = {
    "stablehlo.batch_norm_training": ([IMAGES, FEATURES, FEATURES], [IMAGES, FEATURES, FEATURES], NORM, 2),
    "stablehlo.batch_norm_inference": ([IMAGES, *[FEATURES] * 4], [IMAGES], NORM, 0),
    "stablehlo.batch_norm_grad": ([IMAGES, *[FEATURES] * 3, IMAGES], [IMAGES, FEATURES, FEATURES], NORM, 2),
    "chlo.broadcast_add": ([IMAGES, "1x5xf32"], [IMAGES], "", 0),
    "chlo.broadcast_power": (["7x1x5xf32", "3x1xf32"], [IMAGES], "broadcast_dimensions = array<i64: 1, 2>", 0),
    "chlo.broadcast_next_after": ([IMAGES, "f32"], [IMAGES], "", 0),
    "chlo.broadcast_compare": (["7x3xi32", "3xi32"], ["7x3xi1"], DIRECTION, 0),
    "chlo.broadcast_select": (["7x1xi1", "3xf32", "f32"], ["7x3xf32"], "", 0),
    "chlo.constant_like": ([IMAGES], [IMAGES], "value = 2.5 : f32", 0),
    "stablehlo.einsum": ([IMAGES, "2x5xf32"], ["7x2x3xf32"], 'einsum_config = "abc,dc->adb"', 0),
}


@pytest.mark.parametrize("name", AS_ON_ONE_DEVICE)
def test_an_expanded_op_gives_what_xla_gives(name):
    operands, results, attributes, most_all_reduces = AS_ON_ONE_DEVICE[name]
    arguments = {f"a{i}": type for i, type in enumerate(operands)}
    text = generic(name, arguments, results, attributes)
    ins, outs = (
        ["x" if type.startswith("7") else "()" if type == "f32" else "_" for type in side]
        for side in (operands, results)
    )
    plan = sw.partition(text, mesh={"x": 4}, in_shardings=ins, out_shardings=outs, hardware=SLOW_LINKS, strict=True)
    assert_same(plan.run(*like(arguments)), on_one_device(text, like(arguments)))
    assert set(kinds(plan)) <= {"all_reduce"} and len(kinds(plan)) <= most_all_reduces


def test_a_scatter_into_one_value_twice_keeps_two_results():
    pair = """pair {
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      c = f32[] parameter(2)
      d = f32[] parameter(3)
      sum = f32[] add(a, c)
      product = f32[] multiply(b, d)
      ROOT both = (f32[], f32[]) tuple(sum, product)
    }"""
    entry = f"""x = f32[8,4] parameter(0), {ROWS}
      i = s32[3,1] parameter(1)
      u = f32[3,4] parameter(2)
      ROOT y = (f32[8,4], f32[8,4]) scatter(x, x, i, u, u), to_apply=pair, update_window_dims={{1}},
        inserted_window_dims={{0}}, scatter_dims_to_operand_dims={{0}}, index_vector_dim=1"""
    x, rows, updates = numbers(8, 4), np.array([5, 0, 5], "i4"), numbers(3, 4)
    sums, products = x.copy(), x.copy()
    np.add.at(sums, rows, updates)
    np.multiply.at(products, rows, updates)
    assert_same(planned(module(entry, pair)).run(x, rows[:, None], updates), [sums, products])


@pytest.mark.parametrize(("row", "collectives"), [(0, []), (1, []), (6, ["permute"])])
def test_one_row_goes_only_to_the_device_that_is_to_hold_it(row, collectives):
    picked = f"ROOT y = f32[1,4] slice(x), slice={{[{row}:{row + 1}], [0:4]}}, {ROWS}"
    plan = planned(module(f"x = f32[7,4] parameter(0), {ROWS}\n{picked}"), hardware=SLOW_LINKS)
    assert_same(plan.run(X), [X[row : row + 1]])
    assert kinds(plan) == collectives


def test_an_index_that_counts_is_seen_through_its_sharding():
    entry = f"""x = f32[8,4] parameter(0), {ROWS}
        columns = s32[8,1] parameter(1), {ROWS}
        updates = f32[8] parameter(2), sharding={{devices=[4]<=[4]}}
        rows = s32[8,1] iota(), iota_dimension=0, {ROWS}
        both = s32[8,2] concatenate(rows, columns), dimensions={{1}}, {ROWS}
        ROOT y = f32[8,4] scatter(x, both, updates), to_apply=add, update_window_dims={{}},
          inserted_window_dims={{0,1}}, scatter_dims_to_operand_dims={{0,1}}, index_vector_dim=1, {ROWS}"""
    plan = planned(module(entry, ADD), hardware=SLOW_LINKS)
    x, columns, updates = numbers(8, 4), abs(numbers(8, 1, dtype=np.int32)), numbers(8)
    want = x.copy()
    want[np.arange(8), columns[:, 0]] += updates
    assert_same(plan.run(x, columns, updates), [want])
    assert not kinds(plan)


def test_a_roll_by_a_traced_distance_does_not_build_the_doubled_array():
    split = "sharding={devices=[4]<=[4]}"
    entry = f"""x = f32[30] parameter(0), {split}
        start = s32[] parameter(1)
        twice = f32[60] concatenate(x, x), dimensions={{0}}, {split}
        ROOT y = f32[30] dynamic-slice(twice, start), dynamic_slice_sizes={{30}}, {split}"""
    plan = planned(module(entry), hardware=SLOW_LINKS)
    for start in (0, 7, 17, 30):
        assert_same(plan.run(normal(30), np.int32(start)), [np.roll(normal(30), -start)])
    assert plan.cost.bytes <= 3 * 8 * 4
