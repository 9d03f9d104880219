"""What we take ops to compute, beside what mlir-opt rewrites or folds them to."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shardwright.mlir.asm.literals import constant_array, linear_coefficients
from shardwright.mlir.asm.syntax import SYNTAX
from shardwright.mlir.dialects import dump, named_linalg, tosa
from shardwright.mlir.dialects.control import symbols
from shardwright.mlir.dialects.scalars import compute, is_scalar_op
from shardwright.mlir.dialects.structured import structure_of
from tests.support.mlir import function, mlir_opt_each, needs_mlir_opt, parsed, run

pytestmark = needs_mlir_opt
REMOVED = re.compile("_transpose_|int_div")  # LLVM 22 no longer has these


def ops_of(module):
    return symbols(module)["f"].regions[0].ops


# Linalg


def named_op(name, operands, types):
    """A function whose %a, %b and %c have `types`. %d is an i32, and %e a mask."""
    result = types[-1]
    body = f"%r0 = linalg.{name} {operands} outs(%c : {result}) -> {result}"
    return function("1", [*types, "i32", "<3xi1>"], body, [result])


def contraction_or_window(name):
    letters = named_linalg.loop_letters(name)
    window = [letter.lower() for letter in letters.filter if letter.isupper()]
    is_quantized = name.endswith("_q") or "quantized" in name
    narrow, wide = ("i8", "i32") if is_quantized or "unsigned" in name else ("f16", "f32")

    def tensor(word, dtype, long=()):
        extents = [12 if letter in long else 2 + ord(letter) % 2 for letter in word]
        return "tensor<" + "x".join([*map(str, extents), dtype]) + ">"

    a = tensor(letters.input, narrow, long=window)
    b = tensor(letters.filter, narrow)
    operands = f"ins(%a, %b, %d, %d : {a}, {b}, i32, i32)" if is_quantized else f"ins(%a, %b : {a}, {b})"
    if window and not re.fullmatch(r"conv_\dd", name):
        steps = f"<{len(window)}xi64>"
        strides = [3, 2, 1][: len(window)]
        operands = f"{{strides = dense<{strides}> : {steps}, dilations = dense<2> : {steps}}} {operands}"
    return named_op(name, operands, [a, b, tensor(letters.output, wide)])


def pointwise(name):
    type = "<3xi32>" if "unsigned" in name or name == "fill" else "<3>"
    if name == "fill":
        ins = "%d : i32"
    elif name == "select":
        ins = "%e, %a, %b : <3xi1>, <3>, <3>"
    elif name == "copy" or name in named_linalg.UNARY.split():
        ins = "%a : <3>"
    else:
        ins = f"%a, %b : {type}, {type}"
    return named_op(name, f"ins({ins})", [type] * 3)


def meaning(module):
    """The last op's body as a tree, and for each loop its kind and where it indexes what. Their order is free."""
    nest = structure_of(ops_of(module)[-1])
    indices = [linear_coefficients(expr) for map in nest.maps for expr in map]
    loops = sorted((kind, [index.get(loop, 0) for index in indices]) for loop, kind in enumerate(nest.reductions))
    defining_ops = {op.result: op for op in nest.body.ops}

    def tree(value):
        op = defining_ops.get(value)
        if op and op.operands:
            return op.name, *map(tree, op.operands)
        return nest.body.args.index(value) if value in nest.body.args else "constant"

    return loops, tree(nest.body.returns[0])


def test_named_linalg_ops_have_the_maps_and_bodies_that_mlir_gives_them():
    names = [*named_linalg.CONTRACTIONS, *named_linalg.WINDOWED.split()]
    texts = [contraction_or_window(name) for name in names if not REMOVED.search(name)]
    texts += map(pointwise, named_linalg.POINTWISE.split())
    modules = [parsed(text) for text in texts]
    generalized = mlir_opt_each(texts, "--linalg-generalize-named-ops")
    from_generic_form = mlir_opt_each([dump(m, generic=True) for m in modules], "--linalg-generalize-named-ops")
    for text, module, theirs, from_generic in zip(texts, modules, generalized, from_generic_form, strict=True):
        ours = meaning(parsed(dump(module)))
        assert ours == meaning(parsed(theirs)), text
        assert from_generic == theirs or ours == meaning(parsed(from_generic)), text


# Arith and math

OPERANDS = {
    "f32": {
        "x": "[-2.5, -0.5, 0.25, 0.5, 1.5, 3.0]",
        "y": "[0.75, 2.0, -1.0, 0x7FC00000, 1.5, 2.0]",
        "z": "[1.0, 1.0, 1.0, 1.0, 2.0, 2.5]",
    },
    "i8": {"x": "[-7, 7, -8, 100, 0, -1]", "y": "[2, 3, 1, 5, 6, 4]"},
}


def scalar_ops_on_constants():
    """Yield a function for each op, and each predicate, whose operands have one type."""
    for name, syntax in SYNTAX.items():
        has_one_type = re.match(r"(\$\S+ , )?%x( ,| \?| +\{)", syntax.text) and " to " not in syntax.text
        if not (is_scalar_op(name) and re.match("arith|math.(?!fpowi)", name) and has_one_type):
            continue
        dtype = "f32" if "fastmath" in syntax.kinds else "i8"
        type = f"<6x{dtype}>"
        result = "<6xi1>" if re.search(r"cmp|\.is", name) else type
        constants = [f"%{group} = arith.constant dense<{OPERANDS[dtype][group]}> : {type}" for group in syntax.groups]
        operands = ", ".join(f"%{group}" for group in syntax.groups)
        heads = [name]
        if "predicate" in syntax.kinds:
            heads = [f"{name} {word}," for word in re.findall(r"\w+", syntax.kinds["predicate"].starts)]
        for head in heads:
            yield function("1", [], "\n".join([*constants, f"%r0 = {head} {operands} : {type}"]), [result])


def test_scalar_ops_give_what_mlir_folds_them_to():
    texts = list(scalar_ops_on_constants())
    ops, operands, expected = [], [], []
    for text, theirs in zip(texts, mlir_opt_each(texts, "--canonicalize"), strict=True):
        their_ops = ops_of(parsed(theirs))
        if len(their_ops) == 1:  # MLIR has left only a constant.
            *constants, op = ops_of(parsed(text))
            ops.append(op)
            operands.append([constant_array(constant.attr("value")) for constant in constants])
            expected.append(constant_array(their_ops[0].attr("value")))
    assert len(ops) > 60

    def compute_all(xp, operands):
        return [compute(xp, op, *args) for op, args in zip(ops, operands, strict=True)]

    # As one program, they take JAX a fraction of the time to compile.
    with jax.enable_x64(), np.errstate(all="ignore"):
        by_jax = jax.jit(lambda operands: compute_all(jnp, operands))(operands)
        by_numpy = compute_all(np, operands)
    for results in (by_jax, by_numpy):
        for op, got, want in zip(ops, results, expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-6, err_msg=f"{op.name} {op.attrs}")


# TOSA

TOSA_ATTRIBUTES = {"clamp": "{min_val = -1.0 : f32, max_val = 2.0 : f32}", "arithmetic_right_shift": "{round = true}"}


def tosa_dtype(name):
    if re.search("bitwise|shift|clz|div", name):
        return "i32"
    return "i1" if "logical" in name else "f32"


def tosa_op(name):
    a = f"<2x3x{tosa_dtype(name)}>"
    b = f"<1x3x{tosa_dtype(name)}>"
    types = {"%a": a, "%b": b, "%c": "<2x1xi1>", "%shift": "<1xi8>", "%zero": "<1>"}
    special = {"select": ["%c", "%a", "%b"], "mul": ["%a", "%b", "%shift"], "negate": ["%a", "%zero", "%zero"]}
    operands = special.get(name, ["%a", "%b"] if name in tosa.BINARY.split() else ["%a"])
    result = "<2x3xi1>" if re.search("equal|greater", name) else a
    if name == "cast":
        result = "<2x3xi8>"
    signature = f"({', '.join(types[operand] for operand in operands)}) -> {result}"
    body = f"""%shift = "tosa.const"() <{{values = dense<0> : <1xi8>}}> : () -> <1xi8>
    %zero = "tosa.const"() <{{values = dense<0.0> : <1>}}> : () -> <1>
    %r0 = tosa.{name} {", ".join(operands)} {TOSA_ATTRIBUTES.get(name, "")} : {signature}"""
    return function("1", [a, b, types["%c"]], body, [result])


@pytest.mark.parametrize("names", [tosa.UNARY, f"{tosa.BINARY} select"], ids=["unary", "binary"])
def test_tosa_ops_give_what_their_lowering_to_linalg_does(names):
    names = [name for name in names.split() if not REMOVED.search(name)]
    texts = [tosa_op(name) for name in names]
    lowered = mlir_opt_each(texts, "--pass-pipeline=builtin.module(func.func(tosa-to-linalg,tosa-to-arith))")
    for name, text, theirs in zip(names, texts, lowered, strict=True):
        dtype = tosa_dtype(name)
        a = np.array([[-2.5, 0, 1], [3.5, -7, 200]]).astype({"i32": "i4", "i1": "?", "f32": "f4"}[dtype])
        b = np.array([[1, 0 if dtype == "i1" else 2, 3]])
        mask = np.array([[True], [False]])
        np.testing.assert_allclose(run(text, a, b, mask)[0], run(theirs, a, b, mask)[0], rtol=1e-5, err_msg=text)
