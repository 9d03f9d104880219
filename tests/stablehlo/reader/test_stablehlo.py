import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.stablehlo.reader.parse import bytecode, parse
from tests.support import SLOW_LINKS, SPLITTING, assert_same, kinds, mesh_of, numbers
from tests.support.forced import on_one_device

x = numbers(8, 8)
T = "tensor<8x8xf32>"
MATMUL = f"""module @model {{
  func.func @main(%a: {T}, %b: {T}) -> {T} {{
    // größe
    %c = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : ({T}, {T}) -> {T}
    return %c : {T}
  }}
}}
"""


def partition(module, **options):
    return sw.partition(module, **{"mesh": {"x": 4}, "hardware": SLOW_LINKS, **options})


def test_text_bytecode_and_portable_artifacts_give_one_plan():
    artifact = jax.export.export(jax.jit(jnp.matmul))(x, x).mlir_module_serialized
    for module in (
        MATMUL,
        MATMUL.encode(),
        bytecode(MATMUL),
        artifact,
        ("\ufeff" + MATMUL.replace("\n", "\r\n")).encode(),
    ):
        plan = partition(module, in_shardings=[P(None, "x"), P("x")], out_shardings=P("x"))
        assert kinds(plan) == ["reduce_scatter"]
        assert_same(plan.run(x, x), [x @ x])


def test_what_is_written_verifies_and_keeps_source_lines():
    plan = partition(MATMUL, in_shardings=[P(None, "x"), P("x")], out_shardings=P("x"), name='my "model".mlir')
    module = parse(plan.stablehlo(), "out")
    assert module.operation.verify()
    assert str(module.body.operations[0].type) == "(tensor<8x2xf32>, tensor<2x8xf32>) -> tensor<2x8xf32>"
    assert 'my \\22model\\22.mlir":4' in plan.stablehlo()
    assert str(plan.collectives[0].source) == 'my "model".mlir:4'


def test_the_modules_own_mesh_and_annotations_hold():
    mesh = mesh_of(x=4, y=2)
    rows, columns = NamedSharding(mesh, P("x")), NamedSharding(mesh, P(None, "x"))
    fn = jax.jit(lambda a: lax.with_sharding_constraint(a * 2, columns) + 1, in_shardings=rows, out_shardings=rows)
    plan = sw.partition(fn.lower(x).as_text(debug_info=True), hardware=SLOW_LINKS)
    assert (str(plan.mesh), plan.in_shardings, plan.out_shardings) == ("x=4, y=2", (rows,), (rows,))
    assert kinds(plan) == ["all_to_all"] * 2
    assert plan.collectives[0].source.file == __file__
    assert_same(plan.run(x), [x * 2 + 1])


def test_sub_axes_and_open_dimensions_are_read():
    text = f"""sdy.mesh @m = <["x"=4, "y"=2]>
    func.func @main(%a: {T} {{sdy.sharding = #sdy.sharding<@m, [{{"x":(1)2}}, {{"y"}}]>}}) -> {T} {{
      %b = sdy.sharding_constraint %a <@m, [{{"x":(1)2, ?}}, {{?}}], replicated={{"y"}}> : {T}
      return %b : {T}
    }}"""
    plan = sw.partition(text, hardware=SLOW_LINKS)
    assert str(plan.in_shardings[0]) == "x:(1)2, y"
    assert plan.collectives
    assert_same(plan.run(x), [x])


def test_tuples_tokens_ifs_and_composites():
    text = f"""
    func.func private @twice(%a: {T}) -> {T} {{
      %b = stablehlo.add %a, %a : {T}
      return %b : {T}
    }}
    func.func @main(%a: {T}, %p: tensor<i1>) -> {T} {{
      %token = stablehlo.after_all : !stablehlo.token
      %pair = stablehlo.tuple %a, %token : tuple<{T}, !stablehlo.token>
      %out = "stablehlo.if"(%p) ({{
        stablehlo.return %a : {T}
      }}, {{
        %first = stablehlo.get_tuple_element %pair[0] : (tuple<{T}, !stablehlo.token>) -> {T}
        %b = stablehlo.composite "my.twice" %first {{decomposition = @twice}} : ({T}) -> {T}
        stablehlo.return %b : {T}
      }}) : (tensor<i1>) -> {T}
      %kept:2 = stablehlo.optimization_barrier %out, %token : {T}, !stablehlo.token
      return %kept#0 : {T}
    }}"""
    plan = partition(text, in_shardings=[P("x"), P()], out_shardings=P("x"), hardware=SPLITTING, strict=True)
    assert kinds(plan) == []
    for flag in (np.True_, np.False_):
        assert_same(plan.run(x, flag), on_one_device(text, [x, flag]))


def test_literals_keep_every_bit():
    def fn(a):
        return (
            a[0, :4] * 0 + np.float32([-0.0, np.nan, np.inf, 1e-30]),
            1 / jnp.pad(a, 1, constant_values=-0.0),
            a * (2 - 3j),
        )

    plan = partition(jax.jit(fn).lower(x).as_text(), in_shardings=P("x"), out_shardings=P())
    assert_same(plan.run(x), jax.jit(fn)(x))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (MATMUL.replace("dot_general", "dot_generall"), r"<module>:4:\d+: .*dot_generall"),
        (MATMUL.replace("[1] x", "[5] x"), r"<module>:4:\d+"),
        (MATMUL.replace("8x8x", "?x8x"), "dynamic shape"),
        (MATMUL.replace("func.func @main", "func.func private @other"), "no function named main"),
        ("", "no function named main"),
        (b"\xff\xfe\x00", "neither UTF-8 text nor MLIR bytecode"),
        (bytecode(MATMUL)[:60], "<module>"),
        ("func.func @main() { func.call @main() : () -> ()\n return }", "calls itself"),
        (jnp.matmul, "use sw.jit"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_modules_are_refused(module, message):
    with pytest.raises(sw.ShardingError, match=message):
        partition(module)


def test_a_partitioned_module_is_refused():
    once = partition(MATMUL, in_shardings=[P(None, "x"), P("x")], out_shardings=P("x")).stablehlo()
    with pytest.raises(sw.ShardingError, match="partitioned already"):
        partition(once)


def test_run_checks_its_arguments():
    plan = partition(MATMUL)
    with pytest.raises(sw.ShardingError, match="takes 2 arrays and got 1"):
        plan.run(x)
    with pytest.raises(sw.ShardingError, match=r"Argument 1 is int32\[8, 8\], but the plan is for f32\[8,8\]"):
        plan.run(x, x.astype(np.int32))
