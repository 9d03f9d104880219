"""What the parser and the verifiers refuse, and what they carry through."""

import random
import re
from functools import cache

import numpy as np
import pytest

import shardwright as sw
from shardwright.mlir.asm.expected import find_mismatches
from shardwright.mlir.asm.places import Document
from tests.support.mlir import BOTH, expanded, function, opt, run
from tests.support.structured import CASES

S = "%s = shard.sharding @g split_axes ="
TAG = ": !shard.sharding\n%t = shard.shard %a to %s : <8x6>"
# A function's body, and what the error says of it.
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


@cache
def tokens_of(case, generic):
    args, body, results, _, rest = CASES[case]
    text = expanded(function("2x3", args, body, results, ["[[0, 1]]"], rest=rest))
    if generic:
        text = opt(text, generic=True)
    return re.findall(r"[%@]?[\w.]+|\s+|.", text)


def damage(tokens, rng):
    """Return the text with one token left out, or replaced by a like one or by a number."""
    place = rng.randrange(len(tokens))
    alike = [token for token in tokens if token[0] == tokens[place][0]]
    replacement = rng.choice(["", rng.choice(alike), "0", "7"])
    return "".join([*tokens[:place], replacement, *tokens[place + 1 :]])


@pytest.mark.parametrize("trials", [150, pytest.param(2000, marks=pytest.mark.sweep)])
def test_damaged_text_raises_nothing_but_refusals(trials):
    rng = random.Random(0)
    refused = 0
    for _ in range(trials):
        tokens = tokens_of(rng.choice(list(CASES)), generic=rng.random() < 0.5)
        try:
            opt(damage(tokens, rng), BOTH, warn=str)
        except sw.ShardingError as error:
            refused += 1
            assert re.match(r"in.mlir:\d+:\d+: ", str(error))
    assert trials / 3 < refused < trials


@pytest.mark.parametrize("attribute", ["strides = [1]", "indexing_maps = []", 'kind = "mine"'])
def test_an_attribute_that_only_other_linalg_ops_declare_is_carried_and_means_nothing(attribute):
    x = np.arange(4, dtype="f4").reshape(2, 2)
    body = f"""%sum = linalg.add {{{attribute}}} ins(%a, %a : <2x2>, <2x2>) outs(%a : <2x2>) -> <2x2>
    %r0 = linalg.matvec {{{attribute}}} ins(%sum, %b : <2x2>, <2>) outs(%b : <2>) -> <2>"""
    text = opt(function("1", ["<2x2>", "<2>"], body, ["<2>"]))
    assert text.count(attribute) == 2
    np.testing.assert_array_equal(run(text, x, x[1])[0], x[1] + (x + x) @ x[1])


def test_each_expectation_that_fails_is_reported_at_its_own_line():
    text = "// expected-error-re {{a {{(}} b}}\n\n// expected-error {{absent}}\n"
    errors = list(find_mismatches(Document("in.mlir", text), []))
    assert [error.place().line for error in errors] == [1, 3]
    assert "no regular expression" in errors[0].message and "was not produced" in errors[1].message
