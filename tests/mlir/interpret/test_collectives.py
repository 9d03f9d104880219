"""Every op of the Shard dialect on a 2x3 grid, where device d starts with the row [10d, 10d + 1, ..., 10d + 5]."""

import numpy as np
import pytest

import shardwright as sw
from shardwright.mlir.dialects.shard import AS_MESH
from tests.support.mlir import CHUNK_MARKER, function, mlir_opt, needs_mlir_opt, opt, run

X = (10 * np.arange(6)[:, None] + np.arange(6)).astype("i4")
GRID = X.reshape(2, 3, 6)
ON = "%a on @g grid_axes = [1]"
ROOTED = np.array([0, 0, 1])[:, None]  # keeps what the last device of each row gets
BLOCKS = X.reshape(2, 3, 3, 2)  # each device's row, cut into one piece for each device of its group
# Each op, and what it gives to each device of the grid.
OPS = {
    "all_gather %a on @g grid_axes = [1, 0] gather_axis = 0 : <6xi32> -> <36xi32>": GRID.transpose(1, 0, 2).ravel(),
    f"all_reduce {ON} : <6xi32> -> <6xi64>": GRID.sum(1, keepdims=True),
    f"all_reduce {ON} reduction = bitwise_xor : <6xi32> -> <6xi32>": np.bitwise_xor.reduce(GRID, 1, keepdims=True),
    f"all_reduce {ON} reduction = average : <6xi32> -> <6>": GRID.mean(1, keepdims=True),
    f"all_slice {ON} slice_axis = 0 : <6xi32> -> <2xi32>": np.einsum("ijjk->ijk", BLOCKS),
    f"all_to_all {ON} split_axis = 0 concat_axis = 0 : <6xi32> -> <6xi32>": BLOCKS.swapaxes(1, 2).reshape(2, 3, 6),
    f"reduce_scatter {ON} reduction = max scatter_axis = 0 : <6xi32> -> <2xi32>": GRID.max(1).reshape(2, 3, 2),
    f"broadcast {ON} root = [%two] : (<6xi32>, index) -> <6xi32>": GRID[:, 2:],
    f"gather {ON} gather_axis = 0 root = [2] : (<6xi32>) -> <18xi32>": GRID.reshape(2, 1, 18) * ROOTED,
    f"reduce {ON} reduction = min root = [2] : (<6xi32>) -> <6xi32>": GRID[:, :1] * ROOTED,
    f"scatter {ON} scatter_axis = 0 root = [1] : (<6xi32>) -> <2xi32>": GRID[:, 1].reshape(2, 3, 2),
    f"shift {ON} shift_axis = 1 offset = 1 rotate : <6xi32> -> <6xi32>": np.roll(GRID, 1, 1),
    f"shift {ON} shift_axis = 1 offset = -2 : <6xi32> -> <6xi32>": GRID[:, 2:] * ROOTED[::-1],
    "update_halo %a on @g split_axes = [[0]] halo_sizes = [1, 2] : <6xi32>": np.stack(
        [np.hstack([GRID[0, :, :4], GRID[1, :, 1:3]]), np.hstack([GRID[0, :, 3:4], GRID[1, :, 1:]])]
    ),
}
TEXTS = {
    op: function("2x3", ["<6xi32>"], f"%two = arith.constant 2 : index\n%r0 = shard.{op}", [op.split()[-1]])
    for op in OPS
}
QUERIES = function(
    "2x3",
    ["<10>"],
    """%i, %r0 = shard.process_multi_index on @g : index, index
    %r1 = shard.process_linear_index on @g : index
    %r2 = shard.grid_shape @g axes = [1] : index
    %r3, %r4 = shard.neighbors_linear_indices on @g[%i, %r0] split_axes = [1] : index, index
    %s = shard.sharding @g split_axes = [[1]] : !shard.sharding
    %t = shard.shard %a to %s : <10>
    %u = shard.get_sharding %t : <10> -> !shard.sharding
    %r5 = shard.shard_shape dims = [10] sharding = %u device = [%i, %r0] : index""",
    ["index"] * 6,
)
MAIL = function(
    "2x3",
    ["<6xi32>"],
    """%i = shard.process_multi_index on @g axes = [0] : index
    %first = arith.index_cast %i : index to i1
    %r0 = scf.if %first -> <6xi32> {
      %x = shard.send %a on @g grid_axes = [0] destination = [0] : (<6xi32>) -> <6xi32>
      scf.yield %x : <6xi32>
    } else {
      %x = shard.recv %a on @g grid_axes = [0] source = [1] : (<6xi32>) -> <6xi32>
      scf.yield %x : <6xi32>
    }""",
    ["<6xi32>"],
)


@pytest.mark.parametrize("op", OPS)
def test_a_collective(op):
    (got,) = run(TEXTS[op], X, per_device=True)
    np.testing.assert_array_equal(got.reshape(2, 3, -1), np.broadcast_to(OPS[op], (2, 3, got.shape[1])))


def test_queries():
    got = [row.tolist() for row in run(QUERIES, np.zeros((6, 10), "f4"), per_device=True)]
    assert got == [[0, 1, 2] * 2, list(range(6)), [3] * 6, [-1, 0, 1, -1, 3, 4], [1, 2, -1, 4, 5, -1], [3, 3, 4] * 2]


@pytest.mark.parametrize(
    "op",
    [
        "mesh.shard_shape 10 %s %i : index",
        '"mesh.shard_shape"(%s, %i) <{shape = array<i64: 10>}> : (!mesh.sharding, index) -> index',
    ],
)
def test_llvm_20_asks_for_a_tiles_shape_by_the_devices_number(op):
    body = "%s = mesh.sharding @g split_axes = [[1]] : !mesh.sharding\n%i = mesh.process_linear_index on @g : index"
    text = opt(function("2x3", [], f"{body}\n%r0 = {op}", ["index"]).replace("shard.grid", "mesh.mesh"), generic=True)
    assert "mesh.shard_shape 10 %0 %1" in text and run(text, per_device=True)[0].tolist() == [3, 3, 4] * 2
    with pytest.raises(sw.ShardingError, match="this form is LLVM 20's"):
        opt(text, spelling="shard")


def test_send_and_recv_in_different_branches():
    np.testing.assert_array_equal(run(MAIL, X, per_device=True)[0], [*GRID[1], *GRID[1]])
    np.testing.assert_array_equal(run(MAIL.replace("source = [1]", ""), X, per_device=True)[0], [*GRID[1], *GRID[1]])
    with pytest.raises(sw.ShardingError, match=r"in.mlir:9:12: device 0 waits at shard.recv for devices that never"):
        run(MAIL.replace("source = [1]", "source = [0]"), X, per_device=True)


def test_halos_of_a_memref_change_in_place():
    body = """%r0 = memref.alloc() : memref<6xi32>
    memref.copy %a, %r0 : memref<6xi32> to memref<6xi32>
    %h = shard.update_halo %r0 on @g split_axes = [[0]] halo_sizes = [1, 2] : memref<6xi32>"""
    (got,) = run(function("2x3", ["memref<6xi32>"], body, ["memref<6xi32>"]), X, per_device=True)
    np.testing.assert_array_equal(got.reshape(2, 3, 6), list(OPS.values())[-1])


def test_replicas_that_disagree_are_refused():
    text = TEXTS[f"all_slice {ON} slice_axis = 0 : <6xi32> -> <2xi32>"]
    claimed = text.replace("-> (<2xi32>)", "-> (<2xi32> {shardwright.grid = @g, shardwright.type = <2xi32>})")
    with pytest.raises(sw.ShardingError, match="hold the same part of a result, with different values"):
        run(claimed, X[0])


@needs_mlir_opt
def test_all_22_ops_in_both_forms_and_both_spellings():
    texts = [*TEXTS.values(), QUERIES, MAIL]
    assert len(AS_MESH) == 22 and all(f"{name} " in "".join(texts) for name in AS_MESH)
    expected = mlir_opt(CHUNK_MARKER.join(texts), "--split-input-file")
    for spelling in ("shard", "mesh"):
        for generic in (False, True):
            written = [opt(text, spelling=spelling, generic=generic) for text in texts]
            read_back = [opt(text, spelling="shard", generic=generic) for text in written]
            assert mlir_opt(CHUNK_MARKER.join(read_back), "--split-input-file") == expected
