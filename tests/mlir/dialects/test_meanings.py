"""What we take ops to compute, beside what mlir-opt rewrites or folds them to."""

import re

import numpy as np
import pytest

from shardwright.mlir.asm.literals import linear
from shardwright.mlir.asm.places import Document
from shardwright.mlir.asm.syntax import SYNTAX
from shardwright.mlir.dialects import load, structured, tosa
from shardwright.mlir.dialects.scalars import is_scalar_op
from tests.support.mlir import function, mlir_opt, needs_mlir_opt, opt, run

pytestmark = needs_mlir_opt
REMOVED = re.compile("_transpose_|int_div")  # LLVM 22 no longer has these


def named_ops():
    for name in [*structured.CONTRACTIONS, *structured.WINDOWED.split()]:
        words, zeros = structured._letters(name), name.endswith("_q") or "quantized" in name
        narrow, wide = ("i8", "i32") if zeros or "unsigned" in name else ("f16", "f32")
        taps = [letter.lower() for letter in words[1] if letter.isupper()]
        sizes = [[12 if not i and c in taps else 2 + ord(c) % 2 for c in word] for i, word in enumerate(words)]
        a, b, c = (
            f"tensor<{''.join(f'{n}x' for n in s)}{t}>" for s, t in zip(sizes, (narrow, narrow, wide), strict=True)
        )
        steps = f"dense<{[3, 2, 1][: len(taps)]}> : <{len(taps)}xi64>", f"dense<2> : <{len(taps)}xi64>"
        attrs = (
            "{{strides = {}, dilations = {}}}".format(*steps) if taps and not re.fullmatch(r"conv_\dd", name) else ""
        )
        yield (
            name,
            f"{attrs} ins(%a, %b{', %d, %d' * zeros} : {a}, {b}{', i32, i32' * zeros}) outs(%c : {c})",
            [a, b, c],
        )
    for name in structured.POINTWISE.split():
        type = "<3xi32>" if "unsigned" in name or name == "fill" else "<3>"
        ins = {"fill": "%d : i32", "select": "%e, %a, %b : <3xi1>, <3>, <3>"}.get(name, f"%a, %b : {type}, {type}")
        yield (
            name,
            f"ins({'%a : <3>' if name in f'{structured.UNARY} copy'.split() else ins}) outs(%c : {type})",
            [type] * 3,
        )


def described(text):
    """The op's body, and for each loop its kind and where it indexes what. Loops may come in any order."""
    op = load(Document("", text)).module.regions[0].ops[1].regions[0].ops[-1]
    found = structured.structure(op)
    terms = [linear(expr) for exprs in found.maps for expr in exprs]
    loops = sorted((kind, [t.get(d, 0) for t in terms]) for d, kind in enumerate(found.reductions))
    makers = {inner.result: inner for inner in found.body.ops}

    def tree(value):
        if value in makers and makers[value].operands:
            return makers[value].name, *map(tree, makers[value].operands)
        return (*found.body.args, value).index(value)

    return loops, tree(found.body.returns[0])


def test_named_linalg_ops_have_the_maps_and_bodies_that_mlir_gives_them():
    texts = [
        function("1", [*types, "i32", "<3xi1>"], f"%r0 = linalg.{name} {rest} -> {types[2]}", types[2:])
        for name, rest, types in named_ops()
        if not REMOVED.search(name)
    ]
    generic = "\n// -----\n".join(opt(text, generic=True) for text in texts)
    for source in ("\n// -----\n".join(texts), generic):
        theirs = mlir_opt(source, "--split-input-file", "--linalg-generalize-named-ops").split("// -----")
        for text, general in zip(texts, theirs, strict=True):
            assert described(opt(text)) == described(general), text


FLOATS = [
    "[-2.5, -0.5, 0.25, 0.5, 1.5, 3.0]",
    "[0.75, 2.0, -1.0, 0x7FC00000, 1.5, 2.0]",
    "[1.0, 1.0, 1.0, 1.0, 2.0, 2.5]",
]
INTEGERS = ["[-7, 7, -8, 100, 0, -1]", "[2, 3, 1, 5, 6, 4]"]


def scalar_ops():
    for name, syntax in SYNTAX.items():
        plain = re.match(r"(\$\S+ , )?%x( ,| \?| +\{)", syntax.text) and " to " not in syntax.text
        if is_scalar_op(name) and re.match("arith|math.(?!fpowi)", name) and plain:
            operands = ", ".join(f"%{group}" for group in syntax.groups)
            for word in syntax.kinds["predicate"].starts.split("|")[1:] if "cmp" in name else [""]:
                yield f"{name} {word}{word and ','} {operands}", "f32" if "fastmath" in syntax.kinds else "i8"


def test_scalar_ops_give_what_mlir_folds_them_to():
    texts = []
    for op, dtype in scalar_ops():
        rows = FLOATS if dtype == "f32" else INTEGERS
        lines = [f"%{n} = arith.constant dense<{row}> : <6x{dtype}>" for n, row in zip("xyz", rows, strict=False)]
        result = "<6xi1>" if re.search(r"cmp|\.is", op) else f"<6x{dtype}>"
        texts.append(function("1", [], "\n".join([*lines, f"%r0 = {op} : <6x{dtype}>"]), [result]))
    folded = mlir_opt("\n// -----\n".join(texts), "--split-input-file", "--canonicalize").split("// -----")
    compared = [(text, theirs) for text, theirs in zip(texts, folded, strict=True) if theirs.count(" = ") == 2]
    assert len(compared) > 60
    for text, theirs in compared:
        np.testing.assert_allclose(run(text)[0], run(theirs)[0], rtol=1e-6, err_msg=text)


@pytest.mark.parametrize("part", range(2))
def test_tosa_ops_give_what_their_lowering_to_linalg_does(part):
    texts = []
    for name in f"{tosa.UNARY} {tosa.BINARY} select".split()[part::2]:
        dtype = "i32" if re.search("bitwise|shift|clz|div", name) else "i1" if "logical" in name else "f32"
        a, b = f"<2x3x{dtype}>", f"<1x3x{dtype}>"
        result = {"cast": "<2x3xi8>"}.get(name, "<2x3xi1>" if re.search("equal|greater", name) else a)
        ins = {"%a": a, "%b": b} if name in tosa.BINARY.split() else {"%a": a}
        ins = {"select": {"%c": "<2x1xi1>", "%a": a, "%b": b}, "mul": ins | {"%shift": "<1xi8>"}}.get(name, ins)
        names, types = [*ins, *["%zero"] * 2 * (name == "negate")], [*ins.values(), *["<1>"] * 2 * (name == "negate")]
        attrs = {"clamp": "{min_val = -1.0 : f32, max_val = 2.0 : f32}", "arithmetic_right_shift": "{round = true}"}
        body = f"""%shift = "tosa.const"() <{{values = dense<0> : <1xi8>}}> : () -> <1xi8>
        %zero = "tosa.const"() <{{values = dense<0.0> : <1>}}> : () -> <1>
        %r0 = tosa.{name} {", ".join(names)} {attrs.get(name, "")} : ({", ".join(types)}) -> {result}"""
        texts += [] if REMOVED.search(name) else [(dtype, function("1", [a, b, "<2x1xi1>"], body, [result]))]
    passes = "--pass-pipeline=builtin.module(func.func(tosa-to-linalg,tosa-to-arith))"
    lowered = mlir_opt("\n// -----\n".join(text for _, text in texts), "--split-input-file", passes).split("// -----")
    for (dtype, text), theirs in zip(texts, lowered, strict=True):
        a, b = np.array([[-2.5, 0, 1], [3.5, -7, 200]]), np.array([[1, 0 if dtype == "i1" else 2, 3]])
        args = a.astype({"i32": "i4", "i1": "?", "f32": "f4"}[dtype]), b, np.array([[True], [False]])
        np.testing.assert_allclose(run(text, *args)[0], run(theirs, *args)[0], rtol=1e-5, err_msg=text)
