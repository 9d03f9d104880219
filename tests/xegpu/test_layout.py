import random
from xml.etree import ElementTree

import numpy as np
import pytest

import shardwright as sw
from shardwright.tiles import Layout, Owner
from shardwright.xegpu import draw


def test_round_robin_shared_blocks_order_and_slices():
    def subgroups(text, shape):
        layout = Layout.parse(text)
        return ["".join(str(o.subgroup) for o in layout.owners(at, shape)) for at in np.ndindex(*shape)]

    assert subgroups("sg_layout = [2], sg_data = [2]", (8,)) == list("00110011")
    assert subgroups("sg_layout = [4], sg_data = [1]", (2,)) == ["02", "13"]
    assert subgroups("sg_layout = [2, 3]", (2, 3)) == list("012345")
    assert subgroups("sg_layout = [2, 3], order = [0, 1]", (2, 3)) == list("024135")
    assert subgroups("#xegpu.slice<#xegpu.layout<sg_layout = [2, 3]>, dims = [0]>", (3,)) == ["03", "14", "25"]


def test_owners_and_held_agree_with_each_other_and_with_the_formula():
    rng = random.Random(0)
    for _ in range(20):
        lanes, data = rng.choice([(1, 4), (2, 2), (4, 1)]), rng.choices([1, 2], k=2)
        layout = Layout((2, 1), (8, 16), rng.choice([(), (8, 8)]), lanes, data)
        assert Layout.parse(str(layout)) == eval(repr(layout)) == layout
        for at in (tuple(rng.randrange(n) for n in (32, 16)) for _ in range(5)):
            (owner,) = layout.owners(at, (32, 16))
            assert layout.held((32, 16), owner.subgroup, owner.lane)[owner.slot] == at
            assert owner[:2] == (at[0] // 8 % 2, at[0] // data[0] % lanes[0] * lanes[1] + at[1] // data[1] % lanes[1])


def test_the_two_spellings():
    older = "#xegpu.sg_map<wi_layout = [1, 16], wi_data = [2, 1]>"
    assert str(Layout.parse(older)) == "#xegpu.layout<lane_layout = [1, 16], lane_data = [2, 1]>"
    assert Layout.parse(older).to_sg_map() == older
    assert Layout.parse(Layout(lane_layout=(16,)).to_sg_map()).held((32,), lane=3) == [(3,), (19,)]
    with pytest.raises(sw.ShardingError, match="An sg_map cannot say"):
        Layout((2, 2)).to_sg_map()


def test_an_element_is_followed_from_the_whole_tensor():
    layout, sharding = Layout((2, 1), (8, 16), (), (1, 16)), sw.Sharding.parse("x, _", "x=2, y=2; devices 3 2 1 0")
    found = layout.follow((45 + 16 + 10, 21), (90, 32), sharding, (16, 16))
    assert found == [Owner(subgroup=1, lane=5, slot=2, device=device, tile=(1, 1)) for device in (1, 0)]


def test_pictures():
    rows = draw.picture(Layout.parse("sg_layout = [2, 2], sg_data = [1, 4], lane_layout = [1, 2]"), (2, 4), "subgroup")
    assert draw.as_text(rows).plain.split() == ["0+"] * 4 + ["2+"] * 4
    cells = list(ElementTree.fromstring(draw.as_svg(rows)))
    assert len(cells) == 8 and cells[7][0].text == "[1, 3]: subgroup 2, lane 1, slot 1"
    assert cells[0][1].get("fill") == cells[3][1].get("fill") != cells[4][1].get("fill")
