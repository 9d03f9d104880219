"""The utilities, judged by the elements that each core holds."""

import functools
import itertools
import random

import numpy as np
import pytest
from jax import lax

import shardwright as sw
from shardwright import xla
from shardwright.xla import HloSharding

ROWS, COLUMNS = (f"{{devices={t} last_tile_dim_replicate}}" for t in ("[2,1,2]<=[4]", "[1,2,2]<=[2,2]T(1,0)"))
BOTH = "{devices=[2,2]<=[4]}"
ORDERS = [p for n in range(4) for p in itertools.permutations("xyz", n)]
ALL = [
    HloSharding.from_sharding(sw.Sharding.parse(f"{'*'.join(p[:c]) or '_'}, {'*'.join(p[c:]) or '_'}", "x=2, y=2, z=3"))
    for p in ORDERS
    for c in range(len(p) + 1)
]


def held(x, sharding):
    return [set(tile.ravel().tolist()) - {0} for (tile,) in xla.split_inputs([x], [sharding], 12)]


def counted(*shape):
    return np.arange(1, np.prod(shape) + 1).reshape(shape)


@functools.cache
def held_of(shape, sharding):
    return held(counted(*shape), sharding)


def lies_within(inner, outer):
    return all(p <= q for p, q in zip(inner, outer, strict=True))


def test_merge_and_refines_follow_the_elements():
    even = (12, 12)
    odd = (5, 7)
    rng = random.Random(0)
    merged = 0
    for a, b in (rng.sample(ALL, 2) for _ in range(400)):
        shared = [p & q for p, q in zip(held_of(even, a), held_of(even, b), strict=True)]
        assert xla.refines(a, b) == (shared == held_of(even, a))
        assert xla.refines(a, b, odd) == lies_within(held_of(odd, a), held_of(odd, b))
        if found := xla.merge(a, b):
            assert held_of(even, found) == shared and not xla.is_more_specific(a, found)
            merged += 1
        else:
            assert not all(shared) or all(held_of(even, s) != shared for s in ALL)
    assert merged > 30
    assert xla.merge(ROWS, COLUMNS, minimum_tiles=8) is None
    assert str(xla.common([ROWS, "{devices=[1,4]<=[4]}", COLUMNS])) == BOTH


def test_no_element_moves_through_a_shape_op():
    x = counted(12, 12)
    exact = 0
    for s in ALL:
        before = held_of(x.shape, s)
        assert held(x.T, xla.transpose(s, (1, 0))) == held(x[::-1], xla.reverse(s, [0])) == before
        for shape in ((144,), (2, 6, 12), (12, 3, 4), (4, 36)):
            kept = held_of(shape, xla.reshape(s, x.shape, shape, exact=False))
            assert lies_within(before, kept)
            assert bool(xla.reshape(s, x.shape, shape)) == (kept == before)
            exact += kept == before
    assert exact > len(ALL)
    assert str(xla.transpose(BOTH, [1])) == "{devices=[2,2]<=[2,2]T(1,0) last_tile_dim_replicate}"


def test_gather_and_scatter():
    rows, columns = HloSharding.parse(ROWS), HloSharding.parse(COLUMNS)
    lookup = lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 6), (10, 6), (8, 1)
    assert xla.gather(*lookup, output=BOTH)[:2] == (columns, rows)
    assert xla.gather(*lookup, indices=ROWS).output == rows and xla.gather(*lookup, operand=BOTH).output == columns
    adding = lax.ScatterDimensionNumbers((1,), (0,), (0,)), (10, 6), (8, 1), (8, 6)
    assert xla.scatter(*adding, updates=BOTH) == (columns, rows, HloSharding.parse(BOTH), columns)
    assert xla.scatter(*adding, indices=ROWS).updates == rows and xla.scatter(*adding, output=BOTH).updates == columns
    with pytest.raises(sw.ShardingError, match="exactly one"):
        xla.gather(*lookup)


def test_groups_and_partial_replication():
    for s, dims in itertools.product(ALL[1:], ([0], [1], [1, 0], [])):
        assert xla.ungroup(xla.group(s, dims)) == s
    grouped = xla.group(BOTH, [1])
    assert grouped.groups == ((0, 2), (1, 3)) and str(grouped.sharding) == "{devices=[2,1]<=[2]}"
    assert (
        xla.ungroup(grouped._replace(sharding="{replicated}")) == xla.replicate(BOTH, [0]) == HloSharding.parse(COLUMNS)
    )
    manual = HloSharding.parse("{devices=[2,2]<=[4] last_tile_dims={manual}}")
    assert (
        str(xla.group(manual, [1]).sharding) == "{devices=[2]<=[2]}" and xla.ungroup(xla.group(manual, [1])) == manual
    )


def test_splitting_and_joining():
    arrays = [counted(5, 7), counted(3), np.float32(2), counted(3, 2)]
    unreduced = "{devices=[2,1,6]<=[12] last_tile_dims={unreduced}}"
    for s in ALL:
        shardings = [s, "{maximal device=1}", "{replicated}", unreduced]
        tiles, types = xla.split_inputs(arrays, shardings, 12), xla.core_types(arrays, shardings, 12)
        assert [[x.shape for x in own] for own in tiles] == [[t.shape for t in own] for own in types]
        assert [t.position for t in types[0]] == [0, 2, 3]
        for ours, theirs in zip(xla.join_outputs(tiles, shardings, arrays), arrays, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    "shardings, cause",
    [
        ([BOTH, BOTH], "2 shardings for 1 arrays"),
        (["{devices=[2,1]0,1}"], "Sharding 0: .* does not suit 4 cores"),
        (["{maximal device=4}"], "does not suit 4 cores"),
        (["{devices=[4]<=[4]}"], "is for 1 dimensions"),
        (["{manual}"], "does not say what each core holds"),
        (["{tiled}"], "Cannot read"),
    ],
)
def test_validating(shardings, cause):
    with pytest.raises(sw.ShardingError, match=cause):
        xla.validate(shardings, [counted(2, 2)], 4)
