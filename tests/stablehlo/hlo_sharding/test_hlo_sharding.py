"""HloSharding beside jaxlib's, and in programs."""

import math
import random
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax._src.lib import xla_client
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.xla import HloSharding
from tests.support import SLOW_LINKS, kinds, mesh_of, numbers

FORMS = """{replicated}; {maximal device=3}; {manual}; {unknown}; {unreduced}; {}; {{replicated}, {devices=[2]0,1}}
{devices=[2,2]0,2,1,3}; {devices=[2,4]<=[4,2]T(1,0)}; {devices=[8]<=[2,2,2]T(1,2,0)}; {devices=[1,1]<=[1]}
{devices=[2,1,4]<=[8] last_tile_dim_replicate}; {devices=[2,2,2]<=[8] last_tile_dims={replicated, manual}}
{devices=[1,4]<=[4] last_tile_dims={replicated}}; {unknown shard_as 3}; {devices=[2]0,1 shard_like 4}
{replicated metadata={op_name="a \\"b\\"" source_line=3}}; {manual metadata={{op_name="a"},{op_type="b"}}}
{mesh['x'=4,'y'=2], [{'x':(1)2}, {?}], unreduced={'y'}}; {mesh['x'=4,'y'=2], [{'x','y', ?}, {}]}; {mesh[], replicated}
{mesh['x'=4,'y'=2], [{'x':(2)2}], replicated={'x':(1)2}, manual={'y'}}; {mesh['x'=2], unreduced}; {mesh['x'=2], manual}
{mesh['x'=2,'y'=2], device_ids=(0,2,1,3), [{'x'}]}; {mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)), [{'x'}]}
{mesh['x'=2], [{'x'}], metadata={op_name="a"}}""".replace("\n", "; ").split("; ")


def drawn(rng):
    sizes = rng.choices([1, 2, 2, 3, 4], k=rng.randint(1, 4))
    tiles, n = rng.sample(sizes, len(sizes)), math.prod(sizes)
    order, subgroups = (
        rng.sample(range(len(sizes)), len(sizes)),
        rng.choices(["replicated", "manual", "unreduced"], k=3),
    )
    devices = rng.choice([f"<={[*sizes, 1]}T({str([*order, len(order)])[1:-1]})", str(rng.sample(range(n), n))[1:-1]])
    last = rng.choice(["", "last_tile_dim_replicate", f"last_tile_dims={{{','.join(subgroups[: len(tiles) - 1])}}}"])
    return f"{{devices={tiles}{devices} {last}}}" if n > 1 and "{}" not in last else drawn(rng)


@pytest.mark.parametrize("text", FORMS)
def test_every_form_prints_and_serialises_as_in_jaxlib(text):
    ours, theirs = HloSharding.parse(text), xla_client.HloSharding.from_string(text)
    serialised = theirs.to_proto().SerializeToString()
    assert str(ours) == str(theirs) and eval(repr(ours)) == ours
    assert HloSharding.from_proto(serialised) == ours and HloSharding.from_proto(serialised).to_proto() == serialised
    assert ours.to_proto() == serialised or b"reduction_op" in serialised


@pytest.mark.parametrize("count", [300, pytest.param(1500, marks=pytest.mark.sweep)])
def test_random_tilings_agree_with_jaxlib(count):
    rng, shorter = random.Random(0), 0
    for text in (drawn(rng) for _ in range(count)):
        ours, theirs, proto = HloSharding.parse(text), xla_client.HloSharding.from_string(text), xla_client.OpSharding()
        proto.ParseFromString(ours.to_proto())
        assert (
            ours == HloSharding.parse(str(theirs)) == HloSharding.parse(str(xla_client.HloSharding.from_proto(proto)))
        )
        shortened = "last" in text and len(str(ours)) < len(str(theirs))
        assert str(ours) == str(theirs) or shortened
        shorter += shortened
        assert HloSharding.from_proto(theirs.to_proto().SerializeToString()) == ours
        if ours.kind == "tiled" and "manual" not in text:
            assert HloSharding.from_sharding(ours.to_sharding()).tiles == ours.tiles
    assert shorter < count / 20


@pytest.mark.parametrize(
    "text, cause",
    [
        ("{devices=[2,2]0,1,1,3}", "listed twice"),
        ("{devices=[2,2]0,1}", "4 tiles need as many devices, but 2"),
        ("{devices=[2]<=[2,1]T(0,0)}", "each of 0 to 1 once"),
        ("{devices=[99999999]<=[99999999]}", "at most 1,048,576"),
        ("{devices=[2]0,1 last_tile_dims={maximal}}", "no kind of subgroup"),
        ("{devices=[2,1,1]0,1 last_tile_dims={tuple, maximal}}", "tuple is no kind of subgroup"),
        ("{maximal}", "has a device, and must"),
        ("{replicated manual}", "both replicated and manual"),
        ("{mesh['x'=4], [{'x'}, {'x'}]}", "used twice"),
        ("{mesh['x'=4], [{'x':(1)3}]}", "no part of"),
        ("{" * 5000, "column 3"),
        ("replicated", "column 1"),
    ],
)
def test_bad_text_is_refused(text, cause):
    with pytest.raises(sw.ShardingError, match=cause):
        HloSharding.parse(text)


@pytest.mark.parametrize("count", [1000, pytest.param(3000, marks=pytest.mark.sweep)])
def test_damaged_text_and_bytes_raise_nothing_but_refusals(count):
    rng, refused = random.Random(1), 0
    protos = {text: HloSharding.parse(text).to_proto() for text in FORMS}
    for text in rng.choices(FORMS, k=count):
        read, whole = rng.choice([(HloSharding.parse, text), (HloSharding.from_proto, protos[text])])
        i, j = rng.randint(0, len(whole)), rng.randint(0, len(whole))
        try:
            found = read(whole[:i] + whole[j : j + 2] + whole[i + rng.randint(0, 2) :])
        except sw.ShardingError:
            refused += 1
        else:
            assert HloSharding.from_proto(found.to_proto()) == found
    assert count / 3 < refused < count


def test_text_needs_neither_jax_nor_protobuf():
    script = """
import sys
from shardwright import xla
xla.reshape("{devices=[4]<=[4]}", (8,), (2, 4)).to_sharding()
print([name for name in ("jax", "google.protobuf") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "y"), P("z", "x"), P(("z", "x"), "y"), P(None, ("y", "x", "z"))])
def test_to_and_from_mesh_shardings(spec):
    named = NamedSharding(mesh_of(x=2, y=2, z=2), spec)
    ours = HloSharding.from_sharding(named, 2)
    assert ours == HloSharding.parse(str(named._to_xla_hlo_sharding(2)))
    assert ours.to_sharding(named.mesh, 2).to_spec() == spec


def test_sub_axes_partial_sums_and_orders_of_devices():
    assert str(HloSharding.parse("{devices=[2,4]<=[4,2]T(1,0)}").to_sharding({"x": 8})) == "x:(4)2, x:(1)4"
    partial = sw.Sharding.parse("_, y; sum x", "x=2, y=3")
    assert HloSharding.from_sharding(partial).to_sharding(partial.mesh) == partial
    odd = HloSharding.parse("{devices=[2,2]0,3,1,2}")
    assert HloSharding.from_sharding(odd.to_sharding()) == odd
    with pytest.raises(sw.ShardingError, match="No axes of the mesh x=2, y=2"):
        odd.to_sharding({"x": 2, "y": 2})


HLO = """HloModule m
ENTRY e {
  a = f32[8,8] parameter(0), sharding={devices=[2,4]<=[8]}
  b = f32[8,8] parameter(1), sharding={devices=[4,1,2]<=[2,4]T(1,0) last_tile_dim_replicate}
  c = f32[8,8] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}, sharding={devices=[2,4]<=[8]}
  d = f32[8,8] custom-call(c), custom_call_target="Sharding", sharding={devices=[2,1,4]<=[8] last_tile_dim_replicate}
  e = f32[8,8] negate(d)
  ROOT t = (f32[8,8], f32[8,8]) tuple(c, e), sharding={{devices=[2,4]<=[8]}, {devices=[2,4]<=[8]}}
}"""


@pytest.mark.parametrize("mesh", [None, {"data": 2, "model": 4}])
def test_hlo_text_is_partitioned_by_its_shardings(mesh):
    a, b = numbers(8, 8), numbers(8, 8, seed=1)
    plan = sw.partition("\ufeff" + HLO.replace("\n", "\r\n"), mesh=mesh, hardware=SLOW_LINKS, strict=True)
    np.testing.assert_array_equal(plan.run(a, b), [a @ b, -a @ b])
    assert plan.mesh.sizes == (2, 4) and kinds(plan) == ["reduce_scatter", "all_gather"]
    opened = HLO.replace('"Sharding",', '"Sharding", backend_config="unspecified_dims=[1]",')
    assert kinds(sw.partition(opened, mesh=mesh, hardware=SLOW_LINKS)) == ["reduce_scatter"]


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("{devices=[2,4]<=[8]}", "{devices=[2,1]0,0}", "m.hlo:3: Cannot read .* listed twice"),
        ("negate(d)", "negate(z)", r"m.hlo:7:\d+: cannot parse"),
        ("e = f32[8,8]", "e = f32[3]", "m.hlo"),
    ],
)
def test_bad_hlo_is_refused(old, new, cause):
    with pytest.raises(sw.ShardingError, match=cause):
        sw.partition(HLO.replace(old, new), name="m.hlo")


def test_what_jax_exports_without_shardy():
    mesh, x = mesh_of(x=4, y=2), numbers(8, 8)
    text = """func.func @main(%a: tensor<8x8xf32> {mhlo.sharding = "IN"}) -> (tensor<8x8xf32> {mhlo.sharding = "OUT"}) {
      return %a : tensor<8x8xf32> }"""
    for key, spec in (("IN", P("x", "y")), ("OUT", P("y", "x"))):
        text = text.replace(key, str(NamedSharding(mesh, spec)._to_xla_hlo_sharding(2)))
    plan = sw.partition(text, mesh=mesh)
    assert [s.spec for s in jax.tree.leaves((plan.in_shardings, plan.out_shardings))] == [P("x", "y"), P("y", "x")]
    np.testing.assert_array_equal(plan.run(x)[0], x)
