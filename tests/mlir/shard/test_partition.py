"""Each test gives a function's annotations, and expects its collectives. Its values are the whole function's."""

import itertools

import numpy as np
import pytest

import shardwright as sw
from tests.support.mlir import BOTH, collectives, function, mlir_opt, needs_mlir_opt, opt, run

ROWS, COLUMNS, WHOLE = "[[0]]", "[[], [0]]", "[[]]"
MLP = """%zero = arith.constant 0.0 : f32
%e = tensor.empty() : <8x32>
%z = linalg.fill ins(%zero : f32) outs(%e : <8x32>) -> <8x32>
%h = linalg.matmul ins(%a, %b : <8x16>, <16x32>) outs(%z : <8x32>) -> <8x32>
%m = linalg.max ins(%h, %z : <8x32>, <8x32>) outs(%e : <8x32>) -> <8x32>
%f = tensor.empty() : <8x16>
%y = linalg.fill ins(%zero : f32) outs(%f : <8x16>) -> <8x16>
%r0 = linalg.matmul ins(%m, %c : <8x32>, <32x16>) outs(%y : <8x16>) -> <8x16>"""
CONV = "%r0 = linalg.conv_2d_nhwc_hwcf ins(%a, %b : <2x18x18x4>, <3x3x4x8>) outs(%c : <2x16x16x8>) -> <2x16x16x8>"


def partitioned(text, passes=BOTH, **how):
    lowered = opt(text, passes)
    for ours, theirs in zip(run(lowered, **how), run(text, dynamic=how.get("dynamic", 12)), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    return lowered


def moved(type, old, new, grid="4"):
    return function(grid, [type], "", [type], [old], [new]).replace("%r0", "%a")


def mlp(grid, ins, out):
    return function(grid, ["<8x16>", "<16x32>", "<32x16>"], MLP, ["<8x16>"], ins, [out])


@pytest.mark.parametrize(
    "type, old, new, expected",
    [
        ("<10x8>", WHOLE, ROWS, []),
        ("<10x8>", ROWS, WHOLE, ["all_gather"]),
        ("<10x8>", ROWS, COLUMNS, ["all_to_all"]),
        ("<10x7>", COLUMNS, ROWS, ["all_to_all"]),
        ("<3x8>", ROWS, WHOLE, ["all_gather"]),
        ("<12x8>", "[[0]] sharded_dims_offsets = [0, 1, 3, 6, 12]", WHOLE, ["all_gather"]),
        ("<12x8>", "[[0]] sharded_dims_offsets = [0, 1, 3, 6, 12]", ROWS, ["all_gather"]),
        ("<12x8>", "[[0]] sharded_dims_offsets = [0, 2, 6, 10, 12]", ROWS, ["update_halo"]),
        ("<16x8>", ROWS, "[[0]] halo_sizes = [1, 2]", ["update_halo"]),
        ("<16x8>", COLUMNS, "[[], [0]] halo_sizes = [1, 2]", ["update_halo"]),
        ("<16x8>", "[[0]] halo_sizes = [1, 2]", ROWS, []),
        ("<16x8>", "[[0]] halo_sizes = [1, 2]", WHOLE, ["all_gather"]),
        ("<?x8>", ROWS, COLUMNS, ["all_to_all"]),
    ],
)
def test_a_reshard(type, old, new, expected):
    assert collectives(partitioned(moved(type, old, new), "shard-partition")) == expected


def test_every_reshard_on_two_axes_leaves_each_device_its_tile():
    orders = [p for n in range(3) for p in itertools.permutations(range(2), n)]
    splits, whole = (
        [[list(p[:c]), list(p[c:])] for p in orders for c in range(len(p) + 1)],
        np.arange(36.0).reshape(6, 6),
    )

    def tiles(split):
        sharding = sw.Sharding.parse(", ".join("*".join("xy"[a] for a in axes) or "_" for axes in split), "x=2, y=3")
        return np.stack([whole[sharding.tile(whole.shape, device)] for device in range(6)])

    for old, new in itertools.permutations(splits, 2):
        lowered = opt(moved("<6x6>", str(old), str(new), "2x3"), "shard-partition")
        np.testing.assert_array_equal(run(lowered, tiles(old), per_device=True)[0], tiles(new))
        assert "tensor." not in lowered


def test_halos_hold_the_neighbours_elements_and_their_corners():
    lowered = opt(moved("<4x6>", "[[0], [1]]", "[[0], [1]] halo_sizes = [1, 1, 2, 1]", "2x2"), BOTH)
    whole, corners = np.arange(1.0, 25).reshape(4, 6), [(i, j) for i in (0, 2) for j in (0, 3)]
    (got,) = run(lowered, [whole[i : i + 2, j : j + 3] for i, j in corners], per_device=True)
    np.testing.assert_array_equal(got, [np.pad(whole, [(1, 1), (2, 1)])[i : i + 4, j : j + 6] for i, j in corners])


@pytest.mark.parametrize("split", [ROWS, "[[0]] sharded_dims_offsets = [0, 1, 1, 6, 10]"])
def test_uneven_rows_stay_where_they_are(split):
    lowered = partitioned(function("4", ["<10x8>"], "%r0 = tosa.abs %a : (<10x8>) -> <10x8>", ["<10x8>"], [split]))
    assert "(tensor<?x8xf32>) -> tensor<?x8xf32>" in lowered and not collectives(lowered)


@pytest.mark.parametrize(
    "image, result, expected",
    [
        ("[[], [0]]", "[[], [0]]", ["update_halo"]),
        ("[[], [0]] halo_sizes = [1, 1]", "[[], [0]]", ["update_halo"]),
        (ROWS, ROWS, []),
        (WHOLE, WHOLE, []),
    ],
)
def test_a_convolution(image, result, expected):
    text = function("2", ["<2x18x18x4>", "<3x3x4x8>", "<2x16x16x8>"], CONV, ["<2x16x16x8>"], [image, WHOLE, result])
    assert collectives(partitioned(text)) == expected


@pytest.mark.parametrize(
    "grid, ins, out, expected",
    [
        ("4", [ROWS, WHOLE, WHOLE], ROWS, []),
        ("4", [WHOLE, COLUMNS, ROWS], WHOLE, ["all_reduce"]),
        ("2x4", [ROWS, "[[], [1]]", "[[1]]"], ROWS, ["all_reduce"]),
        ("4", [ROWS, ROWS, ROWS], ROWS, ["all_gather", "all_gather"]),
        ("4", [COLUMNS, ROWS, COLUMNS], COLUMNS, ["all_reduce"]),
    ],
)
def test_an_mlp(grid, ins, out, expected):
    lowered = partitioned(mlp(grid, ins, out))
    assert collectives(lowered) == expected and "arith.select" not in lowered


@pytest.mark.parametrize("order", ["forward", "backward", "forward-backward", "backward-forward"])
def test_annotations_that_are_written_lead_to_the_same_collectives(order):
    text, passes = (
        mlp("2x4", ["[[0], [1]]", "[[0], [1]]", "[[1], [0]]"], "[[0], [1]]"),
        f"sharding-propagation{{traversal={order}}}",
    )
    annotated = opt(text, passes)
    assert opt(annotated, passes) == annotated
    assert sorted(collectives(partitioned(annotated, "shard-partition"))) == sorted(
        collectives(partitioned(text, f"{passes},shard-partition"))
    )


def test_the_search_splits_what_propagation_leaves_whole():
    text = mlp("4", [WHOLE, WHOLE, WHOLE], WHOLE)
    assert not collectives(partitioned(text))
    assert collectives(partitioned(text, "shard-plan,shard-partition"))[0] == "all_slice"


def test_a_split_contraction_is_reduced_into_its_users_sharding():
    body = "%r0 = tosa.matmul %a, %b, %c, %c : (<1x8x8>, <1x8x8>, <1>, <1>) -> <1x8x8>"
    text = function("2", ["<1x8x8>", "<1x8x8>", "<1>"], body, ["<1x8x8>"], ["[[], [], [0]]", COLUMNS], [COLUMNS])
    assert collectives(partitioned(text, "sharding-propagation{traversal=forward},shard-partition")) == [
        "reduce_scatter"
    ]


def test_a_grid_of_dynamic_extent():
    lowered = partitioned(mlp("?", [WHOLE, COLUMNS, ROWS], WHOLE), extents=[4])
    assert "tensor<16x?xf32>" in lowered and collectives(lowered) == ["all_reduce"]


def test_dynamic_pieces_that_differ_are_refused_when_they_run():
    with pytest.raises(sw.ShardingError, match=r"in.mlir:\d+:\d+: shard.all_gather: it needs equal pieces"):
        run(opt(moved("<?x8>", ROWS, WHOLE), BOTH), dynamic=10)


def stepped(op, type):
    """Three ops whose operands and results all have halos."""
    lines = ["%h = shard.sharding @g split_axes = [[0]] halo_sizes = [2, 1] : !shard.sharding"]
    for i, x in enumerate(["%a", "%y0", "%y1"]):
        lines += [f"%x{i} = shard.shard {x} to %h annotate_for_users : {type}", f"%y{i} = {op.replace('%x', f'%x{i}')}"]
    return function("4", [type, "<1x4>"], "\n".join([*lines, f"%r0 = shard.shard %y2 to %h : {type}"]), [type])


@pytest.mark.parametrize(
    "op, type, exchanges",
    [
        ("arith.addf %x, %x : <16x4>", "<16x4>", 1),
        ("tosa.add %x, %b : (<10x4>, <1x4>) -> <10x4>", "<10x4>", 1),
        ("arith.addf %x, %a : <16x4>", "<16x4>", 4),
        ("arith.divui %x, %x : <16x4xi32>", "<16x4xi32>", 4),
    ],
)
def test_elementwise_ops_keep_halos_fresh_without_an_exchange(op, type, exchanges):
    text = stepped(op, type)
    lowered = partitioned(text)
    assert collectives(lowered) == ["update_halo"] * exchanges and lowered.count(op.split()[0]) == 3
    if type == "<16x4>":
        x = np.arange(64, dtype="f4").reshape(16, 4)
        (tiles,), (whole,) = run(lowered, x.reshape(4, 4, 4), [x[:1]] * 4, per_device=True), run(text, x, x[:1])
        np.testing.assert_array_equal(tiles[1:3], [whole[2:9], whole[6:13]])


def test_an_assertion_is_kept():
    body = '%t = arith.constant true\ncf.assert %t, "sizes differ"\n%r0 = arith.negf %a : <8x4>'
    lowered = partitioned(function("4", ["<8x4>"], body, ["<8x4>"], [ROWS]))
    with pytest.raises(sw.ShardingError, match=r"in.mlir:\d+:\d+: cf.assert: it fails, and says 'sizes differ'"):
        run(lowered.replace("true", "false"))


OLDER = """mesh.mesh @m(shape = 2x2)
func.func @f(%a: <4x6>) -> (<4x6>, <4x6>) {
  %p = mesh.sharding @m split_axes = [[0]] partial = sum[1] : !mesh.sharding
  %s = mesh.sharding @m split_axes = [[0], [1]] : !mesh.sharding
  %0 = mesh.shard %a to %p : <4x6>
  %1 = mesh.shard %0 to %s annotate_for_users : <4x6>
  %2 = mesh.shard %1 to %p annotate_for_users : <4x6>
  return %1, %2 : <4x6>, <4x6>
}"""


def test_partial_shardings_in_the_mesh_spelling():
    lowered = partitioned(OLDER, "mesh-spmdization")
    assert "mesh.reduce_scatter %arg0 on @m mesh_axes = [1] scatter_axis = 1" in lowered and "shard." not in lowered
    assert opt(opt(OLDER, generic=True)) == opt(OLDER) and "partial = sum [1]" in opt(OLDER)
    with pytest.raises(sw.ShardingError, match=r"in.mlir:3:8: LLVM 22 has no partial"):
        opt(OLDER, spelling="shard")


@needs_mlir_opt
def test_the_boundary_survives_mlir_opt():
    text = moved("<10x8>", "[[0]] halo_sizes = [1, 2]", "[[], [0]] sharded_dims_offsets = [0, 1, 1, 5, 8]")
    empty = moved("<4x2>", WHOLE, "[[0]] sharded_dims_offsets = [0, 4, 4, 4, 4]").replace(WHOLE, COLUMNS)
    for source, lowered in (
        (text, opt(text, BOTH)),
        (empty, opt(empty, BOTH)),
        (OLDER, opt(OLDER, BOTH, spelling="shard")),
    ):
        np.testing.assert_array_equal(run(mlir_opt(lowered, "--canonicalize", "--cse")), run(source))


def two_grids(body):
    text = function(
        "2",
        ["<4x6>", "<6>"],
        f"%h = shard.sharding @h split_axes = [[0]] : !shard.sharding\n{body}",
        ["<4x6>", "<6>"],
        [ROWS],
    )
    return "shard.grid @h(shape = 3)\n" + text


def test_two_grids_that_share_no_tensor():
    lowered = partitioned(two_grids("%r0 = arith.negf %a : <4x6>\n%r1 = shard.shard %b to %h : <6>"))
    assert "%arg0: tensor<2x6xf32>" in lowered and "%arg1: tensor<2xf32>" in lowered


@pytest.mark.parametrize(
    "text, message",
    [
        (
            two_grids("%r0 = shard.shard %a to %h annotate_for_users : <4x6>\n%r1 = arith.negf %b : <6>"),
            r"7:7: this moves a tensor between @h and @g",
        ),
        (
            function(
                "2",
                ["<4>"],
                """%r0 = linalg.map ins(%a : <4>) outs(%a : <4>) (%x: f32, %y: f32) {
                %t = shard.shard %a to %a_s : <4>
                linalg.yield %x : f32 }""",
                ["<4>"],
                [ROWS],
            ),
            r"6:22: shard.shard is inside linalg.map",
        ),
        (
            function("2", ["<4>"], "%r0 = shard.all_reduce %a on @g : <4> -> <4>", ["<4>"], [ROWS]),
            "partitioned already",
        ),
        (function("2", ["<4>"], "%r0 = call @f(%a) : (<4>) -> <4>", ["<4>"], [ROWS]), "calls itself"),
        (moved("<8>", ROWS, "[[0]] halo_sizes = [3, 0]"), "a halo of 3 is wider than a tile of 2"),
    ],
)
def test_what_cannot_be_expressed_is_refused(text, message):
    with pytest.raises(sw.ShardingError, match=message):
        opt(text, BOTH)


def test_an_op_without_a_rule_is_gathered_with_a_warning():
    body = """%s = tosa.const_shape {values = dense<[2, 1]> : <2xindex>} : () -> !tosa.shape<2>
    %r0 = tosa.tile %a, %s : (<4x2>, !tosa.shape<2>) -> <8x2>"""
    text, warnings = function("2", ["<4x2>"], body, ["<8x2>"], [ROWS]), []
    lowered = opt(text, BOTH, warnings.append)
    assert collectives(lowered) == ["all_gather"] and "in.mlir:6:11: tosa.tile has no rule" in warnings[0]
    np.testing.assert_array_equal(run(lowered), run(text))


def test_simplifying():
    body = """%x = shard.all_slice %a on @g grid_axes = [0, 1] slice_axis = 0 : <16> -> <4>
    %y = arith.mulf %x, %x : <4>
    %p = shard.all_reduce %x on @g grid_axes = [0] : <4> -> <4>
    %q = shard.all_reduce %y on @g grid_axes = [0] : <4> -> <4>
    %s = arith.addf %p, %q : <4>
    %t = shard.all_reduce %s on @g grid_axes = [1] : <4> -> <4>
    %r0 = shard.all_gather %t on @g grid_axes = [2] gather_axis = 0 : <4> -> <4>
    %u = shard.all_reduce %x on @g grid_axes = [0] reduction = max : <4> -> <4>
    %v = shard.all_reduce %y on @g grid_axes = [0] reduction = max : <4> -> <4>
    %r1 = arith.addf %u, %v : <4>
    %r2 = shard.grid_shape @g axes = [1] : index"""
    lowered = partitioned(function("2x2x1", ["<16>"], body, ["<4>", "<4>", "index"]), "shard-simplify")
    assert collectives(lowered) == ["all_slice", "all_reduce", "all_reduce", "all_reduce"]
    assert "grid_axes = [0, 1] :" in lowered and "grid_shape" not in lowered
