"""Two things that can compute different results never share a key."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.api import cache
from shardwright.core.ir import Type, Value
from shardwright.stablehlo.builder import StableHloBuilder
from tests.support import assert_same, mesh_of, numbers, split

SCALAR = Type((), "f32")


def picking(swapped=False, outside=None):
    """An op whose region has a branch, which returns one of the region's arguments or a value from outside."""

    def body(b, x, y):
        first, second = (y, x) if swapped else (x, y)
        return b.case(b.convert(x, "i32"), [lambda _: [first], lambda _: [outside or second]])

    b = StableHloBuilder()
    b.emit("stablehlo.map", [Value(SCALAR)] * 2, [SCALAR], (), [b.region([SCALAR] * 2, body)])
    return b.ops[-1].signature()


def test_a_signature_says_which_values_a_nested_region_uses():
    assert picking() == picking()
    assert len({picking(), picking(True), picking(outside=Value(SCALAR)), picking(outside=Value(SCALAR))}) == 4


def test_shard_maps_that_differ_inside_a_branch():
    def mapped(branch):
        def body(a, b):
            return lax.cond(a[0, 0] < 9, branch, jnp.multiply, a, b)

        return jax.shard_map(body, mesh=mesh_of(x=8), in_specs=P("x"), out_specs=P("x"))

    a, b = numbers(8, 4), numbers(8, 4, seed=1)
    step = split(lambda a, b: [mapped(lambda a, b: a - b)(a, b), mapped(lambda a, b: b - a)(a, b)])
    assert_same(step(a, b), [a - b, b - a])


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_draws_that_differ_in_their_second_result(kind):
    def draws(key):
        return [jax.random.bits(key, *how) for how in (((8,), "u4"), ((24,), "u4"), ((8,), "u1"))]

    key = jax.random.key(0, impl=kind)
    assert_same(split(draws, in_shardings=None)(key), jax.jit(draws)(key))


def test_attributes_that_python_takes_for_equal():
    call = "stablehlo.custom_call @Qr(%x) {{mode = {}}} : (tensor<8x4x4xf32>) -> tensor<8x4x4xf32>"
    text = f"""func.func @main(%x: tensor<8x4x4xf32>) -> (tensor<8x4x4xf32>, tensor<8x4x4xf32>) {{
      %a = {call.format("true")}
      %b = {call.format("1 : i64")}
      return %a, %b : tensor<8x4x4xf32>, tensor<8x4x4xf32>
    }}"""
    written = sw.partition(text, mesh={"x": 2}).stablehlo()
    assert "mode = true" in written and "mode = 1 : i64" in written


def test_an_entry_that_another_release_cached_opens_but_is_not_used(tmp_path, monkeypatch):
    text = jax.jit(jnp.negative).lower(numbers(8)).as_text()

    def entries():
        sw.partition(text, mesh={"x": 2}, cache=tmp_path)
        return list(tmp_path.iterdir())

    with monkeypatch.context() as patch:
        patch.setattr(cache, "_code", lambda: ("another release",))
        (old,) = entries()
    assert len(entries()) == len(entries()) == 2
    np.testing.assert_array_equal(sw.load(old).run(numbers(8))[0], -numbers(8))
