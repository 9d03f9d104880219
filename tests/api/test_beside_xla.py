"""XLA's partitioner is held to the same promises as the plan."""

import pytest

import shardwright as sw
from shardwright.api.beside_xla import beside_xla
from tests.support import SLOW_LINKS

SPLIT = '<@m, [{"a"}, {}]>'
WHOLE = "<@m, [{}, {}]>"


def received(body, rows, takes, gives):
    """Our bytes and XLA's, for a function from %x to %y."""
    type = f"tensor<{rows}x8xf32>"
    text = f"""sdy.mesh @m = <["a"=4]>
      func.func @main(%x: {type} {{sdy.sharding = #sdy.sharding{takes}}})
          -> ({type} {{sdy.sharding = #sdy.sharding{gives}}}) {{
        {body} : {type}
        return %y : {type}
      }}"""
    both = beside_xla(sw.partition(text, hardware=SLOW_LINKS), text, "module")
    return both.shardwright.bytes, both.xla.bytes


@pytest.mark.parametrize(
    "body",
    [
        f"%y = stablehlo.negate %x {{sdy.sharding = #sdy.sharding_per_value<[{WHOLE}]>}}",
        f'%y = sdy.all_gather [{{"a"}}, {{}}] %x out_sharding={WHOLE}',
    ],
    ids=["on an op", "as a collective"],
)
def test_a_sharding_inside_the_function_holds_for_xla_too(body):
    assert received(body, 8, SPLIT, SPLIT) == (6 * 8 * 4, 6 * 8 * 4)


def test_xla_gets_an_uneven_argument_in_the_same_tiles():
    assert received("%y = stablehlo.negate %x", 7, SPLIT, WHOLE) == (6 * 8 * 4, 6 * 8 * 4)


@pytest.mark.parametrize("rows", [7, 1])
def test_the_padding_at_the_boundary_costs_xla_nothing(rows):
    _, theirs = received("%y = stablehlo.negate %x", rows, SPLIT, SPLIT)
    assert theirs == 0


def test_xla_gets_an_open_argument_as_the_plan_closed_it():
    assert received("%y = stablehlo.negate %x", 8, '<@m, [{"a", ?}, {?}]>', "<@m, [{?}, {?}]>") == (0, 0)
