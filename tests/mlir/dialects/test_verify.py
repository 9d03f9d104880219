"""Each chunk is input, and its comment the diagnostic that is expected there."""

import random
import re

import pytest

import shardwright as sw
from tests.support.mlir import BOTH, expanded, function, opt
from tests.support.structured import CASES

S = "%s = shard.sharding @g split_axes ="
TAG = ": !shard.sharding\n%t = shard.shard %a to %s : <8x6>"
BAD = {
    f"{S} [[5]] {TAG}": "@g has no axis 5. Use axes from 0 to 2",
    f"{S} [[0], [0]] {TAG}": "axis 0 is used twice",
    f"{S} [[0], [], [1]] {TAG}": r"has 3 entries, and tensor<8x6xf32> has 2 dimensions",
    f"{S} [[0], [1]] halo_sizes = [1, 1] {TAG}": "halo_sizes needs 4 entries",
    f"{S} [[0]] halo_sizes = [1, -1] {TAG}": "negative",
    f"{S} [[0]] sharded_dims_offsets = [0, 8] {TAG}": "it needs 3 offsets",
    f"{S} [[0]] sharded_dims_offsets = [0, 9, 8] {TAG}": "decrease",
    f"{S} [[0]] sharded_dims_offsets = [0, 3, 7] {TAG}": "must run from 0 to 8",
    f"{S} [[2]] sharded_dims_offsets = [0, 3, 8] {TAG}": "axes of known size",
    f"{S} [[0]] halo_sizes = [1, 1] sharded_dims_offsets = [0, 3, 8] {TAG}": "both halo_sizes and",
    "%s = shard.grid_shape @gg : index": 'no grid @gg.*Did you mean "g"',
    "%s = shard.process_multi_index on @g : index": r"must be \(index, index, index\)",
    "%s = shard.all_gather %a on @g grid_axes = [1] gather_axis = 0 : <8x6> -> <16x6>": "expected tensor<24x6xf32>",
    "%s = shard.all_gather %a on @g gather_axis = 2 : <8x6> -> <8x6>": "gather_axis is 2",
    "%s = shard.all_slice %a on @g grid_axes = [1] slice_axis = 0 : <8x6> -> <2x6>": "3 devices cannot share",
    "%s = shard.broadcast %a on @g grid_axes = [1] root = [3] : (<8x6>) -> <8x6>": "root has 3",
    "%s = shard.send %a on @g grid_axes = [1] destination = [0, 0] : (<8x6>) -> <8x6>": "needs 1 coordinates",
    "%s = shard.shift %a on @g grid_axes = [1] shift_axis = 0 offset = 1 : <8x6> -> <8x6>": "shift_axis must",
    "%s = shard.all_reduce %a on @g reduction = mean : <8x6> -> <8x6>": "expected one of sum, max",
    '%s = "shard.all_reduce"(%a) : (<8x6>) -> <8x6>': "lacks its attribute grid",
    "%s = linalg.matmul ins(%a, %a : <8x6>, <8x6>) outs(%a : <8x6>) -> <8x6>": "has 6 trips in one operand and 8",
    "%s = linalg.conv_2d ins(%a, %a : <8x6>, <8x6>) outs(%a : <8x6>) -> <8x6>": "the loops reach index 14",
    "%s = tensor.extract_slice %a[4, 0] [5, 6] [1, 1] : <8x6> to <5x6>": "runs past dimension 0",
    "%s = tosa.abs %a : (<8x6>) -> <8x5>": "expected tensor<8x5xf32>",
    "%s = arith.addi %a, %a : <8x6>": "works on integers",
    "%s = arith.negf %a : <6x8>": "its operands must be",
    "%s = arith.negf %z : <8x6>": "%z is not defined",
    "%a = arith.negf %a : <8x6>": "%a is defined twice",
    "%s = arith.constant dense<[1, 2]> : <3xi32>": "do not fit",
    "%s = arith.nagf %a : <8x6>": 'generic form.*Did you mean "arith.negf"',
}


@pytest.mark.parametrize("body", BAD)
def test_a_mistake_is_refused_with_its_place_and_its_line(body):
    text = f"shard.grid @g(shape = 2x3x?)\nfunc.func @f(%a: <8x6>) {{\n{body}\nreturn\n}}"
    with pytest.raises(sw.ShardingError, match=BAD[body]) as caught:
        opt(text)
    line, shown = re.fullmatch(r"in.mlir:(\d):\d+: .*\n    (.*)", str(caught.value)).groups()
    assert line in "34" and shown in expanded(text).split("\n")[int(line) - 1]


def test_aliases_locations_and_unknown_ops_survive():
    text = """#map = affine_map<(d0) -> (d0)> // a comment
    !t = tensor<4xf32, "x">
    func.func @"a b"(%a: !t loc(#far)) attributes {note = "#map, // =", m = [#map,#map]} {
      %0:2 = "some.op"(%a) <{p = 1 : i8}> ({ ^bb0(%x: f32): "some.end"(%x) : (f32) -> () }) : (!t) -> (!t, i1)
      "some.use"(%0#1) : (i1) -> () loc("x"(#far))
      return
    }
    #far = loc("f.py":1:2)"""
    written = opt(text)
    assert opt(written) == opt(opt(written, generic=True)) == written
    for part in (
        '@"a b"',
        'tensor<4xf32, "x">',
        'note = "#map, // ="',
        "m = [affine_map<(d0) -> (d0)>, affine",
        "%0#1",
    ):
        assert part in written


@pytest.mark.parametrize(
    "text, cause",
    [
        ("module {" * 100, "nest more than 64"),
        ("#a = " + "[" * 5000, "nest too deeply"),
        ('#a0 = "x"\n' + "".join(f"#a{i + 1} = [#a{i}, #a{i}]\n" for i in range(40)), "aliases add more"),
        ("func.func private @f(tensor<99999999999xf32>)", "Keep every extent below"),
    ],
)
def test_input_past_a_limit_is_refused(text, cause):
    with pytest.raises(sw.ShardingError, match=cause):
        opt(text)


def test_damaged_text_raises_nothing_but_refusals():
    rng, refused = random.Random(0), 0
    for args, body, results, _, rest in rng.choices(list(CASES.values()), k=600):
        text = expanded(function("2x3", args, body, results, ["[[0, 1]]"], rest=rest))
        tokens = re.findall(r"[%@]?[\w.]+|\s+|.", rng.choice([text, opt(text, generic=True)]))
        i = rng.randrange(len(tokens))
        tokens[i] = rng.choice(["", rng.choice([t for t in tokens if t[0] == tokens[i][0]]), "0", "7"])
        try:
            opt("".join(tokens), BOTH, warn=str)
        except sw.ShardingError as error:
            refused += 1
            assert re.match(r"in.mlir:\d+:\d+: ", str(error))
    assert 200 < refused < 600
