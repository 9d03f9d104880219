"""Every registered rule, under every option, against the op on one device."""

import jax
import pytest
from jax.extend.mlir.dialects import stablehlo

from shardwright.core.rules.registry import REGISTRY
from shardwright.stablehlo.rules.elementwise import ELEMENTWISE
from tests.support import assert_same
from tests.support.cases import CASES, elementwise
from tests.support.forced import Forced, on_one_device

# Tokens and tuples have no dimensions, and so one option. tests/stablehlo/reader covers them.
WITHOUT_DIMENSIONS = {f"stablehlo.{name}" for name in ("after_all", "create_token", "tuple", "get_tuple_element")}


def check(text, args, want=None, **axes):
    forced = Forced(text, **axes)
    assert not any(site.kind.is_fallback for site in forced.graph.sites)
    variants = [[i % len(menu) for menu in forced.menus] for i in range(max(map(len, forced.menus)))]
    want = want or on_one_device(text, args)
    for labels, got in zip(variants, forced.run(variants, args), strict=True):
        try:
            assert_same(got, want)
        except AssertionError as error:
            for site, menu, label in zip(forced.graph.sites, forced.menus, labels, strict=True):
                option = menu[label]
                error.add_note(
                    f"{site.op.name} {option.rule.strategy}: {[str(s) for s in option.operands + option.results]}"
                )
            raise


@pytest.mark.parametrize("name", CASES)
def test_every_option_gives_the_unsharded_result(name):
    check(*CASES[name](), x=2, y=3)


@pytest.mark.parametrize("name", sorted(ELEMENTWISE))
def test_every_elementwise_op(name):
    if name == "chlo.mulhi" and jax.__version_info__ < (0, 11):
        pytest.skip("this XLA cannot compile mulhi for several devices")
    if name.split(".")[1] in ("exp2", "fma", "log2") and not hasattr(stablehlo, name.split(".")[1]):
        pytest.skip("this StableHLO has no such op")
    check(*elementwise(name), x=4)


def test_the_cases_use_every_rule_and_strategy():
    names, offered, used = set(), set(), set()
    for build in CASES.values():
        forced = Forced(build()[0], x=2, y=3)
        names |= {op.name for op in forced.program.body.walk()}
        for site, menu in zip(forced.graph.sites, forced.menus, strict=True):
            offered |= {(site.op.name, rule.strategy) for rule in site.kind.rules}
            used |= {(site.op.name, option.rule.strategy) for option in menu}
    own = {name for name, maker in REGISTRY.items() if ".mlir." not in maker.__module__}
    assert "stablehlo.dot_general" in own
    assert own - ELEMENTWISE - WITHOUT_DIMENSIONS <= names
    assert offered == used
