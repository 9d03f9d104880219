"""docs/lowering.md lists all that the installed JAX can emit, and each row is true."""

import re
import sys
import warnings
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import effects
from jax.experimental.buffer_callback import buffer_callback

import shardwright as sw
from shardwright.jax_runtime import private
from tests.support import SPLITTING, kinds

PAGE = (Path(__file__).parents[2] / "docs" / "lowering.md").read_text()
IN_JAX = {
    "Custom calls": [
        r"""(?:custom_call|ffi_lowering|ffi_call|CustomCallOp)\(\s*(?:call_target_name=)?f?["']([^"'<]+)["']""",
        r"""(?:target_name|call_target)\s*=\s*\(?\s*(?:ir\.StringAttr\.get\()?f?["']([^"']+)["']""",
        r"""_wrap_with_spmd_op,\s*["'](\w+)["']""",
    ],
    "Attributes": [
        r"""attr(?:ibute)?s\[\s*["']([\w.]+)["']\s*\]\s*=""",
        r"""["'](mhlo\.[a-z_]+|sdy\.sharding(?:_rule)?)["']""",
    ],
    "Effects": [r"class (\w+)\([\w., ]*Effect\)"],
}
# The insides of kernels are opaque to us, and the others hold no lowering.
ELSEWHERE = re.compile(r"internal_test_util|mosaic/|mosaic_gpu/|pallas/(triton/lowering|ops)|jax2tf/(examples|tests)")
OF_JAX2TF = {"disabled_checks", "module", "platforms", "use_shardy_partitioner"}  # on TensorFlow's op, and not in MLIR


def rows(section, *fates):
    table = PAGE.split(f"## {section}\n")[1].split("\n## ")[0]
    found = re.findall(r"(?m)^\| (`.*?`) \| (\w+) \|", table)
    return [name for names, fate in found if not fates or fate in fates for name in re.findall(r"`(.*?)`", names)]


@cache
def source_of_jax():
    files = Path(jax.__file__).parent.rglob("*.py")
    return "\n".join(path.read_text() for path in files if not ELSEWHERE.search(path.as_posix()))


@pytest.mark.parametrize("section", IN_JAX)
def test_all_that_jax_emits_is_listed(section):
    found = {name for pattern in IN_JAX[section] for name in re.findall(pattern, source_of_jax())} - OF_JAX2TF
    assert len(found) > 20
    assert not {name for name in found if not any(fnmatchcase(name, listed) for listed in rows(section))}


def planned(target="mine", attributes="", boundary="", results=True):
    type = "tensor<8x4x4xf32>"
    call = f'stablehlo.custom_call @"{target.replace("*", "cu")}"(%x) {{{attributes}}} : ({type})'
    body = f"%y = {call} -> {type}" if results else f"{call} -> ()\n%y = stablehlo.negate %x : {type}"
    text = f"func.func @main(%x: {type} {{{boundary}}}) -> {type} {{\n{body}\nreturn %y : {type}\n}}"
    return sw.partition(text, mesh={"x": 8}, in_shardings="x", out_shardings="x", hardware=SPLITTING, platform="cuda")


@pytest.mark.parametrize("target", rows("Custom calls", "whole"))
def test_a_call_that_runs_whole_is_named_and_kept(target):
    name = target.replace("*", "cu")
    with pytest.warns(sw.FallbackWarning, match=re.escape(name)):
        plan = planned(target)
    assert name in plan.stablehlo() and kinds(plan) == ["all_gather"]


@pytest.mark.parametrize("target", rows("Custom calls", "split", "batched"))
def test_a_call_that_is_split_needs_no_collective(target):
    declared = 'mhlo.frontend_attributes = {num_batch_dims = "1"}' * (target in rows("Custom calls", "batched"))
    is_sink = target in ("dce_sink", "control_dep")
    plan = planned(target, "has_side_effect = true" if is_sink else declared, results=not is_sink)
    assert target.replace("*", "cu") in plan.stablehlo() and not kinds(plan)


@pytest.mark.parametrize("target", rows("Custom calls", "refused"))
def test_a_call_is_refused_by_name(target):
    pin = "%m = stablehlo.custom_call @Pin(%x) : (tensor<8xf32>) -> memref<8xf32>"
    make = "%m = stablehlo.custom_call @CreateBuffer() : () -> memref<8xf32>"
    unpin = "%y = stablehlo.custom_call @Unpin(%m) : (memref<8xf32>) -> tensor<8xf32>"
    if target in ("Pin", "CreateBuffer", "Unpin"):  # Unpin takes what one of the others made.
        first = make if target == "CreateBuffer" else pin
        text = (
            f"func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {{\n{first}\n{unpin}\nreturn %y : tensor<8xf32>\n}}"
        )
        with pytest.raises(sw.ShardingError, match=r"custom call (Pin|CreateBuffer) works on a pinned buffer"):
            sw.partition(text, mesh={"x": 8})
    else:
        with pytest.raises(sw.ShardingError, match=f"custom call {target} "):
            planned(target)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("function", [jnp.linalg.qr, jnp.linalg.eigh, jax.lax.linalg.lu, jnp.linalg.cholesky])
def test_jax_declares_the_batch_dimensions(function, platform):
    step = sw.jit(function, mesh={"x": 8}, in_shardings="x", out_shardings="x", hardware=SPLITTING, platform=platform)
    plan = step.plan(jax.ShapeDtypeStruct((8, 4, 4), "f4"))
    assert not plan.fallbacks and "all_gather" not in kinds(plan)


LAYOUT = "[dense<[0, 1, 2]> : tensor<3xindex>]"
VALUES = {
    "mhlo.frontend_attributes": '{tag = "kept"}',
    "backend_config": '"kept"',
    "operand_layouts": f"{LAYOUT}, result_layouts = {LAYOUT}",
    "result_layouts": f"{LAYOUT}, operand_layouts = {LAYOUT}",
    "result_tilings": f"[[dense<[4]> : tensor<1xindex>]], result_layouts = {LAYOUT}, operand_layouts = {LAYOUT}",
    "output_operand_aliases": "[#stablehlo.output_operand_alias<output_tuple_indices = [], operand_index = 0, "
    "operand_tuple_indices = []>]",
}


@pytest.mark.parametrize("name", [name.replace("*", "x") for name in rows("Attributes", "carried")])
def test_an_attribute_is_carried(name):
    with pytest.warns(sw.FallbackWarning):
        text = planned(attributes=f"{name} = {VALUES.get(name, 'true')}").stablehlo()
    assert f"{name} = {VALUES.get(name, 'true')[:8]}" in text


@pytest.mark.parametrize("name", rows("Attributes", "replaced"))
def test_an_attribute_that_describes_the_module_changes_nothing(name):
    with warnings.catch_warnings(action="error"):
        plan = planned("Qr", boundary=f"{name} = true" if "." in name else "")
    assert plan.stablehlo() == planned("Qr").stablehlo() and not plan._body.donated


def test_a_modules_memory_kinds_are_read_and_its_layouts_are_warned_of():
    assert planned("Qr", boundary='mhlo.memory_kind = "pinned_host"').in_shardings[0].memory_kind == "pinned_host"
    with pytest.warns(UserWarning, match="argument 0 has an mhlo.layout_mode"):
        planned("Qr", boundary='mhlo.layout_mode = "{0,1,2}"')


def classes_of(kind):
    """A dataclass with slots leaves an earlier class of its name behind."""
    current = [
        inner for inner in kind.__subclasses__() if vars(sys.modules[inner.__module__]).get(inner.__name__) is inner
    ]
    return {kind, *(found for inner in current for found in classes_of(inner))}


@pytest.mark.parametrize(
    "kind", sorted(classes_of(effects.Effect) - {effects.Effect}, key=str), ids=lambda k: k.__name__
)
def test_an_effect_shows_outside_a_call_unless_it_is_inner(kind):
    opaque = type(kind.__name__, (kind,), {"__hash__": object.__hash__, "__eq__": object.__eq__})
    traced = SimpleNamespace(jaxpr=SimpleNamespace(effects={object.__new__(opaque)}))
    assert bool(private.outer_effects(traced)) == (kind.__name__ not in rows("Effects", "inner"))


def test_a_buffer_callback_is_refused_by_name():
    call = buffer_callback(lambda *_: None, jax.ShapeDtypeStruct((8,), "f4"), has_side_effect=True)
    with pytest.raises(sw.ShardingError, match="buffer_callback"):
        sw.jit(call, mesh={"x": 8})(np.ones(8, "f4"))


def test_inspecting_a_sharding_is_refused_by_name():
    def inspected(x):
        jax.debug.inspect_array_sharding(x, callback=print)
        return x

    with pytest.raises(sw.ShardingError, match="inspect_array_sharding"):
        sw.jit(inspected, mesh={"x": 8})(np.ones(8, "f4"))


def test_shard_alike_may_be_called_both_around_a_loop_and_inside_it():
    shard_alike = pytest.importorskip("jax.experimental.shard_alike", reason="this JAX has no shard_alike").shard_alike

    def trip(carries, _):
        return shard_alike(carries[0] * 2, carries[1] + 1), None

    def looped(x, y):
        return jax.lax.scan(trip, shard_alike(x, y), length=3)[0]

    x = np.arange(8.0, dtype="f4")
    step = sw.jit(looped, mesh={"x": 8}, in_shardings="x", out_shardings="x")
    np.testing.assert_array_equal(step(x, x), [8 * x, x + 3])
    assert not step.plan(x, x).collectives


def test_the_members_of_a_sharding_group_get_one_sharding():
    text = """func.func @main(%x: tensor<8xf32>, %y: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
      sdy.sharding_group %x group_id=0 : tensor<8xf32>
      sdy.sharding_group %y group_id=0 : tensor<8xf32>
      return %x, %y : tensor<8xf32>, tensor<8xf32>
    }"""
    plan = sw.partition(text, mesh={"x": 8}, in_shardings=["x", None], out_shardings=["x", None], method="propagate")
    assert plan.out_shardings[1] == plan.out_shardings[0]
    np.testing.assert_array_equal(plan.run(np.zeros(8, "f4"), np.arange(8.0, dtype="f4"))[1], np.arange(8))
